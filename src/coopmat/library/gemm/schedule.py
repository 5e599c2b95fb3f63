"""Which workgroup computes which block of the result, and in what order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from coopmat import lang as cm
from coopmat.lang import Value, View
from coopmat.lang.values import Index
from coopmat.launch.formulas import Size, divide_up, minimum
from coopmat.library.gemm.batches import matrix_of
from coopmat.library.gemm.epilogue import Output
from coopmat.tiles.order import GROUP_ROWS, Items, Order, corner_of, divide, place, signed, unsigned


class BlockShape(NamedTuple):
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


def workgroup_number(view: View) -> Value:
    """`workgroup_id(0)`, in a type that can hold a coordinate of `view`."""
    size = view.shape[-1]
    return cm.workgroup_id(0).astype(size.dtype) if isinstance(size, Value) else cm.workgroup_id(0)


@dataclass(frozen=True)
class Schedule:
    block: BlockShape
    order: Order = "grouped"
    # The size of a cluster whose workgroups take blocks one above another, so that TMA multicasts B to them.
    cluster: int = 1
    # If not 0, the kernel is persistent: only this many workgroups start, and each takes block after block.
    resident: int = 0
    # Split-K within a cluster: so many workgroups take one block, and a share of K each. Then `cluster` must be 1.
    joined: int = 1

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        blocks = divide_up(m, self.block.m * self.cluster) * divide_up(n, self.block.n)
        if self.resident:
            return minimum(blocks * batch * splits, self.resident // self.cluster) * self.cluster, 1, 1
        return blocks * self.cluster * self.joined, batch, splits

    def works(self, a: View, b: View, output: Output) -> Iterable[Work]:
        """This workgroup's blocks, for a `for` statement."""
        (m, n), (bm, bn, bk) = (a.shape[-2], b.shape[-2]), self.block
        rows, columns = cm.cdiv(m, bm * self.cluster), cm.cdiv(n, bn)
        steps, splits = cm.cdiv(a.shape[-1], bk), output.splits * self.joined
        rank, share = divmod(cm.cluster_rank(), self.joined)

        def work(number: Value, batch: Value, split: Index) -> Work:
            row, column = place(number, rows, columns, self.order, max(1, GROUP_ROWS // self.cluster))
            top, left = corner_of(row * self.cluster + rank, m, bm), corner_of(column, n, bn)
            first, last = _share(steps, split + share, splits), _share(steps, split + share + 1, splits)
            return Work(matrix_of(a, batch), matrix_of(b, batch), output.select(batch, split), top, left, first, last)

        number = workgroup_number(a) // (self.cluster * self.joined)
        if not self.resident:
            return [work(number, cm.workgroup_id(1), 0 if output.alpha is not None else cm.workgroup_id(2))]
        blocks, batches = unsigned(rows * columns), unsigned(math.prod(a.shape[:-2]))

        def numbered(item: Value) -> Work:
            matrix, inside = divide(item, blocks)
            split, batch = divide(matrix, batches) if output.alpha is None else (0, matrix)
            return work(signed(inside), signed(batch), signed(split))

        return Items(number, blocks * batches * unsigned(output.splits), cm.grid_size() // self.cluster, numbered)


def _share(steps: Value, split: Index, splits: Index) -> Index:
    """Where a split starts. They differ in length by at most one step."""
    return steps // splits * split + min(split, steps % splits)
