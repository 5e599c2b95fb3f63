"""The math functions, against f64."""

import math

import numpy as np
import pytest
from conformance.harness import Case, check_cases, is_shader, offers, random, refused_without, rounded, wide

import coopmat as cm

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
TYPES = [(cm.float16, 2), (cm.bfloat16, 1), (cm.float32, 1), (cm.float32, 4), (cm.float64, 1)]


def spread(dtype):
    """Ordinary arguments, small and large ones, and the special ones."""
    special = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3.5, 1e-4, -3e-3, 20, -20, 60, -60, np.inf, -np.inf, np.nan]
    return rounded([*special, *np.random.default_rng(0).standard_normal(238) * 2.5], dtype)


@pytest.mark.parametrize(("dtype", "lanes"), TYPES, ids=str)
def test_rounding_to_whole_numbers_is_exact(device, dtype, lanes):
    x = np.concatenate([spread(dtype), rounded([0.5 - dtype.epsilon / 4, 1 / dtype.epsilon + 1, dtype.largest], dtype)])
    functions = {cm.floor: np.floor, cm.ceil: np.ceil, cm.trunc: np.trunc, cm.rint: np.rint}
    # The tolerance only lets a zero have either sign.
    cases = {theirs.__name__: (ours, rounded(theirs(wide(x)), dtype), 1e-30) for ours, theirs in functions.items()}
    with refused_without(device, dtype):
        check_cases(device, cases, x, lanes=lanes)


@pytest.mark.parametrize(("dtype", "lanes"), TYPES, ids=str)
@np.errstate(all="ignore")
def test_functions_are_within_their_bounds(device, dtype, lanes):
    data, exponents = spread(dtype), random(dtype, 256, 1)
    x, y, shader = wide(data), wide(exponents), is_shader(device)
    epsilon = min(dtype.epsilon, cm.float32.epsilon)
    finite, size = np.isfinite(x), np.abs(np.nan_to_num(x, posinf=0, neginf=0))
    # Shading languages promise less, and nothing outside a function's domain.
    positive = finite & (x > 0) if shader else True
    growth = 4 + 2 * size

    def case(function, exact, units=4, absolute=0.0, where=True):
        """Within `units` of the working type, plus one rounding to a narrow type."""
        relative = units * epsilon + (dtype.epsilon / 2 if dtype.is_narrow else 0)
        exact = np.where(np.abs(exact) > dtype.largest, exact * np.inf, exact)
        tolerance = relative * np.abs(exact) + absolute + 2.0 ** (1 - dtype.bias) * dtype.epsilon
        return Case(function, exact, tolerance, where, dtype)

    def unary(function, *arguments, **options):
        return case(lambda x, y: function(x), *arguments, **options)

    exact_cases = {
        "sqrt": unary(cm.sqrt, np.sqrt(x), where=positive),
        "rsqrt": unary(cm.rsqrt, 1 / np.sqrt(x), where=positive),
        "relu": unary(cm.relu, np.maximum(x, 0), 0),
        "fma": case(lambda x, y: cm.fma(x, y, y), x * y + y, 1, epsilon * np.abs(size * y)),
    }
    power = np.abs(x) ** y
    cases = exact_cases | {
        "exp": unary(cm.exp, np.exp(x), growth if shader else 4),
        "exp2": unary(cm.exp2, np.exp2(x), growth if shader else 4),
        "log": unary(cm.log, np.log(x), absolute=2.0**-21 * shader, where=positive),
        "log2": unary(cm.log2, np.log2(x), absolute=2.0**-21 * shader, where=positive),
        "sin": unary(cm.sin, np.sin(x), absolute=2.0**-11 * shader, where=finite & (size < np.pi) if shader else True),
        "cos": unary(cm.cos, np.cos(x), absolute=2.0**-11 * shader, where=finite & (size < np.pi) if shader else True),
        "tanh": unary(cm.tanh, np.tanh(x), absolute=1e-5 * shader),
        "erf": unary(cm.erf, erf(x)),
        "sigmoid": unary(cm.sigmoid, 1 / (1 + np.exp(-x)), growth + 3, where=finite if shader else True),
        "silu": unary(cm.silu, x / (1 + np.exp(-x)), growth + 4, where=finite),
        "gelu": unary(
            cm.gelu, x * erfc(-x / math.sqrt(2)) / 2, absolute=2 * epsilon * np.minimum(size, 8), where=finite
        ),
        "power": case(lambda x, y: abs(x) ** y, power, 8 + 8 * shader * np.abs(np.log2(power)), where=positive),
        "negative base": case(lambda x, y: x ** cm.rint(y), x ** np.rint(y), 128 if shader else 8, where=size > 0.01),
    }
    needs = (dtype, cm.Feature.FLOAT64_MATH) if dtype is cm.float64 else ()
    if offers(device, dtype) and not offers(device, *needs):
        check_cases(device, exact_cases, data, exponents, lanes=lanes)
    with refused_without(device, *needs):
        check_cases(device, cases, data, exponents, lanes=lanes)
