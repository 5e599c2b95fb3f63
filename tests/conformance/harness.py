"""What the conformance tests share: data, poisoned surroundings, and a kernel that evaluates many expressions."""

import contextlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from products import assert_has_teeth

import coopmat as cm
from coopmat.dtypes import as_dtype, integer

INTEGERS = (cm.int8, cm.uint8, cm.int16, cm.uint16, cm.int32, cm.uint32, cm.int64, cm.uint64)
NARROW_FLOATS = (cm.float8_e4m3, cm.float8_e5m2, cm.float16, cm.bfloat16)
FLOATS = (*NARROW_FLOATS, cm.float32, cm.float64)


def offers(device, *wanted):
    target = device.target
    return all(target.has(each) if isinstance(each, cm.Feature) else target.holds(each) for each in wanted)


def refused_without(device, *wanted):
    """A block that must run if the device has these features and types, and be refused if not."""
    return contextlib.nullcontext() if offers(device, *wanted) else pytest.raises(cm.UnavailableError)


def is_simulated(device):
    return device.name.startswith("sim")


def is_shader(device):
    """Whether a graphics driver does the arithmetic: it may flush subnormals, and its functions are less exact."""
    return device.target.language in ("spirv", "wgsl", "metal") and not is_simulated(device)


# ---- Data


def random(dtype, shape, seed=0):
    """Asymmetric data: integers over their whole range, floats from a normal distribution."""
    generator = np.random.default_rng(seed)
    if dtype is cm.bool_:
        return generator.random(shape) < 0.5
    if dtype.is_integer:
        return generator.integers(*dtype.bounds, shape, dtype.numpy, endpoint=True)
    return rounded(generator.standard_normal(shape), dtype)


def small(dtype, shape, seed=0):
    """Whole numbers from -3 to 4, whose sums of products are exact in every type."""
    low = 0 if dtype.kind == "unsigned" else -3
    return np.random.default_rng(seed).integers(low, 5, shape).astype(np.float32).astype(dtype.numpy)


def wide(data):
    """Floats as f64 and integers as they are, which NumPy can compute with."""
    with np.errstate(invalid="ignore"):
        return data.astype(np.float64) if as_dtype(data.dtype).is_float else data


@np.errstate(all="ignore")
def rounded(values, dtype):
    """Floats rounded once to `dtype`. ml_dtypes alone would round an f64 twice, and not saturate fp8."""
    values = np.asarray(values).astype(np.float64)
    if dtype in (cm.float16, cm.float32, cm.float64):
        return values.astype(dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    digits = 10 if dtype is cm.tfloat32 else info.nmant
    quantum = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - digits)
    steps = values / quantum
    values = (np.trunc(steps + np.copysign(0.5, steps)) if dtype is cm.tfloat32 else np.rint(steps)) * quantum
    if dtype.bits == 8:
        values = np.clip(values, -float(info.max), float(info.max))
    return values.astype(np.float32).astype(dtype.numpy)


def poison(dtype, shape):
    """NaN, or for integers a pattern that no test expects."""
    if dtype.is_float:
        return np.full(shape, np.nan, dtype.numpy)
    return np.full(shape, 0x5A5A5A5A5A5A5A5A >> 64 - dtype.bits, np.uint64).astype(dtype.numpy)


def raw(data):
    return np.ascontiguousarray(data).view(f"u{data.itemsize}")


class Surrounded:
    """An array on a device, with poison on every side of it.

    A layout is "rows" or "columns" (the contiguous direction; aligned to 16 bytes), "misaligned" (an odd
    offset and pitch), or "scattered" (no unit stride, and the rows backwards).
    """

    def __init__(self, device, data, layout="rows"):
        self._transposed = layout == "columns"
        data = data.mT if self._transposed else data
        columns = data.shape[-1]
        start, step = {"misaligned": (1, 1), "scattered": (3, 2)}.get(layout, (16, 1))
        pitch = -(-(start + columns * step + 1) // 16) * 16 + (start != 16)
        self._key = [*(slice(2, size + 2) for size in data.shape[:-1]), slice(start, start + columns * step, step)]
        if layout == "scattered" and data.ndim > 1:
            self._key[-2] = slice(data.shape[-2] + 1, 1, -1)
        self._before = poison(as_dtype(data.dtype), (*(size + 4 for size in data.shape[:-1]), pitch))
        self._before[*self._key] = data
        self._whole = cm.asarray(self._before.copy(), device=device)
        self.array = self._whole[*self._key].mT if self._transposed else self._whole[*self._key]

    def result(self):
        """Its contents, once its surroundings are seen to be intact."""
        after, outside = self._whole.numpy(), np.ones(self._before.shape, bool)
        outside[*self._key] = False
        strays = np.argwhere((raw(after) != raw(self._before)) & outside)
        assert not strays.size, f"written outside {self._key}: {strays[:8].tolist()}"
        return after[*self._key].mT if self._transposed else after[*self._key]


def given(device, data, layout="rows"):
    return Surrounded(device, data, layout).array


def output(device, shape, dtype, layout="rows"):
    return Surrounded(device, poison(dtype, shape), layout)


def tile_of(matrix, row, column, shape):
    """The tile at a corner, with zeros past the matrix's edges."""
    rows, columns = np.indices(shape) + np.reshape([row, column], (2, 1, 1))
    inside = (rows >= 0) & (rows < matrix.shape[0]) & (columns >= 0) & (columns < matrix.shape[1])
    tile = np.zeros(shape, matrix.dtype)
    tile[inside] = matrix[rows[inside], columns[inside]]
    return tile


def put_tile(matrix, row, column, tile):
    """The inverse of `tile_of`."""
    inside = tile_of(np.ones(tile.shape, bool), -row, -column, matrix.shape)
    matrix[inside] = tile_of(tile, -row, -column, matrix.shape)[inside]


# ---- Comparisons


@np.errstate(all="ignore")
def differences(actual, expected, tolerance=0):
    """Where they differ by more than `tolerance`. NaN equals only NaN."""
    actual, expected = wide(np.asarray(actual)), wide(np.asarray(expected))
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    return ~(same | ((np.abs(actual - expected) <= tolerance) & np.isfinite(expected))) if np.any(tolerance) else ~same


def describe(label, wrong, actual, expected, inputs=()):
    places = [tuple(place) for place in np.argwhere(wrong)[:4].tolist()]
    lines = [
        f"  at {place}: {actual[place]}, not {expected[place]}" + "".join(f"; given {each[place]}" for each in inputs)
        for place in places
    ]
    return "\n".join([f"{label}: {wrong.sum()} of {wrong.size} are wrong", *lines])


def check(actual, expected, label="the result", tolerance=0):
    expected = np.broadcast_to(expected, actual.shape)
    if np.any(tolerance):
        assert_has_teeth(wide(expected), tolerance)
    wrong = differences(actual, expected, tolerance)
    assert not wrong.any(), describe(label, wrong, actual, expected)


def product_tolerance(mma, a, b, c):
    """The bound on a sum of products that may truncate at each step. Hardware keeps 13 bits of fp8's sums."""
    if not mma.acc_dtype.is_float:
        return 0
    epsilon = 2.0**-13 if mma.a_dtype.bits == 8 and not mma.emulated else mma.acc_dtype.epsilon
    return (a.shape[1] + 2) * epsilon * (np.abs(wide(a)) @ np.abs(wide(b)) + np.abs(wide(c)))


def product(a, b, c):
    """`a @ b + c` in f64, or wrapped in the integer type of `c`."""
    if as_dtype(c.dtype).is_float:
        return wide(a) @ wide(b) + wide(c)
    return (a.astype(np.int64) @ b.astype(np.int64) + c).astype(c.dtype)


# ---- Element-wise expressions


class Case(NamedTuple):
    """An expression of the inputs, and its value. With no tolerance, even the sign of a zero must agree."""

    function: object
    expected: object
    tolerance: object = 0
    # The inputs for which it is defined.
    where: object = True
    # The result's type, if it is not that of `expected`.
    dtype: object = None


@cm.kernel
def _evaluate(expressions, lanes: cm.Const[int], words: cm.View, *inputs: cm.View):
    start = cm.global_id(0) * lanes
    operands = [each.load(start, lanes, checked=False) for each in inputs]
    for row, (name, function, dtype) in enumerate(expressions):
        value = function(*operands)
        assert (value.dtype, len(value)) == (dtype, lanes), f"`{name}` gave {value!r}, not {lanes} of {dtype}"
        if dtype is not cm.bool_:
            value = cm.bitcast(value, integer(min(dtype.bits, 32), signed=False))
        words.store((row, cm.global_id(0) * len(value)), value, checked=False)


def check_cases(device, cases, *inputs, lanes=1):
    """Evaluates every case on every element in one kernel, and checks its type and its bits."""
    count, threads = len(inputs[0]), 32
    padded = -(-count // (threads * lanes)) * threads * lanes
    cases = {name: Case(*case) for name, case in cases.items()}
    types = [case.dtype or as_dtype(case.expected.dtype) for case in cases.values()]
    words = poison(cm.uint32, (len(cases), padded * (2 if any(each.bits == 64 for each in types) else 1)))
    expressions = tuple(zip(cases, (case.function for case in cases.values()), types, strict=True))
    arrays = [np.resize(each, padded) for each in inputs]
    grid = padded // (threads * lanes)
    _evaluate.launch(expressions, lanes, words, *arrays, grid=grid, workgroup=threads, device=device)
    failures = []
    for row, dtype, (name, case) in zip(words, types, cases.items(), strict=True):
        actual = (row if dtype.bits == 64 else row.astype(f"u{dtype.itemsize}")).view(dtype.numpy)[:count]
        wrong = differences(actual, case.expected, case.tolerance)
        if dtype.is_float and not np.any(case.tolerance):
            wrong |= (wide(actual) == 0) & (np.signbit(wide(actual)) != np.signbit(wide(case.expected)))
        wrong &= case.where
        for each in (case.expected, *inputs) if is_shader(device) else ():
            if as_dtype(each.dtype).is_float:
                wrong &= ~((wide(each) != 0) & (np.abs(wide(each)) < 2.0**-126))
        if wrong.any():
            failures.append(describe(name, wrong, actual, case.expected, inputs))
    assert not failures, "\n".join(failures)
