"""Typed SPIR-V values, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from coopmat import dtypes
from coopmat.codegen.spirv.module import Module
from coopmat.codegen.spirv.spec import Glsl, Op, StorageClass
from coopmat.dtypes import DType, Number, bool_
from coopmat.ir import Type
from coopmat.ir.types import UINT32
from coopmat.targets.vulkan import FAST_EXACT_ARITHMETIC

T = TypeVar("T")

# For floats, signed integers, unsigned integers and bools.
_INSTRUCTIONS: dict[str, tuple[Op | Glsl | None, ...]] = {
    "add": (Op.FAdd, Op.IAdd, Op.IAdd),
    "subtract": (Op.FSub, Op.ISub, Op.ISub),
    "multiply": (Op.FMul, Op.IMul, Op.IMul),
    "divide": (Op.FDiv, Op.SDiv, Op.UDiv),
    "remainder": (None, None, Op.UMod),
    "minimum": (Glsl.FMin, Glsl.SMin, Glsl.UMin),
    "maximum": (Glsl.FMax, Glsl.SMax, Glsl.UMax),
    "and": (None, Op.BitwiseAnd, Op.BitwiseAnd, Op.LogicalAnd),
    "or": (None, Op.BitwiseOr, Op.BitwiseOr, Op.LogicalOr),
    "xor": (None, Op.BitwiseXor, Op.BitwiseXor, Op.LogicalNotEqual),
    "shift_left": (None, Op.ShiftLeftLogical, Op.ShiftLeftLogical),
    "shift_right": (None, Op.ShiftRightArithmetic, Op.ShiftRightLogical),
    "equal": (Op.FOrdEqual, Op.IEqual, Op.IEqual),
    "not_equal": (Op.FUnordNotEqual, Op.INotEqual, Op.INotEqual),
    "less": (Op.FOrdLessThan, Op.SLessThan, Op.ULessThan),
    "less_equal": (Op.FOrdLessThanEqual, Op.SLessThanEqual, Op.ULessThanEqual),
}
_KINDS = {"float": 0, "signed": 1, "unsigned": 2, "bool": 3}


def by_kind(dtype: DType, choices: Sequence[T | None]) -> T:
    """The choice for a float, a signed integer, an unsigned integer or a bool."""
    choice = choices[_KINDS[dtype.kind]]
    assert choice is not None
    return choice


def _operator(name: str, *, swapped: bool = False, comparison: bool = False) -> Callable[[Term, Term | Number], Term]:
    def method(self: Term, other: Term | Number) -> Term:
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        return left.compare(name, right) if comparison else left.binary(name, right)

    return method


@dataclass(frozen=True, slots=True)
class Term:
    """`==` asks whether two are the same id. Each operator is one instruction, with Vulkan's precision."""

    module: Module
    id: int
    type: Type

    @staticmethod
    def constant(module: Module, value: Number, type: Type = UINT32) -> Term:
        return Term(module, module.constant(value, type), type)

    @staticmethod
    def emit(module: Module, opcode: Op, type: Type, *operands: int) -> Term:
        """The result of an instruction that is not pure."""
        return Term(module, module.emit(opcode, module.type(type), *operands), type)

    @staticmethod
    def vector(parts: Sequence[Term]) -> Term:
        first = parts[0]
        type = Type(first.type.dtype, len(parts))
        return first.apply(Op.CompositeConstruct, *parts[1:], type=type) if len(parts) > 1 else first

    def components(self) -> list[Term]:
        if self.type.lanes == 1:
            return [self]
        return [self.member(lane, Type(self.type.dtype)) for lane in range(self.type.lanes)]

    def member(self, number: int, type: Type) -> Term:
        return Term(self.module, self.module.pure(Op.CompositeExtract, self.module.type(type), self.id, number), type)

    def like(self, other: Term | Number) -> Term:
        return other if isinstance(other, Term) else Term.constant(self.module, other, self.type)

    def apply(self, instruction: Op | Glsl, *others: Term | Number, type: Type | None = None) -> Term:
        module, type = self.module, type or self.type
        operands = (module.type(type), self.id, *[self.like(other).id for other in others])
        if isinstance(instruction, Glsl):
            return Term(module, module.extended(instruction, *operands), type)
        return Term(module, module.pure(instruction, *operands), type)

    def binary(self, name: str, other: Term | Number) -> Term:
        if name.startswith("shift") and other == 0:
            return self
        if self.type.dtype.is_float and FAST_EXACT_ARITHMETIC not in self.module.target.extensions:
            match name:  # each gives the same bits, since only one of its two steps can round
                case "add":
                    return self.fma(1.0, other)
                case "subtract":
                    return self.like(other).fma(-1.0, self)
                case "multiply":
                    return self.fma(other, -0.0)
        return self.apply(by_kind(self.type.dtype, _INSTRUCTIONS[name]), other)

    def compare(self, relation: str, other: Term | Number) -> Term:
        return self.apply(by_kind(self.type.dtype, _INSTRUCTIONS[relation]), other, type=self.type.of(bool_))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("less", comparison=True), _operator("less", swapped=True, comparison=True)

    def __lshift__(self, count: Term | int) -> Term:
        return self.binary("shift_left", count)

    def __rshift__(self, count: Term | int) -> Term:
        return self.binary("shift_right", count)

    def __neg__(self) -> Term:
        return self.apply(Op.FNegate)

    def __abs__(self) -> Term:
        return self.apply(Glsl.FAbs)

    def __invert__(self) -> Term:
        return self.apply(Op.LogicalNot if self.type.dtype is bool_ else Op.Not)

    def equals(self, other: Term | Number) -> Term:
        return self.compare("equal", other)

    def is_nan(self) -> Term:
        return self.apply(Op.IsNan, type=self.type.of(bool_))

    def fma(self, factor: Term | Number, addend: Term | Number) -> Term:
        return self.apply(Glsl.Fma, factor, addend)

    def replaced(self, condition: Term, other: Term | Number) -> Term:
        """`other` where `condition` holds, and itself elsewhere."""
        return condition.apply(Op.Select, self.like(other), self, type=self.type)

    def bitcast(self, type: Type | DType) -> Term:
        type = Type(type) if isinstance(type, DType) else type
        return self if type == self.type else self.apply(Op.Bitcast, type=type)

    def cast(self, dtype: DType) -> Term:
        source = self.type.dtype
        if dtype.is_float:
            opcode = by_kind(source, (Op.FConvert, Op.ConvertSToF, Op.ConvertUToF))
        elif source.is_float:
            opcode = Op.ConvertFToS if dtype.is_signed else Op.ConvertFToU
        elif source.bits == dtype.bits:
            return self.bitcast(dtype)
        else:
            resized = Type(dtypes.integer(dtype.bits, signed=source.is_signed))
            return self.apply(Op.SConvert if source.is_signed else Op.UConvert, type=resized).bitcast(dtype)
        return self.apply(opcode, type=self.type.of(dtype))


class Local:
    """A variable of the function under construction."""

    def __init__(self, module: Module, type: Type) -> None:
        self.module, self.type = module, type
        self.id = module.variable(StorageClass.Function, module.type(type))

    @staticmethod
    def holding(value: Term) -> Local:
        local = Local(value.module, value.type)
        local.set(value)
        return local

    def get(self) -> Term:
        return Term.emit(self.module, Op.Load, self.type, self.id)

    def set(self, value: Term) -> None:
        self.module.do(Op.Store, self.id, value.id)
