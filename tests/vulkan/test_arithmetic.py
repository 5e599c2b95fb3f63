"""Floats beyond what Vulkan promises: whole domains, and no algebra behind the kernel's back."""

import numpy as np
import pytest
from conformance.harness import Case, check_cases, rounded, wide
from support import with_target

import coopmat as cm

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 1e30, -1e30, 3.4e38, np.inf, -np.inf, np.nan]


def arguments(seed):
    """Every magnitude, ordinary ones, ones near 1, and ones near multiples of π/2."""
    generator, count = np.random.default_rng(seed), 4096
    anywhere = generator.choice([-1, 1], count) * 2 ** generator.uniform(-126, 128, count)
    near_one = 1 + generator.standard_normal(count) * 2 ** generator.uniform(-24, -1, count)
    turns = np.pi / 2 * np.rint(2 ** generator.uniform(0, 24, count))
    ordinary = generator.standard_normal(count) * generator.choice([1, 30], count)
    return rounded(np.concatenate([SPECIAL, anywhere, near_one, turns, ordinary]), cm.float32)


def within(units, function, exact):
    """`units` in the last place."""
    exact = np.where(np.isinf(rounded(exact, cm.float32)), exact * np.inf, exact)
    tolerance = units * np.ldexp(cm.float32.epsilon, np.frexp(exact)[1] - 1)
    return Case(function, exact, np.where(exact == 0, 0, tolerance), True, cm.float32)


@pytest.fixture(scope="module")
def gpu(device):
    """The device, with the code that a real GPU gets."""
    return with_target(device, device.target.replace(software=False))


@np.errstate(all="ignore")
def test_functions_hold_over_their_whole_domains(gpu):
    data = arguments(0)
    x = wide(data)
    cases = {
        name: within(4, getattr(cm, name), getattr(np, name)(x))
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh")
    }
    cases |= {"sqrt": within(1, cm.sqrt, np.sqrt(x)), "rsqrt": within(2.5, cm.rsqrt, 1 / np.sqrt(x))}
    check_cases(gpu, cases, data)


@np.errstate(all="ignore")
def test_powers_and_quotients_hold_over_their_whole_domains(gpu):
    bases, generator = arguments(1), np.random.default_rng(2)
    exponents = generator.uniform(-130, 130, bases.size) / np.log2(np.abs(wide(bases)))
    exponents = np.where(generator.random(bases.size) < 0.5, np.rint(exponents), exponents)
    pairs = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    x, y = rounded(np.concatenate([pairs, [bases, exponents]], 1), cm.float32)
    # The logarithm is carried to 2^-30 or so, and the result's exponent multiplies its error.
    units = 4 + np.minimum(np.nan_to_num(np.abs(np.log2(np.abs(wide(x) ** wide(y))))), 150) / 32
    cases = {
        "power": within(units, lambda x, y: x**y, wide(x) ** wide(y)),
        "divide": within(1, lambda x, y: x / y, wide(x) / wide(y)),
    }
    check_cases(gpu, cases, x, y)


def test_exact_quotients_and_roots_are_exact(gpu):
    x, y = np.float32(np.random.default_rng(0).integers(1, 4096, (2, 4096)))
    cases = {"quotient": (lambda x, y: x * y / y, x), "floor": (lambda x, y: x * y // y, x)}
    check_cases(gpu, cases | {"root": (lambda x, y: cm.sqrt(x * x), x)}, x, y)


@pytest.mark.parametrize("dtype", [cm.float16, cm.float32], ids=str)
def test_fused_differences_keep_their_signs(device, dtype):
    x, y, z = rounded(np.random.default_rng(0).integers(1, 30, (3, 256)), dtype)
    first = {"product first": (lambda x, y, z: x * y - z, x * y - z, 1e-9)}
    second = {"product second": (lambda x, y, z: y - x * z, y - x * z, 1e-9)}
    check_cases(device, first | second, x, y, z, lanes=4)
