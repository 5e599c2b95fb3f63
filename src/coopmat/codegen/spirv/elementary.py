"""Float functions that are right for every argument.

Vulkan leaves GLSL's undefined for zeros, negative numbers and infinities, bounds `log` and `sin` only in absolute
terms and on a short range, and lets `tanh` overflow. Nothing here relies on `fma` being fused, except to improve
a quotient or root that is already close.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from coopmat.codegen.spirv.spec import Glsl, Op
from coopmat.codegen.spirv.terms import Term
from coopmat.dtypes import float32, int32, uint32
from coopmat.ir.types import UINT32

_SIGN, _MAGNITUDE, _FRACTION = 0x80000000, 0x7FFFFFFF, 0x007FFFFF
# A float with only these bits has 12 significant ones, so the product of two is exact.
_UPPER_HALF = 0xFFFFF000
# The first 224 bits of 2/π, least significant word first.
_TWO_OVER_PI = (0xFE5163AB, 0x3C439041, 0xDB629599, 0xF534DDC0, 0xFC2757D1, 0x4E441529, 0xA2F9836E, 0)


def call(name: str, *arguments: Term) -> Term:
    """An IR operator on scalars, as a call to a function that the module defines once."""
    module, type = arguments[0].module, arguments[0].type

    def write(*parameters: int) -> int:
        return FUNCTIONS[name](*(Term(module, each, type) for each in parameters)).id

    function = module.function(name, type, [type] * len(arguments), write)
    return Term.emit(module, Op.FunctionCall, type, function, *(each.id for each in arguments))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _upper_half(x: Term) -> Term:
    return (x.bitcast(uint32) & _UPPER_HALF).bitcast(float32)


def _split(number: float) -> tuple[float, float]:
    fraction, exponent = math.frexp(number)
    upper = math.ldexp(math.floor(fraction * 4096), exponent - 12)
    return upper, number - upper


def _clamped(x: Term, limit: float) -> Term:
    return x.replaced(x > limit, limit).replaced(x < -limit, -limit)


def _with_sign_flipped(x: Term, sign: Term) -> Term:
    return (x.bitcast(uint32) ^ sign & _SIGN).bitcast(float32)


def _is_approximate(x: Term) -> bool:
    """Whether division and square roots come from a GPU's estimates, and not from IEEE instructions."""
    return x.type.dtype is float32 and not x.module.target.software


def _divide(x: Term, y: Term) -> Term:
    """One Newton step makes exact quotients exact, which floor division depends on."""
    if not _is_approximate(x):
        return x / y
    scale = y.like(1).replaced(abs(y) > 2.0**126, 0.25)  # or the reciprocal would be flushed to zero
    x, y = x * scale, y * scale
    estimate = x / y
    better = estimate + (-estimate).fma(y, x) / y
    return estimate.replaced((abs(better) < math.inf) & (abs(better) > 0), better)


def _sqrt(x: Term) -> Term:
    root = x.apply(Glsl.Sqrt)
    if _is_approximate(x):
        root = root + (-root).fma(root, x) / (root + root)
    return root.replaced(x.equals(0) | x.equals(math.inf), x).replaced(x < 0, math.nan)


def _rsqrt(x: Term) -> Term:
    estimate = x.apply(Glsl.InverseSqrt) if x.type.dtype is float32 else 1 / x.apply(Glsl.Sqrt)
    return estimate.replaced(x.equals(0) | x.equals(math.inf), 1 / x).replaced(x < 0, math.nan)


def _scaled_exp2(whole: Term, fraction: Term) -> Term:
    """2 ** (whole + fraction), in two steps so that it overflows and underflows as it should."""
    exponent = whole.replaced(whole.is_nan(), 0).cast(int32)
    first = exponent >> 1
    factors = [(each + float32.bias << float32.mantissa_bits).bitcast(float32) for each in (first, exponent - first)]
    return (fraction.apply(Glsl.Exp2) * factors[0] * factors[1]).replaced(fraction.is_nan(), fraction)


def _exp2(x: Term) -> Term:
    x = _clamped(x, 200)
    whole = x.apply(Glsl.RoundEven)
    return _scaled_exp2(whole, x - whole)


def _exp(x: Term) -> Term:
    x = _clamped(x, 128)
    whole, (upper, lower) = (x * (1 / math.log(2))).apply(Glsl.RoundEven), _split(math.log(2))
    return _scaled_exp2(whole, whole.fma(-lower, whole.fma(-upper, x)) * (1 / math.log(2)))


def _wide_log2(x: Term) -> tuple[Term, Term]:
    """The logarithm of a finite, non-zero |x| as a sum, whose first term has 12 significant bits."""
    bits = (x.bitcast(uint32) & _MAGNITUDE).bitcast(int32)
    subnormal = bits < _FRACTION + 1
    bits = bits.replaced(subnormal, bits.cast(float32).bitcast(int32) - (149 << float32.mantissa_bits))
    exponent = bits - float32.encode(math.sqrt(0.5)) >> float32.mantissa_bits
    mantissa = (bits - (exponent << float32.mantissa_bits)).bitcast(float32)

    # log(mantissa) is 2 atanh(ratio), and the series' first term is carried in two parts.
    above, below = mantissa - 1, mantissa + 1
    ratio = above / below
    ratio_upper, below_upper = _upper_half(ratio), _upper_half(below)
    below_lower = mantissa - (below_upper - 1)
    ratio_lower = (above - ratio_upper * below_upper - ratio_upper * below_lower) / below
    factor = 2 / math.log(2)
    factor_upper, factor_lower = _split(factor)
    square = ratio * ratio
    tail = square * _polynomial(square, [factor / power for power in range(3, 13, 2)])
    leading, rest = ratio_upper * factor_upper, ratio.fma(tail + factor_lower, ratio_lower * factor_upper)
    whole = exponent.cast(float32)
    upper = _upper_half(whole + leading + rest)
    return upper, whole - upper + leading + rest


def _is_zero(x: Term) -> Term:
    """By its bits, since a comparison may flush a subnormal."""
    return (x.bitcast(uint32) & _MAGNITUDE).equals(0)


def _logarithm(x: Term, scale: float) -> Term:
    (upper, lower), (scale_upper, scale_lower) = _wide_log2(x), _split(scale)
    result = upper.fma(scale_upper, upper.fma(scale_lower, lower * scale)) if scale != 1 else upper + lower
    result = result.replaced(~(x < math.inf), x).replaced(x.bitcast(int32) < 0, math.nan)
    return result.replaced(_is_zero(x), -math.inf)


def _power(x: Term, y: Term) -> Term:
    upper, lower = _wide_log2(x)
    extreme = _is_zero(x) | abs(x).equals(math.inf)
    bounded = _clamped(y, 2.0**40)  # beyond that every base but 1 gives zero or infinity
    bounded_upper = _upper_half(bounded)
    leading, rest = bounded_upper * upper, (bounded - bounded_upper).fma(upper, bounded * lower)
    whole = _clamped(leading + rest, 200).apply(Glsl.RoundEven)
    result = _scaled_exp2(whole, _clamped(leading - whole + rest, 1))
    result = result.replaced(extreme, x.like(math.inf).replaced(_is_zero(x) ^ (y < 0), 0))

    is_whole = y.apply(Glsl.Floor).equals(y)
    is_odd = is_whole & ~(y * 0.5).apply(Glsl.Floor).equals(y * 0.5)
    result = result.replaced(is_odd, _with_sign_flipped(result, x.bitcast(uint32)))
    undefined = ((x.bitcast(int32) < 0) & ~extreme & ~is_whole) | x.is_nan() | y.is_nan()
    return result.replaced(undefined, math.nan).replaced(x.equals(1) | _is_zero(y), 1)


def _tanh(x: Term) -> Term:
    # Near zero, five levels of Lambert's continued fraction.
    square = x * x
    near = x * (1 - square * _polynomial(square, [315, 14]) / _polynomial(square, [945, 420, 15]))
    far = 1 - 2 / (_exp(_clamped(abs(x), 10) * 2) + 1)
    return near.replaced(abs(x) > 0.625, _with_sign_flipped(far, x.bitcast(uint32)))


def _multiply_wide(x: Term, y: Term) -> tuple[Term, Term]:
    module = x.module
    product = Term(module, module.pure(Op.UMulExtended, module.pair(UINT32), x.id, y.id), UINT32)
    return product.member(0, UINT32), product.member(1, UINT32)


def _quarter_turns(x: Term) -> tuple[Term, Term]:
    """|x| as a count of quarter turns and an angle within π/4 of zero, by Payne and Hanek's method."""
    bits = x.bitcast(uint32) & _MAGNITUDE
    # Only 96 bits of 2/π matter: higher ones add whole turns, and lower ones too little.
    position = 280 - (bits >> float32.mantissa_bits)
    words = [bits.like(word) for word in _TWO_OVER_PI[:4]]
    for start in range(1, 5):
        chosen = (position >> 5).equals(start)
        words = [word.replaced(chosen, other) for word, other in zip(words, _TWO_OVER_PI[start:], strict=False)]
    shift = position & 31
    window = [words[each] >> shift | words[each + 1] << 1 << 31 - shift for each in range(3)]

    mantissa = bits & _FRACTION | _FRACTION + 1
    _, carried = _multiply_wide(mantissa, window[0])
    low, high = _multiply_wide(mantissa, window[1])
    low = low + carried
    high = high + mantissa * window[2]
    high = high.replaced(low < carried, high + 1) + (low >> 31)  # `low` is now read as signed
    turns = high + (1 << 29) >> 30
    fraction = low.bitcast(int32).cast(float32).fma(2.0**-32, (high - (turns << 30)).bitcast(int32).cast(float32))
    small = abs(x) < math.pi / 4
    return turns.replaced(small, 0), (fraction * (math.pi / 2**31)).replaced(small, abs(x))


def _sine(x: Term, lead: int) -> Term:
    """The sine of |x| plus `lead` quarter turns."""
    turns, angle = _quarter_turns(x)
    turns, square = turns + lead, angle * angle
    series = [(-1) ** (power // 2) / math.factorial(power) for power in range(11)]
    sine = (angle * square).fma(_polynomial(square, series[3::2]), angle)
    result = sine.replaced((turns & 1).equals(1), _polynomial(square, series[::2]))
    return _with_sign_flipped(result, turns << 30).replaced(~(abs(x) < math.inf), math.nan)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "divide": _divide,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": _exp,
    "exp2": _exp2,
    "log": lambda x: _logarithm(x, math.log(2)),
    "log2": lambda x: _logarithm(x, 1),
    "power": _power,
    "tanh": _tanh,
    "sin": lambda x: _with_sign_flipped(_sine(x, 0), x.bitcast(uint32)),
    "cos": lambda x: _sine(x, 1),
}
