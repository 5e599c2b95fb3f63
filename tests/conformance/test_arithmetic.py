"""Operators on scalars and vectors of every type."""

import operator

import numpy as np
import pytest
from conformance.harness import (
    FLOATS,
    INTEGERS,
    Case,
    check,
    check_cases,
    is_shader,
    offers,
    output,
    random,
    raw,
    refused_without,
    rounded,
    small,
    wide,
)

import coopmat as cm

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def pairs(special, dtype, count=96):
    """Every pair of special values, then random ones."""
    x, y = (each.ravel() for each in np.meshgrid(special, special))
    return np.concatenate([x, random(dtype, count, 1)]), np.concatenate([y, random(dtype, count, 2)])


def integer_pairs(dtype):
    low, high = dtype.bounds
    special = {0, 1, 3, 7, dtype.bits - 1, dtype.bits, 33, high - 1, high, low, max(low, -1), max(low, -7)}
    return pairs(np.array(sorted(special), dtype.numpy), dtype)


def like_numpy(functions, *inputs):
    with np.errstate(all="ignore"):
        return {name: (function, function(*inputs)) for name, function in functions.items()}


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [*((dtype, 1) for dtype in INTEGERS), (cm.int8, 16), (cm.uint16, 2), (cm.int32, 4), (cm.uint32, 8), (cm.int64, 2)],
    ids=str,
)
def test_integer_operators_wrap_and_floor_as_numpys_do(device, dtype, lanes):
    x, y = integer_pairs(dtype)
    names = "add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"
    functions = {each.__name__: each for each in (*map(vars(operator).get, names), *COMPARISONS)} | {
        "-x": lambda x, y: -x,
        "~x": lambda x, y: ~x,
        "abs": lambda x, y: abs(x),
        "x // 8": lambda x, y: x // 8,
        "x % 8": lambda x, y: x % 8,
        "x // 7": lambda x, y: x // 7,
        "x % 7": lambda x, y: x % 7,
        "100 // y": lambda x, y: 100 // y,
        "5 - x": lambda x, y: 5 - x,
        "x ** 5": lambda x, y: x**5,
        "x << 3 >> 2": lambda x, y: x << 3 >> 2,
        "1 << (y & 7)": lambda x, y: 1 << (y & 7),
        "x + 1 > x": lambda x, y: x + 1 > x,
        "(x + 100) * 3 >> 1": lambda x, y: (x + 100) * 3 >> 1,
    }
    if dtype.is_signed:
        functions |= {"x // -4": lambda x, y: x // -4, "x % -3": lambda x, y: x % -3}
    cases = like_numpy(functions, x, y) | {
        "minimum": (cm.minimum, np.minimum(x, y)),
        "max": (lambda x, y: max(x, y, 3), np.maximum(np.maximum(x, y), 3)),
        "where": (lambda x, y: cm.where(x < y, x, 9), np.where(x < y, x, 9).astype(x.dtype)),
        "cdiv": (lambda x, y: cm.cdiv(x, 6), x // 6 + (x % 6 != 0)),
        "fma": (lambda x, y: cm.fma(x, y, x), x * y + x),
    }
    with refused_without(device, dtype):
        check_cases(device, cases, x, y, lanes=lanes)


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [*((dtype, 1) for dtype in FLOATS), (cm.float16, 2), (cm.bfloat16, 8), (cm.float32, 16), (cm.float64, 4)],
    ids=str,
)
@np.errstate(all="ignore")
def test_float_operators_round_once(device, dtype, lanes):
    special = [0.0, -0.0, 1.0, -1.5, 2.5, 7.0, 2.0 ** (-1 - dtype.bias), dtype.largest, np.inf, -np.inf, np.nan]
    x, y = pairs(rounded(special, dtype), dtype)
    left, right = wide(x), wide(y)
    # Shaders divide to within 2.5 units, and only by a number whose reciprocal is normal.
    slack = 3 * dtype.epsilon * np.abs(left / right) if is_shader(device) else 0
    divisible = ~(np.abs(right) > 2.0**126) if is_shader(device) else True
    nonzero = (left != 0) | (right != 0)

    def case(function, tolerance=0, where=True, reference=None):
        return Case(function, rounded((reference or function)(left, right), dtype), tolerance, where)

    cases = {each.__name__: (each, each(left, right)) for each in COMPARISONS} | {
        "add": case(operator.add),
        "subtract": case(operator.sub),
        "multiply": case(operator.mul),
        "divide": case(operator.truediv, slack, divisible),
        "-x": case(lambda x, y: -x),
        "abs": case(lambda x, y: abs(x)),
        "2 - x": case(lambda x, y: 2 - x, where=left != 2),
        "x * 0.5": case(lambda x, y: x * 0.5),
        "x ** 2": case(lambda x, y: x**2),
        "minimum": case(cm.minimum, where=nonzero, reference=np.minimum),
        "maximum": case(cm.maximum, where=nonzero, reference=np.maximum),
        "where": case(lambda x, y: cm.where(x < y, y, -2), reference=lambda x, y: np.where(x < y, y, -2)),
        "x != x": (lambda x, y: x != x, np.isnan(left)),
    }
    with refused_without(device, dtype):
        check_cases(device, cases, x, y, lanes=lanes)


@pytest.mark.parametrize(("dtype", "lanes"), [(cm.float16, 2), (cm.float32, 1), (cm.float64, 1)], ids=str)
@np.errstate(all="ignore")
def test_floats_floor_divide_as_numpys_do(device, dtype, lanes):
    x, y = pairs(rounded([0, 0.1, 1, -1, 3, -7.5, 60000, 1e20, np.inf, -np.inf, np.nan], dtype), dtype)
    quotient, remainder = np.divmod(x, y)
    large = np.abs(wide(quotient)) * dtype.epsilon > 0.125  # where the division's own rounding shows
    tolerance = np.where(large, 4 * dtype.epsilon * np.abs(wide(quotient)), 2.0**-100)
    cases = {"//": (operator.floordiv, quotient, tolerance), "%": (operator.mod, remainder, 2.0**-100)}
    with refused_without(device, dtype):
        check_cases(device, cases, x, y, lanes=lanes)


@pytest.mark.parametrize("lanes", [1, 4])
def test_bools(device, lanes):
    x, y = pairs(np.array([False, True]), cm.bool_, 12)
    functions = {each.__name__: each for each in (operator.and_, operator.or_, operator.xor, *COMPARISONS)}
    cases = like_numpy(functions | {"~x": lambda x, y: ~x, "x & True": lambda x, y: x & True}, x, y) | {
        "x + y": (operator.add, x.astype(np.int32) + y),
        "x * 2.5": (lambda x, y: x * 2.5, x * np.float32(2.5)),
        "where": (lambda x, y: cm.where(x, y, ~y), x == y),
    }
    check_cases(device, cases, x, y, lanes=lanes)


def test_mixed_types_promote(device):
    types = cm.int8, cm.uint8, cm.int32, cm.float16, cm.bfloat16, cm.float8_e4m3
    inputs = i8, u8, i32, f16, bf16, e4m3 = [random(dtype, 64, seed) for seed, dtype in enumerate(types)]
    ratio = (wide(i8) / (u8 | 1)).astype(np.float32)
    cases = {
        "i8 + i32": (lambda *x: x[0] + x[2], i8 + i32),
        "u8 * i32": (lambda *x: x[1] * x[2], u8 * i32),
        "u8 < i32": (lambda *x: x[1] < x[2] >> 23, u8 < i32 >> 23),
        "i8 / u8": (lambda *x: x[0] / (x[1] | 1), ratio, 3 * cm.float32.epsilon * np.abs(ratio)),
        "i8 * 0.5": (lambda *x: x[0] * 0.5, i8 * np.float32(0.5)),
        "i8 * f16": (lambda *x: x[0] * x[3], rounded(i8 * wide(f16), cm.float32)),
        "f16 * bf16": (lambda *x: x[3] * x[4], rounded(wide(f16) * wide(bf16), cm.float32)),
        "e4m3 + f16": (lambda *x: x[5] + x[3], rounded(wide(e4m3) + wide(f16), cm.float16)),
        "f16 * 0.1": (lambda *x: x[3] * 0.1, f16 * np.float16(0.1)),
        "i32 >> u8": (lambda *x: x[2] >> (x[1] & 63), i32 >> (u8 & 63)),
    }
    check_cases(device, cases, *inputs)


def test_vectors_are_built_sliced_and_mixed_with_scalars(device):
    x, y = random(cm.int16, 256, 1), random(cm.int16, 256, 2)
    left, right = x.reshape(-1, 8), y.reshape(-1, 8)
    cases = {
        "reversed": (lambda x, y: x[::-1], left[:, ::-1]),
        "halves": (lambda x, y: cm.vector([y[4:], x[:4]]), np.hstack([right[:, 4:], left[:, :4]])),
        "pieces": (
            lambda x, y: cm.vector([x[1:3], 7, y[-1], x[::2]]),
            np.hstack([left[:, 1:3], np.full_like(left[:, :1], 7), right[:, 7:], left[:, ::2]]),
        ),
        "scalar": (lambda x, y: x * y[5], left * right[:, 5:6]),
        "sum": (lambda x, y: x - sum(y), left - right.sum(1, np.int16, keepdims=True)),
        "one condition": (lambda x, y: cm.where(x[0] < 0, x, y), np.where(left[:, :1] < 0, left, right)),
    }
    check_cases(device, {name: (each, value.ravel()) for name, (each, value) in cases.items()}, x, y, lanes=8)


def test_bit_casts_regroup_lowest_bits_first(device):
    x = random(cm.uint32, 128)
    as_floats = (x & 0x3FFFFFFF | 0x20000000).view(np.float32)
    cases = {
        "i32": (lambda x: cm.bitcast(x, cm.int32) >> 3, x.view(np.int32) >> 3),
        "f32": (lambda x: cm.bitcast(x & 0x3FFFFFFF | 0x20000000, cm.float32) * 2, as_floats * 2),
        "i8": (lambda x: cm.bitcast(x, cm.int8)[1::4], x.view(np.int8)[1::4]),
        "u16": (lambda x: cm.bitcast(x, cm.uint16)[1::2], x.view(np.uint16)[1::2]),
        "f16": (lambda x: -cm.bitcast(x & 0xB7FFB7FF, cm.float16)[::2], -(x & 0xB7FFB7FF).view(np.float16)[::2]),
        "bytes": (lambda x: cm.bitcast(cm.bitcast(x, cm.uint8) + 1, cm.uint32), (x.view(np.uint8) + 1).view(np.uint32)),
    }
    if offers(device, cm.uint64):
        cases["u64"] = lambda x: cm.bitcast(cm.bitcast(x, cm.uint64) >> 12, cm.uint32), (x.view("u8") >> 12).view("u4")
    for lanes in (2, 4):
        check_cases(device, cases, x, lanes=lanes)


def test_bit_counts(device):
    x = np.concatenate([np.int32([0, 1, -1, -(2**31)]), random(cm.int32, 124) >> np.arange(124, dtype=np.int32) % 32])
    zeros = np.int32([32 - each.bit_length() for each in raw(x).tolist()])
    cases = {"popcount": (cm.popcount, np.bitwise_count(raw(x)).astype(np.int32)), "zeros": (cm.leading_zeros, zeros)}
    for lanes in (1, 4):
        check_cases(device, cases, x, lanes=lanes)


def test_packed_dots_take_each_pair_of_signs(device):
    x, y = pairs(np.uint32([0x80808080, 0xFFFFFFFF, 0x7F7F7F7F]), cm.uint32)

    def case(left, right):
        sums = (x.view(left.numpy).astype(np.int64) * y.view(right.numpy)).reshape(-1, 4).sum(1)
        total = cm.int32 if left.is_signed or right.is_signed else cm.uint32

        def dot(x, y):
            long = cm.packed_dot(cm.bitcast(cm.vector([x, x]), left), cm.bitcast(cm.vector([y, y]), right))
            return cm.packed_dot(cm.bitcast(x, left), cm.bitcast(y, right), x.astype(total)) + long

        return dot, (3 * sums + x).astype(total.numpy)

    signs = cm.int8, cm.uint8
    check_cases(device, {f"{left} · {right}": case(left, right) for left in signs for right in signs}, x, y)


def test_packed_dots_by_lane(device, lanes=2):
    x, y = pairs(np.uint32([0x80808080, 0x80008000, 0xFFFFFFFF, 0x7F7F7F7F]), cm.uint32)

    def case(x, y, left, right, total):
        products = x.view(left.numpy).astype(np.float64) * y.view(right.numpy).astype(np.float64)
        sums = products.reshape(len(x), -1).sum(1).astype(np.int64) + 77
        return lambda x, y: cm.packed_dot(x, y, 77, factors=(left, right)), sums.astype(total.numpy)

    i8, u8 = cm.int8, cm.uint8
    integers = [(i8, i8, cm.int32), (i8, u8, cm.int32), (u8, i8, cm.int32), (u8, u8, cm.uint32)]
    cases = {str(types): case(x, y, *types) for types in [*integers, (cm.int16, cm.int16, cm.int32)]}
    check_cases(device, cases, x, y, lanes=lanes)
    x, y = (small(cm.bfloat16, 512, seed).view(np.uint32) for seed in (0, 1))
    check_cases(device, {"bf16": case(x, y, cm.bfloat16, cm.bfloat16, cm.float32)}, x, y, lanes=lanes)


@cm.kernel
def write_arguments(out: cm.View, count, scale, flag, byte: cm.int8, half: cm.float16, word: cm.uint32):
    for index, value in enumerate((count, scale, flag, byte, half, word >> 16)):
        out[index] = value


@cm.kernel
def write_argument(out: cm.View, before, value):
    out[0] = value - before


def test_numbers_are_run_time_arguments(device):
    for values in [(-7, 2.5, True, -128, 0.333251953125, 2**32 - 1), (2**20, -0.125, False, 127, -65504.0, 65536)]:
        out = output(device, (6,), cm.float32)
        write_arguments.launch(out.array, *values, grid=1, workgroup=1)
        check(out.result(), [*values[:5], values[5] >> 16])


@pytest.mark.parametrize(("dtype", "value"), [(cm.int64, -(2**62) - 12345), (cm.float64, 1 / 3)], ids=str)
def test_wide_numbers_arrive_whole(device, dtype, value):
    with refused_without(device, dtype):
        out = output(device, (1,), dtype)
        write_argument.launch(out.array, 1, value, grid=1, workgroup=1)
        check(out.result(), value - 1)
