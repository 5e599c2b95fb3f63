"""Indivisible updates of one element. Unless they are given an `order`, only a barrier orders other accesses."""

from __future__ import annotations

from typing import Any, Protocol, get_args

from coopmat.dtypes import bfloat16, float16, float32, uint16
from coopmat.errors import CompileError, TargetLimitError
from coopmat.ir import Buffer, Type, Variable, ops
from coopmat.lang.blocks import Block, team
from coopmat.lang.context import builder, current
from coopmat.lang.functions import bitcast
from coopmat.lang.values import Scalar, Value, as_node
from coopmat.lang.views import Position, View, check_view


def _atomic(
    name: ops.AtomicOperator,
    view: View,
    index: Position,
    value: Scalar,
    order: ops.MemoryOrder,
    expected: Scalar | None = None,
) -> Value:
    check_view(view)
    dtype, buffer, position, target = view.dtype, view._storage.buffer, view._position(index), current().target
    if not ((dtype.is_integer and not dtype.is_narrow) or (dtype in (float16, bfloat16, float32) and name == "add")):
        raise CompileError(f"atomic {name} needs integers of 32 or 64 bits (or f16, bf16 or f32, to add), not {dtype}")
    if buffer.space == "private":
        raise CompileError("atomics need a global or shared array")
    if not isinstance(order, str) or order not in get_args(ops.MemoryOrder):
        raise CompileError(f"an atomic's order is 'relaxed', 'acquire', 'release' or 'acq_rel', not {order!r}")
    if order != "relaxed" and not target._orders_atomics:
        raise TargetLimitError(f"{target.name} has only relaxed atomics; pass data between workgroups in two launches")
    view._check(position, [1] * view.ndim)
    type = Type(dtype)
    place, operand = view._index(position), as_node(value, type)
    if dtype.is_narrow and dtype not in target._atomic_adds:
        return _add_by_exchange(buffer, place, Value(operand), order)
    comparand = None if expected is None else as_node(expected, type)
    return Value(builder().emit(ops.Atomic(type, name, buffer, place, operand, comparand, order)))


def _add_by_exchange(buffer: Buffer, index: ops.Value, value: Value, order: ops.MemoryOrder) -> Value:
    """The first guess is zero, since a plain load of the element would race with the other threads' atomics."""
    build, type = builder(), value._node.type
    guess = Variable("guess", type)
    build.emit(ops.Assign(guess, build.constant(0, type)))
    with build.nested() as body:
        old = Value(build.emit(ops.Read(type, guess)))
        found = build.emit(ops.Atomic(type, "compare_exchange", buffer, index, (old + value)._node, old._node, order))
        build.emit(ops.Assign(guess, found))
        build.emit(ops.If((bitcast(Value(found), uint16) == bitcast(old, uint16))._node, [ops.Break()], []))
    build.emit(ops.Loop(body))
    return Value(build.emit(ops.Read(type, guess)))


class _Update(Protocol):
    def __call__(self, view: View, index: Position, value: Scalar, *, order: ops.MemoryOrder = ...) -> Value: ...


def _read_modify_write(name: ops.AtomicOperator) -> _Update:
    def function(view: View, index: Position, value: Scalar, *, order: ops.MemoryOrder = "relaxed") -> Value:
        return _atomic(name, view, index, value, order)

    function.__name__ = function.__qualname__ = f"atomic_{name.removesuffix('imum')}"
    function.__doc__ = f"Atomically applies `{name}` to `view[index]` and `value`; returns the old element."
    return function


def atomic_add(
    view: View | Block, index: Any, value: Scalar | None = None, *, order: ops.MemoryOrder = "relaxed"
) -> Any:
    """Atomically adds `value` to `view[index]`, and returns the old element.

    `atomic_add(block, tile)` adds each element of a tile, relaxed, and returns nothing.
    """
    if not isinstance(view, Block):
        return _atomic("add", view, index, value, order)  # type: ignore[arg-type]
    if value is not None or order != "relaxed":
        raise CompileError("a tile is added to a block by `atomic_add(block, tile)`, with no index and no order")
    return team().write(view, index, adds=True)


atomic_min = _read_modify_write("minimum")
atomic_max = _read_modify_write("maximum")
atomic_and = _read_modify_write("and")
atomic_or = _read_modify_write("or")
atomic_xor = _read_modify_write("xor")
atomic_exchange = _read_modify_write("exchange")


def atomic_compare_exchange(
    view: View, index: Position, expected: Scalar, value: Scalar, *, order: ops.MemoryOrder = "relaxed"
) -> Value:
    """Stores `value` if `view[index]` equals `expected`; returns the old element."""
    return _atomic("compare_exchange", view, index, value, order, expected)
