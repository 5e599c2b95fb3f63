"""Remembers who touched each cell of memory, and finds accesses that nothing orders.

A cell is the smallest piece that the kernel moves. It keeps the stamp of its last write. Reads are only logged,
which is cheap, until a write has to be compared with them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coopmat.ir import ops
from coopmat.simulation.agents import Agent, Knowledge
from coopmat.simulation.ordering import Array, Kind

_PAGE_BITS = 10
_PAGE = 1 << _PAGE_BITS
_LOG_LIMIT = 1 << 18
_NOTHING = np.zeros(0, np.int64)
_WHOLE_SUBGROUP = (Kind.FRAGMENT, Kind.PRODUCT)
_SYNCHRONOUS = (Kind.THREAD, Kind.FRAGMENT)
_ASYNC_PROXY = (Kind.MBARRIER, Kind.STORE_READ, Kind.PRODUCT, Kind.TMEM_ISSUE)


class Access(NamedTuple):
    """One execution of an operation. `lanes` and `stamps` run along the last axis of the cells that it touches.

    A read with no stamps is checked but not remembered.
    """

    agent: Agent
    operation: ops.Operation
    kind: Kind
    lanes: Array
    stamps: Array

    @staticmethod
    def by(agent: Agent, operation: ops.Operation, kind: Kind = Kind.THREAD, lanes: Array | None = None) -> Access:
        """By the actors of this kind that belong to `lanes`, or to all that are executing."""
        lanes, actors = agent.active.indices if lanes is None else lanes, agent.seat.actors[kind]
        stamps = agent.stamp(operation, actors if lanes is agent.seat.everyone.indices else actors[lanes])
        return Access(agent, operation, kind, lanes, stamps)

    def unseen(self, stamps: Array, lanes: Array, *, writing: bool) -> Array | None:
        """Which of the stamps do not happen before these lanes' part of this access; None if they all do."""
        agent = self.agent
        if not agent.launch.kernel.has_ordered_atomics:
            return self._unseen_in_cluster(stamps, lanes, writing)
        authors = agent.launch.clusters_of(stamps)
        late = authors != agent.cluster.number
        own = self._unseen_in_cluster(np.where(late, 0, stamps), lanes, writing)
        for knowledge, informed in self.acquired(lanes) if late.any() else ():
            for author in knowledge.keys() & set(authors[late].tolist()):
                known = stamps <= knowledge[author][stamps & agent.launch.actors.mask]
                late &= ~(known & informed & (authors == author))
        late = late if own is None else late | own
        return late if late.any() else None

    def acquired(self, lanes: Array) -> Iterator[tuple[Knowledge, Array]]:
        """What any of these lanes knows of other clusters, and which of them do: those that follow an acquire."""
        distinct, which = np.unique(lanes, return_inverse=True)
        for knowledge, acquires in reversed(self.agent.cluster.acquired):
            stamps = np.repeat(np.array(acquires)[:, None], len(distinct), axis=1)
            late = self._unseen_in_cluster(stamps, distinct, False)
            informed: Array = np.ones(len(distinct), bool) if late is None else np.asarray(~late.all(axis=0))
            if informed.any():
                yield knowledge, informed[which]

    def _unseen_in_cluster(self, stamps: Array, lanes: Array, writing: bool) -> Array | None:
        agent = self.agent
        table, seat = agent.launch.actors, agent.seat
        actors = stamps & table.mask
        together = self.kind in _WHOLE_SUBGROUP and seat.subgroup_size > 1
        if together:
            late = stamps > agent.clocks.seen_by_subgroup(actors, lanes, seat.subgroup_size)
        else:
            late = stamps > agent.clocks.seen(actors, lanes)
        if not np.count_nonzero(late):
            return None
        if not together:
            late &= (table.owner[actors] != seat.actors[Kind.THREAD][lanes]) | (stamps > agent.cluster.finished[actors])
        elif self.kind is Kind.FRAGMENT and writing:  # a subgroup may store a fragment where it has just loaded one
            late &= actors != seat.actors[Kind.FRAGMENT][lanes]
        return late if np.count_nonzero(late) else None


class Conflict(Exception):
    """Something is wrong with the cell at this flat `position` of an access. `stamp` is the other party's."""

    def __init__(self, position: int, stamp: int, *, unfenced: bool = False) -> None:
        self.position, self.stamp, self.unfenced = position, stamp, unfenced


def _refuse(wrong: Array | None, stamps: Array, *, unfenced: bool = False) -> None:
    if wrong is not None and np.count_nonzero(wrong):
        position = int(wrong.argmax())
        raise Conflict(position, int(stamps.flat[position]), unfenced=unfenced)


def _drained(access: Access, stamps: Array) -> Array:
    """What a TMA load must have seen of these reads. An mbarrier's arrival can overtake a thread's own loads."""
    table = access.agent.launch.actors
    return np.where(stamps & table.mask < table.of(Kind.THREAD).stop, stamps + table.number(Kind.DRAINED, 0), 0)


def _grown(array: Array, size: int) -> Array:
    if len(array) >= size:
        return array
    larger = np.zeros(size, array.dtype)
    larger[: len(array)] = array
    return larger


class Log:
    """Accesses that do not conflict with each other, since each cell's last write."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._recent: list[tuple[Array, Array]] = []
        self._cells, self._stamps = _NOTHING, _NOTHING
        self._touched = np.zeros(0, bool)
        self._room = _LOG_LIMIT
        # For each cell, one access by a cluster that has ended.
        self._retired = _NOTHING
        # All of those instead, in a kernel whose atomics may order them before later ones.
        self._earlier: Log | None = None

    def add(self, cells: Array, stamps: Array) -> None:
        self._recent.append((cells, stamps))
        self._room -= cells.size
        if self._room < 0:
            self._compact()

    def clear(self) -> None:
        self._recent.clear()
        if len(self._cells):
            self._touched[self._cells] = False
            self._cells, self._stamps = _NOTHING, _NOTHING
        self._room = _LOG_LIMIT

    def retire(self, *, ordered: bool) -> None:
        self._gather()
        if len(self._cells) and ordered:
            self._compact()
            self._earlier = self._earlier or Log(self._shadow)
            self._earlier._recent.append((self._cells, self._stamps))
        elif len(self._cells):
            self._retired = _grown(self._retired, self._shadow.size)
            self._retired[self._cells] = self._stamps
        self.clear()

    def _gather(self) -> None:
        if self._recent:
            count, recent, self._recent = len(self._cells), self._recent, []
            self._cells = np.concatenate([self._cells, *(cells.ravel() for cells, _ in recent)])
            self._stamps, start = _grown(self._stamps, len(self._cells)), count
            for cells, stamps in recent:
                self._stamps[start : start + cells.size].reshape(cells.shape)[...] = stamps
                start += cells.size
            self._touched = _grown(self._touched, self._shadow.size)
            self._touched[self._cells[count:]] = True

    def _compact(self) -> None:
        """Keeps each actor's last access to each cell."""
        self._gather()
        mask = self._shadow.actor_mask
        _, last = np.unique((self._cells * (mask + 1) + (self._stamps & mask))[::-1], return_index=True)
        self._cells, self._stamps = self._cells[::-1][last], self._stamps[::-1][last]
        self._room = max(_LOG_LIMIT, len(last))

    def check(self, access: Access, cells: Array, *, replace: bool) -> None:
        """Raises unless all logged accesses to these cells come first. A write then `replace`s them."""
        if self._earlier:
            self._earlier.check(access, cells, replace=replace)
        if len(self._retired):
            self._retired = _grown(self._retired, self._shadow.size)
            _refuse(self._retired[cells] != 0, self._retired[cells])
        self._gather()
        if not len(self._cells):
            return
        self._touched = _grown(self._touched, self._shadow.size)
        if not np.count_nonzero(self._touched[cells]):
            return
        flat, scratch = cells.ravel(), self._shadow.scratch()
        numbers = np.arange(1, flat.size + 1)
        # Where lanes share a cell, the first and the last of them stand for all.
        for direction in (1, -1):
            scratch[flat[::direction]] = numbers[::direction]
            marks, is_shared = scratch[self._cells], np.count_nonzero(scratch[flat] != numbers)
            scratch[flat] = 0
            hits = marks.nonzero()[0]
            positions, stamps = marks[hits] - 1, self._stamps[hits]
            lanes = access.lanes[positions % len(access.lanes)]
            for unfenced in (False, True) if access.kind is Kind.MBARRIER and replace else (False,):
                late = access.unseen(_drained(access, stamps) if unfenced else stamps, lanes, writing=True)
                if late is not None:
                    raise Conflict(int(positions[late.argmax()]), int(stamps[late.argmax()]), unfenced=unfenced)
            if not is_shared:
                break
        if replace:
            kept = marks == 0
            self._cells, self._stamps, self._touched[flat] = self._cells[kept], self._stamps[kept], False
            self._room += len(hits)


class Shadow:
    """The history of a shared array."""

    def __init__(self, cells: int, actor_mask: np.int64) -> None:
        self.size, self.actor_mask = cells, actor_mask
        self._written = np.zeros(cells, np.int64)
        self._scratch = np.zeros(0, np.int32)
        self._reads, self._background_reads = Log(self), Log(self)
        self._atomics: Log | None = None
        # By cell: what an atomic that acquires there comes to know.
        self.released: dict[int, Knowledge] = {}

    def scratch(self) -> Array:
        """A zero for each cell, to be left as it was found."""
        self._scratch = _grown(self._scratch, self.size)
        return self._scratch

    def _place(self, cells: Array) -> Array:
        return cells

    def last_writes(self, cells: Array) -> Array:
        return np.unique(self._written[self._place(cells)])

    def _after_write(self, access: Access, cells: Array, *, writing: bool) -> None:
        stamps = self._written[cells]
        written = np.count_nonzero(stamps)
        if written:
            _refuse(access.unseen(stamps, access.lanes, writing=writing), stamps)
        if written < stamps.size and not writing:
            _refuse(stamps == 0, stamps)
        if written and access.kind in _ASYNC_PROXY:
            ordinary = access.agent.launch.actors.ordinary
            twins = np.where((stamps & self.actor_mask < ordinary) & (stamps != 0), stamps + ordinary, 0)
            _refuse(access.unseen(twins, access.lanes, writing=writing), stamps, unfenced=True)

    def read(self, access: Access, cells: Array) -> None:
        cells = self._place(cells)
        if len(access.stamps):
            (self._reads if access.kind in _SYNCHRONOUS else self._background_reads).add(cells, access.stamps)
        self._after_write(access, cells, writing=False)
        if self._atomics:
            self._atomics.check(access, cells, replace=False)

    def update(self, access: Access, cells: Array) -> None:
        cells = self._place(cells)
        self._atomics = self._atomics or Log(self)
        self._atomics.add(cells, access.stamps)
        self._after_write(access, cells, writing=False)
        for log in (self._reads, self._background_reads):
            log.check(access, cells, replace=False)

    def write(self, access: Access, cells: Array) -> Array | None:
        """Returns the stamp that each cell ends up with, if several lanes wrote to one."""
        for cell in self.released.keys() & set(cells.ravel().tolist()) if self.released else ():
            del self.released[cell]
        cells = self._place(cells)
        self._after_write(access, cells, writing=True)
        for log in (self._reads, self._background_reads, self._atomics):
            if log:
                log.check(access, cells, replace=True)
        self._written[cells] = access.stamps
        if len(access.stamps) == 1:
            return None
        survivors: Array = self._written[cells]
        return survivors if np.count_nonzero(survivors != access.stamps) else None

    def pass_barrier(self) -> None:
        """Every thread that can reach this memory has seen all synchronous accesses so far."""
        self._reads.clear()
        if self._atomics:
            self._atomics.clear()


class GlobalShadow(Shadow):
    """The history of a stretch of global memory, kept only for the pages that are touched."""

    def __init__(self, cells: int, actor_mask: np.int64) -> None:
        super().__init__(0, actor_mask)
        # From 1; an untouched page has 0.
        self._page_numbers = np.zeros(-(-cells // _PAGE), np.int32)
        self._pages = 0

    def _place(self, cells: Array) -> Array:
        pages = cells >> _PAGE_BITS
        numbers = self._page_numbers[pages]
        if np.count_nonzero(numbers) < numbers.size:
            new = np.unique(pages[numbers == 0])
            self._page_numbers[new] = self._pages + 1 + np.arange(len(new))
            self._pages += len(new)
            if self._pages * _PAGE > self.size:
                self.size = min(2 * self._pages, len(self._page_numbers)) * _PAGE
                self._written = _grown(self._written, self.size)
            numbers = self._page_numbers[pages]
        placed: Array = cells + (numbers - 1 - pages << _PAGE_BITS)
        return placed

    def _after_write(self, access: Access, cells: Array, *, writing: bool) -> None:
        stamps = self._written[cells]
        if np.count_nonzero(stamps):
            if not access.agent.launch.kernel.has_ordered_atomics:
                _refuse((stamps != 0) & (stamps < access.agent.cluster.start), stamps)
            _refuse(access.unseen(stamps, access.lanes, writing=writing), stamps)

    def end_turn(self, *, ordered: bool) -> None:
        for log in (self._reads, self._background_reads, self._atomics):
            if log:
                log.retire(ordered=ordered)
