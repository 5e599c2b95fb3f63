"""The loops along K: how filling stages and multiplying them take turns."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coopmat import lang as cm
from coopmat.ir import Geometry
from coopmat.lang import View
from coopmat.lang.pipelines import MbarrierArray
from coopmat.lang.values import Index
from coopmat.library.gemm.algorithm import Algorithm, take_over
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.formulas import Size
from coopmat.library.gemm.patterns import Crew
from coopmat.library.gemm.readers import Lines, Reader, Route, Task, ThroughRegisters, Tma
from coopmat.library.gemm.schedule import Schedule, Work
from coopmat.library.gemm.stages import DEPTH, OUTER, Slab
from coopmat.library.gemm.tiles import Fragments, Stage, Tile
from coopmat.library.gemm.warpgroups import Warpgroups
from coopmat.quant.views import planes_of_matrix
from coopmat.targets.nvidia import WARPGROUP_SIZE


class Turn(NamedTuple):
    """A place in a ring of stages, and the parity of the laps before it."""

    slot: Index
    parity: Index

    @staticmethod
    def first() -> Turn:
        return Turn(cm.cast(0, "i32"), cm.cast(0, "i32"))

    def next(self, stages: int) -> Turn:
        wraps = self.slot == stages - 1
        return Turn(cm.where(wraps, 0, self.slot + 1), self.parity ^ cm.cast(wraps, "i32"))


class Memory(NamedTuple):
    """What a workgroup has declared."""

    a: View
    b: View
    full: MbarrierArray | None
    prepared: Any


@dataclass(frozen=True)
class Staged(Algorithm):
    """A loop that passes both operands through shared memory."""

    tile: Tile
    reader: Reader
    a: Slab
    b: Slab
    schedule: Schedule
    # Threads that only load. They follow those that multiply.
    loaders: int = 0
    occupancy: int = 0

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            (self.tile.threads + self.loaders, 1, 1), self.schedule.cluster * self.schedule.joined, self.occupancy
        )

    @property
    def stages(self) -> int:
        return self.b.stages

    @property
    def step(self) -> int:
        return self.tile.block.k

    @property
    def shared_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.tile.shared_bytes + 16 * self.stages * (not self.reader.by_threads)

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        return self.schedule.grid(batch, m, n, splits)

    def describe(self) -> dict[str, str]:
        schedule = self.schedule
        notes = [f"{schedule.order.replace('_', '-')} order", "persistent" * bool(schedule.resident)]
        notes += [f"clusters of {schedule.cluster}" * (schedule.cluster > 1)]
        notes += [f"K is shared by clusters of {schedule.joined}" * (schedule.joined > 1)]
        return {
            "block": f"{self.tile.block}; {', '.join(filter(None, notes))}",
            "tile": self.tile.describe(),
            "stages": f"{self.stages} of {self.a.dtype} × {self.b.dtype}, {self.a.layout}; {self.shared_bytes:,} bytes",
            "threads": f"{self.tile.threads}" + f", and {self.loaders} that only load" * bool(self.loaders),
        }

    def _declare(self) -> Memory:
        return Memory(self.a.allocate(), self.b.allocate(), self.reader.barriers(self.stages), self.tile.prepare())

    def _stages(self, memory: Memory, work: Work, step: Index, slot: Index) -> tuple[Stage, Stage]:
        a = Stage(self.a, memory.a[slot if self.a.stages > 1 else 0], work.a, (work.top, step * self.step))
        return a, Stage(self.b, memory.b[slot], work.b, (work.left, step * self.step))

    def _routes(self, memory: Memory, work: Work, step: Index, slot: Index) -> tuple[Route, Route]:
        a, b = (_route(stage, step) for stage in self._stages(memory, work, step, slot))
        return a, b


def _route(stage: Stage, step: Index) -> Route:
    source = planes_of_matrix(stage.source)[0] if stage.slab.coded else stage.source
    return Route(stage.slab, source, (stage.corner[OUTER], step * stage.slab.shape[DEPTH]), stage.view)


@dataclass(frozen=True)
class Lockstep(Staged):
    """A loop in which the whole workgroup meets at barriers."""

    def run(self, a: View, b: View, output: Output) -> None:
        self.schedule.each(a, b, output, self._block, self._declare())

    def _block(self, work: Work, memory: Memory) -> Memory:
        sums = self._accumulate(memory, work, self.tile.begin(work))
        if cm.local_id() < self.tile.threads:
            self.tile.write(sums, work, memory.prepared)
            self.tile.close()
        return memory

    @abstractmethod
    def _accumulate(self, memory: Memory, work: Work, sums: Any) -> Any: ...

    def _crew(self) -> Crew:
        size = self.loaders or self.tile.threads
        thread = (cm.local_id() - self.tile.threads) % size if self.loaders else cm.local_id()
        return Crew(thread, size, cm.subgroup_size())

    def _start(self, memory: Memory, work: Work, step: Index, slot: Index) -> list[Task]:
        barrier = None if memory.full is None else memory.full[slot]
        return self.reader.start(self._routes(memory, work, step, slot), self._crew(), step < work.last, barrier)

    def _fill(self, memory: Memory, work: Work, step: Index, slot: Index) -> None:
        _run(self._start(memory, work, step, slot))

    def _arrive(self, memory: Memory, turn: Turn, later: int = 0) -> None:
        """Waits for this thread's part of a stage, and makes it ready to hand over."""
        self.reader.wait(None if memory.full is None else memory.full[turn.slot], turn.parity, later)
        if self.reader.by_threads:
            self.tile.expose()


def _run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()


@dataclass(frozen=True)
class Simple(Lockstep):
    """Fill, then multiply. Nothing overlaps."""

    def _accumulate(self, memory: Memory, work: Work, sums: Any) -> Any:
        for step in range(work.first, work.last):
            self._fill(memory, work, step, 0)
            self._arrive(memory, Turn(0, step - work.first))
            if self.reader.by_threads:
                cm.barrier()
            sums = self.tile.multiply(sums, *self._stages(memory, work, step, 0))
            cm.barrier()
        return sums


@dataclass(frozen=True)
class Prefetching(Lockstep):
    """One stage, with the next slabs waiting in registers. It suits devices with little shared memory."""

    reader: ThroughRegisters
    # How many steps a slab is fetched before it is multiplied. A round of the loop takes as many.
    ahead: int = 1

    def _accumulate(self, memory: Memory, work: Work, sums: Any) -> Any:
        if self.ahead > 1:  # a last round may run past this block's steps, and must find zeros there
            depth = cm.minimum(work.a.shape[DEPTH], work.last * self.step)
            a, b = (each.window((0, 0), (each.shape[OUTER], depth)) for each in (work.a, work.b))
            work = work._replace(a=a, b=b)
        self._fill(memory, work, work.first, 0)
        waiting = tuple([self._fetch(memory, work, work.first + step, True) for step in range(1, self.ahead)])
        middle = work.first
        if not cm.current_target().software:  # where a second loop would only add to the time spent compiling
            middle = self._first_near_an_edge(work)
            for step in range(work.first, middle, self.ahead):
                sums, waiting = self._round(memory, work, step, sums, waiting, checked=False)
        for step in range(middle, work.last, self.ahead):
            sums, waiting = self._round(memory, work, step, sums, waiting, checked=True)
        return sums

    def _first_near_an_edge(self, work: Work) -> Index:
        """The rounds before this step fetch only slabs that lie wholly inside A and B."""
        block, whole = self.tile.block, cm.minimum(work.a.shape[DEPTH] // self.step, work.last)
        inside = (work.top <= work.a.shape[OUTER] - block.m) & (work.left <= work.b.shape[OUTER] - block.n)
        rounds = cm.where(inside, cm.maximum((whole - work.first) // self.ahead - 1, 0), 0)
        step: Index = work.first + rounds * self.ahead
        return step

    def _fetch(self, memory: Memory, work: Work, step: Index, checked: bool) -> Lines:
        return self.reader.fetch(self._routes(memory, work, step, 0), self._crew(), checked=checked)

    def _round(
        self, memory: Memory, work: Work, first: Index, sums: Any, waiting: tuple[Lines, ...], *, checked: bool
    ) -> tuple[Any, tuple[Lines, ...]]:
        for step in [first + each for each in range(self.ahead)]:
            self._arrive(memory, Turn.first())
            cm.barrier()
            lines, *rest = *waiting, self._fetch(memory, work, step + self.ahead, checked)
            routes, crew, waiting = self._routes(memory, work, step + 1, 0), self._crew(), tuple(rest)
            refill = [cm.barrier, *self.reader.put(routes, crew, lines)]
            if self.ahead > 1 and isinstance(self.tile, Fragments):
                # Those lines landed long ago, so they can be stored behind the last products.
                sums = self.tile.multiply(sums, *self._stages(memory, work, step, 0), refill, soon=True)
            else:
                sums = self.tile.multiply(sums, *self._stages(memory, work, step, 0))
                _run(refill)
            _run(self.reader.mend(routes, crew) if checked else ())
        return sums, waiting


@dataclass(frozen=True)
class Ring(Lockstep):
    """Multiply one stage while the others fill, with one barrier a step.

    A may have a single stage if each subgroup loads the rows that it multiplies: its fragments in registers
    are then its second buffer.
    """

    def _accumulate(self, memory: Memory, work: Work, sums: Any) -> Any:
        ahead, loads = self.stages - 1, cm.local_id() >= self.tile.threads
        if loads or not self.loaders:
            for slot in cm.unroll(ahead):
                self._fill(memory, work, work.first + slot, slot)
        turn, free = Turn.first(), ahead
        for step in range(work.first, work.last):
            self._arrive(memory, turn, later=ahead - 1)
            cm.barrier()
            if loads:
                self._fill(memory, work, step + ahead, free)
            else:
                tasks = [] if self.loaders else self._start(memory, work, step + ahead, free)
                if self.a.stages == 1:
                    tasks = [functools.partial(cm.barrier, "subgroup"), *tasks]
                sums = self.tile.multiply(sums, *self._stages(memory, work, step, turn.slot), tasks)
            turn, free = turn.next(self.stages), turn.slot
        return sums


@dataclass(frozen=True)
class Specialized(Staged):
    """One thread keeps TMA busy, and the others only multiply. They meet at mbarriers, stage by stage."""

    # For each loading and each multiplying thread, where registers can be moved between them.
    registers: tuple[int, int] | None = None
    # Warpgroups, one above another, that rest if their rows lie past the edge. TMA is slow to fill those with zeros.
    bands: int = 1

    @property
    def _team(self) -> int:
        """Threads that finish with a stage together, so that one of them can say so."""
        return cm.subgroup_size() if self.tile.loads_itself else WARPGROUP_SIZE

    def enter(self) -> None:
        """Nothing: a thread takes over once it has found its block, or in `begin` if the tile starts early."""

    def run(self, a: View, b: View, output: Output) -> None:
        memory, cluster = self._declare(), self.schedule.cluster
        empty = cm.mbarriers(self.stages, arrivals=self.tile.threads // self._team * cluster)
        if cm.subgroup_id() >= self.tile.threads // cm.subgroup_size():
            if self.registers:
                cm.reallocate_registers(self.registers[0])
            if cm.local_id() == self.tile.threads:
                self.schedule.each(a, b, output, functools.partial(self._produce, memory, empty), Turn.first())
        else:
            if self.registers:
                cm.reallocate_registers(self.registers[1])
            self.schedule.each(a, b, output, functools.partial(self._consume, memory, empty), Turn.first())
            self.tile.close()
        if cluster > 1:
            cm.barrier("cluster")  # a workgroup must outlive the arrivals that its neighbours send it

    def _produce(self, memory: Memory, empty: MbarrierArray, work: Work, turn: Turn) -> Turn:
        assert memory.full is not None
        take_over()
        for step in range(work.first, work.last):
            empty[turn.slot].wait(turn.parity ^ 1)  # which passes at once on the first lap
            routes = self._routes(memory, work, step, turn.slot)
            Tma.issue(routes, memory.full[turn.slot], self.schedule.cluster, self.bands)
            turn = turn.next(self.stages)
        return turn

    def _release(self, barrier: cm.Mbarrier, wanted: Any = True) -> None:
        if self.tile.loads_itself:
            cm.barrier("subgroup")
        if wanted and cm.local_id() % self._team < self.schedule.cluster:
            barrier.arrive(rank=cm.lane_id() if self.schedule.cluster > 1 else None)

    def _release_loaded(self, barrier: cm.Mbarrier) -> None:
        cm.proxy_fence()  # an arrival can overtake loads that are still on their way
        self._release(barrier)

    def _consume(self, memory: Memory, empty: MbarrierArray, work: Work, turn: Turn) -> Turn:
        assert memory.full is not None
        if not self.tile.starts_early:
            take_over()
        band = cm.subgroup_id() // (WARPGROUP_SIZE // cm.subgroup_size()) % self.bands
        if self.bands == 1 or work.top + band * (self.tile.block.m // self.bands) < work.a.shape[OUTER]:
            turn = self._multiply(memory, empty, work, turn)
        else:
            for _ in range(work.first, work.last):
                memory.full[turn.slot].wait(turn.parity)
                cm.named_barrier(cm.local_id() // WARPGROUP_SIZE, WARPGROUP_SIZE)  # so that none misses a phase
                self._release(empty[turn.slot])
                turn = turn.next(self.stages)
        return turn

    def _multiply(self, memory: Memory, empty: MbarrierArray, work: Work, turn: Turn) -> Turn:
        assert memory.full is not None
        tile = self.tile
        if isinstance(tile, Warpgroups) and not tile.promotes:
            # One stage's products stay in flight, so it is the stage before that is released.
            sums, previous = tile.begin(work, zeroed=tile.join is not None), turn.slot  # a share may be empty
            for step in range(work.first, work.last):
                memory.full[turn.slot].wait(turn.parity)
                later = step > work.first
                release = functools.partial(self._release, empty[previous], later)
                sums = tile.start(sums, *self._stages(memory, work, step, turn.slot), later, release)
                turn, previous = turn.next(self.stages), turn.slot
            cm.wgmma_wait()
            self._release(empty[previous])
        else:
            sums = tile.begin(work)
            for step in range(work.first, work.last):
                memory.full[turn.slot].wait(turn.parity)
                stages = self._stages(memory, work, step, turn.slot)
                if tile.loads_itself:
                    sums = tile.multiply(sums, *stages, [functools.partial(self._release_loaded, empty[turn.slot])])
                else:
                    sums = tile.multiply(sums, *stages)
                    self._release(empty[turn.slot])
                turn = turn.next(self.stages)
        tile.write(sums, work, memory.prepared)
        return turn
