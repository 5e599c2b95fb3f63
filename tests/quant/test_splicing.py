"""Rows and columns are picked and joined with no weight changed, or that is refused."""

import numpy as np
import pytest
from quantized import random_quantized

import coopmat as cm
from coopmat.quant import packing, splicing

SCHEMES = [
    "q4_0",
    "nvfp4",
    "e4m3,block=16x128",
    "q8s",
    "q8s,block=1xall,zero_point",
    "q4f,block=64,tensor_scale",
    "q6_k",
]


def stored(scheme, shape=(32, 512), seed=0):
    array, weights = random_quantized(shape, scheme, seed=seed)
    encoding, (codes, *_) = array._tensor.encoding, array.parts()
    planes = packing.pack_values(codes, encoding.quantized.values)
    return splicing.Stored(
        encoding.quantized, encoding.blocks, shape, planes, packing.factors_of(array._tensor)
    ), weights


def decoded(result):
    for factor in result.format.factors:
        assert result.factors[factor.name].shape == factor.shape(result.blocks, result.shape)
    assert cm.QuantScheme(str(result.scheme)) == result.scheme
    numbers = packing.unpack_values(result.codes, result.format.values, result.shape[-1])
    return packing.decode(numbers, result.factors, result.format, result.blocks)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_taking_and_joining_give_numpys_weights(scheme):
    (first, left), (second, right) = stored(scheme), stored(scheme, seed=1)
    second = second._replace(
        factors={name: each * 2 if name == "tensor_scale" else each for name, each in second.factors.items()}
    )
    right = right * (2 if "tensor_scale" in second.factors else 1)
    for axis, picks in [(0, np.arange(32)[::-1]), (0, np.arange(8, 29)), (1, np.arange(256, 512))]:
        np.testing.assert_array_equal(decoded(splicing.take(first, axis, picks)), left.take(picks, axis))
    for axis in (0, 1):
        np.testing.assert_array_equal(
            decoded(splicing.concatenate([first, second], axis)), np.concatenate([left, right], axis)
        )
    stacks = splicing.stack([first, second]), splicing.stack([second, second])
    np.testing.assert_array_equal(
        decoded(splicing.concatenate(stacks, 1)), np.block([[[left], [right]], [[right], [right]]])
    )


def test_a_cut_makes_smaller_blocks_or_is_refused():
    first, weights = stored("q4_0")
    cut = splicing.take(first, 1, np.arange(48, 96))
    assert cut.scheme.block == 16 and (decoded(cut) == weights[:, 48:96]).all()
    for splice in (
        lambda: splicing.take(first, 1, np.arange(3, 99)),
        lambda: splicing.take(stored("q4_k")[0], 1, np.arange(32, 288)),
        lambda: splicing.concatenate([stored("q4_k", (4, 32))[0]] * 2, 1),
        lambda: splicing.stack([first, stored("q8_0")[0]]),
    ):
        with pytest.raises(splicing.CannotSpliceError):
            splice()
