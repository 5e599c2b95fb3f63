"""Sizes the matrix-vector kernels. The aim is to have enough loads in flight on every processor."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace

from coopmat.dtypes import float32
from coopmat.ir.types import BUFFER_ALIGNMENT, VECTOR_LANES
from coopmat.lang import cdiv
from coopmat.lang.conversions import working_type
from coopmat.library.gemm.planning.costs import splits_with_room
from coopmat.library.gemm.planning.dense import config_for_runs
from coopmat.library.gemm.planning.request import (
    Design,
    Request,
    Source,
    require,
    require_shared_bytes,
    require_threads,
)
from coopmat.library.gemm.planning.sizing import MOST_VECTORS
from coopmat.library.gemm.schedule import BlockShape
from coopmat.library.gemv import simple
from coopmat.library.gemv.base import Dot, Matvec
from coopmat.library.gemv.coalesced import ByColumns, ByRows
from coopmat.library.gemv.fragments import ByMma
from coopmat.library.gemv.partials import Partials
from coopmat.quant import orders
from coopmat.quant.encoding import SIDE
from coopmat.targets import MmaConfig, Target
from coopmat.targets.nvidia import REGISTER_FILE
from coopmat.tiles.dot.pairs import PairTable
from coopmat.tiles.dot.runs import SPREAD_VECTORS, DenseProducts, Products, QuantizedProducts, SpreadProducts
from coopmat.tiles.slabs import DEPTH, OUTER

_SIMPLE_THREADS = 64
# So many threads on each processor hide the latency of memory.
_BUSY_THREADS = 1024


def _power_of_two(least: int, low: int, high: int) -> int:
    """The first power of two that is at least `least`, clamped between `low` and `high`."""
    return max(low, min(1 << max(least - 1, 0).bit_length(), high))


def designs(request: Request) -> Iterator[Design]:
    strategy, target = request.strategy, request.target
    kernels = {"coalesced": _coalesced, "mma": _by_mma}
    if strategy.reader not in kernels:
        require(not (strategy.block or strategy.register_tile), "its sizes are fixed")
    algorithm, inferred = kernels.get(strategy.reader or "", _simple)(request)
    require_threads(target, algorithm.threads)
    splits = strategy.splits or (_splits(request, algorithm) if strategy.reader in kernels else 1)
    yield Design(algorithm, replace(strategy, splits=splits, **inferred), request.a, request.b)  # type: ignore[arg-type]


def _splits(request: Request, algorithm: Matvec) -> int:
    """How many ways to split K. Only a matrix with a few long rows needs a split-K to fill the device."""
    (batch, m, n, k), target = request.sizes, request.target
    workgroups = max(1, batch * cdiv(m, algorithm.block.m) * cdiv(n, algorithm.block.n))
    most = min(2 * target.processors // workgroups, k // max(8 * algorithm.step, 2048), splits_with_room(request))
    return most if most >= 4 and not target.software else 1


def _dot(request: Request) -> tuple[Dot, dict[str, object]]:
    total, wanted = request.precision.sum, request.strategy.packed_dot
    possible = Dot.can_pack(request.a.dtype, request.b.dtype, total)
    require(possible or not wanted, "`packed_dot` is for 8-bit integers that are summed in 32 bits")
    packed = possible and wanted is not False
    return Dot(total, packed), {"packed_dot": packed if possible else None}


def _simple(request: Request) -> tuple[Matvec, dict[str, object]]:
    (dot, inferred), lanes = _dot(request), request.target.subgroup_size
    threads = min(max(_SIMPLE_THREADS, lanes), request.target.max_workgroup_size)
    if request.strategy.reader == "workgroup_shared":
        return simple.WorkgroupShared(BlockShape(SIDE, 1, SIDE), threads, dot), inferred
    if request.strategy.reader == "subgroup":
        return simple.Broadcasting(BlockShape(SIDE * threads, 1, SIDE * lanes), threads, dot), inferred
    return simple.Naive(BlockShape(SIDE * threads, 1, SIDE), threads, dot), inferred


def _coalesced(request: Request) -> tuple[Matvec, dict[str, object]]:
    strategy, target, a = request.strategy, request.target, request.a
    require(not a.quantized or request.precision.sum is float32, "it sums quantized weights in f32")
    by_columns, (dot, inferred) = a.axis == OUTER, _dot(request)
    line = SIDE if a.encoding and not a.quantized else BUFFER_ALIGNMENT // a.dtype.itemsize
    if a.quantized:
        line = 8 if a.axis != DEPTH else min(32, 8 * BUFFER_ALIGNMENT // a.quantized.values.widths[0])
        held = _vectors(request, 8) + 2 * (request.sizes.n > 1)  # with several vectors, decoded weights are kept
        while line > 8 and not strategy.register_tile and line * held > _room(target):
            line //= 2
    block, share = (_column_sizes if by_columns else _row_sizes)(request, line)
    block, share = BlockShape(*(strategy.block or block)), strategy.register_tile or share
    m_threads, k_threads = block.m // share[0], block.k // share[-1]
    require(
        len(share) == 2
        and (m_threads * share[0], k_threads * share[1]) == (block.m, block.k)
        and (share[0] == line if by_columns else share[1] % line == 0 and share[0] in (1, *VECTOR_LANES))
        and k_threads & k_threads - 1 == 0,
        f"a block of {block} must hold a power of two of {share} along K, and a thread whole lines of {line}",
    )
    require(
        by_columns or m_threads * k_threads % target.subgroup_size == 0, f"a block of {block} needs whole subgroups"
    )
    parts = k_threads if by_columns else cdiv(k_threads, target.subgroup_size)
    require_shared_bytes(target, parts * block.n * block.m * working_type(request.precision.sum).itemsize)
    algorithm = (ByColumns if by_columns else ByRows)(block, m_threads * k_threads, dot, (share[0], share[1]), line)
    return algorithm, inferred | {"block": tuple(block), "register_tile": share}


def _room(target: Target) -> int:
    """How many of the vectors' elements, or how many sums, a thread may hold at once."""
    return (target.registers - target._budget.spare) // 2 if target._budget else sys.maxsize


def _vectors(request: Request, line: int) -> int:
    """How many vectors to take in one pass over the matrix."""
    return _power_of_two(request.sizes.n, 1, min(MOST_VECTORS, 1 << (_room(request.target) // line).bit_length() - 1))


def _row_sizes(request: Request, line: int) -> tuple[BlockShape, tuple[int, ...]]:
    (batch, m, _, k), target = request.sizes, request.target
    vectors, small = _vectors(request, 8), target.software or target.serial
    threads = min(max(16 if small else 128, target.subgroup_size), target.max_workgroup_size)
    if small:
        rows, lines, k_threads = 1, 1, _power_of_two(k // line, 1, threads)
    elif vectors == 1 and not request.a.encoding:  # small workgroups shorten the launch's idle tail
        threads, lines = min(2 * threads, target.max_workgroup_size), 2
        rows, k_threads = 1 if line <= 4 else 2, _power_of_two(k // (lines * line), 1, threads)
        k_threads = _filling(k_threads, 2 * target.subgroup_size, cdiv(k, lines * line))
    else:  # a thread converts the vectors' elements once for all its rows
        rows = _power_of_two(m, 1, 4)
        wanted = _BUSY_THREADS * target.processors // max(1, batch * cdiv(m, rows))
        # Decoding takes so many registers that more threads than those would not all be resident.
        least = wanted // 2 + 1 if request.a.quantized else wanted
        k_threads = min(_power_of_two(least, 64, threads), _power_of_two(k // line, 1, threads))
        if request.a.quantized:
            k_threads = _filling(k_threads, max(wanted // 2, target.subgroup_size), cdiv(k, line))
        is_full = request.a.quantized or (target._budget and vectors > 2)
        lines = 1 if is_full else _power_of_two(k // (k_threads * line), 1, 8 // rows)
    return BlockShape(threads // k_threads * rows, vectors, k_threads * lines * line), (rows, lines * line)


def _filling(threads: int, least: int, shares: int) -> int:
    """A last step that is mostly empty takes as long as any other, so take fewer threads if they fill it."""
    counts = [each for each in (threads, threads // 2, threads // 4) if each >= min(threads, least)]
    return min(counts, key=lambda each: cdiv(shares, each) * each)


def _column_sizes(request: Request, line: int) -> tuple[BlockShape, tuple[int, ...]]:
    (_, m, _, k), target = request.sizes, request.target
    vectors, small = min(_vectors(request, line), 64 // line), target.software or target.serial
    room = min(target.max_shared_bytes, 32768) // (line * vectors * working_type(request.precision.sum).itemsize)
    threads = min(16 if small else 256, target.max_workgroup_size, 1 << max(room, 1).bit_length() - 1)
    m_threads = _power_of_two(cdiv(m, line), 1, min(8, threads))  # eight threads read one whole cache line
    k_threads = _power_of_two(k, 1, threads // m_threads)
    lines = 1 if small else _power_of_two(k // k_threads, 1, 8 if _room(target) >= 64 else 4)
    return BlockShape(m_threads * line, vectors, k_threads * lines), (line, lines)


def _by_mma(request: Request) -> tuple[Matvec, dict[str, object]]:
    strategy, target, a = request.strategy, request.target, request.a
    require(not strategy.packed_dot, "it has no `packed_dot`")
    encoding = a.encoding if a.quantized else None
    mma = config_for_runs(request)

    rows, vectors, subgroups, step, registers = _fragment_sizes(request, mma)
    step = strategy.register_tile[-1] if strategy.register_tile else step if not strategy.block else orders.STEP
    if (block := strategy.block or (rows, vectors, subgroups * step)) != (rows, vectors, subgroups * step):
        (rows, vectors, _), registers = block, 128 if block[0] * block[1] <= 768 else 256
    require(
        rows % mma.m == block[2] % step == 0
        and (vectors % mma.n == 0 or (vectors == SPREAD_VECTORS and _spreads(a)))
        and step == _power_of_two(step, orders.STEP, 1024),
        f"its block is a multiple of {mma.m}×{mma.n}, and of a step that is a power of two from {orders.STEP} to 1024",
    )
    require(strategy.register_tile in (None, (rows, step)), f"each subgroup takes all {rows} rows of the block")
    partial_bytes = Partials(block[2] // step, max(vectors, mma.n), rows).nbytes
    require_shared_bytes(target, partial_bytes)
    threads = block[2] // step * target.subgroup_size
    # Given no budget, ptxas saves registers by waiting for each load before it issues the next.
    occupancy = max(1, REGISTER_FILE // registers // max(threads, 128))
    products: Products = DenseProducts(mma, (rows, vectors), 8)
    if encoding:
        # A prepared order fixes how many codes a lane takes in a row. Otherwise it takes many, for wide loads.
        run = orders.lane_run(encoding) if encoding.order else min(16, orders.grain(encoding) // orders.ROW_LANES)
        has_room = partial_bytes + PairTable.nbytes <= target.max_shared_bytes
        table = PairTable.of(encoding.quantized, mma.a_dtype, target) if has_room else None
        kind = SpreadProducts if vectors == SPREAD_VECTORS else QuantizedProducts
        products = kind(mma, (rows, vectors), run, table)
    settled = bool(encoding and encoding.settled)
    algorithm = ByMma(BlockShape(rows, vectors, step), threads, products, occupancy, settled)
    return algorithm, {"block": block, "register_tile": (rows, step)}


def _spreads(a: Source) -> bool:
    """Whether it has short blocks with several factors, all of which can be applied after the product."""
    if a.encoding is None or a.quantized is None or a.quantized.having("zero_point"):
        return False
    return len(a.quantized.factors) > 1 and orders.grain(a.encoding) <= 32


def _fragment_sizes(request: Request, mma: MmaConfig) -> tuple[int, int, int, int, int]:
    """Rows, vectors, subgroups, the length of a step, and each thread's registers.

    Where one wave of workgroups does it all, they are made just large enough to fill the processors. Smaller ones
    would be placed unevenly, since they start while the previous launch is ending.
    """
    (batch, m, n, k), target, format = request.sizes, request.target, request.a.quantized
    vectors, bits = _power_of_two(n, mma.n, 4 * mma.n), 8 * request.a.element_bytes
    tiles = cdiv(batch * cdiv(m, mma.m) * cdiv(n, vectors), target.processors)
    # Whether the weights take few registers to decode.
    light = format and bits <= 4 and len(format.factors) == 1 and request.a.depth_extent % orders.STEP == 0
    if vectors == mma.n:
        rows, step = mma.m, orders.STEP * (2 if k >= 2048 and format else 1)
        # A short dense matrix does best with few subgroups, each of which has many loads in flight.
        registers = 64 if light else 128 if bits in (5, 6) or (tiles <= 2 and not format) else 80
        if format and tiles <= 8:  # then all run at once, with as many subgroups as leave room for that
            registers = 64 if tiles > 6 and bits <= 4 else registers
            subgroups = min(16, max(4, REGISTER_FILE // registers // target.subgroup_size // tiles // 2 * 2))
        else:
            subgroups = 8
    else:  # taller blocks read the vectors fewer times
        rows, step = mma.m * (tiles if tiles <= 3 else 2), orders.STEP
        registers = 128 if rows * vectors <= (768 if light else 512 if format else 256) else 256
        subgroups = REGISTER_FILE // registers // target.subgroup_size // (1 if tiles <= 3 else 2 if tiles <= 8 else 4)
    room = target.max_shared_bytes // Partials(1, vectors, rows).nbytes
    vectors = SPREAD_VECTORS if n <= SPREAD_VECTORS and _spreads(request.a) else vectors
    return rows, vectors, max(1, min(subgroups, k // step, room)), step, registers
