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
# Operands that total so many times the L2 dwarf it.
_SHARING = 1.9


class Sizing(NamedTuple):
    """A block's M and N, the share of it that each subgroup, warpgroup or thread holds, and how K is split."""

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
    # How many rows of A's last block it fills so.
    empty_rows: int = 0
    # Likewise of B's, if not all that lie past the edge.
    empty_columns: int | None = None
    # Whether a result that lies by columns passes through shared memory; None if that makes no difference.
    stages_columns: bool | None = None
    # Whether a cluster can add up its splits.
    joins: bool = False
    # The size of a stage, if joining must leave room for three.
    stage_bytes: int = 0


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
    # fp8's units get through their operands twice as fast.
    weight = 4 if request.a.dtype.is_float and request.a.dtype.bits == 8 else request.a.element_bytes
    return (m + n) * k * weight >= _SHARING * request.target._rates.cache_bytes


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
    room = min(_INBOX_BYTES, target.max_shared_bytes - 3 * traits.stage_bytes)
    return [
        splits
        for splits in counts
        if splits <= min(most, MAX_CLUSTER)
        and blocks <= resident_clusters(target.processors, splits)
        and cdiv(block[0] // 16, splits) * (splits - 1) * 16 * block[1] * 4 <= room
    ]


def _time(
    request: Request, block: Pair, blocks: int, splits: int, joined: bool, clocks: float, traits: Traits
) -> float:
    """In clocks: the waves of blocks along K, then each wave's stores, then adding up the splits."""
    (batch, m, n, k), processors = request.sizes, request.target.processors
    costs, norm, memory = request.costs, request.costs.norm, request.costs.memory_rate * request.target._rates.memory
    places = splits * resident_clusters(processors, splits) if joined else processors
    full_waves, last_wave = divmod(blocks * splits - 1, places)
    counts, a_bytes, b_bytes = (cdiv(m, block[0]), cdiv(n, block[1])), request.a.element_bytes, request.b.element_bytes

    # Rows past the edges, on average. A single wave is as slow as its worst block.
    a_share, b_share = (1 / max(1, count) if full_waves else 1 for count in counts)
    a_empty, b_empty = -m % block[0], -n % block[1]
    moved = (block[0] - a_empty * a_share) * a_bytes + (block[1] - b_empty * b_share) * b_bytes
    b_filled = b_empty if traits.empty_columns is None else traits.empty_columns
    empty_rows = traits.empty_rows * a_share + b_filled * b_share
    filling = traits.box_depth and empty_rows * costs.empty_row / traits.box_depth
    # For each element of K: `own` is what a block would take alone, and `shared` what all ask of the L2 and DRAM.
    own = max(clocks, moved / costs.link_rate + filling)

    repeats = max(0, counts[0] - 1 if n > 8 * m else counts[1] - 1 if m > 8 * n else 0)
    if counts[0] == 2 and not joined and shares_b(request, block):
        repeats = 0
    fresh = batch * (m * a_bytes + n * b_bytes) / blocks * (1 + costs.repeated_reads * repeats)
    shared = (moved / costs.cache_rate) ** norm + (
        fresh * (costs.shallow_reads if traits.shallow else 1) / memory
    ) ** norm
    waves = (full_waves, places), (1, last_wave + 1)
    main = sum(count * (own**norm + shared * (busy / processors) ** norm) ** (1 / norm) for count, busy in waves)

    apart, area = splits > 1 and not joined, math.prod(block)
    end = area * (4 / costs.sums_store_rate if apart else request.out.dtype.itemsize / costs.store_rate)
    if request.out.axis != 1 and traits.stages_columns is not None:
        end *= costs.column_stores if traits.stages_columns else costs.scattered_stores
    if joined:
        end = end / splits + costs.join + 4 * area * (splits - 1) / splits / costs.joining_rate
    adding = costs.second_kernel + splits * (costs.split + batch * m * n * 8 / (costs.adding_rate * processors))
    extra = adding if apart else full_waves * costs.start * joined
    return float(main * k / splits + (full_waves + 1) * (costs.block + end) + extra)
