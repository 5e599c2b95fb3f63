"""`quantize` on a device, against the host's bits."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from quantized import SCALES
from support import DEVICES, open_device

import coopmat as cm
from coopmat import runtime
from coopmat.library.quantize import quantizer
from coopmat.quant import rounding
from coopmat.quant.encoding import Encoding
from coopmat.quant.formats import VALUES
from coopmat.quant.scheme import blocks_of, format_of

# Between them they take every kernel, and every kind of value, of factor and of team.
SCHEMES = [
    "q8s,block=32", "e4m3,block=1xall", "nvfp4", "q4f,block=96,scale=f16,zero_point", "mxfp4", "q8f", "nf4",
    "q3s,block=3x5,scale=bf16,zero_point=f16,tensor_scale=row",
]  # fmt: skip
# Drivers take a second to compile each scheme.
QUICK = ("sim:sm_90a", "cuda")


def on_device(weights, scheme, device):
    """By the kernels alone: None where they find a fault. On the CPU only `activations=` would run them."""
    scheme, array = cm.QuantScheme(str(scheme)), cm.asarray(weights, device=device)
    encoding = Encoding(format_of(scheme), blocks_of(scheme, array.shape), array.ndim - 1)
    encoded = quantizer.quantize(array._tensor, encoding, runtime.device(device), 0)
    return None if encoded is None else cm.QuantArray(encoded, array.device)


def assert_same_bits(got, wanted):
    assert (got.scheme, got.shape) == (wanted.scheme, wanted.shape)
    for (name, plane), other in zip(got.planes().items(), wanted.planes().values(), strict=True):
        assert_array_equal(plane.view(np.uint8), other.view(np.uint8), name)


def awkward(shape, dtype=np.float32, spread=1.5, seed=0):
    """Rows of many sizes, of zeros, of one sign, and of small whole numbers, whose quotients tie."""
    generator = np.random.default_rng([seed, *shape])
    weights = generator.standard_normal(shape) * np.exp(generator.uniform(-spread, spread, (*shape[:-1], 1)))
    rows = weights.reshape(-1, shape[-1])
    if len(rows) > 4:
        rows[0], rows[1], rows[2], rows[3] = -0.0, abs(rows[1]), -abs(rows[2]), generator.integers(-14, 15, shape[-1])
    return weights.astype(dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "where", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in DEVICES]
)
def test_a_device_gives_the_hosts_bits(where, scheme):
    weights = awkward((7, 300), ml_dtypes.bfloat16 if SCHEMES.index(scheme) % 2 else np.float32)
    assert_same_bits(on_device(weights, scheme, open_device(where)), cm.quantize(weights, scheme))


@st.composite
def cases(draw):
    value = draw(st.sampled_from(list(VALUES)))
    is_integer = not (VALUES[value].float or VALUES[value].table)
    blocks = [None, 1, 7, 16, 24, 32, 64, 160, 2048, (3, 5), (4, 1), (2, 32), (1, None), (None, 32), (2, 2, 2)]
    scheme = cm.QuantScheme(
        value,
        draw(st.sampled_from(blocks)),
        scale=draw(st.sampled_from(list(SCALES))),
        zero_point=is_integer and draw(st.sampled_from([False, False, True, "f32", "f16", "bf16"])),
        tensor_scale=draw(st.sampled_from([False, False, True, "row"])),
    )
    dtype = draw(st.sampled_from([np.float32, np.float32, np.float16, ml_dtypes.bfloat16]))
    shape = draw(st.sampled_from([(3, 5, 70), (1, 6, 256), (2, 3, 1100)]))
    return scheme, awkward(shape, dtype, seed=draw(st.integers(0, 9)))


def check(scheme, weights, device):
    try:
        wanted = cm.quantize(weights, scheme)
    except ValueError:
        assert on_device(weights, scheme, device) is None
    else:
        assert_same_bits(on_device(weights, scheme, device), wanted)


@pytest.mark.slow
@settings(max_examples=6)
@given(case=cases(), magnitude=st.sampled_from([1, 1, 1e-3, 1e-9, 1e6, 1e-30, 1e36, 1e-40]))
def test_any_scheme_gives_the_hosts_bits_or_its_refusal(device, case, magnitude):
    scheme, weights = case
    if device.target._flushes_subnormals and scheme.tensor_scale:  # whose product with a scale must be normal
        magnitude = max(magnitude, 1e-9)
    with np.errstate(over="ignore"):
        check(scheme, (weights.astype(np.float64) * magnitude).astype(weights.dtype), device)


@pytest.mark.parametrize(
    "where", [pytest.param(each, marks=pytest.mark.slow) if each == "webgpu" else each for each in DEVICES]
)
def test_quotients_next_to_a_tie_round_as_the_hosts_do(where):
    device, generator = open_device(where), np.random.default_rng(0)
    peaks = np.exp(generator.uniform(-80, 80, (64, 1))).astype(np.float32)
    halves = generator.integers(-127, 127, (64, 32)) + 0.5
    weights = (halves * (peaks / np.float32(127))).astype(np.float32)
    weights = (weights.view(np.int32) + generator.integers(-1, 2, weights.shape, np.int32)).view(np.float32)
    weights[:, :1] = peaks
    check("q8s,block=32", weights, device)


@pytest.mark.parametrize("where", ["sim:sm_90a", "cuda"])
def test_weights_on_a_device_stay_there_whatever_their_layout(where, monkeypatch):
    device, weights = open_device(where), awkward((40, 9000), np.float16)
    views = [lambda x: x[:3], lambda x: x[:, :33].mT, lambda x: x[5, 1:700:3]]
    wanted = [
        cm.quantize(view(weights), "q8s,block=1xall" if number < 2 else "q4s") for number, view in enumerate(views)
    ]
    monkeypatch.setattr(rounding, "extremes", None)
    for view, each in zip(views, wanted, strict=True):
        got = cm.quantize(view(cm.asarray(weights, device=device)), each.scheme)
        assert got.device is device
        assert_same_bits(got, each)


@pytest.mark.parametrize("where", ["sim:sm_90a", "cuda"])
@pytest.mark.parametrize("scheme", ["q8s,block=32,scale=f16", "q8s,scale=f16"])
def test_a_device_refuses_what_the_host_does(where, scheme):
    weights = np.ones((5, 70), np.float32)
    for bad, message in [(np.nan, r"\[3, 69\] is nan"), (-np.inf, r"\[3, 69\] is -inf"), (1e8, "too large")]:
        weights[3, 69] = bad
        with pytest.raises(ValueError, match=message):
            cm.quantize(cm.asarray(weights, device=open_device(where)), scheme)
