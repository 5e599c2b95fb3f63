"""Tells a store to a view, which a kernel makes when it runs, from one to an array, which Python would make at once."""

from __future__ import annotations

from typing import Any

from coopmat.errors import CompileError
from coopmat.lang.context import current
from coopmat.lang.trace.objects import is_array


def stored_to(container: Any) -> Any:
    """The container of `container[...] = value`. Python may fill an array that the kernel made, on any path."""
    if is_array(container) and current().builder.region.parent is not None:
        owners = container, getattr(container, "base", None), getattr(container, "_base", None)
        if any(is_array(each) and current().outer.is_unwatched(each) for each in owners):
            raise CompileError(
                "this array is not a run-time argument, so it cannot be changed under run-time control; pass it to the "
                "kernel as an argument, or in a tuple or list that is not marked `Const`"
            )
    return container
