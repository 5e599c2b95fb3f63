"""What the tests of the public tile names share."""

import os
import zlib

import numpy as np
import pytest
from products import Framed, poison
from support import DEFAULT_DEVICES, DEVICES, open_device

from coopmat.dtypes import as_dtype

# Between them these have every lowering for a GPU: specialized, in lockstep, on opaque fragments and by threads.
STAND_INS = ("sim:sm_90a", "sim:sm_80", "sim:vulkan", "sim:webgpu")


def everywhere(test):
    """Runs a test with each `device`. By default it takes one simulator and any GPU; the slow tests add two devices.

    Devices that COOPMAT_TEST_DEVICES names run them all.
    """
    names = DEVICES
    if ",".join(DEVICES) == DEFAULT_DEVICES and "COOPMAT_TEST_DEVICES" not in os.environ:
        first = zlib.crc32(test.__name__.encode())
        own, other = (STAND_INS[(first + each) % len(STAND_INS)] for each in (0, 2))
        names = [own, "cuda", *(pytest.param(each, marks=pytest.mark.slow) for each in (other, "cpu"))]
    return pytest.mark.parametrize("device", names, indirect=True, scope="function")(test)


def whole(shape, dtype="f16", seed=0):
    """Small whole numbers, whose sums are the same in any order."""
    dtype = as_dtype(dtype)
    low = -3 if dtype.is_float or dtype.is_signed else 0
    return np.random.default_rng([seed, *shape]).integers(low, 5, shape).astype(dtype.numpy)


def exact(array):
    return np.asarray(array).astype(np.float64)


def run(kernel, device, *arguments, out, grid=1, **options):
    """Gives the last argument, of the shape and type `out`. NumPy's arrays are put amid NaN, so strays show."""
    device = open_device(device) if isinstance(device, str) else device
    result = _Framed(device, out if isinstance(out, np.ndarray) else poison(*out))
    framed = [_Framed(device, each).array if isinstance(each, np.ndarray) else each for each in arguments]
    kernel.launch(*framed, result.array, grid=grid, device=device, **options)
    return result.read()


class _Framed(Framed):
    """It takes vectors too."""

    def __init__(self, device, data):
        super().__init__(device, np.atleast_2d(data))
        self._is_vector = data.ndim == 1
        self.array = self.array[0] if self._is_vector else self.array

    def read(self):
        return super().read()[0] if self._is_vector else super().read()


def assert_equal(result, expected):
    assert result.shape == np.shape(expected)
    np.testing.assert_array_equal(exact(result), exact(expected))
