"""The sizes worth trying for each kind of tile, and a rough cost of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from coopmat.errors import InvalidConfigError
from coopmat.lang import cdiv
from coopmat.matmul.request import Request
from coopmat.matmul.stages import DEPTH, OUTER
from coopmat.targets import MmaConfig

Pair = tuple[int, int]

# Partial sums may take this much scratch memory.
SPLIT_BYTES = 64 << 20
_MAX_SPLITS = 128
# With more vectors than this, a GPU does better to stage both operands, and a CPU to pack the matrix.
MOST_VECTORS, MOST_STREAMED_ROWS = 8, 4

# Fitted to 1,300 timings of 112 shapes on an H200, in clocks and bytes per clock. Other GPUs rank them much the same.
_LINK_RATE = 54  # from the L2 to one multiprocessor
_L2_RATE = 89  # for each multiprocessor, when all are reading
_MEMORY_RATE = 20  # likewise, from DRAM
_STORE_RATE, _SUMS_STORE_RATE, _ADDING_RATE = 8.3, 53, 14
_SCATTERED_STORES = 2.3  # times as slow
_SHALLOW_READS = 1.13  # likewise
_REPEATED_READS = 1.25  # likewise, where a few blocks ask at once for the same part of a far larger operand
_BLOCK_CLOCKS = 360  # between one block's last product and the next's first, besides its stores
_SECOND_KERNEL_CLOCKS, _SPLIT_CLOCKS = 4000, 30
_STEP_CLOCKS = 297  # the least in which a warpgroup turns a stage over
_DECODING_CLOCKS = 0.11  # for a warpgroup to decode one weight
_EMPTY_ROW_CLOCKS = 3.8  # for TMA to fill one row of a box that lies past the edge with zeros
# Limits that are close to each other add up a little: the time is this norm of them, not quite their maximum.
_NORM = 4.6


class Shape(NamedTuple):
    """A block's M and N, the share of it that each team of threads owns, and the number of splits."""

    block: Pair
    share: Pair
    splits: int
    cost: float
    joined: bool = False


def _pairs(request: Request, share: Pair | None, shares: list[Pair], teams: list[Pair]) -> Iterator[tuple[Pair, Pair]]:
    block = request.strategy.block
    if block is None:
        for each, (down, across) in itertools.product([share] if share else shares, teams):
            yield (each[0] * down, each[1] * across), each
    else:
        if share and (block[0] % share[0] or block[1] % share[1]):
            raise InvalidConfigError(f"a share of {share} does not divide a block of {block}")
        fitting = [each for each in shares if block[0] % each[0] == block[1] % each[1] == 0]
        yield from ((block[:2], each) for each in ([share] if share else [*fitting, block[:2]]))


def _splits(request: Request, block: Pair, least_depth: int) -> list[int]:
    """Splitting K pays only when the blocks alone leave processors idle in the first wave or two."""
    (batch, m, n, k), target = request.sizes, request.target
    if request.strategy.splits or target.software or target.serial:
        return [request.strategy.splits or 1]
    blocks = max(1, batch * cdiv(m, block[0]) * cdiv(n, block[1]))
    room = SPLIT_BYTES // max(1, batch * m * n * request.precision.sum.itemsize)
    filling = target.processors // blocks
    wanted = (1, cdiv(filling, 2), filling, 2 * target.processors // blocks * (filling < 3))
    return sorted({max(1, min(each, k // least_depth, room, _MAX_SPLITS)) for each in wanted})


def _shapes(
    request: Request,
    block: Pair,
    share: Pair,
    clocks: float,
    least_depth: int,
    *,
    empty_row: float = 0,
    shallow: bool = False,
    direct: bool = False,
) -> Iterator[Shape]:
    """For each element of K, a block's arithmetic takes `clocks`, and a row that is past an edge `empty_row`.

    `shallow` steps read DRAM in short runs. `direct` stores scatter.
    """
    (batch, m, n, k), processors = request.sizes, request.target.processors
    sides = list(zip((m, n), block, (request.a.element_bytes, request.b.element_bytes), strict=True))
    repeats = (m > block[0] and n > 8 * m) or (n > block[1] and m > 8 * n)
    for splits in _splits(request, block, least_depth):
        items = max(1, batch * cdiv(m, block[0]) * cdiv(n, block[1]) * splits)
        full_waves, last_wave = divmod(items - 1, processors)
        # A single wave is as slow as its worst block.
        empty = [-size % side / (max(1, cdiv(size, side)) if full_waves else 1) for size, side, _ in sides]
        moved = sum((side - rows) * itemsize for (_, side, itemsize), rows in zip(sides, empty, strict=True))
        fresh = batch * splits * sum(size * itemsize for size, _, itemsize in sides) / items
        fresh *= (_SHALLOW_READS if shallow else 1) * (_REPEATED_READS if repeats else 1)
        own = max(clocks, moved / _LINK_RATE + sum(empty) * empty_row)
        shared = moved / _L2_RATE, fresh / _MEMORY_RATE
        waves = [(full_waves, 1), (1, (last_wave + 1) / processors)]
        main = sum(count * _norm(own, *(busy * each for each in shared)) for count, busy in waves) * k / splits
        stores = request.out.dtype.itemsize / _STORE_RATE if splits == 1 else 4 / _SUMS_STORE_RATE
        ends = (full_waves + 1) * (_BLOCK_CLOCKS + math.prod(block) * stores * (_SCATTERED_STORES if direct else 1))
        adding = _SECOND_KERNEL_CLOCKS + splits * (_SPLIT_CLOCKS + batch * m * n * 8 / (_ADDING_RATE * processors))
        yield Shape(
            block, share, splits, main + ends + adding * (splits > 1), bool(request.strategy.joined) and splits > 1
        )


def _norm(*limits: float) -> float:
    return float(sum(limit**_NORM for limit in limits) ** (1 / _NORM))


def is_thin(block: Pair) -> bool:
    """Such a block has so little to do for each step that its steps should be twice as deep."""
    return sum(block) <= 80


def warpgroup_shapes(request: Request, unit: MmaConfig) -> Iterator[Shape]:
    widths = (256, 224, 192, 160, 128, 96, 64, 48, 32, 16, *[8] * (request.sizes.n <= 8))
    shares = [(64, width) for width in widths] + [(128, 48)] + [(128, 128)] * bool(request.strategy.block)
    teams = [(2, 1)] * (request.sizes.n > 16) + [(1, 1)]  # a thin product needs every processor to read
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, teams):
        # Narrower products move more operands for the same work, and large ones run at the card's power limit.
        # Widths between the multiples of 64 are stored, and may be loaded, in narrower pieces.
        products = math.prod(block) / (128 * unit.k) * (0.9 + 25.6 / max(share[1], 128))
        # Each product reads its A and B from shared memory, 128 bytes a clock.
        reads = math.prod(block) / math.prod(share) * sum(share) / (4 * unit.k)
        crowded = math.prod(block) > 2 * math.prod(share)
        turnover = _STEP_CLOCKS / (1 + is_thin(block)) / (4 * unit.k)
        clocks = max(products * (1.02 if share[1] % 64 else 1), reads, turnover) * (1 + crowded)
        direct = request.out.axis != 1
        empty_row = _EMPTY_ROW_CLOCKS / (4 * unit.k)
        yield from _shapes(
            request, block, share, clocks, 256, empty_row=empty_row, shallow=not is_thin(block), direct=direct
        )


def decoding_shapes(request: Request, unit: MmaConfig) -> Iterator[Shape]:
    shares = [(64, width) for width in (256, 128, 64, 32, 16)]
    for block, share in _pairs(
        request, request.strategy.subgroup_tile, shares, [(2 if request.sizes.m > 64 else 1, 1)]
    ):
        products = math.prod(block) / (128 * unit.k) * (1 + 38 / max(share[1], 128))
        clocks = max(products, share[0] * _DECODING_CLOCKS + products / 3)
        yield from _shapes(request, block, share, clocks, 512)


def fragment_shapes(request: Request, mma: MmaConfig) -> Iterator[Shape]:
    target = request.target
    # Software drivers take minutes to compile long kernels, and emulated fragments fill the registers.
    most = math.prod(mma.shape[:2]) * (1 if mma.emulated and mma.m > 8 else 4)
    if not (target.software or mma.emulated):
        most = (
            (target.registers + 1)
            * 2
            * target.subgroup_size
            // max(4, mma.acc_dtype.itemsize)
            // (2 if mma.acc_dtype.bits == 64 else 1)
        )
    shares = [(64, 64), (32, 128), (64, 32), (32, 32), (16, 32), (16, 16), mma.shape[:2]]
    shares = [each for each in shares if each[0] % mma.m == each[1] % mma.n == 0 and math.prod(each) <= most]
    # Prefetching is fastest with the block's long side on the operand that is contiguous along K.
    tall = request.strategy.loop == "prefetching" and (request.a.axis, request.b.axis) == (DEPTH, OUTER)
    # A ring of background copies runs best as two small workgroups on each processor.
    teams = [
        (2, 2),
        (1, 4),
        (4, 1),
        (2, 1),
        (1, 1),
        *[(4, 2) if tall else (2, 4)] * (not target.software and request.strategy.loop != "multistage"),
    ]
    if request.strategy.reader == "ordered":
        teams = [(4, 1), (2, 1), (1, 1)]
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, teams):
        subgroups = math.prod(block) // math.prod(share)
        rate = (64 if mma.emulated else 96 * mma.k) * min(1, subgroups / 4) / (1 + 8 / share[0] + 8 / share[1])
        yield from _shapes(request, block, share, math.prod(block) / rate, 256)


def register_shapes(request: Request) -> Iterator[Shape]:
    target, forced = request.target, request.strategy.register_tile
    if forced and len(forced) != 2:
        raise InvalidConfigError(f"with no matrix unit, `register_tile` is M and N, not {forced}")
    small = target.software or target.serial
    shares = [(8, 8)] * (not small and request.precision.sum.bits <= 32) + [(4, 4), (1, 4), (4, 1), (1, 1)]
    teams = [(8, 8), (4, 4)] if small else [(16, 16), (8, 16), (8, 8), (4, 32), (2, 32)]
    for block, share in _pairs(request, (forced[0], forced[1]) if forced else None, shares, teams):
        threads = math.prod(block) // math.prod(share)
        rate = 128 * min(1, threads / 256) ** 0.5 / (1 + 1 / share[0] + 1 / share[1])
        yield from _shapes(request, block, share, math.prod(block) / rate, 128)


def vector_shapes(request: Request) -> Iterator[Shape]:
    block = request.strategy.block[:2] if request.strategy.block else (1, 4)
    return _shapes(request, block, block, math.prod(block) / 8, 2048)
