"""`method="search"`, and plain rounding to the newer codecs."""

import gguf
import numpy as np
import pytest

import coopmat as cm

GENERATOR = np.random.default_rng(0)
NORMAL = GENERATOR.standard_normal((64, 1024), np.float32)
RAGGED = GENERATOR.standard_t(4, (2, 19, 200)).astype(np.float32)


def error(weights, array):
    return np.linalg.norm((array.numpy() if isinstance(array, cm.QuantArray) else array) - weights) / np.linalg.norm(
        weights
    )


@pytest.mark.parametrize(
    "scheme",
    [
        "q4_0", "q8s", "q3s,block=1xall", "q2f,block=16x32,scale=ue4m3", "mxfp4", "nvfp4", "nvfp4,tensor_scale=row",
        "nf4", "fp4", "iq4_nl", "e4m3,block=8x1", "q4f,block=48,zero_point", "q3f,block=32,scale=bf16,zero_point=f16",
    ],
)  # fmt: skip
def test_a_search_beats_plain_rounding_which_finds_the_nearest_value(scheme):
    plain, searched = (cm.quantize(RAGGED, scheme, method=method) for method in ("nearest", "search"))
    assert searched.scheme == plain.scheme
    assert error(RAGGED, searched) < error(RAGGED, plain) < 0.9
    for array in (plain, searched):
        codes, *factors = array.parts()
        for value in np.unique(codes.view(np.uint8))[:16].view(codes.dtype):
            other = cm.QuantArray.from_parts(np.full_like(codes, value), *factors).numpy()
            assert (abs(array.numpy() - RAGGED) <= abs(other - RAGGED) + 1e-5).all()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ1_0", "TQ2_0"])
def test_a_search_beats_the_gguf_package(name):
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(NORMAL, kind), kind)
    assert error(NORMAL, cm.quantize(NORMAL, name, method="search")) < error(NORMAL, theirs)


# The errors that ggml 0.12's `ggml_quantize_chunk` leaves in NORMAL, rounded down.
@pytest.mark.parametrize(
    ("scheme", "theirs"),
    [
        ("q2_k", 0.2976), ("q3_k", 0.1504), ("q4_k", 0.0712), ("q5_k", 0.036),
        ("q6_k", 0.0176), ("iq4_nl", 0.0758), ("iq4_xs", 0.0764),
    ],
)  # fmt: skip
def test_a_search_beats_llama_cpp_with_scales_that_it_could_store(scheme, theirs):
    array = cm.quantize(NORMAL, scheme, method="search")
    assert 0.8 * theirs < error(NORMAL, array) < theirs
    if scheme not in ("q6_k", "iq4_nl"):
        assert np.ptp(array.parts().scales[0].astype(int)) < (16 if scheme == "q2_k" else 64)


@pytest.mark.parametrize("scheme", ["q4_k", "iq4_xs", "q5_1", "q6_k,block=16x1", "q4f,block=32,zero_point", "nvfp4"])
def test_a_search_takes_partial_blocks_zeros_constants_and_nothing(scheme):
    assert error(RAGGED, cm.quantize(RAGGED, scheme, method="search")) < 0.12
    assert not cm.quantize(np.zeros((3, 40)), scheme, method="search").numpy().any()
    for constant in (np.full((3, 40), 0.37), np.full((3, 40), -5.0)):
        assert error(constant, cm.quantize(constant, scheme, method="search")) < 0.01
    assert cm.quantize(np.zeros((0, 40)), scheme, method="search").shape == (0, 40)


@pytest.mark.parametrize(
    ("weight", "scheme", "method", "message"),
    [
        (np.nan, "q4_k", "search", r"weight at \[0, 0\] is nan"),
        (1e12, "q4_k", "search", "too large for q4_k"),
        (1e30, "q5_1", "search", "too large for q5_1"),
        (1e30, "iq4_xs", "search", "too large for iq4_xs"),
        (1, "q4_k", "nearest", 'method="search"'),
        (1, "iq2_xs", "search", "read from files"),
        (1, "q4_0", "best", "method must be"),
    ],
)
def test_what_cannot_be_made_is_refused(weight, scheme, method, message):
    with pytest.raises(cm.CoopmatError, match=message):
        cm.quantize(weight * NORMAL[:2], scheme, method=method)
