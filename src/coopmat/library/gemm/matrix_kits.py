"""The kits for tiles that use a matrix unit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from coopmat.dtypes import DType, float32, tfloat32
from coopmat.errors import UnavailableError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.lang import cdiv
from coopmat.library.gemm import sizing
from coopmat.library.gemm.costs import Shape
from coopmat.library.gemm.joins import Join
from coopmat.library.gemm.kits import NARROWEST_SWIZZLE, WIDEST_SWIZZLE, Kit, require
from coopmat.library.gemm.precision import PROMOTION_DEPTH
from coopmat.library.gemm.request import Request, Source
from coopmat.library.gemm.schedule import Block
from coopmat.library.gemm.stages import DEPTH, Slab
from coopmat.library.gemm.tiles import Fragments, Tile
from coopmat.library.gemm.warpgroups import Warpgroups
from coopmat.library.gemm.writers import PIECE_BYTES, PIECE_ROWS, Writer
from coopmat.quant import orders
from coopmat.targets import Feature, MmaConfig
from coopmat.targets.nvidia import WARPGROUP_SIZE

_WARPGROUP_SUBGROUPS = 4


class _MatrixKit(Kit):
    def __init__(self, request: Request, mma: MmaConfig) -> None:
        super().__init__(request)
        self.mma = mma
        self.factors = (self.mma.a_dtype, self.mma.b_dtype)
        self.promotes = self.request.precision.promotes and self.mma.a_dtype.bits == 8 and not self.mma.emulated

    def _depths(self, *lengths: int) -> list[int]:
        """From lengths of a slab's row in bytes."""
        return list(dict.fromkeys(max(self.mma.k, each // self.mma.a_dtype.itemsize) for each in lengths))

    def _stage_dtype(self, side: int) -> DType:
        return float32 if self.factors[side] is tfloat32 else self.factors[side]

    def forced(self, tile: Tile) -> dict[str, object]:
        assert isinstance(tile, Fragments | Warpgroups)
        return {"subgroup_tile": tile.share, "register_tile": tile.mma.shape}

    def _writer(self, shape: Shape, held: tuple[int, int], width: int, least: int) -> Writer | None:
        """A writer for subgroups that each hold `held` of a block.

        None if results go straight from the registers: as they must, unless `width` is whole pieces of `least` or more.
        """
        request = self.request
        sums = Source(request.precision.sum, request.sums_axis, BUFFER_ALIGNMENT)
        out = request.out if shape.splits == 1 or shape.joined else sums
        by_tma = out.alignment >= BUFFER_ALIGNMENT and request.mappable
        columns = math.gcd(width, PIECE_BYTES // out.dtype.itemsize)
        transposed = out.axis == 0 and by_tma and out.dtype.bits in (16, 32) and self._stages_columns(shape)
        narrowest = max(least, NARROWEST_SWIZZLE // out.dtype.itemsize if by_tma else request.target.subgroup_size)
        if not (out.axis == 1 or transposed) or columns < narrowest:
            return None
        subgroups = math.prod(shape.block) // math.prod(held)
        return Writer(out.dtype, subgroups, math.prod(held) // (PIECE_ROWS * columns), columns, by_tma, transposed)

    def _stages_columns(self, shape: Shape) -> bool:
        """Whether a result that lies by columns is worth passing through shared memory."""
        return False

    def _check_tile(self, mma: MmaConfig, shape: Shape, block: Block) -> None:
        require(
            shape.share[0] % mma.m == shape.share[1] % mma.n == block.k % mma.k == 0,
            f"{mma} does not divide a share of {shape.share} with a depth of {block.k}",
        )
        require(
            self.strategy.reader != "ordered" or shape.share[1] == block.n,
            "the ordered reader needs each subgroup's share to span the block's width",
        )


class FragmentKit(_MatrixKit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.fragment_shapes(self.request, self.mma)

    def depths(self, shape: Shape) -> list[int]:
        if self.mma.emulated or self.request.target.software:
            return [2 * self.mma.k, self.mma.k]
        if self.strategy.loop == "specialized" and self.request.sizes.k >= 1024:
            return self._depths(256, 128, 64, 32)  # each stage ends in a fence, and begins with a wait for its loads
        # A reader that holds a slab in registers beside two stages has room for less.
        return (
            self._depths(64, 32) if self.converts and self.strategy.loop != "prefetching" else self._depths(128, 64, 32)
        )

    def tile(self, shape: Shape, block: Block) -> Tile:
        mma, target = self.mma, self.request.target
        self._check_tile(mma, shape, block)
        wider = (
            each for each in target.hardware_mma if each._instruction == mma and each.k == mma.k and each.n > mma.n
        )
        wide = next((each for each in wider if shape.share[1] % each.n == 0), None)
        # A persistent workgroup has no neighbour to multiply while it stores, so its stores must be quick.
        staged = self.strategy.loop == "specialized" and mma.m == PIECE_ROWS and not mma.emulated
        writer = self._writer(shape, shape.share, shape.share[1], mma.n) if staged else None
        return Fragments(block, mma, shape.share, target.subgroup_size, self.promotes, wide, writer=writer)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        assert isinstance(tile, Fragments)
        source, block, mma = self._source(side), tile.block, self.mma
        dtype = self._stage_dtype(side) if self.converts else source.dtype
        axis = DEPTH if source.axis is None else source.axis
        counted = ((mma.m, (tile.wide or mma).n)[side], mma.k)
        if self.reader.feature is Feature.TMA and mma.kind == "cmma":  # strips one tile wide
            strip = max(NARROWEST_SWIZZLE, counted[axis] * dtype.itemsize)
            return source, self._swizzled(side, block, source, dtype, axis, min(strip, WIDEST_SWIZZLE))
        # ldmatrix suits swizzled rows; the other loads suit padded ones.
        by_blocks = self.request.target.has(Feature.LDMATRIX) and (
            dtype.bits == 16 or (axis == DEPTH and dtype.bits <= 32)
        )
        if self.reader.feature is Feature.TMA or (mma.kind == "mma" and by_blocks):
            return source, self._swizzled(side, block, source, dtype, axis, WIDEST_SWIZZLE)
        return source, self._slab(
            side, block, source, dtype, axis, "tiled" if self.reader.tiled else "strided", counted
        )


class WarpgroupKit(_MatrixKit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.warpgroup_shapes(self.request, self.mma)

    def depths(self, shape: Shape) -> list[int]:
        deep = [256] * (sizing.is_thin(shape.block) and self.request.sizes.k >= 1024 and not self.promotes)
        return self._depths(64, 32) if self.converts else self._depths(*deep, 128, 64, 32)

    def _stages_columns(self, shape: Shape) -> bool:
        return sizing.stages_columns(shape.block, decodes=False)

    def _config(self, n: int) -> MmaConfig:
        mma = self.mma
        return self.request.target.find_mma(*self.factors, acc=mma.acc_dtype, shape=(mma.m, n, mma.k), kind="wgmma")

    def tile(self, shape: Shape, block: Block) -> Tile:
        rows, columns = shape.share
        # Promotion needs a second set of sums, so it takes a wide share in halves.
        mma = (
            self.mma
            if self.strategy.register_tile
            else self._config(columns // (2 if self.promotes and columns > 192 else 1))
        )
        self._check_tile(mma, shape, block)
        require(
            not self.promotes or block.k <= PROMOTION_DEPTH, f"fp8 is promoted every {PROMOTION_DEPTH} of K at most"
        )
        require(
            rows * columns <= 128 * WARPGROUP_SIZE, f"a share of {shape.share} does not fit in a warpgroup's registers"
        )
        ordered = self.strategy.reader == "ordered"
        require(not ordered or rows == mma.m, f"the ordered reader needs shares of {mma.m} rows")
        writer = self._writer(shape, (rows * PIECE_ROWS // mma.m, columns), mma.n, 16)
        piece = writer.columns if writer else 64 if mma.n % 64 == 0 else mma.n
        join = self._join(shape) if shape.joined else None
        if writer and join:  # only the subgroups that finish sums need its buffers
            writer = replace(writer, subgroups=cdiv(join.owned, _WARPGROUP_SUBGROUPS) * _WARPGROUP_SUBGROUPS)
        return Warpgroups(block, mma, shape.share, self._config(piece), self.promotes, ordered, join, writer=writer)

    def _join(self, shape: Shape) -> Join:
        total = self.request.precision.sum
        require(total.bits == 32, f"only 32-bit sums can be joined, not {total}")
        subgroups = math.prod(shape.block) // math.prod(shape.share) * _WARPGROUP_SUBGROUPS
        return Join(shape.splits, subgroups, math.prod(shape.block) // subgroups, total)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        dtype = self._stage_dtype(side)
        # Only 16-bit operands may be stored along M or N.
        source = self._source(side, dtype, None if dtype.bits == 16 else DEPTH)
        axis = source.axis if dtype.bits == 16 and source.axis is not None else DEPTH
        if self.strategy.reader == "ordered" and side == 0:
            axis = DEPTH  # so that a subgroup's 16 rows are whole tiles
        return source, self._swizzled(side, tile.block, source, dtype, axis, WIDEST_SWIZZLE)


def find_config(request: Request) -> MmaConfig:
    """The best configuration of the strategy's kind, on hardware if any pair of factor types has one."""
    strategy, total = request.strategy, request.precision.sum
    pairs = (*request.factors, (total, total))
    matches = [
        config
        for config in request.target.mma
        if config.kind == strategy.tile
        and config.acc_dtype is total
        and (config.a_dtype, config.b_dtype) in pairs
        and not (config.saturating or config.scale_dtype)
        and strategy.register_tile in (None, config.shape)
    ]
    if not matches:
        shape = f" of shape {strategy.register_tile}" if strategy.register_tile else ""
        hint = '; precision="fast" allows tf32' if pairs[0] == (float32, float32) else ""
        raise UnavailableError(
            f"{request.target.name} has no {strategy.tile} configuration{shape} "
            f"for {request.a.dtype} × {request.b.dtype} summed in {total}{hint}"
        )
    return min(matches, key=lambda config: (config.emulated, pairs.index((config.a_dtype, config.b_dtype))))


def config_for_runs(request: Request) -> MmaConfig:
    """The instruction for lanes that load their own runs of A, and decode them if it is quantized."""
    a, b, total, target = request.a, request.b, request.precision.sum, request.target
    if a.encoding and a.quantized:
        along_k = a.axis == DEPTH and orders.grain(a.encoding) >= 16
        require(along_k, "it needs blocks of 16 weights or more, packed along K")
    left = b.dtype if a.quantized else a.dtype
    for each in filter(orders.shares_rows, target.hardware_mma if total is float32 else ()):
        if (each.kind, each.a_dtype, each.b_dtype, each.acc_dtype) == ("mma", left, b.dtype, total):
            return each
    raise UnavailableError(f"{target.name} has no suitable mma for {left} × {b.dtype} summed in {total}")
