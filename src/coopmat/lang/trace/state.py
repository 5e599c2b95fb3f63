"""The Python state that run-time control flow can change: local names, and the insides of mutable objects."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from coopmat.errors import CompileError
from coopmat.ir import Type
from coopmat.lang.context import current, locate
from coopmat.lang.trace.containers import ATOMS, Contents, contents_of, is_frozen, reachable
from coopmat.lang.trace.source import global_names
from coopmat.lang.values import Value, describe, result_type

# A local name, or the id of a mutable object, whose item is then its `Contents`.
Place = str | int
State = dict[Place, Any]

# Marks a dataclass field that may not differ between paths, though it holds numbers.
STATIC = {"static": True}


class MismatchError(Exception):
    """Two paths left things in one place that no variable could hold."""

    def __init__(self, items: Sequence[object]) -> None:
        self.container = items[0].container if isinstance(items[0], Contents) else None
        super().__init__(" and ".join(dict.fromkeys(map(describe, items))) + ", of different kinds or shapes")


def is_number(item: object) -> bool:
    return isinstance(item, bool | int | float | np.number | np.bool_ | Value)


def same(left: object, right: object) -> bool:
    if isinstance(left, Value) or isinstance(right, Value):
        return getattr(left, "_node", None) is getattr(right, "_node", None)
    if left is right or type(left) is not type(right):
        return left is right
    return repr(left) == repr(right) if is_number(left) else isinstance(left, ATOMS) and left == right


def common_type(items: Sequence[object]) -> Type:
    if not all(map(is_number, items)):
        raise MismatchError(items)
    try:
        return result_type(items)
    except CompileError:
        raise MismatchError(items) from None


class Parts(NamedTuple):
    # What must be equal on every path.
    form: object
    items: Sequence[object]
    rebuild: Callable[[Sequence[object]], object]


def take_apart(item: Any, state: State) -> Parts | None:
    """A tuple, a frozen dataclass, `Contents`, or a list or dict as it was in `state`."""
    kind = type(item)
    if kind is Contents:
        return Parts(item.keys, item.values, lambda items: item._replace(values=tuple(items)))
    if isinstance(item, tuple):
        return Parts((kind, len(item)), item, getattr(kind, "_make", kind))
    if isinstance(item, list | dict):
        _, keys, values = state.get(id(item)) or contents_of(item)  # type: ignore[misc]

        def duplicate(items: Sequence[object]) -> object:
            result = Contents(copy.copy(item), keys, tuple(items))
            result.restore()
            return result.container

        return Parts((kind, keys), values, duplicate)
    if isinstance(item, ATOMS) or not is_frozen(item):
        return None
    fields = {each.name: each.metadata.get("static") for each in dataclasses.fields(item)}
    fixed = {name: getattr(item, name) for name, static in fields.items() if static}
    names = [name for name in fields if name not in fixed]

    def rebuild(items: Sequence[object]) -> object:
        result = object.__new__(kind)
        for name, value in (*fixed.items(), *zip(names, items, strict=True)):
            object.__setattr__(result, name, value)
        return result

    return Parts((kind, fixed), [getattr(item, name) for name in names], rebuild)


class Watch:
    """The names that a block assigns, and every mutable object that it could reach."""

    def __init__(self, frame: FrameType, names: Sequence[str]) -> None:
        self.names = names
        # These outlive the block, whatever becomes of its names.
        self.outer = reachable([*frame.f_locals.values(), *map(frame.f_globals.get, global_names(frame.f_code))])

    def capture(self, frame: FrameType, extra: Mapping[str, object] | None = None) -> State:
        check_sealed()
        local = frame.f_locals
        named = {name: local[name] for name in self.names if name in local} | dict(extra or {})
        roots = [*named.values(), *(each.container for each in self.outer.values())]
        return dict([*named.items(), *reachable(roots).items()])


def restore(state: State) -> None:
    """Puts mutable objects back as in `state`. Only the traced function can rebind its own names."""
    sealed = current().sealed
    for place, contents in state.items():
        if isinstance(place, int):
            contents.restore()
            if place in sealed:
                sealed[place] = contents, sealed[place][1]


def seal(containers: Iterable[object]) -> None:
    """A copy stands for whichever of several lists a path chose, and would miss a change to them, as they to it."""
    for container in containers:
        if (contents := contents_of(container)) is not None:
            current().sealed[id(container)] = contents, locate()


def check_sealed() -> None:
    for contents, location in current().sealed.values():
        if not contents.is_current():
            raise CompileError(
                f"which {type(contents.container).__name__} this gives is known only at run time, so none of the "
                "candidates can be changed in place afterwards; change a copy instead",
                location,
            )
