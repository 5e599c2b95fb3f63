"""The warp-specialized pipeline: producers keep TMA busy, and consumers only compute. They meet at mbarriers.

The kernel is traced once for each. A ring's position outlives its loop, so the producer runs on into the next block
while the consumers finish the last.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from coopmat.ir.facts import Facts
from coopmat.lang.blocks import Block
from coopmat.lang.functions import where
from coopmat.lang.pipelines import Mbarrier, MbarrierArray, copy_commit, copy_wait, overlap_launches
from coopmat.lang.tma import proxy_fence
from coopmat.lang.trace.anchors import Anchor
from coopmat.lang.trace.control import Range
from coopmat.lang.trace.scripts import ScriptedLoop
from coopmat.lang.values import Value
from coopmat.lang.views import View, all_of
from coopmat.lang.workgroup import barrier, lane_id, named_barrier, subgroup_id, subgroup_size, thread_index
from coopmat.targets import Feature, Target
from coopmat.targets.nvidia import WARPGROUP_SIZE
from coopmat.tiles.copies import AsyncCopy, ThroughRegisters, Tma, TmaByRuns, Transfer, issue_all
from coopmat.tiles.flow import Cell, branch, negated, repeated
from coopmat.tiles.loops import STAGE_BARRIER_BYTES, Loop, RingPosition, Targets
from coopmat.tiles.patterns import Crew
from coopmat.tiles.slabs import OUTER
from coopmat.tiles.stages import Task, Turn, span_of
from coopmat.tiles.steps import Steps
from coopmat.tiles.team import PRODUCERS_BARRIER, SharedMemory, team

# By the number of consumer warpgroups: registers for each producing thread, and for each consuming one.
_REGISTER_SPLITS = {2: (40, 232), 3: (32, 160)}
# Producers that copy need more, for their addresses.
_COPYING_SPLITS = {2: (56, 224), 3: (56, 152)}


def register_split(target: Target, consumers: int, *, copies_by_threads: bool = False) -> tuple[int, int] | None:
    if not target.has(Feature.REGISTER_REALLOCATION) or consumers % WARPGROUP_SIZE:
        return None
    return (_COPYING_SPLITS if copies_by_threads else _REGISTER_SPLITS).get(consumers // WARPGROUP_SIZE)


def needs_no_threads(loops: Iterable[Loop]) -> bool:
    """Whether TMA brings every block by itself, so that one thread can be the whole producer."""
    copies = [copy for loop in loops for _, copy in loop.routes]
    return all(isinstance(copy, Tma) and not copy.is_sliced for copy in copies)


def _overlap_if(is_first: Any) -> None:
    with branch(is_first):
        overlap_launches()


class Buffers(NamedTuple):
    rings: list[View]
    full: MbarrierArray
    empty: MbarrierArray


@dataclass(frozen=True)
class Specialized(Loop):
    # Whether nothing but wgmma reads the stages, so that one thread can release them for its whole warpgroup.
    only_wgmma: bool = False
    # Whether warpgroups take turns at the tensor cores, if the body has to pause between two products.
    takes_turns: bool = False
    # Whether the kernel leaves it to wait for the previous launch in the producer. That first asks TMA for one stage
    # of whatever never changes. With more, the rest of the first stage would queue behind them.
    starts_early: bool = False
    # Whether a plane whose rows serve several steps is loaded once for them all. It costs the consumers a little.
    keeps_runs: bool = False

    name: ClassVar[str] = "warp-specialized"

    @property
    def shared_bytes(self) -> int:
        return sum(route.slab.nbytes for route in self.routes) + STAGE_BARRIER_BYTES * self.stages

    @property
    def _cluster(self) -> int:
        return max((copy.multicast for _, copy in self.routes if isinstance(copy, Tma)), default=1)

    @property
    def _releasers(self) -> int:
        """Threads that finish with a stage together, so that one of them can say so."""
        return WARPGROUP_SIZE if self.only_wgmma else subgroup_size()

    def declare(self) -> Buffers:
        slabs, roles = [route.slab for route in self.routes], team().roles
        return Buffers(
            [SharedMemory.stages("stages", slab) for slab in slabs],
            SharedMemory.mbarriers(self.stages, 1 + (roles.producers if self.copies_by(AsyncCopy) else 0)),
            SharedMemory.mbarriers(self.stages, roles.threads // self._releasers * self._cluster),
        )

    def ring(self, key: Hashable) -> tuple[Buffers, RingPosition]:
        """The buffers that all roles share under this key, and this role's own position in them."""
        position = team().keep(key, lambda: RingPosition(self.stages))
        return team().memory.keep(key, self.declare), position

    def script(self, flow: ScriptedLoop, steps: Steps) -> Targets:
        role = self._produce if team().role == "producer" else self._consume
        # Equal pipelines that follow each other share a ring.
        yield from role(flow, steps, *self.ring((self, len(team().turns))))

    def bring(self, block: Block, name: Hashable) -> View:
        """One turn of a pipeline of one block, outside any loop of its own. The turn lasts until the next begins."""
        own, ((slab, copy),) = team(), self.routes
        buffers, position = self.ring(key := (self, name))
        begun = own.keep((key, "begun"), lambda: Cell.of("begun", False))
        slot, parity = position.slot.get(), position.parity.get()
        stage: View = buffers.rings[0][slot]
        if own.role == "producer":
            self._fill(
                [(copy, Transfer.of(block, slab, stage))],
                functools.partial(buffers.empty[slot].wait, parity ^ 1),
                buffers.full[slot],
            )
        else:
            if self.stages > 1:
                proxy_fence()
                barrier("subgroup")
                self._release(buffers.empty[slot ^ 1], None, begun.get())
                begun.set(True)
            buffers.full[slot].wait(parity)
        position.advance()
        return stage

    def _kept_runs(self, steps: Steps, step: Value, buffers: Buffers) -> dict[int, tuple[View, Any]]:
        """For each route of a plane whose rows serve several steps: its stage, and whether this step fills that.

        TMA takes as long over 16 bytes of a row as over 128. So such a plane goes round its ring at its own pace, and
        since that is no faster than the others', a stage of it is free by the time theirs is. Call it once a turn.
        """
        found, blocks = {}, steps.blocks(step)
        for number, (slab, copy) in enumerate(self.routes):
            if not (self.keeps_runs and slab.beside and isinstance(copy, Tma)):
                continue
            block, axis = blocks[slab.beside[0]], slab.source_axis
            if (span := span_of(block, slab)[0]) > block.shape[axis]:
                is_new = (
                    (step == steps.start) | (step % span < steps.stride) if steps.slides(slab.beside[0], axis) else True
                )
                cell = team().keep((id(buffers), number), lambda: Cell.of("run", 0, Facts(0, self.stages - 1)))
                cell.set(where(is_new, where(cell.get() == self.stages - 1, 0, cell.get() + 1), cell.get()))
                found[number] = buffers.rings[number][cell.get()], is_new
        return found

    # ---- The producer

    def _produce(self, flow: ScriptedLoop, steps: Steps, buffers: Buffers, position: RingPosition) -> Targets:
        for step in flow.repeat(steps.range):
            slot, parity = position.slot.get(), position.parity.get()
            # On the first lap the wait passes at once.
            wait = functools.partial(buffers.empty[slot].wait, parity ^ 1)
            copies, refills = self.transfers(buffers.rings, steps, step, slot), steps.start + self.stages * steps.stride
            copies = [(copy, transfer._replace(refills=step >= refills)) for copy, transfer in copies]
            for number, (stage, is_new) in self._kept_runs(steps, step, buffers).items():
                copies[number] = copies[number][0], copies[number][1]._replace(stage=stage, is_new=is_new)
            pause = functools.partial(_overlap_if, step == steps.start) if self.starts_early else None
            self._fill(copies, wait, buffers.full[slot], pause)
            position.advance()
            with self.staging(Turn(steps, step), buffers.rings, slot) as targets:
                yield targets

    def _fill(self, copies: list[Any], wait: Any, full: Mbarrier, pause: Task | None = None) -> None:
        producers = team().roles.producers
        crew = Crew((thread_index() - team().threads) % producers, producers, subgroup_size())
        everyone_waits = self.copies_by(AsyncCopy)
        by_runs = [(copy, transfer) for copy, transfer in copies if isinstance(copy, TmaByRuns)]
        issues = functools.reduce(
            operator.or_, [copy.is_issuer(each, crew) for copy, each in by_runs], crew.thread == 0
        )
        with branch(everyone_waits or issues):
            wait()
        for copy, transfer in copies:
            if isinstance(copy, AsyncCopy):
                copy.copy(transfer, crew)
        if everyone_waits:
            full.arrive_after_copies()
        # What goes through registers, or crosses a slice's edge, has landed before the first thread arrives.
        slow: list[Any] = [(copy, each, True) for copy, each in copies if isinstance(copy, ThroughRegisters)]
        slow += [(AsyncCopy(), each, copy.is_for_threads(each)) for copy, each in copies if isinstance(copy, Tma)]
        slow = [each for each in slow if each[2] is not False]
        with branch(functools.reduce(operator.or_, [wanted for _, _, wanted in slow], False)):
            self._meet(crew)
            for copy, transfer, wanted in slow:
                with branch(wanted):
                    copy.copy(transfer, crew)
            if any(isinstance(copy, AsyncCopy) for copy, _, _ in slow):
                copy_commit()
                copy_wait()
            proxy_fence()
            self._meet(crew)
        with branch(crew.thread == 0):
            issue_all(copies, full, pause)
        for copy, transfer in by_runs:
            copy.share_out(transfer, full, crew)

    @staticmethod
    def _meet(crew: Crew) -> None:
        if crew.size > 1:
            named_barrier(PRODUCERS_BARRIER, crew.size)

    # ---- The consumers

    def _consume(self, flow: ScriptedLoop, steps: Steps, buffers: Buffers, position: RingPosition) -> Targets:
        products, rests = team().products, self._rests(steps)
        stop, begun = where(rests, steps.start, steps.stop), Anchor()
        previous = Cell.of("previous", position.slot.get())
        for step in flow.repeat(Range(steps.start, stop, steps.stride)):
            slot, before = position.slot.get(), previous.get()
            buffers.full[slot].wait(position.parity.get())
            if self.copies_by(AsyncCopy) and team().roles.fences:
                proxy_fence()
            turn = Turn(steps, step, weaves=self.weaves)
            if self.weaves:
                turn.tasks.append(functools.partial(self._release, buffers.empty[slot], turn))
            views, kept = self.stage_views(buffers.rings, slot), self._kept_runs(steps, step, buffers)
            views = [kept[number][0] if number in kept else view for number, view in enumerate(views)]
            with turn.staging([route.slab for route in self.routes], views) as targets:
                yield targets
            pause = products.pause_after(turn.mark) if self.takes_turns else None
            is_late = self._end_turn(turn, buffers.empty[slot], buffers.empty[before])
            previous.set(slot)
            position.advance()
        # With a team's barrier in the loop, the baton would deadlock: its holder would wait there for the others.
        if pause and not any(region.lies_in(turn.loop) for region in team().meetings):
            _take_turns(begun, *pause)
        if is_late:
            products.wait(products.mark())
            self._release(buffers.empty[previous.get()], turn, steps.start < stop)
        if rests is not False:
            self._rest(rests, steps, buffers, position)

    def _rest(self, rests: Any, steps: Steps, buffers: Buffers, position: RingPosition) -> None:
        """The loop of a warpgroup that has no rows to multiply. It only releases each stage."""
        with branch(rests), repeated(steps.start, steps.stop, steps.stride):
            buffers.full[position.slot.get()].wait(position.parity.get())
            named_barrier(thread_index() // WARPGROUP_SIZE, WARPGROUP_SIZE)  # so that none misses a phase
            self._release(buffers.empty[position.slot.get()], None)
            position.advance()

    def _end_turn(self, turn: Turn, empty: Mbarrier, last_empty: Mbarrier) -> bool:
        """Whether products are left running. If so, each stage is released one turn late."""
        products = team().products
        running = products.running_after(turn.mark)
        if not running or self.stages == 1 or not all(group.may_linger for group in running):
            if running:
                products.wait(products.mark())
            if not self.weaves:
                self._release(empty, turn)
            return False
        products.wait(turn.mark)
        free = products.wait_for(turn.mark)
        assert free is not None
        with free.resumed():
            self._release(last_empty, turn, turn.step > turn.steps.start)
        return True

    def _release(self, empty: Mbarrier, turn: Turn | None, wanted: Any = True) -> None:
        if turn and turn.needs_fence:
            proxy_fence()  # an arrival can overtake loads that are still on their way
        if turn and turn.was_loaded:
            barrier("subgroup")
        with branch(all_of([wanted, thread_index() % self._releasers < self._cluster])):
            empty.arrive(rank=lane_id() if self._cluster > 1 else None)

    def _rests(self, steps: Steps) -> Any:
        """Whether this warpgroup's band of rows lies past the edge, so that TMA leaves it out."""
        for number, (slab, copy) in enumerate(self.routes):
            if isinstance(copy, Tma) and copy.bands > 1:
                block = steps.blocks(steps.start)[number]
                band = subgroup_id() // (WARPGROUP_SIZE // subgroup_size()) % copy.bands
                return negated(
                    block._corner[OUTER] + band * (slab.shape[OUTER] // copy.bands) < block._view.shape[OUTER]
                )
        return False


class _Baton:
    """The right to issue products, which goes round the warpgroups: "ping-pong".

    Left alone they keep in step: all multiply at once, and then all leave the tensor cores idle while they work on
    the results. These are mbarriers because ptxas would move a named barrier up past that work.
    """

    def __init__(self) -> None:
        count, subgroups = team().threads // WARPGROUP_SIZE, WARPGROUP_SIZE // subgroup_size()
        number, barriers = subgroup_id() // subgroups % count, SharedMemory.mbarriers(count, subgroups)
        self._own, self._next = barriers[number], barriers[(number + 1) % count]
        # A new barrier passes a wait for parity 1, so the first warpgroup starts with it.
        self._parity = Cell.of("baton", (number == 0).astype("i32"), Facts(0, 1))

    def take(self) -> None:
        self._own.wait(parity := self._parity.get())
        self._parity.set(parity ^ 1)

    def pass_on(self) -> None:
        with branch(lane_id() == 0):
            self._next.arrive()


def _take_turns(begun: Anchor, paused: Anchor, resumed: Anchor) -> None:
    """For the loop that has just ended. A warpgroup holds the baton throughout it, except during its pauses."""
    own = team()
    baton = own.keep(_Baton, _Baton)
    for anchor, action in ((begun, baton.take), (paused, baton.pass_on), (resumed, baton.take)):
        with anchor.resumed():
            action()
    baton.pass_on()
    own.note("its warpgroups take turns at the tensor cores")
