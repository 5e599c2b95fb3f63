"""Lines, names and values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from coopmat import ir
from coopmat.codegen.listing import Listing, lanes_per_word, word_count, word_type
from coopmat.dtypes import DType, bool_, float32, int32, uint32
from coopmat.ir import Type, ops


def reinterpret(word: str, source: DType, result: DType) -> str:
    return word if source is result else f"bitcast<{result}>({word})"


def mask(bits: int) -> str:
    return f"{(1 << bits) - 1:#x}u"


class Text(Listing):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self.extensions = kernel.target.extensions
        # Module-scope declarations that the body turned out to need.
        self.declarations: dict[str, None] = {}

    def require(self, declaration: str) -> None:
        self.declarations[declaration.strip()] = None

    def let(self, expression: str, hint: str = "") -> str:
        name = self.names.fresh(hint)
        self.line(f"let {name} = {expression};")
        return name

    def var(self, expression: str, hint: str = "") -> str:
        name = self.names.fresh(hint)
        self.line(f"var {name} = {expression};")
        return name

    def define(self, value: ops.Value, words: Iterable[str], hint: str = "") -> None:
        self.known[value] = [self.let(word, hint) for word in words]

    def type_name(self, type: Type) -> str:
        """The type of each of its words."""
        return str(word_type(type.dtype))

    def declare(self, type: Type, hint: str = "") -> list[str]:
        return [self.var(f"{self.type_name(type)}()", hint) for _ in range(word_count(type))]

    def assign(self, places: Sequence[str], words: Sequence[str]) -> None:
        for place, word in zip(places, words, strict=True):
            self.line(f"{place} = {word};")

    def _literal(self, constant: ops.Constant) -> str:
        dtype, value = constant.type.dtype, constant.value
        if dtype is bool_:
            return "true" if value else "false"
        if dtype.is_narrow:
            copies = min(constant.type.lanes, lanes_per_word(dtype))
            return f"{sum(dtype.encode(value) << lane * dtype.bits for lane in range(copies)):#x}u"
        if dtype is uint32:
            return f"{value:#x}u" if value > 255 else f"{value}u"
        if dtype is int32 and value == int32.bounds[0]:
            return f"i32({value})"
        if not math.isfinite(value) or repr(value) == "-0.0":  # Dawn drops the sign of a literal zero
            return reinterpret(self.let(f"{float32.encode(value):#x}u"), uint32, float32)
        text = f"{value!r}{'i' if dtype is int32 else 'f'}"
        return f"({text})" if text.startswith("-") else text

    def literals(self, value: ops.Value) -> list[str]:
        """Its words, with a constant in place. Only for where they are stored, or meet a run-time value."""
        if isinstance(value, ops.Constant):
            return [self._literal(value)] * word_count(value.type)
        return self.known[value]

    def words(self, value: ops.Value) -> list[str]:
        """Its words, as run-time expressions: a constant expression that overflows or is NaN would not compile."""
        if isinstance(value, ops.Constant):
            return [self.let(self._literal(value))] * word_count(value.type)
        return self.known[value]

    def literal(self, value: ops.Value) -> str:
        return self.literals(value)[0]

    def operand_words(self, operation: ops.Operation) -> Iterator[tuple[str, ...]]:
        """The operands of a lane-by-lane operation, a word at a time."""
        operands = list(ops.operands(operation))
        spell = self.words if all(isinstance(each, ops.Constant) for each in operands) else self.literals
        return zip(*map(spell, operands), strict=True)

    def fields(self, value: ops.Value, bits: int) -> list[str]:
        words, used = self.words(value), min(32, 8 * value.type.nbytes)
        if bits >= used:
            return words
        return [f"extractBits({word}, {shift}, {bits})" for word in words for shift in range(0, used, bits)]

    def pack(self, pieces: Sequence[str], bits: int) -> list[str]:
        count = 32 // bits
        shifted = [f"({piece} << {at % count * bits})" if at % count else piece for at, piece in enumerate(pieces)]
        return [" | ".join(shifted[start : start + count]) for start in range(0, len(pieces), count)]
