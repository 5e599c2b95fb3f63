"""The types in which a product is computed and returned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coopmat import dtypes
from coopmat.dtypes import DType, as_dtype, bfloat16, bool_, float16, float32, float64, int32, tfloat32, uint32
from coopmat.errors import InvalidConfigError, OperandTypeError
from coopmat.lang.conversions import working_type


@dataclass(frozen=True)
class Precision:
    result: DType
    sum: DType
    # Pairs of types in which a matrix unit may take A and B, best first.
    factors: tuple[tuple[DType, DType], ...]
    # Whether sums must leave the matrix unit every `PROMOTION_DEPTH` of K, since fp8's keep too few bits.
    promotes: bool
    # The type of `alpha * sum + beta * c`, which the epilogue sees.
    epilogue: DType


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


def resolve(
    a: DType,
    b: DType,
    out: DType | None,
    acc: DType | None,
    precision: str,
    c: DType | None = None,
    fused: bool = False,
) -> Precision:
    """`fused` says that an epilogue function will look at the scaled sum."""
    if not isinstance(precision, str) or precision not in ("full", "fast"):
        raise InvalidConfigError(f'precision must be "full" or "fast", not {precision!r}')
    if bool_ in (a, b, out):
        raise OperandTypeError("matmul does not take or give bools; convert them to an integer type")
    common, fast = common_type(a, b), precision == "fast"
    bytewise = a.bits == b.bits == 8 and a.is_float == b.is_float
    result = common
    if bytewise:
        result = float32 if a.is_float else int32 if a.is_signed or b.is_signed else uint32
    total = working_type(result)
    if out is not None and out.is_integer and total.is_integer and out.bits > total.bits:
        total = dtypes.integer(out.bits, signed=total.is_signed)
    if out is not None and out.is_signed and fused and total.is_integer:  # so that the epilogue may go below zero
        total = dtypes.integer(total.bits, signed=True)
    if out is not None and out.is_float and total.is_integer and not bytewise:
        total = working_type(out)
    if acc is not None:
        total = _check_sum(acc, common)
    factors = [(a, b)] * bytewise + [(common, common)] * common.is_float
    if common is float32 and fast:
        factors.insert(0, (tfloat32, tfloat32))
    promotes = bytewise and a.is_float and not fast
    return Precision(out or result, total, tuple(factors), promotes, _scaled_type(total, out or result, c, fused))


def _scaled_type(total: DType, result: DType, c: DType | None, fused: bool) -> DType:
    """An integer sum stays one wherever wrapping is what its result would do anyway, or an epilogue may want it."""
    if total.is_float:
        return working_type(total)
    if c is not None and c.is_float and total.bits == 64 and result.is_integer:
        raise OperandTypeError(f"a float `c` would round a sum of {total}; convert `c`, or ask for a float result")
    if (c is not None and c.is_float) or (result.is_float and not fused):
        return float64 if 64 in (total.bits, result.bits) or (result.is_integer and result.bits == 32) else float32
    if c is None or c is bool_ or not fused:
        return total
    scaled = common_type(total, c)
    if scaled.is_float:
        raise OperandTypeError(f"no integer type holds both a sum of {total} and a `c` of {c}; convert `c`")
    return scaled


def _check_sum(acc: DType, operands: DType) -> DType:
    if acc not in (float16, bfloat16, float32, float64, int32, uint32, dtypes.int64, dtypes.uint64):
        raise OperandTypeError(f"acc_dtype must be a float of 16 bits or more or an integer of 32 or more, not {acc}")
    if acc.is_integer and operands.is_float:
        raise OperandTypeError(f"float operands cannot be summed in {acc}")
    return acc
