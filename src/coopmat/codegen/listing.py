"""What every writer of a language with braces has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from coopmat import ir
from coopmat.codegen.code import Names
from coopmat.errors import TargetLimitError
from coopmat.ir import Variable, ops


class Listing:
    """Writes one kernel. An operation `FooBar` is written by a subclass's `write_foo_bar`."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.names = Names()
        self.lines: list[str] = []
        self.depth = 1
        # The expressions for each value's words.
        self.known: dict[ops.Value | Variable, list[str]] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def write(self, operation: ops.Operation) -> None:
        name = type(operation).__name__
        method = getattr(self, "write" + re.sub("([A-Z])", r"_\1", name).lower(), None)
        if method is None:  # a user's own target may claim more than its language has
            raise TargetLimitError(f"{self.kernel.target.language} code cannot express {name}", operation.location)
        method(operation)

    def block(self, block: ops.Block) -> None:
        for operation in block:
            self.write(operation)

    def branch(self, condition: str, operation: ops.If) -> None:
        with self.braces(f"if {condition}"):
            self.block(operation.then)
        if operation.otherwise:
            self.lines.pop()
            with self.braces("} else"):
                self.block(operation.otherwise)

    def write_break(self, operation: ops.Break) -> None:
        self.line("break;")

    def write_continue(self, operation: ops.Continue) -> None:
        self.line("continue;")
