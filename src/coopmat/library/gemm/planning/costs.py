"""A rough time for a whole product in blocks of one size, for each way of splitting K that is worth trying."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.lang import cdiv
from coopmat.library.gemm.planning.request import Request
from coopmat.targets import Feature
from coopmat.targets.nvidia import MAX_CLUSTER, resident_clusters
from coopmat.tiles.slabs import OUTER

Pair = tuple[int, int]

# Partial sums may take this much scratch memory; or, if they are joined, this much shared memory.
SPLIT_BYTES, _INBOX_BYTES = 64 << 20, 80 << 10
_MAX_SPLITS = 128
# A larger block that was joined would have room for only three stages, which are too few.
_JOINED_AREA = 128 * 192
# Operands that total this much dwarf the L2.
_SHARING_BYTES = 96 << 20

# Fitted to 2,000 timings on an H200, in clocks and bytes per clock. Other GPUs rank sizes much the same.
_LINK_RATE = 60  # from the L2 to one multiprocessor
_L2_RATE = 99  # for each multiprocessor, when all are reading
_MEMORY_RATE = 27.8  # likewise, from DRAM
_STORE_RATE, _SUMS_STORE_RATE = 11.8, 60  # of results, and of partial sums
_ADDING_RATE, _JOINING_RATE = 12.5, 6.9  # of partial sums, into a second kernel and across a cluster
_COLUMN_STORES, _SCATTERED_STORES = 1.34, 1.75  # times as slow, for a result that lies by columns: staged, and not
_SHALLOW_READS = 1.12  # times as slow, where a step reads DRAM in short runs
_REPEATED_READS = 0.34  # slower, for each further block that asks at once for the same part of a far larger operand
_BLOCK_CLOCKS = 395  # between one block's last product and the next's first, besides its stores
_START_CLOCKS = 1740  # for a workgroup that takes another's place
_SECOND_KERNEL_CLOCKS, _SPLIT_CLOCKS, _JOIN_CLOCKS = 4170, 96, 360
_EMPTY_ROW_CLOCKS = 2.9  # for TMA to fill one row of a box that lies past the edge with zeros
# Limits that are close to each other add up a little: the time is this norm of them, not quite their maximum.
_NORM = 2.48


class Sizing(NamedTuple):
    """A block's M and N, the share of it that each team of threads owns, and how K is split."""

    block: Pair
    share: Pair
    splits: int
    joined: bool
    cost: float


class Traits(NamedTuple):
    """How a block moves data. The defaults cost nothing."""

    # The length of a row of TMA's box, if the rows that it fills with zeros matter.
    box_depth: int = 0
    # Whether a step reads DRAM in short runs.
    shallow: bool = False
    # Whether a share that lies past the edge is left unloaded.
    rests: bool = False
    # Whether a result that lies by columns passes through shared memory; None if that makes no difference.
    stages_columns: bool | None = None
    # Whether a cluster can add up its splits.
    joins: bool = False


_PLAIN = Traits()


def estimates(
    request: Request, block: Pair, share: Pair, clocks: float, least_depth: int, traits: Traits = _PLAIN
) -> Iterator[Sizing]:
    """For each element of K, a block's arithmetic takes `clocks`. No split is shorter than `least_depth`."""
    batch, m, n, k = request.sizes
    blocks, most = max(1, batch * cdiv(m, block[0]) * cdiv(n, block[1])), max(1, k // least_depth)
    separate = _separate_splits(request, block, blocks, most)
    for joined, choices in ((False, separate), (True, _joined_splits(request, block, blocks, most, traits))):
        for splits in choices:
            yield Sizing(block, share, splits, joined, _time(request, block, blocks, splits, joined, clocks, traits))


def shares_b(request: Request, block: Pair) -> bool:
    """Whether two workgroups should load B together: if the operands dwarf the L2, or only they read a long B."""
    (_, m, n, k), rows = request.sizes, cdiv(request.sizes.m, block[0])
    if request.strategy.loop != "specialized" or not request.target.has(Feature.WGMMA) or min(block) < 128 or rows % 2:
        return False
    # A forced width may not halve into what TMA loads: rows in eights, or 32 bytes of each where B lies along N.
    if block[1] // 2 % (8 if request.b.axis != OUTER else max(8, 32 // request.b.dtype.itemsize)):
        return False
    if rows == 2:
        return n > 8 * m and k >= 1024
    # fp8's units get through their operands twice as fast, and its scales are in the L2 too.
    weight = 4 if request.a.codes.dtype.is_float and request.a.element_bytes == 1 else request.a.element_bytes
    return (m + n) * k * weight >= _SHARING_BYTES


def splits_with_room(request: Request) -> int:
    """How many splits' partial sums fit in their scratch memory."""
    batch, m, n, _ = request.sizes
    return SPLIT_BYTES // max(1, batch * m * n * request.precision.sum.itemsize)


def _separate_splits(request: Request, block: Pair, blocks: int, most: int) -> list[int]:
    """Splitting K pays only when the blocks alone leave processors idle in the first wave or two."""
    target, strategy = request.target, request.strategy
    if strategy.joined and strategy.splits != 1:
        return []
    if strategy.splits or target.software or target.serial:
        return [strategy.splits or 1]
    filling = target.processors // blocks
    wanted = (1, cdiv(filling, 2), filling, 2 * target.processors // blocks * (filling < 3))
    return sorted({max(1, min(each, most, splits_with_room(request), _MAX_SPLITS)) for each in wanted})


def _joined_splits(request: Request, block: Pair, blocks: int, most: int, traits: Traits) -> list[int]:
    """The sizes of cluster at which every block runs in the first wave, unless the strategy asks for others."""
    target, strategy = request.target, request.strategy
    counts = range(2, MAX_CLUSTER + 1) if strategy.splits is None else [strategy.splits] * (strategy.splits > 1)
    if strategy.joined:
        if counts and not traits.joins:
            raise InvalidConfigError("only wgmma's splits can be joined, and mma's on quantized × 16-bit floats")
        if counts and not target.has(Feature.CLUSTERS):
            raise UnavailableError(f"{target.name} does not have clusters")
        return list(counts)
    able = traits.joins and strategy.loop == "specialized" and target.has(Feature.CLUSTERS)
    free = strategy.joined is None and not strategy.persistent and strategy.cluster in (None, 1)
    roomy = math.prod(block) <= _JOINED_AREA and 2 * blocks <= target.processors
    if not (able and free and roomy and request.precision.sum.bits == 32):
        return []
    return [
        splits
        for splits in counts
        if splits <= min(most, MAX_CLUSTER)
        and blocks <= resident_clusters(target.processors, splits)
        and cdiv(block[0] // 16, splits) * (splits - 1) * 16 * block[1] * 4 <= _INBOX_BYTES
    ]


def _time(
    request: Request, block: Pair, blocks: int, splits: int, joined: bool, clocks: float, traits: Traits
) -> float:
    """In clocks: the waves of blocks along K, then each wave's stores, then adding up the splits."""
    (batch, m, n, k), processors = request.sizes, request.target.processors
    places = splits * resident_clusters(processors, splits) if joined else processors
    full_waves, last_wave = divmod(blocks * splits - 1, places)
    counts, a_bytes, b_bytes = (cdiv(m, block[0]), cdiv(n, block[1])), request.a.element_bytes, request.b.element_bytes

    # Rows past the edges, on average. A single wave is as slow as its worst block.
    a_share, b_share = (1 / max(1, count) if full_waves else 1 for count in counts)
    a_empty, b_empty = -m % block[0], -n % block[1]
    moved = (block[0] - a_empty * a_share) * a_bytes + (block[1] - b_empty * b_share) * b_bytes
    filled = (a_empty % 64 if traits.rests else a_empty) * a_share + b_empty * b_share
    # For each element of K: `own` is what a block would take alone, and `shared` what all ask of the L2 and DRAM.
    own = max(clocks, moved / _LINK_RATE + (traits.box_depth and filled * _EMPTY_ROW_CLOCKS / traits.box_depth))

    repeats = max(0, counts[0] - 1 if n > 8 * m else counts[1] - 1 if m > 8 * n else 0)
    if counts[0] == 2 and not joined and shares_b(request, block):
        repeats = 0
    fresh = batch * (m * a_bytes + n * b_bytes) / blocks * (1 + _REPEATED_READS * repeats)
    shared = (moved / _L2_RATE) ** _NORM + (fresh * (_SHALLOW_READS if traits.shallow else 1) / _MEMORY_RATE) ** _NORM
    waves = (full_waves, places), (1, last_wave + 1)
    main = sum(count * (own**_NORM + shared * (busy / processors) ** _NORM) ** (1 / _NORM) for count, busy in waves)

    apart, area = splits > 1 and not joined, math.prod(block)
    end = area * (4 / _SUMS_STORE_RATE if apart else request.out.dtype.itemsize / _STORE_RATE)
    if request.out.axis != 1 and traits.stages_columns is not None:
        end *= _COLUMN_STORES if traits.stages_columns else _SCATTERED_STORES
    if joined:
        end = end / splits + _JOIN_CLOCKS + 4 * area * (splits - 1) / splits / _JOINING_RATE
    adding = _SECOND_KERNEL_CLOCKS + splits * (_SPLIT_CLOCKS + batch * m * n * 8 / (_ADDING_RATE * processors))
    extra = adding if apart else full_waves * _START_CLOCKS * joined
    return float(main * k / splits + (full_waves + 1) * (_BLOCK_CLOCKS + end) + extra)
