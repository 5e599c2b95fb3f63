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
from coopmat.quant.decoding import count_terms
from coopmat.quant.orders import ROW_LANES
from coopmat.targets import MmaConfig
from coopmat.targets.nvidia import TMA_MAX_BOX
from coopmat.tiles import planes
from coopmat.tiles.layouts import LINE_BYTES
from coopmat.tiles.slabs import DEPTH, OUTER

# With more vectors than this, a GPU does better to stage both operands, and a CPU to pack the matrix.
MOST_VECTORS, MOST_STREAMED_ROWS = 8, 4
# With more than this, quantized weights are cheaper to scale than their sums are.
MOST_SLICED_VECTORS = 32

_SLICED_STAGE_BYTES = 48 << 10


def _pairs(
    request: Request, share: Pair | None, shares: list[Pair], holders: list[Pair]
) -> Iterator[tuple[Pair, Pair]]:
    """Blocks, each with a share of it. `holders` count the shares down and across; `share` is one that was forced."""
    block = request.strategy.block
    if block is None:
        for each, (down, across) in itertools.product([share] if share else shares, holders):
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


def piece_of(request: Request, block: Pair) -> int:
    """How many rows of A at a time TMA refills, where an edge cuts them. Only M takes any value at all."""
    return 0 if request.strategy.swapped or request.a.axis != DEPTH else 16 if rests(block) else 32


def vectors_piece(request: Request, block: Pair) -> int:
    """The same for B, where A is decoded. It is then B's side that takes any value."""
    return 32 if request.b.axis == DEPTH and block[1] > 32 and block[1] % 32 == 0 else 0


def _filled(size: int, band: int, piece: int) -> int:
    """How many rows past the edge of an operand this long TMA fills with zeros, at each step."""
    return -size % piece if piece and 4 * (-size % band // piece * piece) >= band else -size % band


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
    costs, halves = request.costs, unit.a_dtype.bits == 16
    fine = halves and request.b.axis == DEPTH
    widths = [*range(256, 0, -16)] if fine else [256, 192, 128, 64, 32, 16]
    if request.sizes.n <= 8:
        widths.append(8)
    for block, share in _warpgroup_pairs(request, widths, 192 * halves):
        if request.sizes.n <= 16 and block[0] > 64 and not request.strategy.block:
            continue  # a thin product needs every processor to read
        # Smaller blocks move more operands for the same work, and large products run at the card's power limit.
        slowness = costs.wgmma + costs.narrow_share * min(1, 128 / share[1]) ** 3.5 + costs.low_block / block[0]
        products = math.prod(block) / (128 * unit.k) * slowness
        # Each product reads its A and B from shared memory, 128 bytes a clock, while TMA writes them there.
        reads = math.prod(block) / math.prod(share) * sum(share) / (4 * unit.k) * costs.shared_reads
        reads += sum(block) / (4 * unit.k) * costs.shared_writes
        turnover = costs.step / (1 + is_thin(block)) / (4 * unit.k)
        clocks = max(products * (costs.odd_width if share[1] % 64 else 1), reads, turnover)
        empty = _filled(request.sizes.m, 64 if rests(block) else block[0], piece_of(request, block))
        traits = Traits(4 * unit.k, not is_thin(block), empty, stages_columns=stages_columns(block), joins=True)
        for shape in estimates(request, block, share, clocks, 256, traits):
            yield shape._replace(cost=shape.cost * costs.unusual ** _oddities(shape, bool(request.strategy.swapped)))


def _oddities(shape: Sizing, swapped: bool) -> int:
    """How far it is from the blocks that most products use. What has a near twin among those counts twice."""
    height, width = shape.block
    is_lopsided = height > 128 or height < 128 < width
    return is_lopsided + 2 * (swapped and width > 64) + 2 * (width > 32 and width % 32 > 0)


def instructions(request: Request, *, rounds: bool) -> float:
    """Roughly how many a lane spends on each weight of A, to round it or else to scale its block's sums."""
    assert request.a.encoding is not None
    encoding = request.a.encoding.without_constants
    format, grain = encoding.quantized, orders.grain(encoding)
    values, parts = format.values, len(format.having("scale")[:1] + format.having("offset")[:1])
    code = 3 if values.listed else 2 if values.float or values.bits == 8 else 0.4 + len(values.widths)
    factors = (ROW_LANES * 2 * len(format.factors) + (0 if rounds else 16 * parts)) / grain
    if not rounds:
        return code + factors
    # A zero point is also converted, biased and converted again, before any weight of its block can be decoded.
    factors += ROW_LANES * 6 * len(format.having("zero_point")) / grain
    terms = count_terms(format, request.b.dtype)
    return (
        code * (1 if format.holds_values(request.b.dtype) else 2) + factors + (terms / 2 if terms or not parts else 2.3)
    )


def decoding_shapes(request: Request, unit: MmaConfig) -> Iterator[Sizing]:
    costs = request.costs
    each_row = costs.decoding_row + costs.decoding_instruction * instructions(request, rounds=True)
    assert request.a.encoding is not None
    count = len(planes.varying(request.a.encoding))
    for block, share in _warpgroup_pairs(request, (256, 224, 192, 160, 128, 96, 64, 32, 16), 128):
        depths, plane_bytes = decoding_depths(request, block), LINE_BYTES * block[0]
        stage_bytes = round(depths[-1] * _staged_bytes(request, block))
        staged = min(count, max(0, request.target.max_shared_bytes // 3 - stage_bytes) // plane_bytes)
        products = math.prod(block) / (128 * unit.k) * costs.decoded_wgmma
        decoding = costs.decoding + block[0] * each_row
        step = (costs.lone_step if block == share else 0) + costs.unstaged_plane * block[0] * (count - staged)
        traits = Traits(
            4 * unit.k,
            empty_columns=_filled(request.sizes.n, block[1], vectors_piece(request, block)),
            stages_columns=False,
            joins=True,
            stage_bytes=stage_bytes + count * plane_bytes,
        )
        yield from estimates(
            request, block, share, (products**4 + decoding**4) ** (1 / 4) + step / depths[0], 512, traits
        )


def unpacking_shapes(request: Request, unit: MmaConfig) -> Iterator[Sizing]:
    costs, widths = request.costs, (256, 192, 128, 64, 32)
    decoding = costs.unpacking + costs.unpacking_instruction * instructions(request, rounds=True)
    for block, share in _warpgroup_pairs(request, widths, 0):
        if block[0] == 2 * share[0] or request.strategy.block:
            products = math.prod(block) / (128 * unit.k) * costs.unpacked_wgmma
            yield from estimates(
                request, block, share, (products**4 + decoding**4) ** (1 / 4), 512, Traits(stages_columns=True)
            )


def decoding_depths(request: Request, block: Pair) -> list[int]:
    """Each stage costs a wait and a fence, so it is deep where there is room for three or more of those."""
    assert request.a.encoding is not None
    room = request.target.max_shared_bytes / (orders.STEP * _staged_bytes(request, block))
    if room < 3 and not request.a.encoding.order:
        return [orders.STEP // 2]
    return [2 * orders.STEP, orders.STEP] if room >= 8 and request.sizes.k >= 2048 else [orders.STEP]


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
    costs = request.costs
    each_row = costs.sliced_row + costs.sliced_instruction * instructions(request, rounds=False)
    for block, share in pairs:
        clocks = (costs.sliced + block[0] * each_row) * (1 + (block[1] - 16) * costs.sliced_vector)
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


def stages_columns(block: Pair) -> bool:
    """Whether a result that lies by columns is worth passing through shared memory."""
    return block[1] >= 32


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
    # Prefetching is fastest with a wide block if B is contiguous along K, and otherwise with a tall one.
    tall = request.strategy.loop == "prefetching" and request.b.axis == OUTER
    holders = [(2, 2), (1, 4), (4, 1), (2, 1), (1, 1)]
    if not target.software:
        holders.append((4, 2) if tall else (2, 4))
        if request.a.quantized or request.b.quantized:  # a side that is decoded should be short
            holders.append((2, 4) if tall else (4, 2))
    if target._budget and not mma.emulated:  # where each share must be small, a block needs more of them
        holders += [(4, 2), (4, 4), (4, 8)][: 3 if target.subgroup_size <= 16 else 1]
    if request.strategy.reader == "ordered":
        holders = [(4, 1), (2, 1), (1, 1)]
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, holders):
        decoding = sum(side for side, each in zip(block, (request.a, request.b), strict=True) if each.quantized)
        clocks = _fragment_clocks(request, mma, block, share) + decoding * request.costs.staged_decoding
        yield from estimates(request, block, share, clocks, 256)


def _fragment_clocks(request: Request, mma: MmaConfig, block: Pair, share: Pair, each_weight: float = 0) -> float:
    costs, subgroups = request.costs, math.prod(block) // math.prod(share)
    rate = 64 if mma.emulated else request.target._rates.matrix * mma.k / 16 / costs.mma
    slowness = 1 + costs.mma_loads / share[0] + costs.mma_loads / share[1]
    products = math.prod(block) * (slowness / rate + each_weight / share[1]) / min(1, subgroups / 4)
    each_byte = {"specialized": 0, "multistage": costs.background_copy}.get(request.strategy.loop, costs.register_copy)
    return products + (block[0] * request.a.element_bytes + block[1] * request.b.element_bytes) * each_byte


def decoding_fragment_shapes(request: Request, mma: MmaConfig) -> Iterator[Sizing]:
    """Subgroups that lie side by side decode the same weights, so a block is mostly tall."""
    each_weight = request.costs.mma_instruction * instructions(request, rounds=True)
    shares = [(64, 64), (32, 128), (32, 96), (32, 64), (32, 48), (64, 32)]
    for block, share in _pairs(request, request.strategy.subgroup_tile, shares, [(8, 1), (4, 2), (4, 1), (2, 2)]):
        if block[0] <= TMA_MAX_BOX or request.strategy.block:
            yield from estimates(request, block, share, _fragment_clocks(request, mma, block, share, each_weight), 256)


def register_shapes(request: Request) -> Iterator[Sizing]:
    target, forced = request.target, request.strategy.register_tile
    if forced and len(forced) != 2:
        raise InvalidConfigError(f"with no matrix unit, `register_tile` is M and N, not {forced}")
    small = target.software or target.serial
    shares = [(4, 4), (1, 4), (4, 1), (1, 1)]
    if not small and request.precision.sum.bits <= 32:
        shares.insert(0, (8, 8))
    holders = [(8, 8), (4, 4)] if small else [(16, 16), (8, 16), (8, 8), (4, 32), (2, 32)]
    for block, share in _pairs(request, (forced[0], forced[1]) if forced else None, shares, holders):
        threads = math.prod(block) // math.prod(share)
        rate = 128 * min(1, threads / 256) ** 0.5 / (1 + 1 / share[0] + 1 / share[1])
        yield from estimates(request, block, share, math.prod(block) / rate, 128)


def vector_shapes(request: Request) -> Iterator[Sizing]:
    block = request.strategy.block[:2] if request.strategy.block else (1, 4)
    return estimates(request, block, block, math.prod(block) / 8, 2048)
