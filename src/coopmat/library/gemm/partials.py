"""Adds up the parts of K that a workgroup's subgroups took, and then those of a cluster's workgroups."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.dtypes import float32
from coopmat.lang import View
from coopmat.lang.values import Index
from coopmat.library.gemm.joins import RUN, Inbox
from coopmat.library.gemm.schedule import Work


@dataclass(frozen=True)
class Partials:
    """How fragments of a block's sums, over each of several parts of K, lie in shared memory."""

    parts: int
    vectors: int
    rows: int

    @property
    def _pitch(self) -> int:
        return self.rows + 4  # so that the lanes of a fragment store to different banks

    @property
    def nbytes(self) -> int:
        return self.parts * self.vectors * self._pitch * float32.itemsize

    def allocate(self) -> View:
        return cm.shared(self.nbytes // float32.itemsize, float32)

    def part(self, memory: View, number: Index) -> View:
        """[row, vector]."""
        return memory.as_strided((self.rows, self.vectors), (1, self._pitch), number * self.vectors * self._pitch)

    def whole(self, memory: View, vectors: int) -> View:
        """[part, vector, row]. If the block has fewer `vectors`, the spare ones are further parts of those."""
        shape = (self.parts * self.vectors // vectors, vectors, self.rows)
        return memory.as_strided(shape, (vectors * self._pitch, self._pitch, 1))

    @property
    def inbox_bytes(self) -> int:
        return self.vectors * self.rows * float32.itemsize + 16

    def inbox(self, splits: int) -> Inbox:
        """Its sums are [sender, vector, row], for the share of the rows that each workgroup of a cluster finishes."""
        return Inbox(cm.shared((splits, self.vectors, self.rows // splits), float32), cm.mbarriers(1, arrivals=1))


def exchange(partial: View, work: Work, threads: int, inbox: Inbox) -> tuple[View, Work]:
    """Sends each row's sum to the workgroup that finishes it. Returns what this one was sent, and where that goes."""
    (parts, vectors, rows), own, rank = partial.shape, inbox.sums.shape[-1], cm.cluster_rank()
    for number in range(cm.local_id(), vectors * rows // RUN, threads):
        vector, row = divmod(number * RUN, rows)
        runs = [partial.load((part, vector, row), RUN, checked=False) for part in cm.unroll(parts)]
        total = functools.reduce(operator.add, runs)
        cm.cluster_store(inbox.sums, (rank, vector, row % own), total, rank=row // own, barrier=inbox.arrived[0])
    if cm.local_id() == 0:
        inbox.arrived[0].arrive(expect_bytes=vectors * rows * float32.itemsize)
    inbox.arrived[0].wait(0)
    return inbox.sums, work._replace(top=work.top + rank * own)


def add_up(partial: View, work: Work, threads: int, place: Callable[[Index], Index] = lambda index: index) -> None:
    """Finishes a block from `partial[part, vector, row]`, in a fixed order. `place` maps its indices to the block's."""
    parts, vectors, rows = partial.shape
    assert isinstance(parts, int) and isinstance(vectors, int) and isinstance(rows, int)
    for number in range(cm.local_id(), vectors * rows, threads):
        vector, row = divmod(number, rows)
        total = functools.reduce(operator.add, [partial[part, vector, row] for part in cm.unroll(parts)])
        work.output.store(total, work.top + place(row), work.left + place(vector))
