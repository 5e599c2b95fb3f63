"""Every conversion, and every value of the narrow floats."""

import numpy as np
import pytest
from conformance.harness import (
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    Case,
    check_cases,
    offers,
    random,
    refused_without,
    rounded,
    wide,
)

import coopmat as cm

ALL = (cm.bool_, *INTEGERS, *FLOATS)


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def sticky(number):
    """An integer as an f64 that rounds to any narrower float as the integer does."""
    spare = max(0, abs(number).bit_length() - 52)
    kept = abs(number) >> spare | bool(abs(number) % (1 << spare))
    return float(kept << spare) * (-1 if number < 0 else 1)


def converted(values, dtype):
    if values.dtype == dtype.numpy and dtype is not cm.tfloat32:
        return values
    values = wide(values)
    if dtype is cm.bool_:
        return values != 0
    if dtype.is_float:
        exact = values.dtype.kind == "f" or dtype is cm.float64
        return rounded(values if exact else [sticky(int(each)) for each in values], dtype)
    if values.dtype.kind != "f":
        return values.astype(dtype.numpy)
    low, high = dtype.bounds
    return np.array([int(min(max(each, low), high)) if each == each else 0 for each in values.tolist()], dtype.numpy)


def samples(dtype):
    """Values at and around the limits of every other type."""
    if dtype.bits == 8:
        return np.array([False, True]) if dtype is cm.bool_ else every_value(dtype)
    powers = [sign * 2**bits for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1)]
    if dtype.is_integer:
        # The last three lie just past a tie, which rounding twice would miss.
        numbers = [power + step for power in powers for step in (-1, 0, 1)]
        numbers += [2**30 + 2**22 + 1, 2**30 + 2**19 - 1, 2**60 + 2**36 + 1]
        return np.concatenate([np.array([dtype.round(each) for each in numbers], dtype.numpy), random(dtype, 50)])
    numbers = [float(power) * scale for power in powers for scale in (1 - dtype.epsilon / 2, 1, 1.5)]
    numbers += [0.0, -0.0, 0.4, -0.9, 127.9, -128.9, 255.5, 464, 65519, 65520, 1e-7, 1e300, np.inf, -np.inf, np.nan]
    return rounded([*numbers, *wide(random(dtype, 40)) * 100], dtype)


def cast_case(values, dtype):
    return Case(lambda x: x.astype(dtype), converted(values, dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("source", "lanes"), [*((dtype, 1) for dtype in ALL), (cm.int8, 4), (cm.float16, 2), (cm.float32, 4)], ids=str
)
def test_each_type_converts_to_every_other(device, source, lanes):
    values = samples(source)
    cases = {str(dtype): cast_case(values, dtype) for dtype in (*ALL, cm.tfloat32) if offers(device, dtype)}
    with refused_without(device, source):
        check_cases(device, cases, values, lanes=lanes)


@pytest.mark.parametrize("dtype", [cm.int64, cm.float64], ids=str)
def test_wide_values_need_the_targets_support(device, dtype):
    values = samples(cm.int32)
    with refused_without(device, dtype):
        check_cases(device, {"cast": cast_case(values, dtype)}, values)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly(device, dtype):
    values = every_value(dtype)
    check_cases(device, {"f32": cast_case(values, cm.float32)}, values, lanes=16)


def around_ties(dtype, source):
    """The point halfway between each value and the next, and the `source` on either side of it."""
    values = wide(every_value(cm.bfloat16 if dtype is cm.tfloat32 else dtype))
    values = np.unique(np.abs(values[np.isfinite(values)]))
    steps = np.diff(values)
    ties = values + np.append(steps, steps[-1]) / (16 if dtype is cm.tfloat32 else 2)
    ties = (ties * np.random.default_rng(0).choice([-1, 1], ties.size)).astype(source.numpy)
    return np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.copysign(np.inf, ties))])


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, cm.tfloat32], ids=str)
def test_every_tie_rounds_the_right_way(device, dtype):
    values = around_ties(dtype, cm.float32)[:: 7 if dtype is cm.tfloat32 else 1]
    check_cases(device, {str(dtype): cast_case(values, dtype)}, values, lanes=16)


def test_f64_narrows_in_one_rounding(device):
    types = (*NARROW_FLOATS, cm.tfloat32)
    values = np.concatenate([around_ties(dtype, cm.float64)[:: 1 if dtype.bits == 8 else 211] for dtype in types])
    with refused_without(device, cm.float64):
        check_cases(device, {str(dtype): cast_case(values, dtype) for dtype in types}, values, lanes=4)


def test_constants_convert_as_run_time_values_do(device):
    numbers = [-0.0, 0.1, -300.7, 1e-6, 65520.0, np.inf, -np.inf, np.nan]
    lanes = np.arange(len(numbers), dtype=np.int32)

    def case(dtype):
        return Case(
            lambda _: cm.vector([cm.cast(each, dtype) for each in numbers]), converted(np.array(numbers), dtype)
        )

    check_cases(device, {str(dtype): case(dtype) for dtype in ALL if offers(device, dtype)}, lanes, lanes=len(lanes))
