"""Tables, 3-bit codes, float zero points, a scale for each row, and act-order, against plain arithmetic."""

import pickle

import numpy as np
import pytest
from products import assert_product, random
from quantized import on_devices
from support import open_device

import coopmat as cm

IQ4 = np.float32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4 = np.float32([0, 0.0625, 8, 12, 4, 6, 2, 3]) / np.float32(12)
SCHEMES = [
    "iq4_nl", "fp4,block=32,scale=f16", "q3f,block=32,scale=f16,zero_point=f16",
    "q4f,block=32,scale=f16,zero_point,act_order", "q3s,block=32,scale=f16,tensor_scale=row",
]  # fmt: skip


def made_elsewhere(text, rows=21, columns=200):
    scheme, generator, count = cm.QuantScheme(text), np.random.default_rng(0), -(-columns // 32)
    table = {"iq4_nl": IQ4, "fp4": np.concatenate([FP4, -FP4])}.get(scheme.value)
    low, high = {"q3f": (-4, 4), "q3s": (-3, 4), "q4f": (-8, 8)}.get(scheme.value, (0, 16))
    codes = generator.integers(low, high, (rows, columns), np.int8)
    groups = np.arange(columns, dtype=np.int32) // 32
    groups = generator.permutation(groups) if scheme.act_order else groups
    scales, others = generator.uniform(0.03, 0.5, (rows, count)).astype(np.float16), []
    values, factor = codes.astype(np.float32) if table is None else table[codes], scales[:, groups].astype(np.float32)
    if scheme.zero_point:
        others = [generator.uniform(low, high - 1, scales.shape).astype(np.int8 if scheme.zero_point is True else "f2")]
        values = values - others[0][:, groups]
    if scheme.tensor_scale:
        scales = scales, generator.uniform(0.5, 2, (rows, 1)).astype(np.float32)
        factor = factor * scales[1]
    return cm.QuantArray.from_parts(codes, scales, scheme, (*others, *[groups] * scheme.act_order)), values * factor


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_survive_files_pickles_and_repacking(scheme, tmp_path):
    array, weights = made_elsewhere(scheme)
    cm.save(tmp_path / "w.safetensors", {"w": array.mT})
    copies = cm.load(tmp_path / "w.safetensors")["w"].mT, pickle.loads(pickle.dumps(array))
    for each in (array, *copies, cm.QuantArray.from_parts(*array.parts(packed=True), shape=array.shape)):
        assert each.scheme == cm.QuantScheme(scheme) == cm.QuantScheme(str(each.scheme))
        np.testing.assert_array_equal(each.numpy(), weights)
    np.testing.assert_array_equal(array[3:9].numpy(), weights[3:9])


def check_products(scheme, device, row_counts):
    array, weights = made_elsewhere(scheme)
    array = cm.prepare(array, device=device)
    np.testing.assert_array_equal(cm.dequantize(array).numpy(), weights)
    for rows in row_counts:
        x = random((rows, 200), "f16")
        assert_product(cm.matmul(x, array.mT, device=device), x, weights.T, factor_epsilon=cm.float16.epsilon)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_cpu_decodes_and_multiplies(scheme):
    check_products(scheme, "cpu", [1])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme"), on_devices(SCHEMES))
def test_every_device_decodes_and_multiplies(name, scheme):
    check_products(scheme, open_device(name), [1, 12, 70, 300] if name == "cuda" else [3, 70])


def test_act_order_names_only_blocks_that_exist_and_is_never_cut():
    array, weights = made_elsewhere(SCHEMES[3])
    np.testing.assert_array_equal(cm.dequantize(cm.contiguous(array.mT)).numpy(), weights.T)
    codes, scales, scheme, (zero_points, groups) = array.parts()
    with pytest.raises(cm.CoopmatError, match=r"groups\[0, \d+\] is 7, which is not the number of one of 7 blocks"):
        cm.QuantArray.from_parts(codes, scales, scheme, (zero_points, groups + 1))
    with pytest.raises(cm.CoopmatError, match="act_order"):
        array[:, 32:]
    with pytest.raises(cm.CoopmatError, match="not made by"):
        cm.quantize(weights, scheme, method="search")


def test_a_preset_with_no_block_does_not_take_its_own_back():
    array = cm.quantize(random((3, 200), "f32"), "nf4,block=none")
    assert pickle.loads(pickle.dumps(array)).parts().scales.shape == (1, 1)
