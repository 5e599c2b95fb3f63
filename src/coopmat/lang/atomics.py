"""Indivisible updates of one element. They are relaxed: only a barrier orders them with other accesses."""

from __future__ import annotations

from collections.abc import Callable

from coopmat.dtypes import float32
from coopmat.errors import CompileError
from coopmat.ir import Type, ops
from coopmat.lang.context import builder
from coopmat.lang.values import Scalar, Value, as_node
from coopmat.lang.views import Position, View, check_view


def _atomic(
    name: ops.AtomicOperator, view: View, index: Position, value: Scalar, expected: Scalar | None = None
) -> Value:
    check_view(view)
    dtype, buffer, position = view.dtype, view._storage.buffer, view._position(index)
    if not ((dtype.is_integer and not dtype.is_narrow) or (dtype is float32 and name == "add")):
        raise CompileError(f"atomic {name} needs integers of 32 or 64 bits (or f32, to add), not {dtype}")
    if buffer.space == "private":
        raise CompileError("atomics need a global or shared array")
    view._check(position, [1] * view.ndim)
    type = Type(dtype)
    comparand = None if expected is None else as_node(expected, type)
    return Value(builder().emit(ops.Atomic(type, name, buffer, view._index(position), as_node(value, type), comparand)))


def _read_modify_write(name: ops.AtomicOperator) -> Callable[[View, Position, Scalar], Value]:
    def function(view: View, index: Position, value: Scalar) -> Value:
        return _atomic(name, view, index, value)

    function.__name__ = function.__qualname__ = f"atomic_{name.removesuffix('imum')}"
    function.__doc__ = f"Atomically applies `{name}` to `view[index]` and `value`; returns the old element."
    return function


atomic_add = _read_modify_write("add")
atomic_min = _read_modify_write("minimum")
atomic_max = _read_modify_write("maximum")
atomic_and = _read_modify_write("and")
atomic_or = _read_modify_write("or")
atomic_xor = _read_modify_write("xor")
atomic_exchange = _read_modify_write("exchange")


def atomic_compare_exchange(view: View, index: Position, expected: Scalar, value: Scalar) -> Value:
    """Stores `value` if `view[index]` equals `expected`; returns the old element."""
    return _atomic("compare_exchange", view, index, value, expected)
