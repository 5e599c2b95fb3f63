"""Dot products of the narrow numbers that share a 32-bit word."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from coopmat.dtypes import DType, as_dtype, bfloat16, float32, int8, int16, int32, uint8, uint32
from coopmat.errors import CompileError
from coopmat.ir import Type, facts, ops
from coopmat.lang.context import builder, current
from coopmat.lang.functions import bitcast, fma
from coopmat.lang.storage import Strided
from coopmat.lang.values import Value, as_index, as_node, describe, literal, vector
from coopmat.lang.views import View, divisor_of
from coopmat.targets import Feature
from coopmat.targets.cpu import TILE_SIDE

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


def square_dot(x: Value, y: Value, total: Value, factors: Factors) -> Value:
    """Arm's matrix instruction, for one of `Target._square_dots`.

    `x` and `y` each hold two lines of two words. Lane 2r + c of `total` gains line r of `x` times line c of `y`.
    """
    return Value(builder().pure(ops.PackedDot(total._node.type, x._node, y._node, total._node, factors, square=True)))


def halved_dot(x: Value, y: Value, halves: Value) -> Value:
    """x86's `pmaddubsw` of a register of u8 and words of i8. Each half of a word of `halves` gains its own two."""
    type = x._node.type
    return Value(
        builder().pure(ops.PackedDot(type, x._node, as_node(y, type), halves._node, (uint8, int8), halved=True))
    )


def square_by_halves(x: Value, y: Value, total: Value) -> Value:
    """The same for bf16 in plain arithmetic, which keeps subnormals."""
    for word in (0, 1):
        rows, columns = vector([x[word]] * 2 + [x[2 + word]] * 2), vector([y[word], y[2 + word]] * 2)
        total = by_halves(rows, columns, total, bfloat16)
    return total


def tile_product(out: View, left: View, right: View, *, factors: Sequence[object]) -> None:
    """Sets `out` to the matrix product of words, each pair of which is multiplied as by `packed_dot`, by AMX.

    All three are shared views with contiguous rows. `out` has 16 or 32 rows and columns, and the words along K are a
    multiple of 16.
    """
    current().require(Feature.AMX)
    types, views = _checked(factors), (out, left, right)
    if types[0] is int16:
        raise CompileError("tile_product multiplies bytes or bf16, not i16")
    pitches = tuple(map(_pitch, views))
    wanted = (float32,) if types[0].is_float else (int32, uint32)
    if out.dtype not in wanted or {left.dtype, right.dtype} != {uint32}:
        raise CompileError(f"tile_product takes words of u32 and gives {wanted[0]}, not {left!r}, {right!r}, {out!r}")
    if out._storage.buffer in (left._storage.buffer, right._storage.buffer):
        raise CompileError("tile_product needs a shared array of its own for the result")
    sides, depth = (*out.shape, left.shape[0], right.shape[1]), left.shape[1]
    if (
        not all(isinstance(side, int) and side in (TILE_SIDE, 2 * TILE_SIDE) for side in sides)
        or sides[:2] != sides[2:]
    ):
        raise CompileError(f"tile_product cannot make {out!r} from {left!r} and {right!r}; each side is 16 or 32")
    if divisor_of(depth) < TILE_SIDE:
        raise CompileError(f"the words along K must provably be a multiple of {TILE_SIDE}, in {left!r}")
    right._check_axis(0, 0, depth)
    buffers, indices = tuple(view._storage.buffer for view in views), tuple(view._index((0, 0)) for view in views)
    rows, columns = map(operator.index, out.shape)
    builder().emit(ops.TileProduct(buffers, indices, pitches, rows, columns, as_index(depth, int32), types))


def _pitch(view: View) -> int:
    storage = view._storage if isinstance(view, View) else None
    if (
        isinstance(storage, Strided)
        and storage.buffer.space == "shared"
        and (view.ndim, view.contiguous_axis) == (2, 1)
    ):
        axis, step = view._axes[0]
        if isinstance(stride := storage.strides[axis], int):
            return stride * step
    raise CompileError(
        f"tile_product needs shared matrices with contiguous rows at a fixed pitch, not {describe(view)}"
    )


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
    operation = ops.PackedDot(total._node.type, x._node, y._node, total._node, factors)
    if factors == (uint8, uint8) and isinstance(y._node, ops.Constant) and len(total) == 1:
        operation.facts = total._node.facts  # such a dot product can make an address, whose alignment matters
        for byte in int(y._node.value).to_bytes(4, "little"):
            term = facts.combine("multiply", facts.unknown(uint8), facts.exactly(byte), total.dtype)
            operation.facts = facts.combine("add", operation.facts, term, total.dtype)
    return Value(builder().pure(operation))
