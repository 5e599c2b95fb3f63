"""Which lane of a subgroup holds which element of a fragment."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class Digit(NamedTuple):
    """One digit of a lane or element number: each of its `size` values moves `step` along `axis`."""

    size: int
    axis: int
    step: int


def down(size: int, step: int = 1) -> Digit:
    return Digit(size, 0, step)


def across(size: int, step: int = 1) -> Digit:
    return Digit(size, 1, step)


def copies(size: int) -> Digit:
    """Lanes that differ only in this digit hold the same elements."""
    return Digit(size, 0, 0)


def position(digits: tuple[Digit, ...], number: Any) -> tuple[Any, Any]:
    """The row and column that `number` contributes. It may be an int, an array or a kernel's value."""
    coordinates = [0, 0]
    for size, axis, step in digits:
        coordinates[axis] = coordinates[axis] + number % size * step
        number = number // size
    return coordinates[0], coordinates[1]


@dataclass(frozen=True)
class LaneLayout:
    """Lane and element numbers, each written as digits with the fastest first.

    NVIDIA's 16×8 accumulator has `lanes=(across(4, 2), down(8))` and `elements=(across(2), down(2, 8))`:

        row 0:   0  0  1  1  2  2  3  3      elements 0 and 1 of each lane
        row 1:   4  4  5  5  6  6  7  7
        ...
        row 8:   0  0  1  1  2  2  3  3      elements 2 and 3
    """

    lanes: tuple[Digit, ...]
    elements: tuple[Digit, ...]

    def __post_init__(self) -> None:
        for name in ("lanes", "elements"):
            object.__setattr__(self, name, tuple(digit for digit in getattr(self, name) if digit.size > 1))

    @cached_property
    def lane_count(self) -> int:
        return math.prod(digit.size for digit in self.lanes)

    @cached_property
    def length(self) -> int:
        """How many elements each lane holds."""
        return math.prod(digit.size for digit in self.elements)

    @cached_property
    def shape(self) -> tuple[int, int]:
        row, column = self.coordinates(self.lane_count - 1, self.length - 1)
        return row + 1, column + 1

    @cached_property
    def run(self) -> Digit:
        """The neighbours that a lane holds in a row or column, and so can move as one vector."""
        return self.elements[0] if self.elements and self.elements[0].step == 1 else across(1)

    @cached_property
    def offsets(self) -> tuple[tuple[int, int], ...]:
        """Each element's row and column, counted from its lane's first."""
        return tuple(position(self.elements, element) for element in range(self.length))

    def coordinates(self, lane: Any, element: Any) -> tuple[Any, Any]:
        """The row and column of a lane's element."""
        (row, column), (row_offset, column_offset) = position(self.lanes, lane), position(self.elements, element)
        return row + row_offset, column + column_offset

    def repeated(self, first: Digit, second: Digit) -> LaneLayout:
        """The layout of a grid of such fragments."""
        return LaneLayout(self.lanes, (*self.elements, first, second))

    @property
    def transposed(self) -> LaneLayout:
        def flip(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
            return tuple(Digit(size, 1 - axis if step else 0, step) for size, axis, step in digits)

        return LaneLayout(flip(self.lanes), flip(self.elements))


def spread(rows: int, columns: int, lanes: int) -> LaneLayout:
    """An even split into rectangles, as square as they can be, of a fragment with power-of-two sides."""
    lanes_down, lanes_across = 1, 1
    while lanes_down * lanes_across < min(lanes, rows * columns):
        if rows // lanes_down >= columns // lanes_across:
            lanes_down *= 2
        else:
            lanes_across *= 2
    height, width = rows // lanes_down, columns // lanes_across
    return LaneLayout(
        (across(lanes_across, width), down(lanes_down, height), copies(lanes // (lanes_down * lanes_across))),
        (across(width), down(height)),
    )


@functools.lru_cache(maxsize=1024)
def collapse(layout: LaneLayout, axes: frozenset[int]) -> LaneLayout:
    """The layout after a reduction: lanes that differed along `axes` now hold copies."""
    lanes = tuple(copies(digit.size) if digit.axis in axes else digit for digit in layout.lanes)
    return LaneLayout(lanes, tuple(digit for digit in layout.elements if digit.axis not in axes))
