"""Looks at objects on behalf of a search, and records each look."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from coopmat.lang.trace.objects import MISSING, is_ours, is_stable, is_stable_type
from coopmat.lang.trace.reads import tape as tapes
from coopmat.lang.trace.reads.tape import Tape, is_leaf

CACHED = type(functools.cache(len))
CONTAINERS = (tuple, list, deque, set, frozenset, dict, MappingProxyType)


class _Failure:
    pass


class Known(NamedTuple):
    """An object that an expression may stand for."""

    # Its place on the tape; None for a constant of the code, or of a library.
    slot: int | None
    value: Any
    # Whether the expression can stand for nothing else.
    is_exact: bool = True


# With none, or with inexact ones, the expression may also stand for part of something that was read whole.
Candidates = list[Known]


class Read(NamedTuple):
    """An object whose contents are read."""

    item: Any
    # The keys or attribute names; None for all.
    only: dict[Any, None] | None
    # The code that reads each of those, and under MISSING all of it. None is handed it inside another object.
    readers: dict[Any, set[CodeType | None]]


def inexact(candidates: Iterable[Known]) -> Candidates:
    return [each._replace(is_exact=False) for each in candidates]


def exact(candidates: Candidates) -> Known | None:
    return candidates[0] if len(candidates) == 1 and candidates[0].is_exact else None


def is_analysed(function: object) -> bool:
    """Whether its bytecode is followed. Any other callable counts as reading its arguments whole."""
    return type(function) is FunctionType and not is_stable(function.__globals__.get("__name__"))


def is_library(function: FunctionType) -> bool:
    """Whether a stable module holds it, so that nothing of a user's is within its reach."""
    module = sys.modules.get(function.__module__)
    return is_stable(function.__module__) and getattr(module, function.__name__, None) is function


def is_fixed(item: Any) -> bool:
    """Whether it is a library's, and cannot change. What a module holds is judged when it is looked up."""
    if type(item) is BuiltinFunctionType:
        return isinstance(item.__self__, ModuleType) and is_stable(item.__self__.__name__)
    if isinstance(item, ModuleType):
        return is_stable(vars(item).get("__name__"))
    return is_stable_type(item) if isinstance(item, type) else type(item) is FunctionType and is_library(item)


def _signature(function: Any) -> tuple[object, ...]:
    """All of a function that decides how it is followed. Equal code objects may come from different files."""
    code = function.__code__
    return type(function), code, code.co_filename, len(function.__defaults__ or ())


def is_installed(file: object) -> bool:
    return "-packages" in str(file)


class Observer:
    def __init__(self, values: list[Any]) -> None:
        self.tape = Tape(values)
        # By id. An object is here if anything that it holds directly is read.
        self.found: dict[int, Read] = {}
        # The code that is being followed, innermost last.
        self.running: list[CodeType] = []
        self._slots: dict[tuple[int, Hashable], int] = {}
        # The slots that are read whole, and those of them that have not been looked into yet.
        self._whole: set[int] = set()
        self._pending: list[Known] = []

    def _meet(self, slot: int) -> Known:
        slot = self.tape.meet(slot)
        return Known(slot, self.tape.values[slot])

    def _read(self, owner: Known, label: Hashable, getter: Callable[[Any], Any]) -> Known:
        assert owner.slot is not None
        if (slot := self._slots.get((owner.slot, label))) is None:
            slot = self._slots[owner.slot, label] = self.tape.meet(self.tape.read(getter, owner.slot))
        return Known(slot, self.tape.values[slot], owner.is_exact)

    def _name(self, owner: Known, label: Hashable, getter: Callable[[Any], Any]) -> Known:
        """As `_read`. Most names in a kernel stand for `range`, `coopmat` and the like, which need only one look."""
        if is_fixed(getter(owner.value)):
            return Known(None, self._guard(owner, label, getter), owner.is_exact)
        return self._read(owner, label, getter)

    def _attempt(
        self, owner: Known, label: Hashable, look_up: Callable[[Any], Any], absent: type[Exception]
    ) -> Known | None:
        """As `_read`, with MISSING for the `absent` error, and None if it raises any other."""

        def attempt(item: Any) -> Any:
            try:
                return look_up(item)
            except absent:
                return MISSING
            except Exception:
                return _Failure()

        found = self._read(owner, label, attempt)
        # Should it fail only later, whatever is done with it next will find the wrong type.
        return None if type(found.value) is _Failure and self._type(found) else found

    def _field(self, owner: Known, name: str) -> Known:
        return self._read(owner, name, attrgetter(name))

    def _guard(self, owner: Known, label: Hashable, getter: Callable[[Any], Any]) -> Any:
        """Something on which the rest of the search depends."""
        assert owner.slot is not None
        return self.tape.guard(getter, owner.slot, label)

    def _type(self, owner: Known) -> Any:
        self._guard(owner, "type", _signature if type(owner.value) is FunctionType else tapes.weak_type)
        return type(owner.value)

    def _note(self, item: object, key: Any = MISSING) -> None:
        read = self.found.setdefault(id(item), Read(item, {}, {}))
        read.readers.setdefault(key, set()).add(self.running[-1] if self.running else None)
        if key is MISSING:
            self.found[id(item)] = read._replace(only=None)
        elif read.only is not None:
            read.only[key] = None

    def _constant(self, candidates: Candidates) -> Any:
        """The one value of a key or a name, or else MISSING."""
        known = exact(candidates)
        if known is None or known.slot is None:
            return known.value if known else MISSING
        if self._type(known) not in (int, str):
            return MISSING
        return self._guard(known, "value", lambda value: value)

    def use(self, candidates: Iterable[Known]) -> None:
        """Reads each whole."""
        for known in candidates:
            if known.slot is not None:
                if isinstance(known.value, CONTAINERS):
                    self._note(known.value)
                if known.slot not in self._whole:
                    self._whole.add(known.slot)
                    self._pending.append(known._replace(is_exact=True))

    def compare(self, candidates: Candidates) -> None:
        for known in candidates:
            if known.slot is not None and (is_leaf(known.value) or is_ours(self._type(known).__module__)):
                self.use([known])
