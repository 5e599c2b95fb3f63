"""Schemes, rounding, and weights that were quantized elsewhere."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from products import random
from quantized import FLOATS, RANGES, SCALES, extents_of, per_weight

import coopmat as cm
from coopmat.quant import rounding

INTEGERS = [name for name in RANGES if "_" not in name]


@settings(max_examples=150)
@given(
    value=st.sampled_from([*INTEGERS, *FLOATS]),
    scale=st.sampled_from(list(SCALES)),
    block=st.sampled_from([None, 1, 4, 7, (3, 5), (4, 1), (1, None), (2, 2, 2)]),
    flags=st.tuples(st.booleans(), st.booleans()),
    magnitude=st.sampled_from([1e-9, 0.02, 30]),
    piece=st.sampled_from([5, 40, 1 << 18]),
)
def test_no_weight_moves_by_more_than_half_a_step(value, scale, block, flags, magnitude, piece):
    scheme = cm.QuantScheme(value, block, scale=scale, zero_point=flags[0] and value in INTEGERS, tensor_scale=flags[1])
    weights = (random((3, 7, 18), "f32") + 0.5) * np.float32(magnitude)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounding, "_PIECE", piece)
        quantized = cm.quantize(weights, scheme)
    scales = quantized.parts().scales
    scales = scales[0].astype(np.float64) * scales[1] if scheme.tensor_scale else scales.astype(np.float64)
    step = per_weight(scales, extents_of(scheme, weights.shape), weights.shape)
    if value in FLOATS:
        format = ml_dtypes.finfo(FLOATS[value])
        binade = np.floor(np.log2(np.maximum(abs(weights) / step, float(format.smallest_normal))))
        step = step * float(format.eps) * 2**binade
    assert quantized.scheme == scheme
    assert (abs(quantized.numpy() - weights) <= step / 2 * (1 + 1e-4)).all()


def test_scales_are_no_larger_than_they_need_be():
    weights = np.array([[7, -3, 0.4, 2.5], [-16, 1, 3, 7]], np.float32)
    codes, scales, _, _ = cm.quantize(weights, "q4f,block=4").parts()
    assert (codes.tolist(), scales.tolist()) == ([[7, -3, 0, 2], [-8, 0, 2, 4]], [[1], [2]])
    codes, scales, _, zero_points = cm.quantize(np.array([0, 5, 15.0]), "q4f,zero_point").parts()
    assert (codes.tolist(), scales.tolist(), zero_points.tolist()) == ([-8, -3, 7], [1], [-8])


def test_the_first_code_takes_the_lowest_bits():
    codes = np.array([1, -1, 2, 0, 0, 0, 0, 0, -8])
    assert cm.QuantArray.from_parts(codes, 1.0, "q4f").parts(packed=True).codes.tolist() == [0x2F1, 8]
    words = np.array([0x2F1, 0xFFFFFFF8], np.uint32)
    assert cm.QuantArray.from_parts(words, 0.5, "q4f", shape=(9,)).numpy().tolist() == (codes / 2).tolist()
    pairs = cm.QuantArray.from_parts(np.array([0xF1] * 16, np.uint8), np.array([128], np.uint8), "mxfp4")
    assert pairs.numpy()[:2].tolist() == [1, -12]


@pytest.mark.parametrize("scheme", ["q4s,block=4", "q8f,block=4,zero_point", "mxfp4", "nvfp4", "e4m3,scale=f16"])
def test_blocks_of_zeros_stay_zeros(scheme):
    weights = np.zeros((3, 70), np.float32)
    assert not cm.dequantize(cm.quantize(weights, scheme)).numpy().any()
    weights[1, 69] = 6
    np.testing.assert_allclose(cm.dequantize(cm.quantize(weights, scheme)).numpy(), weights, rtol=2e-3)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0,)])
def test_empty_weights_work(shape):
    for scheme in ("q4s", "nvfp4"):
        assert cm.dequantize(cm.prepare(cm.quantize(np.zeros(shape), scheme), device="cpu")).shape == shape


def test_any_float_layout_or_byte_order_gives_the_same_codes():
    weights = random((6, 40), "bf16")
    wanted = cm.quantize(weights.astype(np.float32), "q4s,block=8").numpy()
    for twin in (weights, np.asfortranarray(weights), weights.astype(">f8"), cm.asarray(weights, device="cpu")):
        assert_array_equal(cm.quantize(twin, "q4s,block=8").numpy(), wanted)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_refused_with_its_position(bad):
    weights = np.ones((700, 600), np.float16)
    weights[650, 33] = bad
    with pytest.raises(ValueError, match=rf"weight at \[650, 33\] is {bad}"):
        cm.quantize(weights, "q8s")


def test_a_scale_that_overflows_its_type_is_refused():
    with pytest.raises(ValueError, match=r"block \[1\] has a weight of magnitude 1e\+07, too large .* f16 scales"):
        cm.quantize(np.array([1, 1, 1, 1e7]), "q4s,block=2,scale=f16")


CODES, ONES = np.ones((2, 8), np.int8), np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((CODES * 8, ONES, "q4f,block=4"), r"codes\[0, 0\] is 8, which is not a value of q4f"),
        ((CODES * -8, ONES, "q4s,block=4"), "is -8"),
        ((np.full((2, 1), 0x80, np.uint32), ONES, "q4s,block=4"), r"codes\[0, 1\] is -8"),
        ((np.full((2, 1), 0x12345678, np.int32), ONES, "q4f,block=4"), "packed codes must be uint32"),
        ((CODES * 0.3, ONES, "e2m1,block=4"), "is 0.3"),
        ((np.full((2, 8), 127, np.uint8), ONES, "e4m3,block=4,store=native"), "is nan"),
        ((CODES, np.ones((2, 4)), "q4f,block=4"), r"scales must have shape \(2, 2\)"),
        ((CODES, np.ones((1, 2)), "q4f,block=8"), r"scales must have shape \(2, 1\)"),
        ((CODES, ONES * np.inf, "q4f,block=4"), r"scales\[0, 0\] is inf"),
        ((CODES * 7, ONES * [1, 1e38], "q4f,block=4"), r"weight at \[0, 4\] is inf"),
        ((CODES * 0, (ONES * 1e30, 1e30), "q4f,block=4,tensor_scale"), r"weight at \[0, 0\] is nan"),
        ((CODES, ONES * 0.1, "q4f,block=4,scale=f16"), "round it first"),
        ((CODES, np.full((2, 2), 255, np.uint8), "q4f,block=4,scale=ue8m0"), "is nan"),
        ((CODES, -ONES, "q4f,block=4,scale=ue4m3"), "no sign"),
        ((CODES, ONES, "q4f,block=4,zero_point"), "1 array.* of zero_points, not 0"),
        ((CODES, ONES, "q4f,block=4", ONES), "0 array.* of zero_points, not 1"),
        ((CODES, ONES, "q4f,block=4,zero_point", ONES * 8), "from -8 to 7"),
        ((CODES, ONES[:, :1], "nvfp4"), "as a tuple"),
        ((CODES, ONES, "q4f,block=2x2x2"), "too few axes"),
    ],
)
def test_parts_that_do_not_fit_their_scheme_are_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        cm.QuantArray.from_parts(*parts)


@pytest.mark.parametrize("shape", [30, (), (8, -3), (8.0, 30.0), (8, 33)], ids=str)
def test_a_shape_that_does_not_fit_packed_codes_is_refused(shape):
    with pytest.raises(cm.CoopmatError, match=r"shape|axis"):
        cm.QuantArray.from_parts(np.zeros((8, 4), np.uint32), 1.0, "q4s", shape=shape)


def test_a_layers_parameters_are_taken_as_they_are():
    torch = pytest.importorskip("torch")
    weights = random((4, 8), "f32")
    wanted = cm.quantize(weights, "q4s,block=4")
    assert_array_equal(cm.quantize(torch.nn.Parameter(torch.from_numpy(weights)), wanted.scheme).numpy(), wanted)
    codes, scales = map(torch.from_numpy, wanted.parts()[:2])
    assert_array_equal(cm.QuantArray.from_parts(codes, torch.nn.Parameter(scales), wanted.scheme).numpy(), wanted)


@pytest.mark.parametrize(
    "text", ["q4s,block=128,scale=f16", " Q4S, block = 128, scale=F16\r\n", "q4s scale=float16 block=1×128,"]
)
def test_a_scheme_reads_as_people_type_it(text):
    assert cm.QuantScheme(text) == cm.QuantScheme("q4s", block=128, scale=cm.float16, store="u32", zero_point=False)


def test_presets_are_the_published_formats():
    assert cm.QuantScheme("MXFP4") == cm.QuantScheme("e2m1", 32, scale="ue8m0", store="native")
    assert cm.QuantScheme("mxfp8") == cm.QuantScheme("e4m3", 32, scale="ue8m0", store="native")
    assert cm.QuantScheme("nvfp4") == cm.QuantScheme("e2m1", 16, scale="ue4m3", store="native", tensor_scale=True)
    assert not cm.QuantScheme("nvfp4", tensor_scale=False).tensor_scale


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": "q7s"}, "choose from q8f"),
        ({"value": "q4s", "block": 0}, "block must be"),
        ({"value": "q4s", "block": 2.5}, "block must be"),
        ({"value": "q4s", "scale": "f64"}, "scale must be one of"),
        ({"value": "q4s", "store": "native"}, "no native type"),
        ({"value": "e4m3", "zero_point": True}, "for integer values"),
        ({"value": "q4s,block=32", "block": 64}, "given both"),
        ({"value": "q4s,blok=32"}, "cannot read 'blok=32'"),
        ({"value": "q4_k", "block": 64}, "of its own"),
    ],
)
def test_a_scheme_that_makes_no_sense_says_why(arguments, message):
    with pytest.raises(cm.InvalidConfigError, match=message):
        cm.QuantScheme(**arguments)
