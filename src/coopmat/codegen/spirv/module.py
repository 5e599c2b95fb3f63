"""Assembles a SPIR-V module: its types, constants, functions and structured control flow."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from coopmat.codegen.spirv.spec import (
    MAGIC,
    VERSION,
    Capability,
    Decoration,
    ExecutionMode,
    Glsl,
    Op,
    Scope,
    StorageClass,
)
from coopmat.dtypes import DType, Number, bfloat16, bool_
from coopmat.errors import TargetLimitError
from coopmat.ir import Type
from coopmat.ir.types import UINT32
from coopmat.targets import Target

_MATRIX_USES = {"a": 0, "b": 1, "acc": 2}
_FLOAT_CAPABILITIES = {16: Capability.Float16, 64: Capability.Float64}
_INTEGER_CAPABILITIES = {8: Capability.Int8, 16: Capability.Int16, 64: Capability.Int64}
# Unless these are marked, a driver may reassociate sums, and skip the rounding of a narrowing cast.
_ROUNDED = frozenset({Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.FConvert})
_LOGICAL_ADDRESSING, _VULKAN_MEMORY_MODEL, _COMPUTE_MODEL, _BFLOAT16_ENCODING = 0, 3, 5, 0


def _encode(opcode: Op, *operands: int) -> tuple[int, ...]:
    return (len(operands) + 1 << 16 | opcode, *operands)


def _string(text: str) -> tuple[int, ...]:
    data = text.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


class LoopLabels(NamedTuple):
    next: int
    exit: int


@dataclass
class _Function:
    variables: list[int] = field(default_factory=list)
    body: list[int] = field(default_factory=list)
    # The block under construction; 0 once it has branched.
    label: int = 0
    # Pure instructions that dominate it, oldest first.
    available: dict[tuple[int, ...], int] = field(default_factory=dict)


class Module:
    """Everything here is an id, and each type, constant and function is declared when it is first asked for."""

    def __init__(self, target: Target) -> None:
        self.target = target
        # The Vulkan features that it relies on.
        self.features: set[str] = set()
        self._capabilities: dict[Capability, None] = {}
        self._extensions: set[str] = set()
        self._modes: list[tuple[int, ...]] = []
        self._names: list[int] = []
        self._annotations: list[int] = []
        self._declarations: list[int] = []
        self._definitions: list[int] = []
        self._interface: list[int] = []
        self._declared: dict[Hashable, int] = {}
        self._function = _Function()
        self._bound = 1
        self._glsl = self.fresh()
        self.require(Capability.Shader, Capability.VulkanMemoryModel)

    def fresh(self) -> int:
        self._bound += 1
        return self._bound - 1

    # ---- What the device must offer

    def offers(self, *needs: Capability | str) -> bool:
        features = (need if isinstance(need, str) else need.feature for need in needs)
        return all(feature is None or feature in self.target.extensions for feature in features)

    def require(self, *needs: Capability | str) -> None:
        for need in needs:
            feature = need if isinstance(need, str) else need.feature
            if not self.offers(need):
                raise TargetLimitError(f"{self.target.name} does not have the Vulkan feature {feature}")
            self.features.update([feature] if feature else [])
            if isinstance(need, Capability):
                self._capabilities[need] = None
                self._extensions.update([need.extension] if need.extension else [])

    def execution_mode(self, mode: ExecutionMode, *operands: int, extension: str | None = None) -> None:
        self._modes.append((mode, *operands))
        self._extensions.update([extension] if extension else [])

    # ---- Declarations

    def decorate(self, item: int, decoration: Decoration, *operands: int) -> None:
        self._annotations += _encode(Op.Decorate, item, decoration, *operands)

    def name(self, item: int, name: str) -> None:
        self._names += _encode(Op.Name, item, *_string(name))

    def _declare_type(self, opcode: Op, *operands: int, stride: int = 0) -> int:
        key = (opcode, operands, stride)
        if key not in self._declared:
            self._declared[key] = result = self.fresh()
            self._declarations += _encode(opcode, result, *operands)
            if stride:
                self.decorate(result, Decoration.ArrayStride, stride)
        return self._declared[key]

    def type(self, type: Type) -> int:
        if type not in self._declared:
            self._declared[type] = self._new_type(type)
        return self._declared[type]

    def _new_type(self, type: Type) -> int:
        if type.fragment:
            config, role = type.fragment
            self.require(Capability.CooperativeMatrixKHR)
            if type.dtype is bfloat16:
                self.require(Capability.BFloat16CooperativeMatrixKHR)
            operands = map(self.constant, (Scope.Subgroup, *config._shape_of(role), _MATRIX_USES[role]))
            return self._declare_type(Op.TypeCooperativeMatrixKHR, self.type(Type(type.dtype)), *operands)
        if type.lanes > 1:
            return self._declare_type(Op.TypeVector, self.type(Type(type.dtype)), type.lanes)
        return self._scalar_type(type.dtype)

    def _scalar_type(self, dtype: DType) -> int:
        if dtype is bool_:
            return self._declare_type(Op.TypeBool)
        if dtype is bfloat16:
            self.require(Capability.BFloat16TypeKHR)
            return self._declare_type(Op.TypeFloat, dtype.bits, _BFLOAT16_ENCODING)
        if dtype.bits != 32:
            self.require((_FLOAT_CAPABILITIES if dtype.is_float else _INTEGER_CAPABILITIES)[dtype.bits])
        if dtype.is_float:
            return self._declare_type(Op.TypeFloat, dtype.bits)
        return self._declare_type(Op.TypeInt, dtype.bits, dtype.is_signed)

    def array(self, element: Type, length: int | None = None, *, laid_out: bool = False) -> int:
        stride = element.nbytes if laid_out else 0
        if length is None:
            return self._declare_type(Op.TypeRuntimeArray, self.type(element), stride=stride)
        return self._declare_type(Op.TypeArray, self.type(element), self.constant(length), stride=stride)

    def block(self, members: Sequence[tuple[int, int]], *, writable: bool = True) -> int:
        """The structure of an interface variable, from each member's type and offset."""
        result = self.fresh()
        self._declarations += _encode(Op.TypeStruct, result, *(type for type, _ in members))
        self.decorate(result, Decoration.Block)
        for number, (_, offset) in enumerate(members):
            self._annotations += _encode(Op.MemberDecorate, result, number, Decoration.Offset, offset)
            if not writable:
                self._annotations += _encode(Op.MemberDecorate, result, number, Decoration.NonWritable)
        return result

    def constant(self, value: Number, type: Type = UINT32) -> int:
        """`value` in every lane."""
        dtype = type.dtype
        bits = dtype.encode(value)
        key = (type, bits)
        if key not in self._declared:
            if type != Type(dtype):
                opcode, words = Op.ConstantComposite, [self.constant(value, Type(dtype))] * type.lanes
            elif dtype is bool_:
                opcode, words = Op.ConstantTrue if bits else Op.ConstantFalse, []
            else:
                bits = int(dtype.round(value)) if dtype.is_signed else bits  # a narrow literal extends its sign
                opcode, words = Op.Constant, [bits >> shift & 0xFFFFFFFF for shift in range(0, dtype.bits, 32)]
            declared_type = self.type(type)
            self._declared[key] = self.fresh()
            self._declarations += _encode(opcode, declared_type, self._declared[key], *words)
        return self._declared[key]

    def variable(self, storage: StorageClass, type: int) -> int:
        pointer, result = self._declare_type(Op.TypePointer, storage, type), self.fresh()
        if storage is StorageClass.Function:
            self._function.variables += _encode(Op.Variable, pointer, result, storage)
        else:
            self._declarations += _encode(Op.Variable, pointer, result, storage)
            self._interface.append(result)
        return result

    # ---- Instructions

    def do(self, opcode: Op, *operands: int) -> None:
        self._function.body += _encode(opcode, *operands)

    def emit(self, opcode: Op, type: int, *operands: int) -> int:
        result = self.fresh()
        self.do(opcode, type, result, *operands)
        return result

    def pure(self, opcode: Op, type: int, *operands: int) -> int:
        """An instruction that an earlier one with the same operands may stand for."""
        key, available = (opcode, type, *operands), self._function.available
        if key not in available:
            available[key] = self.emit(opcode, type, *operands)
            if opcode in _ROUNDED or (opcode is Op.ExtInst and operands[1] is Glsl.Fma):
                self.decorate(available[key], Decoration.NoContraction)
        return available[key]

    def extended(self, instruction: Glsl, type: int, *operands: int) -> int:
        return self.pure(Op.ExtInst, type, self._glsl, instruction, *operands)

    def access(self, storage: StorageClass, element: Type, base: int, *indices: int) -> int:
        return self.emit(
            Op.AccessChain, self._declare_type(Op.TypePointer, storage, self.type(element)), base, *indices
        )

    # ---- Control flow

    @property
    def label(self) -> int:
        return self._function.label

    def _begin(self, label: int) -> None:
        self.do(Op.Label, label)
        self._function.label = label

    def branch(self, label: int) -> None:
        """Ends the block, unless it has already ended."""
        if self._function.label:
            self.do(Op.Branch, label)
            self._function.label = 0

    @contextmanager
    def _region(self, label: int, successor: int) -> Iterator[None]:
        available = self._function.available
        count = len(available)
        self._begin(label)
        yield
        self.branch(successor)
        while len(available) > count:
            available.popitem()

    def choose(self, condition: int, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
        first, merge = self.fresh(), self.fresh()
        second = self.fresh() if otherwise else merge
        self.do(Op.SelectionMerge, merge, 0)
        self.do(Op.BranchConditional, condition, first, second)
        with self._region(first, merge):
            then()
        if otherwise:
            with self._region(second, merge):
                otherwise()
        self._begin(merge)

    @contextmanager
    def loop(self, step: Callable[[], object] | None = None, control: int = 0) -> Iterator[LoopLabels]:
        header, body, labels = self.fresh(), self.fresh(), LoopLabels(self.fresh(), self.fresh())
        self.branch(header)
        with self._region(header, body):
            self.do(Op.LoopMerge, labels.exit, labels.next, control)
        with self._region(body, labels.next):
            yield labels
        with self._region(labels.next, header):
            if step:
                step()
        self._begin(labels.exit)

    def leave_unless(self, condition: int, loop: LoopLabels) -> None:
        rest = self.fresh()
        self.do(Op.BranchConditional, condition, rest, loop.exit)
        self._begin(rest)

    # ---- Functions

    def function(
        self, name: str, result: Type | None, parameters: Sequence[Type], write: Callable[..., int | None]
    ) -> int:
        """Defines it on first use. `write` gets the parameters, and gives the result."""
        key = (name, result, *parameters)
        if key in self._declared:
            return self._declared[key]
        returned = self.type(result) if result else self._declare_type(Op.TypeVoid)
        types = [self.type(each) for each in parameters]
        function, entry, arguments = self.fresh(), self.fresh(), [self.fresh() for _ in parameters]
        caller, self._function = self._function, _Function(label=entry)
        value = write(*arguments)
        self.do(*((Op.Return,) if value is None else (Op.ReturnValue, value)))
        signature = self._declare_type(Op.TypeFunction, returned, *types)
        self._definitions += _encode(Op.Function, returned, function, 0, signature)
        for type, argument in zip(types, arguments, strict=True):
            self._definitions += _encode(Op.FunctionParameter, type, argument)
        self._definitions += [*_encode(Op.Label, entry), *self._function.variables, *self._function.body]
        self._definitions += _encode(Op.FunctionEnd)
        self.name(function, name)
        self._function, self._declared[key] = caller, function
        return function

    def assemble(self, entry: int, name: str) -> bytes:
        words = [MAGIC, VERSION[0] << 16 | VERSION[1] << 8, 0, self._bound, 0]
        for capability in self._capabilities:
            words += _encode(Op.Capability, capability.number)
        for extension in sorted(self._extensions):
            words += _encode(Op.Extension, *_string(extension))
        words += _encode(Op.ExtInstImport, self._glsl, *_string("GLSL.std.450"))
        words += _encode(Op.MemoryModel, _LOGICAL_ADDRESSING, _VULKAN_MEMORY_MODEL)
        words += _encode(Op.EntryPoint, _COMPUTE_MODEL, entry, *_string(name), *self._interface)
        for mode in self._modes:
            words += _encode(Op.ExecutionMode, entry, *mode)
        words += [*self._names, *self._annotations, *self._declarations, *self._definitions]
        return struct.pack(f"<{len(words)}I", *words)
