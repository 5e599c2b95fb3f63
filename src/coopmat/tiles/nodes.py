"""What is inside a tile. Every node is a matrix; a tile with one axis is a single row.

Some nodes are *held*: their elements are in registers, in a layout. The others are recipes with no layout yet, and
are worked out in that of whatever they first meet. That is why layouts never conflict, and need no inference.
"""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from coopmat.dtypes import DType, int32
from coopmat.errors import CompileError
from coopmat.ir import Type
from coopmat.lang.context import builder
from coopmat.lang.functions import minimum
from coopmat.lang.trace.anchors import Anchor
from coopmat.lang.transfers import Registers, group
from coopmat.lang.values import Index, Scalar, Value, as_node, cast_to, describe, simplify, vector
from coopmat.lang.views import View, all_of
from coopmat.targets import LaneLayout
from coopmat.tiles import moves
from coopmat.tiles.flow import rehearsal
from coopmat.tiles.layouts import Part, Place, Shape, elements_of, flat_axes


@dataclass(frozen=True, eq=False)
class Node(ABC):
    shape: Shape
    dtype: DType

    @property
    def layout(self) -> LaneLayout | None:
        """The one that it is held in, if any."""
        return None

    @property
    def form(self) -> Form | None:
        """How it would like to be kept where paths meet, if not simply in its layout."""
        return None

    @property
    def axis(self) -> int | None:
        """The axis along which it lies in memory, if it comes from there."""
        return None

    @abstractmethod
    def evaluate(self, part: Part) -> Registers:
        """The part's layout is collapsed as the shape is, and is this node's own if it has one."""

    @abstractmethod
    def transposed(self) -> Node: ...

    @abstractmethod
    def window(self, corner: Shape, shape: Shape) -> Node | None:
        """None if its elements would have to move between threads."""


class Keeper(ABC):
    """Storage for one tile, which paths that meet all write."""

    @abstractmethod
    def write(self, node: Node) -> None: ...

    @abstractmethod
    def read(self) -> Node: ...


class Form(ABC):
    """A way to keep tiles that is some matrix unit's own."""

    @abstractmethod
    def keeper(self, shape: Shape, dtype: DType) -> Keeper: ...

    def holds(self, dtype: DType) -> bool:
        return True

    @property
    def leaves_in(self) -> int:
        """How many of a thread's elements leave this form at a time, if they go through shared memory; or 0."""
        return 0

    def store(self, node: Node, view: View, corner: Sequence[Index]) -> bool:
        """Writes a tile without its leaving this form, if that can be done."""
        return False

    def applied(self, node: Applied) -> Node | None:
        """The result of a function of tiles in this form, if it can be had without their leaving it."""
        return None


def evaluate(node: Node, part: Part, known: dict[Node, Registers] | None = None) -> Registers:
    """The registers of a node that is broadcast to the part."""
    known, axes = {} if known is None else known, flat_axes(node.shape)
    own = part.collapsed(axes)
    if node not in known:
        known[node] = node.applied(own, known) if isinstance(node, Applied) else node.evaluate(own)
    if own.layout.elements == part.layout.elements:
        return known[node]
    held = dict(zip(own.layout.offsets, elements_of(known[node]), strict=True))
    places = [(0 if 0 in axes else down, 0 if 1 in axes else across) for down, across in part.layout.offsets]
    return group(part.layout, [held[place] for place in places])


def _flipped(pair: Any) -> Any:
    return pair[1], pair[0]


@dataclass(frozen=True, eq=False)
class Hollow(Node):
    """A producer's or a survey's."""

    def evaluate(self, part: Part) -> Registers:
        raise AssertionError("a hollow tile has no elements")

    def transposed(self) -> Node:
        return Hollow(_flipped(self.shape), self.dtype)

    def window(self, corner: Shape, shape: Shape) -> Node:
        return Hollow(shape, self.dtype)


@dataclass(frozen=True, eq=False)
class Filled(Node):
    value: Value

    @property
    def is_zero(self) -> bool:
        return repr(getattr(self.value._node, "value", None)) in ("0", "0.0")

    def evaluate(self, part: Part) -> Registers:
        return (vector([self.value] * part.width),) * (part.layout.length // part.width)

    def transposed(self) -> Node:
        return replace(self, shape=_flipped(self.shape))

    def window(self, corner: Shape, shape: Shape) -> Node:
        return replace(self, shape=shape)


def filled(shape: Shape, value: Scalar, dtype: DType) -> Filled:
    number = cast_to(value, dtype) if isinstance(value, Value) else Value(as_node(value, Type(dtype)))
    if len(number) > 1:
        raise CompileError(f"a tile takes scalars, not {describe(number)}")
    return Filled(shape, dtype, number)


@dataclass(frozen=True, eq=False)
class Numbering(Node):
    """Each element's place along the one axis that is longer than 1, counted from `first`."""

    first: int = 0

    def evaluate(self, part: Part) -> Registers:
        axis = int(self.shape[1] > 1)
        # Past the tile's edge it stays in range, so that a function of it may index a table.
        numbers = [minimum(place[axis], self.shape[axis] - 1) + self.first for place in part.places()]
        return group(part.layout, [cast_to(number, int32) for number in numbers])

    def transposed(self) -> Node:
        return replace(self, shape=_flipped(self.shape))

    def window(self, corner: Shape, shape: Shape) -> Node:
        return replace(self, shape=shape, first=self.first + sum(corner))


@dataclass(frozen=True, eq=False)
class Inside(Node):
    """True for each element, and False for the padding that a layout holds past the tile's edges."""

    def evaluate(self, part: Part) -> Registers:
        tests = [all_of([row < self.shape[0], column < self.shape[1]]) for row, column in part.places()]
        return group(part.layout, [cast_to(test, self.dtype) for test in tests])

    def transposed(self) -> Node:
        return replace(self, shape=_flipped(self.shape))

    def window(self, corner: Shape, shape: Shape) -> Node:
        return replace(self, shape=shape)


@dataclass(frozen=True, eq=False)
class Read(Node):
    """A block of a matrix."""

    view: View
    corner: Place
    fill: Scalar = 0
    # Where the kernel read it, which is where its loads go. With none, the memory must never change.
    anchor: Anchor | None = None

    @property
    def axis(self) -> int | None:
        return self.view.contiguous_axis

    @functools.cached_property
    def _loaded(self) -> dict[Part, Registers]:
        return {}

    def evaluate(self, part: Part) -> Registers:
        if self.anchor is None:
            return self._load(part)
        if part not in self._loaded:
            with self.anchor.resumed():
                self._loaded[part] = self._load(part)
        return self._loaded[part]

    def _load(self, part: Part) -> Registers:
        return moves.load(moves.cut_at(self.view, self.corner, self.shape, part), self.corner, part, self.fill)

    def transposed(self) -> Node:
        return replace(self, shape=_flipped(self.shape), view=self.view.mT, corner=_flipped(self.corner))

    def window(self, corner: Shape, shape: Shape) -> Node:
        with self.anchor.resumed() if self.anchor else contextlib.nullcontext():
            return replace(self, shape=shape, corner=(self.corner[0] + corner[0], self.corner[1] + corner[1]))


@dataclass(frozen=True, eq=False)
class Held(Node):
    held_in: LaneLayout
    registers: Registers

    @property
    def layout(self) -> LaneLayout:
        return self.held_in

    @functools.cached_property
    def _elements(self) -> dict[Place, Value]:
        return dict(zip(self.held_in.offsets, elements_of(self.registers), strict=True))

    def evaluate(self, part: Part) -> Registers:
        if part == (self.held_in, (0, 0)):
            return self.registers
        row, column = part.offset
        return group(part.layout, [self._elements[row + down, column + across] for down, across in part.layout.offsets])

    def transposed(self) -> Held:
        return Held(_flipped(self.shape), self.dtype, self.held_in.transposed, self.registers)

    def window(self, corner: Shape, shape: Shape) -> Node | None:
        layout = _narrowed(self.held_in, shape)
        if flat_axes(shape) != flat_axes(self.shape) or not covers(self.held_in, Part(layout, corner)):
            return None
        return Held(shape, self.dtype, layout, self.evaluate(Part(layout, corner)))


def covers(layout: LaneLayout, part: Part) -> bool:
    """Whether each thread that holds a tile in `layout` already has its elements of the part."""
    row, column = part.offset
    wanted = {(row + down, column + across) for down, across in part.layout.offsets}
    return layout.lanes == part.layout.lanes and wanted <= set(layout.offsets)


def _narrowed(layout: LaneLayout, shape: Shape) -> LaneLayout:
    """With no more repeats than the shape needs."""
    digits = [each._replace(size=min(each.size, -(-shape[each.axis] // each.step))) for each in layout.elements]
    return LaneLayout(layout.lanes, tuple(digits))


@dataclass(frozen=True, eq=False)
class Applied(Node):
    """A function of each element of some nodes, which are broadcast, and of some numbers."""

    function: Callable[..., Value]
    operands: tuple[Node | Any, ...]

    @staticmethod
    def of(function: Callable[..., Any], operands: Sequence[Node | Any]) -> Applied:
        nodes = [each for each in operands if isinstance(each, Node)]
        with rehearsal(*(Type(node.dtype) for node in nodes)) as unknowns:
            result = function(*(unknowns.pop(0) if isinstance(each, Node) else each for each in operands))
        if not isinstance(result, Value) or len(result) > 1:
            raise CompileError(f"a tile's elements are scalars, not {describe(result)}")
        return Applied(broadcast([node.shape for node in nodes]), result.dtype, function, tuple(operands))

    @property
    def nodes(self) -> list[Node]:
        return [each for each in self.operands if isinstance(each, Node)]

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max(each.depth if isinstance(each, Applied) else 0 for each in self.nodes)

    @functools.cached_property
    def axis(self) -> int | None:
        return next((each.axis for each in self.nodes if each.shape == self.shape and each.axis is not None), None)

    def evaluate(self, part: Part) -> Registers:
        return self.applied(part, {})

    def applied(self, part: Part, known: dict[Node, Registers]) -> Registers:
        type, count = Type(self.dtype, part.width), part.layout.length // part.width
        columns = [evaluate(each, part, known) if isinstance(each, Node) else [each] * count for each in self.operands]
        return tuple(Value(as_node(self.function(*each), type)) for each in zip(*columns, strict=True))

    def rebuilt(self, leaf: Callable[[Node], Node], shape: Callable[[Shape], Shape] = lambda same: same) -> Applied:
        """With another node in place of each that is no function."""

        @functools.cache
        def rebuild(node: Node) -> Node:
            if not isinstance(node := latest(node), Applied):
                return leaf(node)
            operands = tuple(rebuild(each) if isinstance(each, Node) else each for each in node.operands)
            return Applied(shape(node.shape), node.dtype, node.function, operands)

        operands = tuple(rebuild(each) if isinstance(each, Node) else each for each in self.operands)
        return Applied(shape(self.shape), self.dtype, self.function, operands)

    def transposed(self) -> Node:
        return self.rebuilt(lambda node: node.transposed(), _flipped)

    def window(self, corner: Shape, shape: Shape) -> Node | None:
        return None


def latest(node: Node) -> Node:
    """The node as it has since been worked out and held, if it has."""
    found: Node = builder().recall(node) or node
    return found


def broadcast(shapes: Sequence[Shape]) -> Shape:
    sizes = [{shape[axis] for shape in shapes} - {1} for axis in (0, 1)]
    if any(len(each) > 1 for each in sizes):
        raise CompileError(f"tiles of shapes {' and '.join(map(str, dict.fromkeys(shapes)))} do not broadcast")
    return max(sizes[0], default=1), max(sizes[1], default=1)


def converted(node: Node, dtype: DType) -> Node:
    if node.dtype is dtype:
        return node
    if isinstance(node, Filled):
        return filled(node.shape, node.value, dtype)
    return Applied(node.shape, dtype, lambda element: element.astype(dtype), (node,))


def stretched(node: Node, shape: Shape) -> Node:
    """Broadcast to the shape."""
    if node.shape == shape:
        return node
    return replace(node, shape=shape) if isinstance(node, Filled) else Applied(shape, node.dtype, simplify, (node,))
