"""A record of what a search read, which gives a later call's key without searching again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import numpy as np

from coopmat.cache import token_of
from coopmat.lang.trace.objects import MISSING, PLAIN, digest

Getter = Callable[[Any], Any]

# Marks a step whose result becomes a new slot.
_READ = object()
_LEAVES = PLAIN | {float, complex, range, CodeType, type(MISSING)}
_SPELT = frozenset({bool, int, float, str, bytes, type(None)})
_LONGEST_TEXT = 256


def is_leaf(item: object) -> bool:
    return type(item) in _LEAVES or (isinstance(item, np.generic) and not isinstance(item, np.void))


def is_flat(item: Any) -> bool:
    """Whether `spell` takes it."""
    return is_leaf(item) or (type(item) is tuple and _SPELT.issuperset(map(type, item)))


def spell(item: Any) -> Any:
    """Equal only for leaves, and tuples of them, that trace alike. Python takes 1 for 1.0, and 0.0 for -0.0."""
    kind: Any = type(item)
    if kind is float:
        return item if item and item == item else repr(item)
    if not is_flat(item):
        raise TypeError
    if kind is tuple or (kind in (str, bytes) and len(item) > _LONGEST_TEXT):
        return kind, digest(ascii(item).encode())
    if isinstance(item, np.generic):
        return kind, item.dtype, item.tobytes()
    return kind, repr(item) if kind in (complex, range) else item


def weak_type(item: object) -> Hashable:
    return weakref.ref(type(item))


class _Identity:
    """Equal for one object, even if that has an `==` of its own. It holds the object only if it must."""

    def __init__(self, item: object) -> None:
        self._id = id(item)
        try:
            self._get: Callable[[], object] = weakref.ref(item)
        except TypeError:
            self._get = lambda: item

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get() is not None


def identity(item: object) -> Hashable:
    return _Identity(item)


class Tape:
    """Slots hold objects: first those of the call, and then each that was read from an earlier one.

    A guard is something on which the search depended, so the tape suits only calls that agree in it. What is kept
    goes into the key, and may differ.
    """

    def __init__(self, values: list[Any]) -> None:
        # Only while recording.
        self.values = values
        self._guards: dict[tuple[int, Hashable], Any] = {}
        self._first: dict[int, int] = {}
        self._steps: list[tuple[Getter, int, object]] = []
        self._kept: list[tuple[Getter, int]] = []
        # Pairs of slots that hold one object, and slots that all hold different ones.
        self._same: list[tuple[int, int]] = []
        self._distinct: list[int] = []
        self._token: object = None

    def read(self, getter: Getter, slot: int) -> int:
        self._steps.append((getter, slot, _READ))
        self.values.append(getter(self.values[slot]))
        return len(self.values) - 1

    def meet(self, slot: int) -> int:
        """The first slot that holds this one's object."""
        item = self.values[slot]
        if is_flat(item):
            return slot
        first = self._first.setdefault(id(item), slot)
        if first == slot:
            self._distinct.append(slot)
        else:
            self._same.append((first, slot))
        return first

    def guard(self, getter: Getter, slot: int, label: Hashable) -> Any:
        if (slot, label) not in self._guards:
            self._guards[slot, label] = expected = getter(self.values[slot])
            self._steps.append((getter, slot, expected))
        return self._guards[slot, label]

    def keep(self, slot: int, getter: Getter = spell) -> None:
        self._kept.append((getter, slot))

    def finish(self) -> Hashable:
        """The key of the call that was recorded. After this the tape holds none of its objects."""
        self._token = token_of((*self._guards.items(), *self._same, *(slot for _, slot in self._kept)))
        key = self._token, *[getter(self.values[slot]) for getter, slot in self._kept]
        del self.values, self._guards, self._first
        return key

    def replay(self, values: list[Any]) -> Hashable | None:
        """The key of another call, or None if it needs a search of its own."""
        try:
            for getter, slot, expected in self._steps:
                found = getter(values[slot])
                if expected is _READ:
                    values.append(found)
                elif found is not expected and found != expected:
                    return None
            for first, second in self._same:
                if values[first] is not values[second]:
                    return None
            if len(distinct := self._distinct) > 1 and len({id(values[slot]) for slot in distinct}) < len(distinct):
                return None
            return (
                (self._token, *[getter(values[slot]) for getter, slot in self._kept]) if self._kept else (self._token,)
            )
        except Exception:
            return None
