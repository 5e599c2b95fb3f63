"""Products whose operands carry a scale for each block along K."""

import ml_dtypes
import numpy as np
import pytest
from conformance.harness import Surrounded, check, given, is_simulated, random, wide

import coopmat as cm

FORMATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}


@cm.kernel
def multiply(a: cm.View, b: cm.View, a_scales: cm.View, b_scales: cm.View, c: cm.View, mma: cm.MmaConfig):
    acc, depth, blocks = mma.acc.load(c), mma.a.shape[1], mma.k // mma.scale_block
    for step in range(a.shape[1] // depth):
        scales = a_scales[:, step * blocks :], b_scales[step * blocks :]
        acc = cm.mul_add(mma.a.load(a, 0, step * depth), mma.b.load(b, step * depth, 0), acc, scales=scales)
    acc.store(c)


def operand(mma, format, rows, seed):
    """An operand with K along its rows: its array, its scales' codes, and what they stand for."""
    generator = np.random.default_rng(seed)
    values = (2 * generator.standard_normal((rows, 2 * mma.k))).astype(FORMATS[str(format)])
    scales = np.exp2(generator.uniform(-3, 3, (rows, 2 * mma.k // mma.scale_block))).astype(
        FORMATS[str(mma.scale_dtype)]
    )
    codes = values.view(np.uint8)
    if mma._packs_pairs:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    elif format.bits == 4:
        codes = codes << 2
    exact = values.astype(np.float64) * scales.astype(np.float64).repeat(mma.scale_block, axis=1)
    return values if format.bits == 8 else codes, scales.view(np.uint8), exact


@pytest.mark.parametrize(
    ("a", "b", "scale", "k"),
    [
        ("e2m1", "e2m1", "ue8m0", 64),
        ("e2m1", "e2m1", "ue4m3", 64),
        ("e4m3", "e2m1", "ue8m0", 32),
        ("e3m2", "e5m2", "ue8m0", 32),
        ("e2m1", "e2m3", "ue8m0", 32),
    ],
)
def test_block_scaled_products(device, a, b, scale, k):
    def find(device):
        return device.target.find_mma(a, b, kind="mma", scale=scale, shape=(16, 8, k))

    if not any(each.scale_dtype for each in device.target.mma):
        with pytest.raises(cm.UnavailableError):
            find(device)
        if not is_simulated(device):
            return
        device = cm.simulator("sm_120a")
    mma, c = find(device), random(cm.float32, (16, 8))
    left, left_scales, left_exact = operand(mma, mma.a_dtype, 16, 1)
    right, right_scales, right_exact = operand(mma, mma.b_dtype, 8, 2)
    out = Surrounded(device, c)
    multiply.launch(
        *(given(device, each) for each in (left, right.T, left_scales, right_scales.T)), out.array, mma, grid=1
    )
    tolerance = (2 * k + 2) * cm.float32.epsilon * (np.abs(left_exact) @ np.abs(right_exact).T + np.abs(c))
    check(out.result(), left_exact @ right_exact.T + wide(c), mma, tolerance)
