"""The wgmma tile, and the ways in which its sums leave the registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType
from coopmat.lang import Accumulator, Fragment, View
from coopmat.lang.values import Index
from coopmat.matmul.readers import Task
from coopmat.matmul.schedule import Work
from coopmat.matmul.tiles import Stage, Tile
from coopmat.targets import MmaConfig
from coopmat.targets.nvidia import WARPGROUP_SIZE

# A piece of the result that passes through shared memory has rows this long.
PIECE_BYTES = 128
_SUBGROUP_ROWS = 16

# Straight from the registers; through shared memory, so that rows at any address coalesce; or by TMA.
Writer = Literal["direct", "staged", "tma"]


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
    writer: Writer
    out_dtype: DType
    promotes: bool = False
    # If so, a subgroup reads only its own rows of A.
    a_in_registers: bool = False

    @property
    def threads(self) -> int:
        return self.block.m // self.share[0] * (self.block.n // self.share[1]) * WARPGROUP_SIZE

    @property
    def shared_bytes(self) -> int:
        return 0 if self.writer == "direct" else self._buffers * self.threads // 2 * PIECE_BYTES

    @property
    def _buffers(self) -> int:
        pieces = self.share[0] // self.mma.m * (self.share[1] // self.piece.n)
        return min(pieces, 2) if self.writer == "tma" else 1

    def describe(self) -> str:
        promotion = ", promoted after each stage" * self.promotes
        return f"{self.mma}{promotion}; {self.share[0]}×{self.share[1]} for each warpgroup; {self.writer} stores"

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

    def prepare(self) -> View | None:
        if self.writer == "direct":
            return None
        shape = self._buffers, self.threads // WARPGROUP_SIZE * self.mma.m, self.piece.n
        return cm.shared(shape, self.out_dtype, swizzle=PIECE_BYTES)

    def expose(self) -> None:
        cm.proxy_fence()

    def begin(self, work: Work, *, zeroed: bool = True) -> Sums:
        count, acc = len(self._corners()), self.mma.acc
        if self.promotes:  # which leaves no registers to read ahead into
            return Sums((Accumulator(acc),), (acc.fill(0),) * count, ((),) * len(self._pieces(work)))
        pieces = self._pieces(work)
        early = [work.output.inputs(self.piece.acc, row, column, only_vectors=True) for _, _, row, column in pieces]
        accumulators = [Accumulator(acc.fill(0) if zeroed else acc) for _ in range(count)]
        return Sums(tuple(accumulators), (), tuple(map(tuple, early)))

    def _issue(self, targets: Sequence[Accumulator], corners: Sequence[Any], a: Stage, b: Stage, keep: Any) -> None:
        m, n, k = self.mma.shape
        steps = [
            (target, row, column, depth)
            for depth in range(0, self.block.k, k)
            for target, (row, column) in zip(targets, corners, strict=True)
        ]
        lefts = [
            self.mma.a.load(a.view, row, depth, checked=False)
            if self.a_in_registers
            else a.view.window((row, depth), (m, k))
            for _, row, _, depth in steps
        ]
        cm.wgmma_fence()
        for (target, _, column, depth), left in zip(steps, lefts, strict=True):
            target.mul_add(left, b.view.window((column, depth), (n, k)).mT, accumulate=depth > 0 or keep)
        cm.wgmma_commit()

    def start(self, sums: Sums, a: Stage, b: Stage, accumulate: Any) -> None:
        """Begins a stage's products, and returns while they run."""
        self._issue(sums.accumulators, self._corners(), a, b, accumulate)

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> Sums:
        promoted, corners = [], self._corners()
        groups = [[corner] for corner in corners] if self.promotes else [corners]
        for number, group in enumerate(groups):
            self._issue(sums.accumulators, group, a, b, not self.promotes)
            for task in tasks if number == len(groups) - 1 else ():
                task()
            cm.wgmma_wait()
            if self.promotes:
                promoted.append(sums.promoted[number] + sums.accumulators[0].value)
        return Sums(sums.accumulators, tuple(promoted), sums.early)

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        totals, output = sums.promoted or [each.value for each in sums.accumulators], work.output
        for number, (tile, start, row, column) in enumerate(self._pieces(work)):
            total = self.piece.acc.cast(totals[tile], column=start)
            result = output.finish(total, output.inputs(self.piece.acc, row, column, sums.early[number]))
            if self.writer == "direct":
                result.store(output.view, row, column)
            else:
                self._write_through(prepared[number % self._buffers], result, output.view, (row, column), number)

    def _write_through(
        self, buffer: View, result: Fragment, out: View, corner: tuple[Index, Index], number: int
    ) -> None:
        """Each subgroup moves its own rows, so that none waits for another."""
        first = self._warpgroup() % (self.threads // WARPGROUP_SIZE) * self.mma.m
        own = cm.subgroup_id() % (self.mma.m // _SUBGROUP_ROWS) * _SUBGROUP_ROWS
        rows, top, left = buffer.window((first + own, 0), (_SUBGROUP_ROWS, self.piece.n)), corner[0] + own, corner[1]
        # The second buffer is free as soon as the first is.
        if number != 1 or self._buffers == 1:
            if self.writer == "tma" and cm.lane_id() == 0:
                cm.tma_wait(min(number, 1), reads_only=True)
            cm.barrier("subgroup")
        result.store(buffer, first, 0, checked=False)
        if self.writer == "tma":
            cm.proxy_fence()
        cm.barrier("subgroup")
        if self.writer == "staged":
            columns = [cm.lane_id() + each for each in range(0, self.piece.n, cm.subgroup_size())]
            elements = [(row, column, rows[row, column]) for row in range(_SUBGROUP_ROWS) for column in columns]
            for row, column, element in elements:
                out.store((top + row, left + column), element)
        elif cm.lane_id() == 0:
            cm.tma_store(out, (top, left), rows)
            cm.tma_commit()

    def close(self) -> None:
        if self.writer == "tma" and cm.lane_id() == 0:
            cm.tma_wait()
