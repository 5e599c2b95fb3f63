"""Multiply two staged slabs into a block of sums that stays in registers."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType
from coopmat.lang import Fragment, Value, View
from coopmat.lang.values import Index
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.readers import Task
from coopmat.library.gemm.schedule import Block, Work
from coopmat.library.gemm.stages import DEPTH, OUTER, Place, Slab
from coopmat.library.gemm.writers import PIECE_ROWS, Writer
from coopmat.targets import MmaConfig


class Stage(NamedTuple):
    slab: Slab
    view: View
    # The operand, and where in it the slab begins.
    source: View
    corner: Place


@dataclass(frozen=True)
class Tile(ABC):
    """`sums` are whatever a tile keeps from one stage to the next; loops only pass them along."""

    block: Block
    # None where results go straight from the registers.
    writer: Writer | None = field(default=None, kw_only=True)
    # Whether `begin` asks for weights that never change, and only then waits for the previous launch.
    starts_early: bool = field(default=False, kw_only=True)

    # Whether its threads read a stage by ordinary loads, and not by wgmma alone.
    loads_itself: ClassVar[bool] = True

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int:
        """What it needs besides the stages."""
        return self.writer.shared_bytes if self.writer else 0

    @abstractmethod
    def describe(self) -> str: ...

    def prepare(self) -> Any:
        """Declares what every block uses."""
        return self.writer.prepare() if self.writer else None

    @abstractmethod
    def begin(self, work: Work) -> Any: ...

    @abstractmethod
    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> Any:
        """Adds a stage's product. `tasks` run among the last products, once this thread has read all of A.

        The specialized loop frees the stage by a task if the tile loads itself, so there B must have been read too.
        """

    @abstractmethod
    def write(self, sums: Any, work: Work, prepared: Any) -> None: ...

    def expose(self) -> None:  # noqa: B027
        """Called by each thread that wrote to a stage, before the barrier that hands the stage over."""

    def close(self) -> None:
        """Called after the last block."""
        if self.writer:
            self.writer.close()


def weave(tasks: Sequence[Task], product: int, products: int) -> None:
    """Runs the task that follows this product. They come as late as they can, when their loads have landed."""
    due = product - max(products - len(tasks), 0)
    if due >= 0:
        for task in tasks[due : due + 1 if product < products - 1 else None]:
            task()


@dataclass(frozen=True)
class Fragments(Tile):
    """Each subgroup owns a rectangle of fragments."""

    mma: MmaConfig
    # One subgroup's share of the block.
    share: tuple[int, int]
    subgroup_size: int
    promotes: bool = False
    # A wider configuration through which B is read, since one load then fills several fragments.
    wide: MmaConfig | None = None

    @property
    def threads(self) -> int:
        return self.block.m // self.share[0] * (self.block.n // self.share[1]) * self.subgroup_size

    @property
    def shared_bytes(self) -> int:
        """Opaque fragments pass through scratch tiles at the result's edges."""
        largest = self.mma.m * self.mma.n * self.mma.acc_dtype.itemsize
        return super().shared_bytes if self.mma._layouts else largest * self.threads // self.subgroup_size

    def describe(self) -> str:
        return f"{self.mma}; {self.share[0]}×{self.share[1]} for each subgroup"

    def _corners(self) -> tuple[list[Index], list[Index]]:
        down = self.block.m // self.share[0]
        top = cm.subgroup_id() % down * self.share[0]
        left = cm.subgroup_id() // down % (self.block.n // self.share[1]) * self.share[1]
        return (
            [top + row for row in range(0, self.share[0], self.mma.m)],
            [left + column for column in range(0, self.share[1], self.mma.n)],
        )

    def begin(self, work: Work) -> tuple[Fragment, ...]:
        return (self.mma.acc.fill(0),) * (self.share[0] // self.mma.m * (self.share[1] // self.mma.n))

    def _load_b(self, b: Stage, columns: Sequence[Index], depth: int) -> list[Fragment]:
        config, fragments = self.wide or self.mma, []
        for column in columns[:: config.n // self.mma.n]:
            matrix, (outer, inner) = b.slab.locate(b.view, column, depth)
            loaded = config.b.load(matrix.mT, inner, outer, checked=False)
            starts = cm.unroll(0, config.n, self.mma.n)
            fragments += [self.mma.b.cast(loaded, column=start) for start in starts] if self.wide else [loaded]
        return fragments

    def _load(self, a: Stage, b: Stage, depth: int) -> tuple[list[Fragment], list[Fragment]]:
        rows, columns = self._corners()
        places = [a.slab.locate(a.view, row, depth) for row in rows]
        lefts = [self.mma.a.load(matrix, *corner, checked=False) for matrix, corner in places]
        return lefts, self._load_b(b, columns, depth)

    def multiply(
        self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = (), *, soon: bool = False
    ) -> tuple[Fragment, ...]:
        """Both slabs have been read before the first task. With `soon`, it follows the next product."""
        (rows, _), totals = self._corners(), list(sums)
        products = min(len(tasks), len(totals)) if soon else len(totals)
        for depth in cm.unroll(0, self.block.k, self.mma.k):
            lefts, rights = self._load(a, b, depth)
            for number in cm.unroll(len(totals)):
                left, right = lefts[number % len(rows)], rights[number // len(rows)]
                if self.promotes:
                    totals[number] += cm.mul_add(left, right, self.mma.acc.fill(0))
                else:
                    totals[number] = cm.mul_add(left, right, totals[number])
                if depth + self.mma.k == self.block.k and number < products:
                    weave(tasks, number, products)
        return tuple(totals)

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        rows, columns = self._corners()
        # Along rows, so that neighbouring stores fill the same cache lines.
        placed = [
            (sums[across * len(rows) + down], work.top + row, work.left + column)
            for down, row in enumerate(rows)
            for across, column in enumerate(columns)
        ]
        output, (height, width) = work.output, work.output.view.shape
        if self.writer:
            own, count = cm.subgroup_id() % self.writer.subgroups * PIECE_ROWS, self.writer.columns // self.mma.n
            for number, piece in enumerate([placed[start : start + count] for start in range(0, len(placed), count)]):
                fill = functools.partial(_stage_piece, output, piece, own)
                self.writer.write(prepared, number, own, fill, output.view, *piece[0][1:])
            return

        def store(checked: bool) -> None:
            for total, row, column in placed:
                output.store_fragment(total, row, column, checked=checked)

        # The way round the edges is long, and would push the usual one out of the instruction cache.
        has_short_way = not (self.mma.emulated or cm.current_target().software)
        if has_short_way and work.top <= height - self.block.m and work.left <= width - self.block.n:
            store(checked=False)
        else:
            store(checked=True)


def _stage_piece(output: Output, piece: Sequence[tuple[Fragment, Index, Index]], own: Index, buffer: View) -> None:
    for number, (total, row, column) in enumerate(piece):
        result = output.finish(total, output.inputs(total.type, row, column))
        result.store(buffer, own, number * total.shape[1], checked=False)


@dataclass(frozen=True)
class Registers(Tile):
    """Each thread sums outer products into a small tile of its own, with no matrix unit.

    Its rows and columns come in short runs spread over the block, so that neighbours read neighbouring vectors.
    """

    share: tuple[int, int]
    dtype: DType

    @property
    def threads(self) -> int:
        return self.block.m // self.share[0] * (self.block.n // self.share[1])

    def describe(self) -> str:
        return f"{self.share[0]}×{self.share[1]} {self.dtype} registers for each thread"

    def _run(self, axis: int) -> int:
        return min(self.share[axis] & -self.share[axis], 4, 16 // self.dtype.itemsize)

    def _starts(self) -> tuple[list[Index], list[Index]]:
        down, across = self.block.m // self.share[0], self.block.n // self.share[1]
        thread = cm.local_id() % self.threads
        # Patches 8 wide, so that 32 neighbours read few enough vectors to get them in one pass.
        patch = 8 if across % 8 == 0 else across
        row, column = thread // patch % down, thread // (patch * down) * patch + thread % patch
        return (
            [(first * down + row) * self._run(0) for first in range(self.share[0] // self._run(0))],
            [(first * across + column) * self._run(1) for first in range(self.share[1] // self._run(1))],
        )

    def begin(self, work: Work) -> tuple[Value, ...]:
        return (cm.vector([0] * self._run(1), self.dtype),) * (self.share[0] * self.share[1] // self._run(1))

    def _read(self, stage: Stage, starts: Sequence[Index], depth: int, axis: int) -> list[Value]:
        runs = [stage.view.load((start, depth), self._run(axis), axis=OUTER, checked=False) for start in starts]
        return [run.astype(self.dtype) for run in runs]

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> tuple[Value, ...]:
        (rows, columns), totals = self._starts(), tuple(sums)
        for depth in cm.unroll(self.block.k):
            lefts = [lane for run in self._read(a, rows, depth, 0) for lane in run]
            rights = self._read(b, columns, depth, 1)
            pairs = [(left, right) for left in lefts for right in rights]
            totals = tuple(cm.fma(left, right, total) for (left, right), total in zip(pairs, totals, strict=True))
            weave(tasks, depth, self.block.k)
        return totals

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        rows, columns = self._starts()
        places = [(row + lane, column) for row in rows for lane in range(self._run(0)) for column in columns]
        for (row, column), total in zip(places, sums, strict=True):
            work.output.store(total, work.top + row, work.left + column)


@dataclass(frozen=True)
class VectorMatrix(Tile):
    """One subgroup takes a row of A against a few columns of B. Each lane holds one line of each along K."""

    dtype: DType
    subgroup_size: int

    @property
    def threads(self) -> int:
        return self.subgroup_size

    def describe(self) -> str:
        return f"lines of {self.block.k // self.subgroup_size} {self.dtype} for each lane, summed across the subgroup"

    def begin(self, work: Work) -> tuple[Value, ...]:
        return (cm.vector([0] * (self.block.k // self.subgroup_size), self.dtype),) * self.block.n

    def _line(self, stage: Stage, outer: int) -> Value:
        line = self.block.k // self.subgroup_size
        return stage.view.load((outer, cm.lane_id() * line), line, axis=DEPTH, checked=False).astype(self.dtype)

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> tuple[Value, ...]:
        row, totals = self._line(a, 0), []
        for column, total in enumerate(sums):
            totals.append(cm.fma(row, self._line(b, column), total))
            weave(tasks, column, self.block.n)
        return tuple(totals)

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        totals = [cm.subgroup_sum(functools.reduce(operator.add, total)) for total in sums]
        if cm.lane_id() == 0:
            work.output.store(cm.vector(totals), work.top, work.left)
