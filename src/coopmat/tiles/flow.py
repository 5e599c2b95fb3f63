"""Run-time control for this package, whose own `if` and `for` are Python's and run while tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from coopmat.ir import Type, Variable, ops
from coopmat.ir.facts import Facts
from coopmat.lang.context import builder
from coopmat.lang.trace.control import Range, decide
from coopmat.lang.trace.state import take_apart
from coopmat.lang.values import Index, Scalar, Value, as_index, as_node

T = TypeVar("T")


@contextmanager
def branch(test: object) -> Iterator[None]:
    """A run-time `if` with no `else`. What is computed inside leaves it only through memory or a `Cell`."""
    condition = decide(test)
    if condition is True:
        yield
        return
    with builder().nested() as block:
        yield
    if condition is not False:
        builder().emit(ops.If(condition, block, []))


def negated(test: object) -> Any:
    return ~test if isinstance(test, Value) else not test


@contextmanager
def repeated(start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """A run-time `for`, under the same rule."""
    operation, variable = Range(start, stop, step).begin()
    with builder().nested(operation.index) as operation.body:
        yield variable()
    builder().emit(operation)


@contextmanager
def rehearsal(*types: Type) -> Iterator[list[Value]]:
    """Traces code on unknown values of these types, to learn what it would give. The code is thrown away."""
    unknowns = [ops.BlockArgument(type) for type in types]
    builder().enter(*unknowns)
    try:
        yield [Value(each) for each in unknowns]
    finally:
        builder().leave()


class Cell:
    """A variable of each thread. If `facts` are given, every value that it is set to must obey them."""

    def __init__(self, name: str, type: Type, facts: Facts | None = None) -> None:
        self._variable, self._facts = Variable(name, type), facts

    @staticmethod
    def of(name: str, value: Scalar, facts: Facts | None = None) -> Cell:
        cell = Cell(name, as_node(value).type, facts)
        cell.set(value)
        return cell

    def get(self) -> Value:
        read = ops.Read(self._variable.type, self._variable)
        read.facts = self._facts or read.facts
        return Value(builder().emit(read))

    def set(self, value: Scalar) -> None:
        builder().emit(ops.Assign(self._variable, as_node(value, self._variable.type)))


class Cells(Generic[T]):
    """A `Cell` for each value in some tuples and frozen dataclasses, which are all shaped like `model`."""

    def __init__(self, name: str, model: T) -> None:
        self._model = model
        self._cells = [Cell(name, each._node.type) for each in values_in(model)]

    @staticmethod
    def of(name: str, initial: T) -> Cells[T]:
        cells = Cells(name, initial)
        cells.set(initial)
        return cells

    @staticmethod
    def given(name: str, test: object, make: Callable[[], T]) -> Cells[T]:
        """They hold what `make` gives if the test passes, and otherwise zeros, with `make` not run."""
        build, condition = builder(), decide(test)
        if condition is True:
            return Cells.of(name, make())
        with build.nested() as made:
            cells = Cells.of(name, make())
        for cell in cells._cells:
            cell.set(0)
        if condition is not False:
            build.emit(ops.If(condition, made, []))
        return cells

    def get(self) -> T:
        result: T = _replacing(self._model, iter([cell.get() for cell in self._cells]))
        return result

    def set(self, item: T) -> None:
        for cell, value in zip(self._cells, values_in(item), strict=True):
            cell.set(value)


def values_in(item: object) -> Sequence[Value]:
    if isinstance(item, Value):
        return [item]
    parts = take_apart(item, {})
    return [value for each in parts.items for value in values_in(each)] if parts else []


def _replacing(item: object, values: Iterator[Value]) -> Any:
    if isinstance(item, Value):
        return next(values)
    parts = take_apart(item, {})
    return parts.rebuild([_replacing(each, values) for each in parts.items]) if parts else item


@dataclass(frozen=True, eq=False)
class Strides(Range):
    """A range with a positive run-time step, looped over without the division that counting its items would take.

    Its bounds are of one unsigned type, in which `stop + step` fits.
    """

    def begin(self) -> tuple[Any, Callable[[], Value]]:
        position = Cell.of("item", self.start)

        def variable() -> Value:
            item = position.get()
            builder().emit(ops.If((item >= self.stop)._node, [ops.Break()], []))
            position.set(item + self.step)
            return item

        return ops.Loop([]), variable


def as_value(index: Index) -> Value:
    return Value(as_index(index))
