"""Fill a stage from global memory: through registers, by background copies, or by TMA."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from coopmat import lang as cm
from coopmat.lang import Value, View
from coopmat.lang.pipelines import MbarrierArray
from coopmat.lang.values import Index
from coopmat.library.gemm import patterns
from coopmat.library.gemm.patterns import Crew, Pattern, Turn
from coopmat.library.gemm.stages import DEPTH, OUTER, Place, Slab
from coopmat.targets import Feature

# Work that remains before a stage is full, which a tile may weave between its products.
Task = Callable[[], None]
# What one thread holds of both slabs.
Lines = tuple[Value, ...]


class Route(NamedTuple):
    """One operand's way from a corner of its matrix to a stage."""

    slab: Slab
    source: View
    corner: Place
    stage: View


@dataclass(frozen=True)
class Reader(ABC):
    # For A and for B.
    patterns: tuple[Pattern, ...] = ()
    # Whether it keeps a slab tile by tile, where the tile kind lets it.
    tiled: bool = False

    feature: ClassVar[Feature | None] = None
    # How many bytes the source's address and pitch must be a multiple of.
    alignment: ClassVar[int] = 1
    # Whether the threads write the stage themselves, so that a barrier must follow.
    by_threads: ClassVar[bool] = True

    def barriers(self, stages: int) -> MbarrierArray | None:
        return None

    @abstractmethod
    def start(self, routes: Sequence[Route], crew: Crew, wanted: Any, barrier: cm.Mbarrier | None) -> list[Task]:
        """Begins to fill a stage. Unless `wanted`, nobody will wait for it or read it."""

    def wait(self, barrier: cm.Mbarrier | None, parity: Index, later: int) -> None:  # noqa: B027
        """Waits for this thread's part of a stage, after which `later` more have been started."""


@dataclass(frozen=True)
class ThroughRegisters(Reader):
    """It can convert and transpose on the way, and takes any strides."""

    def start(self, routes: Sequence[Route], crew: Crew, wanted: Any, barrier: cm.Mbarrier | None) -> list[Task]:
        return self.put(routes, crew, self.fetch(routes, crew)) + self.mend(routes, crew)

    def _turns(self, routes: Sequence[Route], crew: Crew) -> list[tuple[Route, Turn]]:
        pairs = zip(routes, self.patterns, strict=True)
        return [(route, turn) for route, pattern in pairs for turn in pattern(route.slab, crew)]

    def fetch(self, routes: Sequence[Route], crew: Crew, *, checked: bool = True) -> Lines:
        """This thread's lines. Unless `checked`, the slabs must lie wholly inside their matrices."""
        return tuple(_fetch(route, turn, checked) for route, turn in self._turns(routes, crew))

    def put(self, routes: Sequence[Route], crew: Crew, lines: Lines) -> list[Task]:
        turns = zip(self._turns(routes, crew), lines, strict=True)
        return [functools.partial(_put, route, turn, line) for (route, turn), line in turns]

    def mend(self, routes: Sequence[Route], crew: Crew) -> list[Task]:
        """What must follow `put` where a slab crosses an edge."""
        return [
            functools.partial(_mend, route, list(pattern(route.slab, crew)))
            for route, pattern in zip(routes, self.patterns, strict=True)
            if route.slab.line > 1
        ]


def _whole_lines(route: Route) -> View:
    """The source without the part of a line that may end each slice."""
    shape, axis, line = list(route.source.shape), route.slab.source_axis, route.slab.line
    shape[axis] = shape[axis] // line * line
    return route.source.window((0, 0), shape)


def _fetch(route: Route, turn: Turn, checked: bool) -> Value:
    """One access or none, so that the loop has no branch to wait at."""
    (top, left), ((outer, depth), _) = route.corner, turn
    source = _whole_lines(route) if checked else route.source
    return source.load((top + outer, left + depth), route.slab.line, axis=route.slab.source_axis, checked=checked)


def _put(route: Route, turn: Turn, line: Value) -> None:
    place, real = turn
    if real:
        matrix, index = route.slab.locate(route.stage, *place)
        matrix.store(index, line, axis=route.slab.source_axis, checked=False)


def _mend(route: Route, turns: Sequence[Turn]) -> None:
    """Fills in the parts of lines that `_fetch` left as zeros."""
    axis = route.slab.source_axis
    end = _whole_lines(route).shape[axis]
    first, rest = end - route.corner[axis], route.source.shape[axis] - end
    if rest > 0 and first < route.slab.shape[axis]:
        for lane in range(rest):
            for (outer, depth), real in turns:
                if (outer, depth)[axis] == first:
                    place = (outer + lane, depth) if axis == OUTER else (outer, depth + lane)
                    element = route.source.load(
                        (route.corner[OUTER] + place[OUTER], route.corner[DEPTH] + place[DEPTH])
                    )
                    _put(route, (place, real), element)


@dataclass(frozen=True)
class Background(Reader):
    feature: ClassVar[Feature | None] = Feature.ASYNC_COPY
    alignment: ClassVar[int] = 4

    def start(self, routes: Sequence[Route], crew: Crew, wanted: Any, barrier: cm.Mbarrier | None) -> list[Task]:
        if wanted:
            for route, pattern in zip(routes, self.patterns, strict=True):
                turns = list(pattern(route.slab, crew))
                if _is_interior(route):
                    self._copy(route, turns, checked=False)
                else:
                    self._copy(route, turns, checked=True)
        cm.copy_commit()
        return []

    def wait(self, barrier: cm.Mbarrier | None, parity: Index, later: int) -> None:
        cm.copy_wait(later)

    def _copy(self, route: Route, turns: Sequence[Turn], *, checked: bool) -> None:
        slab, source, (top, left), stage = route
        for (outer, depth), real in turns:
            if real:
                matrix, index = slab.locate(stage, outer, depth)
                cm.copy_async(matrix, index, source, (top + outer, left + depth), slab.line, checked=checked)


@dataclass(frozen=True)
class SliceBySlice(Background):
    """Repeats its pattern for each slice, in a loop: unrolled, it would be hundreds of copies for each thread."""

    def _copy(self, route: Route, turns: Sequence[Turn], *, checked: bool) -> None:
        along_depth = route.slab.source_axis == DEPTH
        for slice in range(route.slab.shape[OUTER if along_depth else DEPTH]):
            moved = [((slice, depth) if along_depth else (outer, slice), real) for (outer, depth), real in turns]
            super()._copy(route, moved, checked=checked)


def _is_interior(route: Route) -> Any:
    (outer, depth), (height, width) = route.corner, route.slab.shape
    return (outer <= route.source.shape[OUTER] - height) & (depth <= route.source.shape[DEPTH] - width)


@dataclass(frozen=True)
class Tma(Reader):
    feature: ClassVar[Feature | None] = Feature.TMA
    alignment: ClassVar[int] = 16
    by_threads: ClassVar[bool] = False

    def barriers(self, stages: int) -> MbarrierArray:
        return cm.mbarriers(stages, arrivals=1)

    def start(self, routes: Sequence[Route], crew: Crew, wanted: Any, barrier: cm.Mbarrier | None) -> list[Task]:
        assert barrier is not None
        if wanted and crew.thread == 0:
            self.issue(routes, barrier)
        return []

    @staticmethod
    def issue(routes: Sequence[Route], barrier: cm.Mbarrier, cluster: int = 1, bands: int = 1) -> None:
        """For one thread. Each workgroup of a cluster loads a share of B for them all.

        If A is cut into several `bands` of rows, those that lie past its edge are left out.
        """
        a, b = routes
        a_bytes, b_bytes = (math.prod(each.slab.shape) * each.slab.dtype.itemsize for each in routes)
        corners = [a.corner[OUTER] + band * (a.slab.shape[OUTER] // bands) for band in cm.unroll(bands)]
        wanted = [bands == 1 or corner < a.source.shape[OUTER] for corner in corners]
        barrier.arrive(expect_bytes=b_bytes + sum([cm.where(each, a_bytes // bands, 0) for each in wanted]))
        for band in cm.unroll(bands):
            if wanted[band]:
                _load_part(a, band, bands, barrier, None)
        if cluster == 1:
            _load_part(b, 0, 1, barrier, None)
        else:
            _load_part(b, cm.cluster_rank(), cluster, barrier, (1 << cluster) - 1)

    def wait(self, barrier: cm.Mbarrier | None, parity: Index, later: int) -> None:
        assert barrier is not None
        barrier.wait(parity)


def _load_part(route: Route, part: Index, parts: int, barrier: cm.Mbarrier, multicast: int | None) -> None:
    rows = route.slab.shape[OUTER] // parts
    tile = route.stage.window((part * rows, 0), (rows, route.slab.shape[DEPTH]))
    corner = route.corner[OUTER] + part * rows, route.corner[DEPTH]
    cm.tma_load(tile, route.source, corner, barrier, multicast=multicast)


READERS: dict[str, Reader] = {
    "cyclic": ThroughRegisters((patterns.cyclic,) * 2, tiled=True),
    "strided": ThroughRegisters((patterns.strided,) * 2),
    "tilewise": ThroughRegisters((patterns.tilewise,) * 2, tiled=True),
    "hybrid": ThroughRegisters((patterns.tilewise, patterns.cyclic), tiled=True),
    "ordered": ThroughRegisters((patterns.own_rows, patterns.cyclic), tiled=True),
    "async_cooperative": SliceBySlice((patterns.first_slice,) * 2),
    "async_cyclic": Background((patterns.tile_slices,) * 2, tiled=True),
    "async_maximize_slice_length": Background((patterns.whole_slices,) * 2),
    "async_maximize_unit_count": Background((patterns.slice_pieces,) * 2),
    "async_strided": Background((patterns.strided,) * 2),
    "tma": Tma(),
}
