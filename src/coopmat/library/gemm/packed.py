"""The product on a core with vector registers, after BLIS.

For each step along K, a strip of B is packed into the core's second-level cache. A few rows of A at a time are
packed into the first level and swept across that strip, one tile of sums in registers after another.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType, bool_, float32, int32
from coopmat.ir import Geometry
from coopmat.lang import Value, View
from coopmat.lang.conversions import working_type
from coopmat.lang.values import Index
from coopmat.library.gemm.algorithm import Algorithm
from coopmat.library.gemm.batches import matrix_of
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.formulas import Size, divide_up, minimum
from coopmat.library.gemm.multipliers import Multiplier, may_be_flushed, multiplier
from coopmat.library.gemm.panels import (
    LINE_BYTES,
    Finisher,
    at_most,
    fill_with_zeros,
    lanes_of,
    own_depth,
    pack,
    share,
    vector_registers,
)
from coopmat.library.gemm.schedule import Block
from coopmat.targets import Target
from coopmat.targets.cpu import TILE_SIDE

# A panel's length along K, in elements or words of them. Bytes that are summed in f32 stay exact: 256 × 255² < 2^24.
_DEPTH = 256
_MOST_ROWS = 1024
_STRIP_BYTES = (512, 2048)
# How many steps along K ahead of the products B is fetched from the second-level cache.
_LOOKAHEAD = 8
# Less of the result than this is not worth a thread; more than this is worth leaving for whichever is free first.
_LEAST_AREA, _AMPLE_AREA = 32 * 32, 1024 * 256
_MOST_ROUNDS = 8
_BAND_ROWS = 8

Tile = list[list[Value]]
# Adds rows of a tile, from this one on, to the sums so far.
Keep = Callable[[Tile, Index], None]
MultiplyAdd = Callable[[Value, Value, Value], Value]


class Buffers(NamedTuple):
    # [rows, K], and [panel, K, the tile's columns]. A panel has one more row, for `_undo_flip`.
    a: View
    b: View
    # The block's partial sums, and below them one tile's height of complete ones.
    sums: View
    finish: Finisher


@dataclass(frozen=True)
class Packed(Algorithm):
    dtype: DType
    multiplier: Multiplier
    lanes: int
    tile_rows: int
    tile_columns: int
    # The largest block. Those that run are cut from the sizes and the grid, so that workgroups have equal work.
    block: Block
    processors: int

    @property
    def geometry(self) -> Geometry:
        return Geometry((1, 1, 1))

    @property
    def step(self) -> int:
        return self.block.k

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        area, threads = batch * m * n, divide_up(self.processors, splits)
        rounds = minimum(divide_up(area, threads * _AMPLE_AREA), _MOST_ROUNDS if self.processors > 1 else 1)
        return minimum(threads * rounds, divide_up(area, _LEAST_AREA)), 1, splits

    def describe(self) -> dict[str, str]:
        return {
            "tile": f"{self.tile_rows}×{self.tile_columns} of {self.dtype}, in vectors of {self.lanes}",
            "lanes": str(self.multiplier),
            "block": f"up to {self.block}, packed",
        }

    def run(self, a: View, b: View, output: Output) -> None:
        """The result is cut into strips of columns. Laid end to end, their rows of tiles are shared out evenly."""
        block, height, width = self.block, self.tile_rows, self.tile_columns
        padding = LINE_BYTES // self.dtype.itemsize  # so that rows and panels start in different cache sets
        # An A that lies by columns is packed several tiles at a time, to use all of each cache line.
        group = math.lcm(height, padding) if a.contiguous_axis == a.ndim - 2 else height
        buffers = Buffers(
            cm.shared((group, _DEPTH + padding), self.multiplier.stored),
            cm.shared((block.n // width, _DEPTH + 1, width), self.multiplier.stored),
            cm.shared((block.m + height, block.n + padding), self.dtype),
            Finisher(output, block.n),
        )
        m, n, k = a.shape[-2], b.shape[-2], a.shape[-1]
        batches = math.prod([cm.cast(size, "i64") for size in a.shape[:-2]])
        tiles_down, tiles_across = cm.cdiv(m, height), cm.cdiv(n, width)
        strips = self._count_strips(batches, m, tiles_across)
        near, depth = own_depth(k, output, self.step)

        total = batches * strips * tiles_down
        position, end = (share(total, cm.workgroup_id(0) + side, cm.grid_size(0)) for side in (0, 1))
        while position < end:
            strip, first = divmod(position, tiles_down)
            batch, strip = divmod(strip, strips)
            count = min(end - position, tiles_down - first)
            count = cm.cdiv(count, cm.cdiv(count, block.m // height))
            top = first * height
            left, right = (share(tiles_across, strip + side, strips) * width for side in (0, 1))
            rows, columns = at_most(m - top, count * height), at_most(n - left, right - left)
            self._block(
                matrix_of(a, batch).window((top, near), (at_most(rows, block.m), depth)),
                matrix_of(b, batch).window((left, near), (at_most(columns, block.n), depth)),
                buffers,
                output.select(batch, cm.workgroup_id(2)),
                (top, left),
            )
            position += count

    def _count_strips(self, batches: Index, m: Index, tiles_across: Index) -> Index:
        """As few as fit the cache, or more if that makes each workgroup's share closer to a square."""
        rows = cm.cast(m, float32)
        strips_each = cm.cast(batches, float32) / cm.grid_size(0)
        squares = cm.sqrt(cm.cast(tiles_across, float32) * self.tile_columns / (rows * strips_each))
        wanted: Index = cm.rint(min(squares, 1 / strips_each)).astype("i64")
        fewest: Index = cm.cdiv(tiles_across, self.block.n // self.tile_columns)
        return max(min(wanted, tiles_across), fewest)

    def _block(self, a: View, b: View, buffers: Buffers, output: Output, origin: tuple[Value, Value]) -> None:
        k, group = a.shape[1], buffers.a.shape[0]
        # One pass even if K is empty, which leaves zeros.
        for start in range(0, max(k, 1), self.block.k):
            depth = at_most(k - start, self.block.k)
            steps = cm.cdiv(depth, self.multiplier.count)
            delicate_b = self._pack_b(b.window((0, start), (b.shape[0], depth)).mT, buffers.b, steps)
            for top in range(0, a.shape[0], group):
                rows = a.window((top, start), (at_most(a.shape[0] - top, group), depth))
                delicate = self._pack_a(rows, buffers.a, steps) | delicate_b
                for row in range(0, rows.shape[0], self.tile_rows):
                    first, last = start == 0, start + depth == k
                    corner = origin[0] + top + row, origin[1]
                    partial = buffers.sums.window((top + row, 0), (self.tile_rows, self.block.n))
                    sums = buffers.sums.window((cm.where(last, self.block.m, top + row), 0), partial.shape)
                    for panel in range(cm.cdiv(b.shape[0], self.tile_columns)):
                        column = panel * self.tile_columns
                        self._prefetch_a(rows, group, row, panel)
                        if not first:
                            self._prefetch_tile(partial, 0, column)
                        if last:
                            self._prefetch_tile(output.view, corner[0], corner[1] + column)
                        keep = functools.partial(self._keep, partial[:, column:], sums[:, column:], first)
                        self._tile(buffers.a[row:], buffers.b[panel], steps, delicate, keep)
                    if last:
                        shape = at_most(rows.shape[0] - row, self.tile_rows), b.shape[0]
                        buffers.finish(sums.window((0, 0), shape), output, *corner)

    def _pack_a(self, source: View, packed: View, steps: Index) -> bool | Value:
        """This and `_pack_b` tell whether what they packed is *delicate*: so small that it `may_be_flushed`."""

        def put(row: Index, k: Index, value: Value) -> None:
            packed.store((row, k), value ^ self.multiplier.flip if self.multiplier.flip else value, checked=False)

        rows = source.shape[0]
        pack(self.multiplier.left(source), packed.dtype, put, cold=False)
        fill_with_zeros(packed.window((rows, 0), (-rows % self.tile_rows, steps)))
        return self.multiplier.flushes and may_be_flushed(packed.window((0, 0), (rows, steps)))

    def _pack_b(self, source: View, panels: View, steps: Index) -> bool | Value:
        def put(k: Index, column: Index, value: Value) -> None:
            panels.store((column // self.tile_columns, k, column % self.tile_columns), value, checked=False)

        pack(self.multiplier.right(source), panels.dtype, put, cold=True)
        last, used = divmod(source.shape[1] - 1, self.tile_columns)
        fill_with_zeros(panels[last].window((0, used + 1), (steps, self.tile_columns - 1 - used)))
        if self.multiplier.flip:
            for panel in range(last + 1):
                self._undo_flip(panels[panel], steps)
        if not self.multiplier.flushes:
            return False
        delicate: Value = cm.cast(False, bool_)
        for panel in range(last + 1):
            delicate |= may_be_flushed(panels[panel].window((0, 0), (steps, self.tile_columns)))
        return delicate

    def _undo_flip(self, panel: View, steps: Index) -> None:
        """Leaves in the panel's last row what its sums must start from."""
        flipped_zeros, excess = [cm.cast(self.multiplier.flip, panel.dtype)], self._zeros(1)
        for k in range(steps):
            excess = self._outer_product(excess, flipped_zeros, self._vectors(panel, k), self.multiplier.add)
        self._store([[cm.bitcast(0 - total, panel.dtype) for total in excess[0]]], panel[_DEPTH:], 0)

    def _prefetch_a(self, rows: View, group: Index, row: Index, panel: Index) -> None:
        """Each tile asks for a few lines of the group of rows that comes after `rows`."""
        if rows.contiguous_axis is None:
            return
        line, panels = LINE_BYTES // rows.dtype.itemsize, self.block.n // self.tile_columns
        if rows.contiguous_axis == 1:
            each = cm.cdiv(self.block.k, line * panels)
            places = [(down, (panel * each + step) * line) for down in cm.unroll(group) for step in cm.unroll(each)]
        else:
            each = cm.cdiv(self.block.k, group // self.tile_rows * panels)
            first = (row // self.tile_rows * panels + panel) * each
            places = [(down, first + step) for down in cm.unroll(0, group, line) for step in cm.unroll(each)]
        for down, k in places:
            cm.prefetch(rows, (group + down, min(k, self.block.k - 1)))

    def _prefetch_tile(self, view: View, top: Index, left: Index) -> None:
        for row in cm.unroll(self.tile_rows):
            for column in cm.unroll(0, self.tile_columns, LINE_BYTES // view.dtype.itemsize):
                cm.prefetch(view, (top + row, left + column))

    def _zeros(self, rows: int) -> Tile:
        zero = cm.vector([0] * self.lanes, self.multiplier.sum)
        return [[zero] * (self.tile_columns // self.lanes) for _ in cm.unroll(rows)]

    def _tile(self, a: View, b: View, steps: Index, delicate: bool | Value, keep: Keep) -> None:
        keep(self._multiply(a, b, steps, delicate), 0)

    def _multiply(self, a: View, b: View, steps: Index, delicate: bool | Value) -> Tile:
        def step(tile: Tile, k: Index, multiply_add: MultiplyAdd) -> Tile:
            right = self._vectors(b, k)
            return self._outer_product(tile, [a[row, k] for row in cm.unroll(self.tile_rows)], right, multiply_add)

        tile = self._zeros(self.tile_rows)
        if self.multiplier.flip:
            starts = [cm.bitcast(each, self.multiplier.sum) for each in self._vectors(b, _DEPTH)]
            tile = [list(starts) for _ in tile]
        unroll = self.multiplier.unroll
        whole = cm.where(delicate, 0, steps // unroll * unroll)
        for k in range(0, whole, unroll):
            for offset in cm.unroll(unroll):
                for column in cm.unroll(0, self.tile_columns, LINE_BYTES // self.dtype.itemsize):
                    cm.prefetch(b, (k + offset + _LOOKAHEAD, column))
                tile = step(tile, k + offset, self.multiplier.add)
        for k in range(whole, steps):
            tile = step(tile, k, self.multiplier.add_exactly)
        if self.multiplier.sum is self.dtype:
            return tile
        return [[total.astype(int32).astype(self.dtype) for total in totals] for totals in tile]

    def _outer_product(self, tile: Tile, left: list[Value], right: list[Value], multiply_add: MultiplyAdd) -> Tile:
        return [
            [multiply_add(scalar, vector, total) for vector, total in zip(right, totals, strict=True)]
            for scalar, totals in zip(left, tile, strict=True)
        ]

    def _vectors(self, view: View, row: Index) -> list[Value]:
        columns = cm.unroll(0, self.tile_columns, self.lanes)
        return [view.load((row, column), self.lanes, checked=False) for column in columns]

    def _keep(self, partial: View, sums: View, first: bool | Value, tile: Tile, top: Index) -> None:
        if not first:
            tile = [
                [earlier + total for earlier, total in zip(self._vectors(partial, top + row), totals, strict=True)]
                for row, totals in enumerate(tile)
            ]
        self._store(tile, sums, top)

    def _store(self, tile: Tile, sums: View, top: Index) -> None:
        for row, totals in enumerate(tile):
            for number, total in enumerate(totals):
                sums.store((top + row, number * self.lanes), total, checked=False)


@dataclass(frozen=True)
class PackedTiles(Packed):
    """The same with AMX, whose tile is too large for the vector registers and passes through them in bands."""

    def _pack_a(self, source: View, packed: View, steps: Index) -> bool | Value:
        delicate = super()._pack_a(source, packed, steps)
        fill_with_zeros(packed.window((0, steps), (packed.shape[0], -steps % TILE_SIDE)))
        return delicate

    def _pack_b(self, source: View, panels: View, steps: Index) -> bool | Value:
        for panel in range(cm.cdiv(source.shape[1], self.tile_columns)):
            fill_with_zeros(panels[panel].window((steps, 0), (-steps % TILE_SIDE, self.tile_columns)))
        return super()._pack_b(source, panels, steps)

    def _tile(self, a: View, b: View, steps: Index, delicate: bool | Value, keep: Keep) -> None:
        if delicate:
            band = replace(self, tile_rows=_BAND_ROWS)
            for top in range(0, self.tile_rows, _BAND_ROWS):
                keep(band._multiply(a[top:], b, steps, True), top)
        else:
            depth = cm.cdiv(steps, TILE_SIDE) * TILE_SIDE
            out = cm.shared((self.tile_rows, self.tile_columns), self.dtype)
            left, right = a.window((0, 0), (self.tile_rows, depth)), b.window((0, 0), (depth, self.tile_columns))
            cm.tile_product(out, left, right, factors=self.multiplier.factors or ())
            for top in range(0, self.tile_rows, _BAND_ROWS):
                keep([self._vectors(out, top + row) for row in cm.unroll(_BAND_ROWS)], top)


def packed(target: Target, a: DType, b: DType, dtype: DType) -> Packed:
    """Sizes for summing in `dtype`: most of the registers hold the tile, and half of the cache holds B."""
    dtype = working_type(dtype)
    lanes, registers = lanes_of(target, dtype), vector_registers(target)
    rows, columns = max(1, registers * 3 // 4 // 2), 2 * lanes
    if registers >= 32 and target.vector_bytes <= 16:
        # Short vectors need a wider tile, or loading A would be the limit. Each row's factor takes a register too.
        rows, columns = (registers - 4) // 5, 4 * lanes
    products = multiplier(target, a, b, dtype)
    if products.by_tiles:
        rows = columns = 2 * TILE_SIDE
    least, most = _STRIP_BYTES
    strip = min(max(target.cache_bytes // 2 // _DEPTH, least), most) // dtype.itemsize // columns * columns
    block = Block(cm.cdiv(_MOST_ROWS, rows) * rows, strip, _DEPTH * products.count)
    return (PackedTiles if products.by_tiles else Packed)(
        dtype, products, lanes, rows, columns, block, target.processors
    )
