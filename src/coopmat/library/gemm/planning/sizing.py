"""The sizes worth trying for each kind of tile, and how long each takes over one element of K."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from coopmat.errors import InvalidConfigError
from coopmat.lang import cdiv
from coopmat.library.gemm.planning.costs import Pair, Sizing, Traits, estimates
from coopmat.library.gemm.planning.request import Request
from coopmat.quant import orders
from coopmat.targets import MmaConfig
from coopmat.tiles.slabs import DEPTH, OUTER

# With more vectors than this, a GPU does better to stage both operands, and a CPU to pack the matrix.
MOST_VECTORS, MOST_STREAMED_ROWS = 8, 4

# These were fitted with the figures in `costs`. A warpgroup takes at least so long over a stage.
_STEP_CLOCKS = 231
# Decoding one element of K takes a block so long, and so much longer for each of its rows.
_DECODING_CLOCKS, _ROW_DECODING_CLOCKS = 0.8, 0.036
# A lone warpgroup has no other's products to hide the start of a stage behind.
_LONE_STEP_CLOCKS = 140
# One element of K in a sliced block of 16 vectors, and in each of its rows; and how much slower each vector more is.
_SLICED_CLOCKS, _ROW_SLICED_CLOCKS, _VECTOR_SLOWNESS = 0.22, 0.0356, 0.022
_SLICED_STAGE_BYTES = 48 << 10
# Each new kernel keeps its first caller waiting for a second. So that all values of M share a dozen or two,
# each unusual thing about a block must promise this gain. That costs about 2% on average.
_UNUSUAL = 1.083


def _pairs(request: Request, share: Pair | None, shares: list[Pair], teams: list[Pair]) -> Iterator[tuple[Pair, Pair]]:
    """Blocks, each with a share of it. `teams` count the shares down and across; `share` is one that was forced."""
    block = request.strategy.block
    if block is None:
        for each, (down, across) in itertools.product([share] if share else shares, teams):
            yield (each[0] * down, each[1] * across), each
    else:
        if share and (block[0] % share[0] or block[1] % share[1]):
            raise InvalidConfigError(f"a share of {share} does not divide a block of {block}")
        fitting = [each for each in shares if block[0] % each[0] == block[1] % each[1] == 0]
        yield from ((block[:2], each) for each in ([share] if share else [*fitting, block[:2]]))


def is_thin(block: Pair) -> bool:
    """Such a block has so little to do for each step that its steps should be twice as deep."""
    return sum(block) <= 80


def rests(block: Pair) -> bool:
    """Whether its warpgroups should rest past an edge. A wider block would only run ahead of its neighbours."""
    return block[1] <= 176


def _warpgroup_pairs(request: Request, widths: Iterable[int], most: int) -> Iterator[tuple[Pair, Pair]]:
    """Warpgroups lie one above another. Three have the registers for a width of `most`."""
    (_, m, n, _), strategy = request.sizes, request.strategy
    shares = [(64, width) for width in widths]
    if strategy.block or strategy.subgroup_tile:
        spanning = [(64, strategy.block[1])] if strategy.block and strategy.block[1] <= 256 else []
        return _pairs(request, strategy.subgroup_tile, [*spanning, *shares, (128, 128)], [(2, 1), (1, 1)])
    covering = min((width for _, width in shares if width >= max(n, 64)), default=256)
    counts = range(1, 1 + min(cdiv(max(m, 1), 64), 3 if strategy.loop == "specialized" else 2))
    return (
        ((64 * count, share[1]), share)
        for count, share in itertools.product(counts, shares)
        if share[1] <= covering and (count < 3 or 64 <= share[1] <= most)
    )


def warpgroup_shapes(request: Request, unit: MmaConfig) -> Iterator[Sizing]:
    # Other widths would be loaded in narrow pieces, or be too awkward to promote.
    halves = unit.a_dtype.bits == 16
    fine = halves and request.b.axis == DEPTH
    widths = [*(range(256, 0, -16) if fine else (256, 192, 128, 64, 32, 16)), *[8] * (request.sizes.n <= 8)]
    for block, share in _warpgroup_pairs(request, widths, 192 * halves):
        if request.sizes.n <= 16 and block[0] > 64 and not request.strategy.block:
            continue  # a thin product needs every processor to read
        # Smaller blocks move more operands for the same work, and large products run at the card's power limit.
        slowness = 1.08 + 0.26 * min(1, 128 / share[1]) ** 3.5 + 6.8 / block[0]
        products = math.prod(block) / (128 * unit.k) * slowness
        # Each product reads its A and B from shared memory, 128 bytes a clock.
        reads = math.prod(block) / math.prod(share) * sum(share) / (4 * unit.k)
        turnover = _STEP_CLOCKS / (1 + is_thin(block)) / (4 * unit.k)
        clocks = max(products * (1.015 if share[1] % 64 else 1), reads, turnover)
        traits = Traits(4 * unit.k, not is_thin(block), rests(block), stages_columns(block, decodes=False), joins=True)
        for shape in estimates(request, block, share, clocks, 256, traits):
            yield shape._replace(cost=shape.cost * _UNUSUAL ** _oddities(shape, bool(request.strategy.swapped)))


def _oddities(shape: Sizing, swapped: bool) -> int:
    """In how many ways it differs from the blocks that most products use."""
    height, width = shape.block
    lopsided = height > 128 or (height < 128 < width)
    return sum((lopsided, swapped and width > 64, width > 32 and width % 32 > 0, shape.splits > 1 and not shape.joined))


def decoding_shapes(request: Request, unit: MmaConfig) -> Iterator[Sizing]:
    for block, share in _warpgroup_pairs(request, (256, 128, 64, 32, 16), 128):
        products, decoding = math.prod(block) / (125 * unit.k), _DECODING_CLOCKS + block[0] * _ROW_DECODING_CLOCKS
        lone = _LONE_STEP_CLOCKS / decoding_depths(request, block)[0] if block == share else 0
        clocks = (products**4 + decoding**4) ** (1 / 4) + lone
        traits = Traits(stages_columns=stages_columns(block, decodes=True), joins=True)
        yield from estimates(request, block, share, clocks, 512, traits)


def decoding_depths(request: Request, block: Pair) -> list[int]:
    """Each stage costs a wait and a fence, so it is deep where there is room for three or more of those."""
    fits = 2 * orders.STEP * _staged_bytes(request, block) <= request.target.max_shared_bytes // 4
    return [2 * orders.STEP] * (fits and request.sizes.k >= 2048) + [orders.STEP]


def _staged_bytes(request: Request, block: Pair) -> float:
    """For each element of K. Of a quantized A, only the first plane of codes is staged."""
    assert request.a.quantized is not None
    return block[0] * request.a.quantized.values.widths[0] / 8 + block[1] * request.b.element_bytes


def sliced_shapes(request: Request, mma: MmaConfig) -> Iterator[Sizing]:
    """Blocks of any height, so that some fill the processors in one wave."""
    strategy, n = request.strategy, request.sizes.n
    heights = [*range(mma.m, 8 * mma.m, mma.m), *range(8 * mma.m, 17 * mma.m, 2 * mma.m)]
    blocks = [(height, mma.n * (1 if n <= mma.n else 2 if n <= 2 * mma.n else 4)) for height in heights]
    pairs = [
        (block, _sliced_share(request, mma, block)) for block in ([strategy.block[:2]] if strategy.block else blocks)
    ]
    if strategy.subgroup_tile:
        pairs = [*_pairs(request, strategy.subgroup_tile, [], [(down, 1) for down in range(1, 9)])]
    for block, share in pairs:
        clocks = (_SLICED_CLOCKS + block[0] * _ROW_SLICED_CLOCKS) * (1 + (block[1] - 16) * _VECTOR_SLOWNESS)
        yield from estimates(request, block, share, clocks, 1024, Traits(joins=True))


def _sliced_share(request: Request, mma: MmaConfig, block: Pair) -> Pair:
    """Two tiles of rows halve the reads of the vectors, which pays if it leaves eight subgroups."""
    pairs, rest = divmod(block[0], 2 * mma.m)
    depth = request.strategy.block[2] if request.strategy.block else sliced_depths(request, block)[0]
    return mma.m * (1 if rest or pairs * depth < 8 * orders.STEP else 2), math.gcd(block[1], 4 * mma.n)


def sliced_depths(request: Request, block: Pair) -> list[int]:
    """Deepest first. Nothing is multiplied until a whole stage has landed, so it must not be too large."""
    most = min(_SLICED_STAGE_BYTES // _staged_bytes(request, block), max(4 * orders.STEP, request.sizes.k // 2))
    return [count * orders.STEP for count in (8, 4, 2, 1) if count * orders.STEP <= most or count == 1]


def stages_columns(block: Pair, *, decodes: bool) -> bool:
    """Whether a result that lies by columns is worth passing through shared memory, and there is room to."""
    return block[1] <= 128 if decodes else block[1] >= 32


def fragment_shapes(request: Request, mma: MmaConfig) -> Iterator[Sizing]:
    target = request.target
    # Software drivers take minutes to compile long kernels, and emulated fragments fill the registers.
    most = math.prod(mma.shape[:2]) * (1 if mma.emulated and mma.m > 8 else 4)
    if not (target.software or mma.emulated):
        # Sums may take half the registers; or a quarter, if they are doubles and the threads also load.
        part = 4 if mma.acc_dtype.bits == 64 and request.strategy.loop != "specialized" else 2
        most = 4 * (target.registers + 1) // part * target.subgroup_size // max(4, mma.acc_dtype.itemsize)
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
    if target._budget and not mma.emulated:  # where each share must be small, a block needs more of them
        teams += [(4, 2), (4, 4), (4, 8)][: 3 if target.subgroup_size <= 16 else 1]
    if request.strategy.reader == "ordered":
        teams = [(4, 1), (2, 1), (1, 1)]
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, teams):
        subgroups = math.prod(block) // math.prod(share)
        rate = (64 if mma.emulated else 96 * mma.k) * min(1, subgroups / 4) / (1 + 8 / share[0] + 8 / share[1])
        yield from estimates(request, block, share, math.prod(block) / rate, 256)


def register_shapes(request: Request) -> Iterator[Sizing]:
    target, forced = request.target, request.strategy.register_tile
    if forced and len(forced) != 2:
        raise InvalidConfigError(f"with no matrix unit, `register_tile` is M and N, not {forced}")
    small = target.software or target.serial
    shares = [(8, 8)] * (not small and request.precision.sum.bits <= 32) + [(4, 4), (1, 4), (4, 1), (1, 1)]
    teams = [(8, 8), (4, 4)] if small else [(16, 16), (8, 16), (8, 8), (4, 32), (2, 32)]
    for block, share in _pairs(request, (forced[0], forced[1]) if forced else None, shares, teams):
        threads = math.prod(block) // math.prod(share)
        rate = 128 * min(1, threads / 256) ** 0.5 / (1 + 1 / share[0] + 1 / share[1])
        yield from estimates(request, block, share, math.prod(block) / rate, 128)


def vector_shapes(request: Request) -> Iterator[Sizing]:
    block = request.strategy.block[:2] if request.strategy.block else (1, 4)
    return estimates(request, block, block, math.prod(block) / 8, 2048)
