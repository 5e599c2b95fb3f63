"""Snapshots of Python's mutable objects.

Both arms of a run-time `if` run while tracing, and a loop's body runs once. A change to a list or an attribute
would silently happen always, or only once, unless it is undone and then carried like a name. Every object counts as
mutable unless it is known not to be, and a change that cannot be carried is refused.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Literal, NamedTuple

import numpy as np

from coopmat.dtypes import DType
from coopmat.errors import CompileError
from coopmat.lang.context import is_kernel_code
from coopmat.lang.trace.objects import (
    attributes_of,
    cell_value,
    for_each_type,
    hidden_state,
    is_inert,
    is_native,
    is_ours,
    is_stable_type,
    is_value,
)
from coopmat.lang.trace.reads.observer import CACHED
from coopmat.lang.trace.reads.tape import identity, is_leaf, spell
from coopmat.lang.trace.reads.uses import uses_of
from coopmat.lang.values import Traced
from coopmat.targets import LaneLayout, MmaConfig, Target

# Immutable, and with no run-time value inside.
ATOMS = (DType, MmaConfig, Target, LaneLayout, str, bytes, range, CodeType)
# The tracer's own objects, which look after themselves.
_MACHINERY = ("coopmat.ir", "coopmat.lang", "coopmat.tiles")
_IMMUTABLE = (
    tuple, frozenset, slice, FunctionType, MethodType, BuiltinMethodType, MethodWrapperType, functools.partial,
    property, staticmethod, classmethod, functools.cached_property,
)  # fmt: skip

# The keys, indices or attribute names that matter; None for all.
Only = Collection[Any] | None
# What can be done about a change: there is none; its members can change; it can be carried; it can only be seen.
Kind = Literal["atom", "immutable", "sequence", "mapping", "record", "class", "native"]


@for_each_type
def kind_of(kind: type) -> Kind:
    if kind is object or issubclass(kind, (int, float, complex, np.generic, type(None), Traced, ModuleType, *ATOMS)):
        return "atom"
    if is_inert(kind) or is_value(kind) or kind is CACHED or (issubclass(kind, enum.Enum) and is_ours(kind.__module__)):
        return "atom"
    if issubclass(kind, _IMMUTABLE) or _is_frozen(kind):
        return "immutable"
    if str(kind.__module__).startswith(_MACHINERY):
        return "atom"
    if issubclass(kind, list | deque):
        return "sequence"
    if issubclass(kind, dict):
        return "mapping"
    if issubclass(kind, type):
        return "class"
    return "native" if is_native(kind) else "record"


class Contents(NamedTuple):
    """What an object held at one moment. Only `values` may differ between paths that meet."""

    container: Any
    keys: tuple[Any, ...]
    values: tuple[Any, ...]
    only: Only = None

    def is_current(self) -> bool:
        now = contents_of(self.container, self.only)
        return now is not None and now.keys == self.keys and all(map(operator.is_, now.values, self.values))

    def restore(self) -> None:
        """A loop may be going over the container, so items that stay are replaced where they are."""
        if self.is_current():
            return
        container = self.container
        kind, now = kind_of(type(container)), contents_of(container, self.only)
        assert now is not None
        if kind == "sequence":
            self._restore_sequence(now)
        elif kind == "mapping":
            self._restore_mapping(now)
        elif kind == "record":
            for name in set(now.keys).difference(self.keys):
                object.__delattr__(container, name)
            for name, value in zip(self.keys, self.values, strict=True):
                object.__setattr__(container, name, value)
        else:
            raise cannot_change(container)

    def _restore_sequence(self, now: Contents) -> None:
        container, base = self.container, _native_base(self.container)
        if now.keys != self.keys:
            base.clear(container)
            base.extend(container, self.values)
            return
        for position, value in enumerate(self.values):
            base.__setitem__(container, position, value)

    def _restore_mapping(self, now: Contents) -> None:
        container, base = self.container, _native_base(self.container)
        if self.only is None:
            in_order = len(list(itertools.takewhile(bool, map(operator.eq, now.keys, self.keys))))
            misplaced = now.keys[in_order:]
        else:  # only a dictionary that is read whole shows its order
            misplaced = tuple(set(now.keys).difference(self.keys))
        for key in misplaced:
            base.__delitem__(container, key)
        for key, value in zip(self.keys, self.values, strict=True):
            base.__setitem__(container, key, value)


def _native_base(container: object) -> Any:
    """A subclass's own methods may not store an item just as it is given."""
    return next(base for base in (list, deque, OrderedDict, dict) if isinstance(container, base))


def cannot_change(container: object) -> CompileError:
    if isinstance(container, type):
        what = f"an attribute of the class `{container.__name__}`"
    elif isinstance(container, Iterator):
        what = "a Python iterator"
    else:
        what = "a Python " + ("nonlocal variable" if isinstance(container, CellType) else type(container).__name__)
    return CompileError(
        f"{what} changed under run-time control in a way that only compile time can: "
        "build it beforehand, loop with `coopmat.unroll`, or use `coopmat.private`"
    )


def _is_frozen(kind: type) -> bool:
    return bool(getattr(getattr(kind, "__dataclass_params__", None), "frozen", False))


def is_frozen(item: object) -> bool:
    return _is_frozen(type(item))


def contents_of(item: Any, only: Only = None) -> Contents | None:
    """None unless it is mutable."""
    kind = kind_of(type(item))
    if kind == "sequence":
        return Contents(item, (len(item),), tuple(item))
    if kind in ("mapping", "record"):
        held = item if kind == "mapping" else attributes_of(item)
        keys = tuple(held) if only is None else tuple(key for key in only if key in held)
        return Contents(item, keys, tuple(held.values()) if only is None else tuple(held[key] for key in keys), only)
    if kind == "class" and not is_stable_type(item):
        return Contents(item, tuple((name, mark(value)) for name, value in _class_data(item, only).items()), (), only)
    return Contents(item, _summary(item, only), (), only) if kind == "native" else None


def mark(item: object) -> object:
    """Equal for equal numbers and strings, and otherwise only for one object."""
    return spell(item) if is_leaf(item) else identity(item)


def _class_data(kind: type, only: Only) -> dict[str, object]:
    own = vars(kind)
    return {name: own[name] for name in (own if only is None else only) if name in own and name[:2] != "__"}


def _summary(item: Any, only: Only) -> tuple[object, ...]:
    """For an object whose changes can be seen but not carried, something that changes with it."""
    if isinstance(item, set):
        return (frozenset(item),)
    if isinstance(item, np.ndarray) and only is not None and not item.dtype.hasobject:
        with contextlib.suppress(IndexError):  # from code that never runs
            return tuple(np.asarray(item[key]).tobytes() for key in only if not isinstance(key, str))
    summary, referents = hidden_state(item)
    # Some iterators keep a tuple to reuse for their results.
    held = [each for each in (*referents, *attributes_of(item).values()) if type(each) is not tuple]
    return summary, *map(mark, held)


def reachable(
    roots: Iterable[object], known: Mapping[int, Contents] = MappingProxyType({}), unread: Container[int] = ()
) -> dict[int, Contents]:
    """The contents of every mutable object that these lead to, by its id. It does not look into the `unread`.

    `known` has earlier contents of some. What those refer to must be among the roots, if it matters.
    """
    found: dict[int, Contents] = {}
    seen: set[int] = set()
    kinds: dict[type, Kind] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        kind = kinds.get(type(item)) or kinds.setdefault(type(item), kind_of(type(item)))
        if kind == "atom" or (number := id(item)) in seen or number in unread:
            continue
        seen.add(number)
        before = known.get(number)
        if before is not None and before.is_current():
            found[number] = before
            continue
        only = before.only if before else None
        if kind != "immutable" and (contents := contents_of(item, only)) is not None:
            found[number] = contents
            pending += contents.values
        if only is None:
            pending += members(item, kind)
    return found


def members(item: Any, kind: Kind) -> Iterable[object]:
    """What an object refers to, apart from its `Contents`."""
    own = type(item)
    if own in (tuple, list):
        return item if own is tuple else ()
    if own is FunctionType:
        return _captures(item)
    if kind == "class":
        return () if is_stable_type(item) else [*_class_data(item, None).values(), *item.__bases__]
    found: list[object] = [] if is_stable_type(own) else [own]
    if kind == "native":
        return [*found, *(item if isinstance(item, set) else hidden_state(item)[1]), *attributes_of(item).values()]
    if kind != "immutable":
        return found if kind == "record" or is_stable_type(own) else [*found, getattr(item, "__dict__", None)]
    if _is_frozen(own):
        return [*found, *(getattr(item, name, None) for name in _field_names(own))]
    if isinstance(item, tuple | frozenset):
        return [*found, *item]
    if isinstance(item, functools.partial):
        return item.func, *item.args, item.keywords
    return [getattr(item, name, None) for name in ("__self__", "__func__", "fget", "fset")]


@for_each_type
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in dataclasses.fields(kind))


def _captures(function: FunctionType) -> list[object]:
    code, cells = function.__code__, function.__closure__ or ()
    if not is_kernel_code(code.co_filename):
        # One of Python's decorators may stand in front of a function that is part of the kernel.
        return [getattr(function, "__wrapped__", None)]
    found = [*map(cell_value, cells), function.__defaults__, function.__kwdefaults__]
    if not is_ours(function.__module__):
        found.append(function.__dict__)
    assigned = uses_of(code).shared if cells else ()
    return found + [cell for name, cell in zip(code.co_freevars, cells, strict=True) if name in assigned]
