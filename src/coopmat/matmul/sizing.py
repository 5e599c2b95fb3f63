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

# Fitted on an H100, in clocks and bytes per clock. Other GPUs rank the candidates much the same.
_LINK_RATE = 75  # from the L2 to one multiprocessor
_L2_RATE = 54  # for each multiprocessor, when all are reading
_MEMORY_RATE = 13  # likewise, from DRAM
_STORE_RATE = 30
_BLOCK_CLOCKS = 500  # between one block's last product and the next's first, besides its stores
_SPLIT_CLOCKS = 4000  # a second kernel
_STEP_CLOCKS = 250  # the least in which a warpgroup turns a stage over
_DECODING_CLOCKS = 0.11  # for a warpgroup to decode one weight
_EMPTY_ROW_CLOCKS = 10  # for TMA to fill one row of a box that lies past the edge with zeros


class Shape(NamedTuple):
    """A block's M and N, the share of it that each team of threads owns, and the number of splits."""

    block: Pair
    share: Pair
    splits: int
    cost: float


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
    """Splitting K pays only when the blocks alone leave most processors idle."""
    batch, m, n, k = request.sizes
    if request.strategy.splits:
        return [request.strategy.splits]
    blocks = max(1, batch * cdiv(m, block[0]) * cdiv(n, block[1]))
    room = SPLIT_BYTES // max(1, batch * m * n * request.precision.sum.itemsize)
    most = min(request.target.processors // blocks, k // least_depth, room, _MAX_SPLITS)
    return [1] if most < 2 or request.target.software or request.target.serial else sorted({1, cdiv(most, 2), most})


def _shapes(
    request: Request,
    block: Pair,
    share: Pair,
    clocks: float,
    least_depth: int,
    *,
    shallow: bool = False,
    direct: bool = False,
) -> Iterator[Shape]:
    """`clocks` is how long a block's arithmetic takes for each element of K.

    `shallow` steps read DRAM in short runs, and need every processor to keep it busy. `direct` stores scatter.
    """
    batch, m, n, k = request.sizes
    processors, left, right = request.target.processors, request.a.element_bytes, request.b.element_bytes
    for splits in _splits(request, block, least_depth):
        items = max(1, batch * cdiv(m, block[0]) * cdiv(n, block[1]) * splits)
        rate = min(_LINK_RATE, _L2_RATE * processors / min(items, processors))
        depth = max(clocks, (min(block[0], m) * left + min(block[1], n) * right) / rate) * cdiv(k, splits)
        stored = math.prod(block) * (request.precision.sum if splits > 1 else request.out.dtype).itemsize
        main = cdiv(items, processors) * (depth + _BLOCK_CLOCKS + (4 if direct else 1) * stored / _STORE_RATE)
        idle = max(0, 1 - items / processors)
        memory = (1.06 + idle / 4 if shallow else 1) * batch * (m * left + n * right) * k / (_MEMORY_RATE * processors)
        adding = _SPLIT_CLOCKS + splits * (20 + batch * m * n * 8 / (_STORE_RATE * processors)) if splits > 1 else 0
        yield Shape(block, share, splits, max(main, memory) + min(main, memory) / 8 + adding)


def is_thin(block: Pair) -> bool:
    """Such a block has so little to do for each step that its steps should be twice as deep."""
    return sum(block) <= 80


def warpgroup_shapes(request: Request, unit: MmaConfig) -> Iterator[Shape]:
    widths = (256, 192, 128, 64, 32, 16, 8)
    shares = [(64, width) for width in widths] + [(128, 48)] + [(128, 128)] * bool(request.strategy.block)
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, [(2, 1), (1, 1)]):
        # Narrower products move more operands for the same work, and large ones run at the card's power limit.
        products = math.prod(block) / (128 * unit.k) * (0.9 + 25.6 / max(share[1], 128))
        # Each product reads its A and B from shared memory, 128 bytes a clock.
        reads = math.prod(block) / math.prod(share) * sum(share) / (4 * unit.k)
        crowded = math.prod(block) > 2 * math.prod(share)
        empty = max(0, block[0] - request.sizes.m) + max(0, block[1] - request.sizes.n)
        turnover = max(_STEP_CLOCKS / (1 + is_thin(block)), empty * _EMPTY_ROW_CLOCKS) / (4 * unit.k)
        clocks = max(products, reads, turnover) * (1 + crowded)
        direct = share[1] > 32 and share[1] % 64 != 0
        yield from _shapes(request, block, share, clocks, 256, shallow=not is_thin(block), direct=direct)


def decoding_shapes(request: Request, unit: MmaConfig) -> Iterator[Shape]:
    shares = [(64, width) for width in (256, 128, 64, 32, 16)]
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, [(2, 1), (1, 1)]):
        products = math.prod(block) / (128 * unit.k) * 1.15
        clocks = max(products, share[0] * _DECODING_CLOCKS + products / 3)
        yield from _shapes(request, block, share, clocks, 512, direct=block[1] > 128)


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
