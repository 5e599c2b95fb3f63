"""The hardware's estimates, against f64 and the manual's bounds."""

import numpy as np
import pytest

import coopmat as cm

UNIT = cm.float32.epsilon
# Ours, NumPy's, and the relative and absolute errors that are allowed.
FUNCTIONS = {
    "exp2": (lambda x, y: cm.exp2(x), lambda x, y: np.exp2(x), lambda x: (4 + 2 * abs(x)) * UNIT, 0),
    "exp": (lambda x, y: cm.exp(x), lambda x, y: np.exp(x), lambda x: (4 + 2 * abs(x)) * UNIT, 0),
    "log2": (lambda x, y: cm.log2(x), lambda x, y: np.log2(x), lambda x: 4 * UNIT, 2.0**-21),
    "log": (lambda x, y: cm.log(x), lambda x, y: np.log(x), lambda x: 4 * UNIT, 2.0**-21),
    "sqrt": (lambda x, y: cm.sqrt(x), lambda x, y: np.sqrt(x), lambda x: 4 * UNIT, 0),
    "rsqrt": (lambda x, y: cm.rsqrt(x), lambda x, y: 1 / np.sqrt(x), lambda x: 4 * UNIT, 0),
    "tanh": (lambda x, y: cm.tanh(x), lambda x, y: np.tanh(x), lambda x: 2.0**-11, 0),
    "y / x": (lambda x, y: y / x, lambda x, y: y / x, lambda x: 4 * UNIT, 0),
    "1 / x": (lambda x, y: 1 / x, lambda x, y: 1 / x, lambda x: 4 * UNIT, 0),
    "x / 3": (lambda x, y: x / 3, lambda x, y: x / 3, lambda x: 4 * UNIT, 0),
    "sigmoid": (lambda x, y: cm.sigmoid(x), lambda x, y: 1 / (1 + np.exp(-x)), lambda x: (9 + 3 * abs(x)) * UNIT, 0),
}


@cm.kernel(fast_math=True)
def evaluate(x: cm.View, y: cm.View, out: cm.View, functions):
    i = cm.global_id(0)
    for row, function in enumerate(functions):
        out[row, i] = function(x[i], y[i])


@np.errstate(all="ignore")
def test_estimates_are_within_their_bounds_and_take_infinities(device):
    generator = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1e30, 1e30]
    x = np.float32([*special, *generator.standard_normal(248) * 2.0 ** generator.integers(-12, 5, 248)])
    y, out = generator.standard_normal(256).astype("f4"), np.zeros((len(FUNCTIONS), 256), "f4")
    evaluate.launch(x, y, out, [each[0] for each in FUNCTIONS.values()], grid=4, workgroup=64, device=device)
    for (name, (_, exact, relative, absolute)), got in zip(FUNCTIONS.items(), out, strict=True):
        wanted = exact(x.astype("f8"), y.astype("f8"))
        ordinary = np.isfinite(wanted) & (wanted != 0)
        close = abs(got - wanted) <= relative(np.clip(x, -99, 99)) * abs(wanted) + absolute
        right = np.where(ordinary, close, (got == wanted) | (np.isnan(got) & np.isnan(wanted)))
        assert right.all(), (name, x[~right], got[~right], wanted[~right])


def test_cuda_takes_one_instruction_and_only_when_asked():
    def body(x):
        x[0] = cm.exp2(x[1]) / x[2] + x[3] // x[4]

    fast, exact = (cm.kernel(body, fast_math=each).compile(cm.Spec(5, "f32"), target="sm_80") for each in (True, False))
    assert fast.source.count("ex2.approx.ftz") == fast.source.count("rcp.approx.ftz") == 1
    assert "approx" not in exact.source


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_other_floats_keep_their_precision(dtype):
    x, out = np.linspace(0.1, 9, 32).astype(dtype), np.zeros((1, 32), dtype)
    evaluate.launch(x, x[::-1], out, [lambda x, y: cm.exp(x / 3) / y], grid=1, device="sim:sm_80")
    np.testing.assert_allclose(out[0], np.exp((x / 3).astype("f8")) / x[::-1], rtol=4 * np.finfo(dtype).eps)
