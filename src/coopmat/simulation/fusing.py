"""A multiply-add that rounds once, which NumPy lacks.

An inexact step before the last rounds to odd, and so cannot land on a tie that the exact result is not on. The method
is Boldo and Melquiond's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from coopmat.dtypes import DType, bfloat16, float64

_SPLITTER = 2.0**27 + 1
# Below this, what a product loses may be too small for an f64.
_LEAST_EXACT_PRODUCT = 2.0**-960
# The bits of an f64 that are zero at any tie of a narrower type.
_BELOW_TIES = (1 << 28) - 1


def fused(left: Any, right: Any, addend: Any, dtype: DType) -> Any:
    if dtype is float64:
        return _fused_doubles(left, right, addend)
    product, addend = np.multiply(left, right, dtype=np.float64), addend.astype(np.float64)
    total = product + addend
    if np.count_nonzero(total.view(np.int64) & _BELOW_TIES) < total.size:
        total = _sum_to_odd(product, addend)
    return narrowed(total, dtype)


def narrowed(total: Any, dtype: DType) -> Any:
    """It rounds once. Before 0.7, ml_dtypes rounds an f64 to f32 on the way to bf16."""
    if dtype is bfloat16:
        single = total.astype(np.float32)
        total = _to_odd(single, total - single)
    return total.astype(dtype.numpy)


def _fused_doubles(left: Any, right: Any, addend: Any) -> Any:
    """At the ends of the range it has only the precision of a long double."""
    product = left * right
    (a, a_rest), (b, b_rest) = _halves(left), _halves(right)
    product_error = a * b - product + a * b_rest + a_rest * b + a_rest * b_rest
    total, sum_error = _sum_and_error(product, addend)
    result = total + _sum_to_odd(sum_error, product_error)
    is_exact = np.isfinite(result) & (np.abs(product) > _LEAST_EXACT_PRODUCT)
    if np.count_nonzero(is_exact) == is_exact.size:
        return result
    return np.where(is_exact, result, (np.multiply(left, right, dtype=np.longdouble) + addend).astype(np.float64))[()]


def _halves(number: Any) -> tuple[Any, Any]:
    """Two parts that are short enough for their products to be exact."""
    scaled = number * _SPLITTER
    upper = scaled - (scaled - number)
    return upper, number - upper


def _sum_and_error(first: Any, second: Any) -> tuple[Any, Any]:
    total = first + second
    part = total - first
    return total, (first - (total - part)) + (second - part)


def _sum_to_odd(first: Any, second: Any) -> Any:
    return _to_odd(*_sum_and_error(first, second))


def _to_odd(nearest: Any, error: Any) -> Any:
    if not np.count_nonzero(error):
        return nearest
    moves = (np.abs(error) > 0) & (nearest.view(f"i{nearest.itemsize}") & 1 == 0)
    return np.where(moves, np.nextafter(nearest, (error * np.inf).astype(nearest.dtype)), nearest)[()]
