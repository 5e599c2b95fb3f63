"""The types in which two operands are multiplied and summed."""

from __future__ import annotations

import numpy as np

from coopmat.dtypes import DType, as_dtype, bfloat16, bool_, float16, float32, float64, int32, tfloat32, uint32
from coopmat.lang.conversions import working_type

# Sums of fp8 keep too few bits, so they must leave the matrix unit after so much of K.
PROMOTION_DEPTH = 128


def _significand_bits(dtype: DType) -> int:
    return dtype.mantissa_bits + 1 if dtype.is_float else dtype.bits


def _holds(wide: DType, narrow: DType) -> bool:
    return wide.exponent_bits >= narrow.exponent_bits and _significand_bits(wide) >= _significand_bits(narrow)


def common_type(a: DType, b: DType) -> DType:
    """The narrowest type of at least 16 bits that holds both, or NumPy's choice where none does."""
    if a.is_integer and b.is_integer:
        return as_dtype(np.result_type(a.numpy, b.numpy))
    return next((each for each in (float16, bfloat16, float32) if _holds(each, a) and _holds(each, b)), float64)


def operand_types(a: DType | None, b: DType | None) -> tuple[DType, DType]:
    """What the operands count as, where None is a quantized one: it takes the other's type if that is a wide float."""
    if a and b:
        return a, b
    other = a or b or float32
    if other is bool_:
        return other, other
    common = other if other.is_float and other.bits >= 16 else float32
    return common, common


def are_bytes(a: DType, b: DType) -> bool:
    return a.bits == b.bits == 8 and a.is_float == b.is_float


def result_type(a: DType, b: DType) -> DType:
    if are_bytes(a, b):
        return float32 if a.is_float else int32 if a.is_signed or b.is_signed else uint32
    return common_type(a, b)


def sum_type(a: DType, b: DType) -> DType:
    return working_type(result_type(a, b))


def factor_types(a: DType, b: DType) -> list[tuple[DType, DType]]:
    """The pairs of types that a matrix unit may multiply them as, with nothing lost. Best first."""
    pairs = [(a, b)] if are_bytes(a, b) or a is b is tfloat32 else []
    common = common_type(a, b)
    return [*pairs, (common, common)] if common.is_float else pairs
