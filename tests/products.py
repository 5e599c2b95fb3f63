"""Operands for products, and the right answers to them."""

import numpy as np

import coopmat as cm
from coopmat.dtypes import as_dtype


def random(shape, dtype, seed=0):
    generator, dtype = np.random.default_rng([seed, *shape]), as_dtype(dtype)
    if dtype.is_float:
        return generator.standard_normal(shape).astype(dtype.numpy)
    return generator.integers(*dtype.bounds, shape, dtype.numpy, endpoint=True)


def poison(shape, dtype):
    """Set bits: NaN in every float type."""
    return np.full(shape, -1, f"i{as_dtype(dtype).itemsize}").view(as_dtype(dtype).numpy)


class Framed:
    """An array on a device, inside a poisoned one, so that stray reads and writes show.

    Rows (or columns) start at multiples of 16 bytes, plus `shift` elements; `step` spreads their elements.
    """

    def __init__(self, device, data, *, by_columns=False, shift=0, step=1):
        self._flip = (lambda array: array.swapaxes(-1, -2)) if by_columns else (lambda array: array)
        *batch, lines, length = self._flip(data).shape
        span = length * abs(step)
        frame = poison((*batch, lines + 2, -(-(span + 32) // 16) * 16 + shift), data.dtype)
        self._key = (..., slice(1, lines + 1), slice(16 + shift, 16 + shift + span))
        self._step = step
        self._inside(frame)[...] = data
        self._frame = cm.asarray(frame, device=device)
        self.array = self._inside(self._frame)

    def _inside(self, frame):
        return self._flip(frame[self._key][..., :: self._step])

    def read(self):
        frame = self._frame.numpy()
        result = self._inside(frame).copy()
        self._inside(frame)[...] = poison((), frame.dtype)
        assert (frame.view(np.uint8) == 255).all(), "something outside the array was written"
        return result


def assert_has_teeth(exact, allowed):
    """A result of zeros must fail, and not only by luck in a few elements."""
    nonzero = np.isfinite(exact) & (exact != 0)
    caught = np.count_nonzero(nonzero & (abs(exact) > allowed))
    assert 2 * caught >= np.count_nonzero(nonzero), (
        f"this tolerance would pass zeros in all but {caught} of {np.count_nonzero(nonzero)} elements"
    )


def assert_product(result, a, b, *, total="f32", factor_epsilon=0.0, finish=lambda exact: exact, gain=1.0):
    """Holds each element to the worst that summing in `total`, and rounding once, can do.

    That bound grows faster than a sum of mixed signs does. A test whose bound would let zeros through checks nothing,
    so it fails: it needs a shorter sum, or terms of one sign.
    """
    result, out = np.asarray(result), as_dtype(result.dtype)
    if out.is_integer:
        np.testing.assert_array_equal(result, finish(a.astype(np.int64) @ b.astype(np.int64)).astype(out.numpy))
        return
    a, b = a.astype(np.float64), b.astype(np.float64)
    exact = finish(a @ b)
    assert result.shape == exact.shape
    summing = gain * (factor_epsilon + (a.shape[-1] + 4) * as_dtype(total).epsilon) * (abs(a) @ abs(b))
    allowed = summing + max(out.epsilon, 4 * as_dtype(total).epsilon) * (abs(exact) + 2.0 ** (1 - out.bias))
    assert_has_teeth(exact, allowed)
    wrong = ~(abs(result.astype(np.float64) - exact) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0].tolist()}"


def multiply(device, a, b, *, layout="NNN", shift=0, out_dtype=None, **options):
    """The product through framed copies of the operands, into a framed result."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    a, b, out = (
        Framed(device, data, by_columns=order == "T", shift=shift)
        for data, order in zip((a, b, poison(shape, out_dtype or a.dtype)), layout, strict=True)
    )
    cm.matmul(a.array, b.array, out=out.array, **options)
    return out.read()
