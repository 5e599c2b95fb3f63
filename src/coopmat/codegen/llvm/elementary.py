"""Exponentials and logarithms of f32 as plain arithmetic, since a loop with a call in it does not vectorize."""

from __future__ import annotations

import math
from collections.abc import Sequence

from coopmat.codegen.llvm.arithmetic import Arithmetic, Operand, constant
from coopmat.dtypes import Number, float32, int32

_FRACTION_BITS = float32.mantissa_bits
_LN_2 = math.log(2)
# So short that its product with any exponent is exact.
_LN_2_HIGH = math.floor(_LN_2 * 2**15) / 2**15
# Adding this rounds to a whole number, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# Taylor's series, lowest power first: (exp(r) - 1 - r) / r², and (2 atanh(s) - 2s) / s³ in s².
_EXP_TAIL = [1 / math.factorial(power) for power in range(2, 8)]
_ATANH_TAIL = [2 / power for power in (3, 5, 7, 9)]


class Elementary(Arithmetic):
    """Each is within three units in the last place, subnormal numbers included."""

    def unary(self, operator: str, operand: Operand) -> Operand:
        if operand.type.dtype is not float32:
            return super().unary(operator, operand)
        match operator:
            case "exp":
                return self._scale(*self._reduce(self._clamp(operand, -105, 89)))
            case "exp2":
                x = self._clamp(operand, -151, 129)
                whole, power = self._round(x)
                rest = self.combine("fmul", self.combine("fsub", x, whole), _LN_2)
                return self._scale(self._expm1(rest), power)
            case "log" | "log2":
                return self._logarithm(operand, natural=operator == "log")
            case "tanh":
                size = self.intrinsic("fabs", operand)
                excess, power = self._reduce(self._clamp(self.combine("fadd", size, size), 0, 20))
                scale = self._power_of_two(power)
                grown = self._fma(excess, scale, self.combine("fsub", scale, 1))
                return self.intrinsic("copysign", self.combine("fdiv", grown, self.combine("fadd", grown, 2)), operand)
        return super().unary(operator, operand)

    def _fma(self, left: Operand, right: Operand | Number, addend: Operand | Number) -> Operand:
        others = (each if isinstance(each, Operand) else constant(each, left.type) for each in (right, addend))
        return self.intrinsic("fmuladd", left, *others)

    def _polynomial(self, coefficients: Sequence[float], x: Operand) -> Operand:
        total = constant(coefficients[-1], x.type)
        for coefficient in coefficients[-2::-1]:
            total = self._fma(total, x, coefficient)
        return total

    def _replace(self, result: Operand, x: Operand, relation: str, bound: float, value: float) -> Operand:
        return self.select(self.combine(f"fcmp {relation}", x, bound), constant(value, x.type), result)

    def _clamp(self, x: Operand, low: float, high: float) -> Operand:
        """NaN stays."""
        x = self._replace(x, x, "olt", low, low)
        return self._replace(x, x, "ogt", high, high)

    def _bits(self, x: Operand) -> Operand:
        return self.convert("bitcast", x, x.type.of(int32))

    def _round(self, x: Operand) -> tuple[Operand, Operand]:
        """The nearest whole number, as a float and as an integer."""
        shifted = self.combine("fadd", x, _ROUNDER)
        whole = self.combine("fsub", shifted, _ROUNDER)
        return whole, self.combine("sub", self._bits(shifted), float32.encode(_ROUNDER))

    def _power_of_two(self, power: Operand) -> Operand:
        bits = self.combine("shl", self.combine("add", power, float32.bias), _FRACTION_BITS)
        return self.convert("bitcast", bits, power.type.of(float32))

    def _expm1(self, small: Operand) -> Operand:
        return self._fma(self.combine("fmul", small, small), self._polynomial(_EXP_TAIL, small), small)

    def _reduce(self, x: Operand) -> tuple[Operand, Operand]:
        """`excess` and `power` such that exp(x) = (1 + excess) × 2^power."""
        whole, power = self._round(self.combine("fmul", x, 1 / _LN_2))
        return self._expm1(self._fma(whole, _LN_2_HIGH - _LN_2, self._fma(whole, -_LN_2_HIGH, x))), power

    def _scale(self, excess: Operand, power: Operand) -> Operand:
        """In two steps, since 2^power itself may be out of range."""
        half = self.combine("ashr", power, 1)
        first, second = self._power_of_two(half), self._power_of_two(self.combine("sub", power, half))
        return self.combine("fmul", self._fma(excess, first, first), second)

    def _logarithm(self, x: Operand, *, natural: bool) -> Operand:
        subnormal = self.combine("fcmp olt", x, math.ldexp(1, 1 - float32.bias))
        bits = self._bits(self.select(subnormal, self.combine("fmul", x, 2**_FRACTION_BITS), x))
        # x = (1 + excess) × 2^power, with the first factor between √½ and √2.
        power = self.combine("ashr", self.combine("sub", bits, float32.encode(math.sqrt(0.5))), _FRACTION_BITS)
        factor = self.convert("bitcast", self.combine("sub", bits, self.combine("shl", power, _FRACTION_BITS)), x.type)
        whole = self.cast(self.select(subnormal, self.combine("sub", power, _FRACTION_BITS), power), float32)
        excess = self.combine("fsub", factor, 1)
        # log(1 + excess) = 2 atanh(s), and 2s = excess - s × excess.
        s = self.combine("fdiv", excess, self.combine("fadd", excess, 2))
        square = self.combine("fmul", s, s)
        tail = self._fma(square, self._polynomial(_ATANH_TAIL, square), self.unary("negate", excess))
        result = self._fma(s, tail, excess)
        if natural:
            result = self._fma(whole, _LN_2_HIGH, self._fma(whole, _LN_2 - _LN_2_HIGH, result))
        else:
            result = self._fma(result, 1 / _LN_2, whole)
        result = self._replace(result, x, "oeq", math.inf, math.inf)
        return self._replace(self._replace(result, x, "oeq", 0, -math.inf), x, "ult", 0, math.nan)
