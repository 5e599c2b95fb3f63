"""Names a library kernel in text that means the same in every process, so that its code can be kept on disk."""

from __future__ import annotations

import dataclasses
import enum
import sys
from types import FunctionType
from typing import Any

from coopmat.dtypes import DType
from coopmat.library.gemm.epilogue import Epilogue
from coopmat.targets import NAMES, Target, as_target


def key_for(specialization: object, target: Target) -> str | None:
    """With coopmat's own source, it decides what is traced. None if a user's code has a part in that."""
    # A GPU's instructions take long to spell, and follow from its name. What "cpu" means depends on the host.
    named = target.name in NAMES and not target.serial and target.hardware_mma is as_target(target.name).hardware_mma
    try:
        return _spell((specialization, named, dataclasses.replace(target, hardware_mma=()) if named else target))
    except TypeError:
        return None


def _spell(item: Any) -> str:
    kind = type(item)
    if item is None or kind in (bool, int, float, str, range, DType):
        return repr(item)
    if kind in (tuple, frozenset):
        parts = list(map(_spell, item))
        return f"{kind.__name__}({', '.join(parts if kind is tuple else sorted(parts))})"
    named = item if isinstance(item, type | FunctionType) else kind
    name = f"{named.__module__}.{named.__name__}"
    # A closure has the name of its siblings, and `functools.wraps` gives a user's function the name of ours.
    if not name.startswith("coopmat.") or getattr(sys.modules[named.__module__], named.__name__, None) is not named:
        raise TypeError
    if named is item:
        return name
    if isinstance(item, enum.Enum):
        return f"{name}.{item.name}"
    if isinstance(item, Epilogue):
        item = dataclasses.replace(item, key=None)  # that only stands for the function
    if isinstance(item, tuple):
        return name + _spell(tuple(item))
    return name + _spell(tuple(getattr(item, field.name) for field in dataclasses.fields(item)))
