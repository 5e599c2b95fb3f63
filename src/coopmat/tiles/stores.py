"""Writes a tile to a block: straight from the registers, or through shared memory so that it leaves in whole rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coopmat.dtypes import DType
from coopmat.lang import atomics, transfers
from coopmat.lang.storage import Swizzled
from coopmat.lang.tma import proxy_fence, tma_commit, tma_store, tma_wait
from coopmat.lang.transfers import Registers
from coopmat.lang.values import Index
from coopmat.lang.views import View, all_of
from coopmat.lang.workgroup import barrier, lane_id, subgroup_id, subgroup_size
from coopmat.targets import LaneLayout
from coopmat.targets.layouts import across, down, position
from coopmat.tiles import arrays, holding, moves
from coopmat.tiles.flow import branch
from coopmat.tiles.layouts import Part, Place, by_subgroups, elements_of, in_lines, is_first_copy, parts
from coopmat.tiles.nodes import Applied, Node, converted, evaluate
from coopmat.tiles.team import SharedMemory, team

# Each subgroup moves pieces of its own, so that none waits for another. Their rows are at most this long.
PIECE_ROWS, PIECE_BYTES = 16, 128
# A function of a tile is worked out so many elements at a time, so that what it reads takes few registers.
_AT_ONCE = 32
# How a subgroup holds 16 rows of an accumulator of NVIDIA's, 8 columns at a time.
_LANES, _ELEMENTS = (across(4, 2), down(8)), (across(2), down(2, 8))


def layout_to_store(node: Node, view: View) -> LaneLayout:
    """Any neighbours that a thread holds along the view's contiguous axis come first, to be stored together."""
    layout = holding.natural_layout(node, view.contiguous_axis, view.dtype)
    first = sorted(layout.elements, key=lambda digit: (digit.axis, digit.step) != (view.contiguous_axis, 1))
    return LaneLayout(layout.lanes, tuple(first))


def store(node: Node, view: View, corner: Sequence[Index], *, adds: bool = False) -> None:
    """Straight from the registers."""
    node = converted(node, view.dtype)
    if team().roles.in_memory:
        node = arrays.shortened(node)
        with arrays.each_vector(node.shape, 0 if view.contiguous_axis == 0 == node.axis else 1) as part:
            _put(moves.cut_at(view, corner, node.shape, part), corner, part, evaluate(node, part), adds)
        return
    if not adds and node.form and node.form.store(node, view, corner):
        return
    whole = Part(layout_to_store(node, view))
    holding.check_size(node, whole.layout)
    node = holding.fitted(node, whole.layout)
    view = moves.cut_at(view, corner, node.shape, whole)
    if length := _leaves_in(node):  # then each part is stored while the next is on its way
        for part in parts(whole.layout, length):
            _put(view, corner, part, evaluate(node, part), adds)
        return
    registers = tuple(register for part in parts(whole.layout, _AT_ONCE) for register in evaluate(node, part))
    _put(view, corner, whole, registers, adds)


def _leaves_in(node: Node) -> int:
    if isinstance(node, Applied):
        return _leaves_in(max(node.nodes, key=lambda each: math.prod(each.shape)))
    return node.form.leaves_in if node.form else 0


def _put(view: View, corner: Sequence[Index], part: Part, registers: Registers, adds: bool) -> None:
    if not adds:
        moves.store(view, corner, part, registers)
        return
    first = is_first_copy(part.layout)
    for place, element in zip(part.places(corner), elements_of(registers), strict=True):
        array, index, real = view._find(place)
        with branch(all_of([first, real])):
            atomics.atomic_add(array, index, element)


def strips_of(layout: LaneLayout) -> tuple[list[int], int] | None:
    """If each subgroup holds strips of an accumulator: the first row of each, and how long they all are."""
    cut, length = by_subgroups(layout), 1 + max(column for _, column in layout.offsets) + 6
    rows = sorted({row // PIECE_ROWS * PIECE_ROWS for row, _ in layout.offsets})
    wanted = LaneLayout((), (*_ELEMENTS, across(length // 8, 8))).offsets
    fits = cut and cut[0] == _LANES and set(layout.offsets) == {(top + r, c) for top in rows for r, c in wanted}
    return (rows, length) if fits else None


@dataclass(frozen=True)
class Writer:
    """For tiles in a layout that has `strips_of`."""

    dtype: DType
    subgroups: int
    # How many pieces each subgroup writes for a block.
    pieces: int
    columns: int
    # Otherwise the lanes copy the rows themselves, so many elements at a time.
    by_tma: bool
    # Whether the result is contiguous along its columns.
    transposed: bool = False
    line: int = 1
    # How many bytes of each row of pieces may be on their way at once.
    room: int = 2 * PIECE_BYTES

    def __str__(self) -> str:
        return "TMA stores" if self.by_tma else "staged stores"

    @property
    def _row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def _buffers(self) -> int:
        return min(self.pieces, self.room // self._row_bytes) if self.by_tma else 1

    @property
    def shared_bytes(self) -> int:
        return self._buffers * self.subgroups * PIECE_ROWS * self._row_bytes

    def _declare(self) -> View:
        shape = self.subgroups * PIECE_ROWS, self.columns
        swizzle = PIECE_ROWS * self.dtype.itemsize if self.transposed else self._row_bytes
        buffer = SharedMemory.new("pieces", self.dtype, self._buffers * math.prod(shape), 8 * swizzle)
        view = View._of(Swizzled(buffer, (self._buffers, *(shape[::-1] if self.transposed else shape)), swizzle))
        return view.mT if self.transposed else view

    def store(self, node: Node, layout: LaneLayout, view: View, corner: Sequence[Index]) -> None:
        strips, cut = strips_of(layout), by_subgroups(layout)
        assert strips is not None and cut is not None
        buffers, elements = team().memory.keep(self, self._declare), (*_ELEMENTS, across(self.columns // 8, 8))
        node, (top, left) = holding.fitted(converted(node, view.dtype), layout), position(cut[1], subgroup_id())
        offsets = [(row, column) for row in strips[0] for column in range(0, strips[1], self.columns)]
        first = is_first_copy(layout)
        for number, (row, column) in enumerate(offsets):
            registers = evaluate(node, Part(LaneLayout(layout.lanes, elements), (row, column)))
            piece = buffers[number % self._buffers].window(
                (subgroup_id() % self.subgroups * PIECE_ROWS, 0), (PIECE_ROWS, self.columns)
            )
            with branch(first):
                self._wait_for_buffer(number)
                transfers.write(LaneLayout(_LANES, elements), registers, piece, (0, 0), checked=False)
                self._send(piece, view, (corner[0] + top + row, corner[1] + left + column))
        if self.by_tma:
            team().endings["TMA stores"] = _wait_for_stores

    def _wait_for_buffer(self, number: int) -> None:
        if 0 < number < self._buffers:  # the others are free as soon as the first is
            return
        with branch(self.by_tma and lane_id() == 0):
            tma_wait(self._buffers - 1 if number else 0, reads_only=True)
        barrier("subgroup")

    def _send(self, piece: View, view: View, corner: Place) -> None:
        if self.by_tma:
            proxy_fence()
        barrier("subgroup")
        if self.by_tma:
            with branch(lane_id() == 0):
                tma_store(view, corner, piece)
                tma_commit()
            return
        part = Part(in_lines((PIECE_ROWS, self.columns), subgroup_size(), self.line, int(not self.transposed)))
        moves.store(view, corner, part, moves.load(piece, (0, 0), part), short_way=self.line > 1)


def _wait_for_stores() -> None:
    with branch(lane_id() == 0):
        tma_wait()
