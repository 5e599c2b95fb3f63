"""Pure operations, rounded as each type is."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat.dtypes import DType, tfloat32
from coopmat.ir import ops
from coopmat.simulation.agents import Agent
from coopmat.simulation.fusing import fused
from coopmat.simulation.ordering import Array
from coopmat.simulation.steps import Step, executes, prepares


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's own f32 functions vary with the host's instruction set."""
    return lambda *operands: function(*(each.astype(np.float64) for each in operands)).astype(operands[0].dtype)


def _flushed(value: Any) -> Any:
    return np.where(np.abs(value) < np.finfo(np.float32).smallest_normal, value * 0, value)[()]


def _estimate(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It flushes subnormals as the hardware does, but has none of its error."""
    return lambda operand: _flushed(_in_double(function)(_flushed(operand)))


def _truncating_divide(left: Any, right: Any) -> Any:
    return (left - np.fmod(left, right)) // right


_UNARY: dict[str, Callable[[Any], Any]] = {
    "negate": operator.neg,
    "not": operator.invert,
    "absolute": np.abs,
    "popcount": lambda bits: np.bitwise_count(bits).astype(np.uint32),
    "leading_zeros": lambda bits: (32 - np.frexp(bits.astype(np.float64))[1]).astype(np.uint32),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": _in_double(lambda number: 1 / np.sqrt(number)),
    "erf": lambda number: np.vectorize(math.erf, [np.float64])(number)[()],
    **{name: _in_double(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh")},
    **{f"fast_{name}": _estimate(getattr(np, name)) for name in ("exp2", "log2", "reciprocal", "sqrt")},
    "fast_rsqrt": _estimate(lambda number: 1 / np.sqrt(number)),
    "fast_tanh": _in_double(np.tanh),
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": np.fmod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "power": _in_double(np.power),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}


def _on_two(function: Callable[[Any, Any], Any]) -> Step:
    def step(agent: Agent, operation: ops.Binary | ops.Compare) -> None:
        values = agent.values
        values[operation] = function(values[operation.left], values[operation.right])

    return step


_BINARY_STEPS = {name: _on_two(function) for name, function in _BINARY.items()}
_INTEGER_DIVIDE = _on_two(_truncating_divide)


@prepares(ops.Binary)
def _binary(operation: ops.Binary) -> Step:
    if operation.operator == "divide" and operation.type.dtype.is_integer:
        return _INTEGER_DIVIDE
    return _BINARY_STEPS[operation.operator]


@prepares(ops.Compare)
def _compare(operation: ops.Compare) -> Step:
    return _BINARY_STEPS[operation.relation]


@executes(ops.Unary)
def _unary(agent: Agent, operation: ops.Unary) -> None:
    agent.values[operation] = _UNARY[operation.operator](agent.values[operation.operand])


@executes(ops.Select)
def _select(agent: Agent, operation: ops.Select) -> None:
    values = agent.values
    if operation.type.fragment:
        agent.require_uniform(operation, operation.condition, "the choice between two opaque fragments")
    condition, if_true, if_false = values[operation.condition], values[operation.if_true], values[operation.if_false]
    values[operation] = np.where(condition, if_true, if_false) if condition.ndim else if_true if condition else if_false


@executes(ops.Fma)
def _fma(agent: Agent, operation: ops.Fma) -> None:
    values, dtype = agent.values, operation.type.dtype
    values[operation] = fused(values[operation.left], values[operation.right], values[operation.addend], dtype)


def rounded(value: Any, dtype: DType) -> Any:
    """What `DType.round` gives for each element."""
    if dtype is tfloat32:
        away = (value.view(np.uint32) + np.uint32(1 << 12)).view(np.float32)
        return np.where(np.isnan(value), value, truncated(away, dtype.mantissa_bits))[()]
    if dtype.is_float and dtype.bits == 8:
        value = np.clip(value, -dtype.largest, dtype.largest)
    return value.astype(dtype.numpy)


def truncated(value: Any, mantissa_bits: int) -> Any:
    """An f32 with only its highest mantissa bits."""
    return (value.view(np.uint32) & np.uint32(0xFFFFFFFF << 23 - mantissa_bits & 0xFFFFFFFF)).view(np.float32)


@executes(ops.Cast)
def _cast(agent: Agent, operation: ops.Cast) -> None:
    agent.values[operation] = rounded(agent.values[operation.operand], operation.type.dtype)


def regrouped(value: Array, dtype: np.dtype[Any]) -> Array:
    """Each thread's bytes as a vector of another type."""
    by_thread = np.ascontiguousarray(value.T if value.ndim == 2 else value[:, None])
    return by_thread.view(dtype).T


@executes(ops.Bitcast)
def _bitcast(agent: Agent, operation: ops.Bitcast) -> None:
    value, type = agent.values[operation.operand], operation.type
    if type.lanes == operation.operand.type.lanes:
        agent.values[operation] = np.asarray(value).view(type.dtype.numpy)[()]
    else:
        vector = regrouped(value if value.ndim else np.full(agent.seat.width, value), type.dtype.numpy)
        agent.values[operation] = vector if type.lanes > 1 else vector[0]


@executes(ops.Concatenate)
def _concatenate(agent: Agent, operation: ops.Concatenate) -> None:
    values, start = agent.values, 0
    vector = values[operation] = np.empty((operation.type.lanes, agent.seat.width), operation.type.dtype.numpy)
    for part in operation.parts:
        stop = start + part.type.lanes
        vector[start:stop], start = values[part], stop


@executes(ops.Extract)
def _extract(agent: Agent, operation: ops.Extract) -> None:
    vector, start, lanes = agent.values[operation.vector], operation.start, operation.type.lanes
    agent.values[operation] = vector[start] if lanes == 1 else vector[start : start + lanes]


def packed_dot(left: Any, right: Any, total: Any, factors: tuple[DType, DType]) -> Any:
    def elements(words: Any, dtype: DType) -> Array:
        unpacked = np.asarray(words, np.uint32)[..., None].copy().view(dtype.numpy)
        return np.moveaxis(unpacked, -1, 0).astype(total.dtype)

    for x, y in zip(elements(left, factors[0])[::-1], elements(right, factors[1])[::-1], strict=True):
        if factors[0].is_float:
            total = _flushed((_flushed(x).astype(np.float64) * _flushed(y) + _flushed(total)).astype(np.float32))
        else:
            total = total + x * y
    return total


def square_dot(left: Any, right: Any, total: Any, factors: tuple[DType, DType]) -> Any:
    """bf16 rounds here as in any other dot product, where the instruction rounds to odd."""
    left, right = (np.broadcast_to(each, (4, *np.shape(each)[1:])) for each in (left, right))
    for word in (0, 1):
        rows, columns = np.array([0, 0, 2, 2]) + word, np.array([0, 2, 0, 2]) + word
        total = packed_dot(left[rows], right[columns], total, factors)
    return total


def halved_dot(left: Any, right: Any, total: Any, factors: tuple[DType, DType]) -> Any:
    left, right, total = (np.ascontiguousarray(each)[..., None] for each in np.broadcast_arrays(left, right, total))
    products = left.view(factors[0].numpy).astype(np.int32) * right.view(factors[1].numpy)
    pairs = np.clip(products[..., ::2] + products[..., 1::2], -(1 << 15), (1 << 15) - 1).astype(np.int16)
    return np.ascontiguousarray(total.view(np.int16) + pairs).view(np.uint32)[..., 0]


@executes(ops.PackedDot)
def _packed_dot(agent: Agent, operation: ops.PackedDot) -> None:
    left, right, total = (agent.values[each] for each in (operation.left, operation.right, operation.addend))
    multiply = square_dot if operation.square else halved_dot if operation.halved else packed_dot
    agent.values[operation] = multiply(left, right, total, operation.factors)
