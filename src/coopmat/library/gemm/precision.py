"""The types in which a product is computed and returned."""

from __future__ import annotations

from dataclasses import dataclass

from coopmat import dtypes
from coopmat.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, tfloat32, uint32
from coopmat.errors import InvalidConfigError, OperandTypeError
from coopmat.lang.conversions import working_type
from coopmat.tiles.dot.types import are_bytes, common_type, factor_types, result_type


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
    bytewise, result = are_bytes(a, b), result_type(a, b)
    total = working_type(result)
    if out is not None and out.is_integer and total.is_integer and out.bits > total.bits:
        total = dtypes.integer(out.bits, signed=total.is_signed)
    if out is not None and out.is_signed and fused and total.is_integer:  # so that the epilogue may go below zero
        total = dtypes.integer(total.bits, signed=True)
    if out is not None and out.is_float and total.is_integer and not bytewise:
        total = working_type(out)
    if acc is not None:
        total = _check_sum(acc, common)
    factors = factor_types(a, b)
    if common is float32 and fast:
        factors.insert(0, (tfloat32, tfloat32))
    promotes = bytewise and a.is_float and not fast
    return Precision(out or result, total, tuple(factors), promotes, _scaled_type(total, out or result, c, fused))


def _scaled_type(total: DType, result: DType, c: DType | None, fused: bool) -> DType:
    """The type of `alpha * sum + beta * c`.

    An integer sum stays an integer if the result is one, which would wrap anyway, or if an epilogue will see it.
    """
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
