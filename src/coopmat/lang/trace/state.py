"""The Python state that run-time control flow can change: local names, and the insides of mutable objects."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from coopmat.errors import CompileError
from coopmat.ir import Type
from coopmat.lang.context import current, locate
from coopmat.lang.trace.containers import ATOMS, Contents, contents_of, is_frozen, kind_of, mark, reachable
from coopmat.lang.trace.objects import attributes_of, class_member, is_ours
from coopmat.lang.values import Traced, Value, describe, result_type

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


def is_copied(item: object) -> bool:
    """Whether it is a mutable object for which a copy can stand, where paths have chosen different ones."""
    if isinstance(item, list | dict):
        return True
    kind = type(item)
    if kind_of(kind) != "record" or is_ours(kind.__module__) or isinstance(item, enum.Enum):
        return False
    return current().outer.may_copy_instances and (kind.__new__ is object.__new__ or kind is SimpleNamespace)


def _note_copy(item: object) -> object:
    trace = current()
    trace.copies[id(item)] = item
    return item


def _contents_in(state: State, item: object) -> Contents:
    """All of them, though `state` has only those that are read."""
    then: Contents | None = state.get(id(item))
    if then is not None and then.only is None:
        return then
    now = contents_of(item)
    assert now is not None
    if then is None or then.only is None:
        return now
    held = {key: value for key, value in zip(now.keys, now.values, strict=True) if key not in then.only}
    held |= zip(then.keys, then.values, strict=True)
    keys = tuple(dict.fromkeys(key for key in (*now.keys, *then.keys) if key in held))
    return Contents(item, keys, tuple(map(held.get, keys)))


def _extras(container: Any) -> tuple[object, ...]:
    """What a subclass of tuple, list or dict holds beside its items. Paths must agree on it."""
    if type(container) in (tuple, list, dict):
        return ()
    held = attributes_of(container)
    if isinstance(container, defaultdict):
        held["default_factory"] = container.default_factory
    return tuple((name, mark(value)) for name, value in held.items())


def _undeclared(record: object, fields: Container[str]) -> list[str]:
    """The attributes of a frozen dataclass that are not fields, such as those that `__post_init__` sets."""
    if is_ours(type(record).__module__):
        return []
    names = (name for name in attributes_of(record) if name not in fields)
    return [name for name in names if not isinstance(class_member(type(record), name), cached_property)]


def _tuple_like(model: Any, items: Sequence[object]) -> object:
    if type(model) is tuple:
        return tuple(items)
    result = getattr(model, "_make", type(model))(items)
    for name, value in attributes_of(model).items():
        object.__setattr__(result, name, value)
    return result


def take_apart(item: Any, state: State) -> Parts | None:
    """A tuple, a frozen dataclass, `Contents`, or a list, dict or plain object as it was in `state`."""
    kind: Any = type(item)
    if kind is Contents:
        return Parts(item.keys, item.values, lambda items: item._replace(values=tuple(items)))
    if isinstance(item, tuple):
        return Parts((kind, len(item), _extras(item)), item, partial(_tuple_like, item))
    if is_copied(item):
        _, keys, values, _ = _contents_in(state, item)

        def duplicate(items: Sequence[object]) -> object:
            result = Contents(copy.copy(item) if isinstance(item, list | dict) else kind.__new__(kind), keys, (*items,))
            result.restore()
            return _note_copy(result.container)

        return Parts((kind, keys, _extras(item) if isinstance(item, list | dict) else ()), values, duplicate)
    if isinstance(item, ATOMS) or not is_frozen(item):
        return None
    fields = {each.name: each.metadata.get("static") for each in dataclasses.fields(item)}
    fixed = {name: getattr(item, name) for name, static in fields.items() if static}
    names = [name for name in (*fields, *_undeclared(item, fields)) if name not in fixed]

    def rebuild(items: Sequence[object]) -> object:
        result = object.__new__(kind)
        for name, value in (*fixed.items(), *zip(names, items, strict=True)):
            object.__setattr__(result, name, value)
        return result if isinstance(result, Traced) else _note_copy(result)

    return Parts((kind, fixed, names), [getattr(item, name) for name in names], rebuild)


class Watch:
    """The names that a block assigns, and every mutable object that it could reach."""

    def __init__(self, frame: FrameType, names: Sequence[str]) -> None:
        self.names = names
        self._code, self._outer = frame.f_code, current().outer
        # These outlive the block, whatever becomes of its names.
        self.outer = self._reachable([*frame.f_locals.values(), *self._outer.roots])

    def _reachable(self, roots: Iterable[object]) -> dict[int, Contents]:
        return reachable(roots, self._outer.before, self._outer.unread)

    def capture(self, frame: FrameType, extra: Mapping[str, object] | None = None) -> State:
        check_sealed()
        local = frame.f_locals
        named = {name: local[name] for name in self.names if name in local} | dict(extra or {})
        roots = [*named.values(), *(each.container for each in self.outer.values())]
        return dict([*named.items(), *self._reachable(roots).items()])

    def has_changed(self) -> bool:
        check_sealed()
        return not all(each.is_current() for each in self.outer.values())

    def forget_memos(self, states: Sequence[State]) -> None:
        self._outer.forget_memos(self.outer, states, self._code)


def restore(state: State) -> None:
    """Puts mutable objects back as in `state`. Only the traced function can rebind its own names."""
    sealed = current().sealed
    for place, contents in state.items():
        if isinstance(place, int):
            contents.restore()
            if place in sealed:
                sealed[place] = contents_of(contents.container) or contents, sealed[place][1]


def seal(containers: Iterable[object]) -> None:
    """A copy stands for whichever of several objects a path chose, and would miss a change to them, as they to it."""
    for container in containers:
        if (contents := contents_of(container)) is not None:
            current().sealed[id(container)] = contents, locate()
            current().outer.has_copied_instances |= not isinstance(container, list | dict)


def check_sealed() -> None:
    for contents, location in current().sealed.values():
        if not contents.is_current():
            raise CompileError(
                f"which {type(contents.container).__name__} this gives is known only at run time, so none of the "
                "candidates can be changed in place afterwards; change a copy instead",
                location,
            )
