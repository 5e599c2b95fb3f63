"""Constants round at compile time as values do at run time."""

import numpy as np
import pytest
from conformance.harness import NARROW_FLOATS, raw, rounded, wide

import coopmat as cm
from coopmat.dtypes import as_dtype


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, cm.tfloat32, cm.float32, cm.float64], ids=str)
def test_floats_round_and_encode_as_numpy_does(dtype):
    generator = np.random.default_rng(0)
    exponents = generator.integers(-dtype.bias - dtype.mantissa_bits - 2, min(dtype.bias + 3, 1023), 2000)
    digits = min(dtype.mantissa_bits + 3, 52)  # so that many are ties
    values = np.ldexp(generator.integers(-(2**digits), 2**digits, 2000) / 2**digits, exponents)
    values = np.append(values, [0.0, -0.0, np.inf, -np.inf, dtype.largest])
    expected = rounded(values, dtype)
    assert [dtype.round(each) for each in values.tolist()] == wide(expected).tolist()
    assert [dtype.encode(each) for each in values.tolist()] == raw(expected).tolist()


def test_integers_and_floats_both_have_limits():
    assert (cm.int8.bounds, cm.int8.largest, cm.int8.epsilon, cm.int8.bias) == ((-128, 127), 127, 1, 0)
    assert (cm.float16.bounds, cm.float8_e4m3.bounds) == ((-65504, 65504), (-448, 448))


def test_long_integers_round_once():
    assert cm.float32.round(2**60 + 2**36 + 1) == 2**60 + 2**37
    assert cm.float64.round(-(10**400)) == -np.inf


@pytest.mark.parametrize("name", ["float128", "complex64", np.complex64, np.dtype("U3"), None, str, 4])
def test_an_unknown_type_is_refused(name):
    with pytest.raises(TypeError, match="is not supported"):
        as_dtype(name)
