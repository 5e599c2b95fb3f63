"""Arrays that really hold more than 2^31 elements. Their last rows lie past that, and differ from all the others."""

import numpy as np
import pytest
from products import random
from support import open_device

import coopmat as cm

ROWS, COLUMNS, MARKED = 2**16 + 64, 2**15, 96
CASES = [("cpu", "u8", 1), ("cuda", "u8", 1), ("cuda", "f16", 4), ("cuda", "f16", 200)]


def small_numbers(shape, dtype):
    return (random(shape, "u8") % 3).astype(cm.dtypes.as_dtype(dtype).numpy)


@pytest.mark.parametrize(("where", "dtype", "n"), CASES)
def test_an_operand_of_more_than_two_billion_elements(where, dtype, n):
    device = open_device(where)
    tail, b = small_numbers((MARKED, COLUMNS), dtype), small_numbers((n, COLUMNS), dtype).T
    a = np.zeros((ROWS, COLUMNS), tail.dtype) if where == "cpu" else cm.zeros((ROWS, COLUMNS), dtype, device=device)
    a[-MARKED:] = tail
    result = np.asarray(cm.matmul(a, b, out_dtype="f32", device=device))
    assert not result[:-MARKED].any()
    np.testing.assert_array_equal(result[-MARKED:], tail.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(("where", "dtype"), [("cpu", "u8"), ("cuda", "u8"), ("cuda", "f16")])
def test_a_result_of_more_than_two_billion_elements(where, dtype):
    device = open_device(where)
    depth = 2 if where == "cpu" else 64
    a, b = small_numbers((ROWS, depth), dtype), small_numbers((COLUMNS, depth), dtype).T
    result = cm.matmul(cm.asarray(a, device=device), cm.asarray(b, device=device), out_dtype=dtype)
    for rows in (slice(MARKED), slice(ROWS // 2, ROWS // 2 + MARKED), slice(-MARKED, None)):
        wanted = a[rows].astype(np.float32) @ b.astype(np.float32)
        np.testing.assert_array_equal(result[rows].numpy(), wanted.astype(np.int32).astype(a.dtype))


@pytest.mark.parametrize("m", [1, 64])
def test_more_than_two_billion_quantized_weights(m):
    device = open_device("cuda")
    words = np.zeros((ROWS, COLUMNS // 8), np.uint32)
    words[-MARKED:] = random((MARKED, COLUMNS // 8), "u32")
    weights = cm.QuantArray.from_parts(words, np.ones((ROWS, COLUMNS // 128), np.float32), "q4f,block=128")
    x = small_numbers((m, COLUMNS), "f16")
    result = cm.matmul(x, cm.prepare(weights, device=device).mT, out_dtype="f32")
    assert not result[:, :-MARKED].any()
    np.testing.assert_array_equal(result[:, -MARKED:], x.astype(np.float32) @ weights[-MARKED:].numpy().T)
