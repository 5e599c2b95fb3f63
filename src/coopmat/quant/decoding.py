"""From bits to numbers, in a kernel. Converting an integer is slow on a GPU, so codes are planted in floats instead."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType, bfloat16, float8_e4m3, float16, float32, int8, int32, uint8, uint16, uint32
from coopmat.lang import Value
from coopmat.lang.context import builder
from coopmat.quant.formats import Factor, Format, Values
from coopmat.targets.codes import e2m1, ue4m3, ue8m0

_HALF = 16
_BOTH_HALVES = 1 << _HALF | 1


class Field(NamedTuple):
    """`bits` bits of a word (or of each of a vector of them), from bit `start` up."""

    word: Value
    start: int
    bits: int

    def moved(self, start: int) -> Value:
        """The whole word, shifted so that the field begins there."""
        return self.word >> max(self.start - start, 0) << max(start - self.start, 0)

    def at(self, start: int, copies: int = 1) -> Value:
        """The field alone, there. `copies` marks where else to keep as many bits."""
        return self.moved(start) & ((1 << self.bits) - 1 << start) * copies


def _joined(fields: Sequence[Field], start: int = 0, copies: int = 1, flipped: int = 0) -> Value:
    """A code from its parts, lowest first, with some bits then `flipped`. A GPU adds each part in one instruction."""
    starts = [start + sum(each.bits for each in fields[:number]) for number in range(len(fields))]
    first, *others = (each.at(at, copies) for each, at in zip(fields, starts, strict=True))
    return functools.reduce(operator.xor, others, first ^ flipped)


def _planted(fields: Sequence[Field], start: int, base: int, sign_bit: int) -> Value:
    """A code at `start` in the low half of `base`, with its sign flipped."""
    (word, at, bits), target = fields[0], cm.current_target()
    if len(fields) > 1 or target.serial or target._fuses_masks:
        return _joined(fields, start, 1, base | sign_bit << start)
    # Half a word's codes share this much, and then each takes one mask, which also cuts its base out of the ones.
    half = (word ^ sum(sign_bit << each for each in range(0, 2 * _HALF, bits))) >> at - start | 0xFFFF << _HALF
    return half & (base | (1 << bits) - 1 << start)


def single(values: Values, fields: Sequence[Field], zero_point: Value | None, *, together: bool = False) -> Value:
    """A code's value less its zero point, in f32. `together` promises that the whole subgroup is asking."""
    if together and _fits_lanes(values):
        return cm.bitcast(shuffled([float32.encode(each) for each in values.table], fields[0]), float32)
    if values.listed:
        return _look_up(values.listed, _joined(fields))
    if values.float is e2m1:
        return _e2m1(fields[0])
    if values.float is not None and not cm.current_target().serial:  # a GPU converts a word's codes in pairs
        return cm.bitcast(fields[0].word, values.float).astype(float32)[fields[0].start // 8]
    if values.float is not None:
        return cm.bitcast(fields[0].moved(0).astype(uint8), values.float).astype(float32)
    if cm.current_target().serial and values.sign_bit and len(fields) == 1:  # a CPU converts as fast as it adds
        top = cm.bitcast(fields[0].moved(32 - values.bits), int32)
        value = (top >> 32 - values.bits).astype(float32)
        return value if zero_point is None else value - zero_point
    # A code may stay where it is in the low half of its word, if the float's exponent makes up for that.
    start = fields[0].start % _HALF if len(fields) == 1 else 0
    base = math.ldexp(1, float32.mantissa_bits - start)
    planted = cm.bitcast(_planted(fields, start, float32.encode(base), values.sign_bit), float32)
    # The zero point comes off on its own: a driver may reorder a sum of three terms, but each order is exact here.
    value = planted - (base + values.sign_bit)
    return value if zero_point is None else value - zero_point


def _select(options: Sequence[Value], index: Value, bit: int = 0) -> Value:
    """By the bits of `index` from `bit` up. Constants cannot be indexed at run time, and would not be in registers."""
    if len(options) == 1:
        return options[0]
    pairs = zip(options[::2], options[1::2], strict=True)
    return _select([cm.where(index & 1 << bit != 0, odd, even) for even, odd in pairs], index, bit + 1)


def _look_up(table: Sequence[float], code: Value) -> Value:
    """Where the values are bytes times a power of two, one constant holds four of them."""
    scale = max(each.as_integer_ratio()[1] for each in table)
    if max(map(abs, table)) * scale > 127:
        return _select([cm.cast(each, float32) for each in table], code)
    biased = bytes(int(each * scale) + 128 for each in table)
    words = [cm.cast(int.from_bytes(biased[at : at + 4], "little"), uint32) for at in range(0, len(biased), 4)]
    base = math.ldexp(1, float32.mantissa_bits) / scale
    planted = _select(words, code, 2) >> (code & 3) * 8 & 255 | float32.encode(base)
    return cm.bitcast(planted, float32) - (base + 128 / scale)


def _fits_lanes(values: Values) -> bool:
    return len(values.widths) == 1 and 0 < len(values.table) <= cm.subgroup_size()


def shuffled(table: Sequence[int], field: Field) -> Value:
    """Each lane holds one entry, and a code names the lane. The table repeats, so its neighbour's bits do no harm."""
    own, lane = _select([cm.cast(each, uint32) for each in table], cm.lane_id()), cm.bitcast(field.moved(0), int32)
    return builder().once((own._node, lane._node), lambda: cm.subgroup_shuffle(own, lane))


def scaled_byte(word: Value, byte: int, dtype: DType, scale: Value) -> Value:
    """One of a word's bytes times an f16 scale, exactly. It takes two instructions where bytes have a dot product."""
    base, picker = 1.5 * 2**float32.mantissa_bits, cm.cast(1 << 8 * byte, uint32)
    planted = cm.packed_dot(word, picker, float32.encode(base), factors=(dtype, int8))
    product: Value = cm.fma(cm.bitcast(planted, float32), scale, scale * -base)
    return product


def _e2m1(field: Field) -> Value:
    """Read as a normal number, 0 and 0.5 come out as 0.5 and 0.75. Subnormals would be slow, or flushed."""
    normal = cm.bitcast(field._replace(bits=3).at(float32.mantissa_bits - 1) + float32.encode(0.5), float32)
    magnitude = cm.where(normal < 1, cm.fma(normal, 2, -1), normal)
    return cm.bitcast(cm.bitcast(magnitude, uint32) | Field(field.word, field.start + 3, 1).at(31), float32)


def pair(
    values: Values, first: Sequence[Field], second: Sequence[Field], zero_point: Value | None, dtype: DType
) -> Value:
    """`single` for two codes at once, in a float of 16 bits. The whole subgroup must be asking."""
    direct = dtype in cm.current_target()._native_narrow
    if _fits_lanes(values):
        halves = zip((0, _HALF), (first[0], second[0]), strict=True)
        low, high = (shuffled([dtype.encode(each) << at for each in values.table], field) for at, field in halves)
        return cm.bitcast(low + high, dtype)
    if direct and values.float is e2m1:
        planted = cm.bitcast(_e2m1_halves(_side_by_side(first[0], second[0]), dtype), dtype)
        return planted * 2.0 ** (dtype.bias - e2m1.bias)
    if direct and values.float is None and not values.listed and values.bits < dtype.mantissa_bits:
        base = 1 << dtype.mantissa_bits
        both, flipped = map(_side_by_side, first, second), (dtype.encode(base) | values.sign_bit) * _BOTH_HALVES
        planted = cm.bitcast(_joined(list(both), 0, _BOTH_HALVES, flipped), dtype)
        bias = base + values.sign_bit
        return planted - (bias if zero_point is None else cm.vector([zero_point + bias] * 2).astype(dtype))
    if (
        direct
        and values.float is None
        and values.bits == dtype.mantissa_bits + 1
        and values.sign_bit
        and zero_point is None
    ):
        # There is no room for the sign, so it goes into the exponent of what is subtracted.
        codes, base = _side_by_side(first[0], second[0]).moved(0), dtype.encode(values.sign_bit) * _BOTH_HALVES
        size, sign = (codes & mask * _BOTH_HALVES | base for mask in (values.sign_bit - 1, values.sign_bit))
        return cm.bitcast(size, dtype) - cm.bitcast(sign, dtype)
    return cm.vector([single(values, fields, zero_point) for fields in (first, second)]).astype(dtype)


def _e2m1_halves(both: Field, dtype: DType) -> Value:
    """Each code's sign as the float's, and the rest of it at the bottom of the exponent."""
    low, high = dtype.mantissa_bits - 1, _HALF - both.bits
    if low + both.bits <= high:  # so one multiplication puts a copy in both places
        start = both.start % 8
        copies = both.at(start, _BOTH_HALVES) * ((1 << high | 1 << low) >> start)
        return copies & (7 << low | 8 << high) * _BOTH_HALVES
    return both._replace(bits=3).at(low, _BOTH_HALVES) | Field(both.word, both.start + 3, 1).at(_HALF - 1, _BOTH_HALVES)


def _side_by_side(first: Field, second: Field) -> Field:
    """A word that has the second field 16 bits above the first, as a prepared order does already."""
    distance = second.start - first.start if first.word._node is second.word._node else 0
    if distance == _HALF:
        return first
    # The pairs that lie between these two are moved with them, and will find their word already made.
    start = first.start % distance if 0 < distance < _HALF else 0
    low, high = first.moved(start) & (1 << _HALF) - 1, second.moved(start + _HALF) & (1 << _HALF) - 1 << _HALF
    return Field(low | high, start, first.bits)


def factor(factor: Factor, stored: Value) -> Value:
    """An entry in f32."""
    if factor.format is ue8m0:  # whose least, 2^-127, is a subnormal
        bits = cm.maximum(stored.astype(uint32) << float32.mantissa_bits, 1 << float32.mantissa_bits - 1)
        return cm.bitcast(bits, float32)
    return (cm.bitcast(stored, float8_e4m3) if factor.format is ue4m3 else stored).astype(float32)


def is_finite(number: Value) -> Value:
    """By its bits, since some compilers take every float to be."""
    ones = float32.encode(math.inf)
    finite: Value = cm.bitcast(number, uint32) & ones != ones
    return finite


def in_bfloat16(weight: Value, may_round: Value) -> Value:
    """Half the work of a cast in software, which tests each number for NaN. Rounding a NaN's bits could clear them."""
    bits, one = cm.bitcast(weight, uint32), may_round.astype(uint32)
    return cm.bitcast((bits + one * 0x7FFF + (bits >> _HALF & one) >> _HALF).astype(uint16), bfloat16)


def count_terms(format: Format, dtype: DType) -> int:
    """How many floats of `dtype` add up to a scale, such that values can be scaled with one rounding; or 0."""
    scales = [each.format for each in format.factors if each.role in ("scale", "offset")]
    if len(scales) != 1 or not format.having("scale") or not format.holds_values(dtype):
        return 0
    if scales[0].exponent_bits <= dtype.exponent_bits and scales[0].mantissa_bits <= dtype.mantissa_bits:
        return 1
    # The second term has so few bits that its product with a value is exact.
    spare = float16.mantissa_bits - bfloat16.mantissa_bits
    is_short = format.values.significant_bits + spare <= dtype.mantissa_bits + 1
    return 2 if (scales[0], dtype) == (float16, bfloat16) and is_short else 0


def scale_terms(format: Format, scale: Value, dtype: DType) -> list[Value]:
    """Those terms, each as a pair; none if the target cannot multiply in `dtype`."""
    count = count_terms(format, dtype) if dtype in cm.current_target()._native_narrow else 0
    first = cm.vector([scale] * 2).astype(dtype)
    return [first, cm.vector([scale - first[0].astype(float32)] * 2).astype(dtype)][:count]
