"""Warns of a sum that starts from a Python number, and so takes the narrow type of its first term."""

from __future__ import annotations

import builtins
from typing import Any

from coopmat.lang.context import warn
from coopmat.lang.conversions import working_type
from coopmat.lang.values import Value


def accumulated(before: object, after: Any, name: str) -> Any:
    """`after`, which was computed from `before` and is about to replace it."""
    if type(before) in (int, float) and type(after) is Value and after.dtype.is_narrow:
        narrow, wide = after.dtype, working_type(after.dtype)
        warn(
            f"{name} starts as a Python number and takes the type of its first term, so it will "
            f"{'round' if narrow.is_float else 'wrap'} as {narrow}; start from `coopmat.cast({before}, "
            f"coopmat.{wide.name})`, or from `coopmat.{narrow.name}` in the same way if that is meant"
        )
    return after


def sum_(items: Any, /, start: Any = 0) -> Any:
    terms = list(items)
    total = builtins.sum(terms, start)
    return accumulated(start, total, "this sum") if len(terms) > 1 else total
