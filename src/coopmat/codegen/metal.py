"""The Metal Shading Language, with simdgroup matrices. Only Apple's tools can compile it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from coopmat import ir
from coopmat.codegen import c_family
from coopmat.codegen.code import Code
from coopmat.dtypes import DType, bfloat16, bool_, float16, float32, int32, int64, uint32, uint64
from coopmat.errors import TargetLimitError
from coopmat.ir import Buffer, Type, ops

MAX_BUFFERS = 31

# Fast math, which is the default, assumes that there is no NaN or infinity and reorders sums.
_HEADER = """\
#include <metal_stdlib>
using namespace metal;

#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#elif !defined(FAST_MATH_IS_OFF)
#error "compile this kernel as Metal 3.2 or later, or with -fno-fast-math -DFAST_MATH_IS_OFF"
#endif"""
_SPACES = {"global": "device ", "shared": "threadgroup ", "private": "thread "}
_FLOATS = {float16: "half", bfloat16: "bfloat", float32: "float"}
_POSITIONS = (
    "uint3 workgroup [[threadgroup_position_in_grid]]",
    "uint subgroup [[simdgroup_index_in_threadgroup]]",
    "uint lane [[thread_index_in_simdgroup]]",
)
_EXACT = ("fabs", "floor", "ceil", "trunc", "rint", "fma")
_ORDER = "memory_order_relaxed"
_ALL_MEMORY = "mem_flags::mem_device | mem_flags::mem_threadgroup"
_NEEDS_FENCES = """\
#if __METAL_VERSION__ < 320
#error "atomics that acquire or release need Metal 3.2"
#endif"""


def generate(kernel: ir.Kernel) -> Code:
    writer = MetalWriter(kernel)
    return Code(kernel, writer.entry_point, writer.source())


class MetalWriter(c_family.ClangWriter):
    TYPE_NAMES: ClassVar[dict[DType, str]] = {
        bool_: "bool", int32: "int", uint32: "uint", int64: "long", uint64: "ulong", float32: "float",
    }  # fmt: skip
    LITERAL_SUFFIXES: ClassVar[dict[DType, str]] = {uint32: "u", int64: "L", uint64: "uL", float32: "f"}

    def signature(self) -> list[str]:
        """The buffers are numbered from 0, and the scalars follow them as one more."""
        self.prelude[_HEADER] = None
        bound = self.buffer_parameters()
        if members := self.scalar_parameters("scalars"):
            self.prelude["".join(["\nstruct Scalars {\n", *(f"  {member};\n" for member in members), "};"])] = None
            bound.append("constant Scalars& scalars")
        if len(bound) > MAX_BUFFERS:
            raise TargetLimitError(f"a Metal kernel takes at most {MAX_BUFFERS - 1} arrays, not {len(bound) - 1}")
        parameters = [*(f"{each} [[buffer({number})]]" for number, each in enumerate(bound)), *_POSITIONS]
        return [
            f"[[max_total_threads_per_threadgroup({self.kernel.geometry.threads})]]",
            f"kernel void {self.entry_point}(",
            ",\n".join(f"    {each}" for each in parameters) + ")",
        ]

    def preamble(self) -> None:
        for buffer in self.kernel.buffers("shared"):
            self.declare_array(buffer, self.address_space(buffer))

    def builtin(self, name: str) -> str:
        if name == "thread":  # from the other two, since Metal does not promise how it fills a simdgroup
            return f"subgroup * {self.kernel.target.subgroup_size} + lane"
        return name.replace("_", ".")

    def address_space(self, buffer: Buffer) -> str:
        # Without this, a fence does not carry an array's contents to other threadgroups.
        coherent = self.kernel.has_ordered_atomics and buffer.space == "global"
        return ("coherent(device) " if coherent else "") + _SPACES[buffer.space]

    def vector_name(self, dtype: DType, count: int) -> str:
        return f"{self.type_name(dtype)}{count}"

    def word_name(self, type: Type) -> str:
        return f"simdgroup_{_FLOATS[type.dtype]}8x8" if type.fragment else super().word_name(type)

    # ---- Arithmetic

    def reinterpret(self, word: str, source: DType, result: DType) -> str:
        return f"as_type<{self.type_name(result)}>({word})"

    def as_float(self, dtype: DType, word: str) -> str:
        return f"as_type<{_FLOATS[dtype]}>((ushort){word})" if dtype.is_narrow else word

    def widen_float(self, dtype: DType, bits: str) -> str:
        return f"(float){self.as_float(dtype, bits)}"

    def narrow_floats(self, dtype: DType, lanes: Sequence[str]) -> list[str]:
        return self.pack([f"(uint)as_type<ushort>(({_FLOATS[dtype]}){lane})" for lane in lanes], dtype.bits)

    def count_bits(self, operator: str, word: str) -> str:
        return f"{'popcount' if operator == 'popcount' else 'clz'}({word})"

    def math(self, name: str, dtype: DType, *arguments: str) -> str:
        return f"{'' if name in _EXACT else 'precise::'}{name}({', '.join(arguments)})"

    def write_atomic(self, operation: ops.Atomic) -> None:
        """Metal's own are relaxed, so any other order takes fences."""
        if operation.order != "relaxed":
            self.prelude[_NEEDS_FENCES] = None
        scope = "device" if operation.buffer.space == "global" else "threadgroup"
        fence = f"atomic_thread_fence({_ALL_MEMORY}, memory_order_seq_cst, thread_scope_{scope});"
        if operation.releases:
            self.line(fence)
        if operation.type.dtype.is_narrow:
            self._exchange_half(operation)
        else:
            self._update_word(operation)
        if operation.acquires:
            self.line(fence)

    def _exchange_half(self, operation: ops.Atomic) -> None:
        """By way of the word that holds it, again and again while only the other half changes."""
        assert operation.expected is not None
        buffer, index, expected = operation.buffer, self.word(operation.index), self.word(operation.expected)
        pointer = f"({self.address_space(buffer)}atomic_uint*){self.arrays[buffer]} + ({index} >> 1)"
        shift = self.temporary(uint32, f"(uint)({index} & 1) * 16")
        (word,) = self.declare(Type(uint32))
        old, new = f"({word} >> {shift} & 0xffffu)", f"{word} ^ ({expected} ^ {self.word(operation.value)}) << {shift}"
        stores = f"atomic_compare_exchange_weak_explicit({pointer}, &{word}, {new}, {_ORDER}, {_ORDER})"
        self.line(f"{word} = atomic_load_explicit({pointer}, {_ORDER});")
        self.line(f"while ({old} == {expected} && !{stores}) {{}}")
        self.define(operation, [old])

    def _update_word(self, operation: ops.Atomic) -> None:
        dtype, buffer, value = operation.type.dtype, operation.buffer, self.word(operation.value)
        # Metal 3 has atomic floats in device memory only.
        held = uint32 if dtype is float32 and buffer.space == "shared" else dtype
        pointer = (
            f"({self.address_space(buffer)}atomic_{self.type_name(held)}*)({self.pointer(buffer, operation.index)})"
        )
        if operation.expected is None and held is dtype:
            name = "exchange" if operation.operator == "exchange" else f"fetch_{operation.operator[:3]}"
            self.define(operation, [f"atomic_{name}_explicit({pointer}, {value}, {_ORDER})"])
            return
        (old,) = self.declare(Type(held))

        def fails_to_store(new: str) -> str:
            return f"!atomic_compare_exchange_weak_explicit({pointer}, &{old}, {new}, {_ORDER}, {_ORDER})"

        if operation.expected is None:
            number = self.reinterpret(old, held, dtype)
            self.line(f"{old} = atomic_load_explicit({pointer}, {_ORDER});")
            self.line(f"while ({fails_to_store(self.reinterpret(f'{number} + {value}', dtype, held))}) {{}}")
            self.define(operation, [number])
        else:  # Metal's only compare-and-exchange is the weak one, which may fail for no reason
            self.line(f"{old} = {self.word(operation.expected)};")
            self.line(f"while ({fails_to_store(value)} && {old} == {self.word(operation.expected)}) {{}}")
            self.known[operation] = [old]

    # ---- Subgroups and barriers

    def write_barrier(self, operation: ops.Barrier) -> None:
        group = "simdgroup" if operation.scope == "subgroup" else "threadgroup"
        self.line(f"{group}_barrier({_ALL_MEMORY});")

    def write_shuffle(self, operation: ops.Shuffle) -> None:
        lane, name = self.word(operation.lane), "broadcast" if operation.mode == "broadcast" else "shuffle"
        if operation.mode == "xor":  # simd_shuffle_xor needs the same mask in every lane
            name, lane = ("shuffle_xor", lane) if isinstance(operation.lane, ops.Constant) else (name, f"lane ^ {lane}")
        self.define(operation, [f"simd_{name}({self.word(operation.value)}, (ushort)({lane}))"])

    def write_subgroup_reduce(self, operation: ops.SubgroupReduce) -> None:
        name = "sum" if operation.operator == "add" else operation.operator[:3]
        self.define(operation, [f"simd_{name}({self.word(operation.value)})"])

    def write_ballot(self, operation: ops.Ballot) -> None:
        self.define(operation, [f"(uint)(simd_vote::vote_t)simd_ballot({self.word(operation.condition)})"])

    # ---- Simdgroup matrices

    def write_matrix_fill(self, operation: ops.MatrixFill) -> None:
        dtype = operation.type.dtype
        element = self.as_float(dtype, self.word(operation.value))
        self.define(operation, [f"make_filled_simdgroup_matrix<{_FLOATS[dtype]}, 8, 8>({element})"])

    def tile(self, operation: ops.MatrixLoad | ops.MatrixStore) -> str:
        """Where a matrix lies in memory. Metal's are row-major unless it is told to transpose."""
        buffer = operation.buffer
        qualifiers = ("const " if isinstance(operation, ops.MatrixLoad) else "") + self.address_space(buffer)
        pointer = f"({qualifiers}{_FLOATS[buffer.dtype]}*)({self.pointer(buffer, operation.index)})"
        return f"{pointer}, {self.word(operation.pitch)}, ulong2(0), {self.literal(operation.column_major, bool_)}"

    def write_matrix_load(self, operation: ops.MatrixLoad) -> None:
        self.known[operation] = self.declare(operation.type)
        self.line(f"simdgroup_load({self.word(operation)}, {self.tile(operation)});")

    def write_matrix_store(self, operation: ops.MatrixStore) -> None:
        self.line(f"simdgroup_store({self.word(operation.value)}, {self.tile(operation)});")

    def write_matrix_mul_add(self, operation: ops.MatrixMulAdd) -> None:
        self.known[operation] = self.declare(operation.type)
        matrices = (operation, operation.a, operation.b, operation.c)
        self.line(f"simdgroup_multiply_accumulate({', '.join(map(self.word, matrices))});")
