"""Makes variables of whatever differs between the paths that meet at one point."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from coopmat.errors import CompileError
from coopmat.ir import Type, Variable, ops
from coopmat.ir.facts import Facts
from coopmat.lang.context import builder, current, locate
from coopmat.lang.jumps import Exit
from coopmat.lang.state import MismatchError, Place, State, common_type, is_number, same, take_apart
from coopmat.lang.values import Value, as_node

# The place of a function's or an expression's result.
RESULT = "the result"

Path = tuple[Any, ...]


def end_path(state: State, loop: ops.For | ops.Loop | None = None, *, repeats: bool = False) -> Exit:
    trace = current()
    exit = Exit(trace.builder.region, state, loop, repeats, location=locate())
    trace.builder.region.block.append(exit)
    trace.exits.append(exit)
    return exit


@contextmanager
def _at(exit: Exit) -> Iterator[None]:
    build = builder()
    with build.resumed(exit.region):
        yield
        exit.assignments += build.region.block
        exit.region = build.region  # so that the next addition sees this one's values


def _assign(variable: Variable, item: object) -> ops.Value:
    try:
        node = as_node(item, variable.type)
    except CompileError:
        raise MismatchError([item, Value(ops.Read(variable.type, variable))]) from None
    builder().emit(ops.Assign(variable, node))
    return node


def _settled(item: Any) -> Any:
    """An opaque fragment has two forms, and paths must agree on one."""
    return item._settled() if hasattr(item, "_settled") else item


def _forget(place: Place, mismatch: MismatchError) -> None:
    """A name that cannot be merged is an error only if it is used."""
    reason = f"the paths through {locate()} give it {mismatch}"
    if not isinstance(place, str) or place == RESULT:
        raise CompileError(f"{RESULT if place == RESULT else 'an item of a container'} has no one type: {reason}")
    current().unbound[place] = reason


def _variable(place: Place, type: Type) -> Variable:
    return Variable(place if isinstance(place, str) else "item", type)


def join(exits: Sequence[Exit]) -> State:
    """The state after these paths meet. Call it once the blocks that hold them are closed."""
    state: State = {}
    for place in exits[0].state:
        if all(place in exit.state for exit in exits):
            try:
                state[place] = _merge(place, [exit.state[place] for exit in exits], exits)
            except MismatchError as mismatch:
                _forget(place, mismatch)
    return state


def _merge(place: Place, items: list[Any], exits: Sequence[Exit]) -> object:
    build, first = builder(), items[0]
    pieces = [take_apart(item) for item in items]
    if pieces[0] is None:
        if all(same(item, first) for item in items) and (type(first) is not Value or build.visible(first.node)):
            return first
        variable, facts = _variable(place, common_type(items)), []
        for item, exit in zip(items, exits, strict=True):
            with _at(exit):
                facts.append(_assign(variable, item).facts)
        return Value(build.emit(ops.Read(variable.type, variable, facts=functools.reduce(Facts.union, facts))))
    if any(piece is None or piece[0] != pieces[0][0] for piece in pieces):
        settled = []
        for item, exit in zip(items, exits, strict=True):
            with _at(exit):
                settled.append(_settled(item))
        if all(new is old for new, old in zip(settled, items, strict=True)):
            raise MismatchError(items)
        return _merge(place, settled, exits)
    _, parts, rebuild = pieces[0]
    columns = zip(*(piece[1] for piece in pieces if piece), strict=True)
    merged = [_merge(place, list(column), exits) for column in columns]
    unchanged = all(new is old for new, old in zip(merged, parts, strict=True))
    aliased = isinstance(first, list | dict) and any(item is not first for item in items)
    return first if unchanged and not aliased else rebuild(merged)


class Carried:
    """What a run-time loop carries from one iteration to the next.

    It starts from a guess: the values and bare numbers under the names that the body assigns. If the body
    shows the guess to be wrong, it is corrected and the body is traced again.
    """

    def __init__(self, entry: State) -> None:
        self._entry = dict(entry)
        self._variables: dict[Path, Variable] = {}
        self._right = True
        for place, item in entry.items():
            if isinstance(place, str):
                self._entry[place] = self._guess((place,), item)

    def _guess(self, path: Path, item: object) -> object:
        item = _settled(item)
        if isinstance(item, Value) or (is_number(item) and len(path) == 1):
            self._variables[path] = _variable(path[0], common_type([item]))
        elif (piece := take_apart(item)) is not None:
            parts = [self._guess((*path, position), part) for position, part in enumerate(piece[1])]
            return item if all(new is old for new, old in zip(parts, piece[1], strict=True)) else piece[2](parts)
        return item

    def read(self) -> State:
        """The state at the top of an iteration, or after the loop."""
        paths = {path[:length] for path in self._variables for length in range(1, len(path))}

        def read(path: Path, item: object) -> object:
            if (variable := self._variables.get(path)) is not None:
                return Value(builder().emit(ops.Read(variable.type, variable)))
            if path not in paths or (piece := take_apart(item)) is None:
                return item
            return piece[2]([read((*path, position), part) for position, part in enumerate(piece[1])])

        return {place: read((place,), item) for place, item in self._entry.items()}

    def write_back(self, exits: Sequence[Exit]) -> bool:
        """Stores what each path ends with. False if that corrected the guess."""
        self._right = True
        for exit in exits:
            with _at(exit):
                for place in list(self._entry):
                    try:
                        if place not in exit.state:
                            raise MismatchError([self._entry[place], None])
                        self._write((place,), self._entry[place], exit.state[place])
                    except MismatchError as mismatch:
                        _forget(place, mismatch)
                        del self._entry[place]
                        self._right = False
        return self._right

    def initialize(self) -> None:
        for place, item in self._entry.items():
            self._write((place,), item, item)

    def _write(self, path: Path, entry: object, item: object) -> None:
        variable = self._variables.get(path)
        if (piece := take_apart(entry)) is not None:
            other = take_apart(item)
            if other is None or other[0] != piece[0]:
                other = take_apart(_settled(item))
            if other is None or other[0] != piece[0]:
                raise MismatchError([entry, item])
            for position, (before, after) in enumerate(zip(piece[1], other[1], strict=True)):
                self._write((*path, position), before, after)
        elif variable is not None or not same(entry, item):
            # Types only widen, so the corrections come to an end.
            type = common_type([entry if variable is None else Value(ops.Read(variable.type, variable)), item])
            if variable is None or type != variable.type:
                self._variables[path] = _variable(path[0], type)
                self._right = False
            else:
                _assign(variable, item)
