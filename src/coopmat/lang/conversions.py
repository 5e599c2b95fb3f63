"""Any cast, in terms of the few that the IR has."""

from __future__ import annotations

import math

from coopmat import dtypes
from coopmat.dtypes import DType, bfloat16, bool_, float32, float64, int32, tfloat32, uint32
from coopmat.ir import ops
from coopmat.lang.context import builder, current

_FLOAT32_INFINITY = float32.encode(math.inf)
_EXACT_INTEGERS = 2 << float32.mantissa_bits


def working_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    if not dtype.is_narrow:
        return dtype
    return float32 if dtype.is_float else int32 if dtype.is_signed else uint32


def widen(value: ops.Value) -> ops.Value:
    return convert(value, working_type(value.type.dtype)) if value.type.dtype.is_narrow else value


def convert(value: ops.Value, dtype: DType) -> ops.Value:
    source = value.type.dtype
    if source is dtype:
        return value
    build = builder()
    if isinstance(value, ops.Constant):
        return build.cast(value, dtype)
    if source is bool_:
        return build.select(value, build.constant(1, value.type.of(dtype)), 0)
    if source.is_narrow:
        wide = _decode(value) if source.is_float else build.cast(value, working_type(source))
        return convert(build.cast(wide, float32) if dtype.is_float else wide, dtype)
    if dtype is bool_:
        return build.compare("not_equal", value, 0)
    if dtype.is_integer:
        wide = _truncate(value, dtype) if source.is_float else build.cast(value, working_type(dtype))
        return build.cast(wide, dtype)
    if dtype.is_narrow:
        if source.is_integer and dtype.largest > _EXACT_INTEGERS:
            value = _shorten(value)
        return _encode(_round_to_odd(value) if source is float64 else build.cast(value, float32), dtype)
    return build.cast(value, dtype)


def _reinterpret(value: ops.Value, dtype: DType) -> ops.Value:
    return builder().bitcast(value, value.type.of(dtype))


def _truncate(value: ops.Value, dtype: DType) -> ops.Value:
    """Float to integer, saturating, with NaN as zero."""
    build = builder()
    low, high = dtype.bounds
    too_low = build.compare("less", value, low)
    too_high = build.compare("less_equal", build.constant(high + 1, value.type), value)
    fits = build.binary("and", build.compare("equal", value, value), build.unary("not", too_high))
    safe = build.select(build.binary("and", fits, build.unary("not", too_low)), value, 0)
    result = build.cast(safe, working_type(dtype))
    result = build.select(too_low, build.constant(low, result.type), result)
    return build.select(too_high, build.constant(high, result.type), result)


def _round_to_odd(value: ops.Value) -> ops.Value:
    """f64 to f32 such that rounding it again gives what rounding once would."""
    build = builder()
    near = build.cast(value, float32)
    exact, rounded = build.unary("absolute", value), build.unary("absolute", build.cast(near, float64))
    bits = _reinterpret(near, uint32)
    went_up = build.compare("less", exact, rounded)
    inexact = build.binary("or", went_up, build.compare("less", rounded, exact))
    truncated = build.select(went_up, build.binary("subtract", bits, 1), bits)
    return _reinterpret(build.select(inexact, build.binary("or", truncated, 1), bits), float32)


def _shorten(value: ops.Value) -> ops.Value:
    """The same for an integer: bytes that f32 cannot hold become one sticky bit."""
    build, dtype, result = builder(), value.type.dtype, value
    for dropped in range(8, dtype.bits - float32.mantissa_bits, 8):
        limit, mask = _EXACT_INTEGERS << dropped - 8, (1 << dropped) - 1
        large = build.compare("less", build.constant(limit, value.type), value)
        if dtype.is_signed:
            large = build.binary("or", large, build.compare("less", value, -limit))
        sticky = build.binary("add", build.binary("and", value, mask), mask)
        result = build.select(large, build.binary("and", build.binary("or", value, sticky), ~mask), result)
    return result


def _rounded(bits: ops.Value, dropped: int) -> ops.Value:
    """To the nearest multiple of 2^`dropped`, with ties to even, once the bits below that are ignored."""
    binary = builder().binary
    odd = binary("and", binary("shift_right", bits, dropped), 1)
    return binary("add", binary("add", bits, odd), (1 << dropped - 1) - 1)


def _encode(value: ops.Value, dtype: DType) -> ops.Value:
    """f32 to a narrow float."""
    build = builder()
    if dtype in current().target.conversions:
        return build.cast(value, dtype)
    binary, bits = build.binary, _reinterpret(value, uint32)
    dropped = float32.mantissa_bits - dtype.mantissa_bits
    magnitude = binary("and", bits, 0x7FFFFFFF)
    is_number = build.compare("less_equal", magnitude, _FLOAT32_INFINITY)
    if dtype is tfloat32:
        rounded = binary("and", binary("add", bits, 1 << dropped - 1), -1 << dropped)
        return _reinterpret(build.select(is_number, rounded, 0x7FC00000), dtype)
    if dtype is bfloat16:  # which is an f32's upper half, sign and all
        code = build.select(is_number, _rounded(bits, dropped), dtype.encode(math.nan) << dropped)
        code = binary("shift_right", code, dropped)
    else:
        code = binary("shift_right", _rounded(magnitude, dropped), dropped)
        code = binary("subtract", code, float32.bias - dtype.bias << dtype.mantissa_bits)
        # Adding this leaves a subnormal's rounded code in the low bits.
        magic = math.ldexp(1, 1 - dtype.bias + dropped)
        shifted = _reinterpret(binary("add", _reinterpret(magnitude, float32), magic), uint32)
        subnormal = build.compare("less", magnitude, float32.encode(math.ldexp(1, 1 - dtype.bias)))
        code = build.select(subnormal, binary("subtract", shifted, float32.encode(magic)), code)
        code = binary("minimum", code, dtype.encode(math.inf))
        sign = binary("and", binary("shift_right", bits, 32 - dtype.bits), 1 << dtype.bits - 1)
        code = build.select(is_number, binary("or", code, sign), dtype.encode(math.nan))
    return _reinterpret(build.cast(code, dtypes.integer(dtype.bits, signed=False)), dtype)


def _decode(value: ops.Value) -> ops.Value:
    """A narrow float to f32."""
    build, dtype = builder(), value.type.dtype
    if dtype is tfloat32:
        return _reinterpret(value, float32)
    if current().target._widens(dtype):
        return build.cast(value, float32)
    binary = build.binary
    code = build.cast(_reinterpret(value, dtypes.integer(dtype.bits, signed=False)), uint32)
    if dtype is bfloat16:
        return _reinterpret(binary("shift_left", code, 16), float32)
    magnitude = binary("and", code, (1 << dtype.bits - 1) - 1)
    placed = binary("shift_left", magnitude, float32.mantissa_bits - dtype.mantissa_bits)
    normal = binary("add", placed, float32.bias - dtype.bias << float32.mantissa_bits)
    tiny = binary("multiply", build.cast(magnitude, float32), math.ldexp(dtype.epsilon, 1 - dtype.bias))
    is_tiny = build.compare("less", magnitude, 1 << dtype.mantissa_bits)
    is_finite = build.compare("less_equal", magnitude, dtype.encode(dtype.largest))
    bits = build.select(is_tiny, _reinterpret(tiny, uint32), normal)
    bits = build.select(is_finite, bits, binary("or", placed, _FLOAT32_INFINITY))
    sign = binary("shift_left", binary("xor", code, magnitude), 32 - dtype.bits)
    return _reinterpret(binary("or", bits, sign), float32)
