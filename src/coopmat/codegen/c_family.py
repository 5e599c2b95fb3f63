"""What CUDA, HIP and Metal have in common."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from coopmat import ir
from coopmat.codegen.code import entry_point
from coopmat.codegen.listing import INFIX, Listing, lanes_per_word, word_count, word_type
from coopmat.dtypes import DType, Number, bool_, float32, float64, int32, int64, integer, uint32, uint64
from coopmat.ir import Buffer, Type, ops
from coopmat.ir.types import BUFFER_ALIGNMENT

_MATH = {"absolute": "fabs", "round": "rint", "power": "pow"}


class Writer(Listing, ABC):
    TYPE_NAMES: ClassVar[dict[DType, str]] = {
        bool_: "bool", int32: "int", uint32: "unsigned", int64: "long long", uint64: "unsigned long long",
        float32: "float", float64: "double",
    }  # fmt: skip
    LITERAL_SUFFIXES: ClassVar[dict[DType, str]] = {uint32: "u", int64: "ll", uint64: "ull", float32: "f"}
    # A format that makes a `bundle` of a list of words. This one gives `{{a, b}}`, for a struct around an array.
    BUNDLE_VALUE: ClassVar[str] = "{{{{{}}}}}"

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self.entry_point = entry_point(kernel)
        # Helper definitions that the body turned out to need.
        self.prelude: dict[str, None] = {}
        self.arrays: dict[Buffer, str] = {}

    # ---- What a dialect supplies

    @abstractmethod
    def signature(self) -> list[str]:
        """The lines before the body's brace. It names the global buffers and the parameters."""

    @abstractmethod
    def preamble(self) -> None:
        """Declares the shared buffers."""

    @abstractmethod
    def builtin(self, name: str) -> str: ...

    @abstractmethod
    def reinterpret(self, word: str, source: DType, result: DType) -> str:
        """A float's bits as the unsigned integer of its width, or the reverse."""

    @abstractmethod
    def widen_float(self, dtype: DType, bits: str) -> str: ...

    @abstractmethod
    def narrow_floats(self, dtype: DType, lanes: Sequence[str]) -> list[str]:
        """The words of these f32 lanes, converted."""

    @abstractmethod
    def count_bits(self, operator: str, word: str) -> str: ...

    def math(self, name: str, dtype: DType, *arguments: str) -> str:
        return f"{name}{'f' if dtype is float32 else ''}({', '.join(arguments)})"

    def address_space(self, buffer: Buffer) -> str:
        return ""

    # ---- Text

    def source(self) -> str:
        signature = self.signature()
        self.preamble()
        for builtin in self.kernel.builtins:
            self.define(builtin, [self.builtin(builtin.name)], builtin.name)
        for buffer in self.kernel.buffers("private"):
            self.declare_private(buffer)
        for variable in self.kernel.variables:
            self.known[variable] = self.declare(variable.type, variable.name)
        self.block(self.kernel.body)
        return "\n".join([*self.prelude, "", *signature, "{", *self.lines, "}", ""]).lstrip()

    # ---- Words

    def type_name(self, dtype: DType) -> str:
        return self.TYPE_NAMES[word_type(dtype)]

    def word_name(self, type: Type) -> str:
        """The type of each word of a value."""
        return self.type_name(type.dtype)

    def element_name(self, dtype: DType) -> str:
        """The type of an element in memory."""
        return {8: "unsigned char", 16: "unsigned short"}.get(dtype.bits) or self.type_name(dtype)

    def literal(self, value: Number, dtype: DType) -> str:
        if dtype is bool_:
            return "true" if value else "false"
        if dtype.is_float and not math.isfinite(value):
            bits = integer(dtype.bits, signed=False)
            return self.reinterpret(self.literal(dtype.encode(value), bits), bits, dtype)
        if dtype.is_signed and value == dtype.bounds[0]:  # C has no negative literals, only negation
            return f"({self.literal(value + 1, dtype)} - 1)"
        text = hex(int(value)) if dtype.kind == "unsigned" and value > 255 else repr(value)
        text += self.LITERAL_SUFFIXES.get(dtype, "")
        return f"({text})" if text.startswith("-") else text

    def words(self, value: ops.Value) -> list[str]:
        if not isinstance(value, ops.Constant):
            return self.known[value]
        dtype = value.type.dtype
        if not dtype.is_narrow:
            return [self.literal(value.value, dtype)] * value.type.lanes
        copies = min(value.type.lanes, lanes_per_word(dtype))
        bits = sum(dtype.encode(value.value) << lane * dtype.bits for lane in range(copies))
        return [self.literal(bits, uint32)] * word_count(value.type)

    def fields(self, value: ops.Value, bits: int) -> list[str]:
        words, used = self.words(value), min(32, 8 * value.type.nbytes)
        if bits >= used:
            return words
        return [
            f"({word} >> {shift})" if shift + bits == used else f"({word} >> {shift} & {(1 << bits) - 1:#x}u)"
            for word in words
            for shift in range(0, used, bits)
        ]

    def pack(self, pieces: Sequence[str], bits: int) -> list[str]:
        count = max(1, 32 // bits)
        return [
            " | ".join(
                f"{piece} << {at * bits}" if at else piece for at, piece in enumerate(pieces[start : start + count])
            )
            for start in range(0, len(pieces), count)
        ]

    def define(self, value: ops.Value, words: Iterable[str], hint: str = "") -> None:
        self.known[value] = [self.constant(self.word_name(value.type), word, hint) for word in words]

    def temporary(self, dtype: DType, expression: str, hint: str = "") -> str:
        return self.constant(self.type_name(dtype), expression, hint)

    def constant(self, kind: str, expression: str, hint: str = "") -> str:
        name = self.names.fresh(hint)
        self.line(f"const {kind} {name} = {expression};")
        return name

    def declare(self, type: Type, hint: str = "") -> list[str]:
        words = [self.names.fresh(hint) for _ in range(word_count(type))]
        self.line(f"{self.word_name(type)} {', '.join(words)};")
        return words

    def declare_private(self, buffer: Buffer) -> None:
        self.declare_array(buffer)

    def declare_array(self, buffer: Buffer, qualifier: str = "") -> None:
        self.arrays[buffer] = name = self.names.fresh(buffer.name)
        self.line(f"alignas({BUFFER_ALIGNMENT}) {qualifier}{self.element_name(buffer.dtype)} {name}[{buffer.size}];")

    def buffer_parameters(self) -> list[str]:
        """Names the global buffers, and gives their declarations."""
        declarations = []
        for buffer in self.kernel.buffers("global"):
            self.arrays[buffer] = name = self.names.fresh(buffer.name)
            qualifiers = ("" if buffer in self.kernel.written else "const ") + self.address_space(buffer)
            declarations.append(f"{qualifiers}{self.element_name(buffer.dtype)}* {name}")
        return declarations

    def scalar_parameters(self, owner: str = "") -> list[str]:
        """Likewise for the scalars, which are members of `owner` if there is one."""
        declarations = []
        for parameter in self.kernel.parameters:
            name = self.names.fresh(parameter.name)
            self.known[parameter] = [f"{owner}.{name}" if owner else name]
            declarations.append(f"{self.type_name(parameter.type.dtype)} {name}")
        return declarations

    def convert(self, word: str, dtype: DType) -> str:
        return f"({self.type_name(dtype)})({word})"

    # ---- Arithmetic

    def write_unary(self, operation: ops.Unary) -> None:
        name, dtype = operation.operator, operation.type.dtype

        def apply(word: str) -> str:
            if name in ("negate", "not"):
                return ("-" if name == "negate" else "!" if dtype is bool_ else "~") + word
            if name in ("popcount", "leading_zeros"):
                return self.count_bits(name, word)
            return self.math(_MATH.get(name, name), dtype, word)

        self.define(operation, map(apply, self.words(operation.operand)))

    def write_binary(self, operation: ops.Binary) -> None:
        pairs = zip(self.words(operation.left), self.words(operation.right), strict=True)
        self.define(operation, [self.binary(operation, left, right) for left, right in pairs])

    def binary(self, operation: ops.Binary, left: str, right: str) -> str:
        name, dtype = operation.operator, operation.type.dtype
        if name in ("minimum", "maximum"):
            keeps_left = f"{left} {'<' if name == 'minimum' else '>'} {right}"
            return f"{keeps_left}{f' || {left} != {left}' if dtype.is_float else ''} ? {left} : {right}"
        if name == "power":
            return self.math(_MATH[name], dtype, left, right)
        overflows = name == "shift_left" or (operation.wraps and name in ("add", "subtract", "multiply"))
        if dtype.is_signed and overflows:  # which C leaves undefined for signed types
            unsigned = self.type_name(integer(dtype.bits, signed=False))
            return self.convert(f"({unsigned}){left} {INFIX[name]} ({unsigned}){right}", dtype)
        return f"{left} {INFIX[name] * (2 if dtype is bool_ and name != 'xor' else 1)} {right}"

    def write_compare(self, operation: ops.Compare) -> None:
        pairs = zip(self.words(operation.left), self.words(operation.right), strict=True)
        self.define(operation, [f"{left} {INFIX[operation.relation]} {right}" for left, right in pairs])

    def write_select(self, operation: ops.Select) -> None:
        conditions = self.words(operation.condition)
        split = self.lanes if len(conditions) > 1 else self.words
        pairs = list(zip(split(operation.if_true), split(operation.if_false), strict=True))
        chosen = [
            f"({conditions[at % len(conditions)]} ? {first} : {second})" for at, (first, second) in enumerate(pairs)
        ]
        narrow = operation.type.dtype.is_narrow and len(conditions) > 1
        self.define(operation, self.pack(chosen, operation.type.dtype.bits) if narrow else chosen)

    def write_fma(self, operation: ops.Fma) -> None:
        triples = zip(*map(self.words, ops.operands(operation)), strict=True)
        self.define(operation, [self.math("fma", operation.type.dtype, *words) for words in triples])

    def write_cast(self, operation: ops.Cast) -> None:
        source, dtype, lanes = operation.operand.type.dtype, operation.type.dtype, self.lanes(operation.operand)
        if dtype.is_narrow and dtype.is_float:
            words = self.narrow_floats(dtype, lanes)
        elif dtype.is_narrow:
            words = self.pack([f"((unsigned){lane} & {(1 << dtype.bits) - 1:#x}u)" for lane in lanes], dtype.bits)
        elif source.is_narrow and source.is_float:
            words = [self.widen_float(source, lane) for lane in lanes]
        elif source.is_narrow and source.is_signed:
            words = [self.convert(f"({'signed char' if source.bits == 8 else 'short'}){lane}", dtype) for lane in lanes]
        else:
            words = [self.convert(lane, dtype) for lane in lanes]
        self.define(operation, words)

    def write_bitcast(self, operation: ops.Bitcast) -> None:
        source, dtype = word_type(operation.operand.type.dtype), word_type(operation.type.dtype)
        words = self.words(operation.operand)
        if source is dtype:
            self.known[operation] = words
            return
        raw, wanted = integer(source.bits, signed=False), integer(dtype.bits, signed=False)
        words = [self.reinterpret(word, source, raw) if source.is_float else self.convert(word, raw) for word in words]
        if raw.bits > wanted.bits:
            words = [self.convert(f"{word} >> {shift}", uint32) for word in words for shift in (0, 32)]
        elif raw.bits < wanted.bits:
            halves = zip(words[::2], words[1::2], strict=True)
            words = [f"({low} | {self.convert(high, uint64)} << 32)" for low, high in halves]
        self.define(
            operation,
            [self.reinterpret(word, wanted, dtype) if dtype.is_float else self.convert(word, dtype) for word in words],
        )

    def write_packed_dot(self, operation: ops.PackedDot) -> None:
        def bytes_of(value: ops.Value, signed: bool) -> list[str]:
            return [f"(signed char){piece}" if signed else f"(int){piece}" for piece in self.fields(value, 8)]

        left, right = bytes_of(operation.left, operation.left_signed), bytes_of(operation.right, operation.right_signed)
        products = " + ".join(f"{first} * {second}" for first, second in zip(left, right, strict=True))
        total = f"(unsigned){self.word(operation.addend)} + (unsigned)({products})"
        self.define(operation, [self.convert(total, operation.type.dtype)])

    # ---- Variables and memory

    def write_assign(self, operation: ops.Assign) -> None:
        for name, word in zip(self.known[operation.variable], self.words(operation.value), strict=True):
            self.line(f"{name} = {word};")

    def pointer(self, buffer: Buffer, index: ops.Value) -> str:
        return f"{self.arrays[buffer]} + {self.word(index)}"

    def access(self, buffer: Buffer, index: ops.Value, type: Type) -> tuple[str, str]:
        """The type that moves `type` in one access, and the place in memory as that type."""
        if type.lanes == 1:
            return self.element_name(type.dtype), f"{self.arrays[buffer]}[{self.word(index)}]"
        count = word_count(type)
        name = self.bundle(integer(8 * type.nbytes, signed=False) if count == 1 else word_type(type.dtype), count)
        return name, f"*({self.address_space(buffer)}{name}*)({self.pointer(buffer, index)})"

    def bundle(self, dtype: DType, count: int) -> str:
        """A type of `count` words that may lie over elements of any type. One word is a plain scalar."""
        if count == 1:
            return self.element_name(dtype)
        self.prelude["template <typename T, int N> struct alignas(sizeof(T) * N) Words { T at[N]; };"] = None
        return f"Words<{self.type_name(dtype)}, {count}>"

    def unbundle(self, value: ops.Value, bundle: str) -> None:
        self.known[value] = [f"{bundle}.at[{word}]" for word in range(word_count(value.type))]

    def write_load(self, operation: ops.Load) -> None:
        kind, place = self.access(operation.buffer, operation.index, operation.type)
        count, guard = word_count(operation.type), operation.guard and self.word(operation.guard)
        if count == 1:
            self.define(operation, [f"{guard} ? {place} : 0" if guard else place])
            return
        name = self.names.fresh()
        self.line(
            f"{kind} {name} = {{}}; if ({guard}) {name} = {place};" if guard else f"const {kind} {name} = {place};"
        )
        self.unbundle(operation, name)

    def write_store(self, operation: ops.Store) -> None:
        kind, place = self.access(operation.buffer, operation.index, operation.value.type)
        words = self.words(operation.value)
        value = words[0] if len(words) == 1 else kind + self.BUNDLE_VALUE.format(", ".join(words))
        self.line(f"{f'if ({self.word(operation.guard)}) ' if operation.guard else ''}{place} = {value};")

    # ---- Control flow

    def write_if(self, operation: ops.If) -> None:
        self.branch(f"({self.word(operation.condition)})", operation)

    def write_for(self, operation: ops.For) -> None:
        index = self.names.fresh("index")
        self.known[operation.index] = [index]
        start = f"{self.type_name(operation.index.type.dtype)} {index} = {self.word(operation.start)}"
        with self.braces(f"for ({start}; {index} < {self.word(operation.stop)}; {index} += {operation.step})"):
            self.block(operation.body)

    def write_loop(self, operation: ops.Loop) -> None:
        with self.braces("while (true)"):
            self.block(operation.body)


class ClangWriter(Writer):
    """For the dialects that clang compiles, which reorders accesses of different types unless told not to."""

    BUNDLE_VALUE = "{{{}}}"

    @abstractmethod
    def vector_name(self, dtype: DType, count: int) -> str: ...

    def bundle(self, dtype: DType, count: int) -> str:
        kind = self.element_name(dtype) if count == 1 else self.vector_name(dtype, count)
        name = f"any_{dtype}x{count}"
        self.prelude[f"typedef {kind} __attribute__((may_alias)) {name};"] = None
        return name

    def unbundle(self, value: ops.Value, bundle: str) -> None:
        """Into scalars, because clang's bit cast of a vector's element silently reads the first."""
        self.define(value, [f"{bundle}[{word}]" for word in range(word_count(value.type))])


def string_literal(text: str) -> str:
    """Any text as a C string, with everything that could mean something spelled as a number."""
    safe = re.compile(r"[\w %.,:=\[\]()+-]", re.ASCII)
    return '"' + "".join(chr(byte) if safe.match(chr(byte)) else f"\\{byte:03o}" for byte in text.encode()) + '"'
