"""Python's operators in terms of the IR's. Operands arrive with one type."""

from __future__ import annotations

from coopmat.dtypes import bool_, int32, uint32
from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.ir.facts import Facts
from coopmat.lang.context import builder, current
from coopmat.lang.conversions import convert, widen


def binary(operator: ops.BinaryOperator, left: ops.Value, right: ops.Value) -> ops.Value:
    dtype = left.type.dtype
    if operator in ("and", "or", "xor"):
        if dtype.is_float:
            raise CompileError(f"bitwise operators need integers or bools, not {dtype}; see `coopmat.bitcast`")
    elif dtype is bool_:
        return binary(operator, convert(left, int32), convert(right, int32))
    if dtype in current().target.narrow_arithmetic and operator in ("add", "subtract", "multiply"):
        return builder().binary(operator, left, right)
    return convert(builder().binary(operator, widen(left), widen(right)), dtype)


def compare(relation: ops.Relation, left: ops.Value, right: ops.Value) -> ops.Value:
    if left.type.dtype is bool_:
        left, right = convert(left, int32), convert(right, int32)
    return builder().compare(relation, widen(left), widen(right))


def shift(operator: ops.BinaryOperator, value: ops.Value, count: ops.Value) -> ops.Value:
    wide = widen(value)
    count = builder().binary("and", convert(count, wide.type.dtype), wide.type.dtype.bits - 1)
    return convert(builder().binary(operator, wide, count), value.type.dtype)


def floor_divide(left: ops.Value, right: ops.Value) -> tuple[ops.Value, ops.Value]:
    """Python's `divmod`. An integer divided by zero gives zero for both, as in NumPy."""
    dtype = int32 if left.type.dtype is bool_ else left.type.dtype
    divide = _divide_floats if dtype.is_float else _divide_integers
    quotient, remainder = divide(widen(convert(left, dtype)), widen(convert(right, dtype)))
    return convert(quotient, dtype), convert(remainder, dtype)


def _divide_floats(left: ops.Value, right: ops.Value) -> tuple[ops.Value, ops.Value]:
    build = builder()
    quotient = build.unary("floor", build.binary("divide", left, right))
    remainder = build.pure(ops.Fma(left.type, build.unary("negate", quotient), right, left))
    # The division may have rounded up to a whole number.
    signed = build.select(build.compare("less", right, 0), build.unary("negate", remainder), remainder)
    return _step_back(build.compare("less", signed, 0), quotient, remainder, right)


def _divide_integers(left: ops.Value, right: ops.Value) -> tuple[ops.Value, ops.Value]:
    build = builder()
    if isinstance(right, ops.Constant) and (divisor := int(right.value)) > 0 and divisor & divisor - 1 == 0:
        return build.binary("shift_right", left, divisor.bit_length() - 1), build.binary("and", left, divisor - 1)
    signed = left.type.dtype.is_signed
    by_zero = build.compare("equal", right, 0)
    by_minus_one = build.compare("equal", right, -1) if signed else by_zero
    safe = build.select(build.binary("or", by_zero, by_minus_one), build.constant(1, left.type), right)
    quotient, remainder = build.binary("divide", left, safe), build.binary("remainder", left, safe)
    if signed and (left.facts.low < 0 or right.facts.low < 0):
        differ = build.compare("less", build.binary("xor", remainder, right), 0)
        rounded_up = build.binary("and", build.compare("not_equal", remainder, 0), differ)
        quotient, remainder = _step_back(rounded_up, quotient, remainder, right)
        quotient = build.select(by_minus_one, negate(left), quotient)
        if right.facts.low >= 0 and isinstance(remainder, ops.Select):
            remainder.facts = Facts(0, max(0, right.facts.high - 1))
    return build.select(by_zero, build.constant(0, left.type), quotient), remainder


def _step_back(
    condition: ops.Value, quotient: ops.Value, remainder: ops.Value, divisor: ops.Value
) -> tuple[ops.Value, ops.Value]:
    build = builder()
    return (
        build.select(condition, build.binary("subtract", quotient, 1), quotient),
        build.select(condition, build.binary("add", remainder, divisor), remainder),
    )


def negate(value: ops.Value) -> ops.Value:
    if value.type.dtype.is_float:
        return unary("negate", value)
    return binary("subtract", builder().constant(0, value.type), value)


def absolute(value: ops.Value) -> ops.Value:
    if value.type.dtype.is_float:
        return unary("absolute", value)
    return binary("maximum", value, negate(value)) if value.type.dtype.is_signed else value


def unary(operator: ops.UnaryOperator, value: ops.Value) -> ops.Value:
    return convert(builder().unary(operator, widen(value)), value.type.dtype)


def count_bits(operator: ops.UnaryOperator, value: ops.Value) -> ops.Value:
    if value.type.dtype not in (int32, uint32):
        raise CompileError(f"{operator} needs a 32-bit integer, not {value.type}")
    return convert(builder().unary(operator, convert(value, uint32)), int32)
