"""The kits that stage a quantized operand's codes rather than its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from coopmat.dtypes import DType, float32, int8, int32, uint8
from coopmat.library.gemm import sizing
from coopmat.library.gemm.costs import Shape
from coopmat.library.gemm.kits import WIDEST_SWIZZLE, Kit, require
from coopmat.library.gemm.matrix_kits import FragmentKit, WarpgroupKit, config_for_runs, find_config
from coopmat.library.gemm.precision import PROMOTION_DEPTH
from coopmat.library.gemm.readers import READERS, ThroughRegisters
from coopmat.library.gemm.request import Request, Source
from coopmat.library.gemm.runs import QuantizedProducts
from coopmat.library.gemm.scaled import DecodingWarpgroups, ScaledFragments, ScaledWarpgroups
from coopmat.library.gemm.schedule import Block
from coopmat.library.gemm.sliced import Sliced
from coopmat.library.gemm.stages import DEPTH, Slab
from coopmat.library.gemm.tiles import Tile
from coopmat.quant import orders
from coopmat.targets import MmaConfig

# A multiprocessor has the registers for so many subgroups of a sliced tile, and for so many sums in each.
_SLICED_SUBGROUPS, _MOST_SLICED_SUMS = 16, 1024


def _as(kind: type[Any], tile: Tile, **changes: Any) -> Tile:
    result: Tile = kind(**{each.name: getattr(tile, each.name) for each in fields(tile)} | changes)
    return result


def _grain(source: Source) -> int:
    """So much of K, up to the depth at which sums are promoted anyway, has one scale."""
    extent = source.depth_extent
    return min(extent & -extent or PROMOTION_DEPTH, PROMOTION_DEPTH)


def _factor_type(source: Source, along_k: bool) -> DType | None:
    """As what a matrix unit could take it undecoded, if it need only be scaled afterwards."""
    if source.encoding is None:
        return source.dtype
    format = source.quantized
    if format is None or source.encoding.order or format.having("scale") != format.factors:
        return None
    # Packed along a batch axis, a matrix has no plane of codes that a reader could copy.
    if source.axis is None or (along_k and source.axis != DEPTH):
        return None
    return format.values.float or {8: int8}.get(format.values.bits)


def pair_config(request: Request) -> MmaConfig | None:
    """An instruction of the strategy's kind that multiplies both operands' codes as they are, if there is one."""
    sources, strategy = (request.a, request.b), request.strategy
    types = tuple(_factor_type(each, strategy.tile == "wgmma") for each in sources)
    if not any(each.quantized for each in sources) or request.precision.sum is not float32:
        return None

    def takes_scales(config: MmaConfig) -> bool:
        if config.scale_dtype is None:
            return config.a_dtype.bits == 8 and min(map(_grain, sources)) >= config.k
        whole_bytes = config._packs_pairs or config.a_dtype.bits == config.b_dtype.bits == 8
        return whole_bytes and all(
            each.encoding is not None
            and each.axis == DEPTH
            and each.encoding.quantized.factors[0].format is config.scale_dtype
            and math.prod(each.encoding.blocks) == each.depth_extent == config.scale_block
            for each in sources
        )

    matches = [
        config
        for config in request.target.hardware_mma
        if (config.kind, config.a_dtype, config.b_dtype) == (strategy.tile, *types)
        and config.acc_dtype in (int32, float32)
        and not config.saturating
        and strategy.register_tile in (None, config.shape)
        and takes_scales(config)
    ]
    return min(matches, key=lambda config: config.scale_dtype is None, default=None)


def _with_codes(request: Request) -> Request:
    """The same product of plain bytes."""
    return replace(request, a=request.a.codes, b=request.b.codes)


class FragmentPairKit(FragmentKit):
    def __init__(self, request: Request, mma: MmaConfig) -> None:
        super().__init__(_with_codes(request), mma)
        self._sources, self.promotes = (request.a, request.b), False

    def shapes(self) -> Iterator[Shape]:
        """A block's sums need registers beside the running ones."""
        forced = self.strategy.block or self.strategy.subgroup_tile
        return (shape for shape in super().shapes() if forced or math.prod(shape.share) <= 2048)

    def _depths(self, *lengths: int) -> list[int]:
        return [
            depth * (2 if self.mma._packs_pairs else 1)
            for depth in lengths
            if depth * 8 >= self.mma.k * self.mma.a_dtype.bits
        ]

    def _stage_dtype(self, side: int) -> DType:
        return self.mma._dtype_of("b" if side else "a")

    def tile(self, shape: Shape, block: Block) -> Tile:
        grain = self.mma.k if self.mma.scale_dtype else math.gcd(block.k, *map(_grain, self._sources))
        return _as(ScaledFragments, super().tile(shape, block), grain=grain)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        if self.mma._packs_pairs:
            bytewise = replace(self.mma, k=self.mma.k // 2, a_dtype=uint8)
            tile = replace(tile, block=tile.block._replace(k=tile.block.k // 2), mma=bytewise)  # type: ignore[call-arg]
        return _coded(self._sources[side], *super().operand(side, tile))


class WarpgroupPairKit(WarpgroupKit):
    def __init__(self, request: Request, mma: MmaConfig) -> None:
        super().__init__(_with_codes(request), mma)
        self._sources, self.promotes = (request.a, request.b), True

    def shapes(self) -> Iterator[Shape]:
        forced = self.strategy.block or self.strategy.subgroup_tile
        return (shape for shape in super().shapes() if forced or shape.share[1] <= 128)

    def depths(self, shape: Shape) -> list[int]:
        return [depth for depth in super().depths(shape) if depth <= min(map(_grain, self._sources))]

    def tile(self, shape: Shape, block: Block) -> Tile:
        require(min(map(_grain, self._sources)) % block.k == 0, "a stage must lie within one block of scales")
        return _as(ScaledWarpgroups, super().tile(shape, block))

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        return _coded(self._sources[side], *super().operand(side, tile))


class _StagingCodes(Kit):
    def _codes(self, block: Block) -> tuple[Source, Slab]:
        """A quantized A as it is, and the slab of its first plane of codes."""
        a = self.request.a
        assert a.quantized is not None
        block = block._replace(k=block.k * a.quantized.values.widths[0] // 8)
        return _coded(a, a.codes, self._swizzled(0, block, a.codes, a.codes.dtype, DEPTH, WIDEST_SWIZZLE))


def _coded(original: Source, source: Source, slab: Slab) -> tuple[Source, Slab]:
    return (original, replace(slab, coded=True)) if original.encoding else (source, slab)


class DecodingKit(_StagingCodes, WarpgroupKit):
    """For a quantized A that is copied in the background, and a B of 16-bit floats."""

    def __init__(self, request: Request) -> None:
        super().__init__(request, find_config(request))
        assert request.a.encoding is not None
        self._encoding = request.a.encoding
        require(orders.shares_rows(self.mma), "it decodes weights for 16-bit floats only")
        require(request.a.axis == DEPTH, "it needs weights that are packed along K")
        require(orders.grain(self._encoding) >= 8, "it needs blocks of a multiple of 8 weights along K")

    def shapes(self) -> Iterator[Shape]:
        return sizing.decoding_shapes(self.request, self.mma)

    def depths(self, shape: Shape) -> list[int]:
        return sizing.decoding_depths(self.request, shape.block)

    def _cluster(self, block: Block) -> int:
        """B is most of the traffic, so sharing it pays once there are many blocks."""
        _, m, n, _ = self.request.sizes
        shares = self.strategy.loop == "specialized" and m % (2 * block.m) == 0 and n >= 4 * block.n >= 1024
        return self.strategy.cluster or 1 + shares

    def _stages_columns(self, shape: Shape) -> bool:
        return sizing.stages_columns(shape.block, decodes=True)

    def tile(self, shape: Shape, block: Block) -> Tile:
        require(block.k in (orders.STEP, 2 * orders.STEP), f"it decodes {orders.STEP} weights at a time, or twice that")
        require(not self.strategy.register_tile or self.mma.n == shape.share[1], "one instruction must span a share")
        return _as(DecodingWarpgroups, super().tile(shape, block), starts_early=self._encoding.settled)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        return super().operand(side, tile) if side else self._codes(tile.block)


class SlicedKit(_StagingCodes):
    """For the same operands, where B is a few dozen vectors."""

    def __init__(self, request: Request) -> None:
        # Its blocks are sized for one wave, and its threads need no registers from the loaders.
        usual = {"order": "row_major", "persistent": False, "loaders": 1}
        super().__init__(replace(request, strategy=request.strategy._with(usual | request.strategy._forced())))
        self._mma = config_for_runs(request)
        require(self.strategy.register_tile in (None, self._mma.shape), f"it multiplies by {self._mma}")

    def shapes(self) -> Iterator[Shape]:
        return sizing.sliced_shapes(self.request, self._mma)

    def depths(self, shape: Shape) -> list[int]:
        return sizing.sliced_depths(self.request, shape.block)

    def _ring_limits(self, shape: Shape, stages: int) -> tuple[int, int]:
        """Memory serves the first stages together, so with more of them the first product would start later."""
        return 3, self.request.target.max_shared_bytes

    def tile(self, shape: Shape, block: Block) -> Tile:
        (rows, vectors), mma, encoding = shape.share, self._mma, self.request.a.encoding
        assert encoding is not None
        require(
            block.m % rows == rows % mma.m == vectors % mma.n == 0 and rows * vectors <= _MOST_SLICED_SUMS,
            f"its block and shares are multiples of {mma.m}×{mma.n}, with up to {_MOST_SLICED_SUMS} sums in a share",
        )
        require(block.k / orders.STEP in (1, 2, 4, 8), f"a stage is 1, 2, 4 or 8 times {orders.STEP} deep")
        joined, teams = shape.splits if shape.joined else 1, math.prod(shape.block) // (rows * vectors)
        require(block.m % (8 * joined) == 0, f"{joined} workgroups cannot share {block.m} rows in eights")
        room = max(1, _SLICED_SUBGROUPS // teams)
        slices = min(block.k // orders.STEP, 1 << (room.bit_length() - 1))  # a power of two, to divide the stage
        products = QuantizedProducts(mma, shape.share, orders.lane_run(encoding))
        return Sliced(block, products, slices, self.request.target.subgroup_size, joined, starts_early=encoding.settled)

    def occupancy(self, tile: Tile) -> int:
        """Given no budget, ptxas saves registers by working out every address afresh."""
        return 1

    def forced(self, tile: Tile) -> dict[str, object]:
        assert isinstance(tile, Sliced)
        return {"subgroup_tile": tile.products.share, "register_tile": self._mma.shape}

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        if not side:
            return self._codes(tile.block)
        source = self._source(side, axis=DEPTH)
        return source, self._swizzled(side, tile.block, source, source.dtype, DEPTH, WIDEST_SWIZZLE)


def kit_for(request: Request) -> Kit | None:
    """None if the reader is to decode the operands."""
    by_warpgroups = request.strategy.tile == "wgmma"
    if pair := pair_config(request):
        return (WarpgroupPairKit if by_warpgroups else FragmentPairKit)(request, pair)
    if not request.a.quantized or isinstance(READERS[request.strategy.reader or ""], ThroughRegisters):
        return None
    if request.strategy.name == "specialized/tma/mma":
        return SlicedKit(request)
    return DecodingKit(request) if by_warpgroups else None
