"""Tells, far faster than a fingerprint can, that a function still traces as it did."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from coopmat.cache import Bounded, token_of
from coopmat.lang.trace.fingerprint import PLAIN, fingerprint, is_stable
from coopmat.lang.trace.source import closure_values, global_names, imported_names


def _referents(function: FunctionType, names: Sequence[str]) -> list[object]:
    found = [function.__code__, function.__globals__, function.__defaults__, *map(function.__globals__.get, names)]
    if function.__closure__ or function.__kwdefaults__ or function.__dict__:
        found += *closure_values(function), *(function.__kwdefaults__ or {}).values(), *function.__dict__.values()
    return found


def _is_library(function: FunctionType) -> bool:
    """Whether a stable module holds it, so that nothing of a user's is within its reach."""
    module = sys.modules.get(function.__module__)
    return is_stable(function.__module__) and getattr(module, function.__name__, None) is function


class _Watch:
    """For a function that reaches only constants and other such functions. Only rebinding can change one."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        # For each function: the globals that it names, and what it referred to.
        self._seen: dict[FunctionType, tuple[Sequence[str], list[object]]] = {}
        self.token = token_of(fingerprint(function)) if self._follow(function) else None

    def _follow(self, item: Any) -> bool:
        """Whether it can be watched."""
        if type(item) is tuple:
            return all(map(self._follow, item))
        if isinstance(item, BuiltinFunctionType):
            return self._follow(item.__self__)
        if isinstance(item, ModuleType | type):
            return is_stable(item.__module__ if isinstance(item, type) else item.__name__)
        if not isinstance(item, FunctionType):
            return type(item) in PLAIN or type(item) is float
        if _is_library(item):
            return True
        if item in self._seen:
            return item is not self._function  # which `covers` may take for another
        stable = is_stable(item.__globals__.get("__name__"))
        names = () if stable else global_names(item.__code__)
        self._seen[item] = names, (referents := _referents(item, names))
        return (stable or not imported_names(item.__code__)) and all(map(self._follow, referents[2:]))

    def covers(self, function: FunctionType) -> bool:
        """It may be a new object, as an inline lambda is each time."""
        if not self._seen:
            return function is self._function
        for each, (names, before) in self._seen.items():
            now = _referents(function if each is self._function else each, names)
            if len(now) != len(before) or not all(map(is_, now, before)):
                return False
        return True


# By the identity of the code, which is slow to hash. Each holds its code, so none is mistaken for another.
_watches: Bounded[_Watch] = Bounded(1024)


def key_of(function: Any, constants: Sequence[object] = ()) -> Hashable:
    """Equal only if the fingerprints of all these would be, and quick to compute and compare where that can be."""
    if type(function) is FunctionType and (not constants or PLAIN.issuperset(map(type, constants))):
        watch = _watches.get(id(function.__code__))
        if watch is None or not watch.covers(function):
            _watches.put(id(function.__code__), watch := _Watch(function))
        if watch.token is not None:
            return watch.token, *constants
    return fingerprint((function, *constants))
