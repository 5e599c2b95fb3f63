"""A key that changes whenever anything that a kernel could read at compile time does."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
from collections import deque
from collections.abc import Hashable, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from coopmat.dtypes import DType
from coopmat.lang.context import is_standard
from coopmat.lang.trace.source import attribute_names, attributes_of, closure_values, global_names, imported_names
from coopmat.targets import MmaConfig, Target

PLAIN = frozenset({bool, int, str, bytes, type(None), DType, MmaConfig, Target})
# Like Python's own, their code and constants do not change while a program runs.
_STABLE_PACKAGES = frozenset({"coopmat", "cupy", "jax", "ml_dtypes", "numpy", "torch"})


def is_stable(module: str | None) -> bool:
    return module is not None and (module.partition(".")[0] in _STABLE_PACKAGES or is_standard(module))


def fingerprint(item: object) -> Hashable:
    """Equal for objects that trace alike: two lambdas from one line with equal captures, say."""
    walk = _Walk()
    return walk.key(item), *walk.module_keys()


class _Walk:
    def __init__(self) -> None:
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._modules: list[ModuleType] = []
        # Any code that was met may be handed any of the modules, and look up these names in it.
        self._names: dict[str, None] = {}

    def key(self, item: Any) -> Hashable:
        kind: Any = type(item)
        if kind in PLAIN or isinstance(item, enum.Enum):
            if kind is str:
                self._names[item] = None
            return kind, item
        if kind is float or isinstance(item, complex | range | np.generic):
            return kind, repr(item)  # since 0.0 == -0.0, NaN != NaN, and all empty ranges are equal
        if kind is not tuple:
            if id(item) in self._seen:
                return self._seen[id(item)][0]
            self._seen[id(item)] = len(self._seen), item
        head, parts = self._take_apart(item)
        return head, *map(self.key, parts)

    def module_keys(self) -> list[Hashable]:
        keys: dict[tuple[ModuleType, str], Hashable] = {}
        while found := [
            (module, name)
            for module in self._modules
            for name in self._names
            if name in vars(module) and (module, name) not in keys
        ]:
            keys.update({(module, name): self.key(vars(module)[name]) for module, name in found})
        return list(keys.items())

    def _take_apart(self, item: Any) -> tuple[Hashable, list[Any]]:
        """Something to compare as it is, and the objects to walk."""
        kind: Any = type(item)
        if kind in (tuple, list):
            return kind, item
        if isinstance(item, FunctionType):
            return (item.__code__, item.__code__.co_filename), self._referents(item)
        if isinstance(item, ModuleType):
            self._modules += [] if is_stable(item.__name__) else [item]
            return item, []
        if isinstance(item, type):
            return item, [] if is_stable(item.__module__) else [*_members(item), *item.__bases__]
        if isinstance(item, MethodType):
            return kind, [item.__func__, item.__self__]
        if isinstance(item, BuiltinMethodType):
            return (kind, item.__qualname__), [item.__self__]
        if isinstance(item, functools.partial):
            return kind, [item.func, item.args, item.keywords]
        if isinstance(item, property | staticmethod | classmethod):
            return kind, [item.fget if isinstance(item, property) else item.__func__]
        if isinstance(item, np.ndarray):
            return (item.dtype, item.shape), [item.tolist() if item.dtype.hasobject else item.tobytes()]
        if isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ())):
            tensor: Any = item
            return (tensor, None if tensor.is_inference() else tensor._version), []  # which counts writes in place
        attributes = attributes_of(item)
        hidden = _hidden_state(item)
        if not attributes and hidden is None and is_stable(kind.__module__) and isinstance(item, Hashable):
            return item, []
        return tuple(attributes), [kind, hidden, *attributes.values()]

    def _referents(self, function: FunctionType) -> list[object]:
        code, scope = function.__code__, function.__globals__
        found = [*closure_values(function), function.__defaults__, function.__kwdefaults__, *vars(function).values()]
        if is_stable(scope.get("__name__")):
            return found
        self._names.update(dict.fromkeys(attribute_names(code)))
        found += map(scope.get, global_names(code))
        for name in imported_names(code):
            # The name does not say how many levels up a relative import starts.
            package = (scope.get("__package__") or "").split(".")
            paths = (".".join(filter(None, [*package[:depth], name])) for depth in range(len(package) + 1))
            found += map(sys.modules.get, paths)
        return found


def _members(kind: type) -> list[object]:
    own = vars(kind).items()
    return [value for name, value in own if not name.startswith(("__", "_abc")) or isinstance(value, FunctionType)]


def _hidden_state(item: Any) -> object:
    """What an instance of a built-in type, or of its subclass, holds apart from attributes."""
    if isinstance(item, Mapping):
        return *item.keys(), *item.values()
    if isinstance(item, tuple | list | set | frozenset | deque):
        return tuple(item)
    if isinstance(item, slice):
        return item.start, item.stop, item.step
    for base in (int, float, str):
        if isinstance(item, base):
            return base.__repr__(item)
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return memoryview(item).tobytes()
    return None
