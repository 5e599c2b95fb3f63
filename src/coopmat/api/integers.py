"""Warns where a product of integers is documented to do something that its caller is unlikely to want."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from coopmat import ir, lang
from coopmat.cache import Recent
from coopmat.dtypes import DType, Number, float32
from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang.context import warn
from coopmat.lang.trace.tracing import RunTime, trace
from coopmat.library.gemm.epilogue import Epilogue, apply
from coopmat.library.gemm.precision import Precision
from coopmat.targets import Target


class _Behaviour(NamedTuple):
    gives_float: bool = False
    # The unsigned type in which it subtracts, where that may go below zero.
    wraps_in: DType | None = None


_behaviours: Recent[_Behaviour] = Recent(256)


def _may_go_below_zero(operation: ops.Operation) -> bool:
    if not isinstance(operation, ops.Binary | ops.Unary) or operation.type.dtype.kind != "unsigned":
        return False
    if isinstance(operation, ops.Unary):
        return operation.operator == "negate"
    if operation.operator == "subtract":
        return operation.left.facts.low < operation.right.facts.high
    # The builder turns the subtraction of a constant into the addition of its complement.
    span, right = 1 << operation.type.dtype.bits, operation.right
    is_complement = operation.operator == "add" and isinstance(right, ops.Constant) and right.value >= span // 2
    return is_complement and operation.left.facts.low < span - right.facts.low


def _examine(epilogue: Epilogue, types: Sequence[DType], target: Target) -> _Behaviour:
    """Traces the function on one element."""
    floats = []

    def probe(out: lang.View, total: lang.Value, *arguments: lang.Value) -> None:
        (result,) = apply(epilogue, total, arguments)
        floats.append(result.dtype.is_float if isinstance(result, lang.Value) else not float(result).is_integer())
        out[0] = result

    out = ir.ViewType(float32, 1, 0, 1)
    try:
        kernel = trace(probe, [RunTime(out), *map(RunTime, types)], target, ir.Geometry((1, 1, 1)))
    except CompileError:  # the real kernel will say why
        return _Behaviour()
    wrapping = (each for each in kernel.operations if isinstance(each, ops.Value) and _may_go_below_zero(each))
    return _Behaviour(floats[0], next((each.type.dtype for each in wrapping), None))


def check(
    precision: Precision,
    epilogue: Epilogue,
    extras: Sequence[DType],
    numbers: Sequence[Number],
    target: Target,
    *,
    is_typed: bool,
) -> None:
    """`extras` are the types of `c` and the epilogue's arguments, and `numbers` the factors and a `c` that is one.

    A result that `is_typed` has the type that the caller asked for.
    """
    result, scaled = precision.result, precision.epilogue
    is_inferred = result.is_integer and not is_typed
    if not is_inferred and (scaled.kind != "unsigned" or result.kind == "unsigned"):
        return
    behaviour = _Behaviour(gives_float=scaled.is_float)
    if epilogue.function is not None:
        types = scaled, *extras[epilogue.adds :]
        key: Any = epilogue.key, types, target
        behaviour = _behaviours.get(key, lambda: _examine(epilogue, types, target))
    if behaviour.gives_float and is_inferred:
        source = "`c` is" if epilogue.function is None else "the epilogue gives"
        warn(
            f"{source} a float, but a product of these integers is stored as {result}, which drops the fraction; "
            f"pass `out_dtype=coopmat.float32`, or `out_dtype=coopmat.{result.name}` if that is meant"
        )
    if behaviour.wraps_in is not None:
        warn(
            f"the epilogue subtracts in {behaviour.wraps_in}, which wraps below zero; convert the sum first with "
            "`.astype(coopmat.int32)`, and pass a signed `out_dtype`"
        )
    is_negative = any(each < 0 for each in numbers) or (epilogue.adds and extras[0].is_signed)
    if is_inferred and scaled.kind == "unsigned" and is_negative:
        warn(f"this product is stored as {result}, which wraps below zero; pass a signed `out_dtype`")
