"""The pipelines in which a whole workgroup keeps in step: how filling stages and using them take turns."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from coopmat.ir.facts import Facts
from coopmat.lang.functions import maximum, where
from coopmat.lang.pipelines import MbarrierArray, copy_commit, copy_wait, mbarriers
from coopmat.lang.tma import proxy_fence
from coopmat.lang.trace.scripts import ScriptedLoop
from coopmat.lang.values import Index, Value
from coopmat.lang.views import View
from coopmat.lang.workgroup import barrier, current_target, subgroup_size, thread_index
from coopmat.tiles.copies import AsyncCopy, ByThreads, Copy, Lines, Route, ThroughRegisters, Tma, Transfer, issue_all
from coopmat.tiles.flow import Cell, Cells, branch, negated
from coopmat.tiles.patterns import Crew
from coopmat.tiles.stages import Task, Turn
from coopmat.tiles.steps import Steps
from coopmat.tiles.team import team

# What a loop yields to the kernel's `for` statement on each turn: the step, and then its stages.
Targets = Iterator[tuple[Any, ...]]

# Two mbarriers: one says that a stage is full, and one that it is empty.
STAGE_BARRIER_BYTES = 16


class RingPosition:
    """A slot in a ring of stages, and the parity of the laps before it."""

    def __init__(self, stages: int) -> None:
        self._stages = stages
        self.slot, self.parity = Cell.of("slot", 0, Facts(0, stages - 1)), Cell.of("parity", 0, Facts(0, 1))

    def advance(self) -> None:
        slot = self.slot.get()
        wraps = slot == self._stages - 1
        self.slot.set(where(wraps, 0, slot + 1))
        self.parity.set(self.parity.get() ^ wraps.astype("i32"))


@dataclass(frozen=True)
class Loop(ABC):
    # One for each block, and then those of any further planes.
    routes: tuple[Route, ...]
    # Whether only one product reads the stages. It may then run the loop's tasks, such as stores to the next stage,
    # between its own instructions, which hides their latency.
    weaves: bool = False

    name: ClassVar[str]

    @property
    def stages(self) -> int:
        return max((route.slab.stages for route in self.routes), default=1)

    def remarks(self) -> list[str]:
        """For a report or a plan."""
        return []

    @property
    def shared_bytes(self) -> int:
        barriers = STAGE_BARRIER_BYTES * self.stages if self.copies_by(Tma) else 0
        return sum(route.slab.nbytes for route in self.routes) + barriers

    @abstractmethod
    def script(self, flow: ScriptedLoop, steps: Steps) -> Targets: ...

    # ---- For its subclasses, which may extend these, and for `Filler`

    def copies_by(self, kind: type[Copy]) -> bool:
        return any(isinstance(route.copy, kind) for route in self.routes)

    def stage_views(self, rings: Sequence[View], slot: Index) -> list[View]:
        return [ring[slot if route.slab.stages > 1 else 0] for route, ring in zip(self.routes, rings, strict=True)]

    def transfers(self, rings: Sequence[View], steps: Steps, step: Index, slot: Index) -> list[tuple[Any, Transfer]]:
        """For each route: its copy, and what that must move to fill this slot for this step."""
        blocks, each = steps.blocks(step), enumerate(zip(self.routes, self.stage_views(rings, slot), strict=True))
        return [
            (copy, Transfer.of(blocks[slab.beside[0] if slab.beside else number], slab, view))
            for number, ((slab, copy), view) in each
        ]

    def staging(self, turn: Turn, rings: Sequence[View], slot: Index) -> Any:
        """The context in which the body runs. It gives the loop's targets."""
        return turn.staging([route.slab for route in self.routes], self.stage_views(rings, slot))


@dataclass(frozen=True)
class Plain(Loop):
    """Its body gets the blocks themselves. On a CPU a product packs them, and that is all the staging they need."""

    name: ClassVar[str] = "plain"

    def script(self, flow: ScriptedLoop, steps: Steps) -> Targets:
        for step in flow.repeat(steps.range):
            yield steps.value(step), *steps.blocks(step)


class Filler:
    """Fills the stages of a loop that is in lockstep."""

    def __init__(self, loop: Loop, steps: Steps, rings: Sequence[View]) -> None:
        self._loop, self._steps, self.rings = loop, steps, rings
        self._full: MbarrierArray | None = mbarriers(loop.stages, arrivals=1) if loop.copies_by(Tma) else None
        # Those whose lines wait in registers, between `fetch` and `put`.
        self.waiting = [
            at for at, (_, copy) in enumerate(loop.routes) if type(copy) is ThroughRegisters and copy.pattern
        ]

    @property
    def _crew(self) -> Crew:
        threads, loaders = team().threads, team().roles.loaders
        return Crew(
            (thread_index() - threads) % loaders if loaders else thread_index(), loaders or threads, subgroup_size()
        )

    def _copies(self, step: Index, slot: Index, *, waiting: bool) -> list[tuple[Any, Transfer]]:
        if len(self.waiting) == (0 if waiting else len(self.rings)):
            return []
        copies = self._loop.transfers(self.rings, self._steps, step, slot)
        return [each for number, each in enumerate(copies) if (number in self.waiting) == waiting]

    def fetch(self, step: Index, *, checked: bool = True) -> tuple[Lines, ...]:
        copies = self._copies(self._steps.clamped(step) if checked else step, 0, waiting=True)
        return tuple(copy.fetch(transfer, self._crew, checked=checked) for copy, transfer in copies)

    def put(self, step: Index, slot: Index, fetched: Sequence[Lines], *, checked: bool = True) -> list[Task]:
        copies, crew = self._copies(self._steps.clamped(step) if checked else step, slot, waiting=True), self._crew
        pairs = zip(copies, fetched, strict=True)
        return [task for (copy, each), lines in pairs for task in copy.put(each, crew, lines)]

    def mend(self, step: Index, slot: Index) -> list[Task]:
        """What must follow a checked `put`."""
        copies, crew = self._copies(self._steps.clamped(step), slot, waiting=True), self._crew
        return [task for copy, each in copies for task in copy.mend(each, crew)]

    def send(self, step: Index, slot: Index, wanted: Any) -> None:
        """Starts the copies that do not wait in registers."""
        with branch(wanted):
            copies = self._copies(step, slot, waiting=False)
            if self._full is not None:
                with branch(self._crew.thread == 0):
                    issue_all(copies, self._full[slot])
            for copy, transfer in copies:
                if isinstance(copy, ByThreads):
                    copy.copy(transfer, self._crew)
        if self._loop.copies_by(AsyncCopy):
            copy_commit()

    def fetch_early(self, step: Index) -> Sequence[Lines] | None:
        """For just before a barrier. Beside wgmma's sums, ptxas would otherwise sink each load down to its store."""
        # The ordered reader, whose slabs differ in their stages, is slower for it.
        is_even = len({route.slab.stages for route in self._loop.routes}) == 1
        return self.fetch(step) if is_even and team().roles.fences and not team().roles.loaders else None

    def start(self, step: Index, slot: Index, wanted: Any = None, early: Sequence[Lines] | None = None) -> list[Task]:
        """Begins to fill a stage, and gives what is left to do. For a step past the last, it is never read."""
        self.send(step, slot, self._steps.has(step) if wanted is None else wanted)
        return self.put(step, slot, self.fetch(step) if early is None else early) + self.mend(step, slot)

    def spread(self, step: Index, slot: Index, *, checked: bool) -> tuple[list[Task], Task]:
        """`start` for background copies, as tasks with no branch in them, and the one that must follow those."""
        wanted, crew = self._steps.has(step), self._crew
        copies = self._copies(self._steps.clamped(step) if checked else step, slot, waiting=False)
        if not checked:
            return [task for copy, each in copies for task in copy.lines(each, crew, checked=False)], copy_commit

        def end() -> None:
            for copy, transfer in copies:
                copy.cut_lines(transfer, crew, wanted)
            copy_commit()

        return [task for copy, each in copies for task in copy.whole_lines(each, crew, wanted)], end

    def finish(self, position: RingPosition | None, later: int = 0) -> None:
        """Waits for this thread's part of a stage, after which `later` more have been started."""
        if self._full is not None and position is not None:
            self._full[position.slot.get()].wait(position.parity.get())
        if self._loop.copies_by(AsyncCopy):
            copy_wait(later)
        if team().roles.fences and self._loop.copies_by(ByThreads):
            proxy_fence()


def run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()


@dataclass(frozen=True)
class Lockstep(Loop):
    def script(self, flow: ScriptedLoop, steps: Steps) -> Targets:
        with contextlib.ExitStack() as stack:
            slabs = [route.slab for route in self.routes]
            buffers = [
                stack.enter_context(team().borrowed("stages", each.dtype, each.size, each.alignment)) for each in slabs
            ]
            yield from self._turns(
                flow, steps, Filler(self, steps, [each.view(at) for each, at in zip(slabs, buffers, strict=True)])
            )

    @abstractmethod
    def _turns(self, flow: ScriptedLoop, steps: Steps, filler: Filler) -> Targets: ...


@dataclass(frozen=True)
class Simple(Lockstep):
    """Fill, then use. Nothing overlaps, and so the body may leave the loop whenever it likes."""

    name: ClassVar[str] = "simple"

    def _turns(self, flow: ScriptedLoop, steps: Steps, filler: Filler) -> Targets:
        position = RingPosition(1)
        for step in flow.repeat(steps.range):
            lines = filler.fetch_early(step)
            barrier()
            run(filler.start(step, 0, True, lines))
            filler.finish(position)
            position.advance()
            if self.copies_by(ByThreads):
                barrier()
            with self.staging(Turn(steps, step), filler.rings, 0) as targets:
                yield targets


@dataclass(frozen=True)
class Prefetching(Lockstep):
    """One stage, with the next blocks waiting in registers. It suits devices with little shared memory."""

    name: ClassVar[str] = "prefetching"

    # How many steps a block is fetched before it is used: 1 or 2. A round of the loop takes as many.
    ahead: int = 1
    # Whether the number of steps is a multiple of `ahead`, so that none needs a test. On NVIDIA's Vulkan driver that
    # test costs a tenth of the time.
    is_even: bool = False

    def _turns(self, flow: ScriptedLoop, steps: Steps, filler: Filler) -> Targets:
        start, stride, middle = steps.start, steps.stride, steps.start

        def begin() -> tuple[tuple[Lines, ...], ...]:
            run(filler.start(start, 0, True))
            return tuple(filler.fetch(start + each * stride) for each in range(1, self.ahead))

        waiting = Cells.given("lines", steps.may_begin, begin)
        # Steps far from an edge get a loop with no checks. On a software driver that would only add compile time.
        if not current_target().software:
            middle = start + maximum(steps.count_inside() // self.ahead - 1, 0) * (self.ahead * stride)
            for step in flow.repeat(steps.part(start, middle, self.ahead)):
                yield from self._round(flow, steps, filler, step, waiting, checked=False)
        for step in flow.repeat(steps.part(middle, steps.stop, self.ahead)):
            yield from self._round(flow, steps, filler, step, waiting, checked=True)

    def _round(
        self, flow: ScriptedLoop, steps: Steps, filler: Filler, first: Value, cells: Cells[Any], *, checked: bool
    ) -> Targets:
        waiting = list(cells.get())
        for number in range(self.ahead):
            step = first + number * steps.stride
            for _ in flow.provided(steps.has(step) if checked and number and not self.is_even else True):
                filler.finish(None)
                barrier()
                waiting.append(filler.fetch(step + self.ahead * steps.stride, checked=checked))
                lines = waiting.pop(0)
                refill = [barrier, *filler.put(step + steps.stride, 0, lines, checked=checked)]
                # Lines that were fetched a turn ago have landed, so they can be stored behind the last products.
                turn = Turn(steps, step, refill, weaves=self.weaves and self.ahead > 1)
                turn.is_urgent = True
                with self.staging(turn, filler.rings, 0) as targets:
                    yield targets
                # Mending has a loop in it. Between the products, that would keep all their fragments in registers.
                run(filler.mend(step + steps.stride, 0) if checked else [])
                if number == self.ahead - 1:
                    cells.set(tuple(waiting))


@dataclass(frozen=True)
class Multistage(Lockstep):
    """Use one stage while the others fill, with one barrier a step.

    A slab may have a single stage if each subgroup loads the rows that it multiplies: its fragments in registers
    are then its second buffer.
    """

    name: ClassVar[str] = "multistage"

    # Whether its `cp.async`s are spaced out between the products. Issued in one burst, they would stall the products.
    spreads: bool = False

    def _turns(self, flow: ScriptedLoop, steps: Steps, filler: Filler) -> Targets:
        ahead, own = self.stages - 1, team()
        with branch(steps.may_begin), branch(negated(own.is_member) if own.roles.loaders else True):
            for early in range(ahead):
                run(filler.start(steps.start + early * steps.stride, early))
        position, free = RingPosition(self.stages), Cell.of("free", ahead, Facts(0, ahead))
        turn, rest = functools.partial(self._turn, flow, steps, filler, position, free), steps.range
        # Each instruction between the products delays them, so steps far from an edge get a loop with no checks.
        # Beside decoding that gains little, and with two such loops ptxas spills.
        if self.spreads and not any(route.slab.coded for route in self.routes):
            middle = steps.start + maximum(steps.count_inside() - ahead, 0) * steps.stride
            for step in flow.repeat(steps.part(steps.start, middle)):
                yield from turn(step, checked=False)
            rest = steps.part(middle, steps.stop)
        for step in flow.repeat(rest):
            yield from turn(step, checked=True)
        if self.spreads:
            copy_wait()  # for the zeros of the steps past the last

    def _turn(
        self,
        flow: ScriptedLoop,
        steps: Steps,
        filler: Filler,
        position: RingPosition,
        free: Cell,
        step: Value,
        *,
        checked: bool,
    ) -> Targets:
        ahead, own = self.stages - 1, team()
        filler.finish(position, later=ahead - 1)
        lines = filler.fetch_early(step + ahead * steps.stride)
        barrier()
        slot, copies = position.slot.get(), list[Task]()
        position.advance()
        with branch(negated(own.is_member) if own.roles.loaders else True):
            if self.spreads:
                (copies, end), tasks = filler.spread(step + ahead * steps.stride, free.get(), checked=checked), []
            else:
                tasks = filler.start(step + ahead * steps.stride, free.get(), early=lines)
            if own.roles.loaders:
                run(tasks)
                tasks = []
        free.set(slot)
        if any(route.slab.stages == 1 for route in self.routes):
            tasks.insert(0, functools.partial(barrier, "subgroup"))
        for _ in flow.provided(own.is_member):
            turn = Turn(steps, step, tasks, weaves=self.weaves)
            # They go in the first quarter of this turn if the next needs them; or with no checks, in its first half.
            turn.copies = copies + [lambda: None] * len(copies) * (3 if ahead == 1 else not checked)
            with self.staging(turn, filler.rings, slot) as targets:
                yield targets
            if self.spreads:
                end()
