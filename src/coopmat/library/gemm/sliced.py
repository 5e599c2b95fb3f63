"""The tile for quantized weights against a few dozen vectors, where TMA brings both.

Staging lets many rows share one reading of the vectors. A block has too few sums to occupy enough subgroups, so
each stage is also cut into slices along K, which different subgroups take.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coopmat import lang as cm
from coopmat.lang import View
from coopmat.lang.values import Index
from coopmat.library.gemm.algorithm import take_over
from coopmat.library.gemm.partials import Partials, add_up, exchange
from coopmat.library.gemm.readers import Task
from coopmat.library.gemm.runs import Fetched, QuantizedProducts, Sums
from coopmat.library.gemm.schedule import Work
from coopmat.library.gemm.stages import DEPTH, OUTER
from coopmat.library.gemm.tiles import Stage, Tile
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.views import QuantizedView


class Ahead(NamedTuple):
    sums: Sums
    # For each of the lane's rows, all that the next stage needs and does not hold.
    unstaged: Fetched


def _shuffled(row: Index) -> Index:
    """Neighbouring rows of a fragment are read together. In a swizzled stage they share no bank if taken four apart."""
    return row & ~7 | row >> 1 & 3 | (row & 1) << 2


@dataclass(frozen=True)
class Sliced(Tile):
    products: QuantizedProducts
    slices: int
    subgroup_size: int
    # How many workgroups of a cluster share K.
    joined: int

    @property
    def _teams(self) -> tuple[int, int]:
        return self.block.m // self.products.share[0], self.block.n // self.products.share[1]

    @property
    def _depth(self) -> int:
        return self.block.k // self.slices

    @property
    def _partials(self) -> Partials:
        return Partials(self.slices, self.block.n, self.block.m)

    @property
    def threads(self) -> int:
        return self._teams[0] * self._teams[1] * self.slices * self.subgroup_size

    @property
    def shared_bytes(self) -> int:
        return self._partials.nbytes + (self._partials.inbox_bytes if self.joined > 1 else 0)

    def describe(self) -> str:
        rows, vectors = self.products.share
        return f"{self.products.mma}; {rows}×{vectors}×{self._depth} for each subgroup; sums are scaled, not weights"

    def prepare(self) -> Any:
        return self._partials.allocate(), self._partials.inbox(self.joined) if self.joined > 1 else None

    def _corner(self) -> tuple[Index, Index, Index]:
        """The subgroup's first row and vector, and the number of its slice."""
        (down, across), (rows, vectors), subgroup = self._teams, self.products.share, cm.subgroup_id()
        return subgroup % down * rows, subgroup // down % across * vectors, subgroup // (down * across) % self.slices

    def _own(self) -> tuple[list[list[Index]], list[Index], Index]:
        """The lane's rows and vectors in the block, and where its slice begins."""
        (top, left, number), line = self._corner(), _shuffled(cm.lane_id() // ROW_LANES)
        return self.products.rows(top + line), self.products.vectors(left + line), number * self._depth

    def _fetch(self, a: View, top: Index, k: Index) -> Fetched:
        assert isinstance(a, QuantizedView)
        (pairs, _, first), mask = self._own(), self.products.mask(self._depth)
        start = self.products.own(k + first)
        return tuple([tuple([a.fetch((top + row, start), mask, staged=True) for row in pair]) for pair in pairs])

    def begin(self, work: Work) -> Ahead:
        unstaged = self._fetch(work.a, work.top, work.first * self.block.k)
        if self.starts_early:
            take_over()
        return Ahead(self.products.zeros(), unstaged)

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> Ahead:
        (pairs, vectors, first), products = self._own(), self.products
        fetched = [
            tuple([each.completed(a.view, (row, products.own(first))) for each, row in zip(rest, pair, strict=True)])
            for rest, pair in zip(sums.unstaged, pairs, strict=True)
        ]
        runs = [products.load_runs(b.view, vector, first, self._depth, False) for vector in vectors]
        totals = products.add(tuple(fetched), runs, self._depth, sums.sums)
        for task in tasks:  # their fence would also wait for the loads below, so they come first
            task()
        return Ahead(totals, self._fetch(a.source, a.corner[OUTER], a.corner[DEPTH] + self.block.k))

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        (top, left, number), (memory, inbox) = self._corner(), prepared
        self.products.store(sums.sums, self._partials.part(memory, number), top, left)
        cm.named_barrier(0, self.threads)
        partial = self._partials.whole(memory, self.block.n)
        if inbox:
            partial, work = exchange(partial, work, self.threads, inbox)
        add_up(partial, work, self.threads, _shuffled)
        cm.named_barrier(0, self.threads)  # before the next block's sums
