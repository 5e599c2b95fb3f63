"""The algorithms that a named strategy could be, on one target and for one problem.

Each family is imported when it is first wanted, since importing them all would be a third of a process's first call.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from coopmat.errors import CoopmatError, InvalidConfigError, UnavailableError
from coopmat.library.gemm.direct import Naive
from coopmat.library.gemm.kits import Kit, UnitKit, VectorKit
from coopmat.library.gemm.matrix_kits import FragmentKit, WarpgroupKit, find_config
from coopmat.library.gemm.request import Design, Request
from coopmat.library.gemm.schedule import Block, Schedule
from coopmat.library.gemm.strategy import CPU_LOOPS


def designs(request: Request) -> Iterator[Design]:
    """Cheapest first. If nothing fits, it raises what the cheapest ran into."""
    if request.strategy.loop == "naive":
        yield _naive(request)
        return
    if request.strategy.loop in CPU_LOOPS:
        from coopmat.library.gemm import cores

        yield cores.design(request)
        return
    if request.strategy.loop == "matvec":
        from coopmat.library.gemv import designs as matvec

        yield from matvec.designs(request)
        return
    kit = _kit(request)
    failure: CoopmatError | None = None
    found = False
    for shape in sorted(kit.shapes(), key=lambda shape: shape.cost):
        for depth in [request.strategy.block[2]] if request.strategy.block else kit.depths(shape):
            try:
                design = kit.assemble(shape, Block(shape.block[0], shape.block[1], depth))
            except (UnavailableError, InvalidConfigError) as error:
                failure = failure or error
            else:
                found = True
                yield design
                break
    if not found:
        raise failure or InvalidConfigError("no sizes fit together")


def _kit(request: Request) -> Kit:
    if request.strategy.loop.endswith("unit"):
        return UnitKit(request)
    if request.strategy.loop.endswith("vecmat"):
        return VectorKit(request)
    if request.a.quantized or request.b.quantized:
        from coopmat.library.gemm import quantized_kits

        if kit := quantized_kits.kit_for(request):
            return kit
    return (WarpgroupKit if request.strategy.tile == "wgmma" else FragmentKit)(request, find_config(request))


def has_hardware(request: Request) -> bool:
    """Whether the strategy's tile, if it has one, would run on a matrix unit."""
    if request.strategy.tile is None:
        return True
    if request.a.quantized or request.b.quantized:
        from coopmat.library.gemm.quantized_kits import pair_config

        if pair_config(request):
            return True
    try:
        return not find_config(request).emulated
    except UnavailableError:
        return False


def _naive(request: Request) -> Design:
    strategy, threads = request.strategy, min(256, request.target.max_workgroup_size)
    columns = min(32, threads)
    schedule = Schedule(Block(threads // columns, columns, 1), strategy.order or "row_major")
    resolved = replace(strategy, order=schedule.order, splits=strategy.splits or 1)
    return Design(Naive(schedule, request.precision.sum), resolved, request.a, request.b)
