"""Which workgroup computes which block of the result, and in what order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from coopmat import lang as cm
from coopmat.lang import Value, View
from coopmat.lang.values import Index
from coopmat.library.gemm.batches import matrix_of
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.formulas import Size, divide_up, minimum

State = TypeVar("State")
Order = Literal["row_major", "column_major", "grouped"]

# Blocks run down this many rows before moving right, so that those in flight share operands in the L2.
GROUP_ROWS = 16


class Block(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}×{self.n}×{self.k}"


class Work(NamedTuple):
    """One block of one matrix, over the steps along K from `first` up to `last`. `b` is [N, K]."""

    a: View
    b: View
    output: Output
    top: Value
    left: Value
    first: Index
    last: Index


def within(view: View, rows: Sequence[Index]) -> list[Index]:
    """Past the last row, that row is read again, and its sums are dropped when they are stored."""
    return [cm.minimum(row, view.shape[0] - 1) for row in rows]


def workgroup_number(view: View) -> Value:
    """`workgroup_id(0)`, in a type that can hold a coordinate of `view`."""
    size = view.shape[-1]
    return cm.workgroup_id(0).astype(size.dtype) if isinstance(size, Value) else cm.workgroup_id(0)


@dataclass(frozen=True)
class Schedule:
    block: Block
    order: Order = "grouped"
    # Workgroups that lie one above another and share B.
    cluster: int = 1
    # If not 0, only this many workgroups start, and each takes block after block.
    resident: int = 0
    # Workgroups that take the same block, and a share of K each, as one cluster. Then `cluster` must be 1.
    joined: int = 1

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        blocks = divide_up(m, self.block.m * self.cluster) * divide_up(n, self.block.n)
        if self.resident:
            return minimum(blocks * batch * splits, self.resident // self.cluster) * self.cluster, 1, 1
        return blocks * self.cluster * self.joined, batch, splits

    def each(self, a: View, b: View, output: Output, do: Callable[[Work, State], State], state: State) -> State:
        """Calls `do` for this workgroup's blocks, threading `state` through."""
        rows, columns = cm.cdiv(a.shape[-2], self.block.m * self.cluster), cm.cdiv(b.shape[-2], self.block.n)
        steps, splits = cm.cdiv(a.shape[-1], self.block.k), output.splits * self.joined
        place, share = divmod(cm.cluster_rank(), self.joined)

        def work(number: Value, batch: Value, split: Index) -> Work:
            row, column = self._place(number, rows, columns)
            top, left = (row * self.cluster + place) * self.block.m, column * self.block.n
            first, last = _share(steps, split + share, splits), _share(steps, split + share + 1, splits)
            return Work(matrix_of(a, batch), matrix_of(b, batch), output.select(batch, split), top, left, first, last)

        number = workgroup_number(a) // (self.cluster * self.joined)
        if not self.resident:
            return do(work(number, cm.workgroup_id(1), 0 if output.alpha is not None else cm.workgroup_id(2)), state)
        # Unsigned division is cheaper, and this runs between one block's products and the next's.
        blocks, batches = _unsigned(rows * columns), _unsigned(math.prod(a.shape[:-2]))
        item, items = _unsigned(number), blocks * batches * _unsigned(output.splits)
        while item < items:
            matrix, inside = _divide(item, blocks)
            split, batch = _divide(matrix, batches) if output.alpha is None else (0, matrix)
            state = do(work(_signed(inside), _signed(batch), _signed(split)), state)
            item += (cm.grid_size() // self.cluster).astype(item.dtype)
        return state

    def _place(self, number: Value, rows: Value, columns: Value) -> tuple[Value, Value]:
        number, rows, columns = _unsigned(number), _unsigned(rows), _unsigned(columns)
        if self.order == "row_major":
            row, column = divmod(number, columns)
        elif self.order == "column_major":
            column, row = divmod(number, rows)
        else:
            group = max(1, GROUP_ROWS // self.cluster)
            band, inside = _divide(number, group * columns)
            column, row = divmod(inside, min(group, rows - band * group))
            row += band * group
        return _signed(row), _signed(column)


def _divide(count: Value, size: Value) -> tuple[Value, Value]:
    """For a quotient that is usually 0. A division takes a hundred clocks, for which the first load would wait."""
    quotient, rest = cm.cast(0, count.dtype), count
    if count >= size:
        quotient, rest = divmod(count, size)
    return quotient, rest


def _share(steps: Value, split: Index, splits: Index) -> Index:
    """Where a split starts. They differ in length by at most one step."""
    return steps // splits * split + min(split, steps % splits)


def _unsigned(count: Index) -> Value:
    wide = isinstance(count, Value) and count.dtype.bits == 64
    converted: Value = cm.cast(count, "u64" if wide else "u32")
    return converted


def _signed(count: Index) -> Value:
    wide = isinstance(count, Value) and count.dtype.bits == 64
    converted: Value = cm.cast(count, "i64" if wide else "i32")
    return converted
