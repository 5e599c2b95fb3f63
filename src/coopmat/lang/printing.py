"""`print` in a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang.context import builder
from coopmat.lang.conversions import widen
from coopmat.lang.values import Traced, Value


def print_(*items: object, sep: str = " ") -> None:
    """What `print` means in a kernel: one line from each thread that reaches it."""

    def parts(item: object) -> list[str | ops.Value]:
        if hasattr(item, "print") and isinstance(item, Traced):
            raise CompileError("a tile is printed once for the whole workgroup, by `tile.print(*labels)`")
        if hasattr(item, "_printable"):
            item = item._printable()
        if isinstance(item, Value) and len(item) == 1:
            return [widen(item._node)]
        if isinstance(item, Value | tuple | list):
            return ["[", *joined(list(item), ", "), "]"]
        return [str(item)]

    def joined(pieces: Sequence[object], separator: str) -> list[str | ops.Value]:
        return [part for piece in pieces for part in (separator, *parts(piece))][1:]

    builder().emit(ops.Print(tuple(joined(items, sep))))
