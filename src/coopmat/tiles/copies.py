"""The ways from global memory into a stage: through registers, by `cp.async`, or by TMA."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from coopmat.ir.types import VECTOR_LANES
from coopmat.lang.blocks import Block
from coopmat.lang.functions import cdiv, maximum, minimum, where
from coopmat.lang.pipelines import Mbarrier, copy_async, copy_commit, copy_wait
from coopmat.lang.tma import tma_load
from coopmat.lang.trace.control import choose
from coopmat.lang.values import Index, Value, simplify
from coopmat.lang.views import TakenView, View, all_of, divisor_of
from coopmat.lang.workgroup import cluster_rank
from coopmat.quant.reader import Weights
from coopmat.quant.views import QuantizedView, planes_of_matrix
from coopmat.targets import Feature
from coopmat.targets.nvidia import TMA_MAX_BOX
from coopmat.tiles import patterns
from coopmat.tiles.flow import branch, negated, repeated
from coopmat.tiles.layouts import Place
from coopmat.tiles.patterns import Crew, Move, Pattern
from coopmat.tiles.slabs import DEPTH, OUTER, Slab
from coopmat.tiles.stages import Task, span_of
from coopmat.tiles.steps import as_matrix

# What one thread holds of a slab.
Line = Value | Weights
Lines = tuple[Line, ...]
# In a copy that loops, each thread has this many accesses in flight.
_BATCH = 4


class Transfer(NamedTuple):
    """One block's way from a corner of its matrix to a stage."""

    slab: Slab
    source: View
    corner: Place
    stage: View
    # Whether the same pipeline has filled this stage before.
    refills: Any = False
    # For TMA: whether the stage does not hold it already.
    is_new: Any = True

    @staticmethod
    def of(block: Block, slab: Slab, stage: View) -> Transfer:
        block = as_matrix(block)
        source, corner = block._view, list(block._corner)
        if slab.coded:
            axis, (span, each) = slab.source_axis, span_of(block, slab)
            source = planes_of_matrix(source)[slab.plane]
            corner[axis] = corner[axis] // each if span == block.shape[axis] else corner[axis] // span * (span // each)
        return Transfer(slab, source, (corner[0], corner[1]), stage)

    @property
    def is_inside(self) -> Any:
        return self.source._contains(self.corner, self.slab.shape)

    def origin_of(self, place: Place) -> Place:
        return self.corner[OUTER] + place[OUTER], self.corner[DEPTH] + place[DEPTH]


@dataclass(frozen=True)
class Copy:
    name: ClassVar[str]
    feature: ClassVar[Feature | None] = None
    # How many bytes the source's address and pitch must be a multiple of.
    alignment: ClassVar[int] = 1


@dataclass(frozen=True)
class ByThreads(Copy):
    """With no pattern, threads take lines in turn in a run-time loop, which takes little code and few registers."""

    pattern: Pattern | None = None

    def copy(self, transfer: Transfer, crew: Crew) -> None:
        if self.pattern:
            self._move(transfer, list(self.pattern(transfer.slab, crew)))
            return
        total = patterns.lines_in(transfer.slab)
        count = min(_BATCH, -(-total // crew.size))
        with repeated(0, total, count * crew.size) as first:
            numbers = [first + each * crew.size + crew.thread for each in range(count)]
            self._move(
                transfer, [(patterns.along_slices(transfer.slab, each % total), each < total) for each in numbers]
            )

    def _move(self, transfer: Transfer, moves: Sequence[Move]) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class ThroughRegisters(ByThreads):
    """It can convert, decode and transpose on the way, and takes any strides."""

    name: ClassVar[str] = "registers"

    def _move(self, transfer: Transfer, moves: Sequence[Move]) -> None:
        line, axis = transfer.slab.line, transfer.slab.source_axis
        lines = [transfer.source.load(transfer.origin_of(place), line, axis=axis) for place, _ in moves]
        for move, each in zip(moves, lines, strict=True):
            _put(transfer, move, each)

    # With a pattern it also works in two halves, between which the lines wait in registers.

    def _moves(self, transfer: Transfer, crew: Crew) -> list[Move]:
        assert self.pattern is not None
        return list(self.pattern(transfer.slab, crew))

    def fetch(self, transfer: Transfer, crew: Crew, *, checked: bool = True) -> Lines:
        """One access or none for each line, so that there is no branch to wait at."""
        source, slab = _whole_lines(transfer) if checked else transfer.source, transfer.slab
        starts = [transfer.origin_of(place) for place, _ in self._moves(transfer, crew)]
        return tuple(_fetched(source, start, slab, checked) for start in starts)

    def put(self, transfer: Transfer, crew: Crew, lines: Lines) -> list[Task]:
        moves = zip(self._moves(transfer, crew), lines, strict=True)
        return [functools.partial(_put, transfer, move, line) for move, line in moves]

    def mend(self, transfer: Transfer, crew: Crew) -> list[Task]:
        """What must follow `put` where an edge cuts a line, which `fetch` left as zeros."""
        return [functools.partial(_mend, transfer, self._moves(transfer, crew))] if transfer.slab.line > 1 else []


def _whole_lines(transfer: Transfer) -> View:
    """The source without the part of a line that may end each slice."""
    shape, axis, line = list(transfer.source.shape), transfer.slab.source_axis, transfer.slab.line
    shape[axis] = shape[axis] // line * line
    return replace(transfer.source, shape=tuple(shape))


def with_long_lines(slab: Slab, threads: int) -> Slab:
    """For weights that wait as codes. A longer line shares its loads, and the registers that they wait in."""
    longer = replace(slab, line=2 * slab.line)
    fits = longer.line <= max(VECTOR_LANES) and slab.shape[slab.source_axis] % longer.line == 0
    return longer if fits and slab.axis == slab.source_axis and patterns.lines_in(longer) % threads == 0 else slab


def _fetched(source: View, start: Place, slab: Slab, checked: bool) -> Line:
    """Weights wait as their codes. To decode them at once would be to wait for the loads."""
    lanes, axis = slab.line, slab.source_axis
    if type(source) is QuantizedView and axis == source.contiguous_axis:
        return source.fetch(start, lanes - 1, source._inside(start, lanes, axis, checked))
    return source.load(start, lanes, axis=axis, checked=checked)


def _put(transfer: Transfer, move: Move, line: Line) -> None:
    place, real = move
    with branch(real):
        line = line.rounded_run(transfer.slab.line, transfer.slab.dtype) if isinstance(line, Weights) else line
        transfer.stage.store(place, line, axis=transfer.slab.source_axis, checked=False)


def _mend(transfer: Transfer, moves: Sequence[Move]) -> None:
    axis = transfer.slab.source_axis
    end = _whole_lines(transfer).shape[axis]
    first, rest = end - transfer.corner[axis], transfer.source.shape[axis] - end
    with branch(all_of([rest > 0, first < transfer.slab.shape[axis]])), repeated(0, rest) as lane:
        for (outer, depth), real in moves:
            with branch((outer, depth)[axis] == first):
                place = (outer + lane, depth) if axis == OUTER else (outer, depth + lane)
                _put(transfer, (place, real), transfer.source.load(transfer.origin_of(place)))


@dataclass(frozen=True)
class AsyncCopy(ByThreads):
    name: ClassVar[str] = "copy_async"
    feature: ClassVar[Feature | None] = Feature.ASYNC_COPY
    alignment: ClassVar[int] = 4

    def _move(self, transfer: Transfer, moves: Sequence[Move]) -> None:
        # An unrolled copy gets a second version with no edge checks, for blocks that lie inside their view.
        has_short_way = self.pattern is not None and not isinstance(transfer.source, TakenView)
        choose(
            transfer.is_inside if has_short_way else False,
            lambda: self._start(transfer, moves, checked=False),
            lambda: self._start(transfer, moves, checked=True),
        )

    def _start(self, transfer: Transfer, moves: Sequence[Move], *, checked: bool) -> None:
        starts = [_untaken(transfer.source, transfer.origin_of(place)) for place, _ in moves]
        for (place, real), (source, start) in zip(moves, starts, strict=True):
            with branch(real):
                copy_async(transfer.stage, place, source, start, transfer.slab.line, checked=checked)

    # With a pattern, and a source that is not gathered, it also works in two parts: a task for each whole line, which
    # can go between products since it has no branch, and then the lines that an edge cuts.

    def lines(self, transfer: Transfer, crew: Crew, *, checked: bool) -> list[Task]:
        assert self.pattern is not None
        moves = self.pattern(transfer.slab, crew)
        return [functools.partial(self._start, transfer, [move], checked=checked) for move in moves]

    def whole_lines(self, transfer: Transfer, crew: Crew, wanted: Any) -> list[Task]:
        """Those that an edge cuts become zeros, as all do unless they are `wanted`."""
        shape, axis = list(_whole_lines(transfer).shape), transfer.slab.source_axis
        shape[axis] = where(wanted, shape[axis], 0)
        return self.lines(transfer._replace(source=replace(transfer.source, shape=tuple(shape))), crew, checked=True)

    def cut_lines(self, transfer: Transfer, crew: Crew, wanted: Any) -> None:
        assert self.pattern is not None
        axis = transfer.slab.source_axis
        end, length = _whole_lines(transfer).shape[axis], transfer.source.shape[axis]
        if divisor_of(length) < transfer.slab.line:
            with branch(all_of([wanted, end < length, end - transfer.corner[axis] < transfer.slab.shape[axis]])):
                copy_commit()
                copy_wait()  # `cp.async`s are unordered, so the zeros of `whole_lines` could land last
                self._start(transfer, list(self.pattern(transfer.slab, crew)), checked=True)


def _untaken(source: View, start: Sequence[Index]) -> tuple[View, Sequence[Index]]:
    """The place in the array itself. A row that `take` does not give becomes one past the edge."""
    if not isinstance(source, TakenView):
        return source, start
    source, (row, *rest), real = source._find(start)
    return source, (where(real, row, -1), *rest)


@dataclass(frozen=True)
class SliceBySlice(AsyncCopy):
    """Repeats its pattern for each slice, in a loop: unrolled, it would be hundreds of copies for each thread."""

    def _start(self, transfer: Transfer, moves: Sequence[Move], *, checked: bool) -> None:
        along_depth = transfer.slab.source_axis == DEPTH
        with repeated(0, transfer.slab.shape[OUTER if along_depth else DEPTH]) as slice:
            moved = [((slice, depth) if along_depth else (outer, slice), real) for (outer, depth), real in moves]
            super()._start(transfer, moved, checked=checked)


@dataclass(frozen=True)
class Tma(Copy):
    name: ClassVar[str] = "TMA"
    feature: ClassVar[Feature | None] = Feature.TMA
    alignment: ClassVar[int] = 16

    # Each workgroup of a cluster of this size loads a share of the rows for them all.
    multicast: int = 1
    # If the rows are cut into several bands, those that lie past the edge are left out. TMA is slow to fill them.
    bands: int = 1
    # Whether the source is a slice. TMA knows only its array's edges, so threads copy blocks that cross its own.
    is_sliced: bool = False
    # If not 0, a band that the edge cuts is refilled in boxes of this many rows, and only as far as the edge. The
    # block must move only along K, so that the rows past the edge keep the zeros of the ring's first lap.
    piece: int = 0

    def is_for_threads(self, transfer: Transfer) -> Any:
        """Whether this block crosses an edge of the slice that is not an edge of the array."""
        if not self.is_sliced:
            return False
        source, whole = transfer.source, unsliced(transfer.source)
        tests = []
        for axis, (corner, extent) in enumerate(zip(transfer.corner, transfer.slab.shape, strict=True)):
            first = source._origin[source._axes[axis].storage]
            ends_together = first + source.shape[axis] == whole.shape[axis]
            tests += [(corner >= 0) | (first == 0), (corner <= source.shape[axis] - extent) | ends_together]
        fits = all_of(tests)
        return ~fits if isinstance(fits, Value) else not fits

    def _cut(self, transfer: Transfer) -> tuple[Any, Index, Index]:
        """Whether a band comes in pieces, and the rows at which they start and stop."""
        if not self.piece:
            return False, 0, 0
        height, left = transfer.slab.shape[OUTER], transfer.source.shape[OUTER] - transfer.corner[OUTER]
        rows, stop = height // self.bands, cdiv(maximum(left, 0), self.piece) * self.piece
        start = minimum(stop, height) // rows * rows
        is_short = 4 * (stop - start) <= 3 * rows  # more small boxes would take longer than one with zeros
        return all_of([transfer.refills, start < stop, start < height, is_short]), start, stop

    def _bands(self, transfer: Transfer) -> list[Any]:
        """For each band, whether TMA brings it as one box."""
        rows, (is_cut, start, _) = transfer.slab.shape[OUTER] // self.bands, self._cut(transfer)
        if self.bands == 1:
            return [all_of([transfer.is_new, negated(self.is_for_threads(transfer)), negated(is_cut)])]
        end = where(is_cut, start, transfer.source.shape[OUTER] - transfer.corner[OUTER])
        return [band * rows < end for band in range(self.bands)]

    def nbytes(self, transfer: Transfer) -> Index:
        (height, depth), (is_cut, start, stop) = transfer.slab.shape, self._cut(transfer)
        rows = sum(where(wanted, height // self.bands, 0) for wanted in self._bands(transfer))
        total: Index = simplify((rows + where(is_cut, stop - start, 0)) * depth * transfer.slab.dtype.itemsize)
        return total

    def issue(self, transfer: Transfer, barrier: Mbarrier) -> None:
        """For one thread, once it has told the barrier to expect `nbytes`."""
        if self.multicast > 1:
            rows = transfer.slab.shape[OUTER] // self.multicast
            _load_rows(transfer, cluster_rank() * rows, rows, barrier, (1 << self.multicast) - 1)
            return
        rows, (is_cut, start, stop) = transfer.slab.shape[OUTER] // self.bands, self._cut(transfer)
        for band, wanted in enumerate(self._bands(transfer)):
            with branch(wanted):
                _load_rows(transfer, band * rows, rows, barrier, None)
        if self.piece:
            with branch(is_cut), repeated(start, stop, self.piece) as first:
                _load_rows(transfer, first, self.piece, barrier, None)


@dataclass(frozen=True)
class TmaByRuns(Tma):
    """For the rows of a `take` that come in runs, such as a cache's pages. Each `run` of them is a box of its own."""

    name: ClassVar[str] = "TMA, a run of rows at a time"

    run: int = 0

    def is_for_threads(self, transfer: Transfer) -> Any:
        """Whether the last row taken lies within one of its runs."""
        count, top = transfer.source.shape[OUTER], transfer.corner[OUTER]
        if divisor_of(count) >= self.run:
            return False
        return all_of([count % self.run != 0, top < count, count - top < transfer.slab.shape[OUTER]])

    def issue(self, transfer: Transfer, barrier: Mbarrier) -> None:
        """Nothing. One thread starts a box only every 80 clocks or so, so `share_out` spreads them over several."""

    def is_issuer(self, transfer: Transfer, crew: Crew) -> Any:
        runs = transfer.slab.shape[OUTER] // self.run
        return (crew.thread % crew.subgroup_size == 0) & (crew.thread < runs * crew.subgroup_size)

    def share_out(self, transfer: Transfer, barrier: Mbarrier, crew: Crew) -> None:
        """The subgroups take runs in turn. They may start before the barrier is told what to expect."""
        (rows, columns), (top, left), subgroups = transfer.slab.shape, transfer.corner, crew.size // crew.subgroup_size
        own = crew.thread // crew.subgroup_size * self.run
        with branch(all_of([self._bands(transfer)[0], self.is_issuer(transfer, crew)])):
            # All are looked up first, so that those loads overlap.
            firsts = [own % rows + each for each in range(0, rows, subgroups * self.run)]
            found = [transfer.source._find((top + first, 0)) for first in firsts]
            for first, (array, (*leading, row, _), real) in zip(firsts, found, strict=True):
                matrix, box = array[tuple(leading)], transfer.stage.window((first, 0), (self.run, columns))
                tma_load(box, matrix, (where(real, row, matrix.shape[OUTER]), left), barrier)


def unsliced(view: View) -> View:
    """The whole matrix that it is cut from."""
    axes = [axis for axis, _ in view._axes]
    origin = tuple(0 if axis in axes else index for axis, index in enumerate(view._origin))
    return replace(view, _origin=origin, shape=tuple(view._storage.shape[axis] for axis in axes))


def _load_rows(transfer: Transfer, first_row: Index, rows: int, barrier: Mbarrier, multicast: int | None) -> None:
    slab, source = transfer.slab, transfer.source
    shape, other = [rows, slab.shape[DEPTH]], 1 - slab.axis
    length, first = shape[other], [source._origin[axis] for axis, _ in source._axes]
    shape[other] = length if length <= TMA_MAX_BOX else math.gcd(length, TMA_MAX_BOX)
    for start in range(0, length, shape[other]):
        place = first_row + start * (other == OUTER), start * (other == DEPTH)
        corner = [sum(each) for each in zip(first, transfer.origin_of(place), strict=True)]
        tma_load(transfer.stage.window(place, shape), unsliced(source), corner, barrier, multicast=multicast)


class Route(NamedTuple):
    """Where one of a pipeline's blocks goes, and how."""

    slab: Slab
    copy: Copy


def issue_all(copies: Sequence[tuple[Copy, Transfer]], barrier: Mbarrier, pause: Task | None = None) -> None:
    """One thread's arrival, and the loads of those that go by TMA. Only what never changes comes before `pause`."""
    boxes = [(copy, transfer) for copy, transfer in copies if isinstance(copy, Tma)]
    barrier.arrive(expect_bytes=sum(copy.nbytes(transfer) for copy, transfer in boxes) if boxes else None)
    early = [pause is None or transfer.source._storage.buffer.settled for _, transfer in boxes]
    for copy, transfer in itertools.compress(boxes, early):
        copy.issue(transfer, barrier)
    if pause:
        pause()
    for copy, transfer in itertools.compress(boxes, map(operator.not_, early)):
        copy.issue(transfer, barrier)
