"""A key that changes whenever anything that a kernel could read at compile time does."""

from __future__ import annotations

import enum
import functools
import sys
from collections import deque
from collections.abc import Hashable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from coopmat.dtypes import DType
from coopmat.lang.source import attribute_names, closure_values, global_names, imported_names
from coopmat.targets import MmaConfig, Target

_PLAIN = (bool, int, str, bytes, type(None), DType, MmaConfig, Target, range)
# Their code and constants do not change while a program runs.
_STABLE_PACKAGES = sys.stdlib_module_names | {"coopmat", "cupy", "jax", "ml_dtypes", "numpy", "torch"}


def _is_stable(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _STABLE_PACKAGES


def fingerprint(item: object) -> Hashable:
    """Equal for objects that trace alike: two lambdas from one line with equal captures, say."""
    return _Walk().key(item, ())


class _Walk:
    def __init__(self) -> None:
        # Holding each object keeps its id from being reused.
        self._seen: dict[tuple[int, tuple[str, ...]], tuple[int, object]] = {}

    def key(self, item: Any, attributes: tuple[str, ...]) -> Hashable:
        """`attributes` are the names that the code in hand might look up in a module."""
        kind = type(item)
        if kind in _PLAIN or isinstance(item, enum.Enum):
            return kind, item
        if isinstance(item, float | complex | np.generic):
            return kind, repr(item)  # since 0.0 == -0.0, and NaN != NaN
        identity = id(item), attributes if isinstance(item, ModuleType) else ()
        if identity in self._seen:
            return self._seen[identity][0]
        if kind is not tuple:
            self._seen[identity] = len(self._seen), item
        head, parts = self._take_apart(item, attributes)
        if isinstance(item, FunctionType):
            attributes = attribute_names(item.__code__)
        return head, *[self.key(part, attributes) for part in parts]

    def _take_apart(self, item: Any, attributes: tuple[str, ...]) -> tuple[Hashable, list[Any]]:
        kind = type(item)
        if isinstance(item, FunctionType):
            code = item.__code__
            parts = [*closure_values(item), item.__defaults__, item.__kwdefaults__, *vars(item).values()]
            if not _is_stable(item.__globals__.get("__name__")):
                parts += [*map(item.__globals__.get, global_names(code)), *map(sys.modules.get, imported_names(code))]
            return (code, code.co_filename), parts
        if isinstance(item, ModuleType):
            if _is_stable(item.__name__):
                return item, []
            found = vars(item).items()
            return item, [value for name, value in found if name in attributes or isinstance(value, int | float)]
        if isinstance(item, type):
            if _is_stable(item.__module__):
                return item, []
            members = [
                value
                for name, value in vars(item).items()
                if not name.startswith(("__", "_abc")) or isinstance(value, FunctionType)
            ]
            return item, [*members, *item.__bases__]
        if isinstance(item, MethodType):
            return kind, [item.__func__, item.__self__]
        if isinstance(item, functools.partial):
            return kind, [item.func, item.args, item.keywords]
        if isinstance(item, property | staticmethod | classmethod):
            return kind, [item.fget if isinstance(item, property) else item.__func__]
        if isinstance(item, np.ndarray):
            return (item.dtype, item.shape, item.tobytes()), []
        if isinstance(item, Mapping):
            return kind, [*item.keys(), *item.values()]
        if isinstance(item, tuple | list | set | frozenset | deque | bytearray):
            return None, [kind, *item]
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if name[:2] != "__"]
        state = {name: getattr(item, name, None) for name in slots} | getattr(item, "__dict__", {})
        state = {name: value for name, value in state.items() if not _is_cached(kind, name)}
        if not state and _is_stable(kind.__module__) and isinstance(item, Hashable):
            return item, []
        return tuple(state), [kind, *state.values()]


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), functools.cached_property)
