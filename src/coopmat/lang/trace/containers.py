"""Snapshots of Python's mutable objects.

Both arms of a run-time `if` run while tracing, and a loop's body runs once. A change to a list or an attribute
would silently happen always, or only once, unless it is undone and then carried like a name.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from coopmat.dtypes import DType
from coopmat.errors import CompileError
from coopmat.lang.context import is_kernel_code, is_standard
from coopmat.lang.trace.source import attributes_of, closure_values, nonlocal_cells
from coopmat.lang.values import Traced, Value
from coopmat.targets import LaneLayout, MmaConfig, Target

# Immutable, and with no run-time value inside.
ATOMS = (DType, MmaConfig, Target, LaneLayout, str, bytes, range, CodeType)


class Contents(NamedTuple):
    """What an object held at one moment. Only `values` may differ between paths that meet."""

    container: Any
    keys: tuple[Any, ...]
    values: tuple[Any, ...]

    def is_current(self) -> bool:
        now = contents_of(self.container)
        return now is not None and now.keys == self.keys and all(map(operator.is_, now.values, self.values))

    def restore(self) -> None:
        container, pairs = self.container, zip(self.keys, self.values, strict=False)
        if self.is_current():
            return
        if isinstance(container, list | deque):
            container.clear()
            container.extend(self.values)
        elif isinstance(container, dict):
            container.clear()
            container.update(dict(pairs))
        elif _summary(container) is None:
            for name in attributes_of(container).keys() - self.keys:
                object.__delattr__(container, name)
            for name, value in pairs:
                object.__setattr__(container, name, value)
        else:
            raise cannot_change(container)


def cannot_change(container: object) -> CompileError:
    kind = "nonlocal variable" if isinstance(container, CellType) else type(container).__name__
    return CompileError(
        f"a Python {kind} changed under run-time control in a way that only compile time can: "
        "build it beforehand, loop with `coopmat.unroll`, or use `coopmat.private`"
    )


def is_frozen(item: object) -> bool:
    return bool(getattr(getattr(type(item), "__dataclass_params__", None), "frozen", False))


def contents_of(item: Any) -> Contents | None:
    """None unless it is mutable."""
    if isinstance(item, list | deque):
        return Contents(item, (len(item),), tuple(item))
    if isinstance(item, dict):
        return Contents(item, tuple(item), tuple(item.values()))
    if (summary := _summary(item)) is not None:
        return Contents(item, (summary,), ())
    module = type(item).__module__
    foreign = is_standard(module) or module.startswith(("coopmat.lang", "coopmat.ir"))
    if (foreign and type(item) is not SimpleNamespace) or isinstance(item, tuple) or is_frozen(item):
        return None
    attributes = attributes_of(item)
    return Contents(item, tuple(attributes), tuple(attributes.values()))


def _summary(item: Any) -> object:
    """For an object whose changes can be seen but not carried, something that changes with it."""
    if isinstance(item, set):
        return frozenset(item)
    if isinstance(item, bytearray | np.ndarray):
        return np.asarray(item).tobytes()
    if isinstance(item, type | ModuleType):
        return [(name, id(value)) for name, value in vars(item).items() if type(value) in (bool, int, float, Value)]
    if isinstance(item, CellType):
        return repr(item)
    if isinstance(item, GeneratorType):
        frame = item.gi_frame
        return [frame.f_lasti, *map(id, frame.f_locals.values())] if frame else []
    return (repr(item), operator.length_hint(item)) if isinstance(item, Iterator) else None


def reachable(roots: Iterable[object]) -> dict[int, Contents]:
    """The contents of every mutable object that these lead to, by its id."""
    found: dict[int, Contents] = {}
    seen: set[int] = set()
    pending = list(roots)
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, (int, float, Traced, *ATOMS)) or id(item) in seen:
            continue
        seen.add(id(item))
        if (contents := contents_of(item)) is not None:
            found[id(item)] = contents
        pending += contents.values if contents else _members(item)
    return found


def _members(item: Any) -> Iterable[object]:
    """What an immutable object refers to."""
    if isinstance(item, tuple):
        return item
    if isinstance(item, FunctionType):
        return [*closure_values(item), *nonlocal_cells(item)] if is_kernel_code(item.__code__.co_filename) else ()
    if isinstance(item, functools.partial):
        return item.func, *item.args, *item.keywords.values()
    if is_frozen(item):
        return [getattr(item, each.name) for each in dataclasses.fields(item)]
    return (item.__self__,) if isinstance(item, MethodType | BuiltinMethodType) else ()
