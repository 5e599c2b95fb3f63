"""How an IR value is held: as a list of scalar lanes, since SPIR-V's vectors stop at four.

A narrow lane is a field of a u32. Taking vectors apart and putting them together emits nothing, so the words
that a load gave reach a store untouched, and no 8- or 16-bit type is needed to move such values about.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from coopmat import dtypes
from coopmat.codegen.spirv.module import Module
from coopmat.codegen.spirv.spec import Op
from coopmat.codegen.spirv.terms import Term
from coopmat.dtypes import DType, Number, float16, uint32
from coopmat.ir import Type
from coopmat.ir.types import UINT32

_HALVES = Type(float16, 2)


class Lane(NamedTuple):
    """A whole term, or for a narrow type the bits of a u32 from `shift` up. The word's other bits are arbitrary.

    An f16 that was just computed is a whole term, until it is wanted as bits.
    """

    term: Term
    shift: int = 0


def is_packed(dtype: DType) -> bool:
    return dtype.is_narrow and dtype.bits < 32


def register_type(type: Type) -> Type:
    """The type of each of a value's `registers`."""
    if type.fragment:
        return type
    return UINT32 if type.dtype.is_narrow else Type(type.dtype)


def register_count(type: Type) -> int:
    return -(-type.nbytes // 4) if is_packed(type.dtype) and not type.fragment else type.lanes


def registers(lanes: Sequence[Lane], type: Type) -> list[Term]:
    """The fewest scalars that hold these lanes of a value of `type`."""
    if type.fragment or not is_packed(type.dtype):
        return [lane.term for lane in lanes]
    count = 32 // type.dtype.bits
    return [_pack(lanes[start : start + count], type.dtype.bits) for start in range(0, len(lanes), count)]


def from_registers(terms: Sequence[Term], type: Type) -> list[Lane]:
    if type.fragment or not is_packed(type.dtype):
        return [Lane(term) for term in terms]
    return [Lane(term, shift) for term in terms for shift in range(0, 32, type.dtype.bits)][: type.lanes]


def constant(module: Module, value: Number, type: Type) -> list[Lane]:
    if type.dtype.is_narrow and not type.fragment:
        value = sum(type.dtype.encode(value) << shift for shift in range(0, 32, type.dtype.bits))
    return from_registers([Term.constant(module, value, register_type(type))] * register_count(type), type)


def _pack(lanes: Sequence[Lane], bits: int) -> Term:
    if any(lane.term.type.dtype is float16 for lane in lanes):
        return Term.vector([half(lanes[0]), half(lanes[-1])]).bitcast(uint32)
    first = lanes[0]
    word = first.term >> first.shift
    for number, lane in enumerate(lanes):
        if lane != Lane(first.term, first.shift + number * bits):
            word = word.apply(Op.BitFieldInsert, lane.term >> lane.shift, number * bits, bits)
    return word


def half(lane: Lane) -> Term:
    if lane.term.type.dtype is float16:
        return lane.term
    return lane.term.bitcast(_HALVES).member(lane.shift // 16, Type(float16))


def half_pairs(lanes: Sequence[Lane]) -> list[Term]:
    """f16 lanes two to a term, which is how hardware computes with them."""
    if len(lanes) == 1:
        return [half(lanes[0])]
    return [word.bitcast(_HALVES) for word in registers(lanes, _HALVES)]


def from_half_pairs(terms: Sequence[Term]) -> list[Lane]:
    if terms[0].type.lanes == 1:
        return [Lane(terms[0])]
    return from_registers([term.bitcast(uint32) for term in terms], Type(float16, 2 * len(terms)))


def extended(lane: Lane, dtype: DType) -> Term:
    """A narrow integer as a 32-bit one of its own signedness."""
    if dtype.is_signed:
        return (lane.term << 32 - dtype.bits - lane.shift).bitcast(dtypes.int32) >> 32 - dtype.bits
    return lane.term >> lane.shift & (1 << dtype.bits) - 1


def native(lane: Lane, dtype: DType) -> Term:
    """The lane in SPIR-V's own type for `dtype`, which is what a cooperative matrix holds."""
    if not is_packed(dtype):
        return lane.term
    if dtype is float16:
        return half(lane)
    return (lane.term >> lane.shift).cast(dtypes.integer(dtype.bits, signed=False)).bitcast(dtype)


def from_native(term: Term) -> Lane:
    dtype = term.type.dtype
    if not is_packed(dtype) or dtype is float16:
        return Lane(term)
    return Lane(term.bitcast(dtypes.integer(dtype.bits, signed=False)).cast(uint32))


def reinterpret(lanes: Sequence[Lane], source: Type, result: Type) -> list[Lane]:
    terms, wanted = registers(lanes, source), register_type(result)
    if terms[0].type.nbytes > wanted.nbytes:
        terms = [word for term in terms for word in term.bitcast(Type(uint32, 2)).components()]
    elif terms[0].type.nbytes < wanted.nbytes:
        terms = [Term.vector(terms[start : start + 2]) for start in range(0, len(terms), 2)]
    return from_registers([term.bitcast(wanted) for term in terms], result)
