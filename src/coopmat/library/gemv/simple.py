"""Three plain kernels, after the matrix-vector benchmark in Dawn. Each takes 4×4 pieces of the matrix."""

from __future__ import annotations

from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.lang import Value
from coopmat.lang.values import Index
from coopmat.library.gemm.schedule import Work
from coopmat.library.gemv.base import Dot, Matvec
from coopmat.quant.encoding import SIDE
from coopmat.tiles.dot.runs import within

RowSums = tuple[Value, ...]


@dataclass(frozen=True)
class ByPieces(Matvec):
    dot: Dot

    def _zeros(self) -> RowSums:
        return (cm.cast(0, self.dot.dtype),) * SIDE

    def _add_piece(self, work: Work, top: Index, k: Index, vector: Value, checked: bool, sums: RowSums) -> RowSums:
        rows = within(work.a, [top + row for row in cm.unroll(SIDE)])
        lines = [work.a.load((row, k), SIDE, checked=checked) for row in rows]
        return tuple([self.dot(line, vector, total) for line, total in zip(lines, sums, strict=True)])


@dataclass(frozen=True)
class Naive(ByPieces):
    def describe(self) -> dict[str, str]:
        return {"tile": f"{SIDE} whole rows for each thread; {self.dot}"}

    def _multiply(self, work: Work) -> None:
        top = work.top + cm.local_id() * SIDE

        def step(k: Index, checked: bool, sums: RowSums) -> RowSums:
            return self._add_step(work, top, k, checked, sums)

        work.output.store(cm.vector(self._along_k(work, self._zeros(), step)), top, work.left, axis=0)

    def _add_step(self, work: Work, top: Index, k: Index, checked: bool, sums: RowSums) -> RowSums:
        return self._add_piece(work, top, k, work.b.load((work.left, k), SIDE, checked=checked), checked, sums)


@dataclass(frozen=True)
class Broadcasting(Naive):
    """Each lane loads one piece of the vector, and hands it to the others in its turn."""

    def describe(self) -> dict[str, str]:
        return {"tile": f"{SIDE} whole rows for each thread, with the vector broadcast across lanes; {self.dot}"}

    def _add_step(self, work: Work, top: Index, k: Index, checked: bool, sums: RowSums) -> RowSums:
        own = work.b.load((work.left, k + cm.lane_id() * SIDE), SIDE, checked=checked)
        for lane in range(cm.subgroup_size()):
            sums = self._add_piece(work, top, k + lane * SIDE, cm.subgroup_broadcast(own, lane), checked, sums)
        return sums


@dataclass(frozen=True)
class WorkgroupShared(ByPieces):
    def describe(self) -> dict[str, str]:
        return {"tile": f"a slice of {SIDE} rows for each thread, added up in a tree; {self.dot}"}

    def _multiply(self, work: Work) -> None:
        thread, length = cm.local_id(), cm.cdiv(work.last - work.first, self.threads)
        first = cm.minimum(work.first + thread * length, work.last)

        def step(k: Index, checked: bool, sums: RowSums) -> RowSums:
            return self._add_piece(work, work.top, k, work.b.load((work.left, k), SIDE, checked=checked), checked, sums)

        own = work._replace(first=first, last=cm.minimum(first + length, work.last))
        total, tree = (
            cm.vector(self._along_k(own, self._zeros(), step)),
            cm.shared((self.threads, SIDE), self.dot.dtype),
        )
        for half in [self.threads >> level for level in cm.unroll(1, self.threads.bit_length())]:
            if half <= thread < 2 * half:
                tree.store((thread, 0), total)
            cm.barrier()
            if thread < half:
                total += tree.load((thread + half, 0), SIDE)
        if thread == 0:
            work.output.store(total, work.top, work.left, axis=0)
