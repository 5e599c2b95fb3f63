"""The wgmma tile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from coopmat import lang as cm
from coopmat.lang import Accumulator, Fragment
from coopmat.lang.values import Index
from coopmat.library.gemm.joins import Join
from coopmat.library.gemm.readers import Task
from coopmat.library.gemm.schedule import Work
from coopmat.library.gemm.tiles import Stage, Tile
from coopmat.library.gemm.writers import PIECE_ROWS
from coopmat.targets import MmaConfig
from coopmat.targets.nvidia import WARPGROUP_SIZE


class Sums(NamedTuple):
    # One for each instruction tile, or one in all where sums are promoted.
    accumulators: tuple[Accumulator, ...]
    promoted: tuple[Fragment, ...]
    # For each piece, the epilogue's inputs that were read ahead.
    early: tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class Warpgroups(Tile):
    """Each warpgroup owns a rectangle of wgmma tiles."""

    mma: MmaConfig
    share: tuple[int, int]
    # The configuration whose accumulator is one piece of `mma`'s, for the epilogue.
    piece: MmaConfig
    promotes: bool = False
    # If so, a subgroup reads only its own rows of A.
    a_in_registers: bool = False
    join: Join | None = None

    loads_itself: ClassVar[bool] = False

    @property
    def threads(self) -> int:
        return self.block.m // self.share[0] * (self.block.n // self.share[1]) * WARPGROUP_SIZE

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + (self.join.shared_bytes if self.join else 0)

    def prepare(self) -> Any:
        return super().prepare(), self.join and self.join.prepare()

    def describe(self) -> str:
        promotion = ", promoted after each stage" * self.promotes
        stores = self.writer or "direct stores"
        return f"{self.mma}{promotion}; {self.share[0]}×{self.share[1]} for each warpgroup; {stores}"

    @staticmethod
    def _warpgroup() -> Index:
        return cm.subgroup_id() // (WARPGROUP_SIZE // cm.subgroup_size())

    def _corners(self) -> list[tuple[Index, Index]]:
        down = self.block.m // self.share[0]
        top = self._warpgroup() % down * self.share[0]
        left = self._warpgroup() // down % (self.block.n // self.share[1]) * self.share[1]
        return [
            (top + row, left + column)
            for row in range(0, self.share[0], self.mma.m)
            for column in range(0, self.share[1], self.mma.n)
        ]

    def _pieces(self, work: Work) -> list[tuple[int, int, Index, Index]]:
        """Each piece's tile, its first column in that tile, and its corner in the result."""
        return [
            (tile, start, work.top + row, work.left + column + start)
            for tile, (row, column) in enumerate(self._corners())
            for start in range(0, self.mma.n, self.piece.n)
        ]

    def expose(self) -> None:
        cm.proxy_fence()

    def begin(self, work: Work, *, zeroed: bool = True) -> Any:
        count, acc = len(self._corners()), self.mma.acc
        if self.promotes:  # which leaves no registers to read ahead into
            return Sums((Accumulator(acc),), (acc.astype("f32").fill(0),) * count, ((),) * len(self._pieces(work)))
        pieces = self._pieces(work)
        early = [work.output.inputs(self.piece.acc, row, column, only_vectors=True) for _, _, row, column in pieces]
        accumulators = [Accumulator(acc.fill(0) if zeroed else acc) for _ in range(count)]
        return Sums(tuple(accumulators), (), tuple(map(tuple, early)))

    def _issue(
        self,
        targets: Sequence[Accumulator],
        corners: Sequence[Any],
        a: Stage,
        b: Stage,
        keep: Any,
        depths: Sequence[int] = (),
        lefts: Sequence[Any] = (),
    ) -> None:
        """One group of products: those of the whole stage, unless `depths` and their fragments of A are given."""
        m, n, k = self.mma.shape
        steps = [
            (target, row, column, depth)
            for depth in depths or range(0, self.block.k, k)
            for target, (row, column) in zip(targets, corners, strict=True)
        ]
        lefts = lefts or [
            self.mma.a.load(a.view, row, depth, checked=False)
            if self.a_in_registers
            else a.view.window((row, depth), (m, k))
            for _, row, _, depth in steps
        ]
        cm.wgmma_fence()
        for (target, _, column, depth), left in zip(steps, lefts, strict=True):
            target.mul_add(left, b.view.window((column, depth), (n, k)).mT, accumulate=depth > 0 or keep)
        cm.wgmma_commit()

    def start(self, sums: Any, a: Stage, b: Stage, accumulate: Any, release: Task) -> Any:
        """Begins a stage's products, and returns while they run. It calls `release` once the stage before is free."""
        self._issue(sums.accumulators, self._corners(), a, b, accumulate)
        cm.wgmma_wait(1)
        release()
        return sums

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> Any:
        promoted, corners = [], self._corners()
        groups = [[corner] for corner in corners] if self.promotes else [corners]
        for number, group in enumerate(groups):
            self._issue(sums.accumulators, group, a, b, not self.promotes)
            for task in tasks if number == len(groups) - 1 else ():
                task()
            promote = self._promote(a, b, group[0])
            cm.wgmma_wait()
            if self.promotes:
                promoted.append(sums.promoted[number] + promote(sums.accumulators[0].value))
        return Sums(sums.accumulators, tuple(promoted), sums.early)

    def _promote(self, a: Stage, b: Stage, corner: tuple[Index, Index]) -> Callable[[Fragment], Fragment]:
        """What a tile's sum for this stage goes through. What that needs is loaded while the products run."""
        return lambda part: part

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        totals, (buffers, inbox) = sums.promoted or [each.value for each in sums.accumulators], prepared
        finish = functools.partial(self._finish, work, sums.early, buffers)
        if self.join is None:
            finish(totals)
        else:
            self.join.add_up(inbox, totals, finish)

    def _finish(self, work: Work, early: Sequence[Sequence[Any]], buffers: Any, totals: Sequence[Fragment]) -> None:
        output = work.output
        for number, (tile, start, row, column) in enumerate(self._pieces(work)):
            total = self.piece.acc.astype(totals[tile].dtype).cast(totals[tile], column=start)
            result = output.finish(total, output.inputs(self.piece.acc, row, column, early[number]))
            if self.writer is None:
                result.store(output.view, row, column)
            else:
                first = self._warpgroup() % (self.writer.subgroups * PIECE_ROWS // self.mma.m) * self.mma.m
                own = cm.subgroup_id() % (self.mma.m // PIECE_ROWS) * PIECE_ROWS
                fill = functools.partial(result.store, row=first, checked=False)
                self.writer.write(buffers, number, first + own, fill, output.view, row + own, column)
