"""The candidates that stage a quantized operand's codes rather than its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from coopmat.dtypes import float32
from coopmat.lang import cdiv
from coopmat.library.gemm.planning import dense
from coopmat.library.gemm.planning import sizing as sizes
from coopmat.library.gemm.planning.assembly import ALL_PLANES, Candidate, Parts, cluster_for
from coopmat.library.gemm.planning.costs import Sizing
from coopmat.library.gemm.planning.request import Request, Source, require
from coopmat.library.gemm.planning.staging import Operand, reader_of, source_for, swizzled
from coopmat.library.gemm.schedule import BlockShape
from coopmat.quant import orders
from coopmat.targets import MmaConfig
from coopmat.targets.nvidia import SCHEDULERS
from coopmat.tiles.dot import nibbles, unpacking
from coopmat.tiles.dot.decoding import DecodingFragments, DecodingWarpgroups
from coopmat.tiles.dot.pairs import PairTable
from coopmat.tiles.dot.runs import QuantizedProducts
from coopmat.tiles.dot.scaled import ScaledFragments, ScaledWarpgroups, configs_for_codes, grain
from coopmat.tiles.dot.sliced import Sliced
from coopmat.tiles.dot.unit import Unit
from coopmat.tiles.joins import Join
from coopmat.tiles.slabs import DEPTH, OUTER

# A multiprocessor has the registers for so many subgroups of a sliced block, and for so many sums in each.
_SLICED_SUBGROUPS, _MOST_SLICED_SUMS = 16, 1024


def staging_codes(request: Request) -> Iterator[Candidate] | None:
    """None if the reader is to decode the operands."""
    by_warpgroups = request.strategy.tile == "wgmma"
    if pair := pair_config(request):
        if (side := nibbles.side_of_nibbles(request.operands)) is not None:
            return _widening(request, pair, side)
        return (_scaled_warpgroups if by_warpgroups else _scaled_fragments)(request, pair)
    if not request.a.quantized or reader_of(request).converts:
        return None
    if request.strategy.name in ("specialized/tma/mma", "multistage/async_strided/mma"):
        return _sliced(request) if _has_few_sums(request) else _decoding_fragments(request)
    if not by_warpgroups:
        return None
    return _unpacking(request) if request.a.axis == OUTER else _decoding(request)


def pair_config(request: Request) -> MmaConfig | None:
    """An instruction of the strategy's kind that multiplies both operands' codes as they are, if there is one."""
    if not (request.a.quantized or request.b.quantized) or request.precision.sum is not float32:
        return None
    configs = configs_for_codes(request.target, request.strategy.tile, request.operands)
    if request.strategy.tile == "mma":
        configs += nibbles.configs_for_nibbles(request.target, request.operands)
    return next((each for each in configs if request.strategy.register_tile in (None, each.shape)), None)


def _as(kind: type[Any], unit: Unit, **changes: Any) -> Unit:
    """A unit of another class with the same fields."""
    result: Unit = kind(**{each.name: getattr(unit, each.name) for each in fields(unit)} | changes)
    return result


def _coded(original: Source, operand: Operand) -> Operand:
    return Operand(original, replace(operand.slab, coded=True)) if original.encoding else operand


def _of_codes(request: Request, parts: Parts, unit: Unit) -> Parts:
    return parts._replace(unit=unit, a=_coded(request.a, parts.a), b=_coded(request.b, parts.b))


def _is_forced(request: Request) -> bool:
    return bool(request.strategy.block or request.strategy.subgroup_tile)


def _scaled_shapes(request: Request, mma: MmaConfig) -> Iterator[Sizing]:
    """Shares are kept small, since the sums of each block of scales need registers beside the totals."""
    shapes = sizes.fragment_shapes(request, mma)
    return (each for each in shapes if _is_forced(request) or math.prod(each.share) <= 2048)


def _scaled_fragments(request: Request, mma: MmaConfig) -> Iterator[Candidate]:
    bytewise, per_byte = replace(request, a=request.a.codes, b=request.b.codes), 2 if mma._packs_pairs else 1
    depths = [each * per_byte for each in dense.row_lengths(request) if each * 8 >= mma.k * mma.a_dtype.bits]
    depths = [2 * mma.k, mma.k] if request.target.software else depths

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        plain = dense.fragment_parts(bytewise, mma, sizing, block)
        shared = mma.k if mma.scale_dtype else math.gcd(block.k, *map(grain, request.operands))
        return _of_codes(
            request, plain, _as(ScaledFragments, plain.unit, promotes=False, grain=shared, leaves_constants=True)
        )

    return (Candidate(each, lambda _: depths, parts) for each in _scaled_shapes(bytewise, mma))


def _widening(request: Request, mma: MmaConfig, side: int) -> Iterator[Candidate]:
    """For 4-bit codes on that side, and bytes on the other."""
    bytewise, factors = replace(request, a=request.a.codes, b=request.b.codes), request.operands
    multiple, source = nibbles.stage_multiple(factors[side]), (request.a, request.b)[side]
    depths = [each for each in (128, 64) if each % multiple == 0]

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        require(block.k % multiple == 0, f"a stage of these 4-bit codes is a multiple of {multiple} deep")
        plain, shared = dense.fragment_parts(bytewise, mma, sizing, block), math.gcd(block.k, *map(grain, factors))
        unit = _as(nibbles.WideningFragments, plain.unit, grain=shared, leaves_constants=True, side=side)
        halved, codes = block._replace(k=block.k // 2), source.codes
        operand = swizzled(request, side, halved, codes, codes.dtype, DEPTH, cluster_for(request, block))
        return _of_codes(request, plain._replace(b=operand) if side else plain._replace(a=operand), unit)

    return (Candidate(each, lambda _: depths, parts) for each in _scaled_shapes(bytewise, mma))


def _scaled_warpgroups(request: Request, mma: MmaConfig) -> Iterator[Candidate]:
    bytewise, shared = replace(request, a=request.a.codes, b=request.b.codes), min(map(grain, request.operands))

    def depths(sizing: Sizing) -> list[int]:
        return [each for each in dense.warpgroup_depths(request, mma, sizing, promotes=True) if each <= shared]

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        require(shared % block.k == 0, "a stage must lie within one block of scales")
        plain = dense.warpgroup_parts(bytewise, mma, sizing, block, promotes=True)
        unit = _as(ScaledWarpgroups, plain.unit, grain=block.k, leaves_constants=True)
        return _of_codes(request, plain._replace(planes=ALL_PLANES), unit)

    # A scale for each column takes registers, which are spared if a whole instruction's columns share one.
    right = request.operands[1]
    columns = math.prod(right.encoding.blocks) // right.depth_extent if right.encoding and right.depth_extent else 1
    widest = 128 if columns % 128 else 256
    sizings = (each for each in sizes.warpgroup_shapes(bytewise, mma) if _is_forced(request) or each.share[1] <= widest)
    return (Candidate(each, depths, parts) for each in sizings)


def _first_plane(request: Request, block: BlockShape) -> Operand:
    """A quantized A as it is, and the slab of its first plane of codes."""
    a = request.a
    assert a.quantized is not None
    per_byte, axis = 8 // a.quantized.values.widths[0], OUTER if a.axis == OUTER else DEPTH
    block = block._replace(m=block.m // per_byte) if axis == OUTER else block._replace(k=block.k // per_byte)
    return _coded(a, swizzled(request, 0, block, a.codes, a.codes.dtype, axis, 1))


def _check_depth(request: Request, block: BlockShape) -> None:
    assert request.a.encoding is not None
    depths = orders.depths(request.a.encoding)
    require(block.k in depths, f"it decodes {' or '.join(map(str, depths))} of these weights at a time")


def _decoding(request: Request) -> Iterator[Candidate]:
    """For a quantized A that is copied in the background, and a B of 16-bit floats."""
    mma, encoding = dense.find_config(request), request.a.encoding
    assert encoding is not None
    require(orders.shares_rows(mma), "it decodes weights for 16-bit floats only")
    require(request.a.axis == DEPTH, "it needs weights that are packed along K")
    require(orders.grain(encoding) >= 8, "it needs blocks of a multiple of 8 weights along K")

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        _check_depth(request, block)
        require(not request.strategy.register_tile or mma.n == sizing.share[1], "one instruction must span a share")
        plain = dense.warpgroup_parts(request, mma, sizing, block, promotes=False, decodes=True)
        unit = _as(DecodingWarpgroups, plain.unit, pairs_rows=True)
        return plain._replace(unit=unit, a=_first_plane(request, block), writer=None, planes=ALL_PLANES)

    def depths(sizing: Sizing) -> list[int]:
        return sizes.decoding_depths(request, sizing.block)

    return (Candidate(each, depths, parts) for each in sizes.decoding_shapes(request, mma))


def _unpacking(request: Request) -> Iterator[Candidate]:
    """For the same operands, where the weights are packed across K, as they are in a layer's backward pass."""
    mma, encoding = dense.find_config(request), request.a.encoding
    assert encoding is not None
    require(orders.shares_rows(mma), "it decodes weights for 16-bit floats only")
    require(orders.grain(encoding) >= 8, "it needs blocks of a multiple of 8 weights")

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        require(
            (block.m, block.k, sizing.share[0]) == (orders.STEP, unpacking.SIDE, unpacking.SIDE),
            f"it unpacks {orders.STEP}×{unpacking.SIDE} weights at a time, half in each warpgroup",
        )
        plain = dense.warpgroup_parts(request, mma, sizing, block, promotes=False, decodes=True)
        unit = _as(unpacking.UnpackingWarpgroups, plain.unit)
        return plain._replace(unit=unit, a=_first_plane(request, block), planes=ALL_PLANES)

    return (Candidate(each, lambda _: [unpacking.SIDE], parts) for each in sizes.unpacking_shapes(request, mma))


def _has_few_sums(request: Request) -> bool:
    """Whether its sums are cheaper to scale than its weights, and too few to occupy a workgroup."""
    strategy = request.strategy
    if strategy.subgroup_tile:
        return math.prod(strategy.subgroup_tile) <= _MOST_SLICED_SUMS
    return (strategy.block[1] if strategy.block else request.sizes.n) <= sizes.MOST_SLICED_VECTORS


def _decoding_fragments(request: Request) -> Iterator[Candidate]:
    """For the same operands, where there is no wgmma."""
    mma, encoding = dense.config_for_runs(request), request.a.encoding
    assert encoding is not None
    require(request.strategy.register_tile in (None, mma.shape), f"it multiplies by {mma}")

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        _check_depth(request, block)
        require(sizing.share[0] % mma.m == sizing.share[1] % mma.n == 0, f"{mma} does not divide {sizing.share}")
        unit = DecodingFragments(
            sizing.block,
            mma,
            sizing.share,
            request.target.subgroup_size,
            pairs_rows=True,
            run=orders.run_for(encoding),
            lags=request.strategy.loop == "multistage",
        )
        source = source_for(request, 1, axis=DEPTH)
        b = swizzled(request, 1, block, source, source.dtype, DEPTH, cluster_for(request, block))
        options: dict[str, object] = {"subgroup_tile": sizing.share, "register_tile": mma.shape}
        return Parts(unit, _first_plane(request, block), b, options, occupancy=1, planes=ALL_PLANES)

    depths = [orders.STEP] if encoding.order else [orders.STEP, orders.STEP // 2]
    return (Candidate(each, lambda _: depths, parts) for each in sizes.decoding_fragment_shapes(request, mma))


def _slices(shares: int, steps: int) -> int:
    """The fewest that make the busiest scheduler's work least. It takes two subgroups to keep one busy."""
    counts = [each for each in (1, 2, 4, 8) if each <= steps and (each == 1 or each * shares <= _SLICED_SUBGROUPS)]
    return min(counts, key=lambda each: max(2, cdiv(each * shares, SCHEDULERS)) / each)


def _sliced(request: Request) -> Iterator[Candidate]:
    """For the same operands, where B is a few dozen vectors."""
    mma, encoding, lanes = dense.config_for_runs(request), request.a.encoding, request.target.subgroup_size
    assert encoding is not None
    require(request.strategy.register_tile in (None, mma.shape), f"it multiplies by {mma}")
    is_in_lockstep = request.strategy.loop != "specialized"
    require(not (is_in_lockstep and request.strategy.loaders), "with so few vectors, all its threads multiply")
    table = PairTable.of(encoding.quantized, mma.a_dtype, request.target)

    def parts(sizing: Sizing, block: BlockShape) -> Parts:
        (rows, vectors), joined = sizing.share, sizing.splits if sizing.joined else 1
        require(
            block.m % rows == rows % mma.m == vectors % mma.n == 0 and rows * vectors <= _MOST_SLICED_SUMS,
            f"its block and shares are multiples of {mma.m}×{mma.n}, with up to {_MOST_SLICED_SUMS} sums in a share",
        )
        require(block.k / orders.STEP in (1, 2, 4, 8), f"a stage is 1, 2, 4 or 8 times {orders.STEP} deep")
        require(block.m % (8 * joined) == 0, f"{joined} workgroups cannot share {block.m} rows in eights")
        slices = _slices(math.prod(sizing.block) // (rows * vectors), block.k // orders.STEP)
        unit = Sliced(
            sizing.block,
            QuantizedProducts(mma, sizing.share, orders.lane_run(encoding), table),
            slices,
            block.k // slices,
            lanes,
        )
        layout, source = unit.result_layout(), source_for(request, 1, axis=DEPTH)
        holders = math.prod(digit.size for digit in layout.lanes if digit.step)
        join = Join(joined, cdiv(holders, lanes), layout.length * lanes, float32) if joined > 1 else None
        b = swizzled(request, 1, block, source, source.dtype, DEPTH, 1)
        options: dict[str, object] = {"subgroup_tile": sizing.share, "register_tile": mma.shape}
        # Given no budget, ptxas saves registers by working out every address afresh.
        return Parts(unit, _first_plane(request, block), b, options, join=join, occupancy=1, planes=ALL_PLANES)

    def depths(sizing: Sizing) -> list[int]:
        return sizes.sliced_depths(request, sizing.block)

    return (Candidate(each, depths, parts) for each in sizes.sliced_shapes(request, mma))
