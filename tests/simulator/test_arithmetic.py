"""Where NumPy would round otherwise than hardware does."""

from fractions import Fraction

import numpy as np
import pytest
from simulator.planted import run

import coopmat as cm


@cm.kernel
def multiply_add(a, b, c, out):
    i = cm.global_id()
    out[i] = cm.fma(a[i], b[i], c[i])


def fused(a, b, c):
    run(multiply_add, a, b, c, out := np.zeros_like(a), workgroup=len(a))
    return out.astype(np.float64).tolist()


@pytest.mark.parametrize(("dtype", "digits"), [(cm.bfloat16, 8), (cm.float32, 24), (cm.float64, 53)], ids=str)
def test_the_least_addend_breaks_a_tie_of_fma(dtype, digits):
    """The product is half a unit above `below`."""
    low, high = 2.0 ** -(digits // 2), 2.0 ** -(digits - digits // 2)
    a, b, c = (
        np.array(each).astype(dtype.numpy) for each in ([1 + low] * 2, [1 + high] * 2, [2.0**-120, -(2.0**-120)])
    )
    below = 1 + low + high
    assert fused(a, b, c) == [below + 2.0 ** (1 - digits), below]


def test_fma_gives_all_that_a_product_of_f64_loses():
    a, b, c = np.random.default_rng(0).standard_normal((3, 512))
    c[::2] = -(a * b)[::2]
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    assert fused(a, b, c) == exact


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_keeps_infinities_and_the_sign_of_zero(dtype):
    largest = np.finfo(dtype).max
    a, b, c = np.array([[np.inf, 1, 1], [1, 1, -np.inf], [-0.0, 1, -0.0], [2, 3, -6], [largest, 1, 0]], dtype).T
    assert list(map(repr, fused(a, b, c))) == ["inf", "-inf", "-0.0", "0.0", repr(float(largest))]


@cm.kernel
def accumulate(a, b, c, mma):
    cm.mul_add(mma.a.load(a, 0, 0), mma.b.load(b, 0, 0), mma.acc.load(c, 0, 0)).store(c, 0, 0)


def test_a_sum_of_bf16_is_rounded_once():
    """In f32, the first would become a tie, and the second is one."""
    mma = cm.simulator("apple7").target.find_mma(cm.bfloat16, acc=cm.bfloat16)
    a, b, c = np.zeros((3, 8, 8), cm.bfloat16.numpy)
    a[0, :2], b[0, :2], b[1, 0], c[0, :2] = 1, 2.0**-8, 2.0**-40, 1
    run(accumulate, a, b, c, mma, target="apple7", workgroup=32)
    assert c[0, :2].astype(np.float64).tolist() == [1 + 2.0**-7, 1]
