"""The CUDA dialect, as far as one thread is concerned."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat import ir
from coopmat.codegen import c_family
from coopmat.codegen.c_family import string_literal
from coopmat.codegen.listing import word_type
from coopmat.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, int64, tfloat32, uint32, uint64
from coopmat.ir import Buffer, Mbarriers, TensorMap, Type, ops
from coopmat.ir.types import UINT32
from coopmat.targets import nvidia

# A constraint letter, and the C expression that it applies to.
Operand = tuple[str, str]

_CONSTRAINTS = {int32: "r", uint32: "r", int64: "l", uint64: "l", float32: "f", float64: "d"}
_REINTERPRET = {
    (float32, uint32): "__float_as_uint({})",
    (uint32, float32): "__uint_as_float({})",
    (float64, uint64): "(unsigned long long)__double_as_longlong({})",
    (uint64, float64): "__longlong_as_double((long long){})",
}
_ATOMICS = {
    "add": "add", "minimum": "min", "maximum": "max", "and": "and", "or": "or", "xor": "xor",
    "exchange": "exch", "compare_exchange": "cas",
}  # fmt: skip
_ESTIMATES = {
    "fast_exp2": "ex2.approx.ftz", "fast_log2": "lg2.approx.ftz", "fast_reciprocal": "rcp.approx.ftz",
    "fast_rsqrt": "rsqrt.approx.ftz", "fast_sqrt": "sqrt.approx.ftz", "fast_tanh": "tanh.approx",
}  # fmt: skip
_FORMATS = {int32: "%d", uint32: "%u", int64: "%lld", uint64: "%llu", float32: "%.9g", float64: "%.17g", bool_: "%s"}
_MAX_PRINT_ARGUMENTS = 32
# For lop3, the truth tables of `x & y | z` and `x & y ^ z`.
_MASK_TABLES = {"or": 0xEA, "xor": 0x6A}
# Before Hopper, fma is bf16's only arithmetic. The constants are pairs of 1, -1 and -0.
_AS_FMA = {
    "add": ("{0}", "0x3f803f80u", "{1}"), "sub": ("{1}", "0xbf80bf80u", "{0}"), "mul": ("{0}", "{1}", "0x80008000u"),
}  # fmt: skip
# Loads of weights that never change. Whole lines of codes are read once, so they are kept out of the L1. Factors are
# read a few bytes at a time, and a pipelined loop waits far less for them on the read-only path.
_STREAMING, _READ_ONLY = "L1::no_allocate.v4.u32", {2: "nc.u16", 4: "nc.b32", 8: "nc.v2.b32"}


def ptx_type(dtype: DType) -> str:
    return f"s{dtype.bits}" if dtype.is_signed else dtype.short_name


def _masked_by_constants(operation: ops.Binary) -> ops.Binary | None:
    """Its left operand, if it is of the form `(x & constant) op constant`. ptxas would make two instructions of it."""
    inner = operation.left
    if isinstance(inner, ops.Binary) and inner.operator == "and":
        return inner if isinstance(inner.right, ops.Constant) and isinstance(operation.right, ops.Constant) else None
    return None


def _operands_of(operator: str, value: ops.Value, depth: int = 5) -> list[ops.Value]:
    """The terms of a sum, or the factors of a product, looking only so deep."""
    if not (depth and isinstance(value, ops.Binary) and value.operator == operator):
        return [value]
    return [part for each in (value.left, value.right) for part in _operands_of(operator, each, depth - 1)]


class ScalarWriter(c_family.Writer):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self.version = nvidia.version(kernel.target.name)
        self.maps: dict[TensorMap, str] = {}

    def signature(self) -> list[str]:
        """The parameters are the tensor maps, the buffers' addresses, and then the scalars."""
        kernel, geometry, parameters = self.kernel, self.kernel.geometry, []
        for tensor_map in kernel.tensor_maps:
            self.prelude["struct alignas(128) TensorMap { unsigned long long opaque[16]; };"] = None
            self.maps[tensor_map] = name = self.names.fresh(f"{tensor_map.buffer.name}_map")
            parameters.append(f"const __grid_constant__ TensorMap {name}")
        parameters += [*self.buffer_parameters(), *self.scalar_parameters()]
        # setmaxnreg is ignored unless the number of registers at entry is bounded.
        reallocates = any(isinstance(each, ops.SetRegisters) for each in kernel.operations)
        occupancy = geometry.occupancy or int(reallocates)
        attributes = f"__launch_bounds__({geometry.threads}{f', {occupancy}' if occupancy else ''})"
        attributes += f" __cluster_dims__({geometry.cluster}, 1, 1)" if geometry.cluster > 1 else ""
        listed = ",\n".join(f"    {each}" for each in parameters)
        return [f'extern "C" __global__ void {attributes} {self.entry_point}(', f"{listed})"]

    def preamble(self) -> None:
        if self.kernel.shared_bytes:
            self.line("extern __shared__ __align__(1024) unsigned char shared[];")
            self.line("const unsigned shared_address = (unsigned)__cvta_generic_to_shared(shared);")
        for buffer in self.kernel.buffers("shared"):
            self.arrays[buffer] = name = self.names.fresh(buffer.name)
            kind = self.element_name(buffer.dtype)
            self.line(f"{kind}* const {name} = ({kind}*)(shared + {self.kernel.shared_offsets[buffer]});")

    def builtin(self, name: str) -> str:
        if name == "subgroup":
            # Through a shuffle the compiler knows that it is uniform, and so are roles and descriptors.
            whole = self.kernel.geometry.threads % self.kernel.target.subgroup_size == 0
            return "__shfl_sync(~0u, threadIdx.x / 32, 0)" if whole else "threadIdx.x / 32"
        return {"thread": "threadIdx.x", "lane": "threadIdx.x % 32"}.get(name) or f"blockIdx.{name[-1]}"

    # ---- Inline PTX

    def asm(
        self, text: str, inputs: Sequence[Operand] = (), outputs: Sequence[Operand] = (), *, memory: bool = True
    ) -> None:
        """An instruction that stays in order with the others. `text` numbers the outputs first."""
        sections = [", ".join(f'"{letter}"({word})' for letter, word in each) for each in (outputs, inputs)]
        clobber = ' : "memory"' if memory else ""
        self.line(f'asm volatile("{text}" : {sections[0]} : {sections[1]}{clobber});')

    def instruction(self, text: str, result: DType, *inputs: Operand) -> str:
        """A pure instruction with one result, `%0`."""
        name = self.names.fresh()
        listed = ", ".join(f'"{letter}"({word})' for letter, word in inputs)
        self.line(f'{self.type_name(result)} {name}; asm("{text}" : "={_CONSTRAINTS[result]}"({name}) : {listed});')
        return name

    def operands(self, value: ops.Value) -> list[Operand]:
        return [(_CONSTRAINTS[word_type(value.type.dtype)], word) for word in self.words(value)]

    def results(self, value: ops.Value) -> list[Operand]:
        self.known[value] = self.declare(value.type)
        return [(f"={letter}", word) for letter, word in self.operands(value)]

    def shared_address(self, item: Buffer | Mbarriers, index: ops.Value) -> Operand:
        size = item.dtype.itemsize if isinstance(item, Buffer) else 8
        return "r", f"shared_address + {self.kernel.shared_offsets[item]} + (unsigned){self.word(index)} * {size}"

    def stage_address(self, buffer: Buffer, index: ops.Value) -> Operand:
        """The same, for an access that comes between `mma`s, where each instruction counts.

        It comes in two parts, of which a loop moves one. If NVVM could see into them, it would scale their sum afresh.
        """
        terms, size = _operands_of("add", index), buffer.dtype.itemsize
        moving = [each for each in terms if any(isinstance(part, ops.Read) for part in _operands_of("multiply", each))]
        fixed = [each for each in terms if each not in moving and not isinstance(each, ops.Constant)]
        if not moving or not fixed or self.kernel.tensor_maps:  # NVVM would unroll TMA's loops, and some would spill
            return self.shared_address(buffer, index)
        self.prelude['__device__ unsigned unseen(unsigned x) { asm("" : "+r"(x)); return x; }'] = None
        first, second = (" + ".join(f"(unsigned){self.word(each)}" for each in part) for part in (fixed, moving))
        offset = self.kernel.shared_offsets[buffer]
        offset += size * sum(int(each.value) for each in terms if isinstance(each, ops.Constant))
        return "r", f"unseen(shared_address + ({first}) * {size}) + unseen(({second}) * {size}) + {offset}"

    def in_chunks(self, index: ops.Value, dtype: DType) -> str:
        """An element's offset in the 16-byte units of a matrix descriptor."""
        shift = (16 // dtype.itemsize).bit_length() - 1
        if isinstance(index, ops.Binary) and index.operator == "add" and isinstance(index.right, ops.Constant):
            return f"(unsigned)({self.word(index.left)} >> {shift}) + {int(index.right.value) >> shift}"
        return f"(unsigned)({self.word(index)} >> {shift})"

    # ---- Arithmetic

    def reinterpret(self, word: str, source: DType, result: DType) -> str:
        return _REINTERPRET[source, result].format(word)

    def widen_float(self, dtype: DType, bits: str) -> str:
        if dtype is bfloat16:
            return f"__uint_as_float({bits} << 16)"
        if dtype is not float16:
            bits = self.instruction(f"cvt.rn.f16x2.{dtype}x2 %0, %1;", uint32, ("h", f"(unsigned short){bits}"))
        return self.instruction("cvt.f32.f16 %0, %1;", float32, ("h", f"(unsigned short){bits}"))

    def write_cast(self, operation: ops.Cast) -> None:
        source = operation.operand.type
        if not (source.dtype.is_float and source.dtype.bits == 8 and source.lanes > 1):
            super().write_cast(operation)
            return
        text = f"cvt.rn.f16x2.{source.dtype}x2 %0, %1;"
        pairs = [
            self.instruction(text, uint32, ("h", f"(unsigned short){each}"))
            for each in self.fields(operation.operand, 16)
        ]
        self.define(operation, [self.widen_float(float16, f"({pair} >> {bit})") for pair in pairs for bit in (0, 16)])

    def narrow_floats(self, dtype: DType, lanes: Sequence[str]) -> list[str]:
        def to_half_word(instruction: str, *inputs: str) -> str:
            return self._half_word(instruction, *(("f", each) for each in inputs))

        if dtype is tfloat32:
            # The instruction leaves the low bits unspecified, and may turn a NaN's payload into an infinity's.
            rounded = [self.instruction("cvt.rna.tf32.f32 %0, %1;", uint32, ("f", lane)) for lane in lanes]
            return [
                f"{lane} == {lane} ? {bits} & 0xffffe000u : 0x7fc00000u"
                for lane, bits in zip(lanes, rounded, strict=True)
            ]
        if dtype.bits == 16 and (len(lanes) == 1 or self.version < 80):
            return self.pack([to_half_word(f"cvt.rn.{dtype}.f32 t, %1", lane) for lane in lanes], 16)
        pairs = list(zip(lanes[1::2] or ["0.0f"], lanes[::2], strict=True))
        if dtype.bits == 8:
            return self.pack([to_half_word(f"cvt.rn.satfinite.{dtype}x2.f32 t, %1, %2", *pair) for pair in pairs], 16)
        return [
            self.instruction(f"cvt.rn.{dtype}x2.f32 %0, %1, %2;", uint32, ("f", high), ("f", low))
            for high, low in pairs
        ]

    def math(self, name: str, dtype: DType, *arguments: str) -> str:
        if name in _ESTIMATES:
            return self.instruction(f"{_ESTIMATES[name]}.f32 %0, %1;", float32, ("f", arguments[0]))
        return super().math(name, dtype, *arguments)

    def count_bits(self, operator: str, word: str) -> str:
        return f"{'__popc' if operator == 'popcount' else '__clz'}({word})"

    def _narrow(self, name: str, type: Type, *words: str) -> str:
        if type.dtype is bfloat16 and self.version < 90 and name in _AS_FMA:
            return self._narrow("fma.rn", type, *(each.format(*words) for each in _AS_FMA[name]))
        if type.lanes > 1:
            listed = ", ".join(f"%{number}" for number in range(len(words) + 1))
            return self.instruction(f"{name}.{type.dtype}x2 {listed};", uint32, *(("r", word) for word in words))
        # ptxas 13.0 drops the zero extension of a lone lane that feeds a paired instruction, so none may.
        listed = ", ".join(f"%{number + 1}" for number in range(len(words)))
        return self._half_word(
            f"{name}.{type.dtype} t, {listed}", *(("h", f"(unsigned short){word}") for word in words)
        )

    def _half_word(self, instruction: str, *inputs: Operand) -> str:
        """An instruction with a 16-bit result, `t`."""
        return self.instruction(f"{{.reg .b16 t; {instruction}; cvt.u32.u16 %0, t;}}", uint32, *inputs)

    def binary(self, operation: ops.Binary, left: str, right: str) -> str:
        name, dtype = operation.operator[:3], operation.type.dtype
        if dtype.is_narrow:
            return self._narrow(name, operation.type, left, right)
        if name in _MASK_TABLES and operation.type == UINT32 and (masked := _masked_by_constants(operation)):
            words = (self.word(masked.left), self.word(masked.right), right)
            text = f"lop3.b32 %0, %1, %2, %3, {_MASK_TABLES[name]:#x};"
            return self.instruction(text, uint32, *(("r", word) for word in words))
        if name in ("min", "max") and dtype is float32 and self.version >= 80:
            return self.instruction(f"{name}.NaN.f32 %0, %1, %2;", float32, ("f", left), ("f", right))
        return super().binary(operation, left, right)

    def write_fma(self, operation: ops.Fma) -> None:
        if not operation.type.dtype.is_narrow:
            super().write_fma(operation)
            return
        triples = zip(*map(self.words, ops.operands(operation)), strict=True)
        self.known[operation] = [self._narrow("fma.rn", operation.type, *words) for words in triples]

    def write_packed_dot(self, operation: ops.PackedDot) -> None:
        types = ".".join("s32" if signed else "u32" for signed in (operation.left_signed, operation.right_signed))
        inputs = [each for operand in ops.operands(operation) for each in self.operands(operand)]
        self.known[operation] = [self.instruction(f"dp4a.{types} %0, %1, %2, %3;", operation.type.dtype, *inputs)]

    def write_load(self, operation: ops.Load) -> None:
        bits, nbytes = operation.type.dtype.bits, operation.type.nbytes
        form = _STREAMING if (bits, nbytes) == (8, 16) else _READ_ONLY.get(nbytes)
        if not (operation.buffer.settled and form and bits <= 32):
            super().write_load(operation)
            return
        results = [(f"+{letter[1:]}", word) for letter, word in self.results(operation)]
        self.line(" = ".join([*self.words(operation), "0;"]))
        guard, count = self.word(operation.guard) if operation.guard else "true", len(results)
        words = ", ".join(f"%{number}" for number in range(count))
        text = f"{{.reg .pred p; setp.ne.b32 p, %{count + 1}, 0; @p ld.global.{form} {{{words}}}, [%{count}];}}"
        inputs = [("l", self.pointer(operation.buffer, operation.index)), ("r", f"(int){guard}")]
        self.asm(text, inputs, results, memory=False)

    # ---- Atomics and printing

    def write_atomic(self, operation: ops.Atomic) -> None:
        name, dtype, buffer = operation.operator, operation.type.dtype, operation.buffer
        if name in ("add", "minimum", "maximum"):  # a signed sum wraps as an unsigned one does
            kind = (
                "u64" if (name, dtype) == ("add", int64) else f"{'noftz.' if dtype.is_narrow else ''}{ptx_type(dtype)}"
            )
        else:
            kind = f"b{dtype.bits}"
        if buffer.space == "shared":
            where, address = "cta.shared", self.shared_address(buffer, operation.index)
        else:
            where, address = "gpu.global", ("l", self.pointer(buffer, operation.index))
        values = [each for value in (operation.expected, operation.value) if value for each in self.operands(value)]
        listed = ", ".join(f"%{number + 2}" for number in range(len(values)))
        text = f"atom.{operation.order}.{where}.{_ATOMICS[name]}.{kind} {{}}, [%1], {listed};"
        if dtype.is_narrow:
            values = [("h", f"(unsigned short){word}") for _, word in values]
            text = f"{{.reg .b16 t; {text.format('t')} cvt.u32.u16 %0, t;}}"
        else:
            text = text.format("%0")
        self.asm(text, [address, *values], self.results(operation))

    def write_print(self, operation: ops.Print) -> None:
        parts = [*operation.parts, "\n"]
        for start in range(0, len(parts), 2 * _MAX_PRINT_ARGUMENTS - 1):
            template, arguments = "", []
            for part in parts[start : start + 2 * _MAX_PRINT_ARGUMENTS - 1]:
                if isinstance(part, str):
                    template += part.replace("%", "%%").replace("\0", "")
                else:
                    template += _FORMATS[part.type.dtype]
                    arguments.append(self.word(part) + (' ? "True" : "False"' if part.type.dtype is bool_ else ""))
            self.line(f"printf({', '.join([string_literal(template), *arguments])});")
