"""The product on a core with vector registers, after BLIS.

For each step along K, a strip of B is packed into the core's second-level cache. A few rows of A at a time are
packed into the first level and swept across that strip, one tile of sums in registers after another.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from coopmat import lang as cm
from coopmat.dtypes import DType, bool_, int32
from coopmat.lang import Value, View, dots
from coopmat.lang.conversions import working_type
from coopmat.lang.values import Index
from coopmat.targets import Target
from coopmat.targets.cpu import TILE_SIDE
from coopmat.tiles.cores.multipliers import Multiplier, may_be_flushed, multiplier
from coopmat.tiles.cores.panels import LINE_BYTES, at_most, fill_with_zeros, lanes_of, pack, vector_registers

# A panel's length along K, in elements or words of them. Bytes that are summed in f32 stay exact: 256 × 255² < 2^24.
MOST_STEPS = 256
# How many steps along K ahead of the products B is fetched from the second-level cache.
_LOOKAHEAD = 8
_BAND_ROWS = 8

# Rows of vectors.
Sums = list[list[Value]]
# Adds rows of sums, from this one on, to the sums so far.
Keep = Callable[[Sums, Index], None]
MultiplyAdd = Callable[[Value, Value, Value], Value]


class Destination(Protocol):
    """Where sums go. `first` and `last` tell of the stretch of K that they are for."""

    def keeper(self, row: Index, column: Index, first: Any, last: Any) -> Keep:
        """For the tile at this place, which is about to be computed."""

    def finish(self, row: Index, rows: Index, columns: Index, last: Any) -> None:
        """Called after each row of tiles."""


@dataclass(frozen=True)
class MicroKernel:
    dtype: DType
    multiplier: Multiplier
    lanes: int
    tile_rows: int
    tile_columns: int
    steps: int = MOST_STEPS

    @property
    def depth(self) -> int:
        """How much of K is packed at a time."""
        return self.steps * self.multiplier.count

    @property
    def padding(self) -> int:
        """So that rows and panels start in different cache sets."""
        return LINE_BYTES // self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.tile_rows}×{self.tile_columns} of {self.dtype}, in vectors of {self.lanes}"

    def describe_lanes(self) -> str:
        return str(self.multiplier)

    def panel_shapes(self, a: View, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """[rows, K] for A, and [panel, K, the tile's columns] for B, whose one more row is for `_undo_flip`."""
        # An A that lies by columns is packed several tiles at a time, to use all of each cache line.
        group = math.lcm(self.tile_rows, self.padding) if a.contiguous_axis == a.ndim - 2 else self.tile_rows
        return (group, self.steps + self.padding), (
            cm.cdiv(columns, self.tile_columns),
            self.steps + 1,
            self.tile_columns,
        )

    def multiply(self, a: View, b: View, packed: View, panels: View, destination: Destination) -> None:
        """Of [M, K] and [N, K]."""
        k, group = a.shape[1], packed.shape[0]
        # One pass even if K is empty, which leaves zeros.
        for start in range(0, max(k, 1), self.depth):
            depth = at_most(k - start, self.depth)
            steps, first, last = cm.cdiv(depth, self.multiplier.count), start == 0, start + depth == k
            delicate_b = self._pack_b(b.window((0, start), (b.shape[0], depth)).mT, panels, steps)
            for top in range(0, a.shape[0], group):
                rows = a.window((top, start), (at_most(a.shape[0] - top, group), depth))
                delicate = self._pack_a(rows, packed, steps) | delicate_b
                for row in range(0, rows.shape[0], self.tile_rows):
                    for panel in range(cm.cdiv(b.shape[0], self.tile_columns)):
                        self._prefetch_a(rows, group, row, panel, panels.shape[0])
                        keep = destination.keeper(top + row, panel * self.tile_columns, first, last)
                        self._tile(packed[row:], panels[panel], steps, delicate, keep)
                    destination.finish(top + row, at_most(rows.shape[0] - row, self.tile_rows), b.shape[0], last)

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
        last, used = divmod(max(source.shape[1] - 1, 0), self.tile_columns)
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
            excess = self._outer_product(excess, flipped_zeros, self.vectors(panel, k), self.multiplier.add)
        self.store([[cm.bitcast(0 - total, panel.dtype) for total in excess[0]]], panel[self.steps :], 0)

    def _prefetch_a(self, rows: View, group: Index, row: Index, panel: Index, panels: Index) -> None:
        """Each tile asks for a few lines of the group of rows that comes after `rows`."""
        if rows.contiguous_axis is None or rows._storage.buffer.space != "global":
            return
        line = LINE_BYTES // rows.dtype.itemsize
        if rows.contiguous_axis == 1:
            each = cm.cdiv(self.depth, line * panels)
            places = [(down, (panel * each + step) * line) for down in cm.unroll(group) for step in cm.unroll(each)]
        else:
            each = cm.cdiv(self.depth, group // self.tile_rows * panels)
            first = (row // self.tile_rows * panels + panel) * each
            places = [(down, first + step) for down in cm.unroll(0, group, line) for step in cm.unroll(each)]
        for down, k in places:
            cm.prefetch(rows, (group + down, min(k, self.depth - 1)))

    def prefetch_tile(self, view: View, top: Index, left: Index) -> None:
        for row in cm.unroll(self.tile_rows):
            for column in cm.unroll(0, self.tile_columns, LINE_BYTES // view.dtype.itemsize):
                cm.prefetch(view, (top + row, left + column))

    def _zeros(self, rows: int) -> Sums:
        zero = cm.vector([0] * self.lanes, self.multiplier.sum)
        return [[zero] * (self.tile_columns // self.lanes) for _ in cm.unroll(rows)]

    def _tile(self, a: View, b: View, steps: Index, delicate: bool | Value, keep: Keep) -> None:
        keep(self._multiply(a, b, steps, delicate), 0)

    def _multiply(self, a: View, b: View, steps: Index, delicate: bool | Value) -> Sums:
        def step(tile: Sums, k: Index, multiply_add: MultiplyAdd) -> Sums:
            right = self.vectors(b, k)
            return self._outer_product(tile, [a[row, k] for row in cm.unroll(self.tile_rows)], right, multiply_add)

        tile = self._zeros(self.tile_rows)
        if self.multiplier.flip:
            starts = [cm.bitcast(each, self.multiplier.sum) for each in self.vectors(b, self.steps)]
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

    def _outer_product(self, tile: Sums, left: list[Value], right: list[Value], multiply_add: MultiplyAdd) -> Sums:
        return [
            [multiply_add(scalar, vector, total) for vector, total in zip(right, totals, strict=True)]
            for scalar, totals in zip(left, tile, strict=True)
        ]

    def vectors(self, view: View, row: Index) -> list[Value]:
        columns = cm.unroll(0, self.tile_columns, self.lanes)
        return [view.load((row, column), self.lanes, checked=False) for column in columns]

    def store(self, tile: Sums, sums: View, top: Index) -> None:
        for row, totals in enumerate(tile):
            for number, total in enumerate(totals):
                sums.store((top + row, number * self.lanes), total, checked=False)


@dataclass(frozen=True)
class TileMicroKernel(MicroKernel):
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
                keep([self.vectors(out, top + row) for row in cm.unroll(_BAND_ROWS)], top)


@dataclass(frozen=True)
class SquareMicroKernel(MicroKernel):
    """The same with Arm's i8mm and bf16 instructions, for which a register holds two lines of two words.

    So once they are packed, neighbouring rows of A and of a panel are interleaved where they lie.
    """

    def _pack_a(self, source: View, packed: View, steps: Index) -> bool | Value:
        delicate = super()._pack_a(source, packed, steps)
        fill_with_zeros(packed.window((0, steps), (packed.shape[0], -steps % self.lanes)))
        for row in range(0, source.shape[0], 2):
            for k in range(0, steps, self.lanes):
                _interleave_rows(packed, row, k, 2)
        return delicate

    def _pack_b(self, source: View, panels: View, steps: Index) -> bool | Value:
        delicate = super()._pack_b(source, panels, steps)
        for panel in range(cm.cdiv(source.shape[1], self.tile_columns)):
            fill_with_zeros(panels[panel].window((steps, 0), (-steps % self.lanes, self.tile_columns)))
            for k in range(0, steps, 2):
                for column in cm.unroll(0, self.tile_columns, self.lanes):
                    _interleave_rows(panels[panel], k, column, 1)
        return delicate

    def _tile(self, a: View, b: View, steps: Index, delicate: bool | Value, keep: Keep) -> None:
        if delicate:
            for top in range(0, self.tile_rows, 2):
                keep(self._rows(self._squares(a[top:], b, steps, 2, dots.square_by_halves)), top)
            return
        factors = self.multiplier.factors
        assert factors is not None
        # The instruction for mixed signs takes the unsigned operand first, so it may give each square transposed.
        is_turned = factors not in cm.current_target()._square_dots

        def multiply_add(x: Value, y: Value, total: Value) -> Value:
            return dots.square_dot(y, x, total, factors[::-1]) if is_turned else dots.square_dot(x, y, total, factors)

        keep(self._rows(self._squares(a, b, steps, self.tile_rows, multiply_add), is_turned), 0)

    def _squares(self, a: View, b: View, steps: Index, rows: int, multiply_add: MultiplyAdd) -> Sums:
        squares = [totals * 2 for totals in self._zeros(rows // 2)]
        for k in range(0, steps, 2):
            cm.prefetch(b, (k + _LOOKAHEAD, 0))
            left = [a.load((row + k // 2 % 2, k // 4 * 4), 4, checked=False) for row in cm.unroll(0, rows, 2)]
            right = [each for pair in zip(self.vectors(b, k), self.vectors(b, k + 1), strict=True) for each in pair]
            squares = self._outer_product(squares, left, right, multiply_add)
        return squares

    def _rows(self, squares: Sums, is_turned: bool = False) -> Sums:
        return [
            [
                cm.vector([square[lane] for square in pair for lane in lanes]).astype(self.dtype)
                for pair in zip(totals[::2], totals[1::2], strict=True)
            ]
            for totals in squares
            for lanes in (((0, 2), (1, 3)) if is_turned else ((0, 1), (2, 3)))
        ]


def _interleave_rows(words: View, row: Index, column: Index, run: int) -> None:
    """Four words of this row and of the next become runs from each in turn."""
    upper, lower = (words.load((row + side, column), 4, checked=False) for side in (0, 1))
    mixed = cm.vector([each[start : start + run] for start in cm.unroll(0, 4, run) for each in (upper, lower)])
    for side in cm.unroll(2):
        words.store((row + side, column), mixed[4 * side : 4 * side + 4], checked=False)


@dataclass(frozen=True)
class InPlace:
    """Adds the sums to an array, which need not be a whole number of tiles."""

    kernel: MicroKernel
    sums: View

    def keeper(self, row: Index, column: Index, first: Any, last: Any) -> Keep:
        return functools.partial(self._add, row, column)

    def _add(self, row: Index, column: Index, tile: Sums, top: Index) -> None:
        for down, totals in enumerate(tile):
            for number, total in enumerate(totals):
                place = row + top + down, column + number * len(total)
                self.sums.store(place, self.sums.load(place, len(total)) + total)

    def finish(self, row: Index, rows: Index, columns: Index, last: Any) -> None:
        pass


def micro_kernel(target: Target, a: DType, b: DType, dtype: DType) -> MicroKernel:
    """For summing in `dtype`. Most of the registers hold the tile."""
    dtype = working_type(dtype)
    lanes, registers = lanes_of(target, dtype), vector_registers(target)
    rows, columns = max(1, registers * 3 // 4 // 2), 2 * lanes
    if registers >= 32 and target.vector_bytes <= 16:
        # Short vectors need a wider tile, or loading A would be the limit. Each row's factor takes a register too.
        rows, columns = (registers - 4) // 5, 4 * lanes
    products = multiplier(target, a, b, dtype)
    if products.by_tiles:
        return TileMicroKernel(dtype, products, lanes, 2 * TILE_SIDE, 2 * TILE_SIDE)
    if products.by_squares:
        return SquareMicroKernel(dtype, products, lanes, 8, 12)
    return MicroKernel(dtype, products, lanes, rows, columns)
