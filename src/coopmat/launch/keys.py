"""The key under which compiled code is kept, in memory and on disk."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

from coopmat.dtypes import DType
from coopmat.ir import Geometry
from coopmat.lang.trace.fingerprint import fingerprint
from coopmat.lang.trace.tracing import RunTime
from coopmat.targets import NAMES, MmaConfig, Target, as_target

# These take long to spell, or come with every launch, and equal ones trace alike.
_REMEMBERED = frozenset({Target, MmaConfig, RunTime, Geometry})


class Key(NamedTuple):
    """Equal for things that trace alike."""

    # Plain values, and coopmat's own functions and records. It means the same in every process.
    text: str
    # Of the rest, which is a user's and means something only in this process. None if there is no rest.
    fingerprint: Hashable

    @staticmethod
    def of(item: object, read: Callable[[], Hashable] | None = None) -> Key:
        """`read` gives a fingerprint of just those parts of the rest that will be read."""
        speller = _Speller()
        text = speller.spell(item)
        if not speller.foreign:
            return Key(text, None)
        return Key(text, read() if read else fingerprint(tuple(speller.foreign)))

    def on_disk(self, target: Target) -> str | None:
        """With coopmat's own source, this decides what is traced. None if a user's code has a part in that."""
        hardware = _key_of_record(target)
        return f"{self.text} for {hardware.text}" if self.fingerprint is hardware.fingerprint is None else None


class _Speller:
    def __init__(self) -> None:
        self.foreign: list[object] = []

    def spell(self, item: Any) -> str:
        kind = type(item)
        if item is None or kind in (bool, int, float, str, range, DType):
            return repr(item)
        if kind is tuple:
            return f"({', '.join(map(self.spell, item))})"
        if kind is frozenset and all(isinstance(each, str | int | DType | enum.Enum) for each in item):
            return f"{{{', '.join(map(self.spell, sorted(item, key=repr)))}}}"
        if kind in _REMEMBERED and (key := _key_of_record(item)).fingerprint is None:
            return key.text
        if isinstance(item, type | FunctionType):
            if name := _own_name(item):
                return name
        elif name := _own_name(kind):
            if isinstance(item, enum.Enum):
                return f"{name}.{item.name}"
            if isinstance(item, tuple):
                return name + self.spell(tuple(item))
            if dataclasses.is_dataclass(item) and kind not in _REMEMBERED:
                return name + self.spell(_fields(item))
        self.foreign.append(item)
        return "?"


def _own_name(item: type | FunctionType) -> str | None:
    """A closure has the name of its siblings, and `functools.wraps` gives a user's function the name of ours."""
    module = item.__module__ or ""
    if not module.startswith("coopmat."):
        return None
    found = getattr(sys.modules.get(module), item.__name__, None)
    # Behind the name of a kernel stands the `Kernel` that wraps its function.
    is_ours = found is item or getattr(found, "_function", None) is item
    return f"{module}.{item.__name__}" if is_ours else None


def _fields(record: Any) -> tuple[object, ...]:
    return tuple(getattr(record, field.name) for field in dataclasses.fields(record))


@functools.lru_cache(maxsize=1024)
def _key_of_record(item: Target | MmaConfig | RunTime | Geometry) -> Key:
    if not isinstance(item, Target):
        return Key.of((type(item), _fields(item)))
    # A GPU's instructions follow from its name. What "cpu" means depends on the host.
    named = item.name in NAMES and not item.serial and item.hardware_mma == as_target(item.name).hardware_mma
    return Key.of(("Target", named, _fields(dataclasses.replace(item, hardware_mma=()) if named else item)))
