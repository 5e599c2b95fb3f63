"""Dot products of the narrow numbers that share a 32-bit word."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from coopmat.dtypes import DType, as_dtype, bfloat16, float32, int8, int16, int32, uint8, uint32
from coopmat.errors import CompileError
from coopmat.ir import Type, ops
from coopmat.lang.context import builder, current
from coopmat.lang.functions import bitcast, fma
from coopmat.lang.values import Value, as_node, literal, vector

Factors = tuple[DType, DType]

_BYTES = (int8, uint8)
_FACTORS = {*itertools.product(_BYTES, _BYTES), (int16, int16), (bfloat16, bfloat16)}


def packed_dot(x: Value, y: Value, addend: Any = 0, *, factors: Sequence[object] | None = None) -> Value:
    """`addend` plus the dot product of two vectors of 4, 8 or 16 bytes, signed or not.

    With `factors`, a pair of types, `x` and `y` are u32 that each hold four bytes, two i16 or two bf16, and every lane
    is a dot product of its own. The sum is f32, or wraps in i32, or in u32 if both are unsigned.
    """
    if factors is not None:
        return _by_lane(x, y, addend, _checked(factors))
    left, right = as_node(x), as_node(y)
    types = left.type.dtype, right.type.dtype
    if not set(types) <= set(_BYTES) or left.type.lanes != right.type.lanes or left.type.lanes < 4:
        raise CompileError(f"packed_dot needs two equally long vectors of i8 or u8, not {left.type} and {right.type}")
    total = _as_sum(addend, Type(sum_type(types)))
    for start in range(0, len(x), 4):
        total = _instruction(bitcast(x[start : start + 4], uint32), bitcast(y[start : start + 4], uint32), total, types)
    return total


def sum_type(factors: Factors) -> DType:
    return float32 if factors[0].is_float else int32 if any(each.is_signed for each in factors) else uint32


def _as_sum(addend: Any, type: Type) -> Value:
    """Refuses a conversion that would silently lose the addend's fraction or its upper half."""
    given = addend.dtype if isinstance(addend, Value) else float32 if isinstance(literal(addend), float) else type.dtype
    if given.bits > type.dtype.bits or (given.is_float and not type.dtype.is_float):
        raise CompileError(f"this packed_dot sums in {type.dtype}, which cannot hold an addend of {given}; convert it")
    return Value(as_node(addend, type))


def by_halves(x: Value, y: Value, total: Value, dtype: DType) -> Value:
    """The dot product of pairs of i16 or bf16 in plain arithmetic, which keeps subnormals."""

    def half(word: Value, shift: int) -> Any:
        if dtype.is_float:
            return bitcast(word << shift & 0xFFFF0000, float32)
        return bitcast(word << shift, int32) >> 16

    for shift in (0, 16):
        total = fma(half(x, shift), half(y, shift), total)
    return total


def _checked(factors: Sequence[object]) -> Factors:
    types = tuple(map(as_dtype, factors)) if isinstance(factors, tuple | list) else ()
    if types not in _FACTORS:
        raise CompileError(f"`factors` must be a pair of i8 or u8, of i16, or of bf16, not {factors!r}")
    return types[0], types[1]


def _by_lane(x: Any, y: Any, addend: Any, factors: Factors) -> Value:
    left, right = (as_node(word, Type(uint32) if isinstance(word, int) else None) for word in (x, y))
    if {left.type.dtype, right.type.dtype} != {uint32}:
        raise CompileError(f"with `factors`, packed_dot needs words of u32, not {left.type} and {right.type}")
    lanes = max(len(each) if isinstance(each, Value) else 1 for each in (x, y, addend))
    x, y = (Value(as_node(Value(word), Type(uint32, lanes))) for word in (left, right))
    total, target = _as_sum(addend, Type(sum_type(factors), lanes)), current().target
    width = target.vector_bytes // uint32.itemsize
    if factors not in target.packed_dots or lanes < width:
        if factors[0].bits == 16:
            return by_halves(x, y, total, factors[0])
        width = 1
    parts = [slice(start, start + width) for start in range(0, lanes, width)]
    return vector([_instruction(x[part], y[part], total[part], factors) for part in parts])


def _instruction(x: Value, y: Value, total: Value, factors: Factors) -> Value:
    return Value(builder().pure(ops.PackedDot(total._node.type, x._node, y._node, total._node, factors)))
