"""Adds up the parts of K that a workgroup's subgroups took."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.dtypes import float32
from coopmat.lang import View
from coopmat.lang.values import Index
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
        """[part, vector, row]. If the block has fewer `vectors`, the spare slots hold further parts."""
        shape = (self.parts * self.vectors // vectors, vectors, self.rows)
        return memory.as_strided(shape, (vectors * self._pitch, self._pitch, 1))


def add_up(partial: View, work: Work, threads: int) -> None:
    """Finishes a block from `partial[part, vector, row]`, in a fixed order."""
    parts, vectors, rows = partial.shape
    assert isinstance(parts, int) and isinstance(vectors, int) and isinstance(rows, int)
    for number in range(cm.local_id(), vectors * rows, threads):
        vector, row = divmod(number, rows)
        total = functools.reduce(operator.add, [partial[part, vector, row] for part in cm.unroll(parts)])
        work.output.store(total, work.top + row, work.left + vector)
