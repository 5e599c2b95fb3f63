"""HIP for AMD's GPUs. It uses only clang's builtins, so it builds with hipcc or with no ROCm at all."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat import ir
from coopmat.codegen import c_family
from coopmat.codegen.code import Code
from coopmat.codegen.listing import word_type
from coopmat.dtypes import DType, bfloat16, float16, float32, int8, int32, int64, uint16, uint32, uint64
from coopmat.errors import TargetLimitError
from coopmat.ir import ops
from coopmat.targets import amd

_HEADER = """\
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__{family}__)
#error "this kernel was written for {name}"
#endif
#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#endif"""
# By generation and operand type: the builtin, and the element type in which it takes A and B.
_PRODUCTS = {
    ("cdna2", float16): ("mfma_f32_16x16x16f16", float16),
    ("cdna2", bfloat16): ("mfma_f32_16x16x16bf16_1k", bfloat16),
    ("cdna2", int8): ("mfma_i32_16x16x16i8", int32),
    ("cdna3", float16): ("mfma_f32_16x16x16f16", float16),
    ("cdna3", bfloat16): ("mfma_f32_16x16x16bf16_1k", bfloat16),
    ("cdna3", int8): ("mfma_i32_16x16x32_i8", int64),
    ("rdna3", float16): ("wmma_f32_16x16x16_f16_w32", float16),
    ("rdna3", bfloat16): ("wmma_f32_16x16x16_bf16_w32", bfloat16),
    ("rdna3", int8): ("wmma_i32_16x16x16_iu8_w32", int32),
    ("rdna4", float16): ("wmma_f32_16x16x16_f16_w32_gfx12", float16),
    ("rdna4", bfloat16): ("wmma_f32_16x16x16_bf16_w32_gfx12", bfloat16),
    ("rdna4", int8): ("wmma_i32_16x16x16_iu8_w32_gfx12", int32),
}
_ESTIMATES = {
    "fast_exp2": "exp2f", "fast_log2": "logf", "fast_reciprocal": "rcpf", "fast_rsqrt": "rsqf", "fast_sqrt": "sqrtf",
}  # fmt: skip
_HALF_NAMES = {float16: "_Float16", bfloat16: "short"}


def generate(kernel: ir.Kernel) -> Code:
    writer = HipWriter(kernel)
    return Code(kernel, writer.entry_point, writer.source())


class HipWriter(c_family.ClangWriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        name = kernel.target.name
        if name not in amd.ARCHITECTURES:
            raise TargetLimitError(f"HIP code is written for {', '.join(amd.ARCHITECTURES)}, not for {name}")
        self.architecture = amd.ARCHITECTURES[name]
        self.lanes_in_wave = kernel.target.subgroup_size
        self.prelude[_HEADER.format(name=name, family=self.architecture.family)] = None

    def signature(self) -> list[str]:
        """The parameters are the buffers' addresses, and then the scalars."""
        threads = self.kernel.geometry.threads
        listed = ",\n".join(f"    {each}" for each in (*self.buffer_parameters(), *self.scalar_parameters()))
        bounds = f"__attribute__((amdgpu_flat_work_group_size({threads}, {threads})))"
        return [f'extern "C" __global__ {bounds} void {self.entry_point}(', f"{listed})"]

    def preamble(self) -> None:
        self.line(f"(void)__builtin_amdgcn_ballot_w{self.lanes_in_wave}(true);  // refuses any other wavefront size")
        for buffer in self.kernel.buffers("shared"):
            self.declare_array(buffer, "__shared__ ")

    def builtin(self, name: str) -> str:
        thread = "__builtin_amdgcn_workitem_id_x()"
        if name == "subgroup":  # read from one lane, so that it and what follows from it stay in scalar registers
            return f"__builtin_amdgcn_readfirstlane({thread} / {self.lanes_in_wave})"
        if name == "lane":
            return f"{thread} % {self.lanes_in_wave}"
        return thread if name == "thread" else f"__builtin_amdgcn_workgroup_id_{name[-1]}()"

    def vector_name(self, dtype: DType, count: int) -> str:
        element = _HALF_NAMES.get(dtype) or self.type_name(dtype)
        if count == 1:
            return element
        self.prelude[f"typedef {element} {dtype}x{count} __attribute__((ext_vector_type({count})));"] = None
        return f"{dtype}x{count}"

    # ---- Arithmetic

    def reinterpret(self, word: str, source: DType, result: DType) -> str:
        return word if source is result else f"__builtin_bit_cast({self.type_name(result)}, {word})"

    def widen_float(self, dtype: DType, bits: str) -> str:
        return f"(float)__builtin_bit_cast(_Float16, ({self.element_name(uint16)}){bits})"

    def narrow_floats(self, dtype: DType, lanes: Sequence[str]) -> list[str]:
        bits = self.element_name(uint16)
        return self.pack([f"(unsigned)__builtin_bit_cast({bits}, (_Float16){lane})" for lane in lanes], dtype.bits)

    def count_bits(self, operator: str, word: str) -> str:
        return f"__builtin_popcount({word})" if operator == "popcount" else f"{word} ? __builtin_clz({word}) : 32"

    def math(self, name: str, dtype: DType, *arguments: str) -> str:
        if name in _ESTIMATES:
            return f"__builtin_amdgcn_{_ESTIMATES[name]}({arguments[0]})"
        if name == "rsqrt":
            return f"1 / {self.math('sqrt', dtype, *arguments)}"
        return f"__builtin_{super().math(name, dtype, *arguments)}"

    def write_atomic(self, operation: ops.Atomic) -> None:
        pointer, value = self.pointer(operation.buffer, operation.index), self.word(operation.value)
        order = f"__ATOMIC_{operation.order.upper()}"
        scope = f"__HIP_MEMORY_SCOPE_{'AGENT' if operation.buffer.space == 'global' else 'WORKGROUP'}"
        if operation.expected is None:
            name = "exchange" if operation.operator == "exchange" else f"fetch_{operation.operator[:3]}"
            self.define(operation, [f"__hip_atomic_{name}({pointer}, {value}, {order}, {scope})"])
            return
        old, failure = self.names.fresh(), f"__ATOMIC_{'ACQUIRE' if operation.acquires else 'RELAXED'}"
        self.line(f"{self.element_name(operation.type.dtype)} {old} = {self.word(operation.expected)};")
        self.line(f"__hip_atomic_compare_exchange_strong({pointer}, &{old}, {value}, {order}, {failure}, {scope});")
        self.define(operation, [old])

    # ---- Subgroups and barriers

    def write_barrier(self, operation: ops.Barrier) -> None:
        scope, barrier = ("wavefront", "wave") if operation.scope == "subgroup" else ("workgroup", "s")
        self.line(f'__builtin_amdgcn_fence(__ATOMIC_RELEASE, "{scope}");')
        self.line(f"__builtin_amdgcn_{barrier}_barrier();")
        self.line(f'__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{scope}");')

    def shuffled(self, word: str, dtype: DType, mode: str, lane: str) -> str:
        bits = self.reinterpret(word, dtype, int32)
        if mode == "broadcast":
            return self.reinterpret(f"__builtin_amdgcn_readlane({bits}, {lane})", int32, dtype)
        source = f"({self.builtin('lane')} ^ {lane})" if mode == "xor" else lane
        return self.reinterpret(f"__builtin_amdgcn_ds_bpermute({source} * 4, {bits})", int32, dtype)

    def write_shuffle(self, operation: ops.Shuffle) -> None:
        value, lane = self.word(operation.value), self.word(operation.lane)
        self.define(operation, [self.shuffled(value, operation.type.dtype, operation.mode, lane)])

    def write_subgroup_reduce(self, operation: ops.SubgroupReduce) -> None:
        dtype, total = operation.type.dtype, self.word(operation.value)
        step = ops.Binary(operation.type, operation.operator, operation.value, operation.value)
        for bit in range(self.lanes_in_wave.bit_length() - 1):
            other = self.temporary(dtype, self.shuffled(total, dtype, "xor", str(1 << bit)))
            total = self.temporary(dtype, self.binary(step, total, other))
        self.known[operation] = [total]

    def write_ballot(self, operation: ops.Ballot) -> None:
        votes = self.temporary(
            uint64, f"__builtin_amdgcn_ballot_w{self.lanes_in_wave}({self.word(operation.condition)})"
        )
        self.define(operation, [self.convert(f"{votes} >> {at}", uint32) for at in range(0, self.lanes_in_wave, 32)])

    # ---- WMMA and MFMA

    def operand(self, value: ops.Value, dtype: DType) -> str:
        """The value's bits as a vector of `dtype`."""
        words, own = self.words(value), word_type(value.type.dtype)
        vector = f"{self.vector_name(own, len(words))}{{{', '.join(words)}}}" if len(words) > 1 else words[0]
        wanted = self.vector_name(dtype, value.type.nbytes // dtype.itemsize)
        return vector if own is dtype else f"__builtin_bit_cast({wanted}, ({vector}))"

    def write_lane_mul_add(self, operation: ops.LaneMulAdd) -> None:
        dtype, lanes = operation.type.dtype, operation.type.lanes
        name, element = _PRODUCTS[self.architecture.generation, operation.config.a_dtype]
        a, b, c = (
            self.operand(operation.a, element),
            self.operand(operation.b, element),
            self.operand(operation.c, dtype),
        )
        if name.startswith("mfma"):
            arguments = f"{a}, {b}, {c}, 0, 0, 0"  # no lane broadcasts its operands
        else:
            arguments = f"{a}, {b}, {c}" if dtype is float32 else f"true, {a}, true, {b}, {c}, false"  # signed; wraps
        self.unbundle(operation, self.constant(self.vector_name(dtype, lanes), f"__builtin_amdgcn_{name}({arguments})"))
