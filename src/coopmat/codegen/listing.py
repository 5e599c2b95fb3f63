"""What every writer of a language with braces has.

A value is a list of expressions, its *words*: one for each lane, except that narrow lanes are packed as raw bits into
u32 words, with any spare bits zero. That is how they sit in registers, so regrouping a vector or reinterpreting it
costs nothing, and no language needs a name for the narrow types.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from coopmat import ir
from coopmat.codegen.code import Names
from coopmat.dtypes import DType, uint32
from coopmat.errors import TargetLimitError
from coopmat.ir import Type, Variable, ops

INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%",
    "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>",
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=",
}  # fmt: skip


def word_type(dtype: DType) -> DType:
    return uint32 if dtype.is_narrow else dtype


def lanes_per_word(dtype: DType) -> int:
    return 32 // dtype.bits if dtype.is_narrow else 1


def word_count(type: Type) -> int:
    return -(-type.lanes // lanes_per_word(type.dtype))


class Listing(ABC):
    """Writes one kernel. An operation `FooBar` is written by a subclass's `write_foo_bar`."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.names = Names()
        self.lines: list[str] = []
        self.depth = 1
        # The expressions for each value's words.
        self.known: dict[ops.Value | Variable, list[str]] = {}

    # ---- Words

    @abstractmethod
    def words(self, value: ops.Value) -> list[str]: ...

    @abstractmethod
    def define(self, value: ops.Value, words: Iterable[str], hint: str = "") -> None:
        """Gives each word a name."""

    @abstractmethod
    def fields(self, value: ops.Value, bits: int) -> list[str]:
        """Its words cut into pieces of `bits`."""

    @abstractmethod
    def pack(self, pieces: Sequence[str], bits: int) -> list[str]:
        """Words made of pieces of `bits`, lowest first."""

    def word(self, value: ops.Value) -> str:
        return self.words(value)[0]

    def lanes(self, value: ops.Value) -> list[str]:
        """An expression for each lane: its raw bits, if it is narrow."""
        dtype = value.type.dtype
        return self.fields(value, dtype.bits) if dtype.is_narrow else self.words(value)

    def write_concatenate(self, operation: ops.Concatenate) -> None:
        dtype, parts = operation.type.dtype, operation.parts
        if any(part.type.lanes % lanes_per_word(dtype) for part in parts):
            self.define(operation, self.pack([lane for part in parts for lane in self.lanes(part)], dtype.bits))
        else:
            self.known[operation] = [word for part in parts for word in self.words(part)]

    def write_extract(self, operation: ops.Extract) -> None:
        type, start, packed = operation.type, operation.start, lanes_per_word(operation.type.dtype)
        if type.lanes % packed:
            self.define(operation, [self.fields(operation.vector, 8 * type.nbytes)[start // type.lanes]])
        else:
            self.known[operation] = self.words(operation.vector)[start // packed : (start + type.lanes) // packed]

    def write_read(self, operation: ops.Read) -> None:
        self.define(operation, self.known[operation.variable])

    # ---- Statements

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
