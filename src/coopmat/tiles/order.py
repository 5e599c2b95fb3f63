"""`coopmat.blocks`: which workgroup takes which block, and in what order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from coopmat.dtypes import DType, int32, integer
from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang.blocks import as_sizes
from coopmat.lang.context import builder
from coopmat.lang.functions import cdiv, maximum, minimum
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.control import choose
from coopmat.lang.trace.scripts import Scripted, ScriptedLoop
from coopmat.lang.values import Index, Value, cast_to
from coopmat.lang.workgroup import grid_size, workgroup_id
from coopmat.targets.nvidia import MAX_CLUSTER
from coopmat.tiles.flow import Strides, as_value
from coopmat.tiles.team import team

Order = Literal["row_major", "column_major", "grouped"]
# Blocks run down this many rows before moving right, so that those in flight share operands in the L2.
GROUP_ROWS = 16


def unsigned(count: Index, like: DType = int32) -> Value:
    """Unsigned division is cheaper, and this runs between one block's products and the next's."""
    converted: Value = cast_to(count, integer(max(like.bits, as_value(count).dtype.bits), signed=False))
    return converted


def signed(count: Index) -> Value:
    value = as_value(count)
    converted: Value = cast_to(count, integer(value.dtype.bits, signed=True))
    return converted


def divide(count: Value, size: Value) -> tuple[Value, Value]:
    """For a quotient that is usually 0. A division takes a hundred clocks, for which the first load would wait."""
    return choose(count >= size, lambda: divmod(count, size), lambda: (cast_to(0, count.dtype), count))


def place(number: Value, rows: Index, columns: Index, order: Order, group: int = GROUP_ROWS) -> tuple[Value, Value]:
    """The row and column of a matrix's `number`th block."""
    number, rows, columns = unsigned(number), unsigned(rows), unsigned(columns)
    if order == "row_major":
        row, column = divmod(number, columns)
    elif order == "column_major":
        column, row = divmod(number, rows)
    else:
        band, inside = divide(number, group * columns)
        column, row = divmod(inside, minimum(group, rows - band * group))
        row += band * group
    return signed(row), signed(column)


class Items(Scripted):
    """A run-time loop over `describe(number)`, for every `stride`th number from `first` up to `count`."""

    def __init__(self, first: Value, count: Value, stride: Value, describe: Callable[[Value], Any]) -> None:
        self._range = Strides(*(unsigned(each, count.dtype) for each in (first, count, stride)))
        self._describe = describe

    def _script(self, flow: ScriptedLoop) -> Iterator[object]:
        for number in flow.repeat(self._range):
            team().block_loops.append(builder().region.loop)
            yield traced(self._describe)(number)
            team().block_loops.pop()


def blocks(shape: Index | Sequence[Index], block: int | Sequence[int]) -> Any:
    """A run-time loop over the corners of this workgroup's blocks of an array. Any grid takes each once."""
    sizes, extents = [as_value(each) for each in (shape if isinstance(shape, Sequence) else [shape])], as_sizes(block)
    if len(sizes) != len(extents):
        raise CompileError(f"a shape with {len(sizes)} axes needs a block with as many, not {extents}")
    widest = max((size.dtype for size in sizes), key=lambda dtype: dtype.bits)
    counts = [unsigned(cdiv(maximum(size, 0), extent), widest) for size, extent in zip(sizes, extents, strict=True)]
    first, stride = unsigned(workgroup_id(0), widest), unsigned(grid_size(0), widest)
    for axis in (1, 2):
        if not team().choices.uses_grid_axis(axis):
            first, stride = (
                first + stride * unsigned(workgroup_id(axis), widest),
                stride * unsigned(grid_size(axis), widest),
            )

    def corner(number: Value) -> Any:
        places: list[Value] = []
        for axis in range(len(counts) - 2):
            outer, number = divide(number, functools.reduce(operator.mul, counts[axis + 1 :]))
            places.append(signed(outer))
        places += place(number, counts[-2], counts[-1], "grouped") if len(counts) > 1 else [signed(number)]
        corners = tuple(
            corner_of(each, size, extent) for each, size, extent in zip(places, sizes, extents, strict=True)
        )
        return corners if isinstance(block, Sequence) else corners[0]

    return Items(first, functools.reduce(operator.mul, counts), stride, corner)


def corner_of(number: Index, size: Index, extent: int) -> Value:
    """Where a block starts, which is no more than a few blocks past `size`. Its range spares its users some tests."""
    corner = as_value(number) * extent
    if not isinstance(corner._node, ops.Leaf):
        most = as_value(size)._node.facts.high + MAX_CLUSTER * extent
        corner._node.facts = corner._node.facts._replace(low=0, high=most).wrapped(corner.dtype)
    return corner
