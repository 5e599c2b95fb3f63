"""Puts a unit and its operands together with the strategy's reader and loop, into a design that fits the target."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from coopmat.errors import UnavailableError
from coopmat.lang import cdiv
from coopmat.library.gemm.planning import pressure
from coopmat.library.gemm.planning import sizing as sizes
from coopmat.library.gemm.planning.costs import Sizing, shares_b
from coopmat.library.gemm.planning.request import Design, Request, require, require_shared_bytes, require_threads
from coopmat.library.gemm.planning.staging import Operand, reader_of
from coopmat.library.gemm.schedule import BlockShape, Schedule
from coopmat.library.gemm.tiled import Tiled
from coopmat.targets import Feature
from coopmat.targets.nvidia import MAX_CLUSTER, SCHEDULERS, WARPGROUP_SIZE, registers_each
from coopmat.tiles import planes
from coopmat.tiles.choices import Roles
from coopmat.tiles.copies import ByThreads, Copy, Route, ThroughRegisters, Tma, with_long_lines
from coopmat.tiles.dot.decoding import Decoding, DecodingFragments, DecodingWarpgroups
from coopmat.tiles.dot.fragments import Fragments
from coopmat.tiles.dot.selection import WGMMA_SPARE_REGISTERS
from coopmat.tiles.dot.sliced import Sliced
from coopmat.tiles.dot.unit import Unit
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.joins import Join
from coopmat.tiles.loops import STAGE_BARRIER_BYTES, Loop, Multistage, Prefetching, Simple
from coopmat.tiles.order import GROUP_ROWS, Order
from coopmat.tiles.patterns import Crew, strided_apart
from coopmat.tiles.slabs import DEPTH
from coopmat.tiles.specialized import Specialized, register_split
from coopmat.tiles.stores import PIECE_BYTES, Writer

# Each loop's class, and how many stages it has unless told.
_LOOPS: dict[str, tuple[type[Loop], int]] = {
    "simple": (Simple, 1),
    "simple_unit": (Simple, 1),
    "simple_vecmat": (Simple, 1),
    "prefetching": (Prefetching, 1),
    "double_buffering": (Multistage, 2),
    "double_unit": (Multistage, 2),
    "double_vecmat": (Multistage, 2),
    "ordered_double_buffering": (Multistage, 2),
    "multistage": (Multistage, 3),
    "specialized": (Specialized, 8),
}
# Memory serves the first stages together, so with more of them a sliced block's first product would start later.
_SLICED_STAGES = 3
# In a ring shorter than this, one more stage is worth more than a second buffer for the epilogue's stores.
_ENOUGH_STAGES = 4
# No format has more.
ALL_PLANES = 5


class Parts(NamedTuple):
    unit: Unit
    a: Operand
    b: Operand
    # The options of a `Strategy` that would choose this unit again.
    options: dict[str, object]
    writer: Writer | None = None
    join: Join | None = None
    occupancy: int = 0
    # How many more planes of an operand that is staged as codes are staged with them, if there is room.
    planes: int = 0


class Candidate(NamedTuple):
    sizing: Sizing
    # The lengths along K to try for a stage, best first.
    depths: Callable[[Sizing], list[int]]
    parts: Callable[[Sizing, BlockShape], Parts]


def check_reader(request: Request) -> None:
    feature, target = reader_of(request).feature, request.target
    if feature and not target.has(feature):
        raise UnavailableError(f"{target.name} does not have {feature.value}")
    if feature is Feature.TMA and not request.mappable:
        raise UnavailableError("the arrays have too many axes, or too long ones, for TMA")


def cluster_for(request: Request, block: BlockShape, *, decodes: bool = False) -> int:
    """How many workgroups load B together."""
    strategy, (_, m, n, _) = request.strategy, request.sizes
    if decodes:  # A is narrow codes, so B is most of the traffic, and sharing it pays once there are many blocks
        pays = strategy.loop == "specialized" and m % (2 * block.m) == 0 and n >= 4 * block.n >= 1024
    else:
        pays = shares_b(request, block[:2])
    return strategy.cluster or (2 if pays else 1)


def _order(request: Request, block: BlockShape, unit: Unit) -> Order:
    """Neighbours' reads of one line are served together, so a few blocks that share a long A go side by side."""
    rows, columns = cdiv(request.sizes.m, block.m), cdiv(request.sizes.n, block.n)
    is_narrow = isinstance(unit, Warpgroups) and request.strategy.swapped and columns <= min(GROUP_ROWS // 2, rows)
    return "row_major" if is_narrow or isinstance(unit, Sliced) else "grouped"


def _planes(request: Request, block: BlockShape, parts: Parts, scales_last: bool) -> list[Route]:
    found = []
    for side, (source, slab) in enumerate((parts.a, parts.b)):
        if parts.planes and slab.coded and source.encoding:
            encoding = source.encoding.without_constants if scales_last else source.encoding
            beside = planes.routes_for(encoding, side, (block[side], block.k), slab.axis, reader_of(request).a)
            found += beside[: parts.planes]
    return found


def assemble(request: Request, sizing: Sizing, block: BlockShape, parts: Parts) -> Design:
    """It stages as many planes of scales as it can without falling below three stages, which hide a load's latency."""
    try:
        best = _assemble(request, sizing, block, parts._replace(planes=0))
    except UnavailableError:
        if parts.writer is None or request.strategy.loop != "multistage":
            raise
        return assemble(request, sizing, block, parts._replace(writer=None))
    for count in range(parts.planes, 0, -1):
        with contextlib.suppress(UnavailableError):
            design = _assemble(request, sizing, block, parts._replace(planes=count))
            if (design.strategy.stages or 1) >= min(best.strategy.stages or 1, 3):
                return design
    return best


def _assemble(request: Request, sizing: Sizing, block: BlockShape, parts: Parts) -> Design:
    strategy, target, unit = request.strategy, request.target, parts.unit
    (kind, stages), reader = _LOOPS[strategy.loop], reader_of(request)
    copies: tuple[Copy, Copy] = reader.a, reader.b
    loaders, by_wgmma = (strategy.loaders or 0) * target.subgroup_size, isinstance(unit, Warpgroups)
    roles = Roles(unit.threads, loaders, fences=by_wgmma, scratch_bytes=unit.shared_bytes)
    schedule, loop = Schedule(block, strategy.order or _order(request, block, unit)), kind((), True)
    encoding = parts.a.source.encoding if unit.fetches_ahead else None
    starts_early = bool(encoding and encoding.settled)
    scales_last = bool(encoding and encoding.constants and parts.a.slab.axis == DEPTH)
    beside = _planes(request, block, parts, scales_last)
    plane_bytes = sum(slab.nbytes for slab, _ in beside)
    if kind is Specialized:
        roles, schedule, copies = _specialized(request, sizing, parts, roles, schedule)
        count = functools.partial(_ring_length, request, sizing, most=stages, plane_bytes=plane_bytes)
        lean = parts._replace(writer=parts.writer and replace(parts.writer, room=PIECE_BYTES))
        parts = lean if count(parts) < min(count(lean), strategy.stages or _ENOUGH_STAGES) else parts
        stages = count(parts)
        keeps_runs = isinstance(unit, DecodingWarpgroups)
        loop = Specialized((), not by_wgmma, not unit.loads_itself, starts_early=starts_early, keeps_runs=keeps_runs)
    if strategy.loop == "multistage" and isinstance(unit, Fragments) and not loaders:
        loop = Multistage((), True, spreads=True)
        if isinstance(unit, DecodingFragments):
            stages = _decoding_stages(request, parts, plane_bytes)
    if kind is Prefetching and isinstance(unit, Fragments):
        waiting = (block.m + block.n) * block.k * request.a.dtype.itemsize // unit.threads // 4
        copies = ThroughRegisters(strided_apart), ThroughRegisters(strided_apart)
        is_tight = parts.a.slab.coded or parts.b.slab.coded or not pressure.fits(unit, parts.a, parts.b, target, 2)
        loop = Prefetching((), True, 1 if is_tight else unit.lookahead(target, waiting), is_even=True)
        parts = parts._replace(a=_prefetched(parts.a, unit), b=_prefetched(parts.b, unit))
    is_forced = strategy.block or strategy.subgroup_tile or (strategy.register_tile and not strategy.tile)
    if not pressure.fits(unit, parts.a, parts.b, target) and not is_forced:
        raise UnavailableError(f"a block of {block} would spill {target.name}'s registers")
    stages = strategy.stages or stages
    slabs = (
        replace(parts.a.slab, stages=1 if strategy.reader == "ordered" else stages),
        replace(parts.b.slab, stages=stages),
    )
    beside = [Route(replace(slab, stages=stages), copy) for slab, copy in beside]
    loop = replace(loop, routes=(*map(Route, slabs, copies), *beside))
    algorithm = Tiled(roles, schedule, loop, unit, parts.writer, parts.join, parts.occupancy, starts_early, scales_last)
    _check(request, algorithm)
    inferred = {
        "block": tuple(block), "order": schedule.order, "splits": sizing.splits, "stages": stages,
        "loaders": roles.loaders // target.subgroup_size, "cluster": schedule.cluster,
        "persistent": bool(schedule.resident), "joined": sizing.joined, **parts.options,
    }  # fmt: skip
    return Design(algorithm, strategy._with(inferred), parts.a.source, parts.b.source, sizing.cost)


def _prefetched(operand: Operand, unit: Unit) -> Operand:
    decodes = operand.source.quantized and not operand.slab.coded
    return operand._replace(slab=with_long_lines(operand.slab, unit.threads)) if decodes else operand


def _specialized(
    request: Request, sizing: Sizing, parts: Parts, roles: Roles, schedule: Schedule
) -> tuple[Roles, Schedule, tuple[Copy, Copy]]:
    strategy, target, unit = request.strategy, request.target, parts.unit
    require(strategy.loaders != 0, "specialized needs a subgroup that only loads")
    cluster = cluster_for(request, schedule.block, decodes=isinstance(unit, Warpgroups) and unit.fetches_ahead)
    require(
        cluster <= MAX_CLUSTER and schedule.block.n % (8 * cluster) == 0, f"{cluster} workgroups cannot share B evenly"
    )
    if cluster > 1 and not target.has(Feature.CLUSTERS):
        raise UnavailableError(f"{target.name} does not have clusters")
    # Sliced blocks are sized for one wave, and their threads need no registers from the loaders.
    is_sliced = isinstance(unit, Sliced)
    loaders = roles.loaders or (target.subgroup_size if is_sliced else 0)
    registers = register_split(target, unit.threads) if loaders in (0, WARPGROUP_SIZE) else None
    loaders = loaders or (WARPGROUP_SIZE if registers or isinstance(unit, Warpgroups) else target.subgroup_size)
    persistent = not is_sliced if strategy.persistent is None else strategy.persistent
    if sizing.joined:
        schedule = replace(schedule, joined=sizing.splits)
    else:
        schedule = replace(schedule, cluster=cluster, resident=max(target.processors, cluster) if persistent else 0)
    by_bands = not unit.loads_itself
    bands = sizing.block[0] // sizing.share[0] if by_bands and sizes.rests(sizing.block) else 1
    piece = sizes.piece_of(request, sizing.block) if by_bands else 0
    is_cut = isinstance(unit, Decoding) and schedule.cluster == 1
    b = Tma(multicast=schedule.cluster, piece=sizes.vectors_piece(request, sizing.block) if is_cut else 0)
    copies = Tma(bands=bands, piece=piece), b
    return replace(roles, loaders=loaders, producers=1, registers=registers), schedule, copies


def _ring_length(request: Request, sizing: Sizing, parts: Parts, most: int, plane_bytes: int) -> int:
    room = request.target.max_shared_bytes
    if isinstance(parts.unit, Sliced):
        most = _SLICED_STAGES
    elif sizes.is_thin(sizing.block):  # its launch is short, and leaves room for the next to start beside it
        room //= 2
    room -= sum(each.shared_bytes for each in (parts.unit, parts.writer, parts.join) if each)
    return max(2, min(most, room // (parts.a.slab.nbytes + parts.b.slab.nbytes + plane_bytes + STAGE_BARRIER_BYTES)))


def _decoding_stages(request: Request, parts: Parts, plane_bytes: int) -> int:
    """Three, unless only two leave room for enough workgroups to give each scheduler two subgroups."""
    target, stage_bytes = request.target, parts.a.slab.nbytes + parts.b.slab.nbytes + plane_bytes
    together = cdiv(2 * SCHEDULERS * target.subgroup_size, parts.unit.threads)
    return 2 if target.max_shared_bytes // (together * stage_bytes) == 2 else 3


def _check(request: Request, algorithm: Tiled) -> None:
    target, threads, roles = request.target, algorithm.geometry.threads, algorithm.roles
    require_threads(target, threads)
    require_shared_bytes(target, algorithm.shared_bytes)
    if isinstance(algorithm.matrix_unit, Warpgroups):
        require(threads % WARPGROUP_SIZE == 0, "with wgmma, loaders come in fours")
        mma = algorithm.matrix_unit.mma
        sums = mma.m * mma.n * mma.acc_dtype.bits // 32 // WARPGROUP_SIZE
        require(
            sums + WGMMA_SPARE_REGISTERS <= registers_each(threads),
            f"{threads} threads have too few registers each for {mma}; choose a smaller block",
        )
    for slab, copy in algorithm.main_loop.routes:
        if isinstance(copy, ByThreads) and copy.pattern:
            # It raises if the threads cannot share this slab.
            next(copy.pattern(slab, Crew(0, roles.loaders or roles.threads, target.subgroup_size)))
