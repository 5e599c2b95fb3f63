"""Every sum is rounded where the kernel rounds it: no compiler or driver does algebra behind its back."""

import numpy as np
import pytest
from conformance.harness import check_cases, random

import coopmat as cm


def test_the_driver_neither_reassociates_nor_skips_a_rounding(device):
    x, y = random(cm.float32, 256, 1) * 1000, random(cm.float32, 256, 2)
    cases = {
        "what a sum loses": (lambda x, y: x + y - x - y, x + y - x - y),
        "whole numbers by addition": (lambda x, y: x + 12582912.0 - 12582912.0 + y, np.rint(x) + y),
        "the same, negated": (lambda x, y: -(x + y) + x + y, -(x + y) + x + y),
        "negative constants": (lambda x, y: x + 12582912.0 + -12582912.0 + y, np.rint(x) + y),
        "Knuth's two-sum": (lambda x, y: two_sum_error(x, y) + 1e-3, two_sum_error(x, y) + np.float32(1e-3)),
        "what f16 loses": (lambda x, y: x.astype(cm.float16).astype(cm.float32) - x, np.float32(np.float16(x)) - x),
    }
    check_cases(device, cases, x, y)


def two_sum_error(x, y):
    total = x + y
    part = total - x
    return (x - (total - part)) + (y - part)


@cm.kernel
def kahan(x: cm.View, out: cm.View, loop):
    total, lost = 0.0, 0.0
    for i in loop(101):
        term = x[i] - lost
        following = total + term
        total, lost = following, (following - total) - term
    out[0] = total


@pytest.mark.parametrize("loop", [range, cm.unroll])
def test_kahans_sum_keeps_what_a_plain_one_loses(device, loop):
    kahan.launch(np.float32([2**24, *[1] * 100]), out := np.zeros(1, "f4"), loop, grid=1, workgroup=1, device=device)
    assert out == 2**24 + 100
