"""Makes variables of whatever differs between the paths that meet at one point."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from coopmat.errors import CompileError
from coopmat.ir import Type, Variable, ops
from coopmat.ir.facts import Facts
from coopmat.lang.context import builder, current, locate
from coopmat.lang.trace.containers import Contents, cannot_change
from coopmat.lang.trace.jumps import Exit
from coopmat.lang.trace.slots import Slot, Slotted
from coopmat.lang.trace.state import (
    MismatchError,
    Place,
    State,
    common_type,
    is_copied,
    is_number,
    same,
    seal,
    take_apart,
)
from coopmat.lang.values import TwoFormed, Value, as_node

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


def _forget(place: Place, mismatch: MismatchError) -> None:
    """A name that cannot be merged is an error only if it is used."""
    reason = f"the paths through {locate()} give it {mismatch}"
    if isinstance(place, int) and mismatch.container is not None:
        raise cannot_change(mismatch.container)
    if isinstance(place, int) or place == RESULT:
        raise CompileError(f"{RESULT if place == RESULT else 'an item of a container'} has no one type: {reason}")
    current().unbound[place] = reason


def _variable(place: Place, type: Type) -> Variable:
    return Variable(place if isinstance(place, str) else "item", type)


def _are_identical(left: Iterable[object], right: Iterable[object]) -> bool:
    return all(map(operator.is_, left, right))


def join(exits: Sequence[Exit], outer: Container[int] = ()) -> State:
    """The state after these paths meet. Call it once the blocks that hold them are closed."""
    state: State = {}
    for place, first in exits[0].state.items():
        try:
            if place in outer:
                _merge(place, [first.container] * len(exits), exits, state)
            elif isinstance(place, str) and all(place in exit.state for exit in exits):
                state[place] = _merge(place, [exit.state[place] for exit in exits], exits, state)
        except MismatchError as mismatch:
            _forget(place, mismatch)
    return state


def _merge(place: Place, items: list[Any], exits: Sequence[Exit], state: State) -> object:
    """One item that stands for each path's. It adds to `state` the mutable objects that it meets."""
    first = items[0]
    if type(first) is Contents and all(item is current().outer.before.get(id(first.container)) for item in items):
        return first  # it has not changed since tracing began, and may be a large table
    if id(first) in exits[0].state and all(item is first for item in items):
        if id(first) not in state:
            state[id(first)] = None  # in case it contains itself
            try:
                state[id(first)] = _merge(place, [exit.state[id(first)] for exit in exits], exits, state)
            except MismatchError:
                del state[id(first)]
                raise
        return first
    if any(isinstance(item, Slotted) for item in items):
        return _merge_in_slot(items, exits)
    if all(isinstance(item, TwoFormed) for item in items):
        items = _in_one_form(items, exits)
    pieces = [piece for item, exit in zip(items, exits, strict=True) if (piece := take_apart(item, exit.state))]
    if not pieces:
        return _merge_numbers(place, items, exits)
    if len(pieces) < len(items) or any(piece.form != pieces[0].form for piece in pieces):
        raise MismatchError(items)
    columns = zip(*(piece.items for piece in pieces), strict=True)
    merged = [_merge(place, list(column), exits, state) for column in columns]
    if is_copied(first) and any(item is not first for item in items):
        seal([duplicate := pieces[0].rebuild(merged), *items])
        return duplicate
    return items[0] if _are_identical(merged, pieces[0].items) else pieces[0].rebuild(merged)


def _merge_numbers(place: Place, items: list[Any], exits: Sequence[Exit]) -> object:
    build, first = builder(), items[0]
    if all(same(item, first) for item in items) and (type(first) is not Value or build.visible(first._node)):
        return first
    variable, facts = _variable(place, common_type(items)), []
    for item, exit in zip(items, exits, strict=True):
        with _at(exit):
            facts.append(_assign(variable, item).facts)
    return Value(build.emit(ops.Read(variable.type, variable, facts=functools.reduce(Facts.union, facts))))


def _merge_in_slot(items: list[Any], exits: Sequence[Exit]) -> object:
    if all(item is items[0] for item in items) and items[0]._is_visible:
        return items[0]
    slot = next(item for item in items if isinstance(item, Slotted))._slot(items)
    for item, exit in zip(items, exits, strict=True):
        with _at(exit):
            slot.write(item)
    return slot.read()


def _in_one_form(fragments: list[TwoFormed], exits: Sequence[Exit]) -> list[TwoFormed]:
    """An opaque fragment has two forms, and paths must agree on one."""
    if len({each._is_opaque for each in fragments}) == 1:
        return fragments
    settled = []
    for fragment, exit in zip(fragments, exits, strict=True):
        with _at(exit):
            settled.append(fragment._settled())
    return settled


class Carried:
    """What a run-time loop carries from one iteration to the next.

    It starts from a guess: the values and bare numbers under the names that the body assigns. If the body
    shows the guess to be wrong, it is corrected and the body is traced again.
    """

    def __init__(self, entry: State) -> None:
        self._entry = dict(entry)
        self._variables: dict[Path, Variable] = {}
        # Where the body replaces one list or dict with another, so that it is carried as a copy.
        self._replaced: set[Path] = set()
        self._slots: dict[Path, Slot] = {}
        self._right = True
        for place, item in entry.items():
            if isinstance(place, str):
                self._entry[place] = self._guess((place,), item)

    def _guess(self, path: Path, item: object) -> object:
        if isinstance(item, Slotted):
            if slot := item._first_slot():
                self._slots[path] = slot
            return item
        if isinstance(item, TwoFormed):
            item = item._settled()
        if isinstance(item, Value) or (is_number(item) and len(path) == 1):
            self._variables[path] = _variable(path[0], common_type([item]))
        elif id(item) not in self._entry and (piece := take_apart(item, self._entry)):
            items = [self._guess((*path, position), each) for position, each in enumerate(piece.items)]
            return item if _are_identical(items, piece.items) else piece.rebuild(items)
        return item

    def read(self) -> State:
        """The state at the top of an iteration, or after the loop."""
        paths = *self._variables, *self._replaced, *self._slots
        changing = {path[: length + 1] for path in paths for length in range(len(path))}

        def read(path: Path, item: object) -> object:
            if path in self._slots:
                return self._slots[path].read()
            if (variable := self._variables.get(path)) is not None:
                return Value(builder().emit(ops.Read(variable.type, variable)))
            if path not in changing or (piece := take_apart(item, self._entry)) is None:
                return item
            result = piece.rebuild([read((*path, position), each) for position, each in enumerate(piece.items)])
            if path in self._replaced:
                seal([item, result])
            return result

        return {place: read((place,), item) for place, item in self._entry.items()}

    def write_back(self, exits: Sequence[Exit]) -> bool:
        """Stores what each path ends with. False if that corrected the guess."""
        self._right = True
        for exit in exits:
            with _at(exit):
                for place, entry in list(self._entry.items()):
                    try:
                        if isinstance(place, str) and place not in exit.state:
                            raise MismatchError([entry, None])
                        self._write((place,), entry, exit.state.get(place, entry), exit.state)
                    except MismatchError as mismatch:
                        _forget(place, mismatch)
                        del self._entry[place]
                        self._right = False
        return self._right

    def initialize(self) -> None:
        for place, item in self._entry.items():
            self._write((place,), item, item, self._entry)

    def _has_variables(self, place: Place) -> bool:
        return any(path[0] == place for path in (*self._variables, *self._replaced, *self._slots))

    def _write(self, path: Path, entry: object, item: object, state: State) -> None:
        if item is entry and isinstance(entry, Contents) and not self._has_variables(path[0]):
            return
        variable = self._variables.get(path)
        if path in self._slots or isinstance(entry, Slotted) or isinstance(item, Slotted):
            self._write_slot(path, entry, item)
            return
        if id(entry) in self._entry and path not in self._replaced:
            if item is entry:  # its contents have a place of their own
                return
            self._replaced.add(path)
            self._right = False
        if isinstance(entry, TwoFormed) and isinstance(item, TwoFormed):
            item = item._settled() if entry._is_opaque else item._spread()
        if (before := take_apart(entry, self._entry)) is not None:
            if (after := take_apart(item, state)) is None or after.form != before.form:
                raise MismatchError([entry, item])
            if path in self._replaced:
                seal([item])
            for position, pair in enumerate(zip(before.items, after.items, strict=True)):
                self._write((*path, position), *pair, state)
        elif variable is not None or not same(entry, item):
            # Types only widen, so the corrections come to an end.
            type = common_type([entry if variable is None else Value(ops.Read(variable.type, variable)), item])
            if variable is None or type != variable.type:
                self._variables[path] = _variable(path[0], type)
                self._right = False
            else:
                _assign(variable, item)

    def _write_slot(self, path: Path, entry: Any, item: Any) -> None:
        slot = self._slots.get(path)
        if slot is None and item is entry:
            return
        if slot is not None and slot.takes(item):
            slot.write(item)
            return
        held: Any = entry if slot is None else slot.read()
        self._slots[path] = (item if isinstance(item, Slotted) else held)._slot([held, item], entry)
        self._variables.pop(path, None)
        self._right = False
