"""The Python state that run-time control flow can change: local names, and the insides of mutable objects."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from coopmat.dtypes import DType
from coopmat.errors import CompileError
from coopmat.ir import Type
from coopmat.lang.context import is_kernel_code
from coopmat.lang.source import closure_values, global_names
from coopmat.lang.values import Traced, Value, describe, result_type
from coopmat.targets import LaneLayout, MmaConfig, Target

# A local name, or a key of the container with this id.
Place = str | tuple[int, Hashable]
State = dict[Place, object]

# Marks a dataclass field that may not differ between paths, though it holds numbers.
STATIC = {"static": True}

_ATOMS = (DType, MmaConfig, Target, LaneLayout, str, bytes, type, ModuleType, CodeType)


class MismatchError(Exception):
    """Two paths left things in one place that no variable could hold."""

    def __init__(self, items: Iterable[object]) -> None:
        super().__init__(" and ".join(dict.fromkeys(map(describe, items))) + ", of different kinds or shapes")


def is_number(item: object) -> bool:
    return isinstance(item, bool | int | float | np.number | np.bool_ | Value)


def same(left: object, right: object) -> bool:
    if isinstance(left, Value) or isinstance(right, Value):
        return getattr(left, "node", None) is getattr(right, "node", None)
    if left is right or type(left) is not type(right):
        return left is right
    return repr(left) == repr(right) if is_number(left) else isinstance(left, _ATOMS) and left == right


def common_type(items: Sequence[object]) -> Type:
    if not all(map(is_number, items)):
        raise MismatchError(items)
    try:
        return result_type(items)
    except CompileError:
        raise MismatchError(items) from None


def take_apart(item: Any) -> tuple[object, list[object], Callable[[list[object]], object]] | None:
    """A tuple, list, dict or frozen dataclass as: what must match, its parts, and how to rebuild it."""
    kind = type(item)
    if isinstance(item, tuple | list):
        return (kind, len(item)), list(item), getattr(kind, "_make", kind)
    if kind is dict:
        return (kind, tuple(item)), list(item.values()), lambda parts: dict(zip(item, parts, strict=True))
    if isinstance(item, _ATOMS) or not _is_frozen(item):
        return None
    fields = dataclasses.fields(item)
    names = [each.name for each in fields if not each.metadata.get("static")]

    def rebuild(parts: list[object]) -> object:
        result = object.__new__(kind)
        changed = dict(zip(names, parts, strict=True))
        for each in fields:
            object.__setattr__(result, each.name, changed.get(each.name, getattr(item, each.name)))
        return result

    fixed = [getattr(item, each.name) for each in fields if each.name not in names]
    return (kind, *fixed), [getattr(item, name) for name in names], rebuild


def _is_frozen(item: object) -> bool:
    return bool(getattr(getattr(type(item), "__dataclass_params__", None), "frozen", False))


class Watch:
    """The names that a block assigns, and every mutable object that it could reach.

    Both arms of a run-time `if` run while tracing, and a loop's body runs once. A change to a list or an
    attribute would silently happen always, or only once, unless it is undone and carried like a name.
    """

    def __init__(self, frame: FrameType, names: Sequence[str]) -> None:
        self.names = names
        self._containers: dict[int, Any] = {}
        self._sealed: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        pending = [*frame.f_locals.values(), *map(frame.f_globals.get, global_names(frame.f_code))]
        while pending:
            item = pending.pop()
            if id(item) not in seen and not isinstance(item, (int, float, Traced, *_ATOMS)):
                seen.add(id(item))
                pending.extend(self._inspect(item))

    def _inspect(self, item: Any) -> Iterable[object]:
        if isinstance(item, list | dict):
            self._containers[id(item)] = item
            return item.values() if isinstance(item, dict) else item
        if isinstance(item, set | deque | bytearray | np.ndarray):
            self._sealed.append((item, copy.copy(item)))
        elif isinstance(item, tuple):
            return item
        elif isinstance(item, FunctionType):
            return closure_values(item) if is_kernel_code(item.__code__.co_filename) else ()
        elif isinstance(item, MethodType):
            return (item.__self__,)
        elif isinstance(item, functools.partial):
            return (item.func, *item.args, *item.keywords.values())
        elif _is_frozen(item):
            return [getattr(item, each.name) for each in dataclasses.fields(item)]
        elif hasattr(item, "__dict__") and not type(item).__module__.startswith(("coopmat.lang", "_pytest")):
            return (vars(item),)
        return ()

    def capture(self, frame: FrameType) -> State:
        for item, before in self._sealed:
            if item.tobytes() != before.tobytes() if isinstance(item, np.ndarray) else item != before:
                raise changed_shape(item)
        local = frame.f_locals
        state: State = {name: local[name] for name in self.names if name in local}
        for identity, container in self._containers.items():
            items = container.items() if isinstance(container, dict) else enumerate(container)
            state.update({(identity, key): item for key, item in items})
        return state

    def check_shapes(self, states: Sequence[State]) -> None:
        for state in states[1:]:
            for place in state.keys() ^ states[0].keys():
                if isinstance(place, tuple):
                    raise changed_shape(self._containers[place[0]])

    def restore(self, state: State) -> None:
        """Puts the containers back as in `state`. Only the traced function can rebind its own names."""
        for place, item in state.items():
            if isinstance(place, tuple):
                self._containers[place[0]][place[1]] = item


def changed_shape(container: object) -> CompileError:
    return CompileError(
        f"a Python {type(container).__name__} (or an object's attributes) changed under run-time control in a way "
        "that only compile time can: build it beforehand, loop with `coopmat.unroll`, or use `coopmat.private`"
    )
