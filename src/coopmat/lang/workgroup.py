"""A thread's place in the grid, the memory that it declares, and what it does with its neighbours."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

from coopmat.dtypes import DType, as_dtype, bool_, float32, int32, uint8, uint32
from coopmat.errors import CompileError, TargetLimitError
from coopmat.ir import Buffer, Type, ops
from coopmat.ir.facts import Facts
from coopmat.ir.types import BUFFER_ALIGNMENT, INT32, Space
from coopmat.lang import functions
from coopmat.lang.context import builder, current, locate
from coopmat.lang.control import Range
from coopmat.lang.conversions import convert, widen
from coopmat.lang.storage import PATTERN_ROWS, SWIZZLES, Strided, Swizzled
from coopmat.lang.values import Index, Scalar, Value, as_condition, as_index, as_node, simplify, vector
from coopmat.lang.views import Position, View
from coopmat.targets import Target

MAX_GRID = 2**31 - 1
MAX_PRIVATE_BYTES = 65536
# The language keeps the rest for its own use in warpgroups.
NAMED_BARRIERS = 7
# TMA needs this, and it keeps vector accesses within a cache line.
_LARGE_ALIGNMENT = 128

# ---- Indices


def current_target() -> Target:
    """The target that this kernel is being compiled for."""
    return current().target


def _grid_axis(axis: int) -> int:
    if operator.index(axis) not in (0, 1, 2):
        raise CompileError(f"grids and workgroups have axes 0, 1 and 2, not {axis}")
    return axis


def workgroup_id(axis: int = 0) -> Value:
    """This workgroup's index in the grid."""
    trace, limit = current(), current().target.max_grid[_grid_axis(axis)]
    index = Value(trace.builtin(f"workgroup_{'xyz'[axis]}", limit))
    if limit < MAX_GRID:
        first = ops.Parameter(INT32, f"first_workgroup_{axis}", "first_workgroup", axis=axis)
        index += Value(trace.leaf(first, Facts(0, MAX_GRID - limit)))
    return index


def grid_size(axis: int = 0) -> Value:
    """How many workgroups the grid has."""
    size = ops.Parameter(INT32, f"grid_size_{axis}", "grid", axis=_grid_axis(axis))
    return Value(current().leaf(size, Facts(1, MAX_GRID)))


def workgroup_size(axis: int | None = None) -> int:
    """How many threads a workgroup has, in all or along one axis. It is a constant."""
    geometry = current().geometry
    return geometry.threads if axis is None else geometry.workgroup[_grid_axis(axis)]


def thread_index() -> Value:
    return Value(current().builtin("thread", workgroup_size()))


def local_id(axis: int = 0) -> Value:
    """This thread's index in its workgroup."""
    sizes = current().geometry.workgroup
    return thread_index() // math.prod(sizes[: _grid_axis(axis)]) % sizes[axis]


def global_id(axis: int = 0) -> Value:
    """This thread's index in the whole grid."""
    return workgroup_id(axis) * workgroup_size(axis) + local_id(axis)


def subgroup_size() -> int:
    """How many lanes a subgroup has. It is a constant."""
    return current().target.subgroup_size


def subgroup_id() -> Value:
    """This subgroup's index in its workgroup."""
    return Value(current().builtin("subgroup", functions.cdiv(workgroup_size(), subgroup_size())))


def lane_id() -> Value:
    """This thread's index in its subgroup."""
    return Value(current().builtin("lane", min(subgroup_size(), workgroup_size())))


def cluster_rank() -> Value:
    """This workgroup's index in its cluster."""
    return workgroup_id(0) % current().geometry.cluster


# ---- Memory


def _declare(space: Space, shape: int | Sequence[int], dtype: DType) -> tuple[Buffer, tuple[int, ...]]:
    sizes = tuple(operator.index(simplify(size)) for size in (shape if isinstance(shape, Sequence) else [shape]))
    if any(size < 1 for size in sizes):
        raise CompileError(f"an array's sizes must be positive, not {sizes}")
    name = "tile" if space == "shared" else "array"
    return Buffer(name, space, uint8 if dtype is bool_ else dtype, locate(), math.prod(sizes)), sizes


def dense_view(buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> View:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset = Value(builder().constant(0, Type(current().target.index_dtype)))
    return View._of(Strided(buffer, dtype, shape, strides, offset))


def shared(shape: int | Sequence[int], dtype: object, *, swizzle: int = 0) -> View:
    """An array that the workgroup shares. Its contents start undefined.

    `swizzle` (32, 64 or 128 bytes) stores the last two axes as TMA and wgmma need them, which also avoids
    bank conflicts. Indexing is unaffected.
    """
    element = as_dtype(dtype)
    buffer, sizes = _declare("shared", shape, element)
    if swizzle not in (0, *SWIZZLES):
        raise CompileError(f"swizzle must be 0, 32, 64 or 128 bytes, not {swizzle}")
    natural = _LARGE_ALIGNMENT if buffer.nbytes >= _LARGE_ALIGNMENT else BUFFER_ALIGNMENT
    buffer.alignment = swizzle * PATTERN_ROWS or natural
    current().reserve(buffer)
    return View._of(Swizzled(buffer, sizes, swizzle)) if swizzle else dense_view(buffer, element, sizes)


def private(shape: int | Sequence[int], dtype: object) -> View:
    """An array of zeros for each thread. It stays in registers if every index is a constant."""
    element, build = as_dtype(dtype), builder()
    buffer, sizes = _declare("private", shape, element)
    if buffer.nbytes > MAX_PRIVATE_BYTES:
        raise TargetLimitError(f"a private array holds at most {MAX_PRIVATE_BYTES:,} bytes, not {buffer.nbytes:,}")
    zero = build.constant(0, Type(buffer.dtype))
    if buffer.size <= current().target.registers:
        for index in range(buffer.size):
            build.emit(ops.Store(buffer, as_index(index), zero))
    else:
        loop, _ = Range(0, buffer.size, 1).begin()
        with build.nested(loop.index) as loop.body:
            build.emit(ops.Store(buffer, loop.index, zero))
        build.emit(loop)
    return dense_view(buffer, element, sizes)


# ---- Barriers


def barrier(scope: Literal["subgroup", "workgroup", "cluster"] = "workgroup") -> None:
    """Waits for every thread in `scope`; then each sees what the others wrote."""
    if scope not in ("subgroup", "workgroup", "cluster"):
        raise CompileError(f"a barrier's scope is 'subgroup', 'workgroup' or 'cluster', not {scope!r}")
    if scope == "cluster" and current().geometry.cluster == 1:
        scope = "workgroup"
    if scope == "subgroup":
        current().require_whole_groups(subgroup_size())
    if scope == "cluster" or (subgroup_size() if scope == "subgroup" else workgroup_size()) > 1:
        builder().emit(ops.Barrier(scope))


def named_barrier(number: Index, threads: int, *, wait: bool = True) -> None:
    """A barrier (numbered 0 to 6) among whole subgroups totalling `threads`. `wait=False` only arrives."""
    index = Value(as_index(number, int32))
    if index._node.facts.high < 0 or index._node.facts.low >= NAMED_BARRIERS:
        raise CompileError(f"named barriers are numbered 0 to {NAMED_BARRIERS - 1}")
    if operator.index(threads) % subgroup_size() or not 0 < threads <= workgroup_size():
        raise CompileError(f"a named barrier joins whole subgroups of this workgroup, not {threads} threads")
    builder().emit(ops.NamedBarrier((index + 1)._node, threads, wait))


# ---- Atomics


def _atomic(
    name: ops.AtomicOperator, view: View, index: Position, value: Scalar, expected: Scalar | None = None
) -> Value:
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


# ---- Subgroups


def _shuffle(mode: Literal["index", "xor", "broadcast"], item: Scalar, lane: Index) -> Value:
    build, value = builder(), Value(as_node(item))
    current().require_whole_groups(subgroup_size())
    if subgroup_size() == 1:
        return value
    if value.dtype is bool_:
        return _shuffle(mode, value.astype(int32), lane).astype(bool_)
    type = value._node.type
    if type.nbytes < 4:
        padded = functions.bitcast(vector([value] * (4 // type.nbytes)), uint32)
        return functions.bitcast(_shuffle(mode, padded, lane), type.dtype)[: type.lanes]
    if type.lanes > 1 and type.nbytes > 4:
        half = type.lanes // 2
        return vector([_shuffle(mode, value[:half], lane), _shuffle(mode, value[half:], lane)])
    if type not in (INT32, Type(uint32), Type(float32)):
        return functions.bitcast(_shuffle(mode, functions.bitcast(value, uint32), lane), type.dtype)
    source = Value(as_index(lane, int32)) % subgroup_size()
    return Value(build.emit(ops.Shuffle(type, mode, value._node, source._node, facts=value._node.facts)))


def subgroup_broadcast(value: Scalar, lane: Index = 0) -> Value:
    """The `value` of one lane, which every lane must name alike."""
    return _shuffle("broadcast", value, lane)


def subgroup_shuffle(value: Scalar, lane: Index) -> Value:
    """The `value` of the lane that each lane names, modulo the subgroup's size."""
    return _shuffle("index", value, lane)


def subgroup_shuffle_xor(value: Scalar, mask: Index) -> Value:
    """The `value` of lane `lane_id() ^ mask`."""
    return _shuffle("xor", value, mask)


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "minimum": functions.minimum,
    "maximum": functions.maximum,
}


def _reduce(name: Literal["add", "minimum", "maximum"], item: Scalar) -> Value:
    node = as_node(item)
    current().require_whole_groups(subgroup_size())
    dtype = int32 if node.type.dtype is bool_ else node.type.dtype
    value = Value(widen(convert(node, dtype)))
    if len(value) > 1:
        value = vector([_reduce(name, lane) for lane in value])
    elif subgroup_size() > 1 and (value.dtype in (int32, uint32) or (value.dtype is float32 and name == "add")):
        value = Value(builder().emit(ops.SubgroupReduce(value._node.type, name, value._node)))
    else:
        for bit in range(subgroup_size().bit_length() - 1):
            value = REDUCTIONS[name](value, subgroup_shuffle_xor(value, 1 << bit))
    return value.astype(dtype)


def subgroup_sum(value: Scalar) -> Value:
    """The sum over the subgroup, in every lane."""
    return _reduce("add", value)


def subgroup_min(value: Scalar) -> Value:
    """The least over the subgroup, in every lane."""
    return _reduce("minimum", value)


def subgroup_max(value: Scalar) -> Value:
    """The greatest over the subgroup, in every lane."""
    return _reduce("maximum", value)


def subgroup_ballot(condition: Scalar) -> Value:
    """A bit for each lane whose condition holds: a u32, or a vector of them for more than 32 lanes."""
    current().require_whole_groups(subgroup_size())
    if subgroup_size() == 1:
        return Value(convert(as_condition(condition), uint32))
    type = Type(uint32, functions.cdiv(subgroup_size(), 32))
    return Value(builder().emit(ops.Ballot(type, as_condition(condition))))


# ---- Printing


def print_(*items: object, sep: str = " ") -> None:
    """What `print` means in a kernel: one line from each thread that reaches it."""

    def parts(item: object) -> list[str | ops.Value]:
        if hasattr(item, "_printable"):
            item = item._printable()
        if isinstance(item, Value) and len(item) == 1:
            return [widen(item._node)]
        if isinstance(item, Value | tuple | list):
            return ["[", *joined(list(item), ", "), "]"]
        return [str(item)]

    def joined(pieces: Sequence[object], separator: str) -> list[str | ops.Value]:
        return [part for piece in pieces for part in (separator, *parts(piece))][1:]

    builder().emit(ops.Print(tuple(joined(items, sep))))
