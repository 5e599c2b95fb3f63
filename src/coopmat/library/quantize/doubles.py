"""As much of IEEE's f64 as choosing a scale takes, in 32-bit integers.

The host chooses scales in f64. WebGPU has no such type, Vulkan need not divide it exactly, and most GPUs run it at a
sixty-fourth of their rate. Integers give the same bits on all of them, subnormals included.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import float32, int32, uint32
from coopmat.lang import Value

# The place of the leading bit in the high word. The bit above it is room for a carry.
_LEAD = 30
# So many of the 63 bits lie below f64's last.
_SPARE = 10
_EXPONENT_OF_ZERO = -4096
# With its rounding bit, and one more since the first may be zero.
_QUOTIENT_BITS = 56


def _bit(condition: Any) -> Any:
    return cm.cast(condition, uint32)


def _left(high: Value, low: Value, count: Any) -> tuple[Value, Value]:
    return high << count | low >> 32 - count | low << count - 32, low << count


def _right(high: Value, low: Value, count: Value) -> tuple[Value, Value]:
    """The last bit says whether any that fell out was set."""
    upper, lower = high >> count, low >> count | high << 32 - count | high >> count - 32
    back = _left(upper, lower, count)
    return upper, lower | _bit((back[0] != high) | (back[1] != low))


class Double(NamedTuple):
    """A magnitude: 2^exponent times a significand in [1, 2), which is `high` and `low` over 2^62."""

    exponent: Value
    high: Value
    low: Value

    @staticmethod
    def of(bits: Value) -> Double:
        """From those of an f32 with no sign."""
        field = bits >> float32.mantissa_bits
        significand = bits - (cm.maximum(field, 1) - 1 << float32.mantissa_bits)
        shift = cm.leading_zeros(significand).astype(int32) - 1
        exponent = cm.maximum(field, 1).astype(int32) - shift + (_LEAD - float32.mantissa_bits - float32.bias)
        return Double(cm.where(bits == 0, _EXPONENT_OF_ZERO, exponent), significand << shift, cm.cast(0, uint32))

    @staticmethod
    def constant(number: float) -> Double:
        fraction, exponent = math.frexp(number)
        high, low = divmod(int(math.ldexp(fraction, 63)), 1 << 32)
        return Double(cm.cast(exponent - 1, int32), cm.cast(high, uint32), cm.cast(low, uint32))

    @staticmethod
    def _rounded(exponent: Value, high: Value, low: Value) -> Double:
        """From a significand in [½, 2) whose last bit stands for all below it, or from zero."""
        short = 1 - (high >> _LEAD)
        high, low = high << short | low >> 31 & short, low << short
        raised = low + (low >> _SPARE & 1) + ((1 << _SPARE - 1) - 1)
        high += _bit(raised < low)
        carry = high >> _LEAD + 1
        exponent = cm.where(high == 0, _EXPONENT_OF_ZERO, exponent + carry.astype(int32) - short.astype(int32))
        return Double(exponent, high >> carry, raised >> _SPARE << _SPARE)

    def is_below(self, other: Double) -> Value:
        by_significand = (self.high < other.high) | (self.high == other.high) & (self.low < other.low)
        return (self.exponent < other.exponent) | (self.exponent == other.exponent) & by_significand

    def ordered(self, other: Double) -> tuple[Double, Double]:
        """The greater, and then the lesser."""
        swap, pairs = self.is_below(other), list(zip(self, other, strict=True))
        return Double(*[cm.where(swap, y, x) for x, y in pairs]), Double(*[cm.where(swap, x, y) for x, y in pairs])

    def plus(self, other: Double) -> Double:
        large, small = self.ordered(other)
        high, low = _right(small.high, small.low, large.exponent - small.exponent)
        high, low = large.high + high + _bit(large.low + low < low), large.low + low
        return Double._rounded(large.exponent + 1, high >> 1, high << 31 | low >> 1 | low & 1)

    def distance_to(self, other: Double) -> Double:
        large, small = self.ordered(other)
        high, low = _right(small.high, small.low, large.exponent - small.exponent)
        high, low = large.high - high - _bit(large.low < low), large.low - low
        shift = cm.where(high == 0, 32 + cm.leading_zeros(low), cm.leading_zeros(high)).astype(int32) - 1
        return Double._rounded(large.exponent - shift, *_left(high, low, shift))

    def over(self, divisor: Double) -> Double:
        """The divisor must fit its high word, as an f32 does."""
        high, low, upper, lower = self.high, self.low, cm.cast(0, uint32), cm.cast(0, uint32)
        for _ in range(_QUOTIENT_BITS):
            fits = high >= divisor.high
            high, low = cm.where(fits, high - divisor.high, high) << 1 | low >> 31, low << 1
            upper, lower = upper << 1 | lower >> 31, lower << 1 | _bit(fits)
        upper, lower = _left(upper, lower, 63 - _QUOTIENT_BITS)
        return Double._rounded(self.exponent - divisor.exponent, upper, lower | _bit(high | low != 0))

    def over_constant(self, divisor: float) -> Double:
        """Most have few bits. Long division by those takes four steps, which compile to multiplications."""
        numerator, exponent = divisor.as_integer_ratio()[0], self.exponent - (math.frexp(divisor)[1] - 1)
        odd = numerator // (numerator & -numerator)
        if odd == 1:
            return Double(cm.maximum(exponent, _EXPONENT_OF_ZERO), self.high, self.low)
        if odd >> 16:
            assert odd.bit_length() <= _LEAD + 1
            return self.over(Double.constant(divisor))
        extra = odd.bit_length() - 1
        first, rest = divmod(self.high, odd)
        second, rest = divmod(rest << 16 | self.low >> 16, odd)
        third, rest = divmod(rest << 16 | self.low & 0xFFFF, odd)
        last, rest = divmod(rest << extra, odd)
        high, low = _left(first, second << 16 | third, extra)
        return Double._rounded(exponent, high, low | last | _bit(rest != 0))

    def code(self, mantissa_bits: int, least_exponent: int, *, up: bool = False) -> Value:
        """Its bits in a float with those subnormals and no greatest exponent: the nearest, or the next above."""
        above = self.exponent - least_exponent
        shift, bits = _LEAD - mantissa_bits - cm.minimum(above, 0), self.high | _bit(self.low != 0)
        bits, shift = cm.where(shift > 31, _bit(bits != 0), bits), cm.minimum(shift, 31).astype(uint32)
        below = (cm.cast(1, uint32) << shift) - 1
        significand = bits + (below if up else (below >> 1) + (bits >> shift & 1)) >> shift
        # No format has so many exponents, and the sum cannot wrap.
        code: Value = significand + (cm.minimum(cm.maximum(above, 0), 300).astype(uint32) << mantissa_bits)
        return code

    def whole(self) -> Value:
        """The nearest integer, if it is below 2^23."""
        return self.code(float32.mantissa_bits, float32.mantissa_bits).astype(int32)
