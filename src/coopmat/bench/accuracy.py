"""How far from the exact product a result may be."""

from __future__ import annotations

import math
from typing import Any

from coopmat.dtypes import tfloat32
from coopmat.errors import DeviceError
from coopmat.library.gemm.precision import Precision

# Hopper's fp8 products keep 13 bits of a running sum.
_FLOAT8_SUM_EPSILON = 2**-13


def worst_error(result: Any, exact: Any, norm: Any, depth: int, precision: Precision) -> float:
    """The largest error as a multiple of what the types allow; NaN if any element is NaN.

    The arrays are float64, from NumPy or PyTorch. `norm` is the root of the sum of each element's squared
    terms. For random data that is far tighter than the worst case, so one misplaced term shows.
    """
    factor, out = precision.factors[0][0] if precision.factors else precision.sum, precision.result
    step = precision.sum.epsilon if precision.sum.is_float else 0
    rounding = 8 * tfloat32.epsilon if factor is tfloat32 else 0
    if factor.is_float and factor.bits == 8:
        step, rounding = (step, 32 * _FLOAT8_SUM_EPSILON) if precision.promotes else (_FLOAT8_SUM_EPSILON, 0)
    # Rounding errors add up at random, but a matrix unit truncates, and those errors all point one way.
    allowed = (rounding + step * (8 * math.sqrt(depth) + depth / 4)) * norm
    if out.is_float:
        allowed = allowed + out.epsilon * (abs(exact) + 2.0 ** (1 - out.bias))
    elif precision.epilogue.is_float:
        allowed = allowed + 1  # for the truncation
    return float((abs(result - exact) / (allowed + 1e-300)).max())


def check_close(case: object, result: Any, exact: Any, allowed: Any) -> None:
    error = float((abs(result - exact) / (allowed + 1e-300)).max())
    if not error <= 1:
        raise DeviceError(f"{case} is wrong: {error:.3g} times the allowed error")
