"""Tiles whose stages hold quantized codes as they are stored, so that any reader can fill them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import float32
from coopmat.lang import Fragment, FragmentType, View
from coopmat.lang.values import Index
from coopmat.library.gemm.algorithm import take_over
from coopmat.library.gemm.readers import Task
from coopmat.library.gemm.schedule import Work
from coopmat.library.gemm.stages import DEPTH, OUTER
from coopmat.library.gemm.tiles import Fragments, Stage
from coopmat.library.gemm.warpgroups import Sums, Warpgroups
from coopmat.quant import reader
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.views import QuantizedView, planes_of_matrix

# So much of K is decoded at a time.
_BATCH = 64


def _scales(acc: FragmentType, a: View, b: View, corner: Sequence[Index], k: Index, *, varying: bool) -> list[Fragment]:
    """A column for A and a row for B, of the factors that change along K or of those that do not."""
    wide = acc.astype(float32)
    left, right = [view.scales(varying) if isinstance(view, QuantizedView) else None for view in (a, b)]
    column = [] if left is None else [wide.reduced(1).load(left, corner[0], k)]
    return column if right is None else [*column, wide.reduced(0).load(right.mT, k, corner[1])]


def _scaled(part: Fragment, scales: Sequence[Fragment]) -> Fragment:
    part = part.astype(float32)
    for scale in scales:
        part *= scale
    return part


@dataclass(frozen=True)
class ScaledFragments(Fragments):
    """Multiplies two operands' codes, and scales each block's sum; or has a block-scaled instruction do both."""

    # How much of K shares its scales.
    grain: int = 0

    def describe(self) -> str:
        return super().describe() + f"; scaled every {self.grain} of K" * (self.mma.scale_dtype is None)

    def begin(self, work: Work) -> tuple[Fragment, ...]:
        return (self.mma.acc.astype(float32).fill(0),) * (self.share[0] // self.mma.m * (self.share[1] // self.mma.n))

    def multiply(
        self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = (), *, soon: bool = False
    ) -> tuple[Fragment, ...]:
        (rows, columns), totals, mma = self._corners(), list(sums), self.mma
        for first in cm.unroll(0, self.block.k, self.grain):
            k, codes = a.corner[DEPTH] + first, 2 if mma._packs_pairs else 1
            steps = [self._load(a, b, depth // codes) for depth in cm.unroll(first, first + self.grain, mma.k)]
            for number in cm.unroll(len(totals)):
                across, down = divmod(number, len(rows))
                corner = a.corner[OUTER] + rows[down], b.corner[OUTER] + columns[across]
                if mma.scale_dtype is not None:
                    ((lefts, rights),) = steps
                    scales = _scale_codes(a.source, corner[0], k), _scale_codes(b.source, corner[1], k).mT
                    totals[number] = cm.mul_add(lefts[down], rights[across], totals[number], scales=scales)
                else:
                    part = mma.acc.fill(0)
                    for lefts, rights in steps:
                        part = cm.mul_add(lefts[down], rights[across], part)
                    totals[number] += _scaled(part, _scales(mma.acc, a.source, b.source, corner, k, varying=True))
        for task in tasks:
            task()
        return tuple(totals)

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        rows, columns = self._corners()
        corners = [(work.top + row, work.left + column) for column in columns for row in rows]
        scales = [_scales(self.mma.acc, work.a, work.b, corner, 0, varying=False) for corner in corners]
        super().write([_scaled(*each) for each in zip(sums, scales, strict=True)], work, prepared)


def _scale_codes(view: View, row: Index, k: Index) -> View:
    assert isinstance(view, QuantizedView)
    codes: View = planes_of_matrix(view)[1][row:, k // view.encoding.blocks[view.encoding.axis] :]
    return codes


@dataclass(frozen=True)
class ScaledWarpgroups(Warpgroups):
    """The same by wgmma. A stage lies within one block of each operand, and is scaled as it is promoted."""

    def _promote(self, a: Stage, b: Stage, corner: tuple[Index, Index]) -> Callable[[Fragment], Fragment]:
        place = a.corner[OUTER] + corner[0], b.corner[OUTER] + corner[1]
        scales = _scales(self.mma.acc, a.source, b.source, place, a.corner[DEPTH], varying=True)
        return lambda part: _scaled(part, scales)

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        corners = [(work.top + row, work.left + column) for row, column in self._corners()]
        scales = [_scales(self.mma.acc, work.a, work.b, corner, 0, varying=False) for corner in corners]
        totals = tuple([_scaled(*each) for each in zip(sums.promoted, scales, strict=True)])
        super().write(sums._replace(promoted=totals), work, prepared)


class Ahead(NamedTuple):
    sums: Sums
    # For each of the lane's rows, all that the next stage needs and does not hold.
    unstaged: tuple[reader.Weights, ...]


@dataclass(frozen=True)
class DecodingWarpgroups(Warpgroups):
    """Each lane decodes its part of A into registers, while the products of the batch before run."""

    loads_itself: ClassVar[bool] = True

    def describe(self) -> str:
        return f"{super().describe()}; weights are decoded into registers"

    def _own(self) -> tuple[list[Index], Index, int]:
        """The lane's rows in the block, its first column, and the mask of its others."""
        row, column = self.mma.a.coordinates(0)
        rows = [top + row + half for top, _ in self._corners() for half in (0, self.mma.a.layout.offsets[2][0])]
        return rows, column, self.block.k - 1 - 2 * (ROW_LANES - 1)

    def _fetch(self, a: View, top: Index, k: Index) -> tuple[reader.Weights, ...]:
        assert isinstance(a, QuantizedView)
        rows, column, mask = self._own()
        return tuple([a.fetch((top + row, k + column), mask, staged=True) for row in rows])

    def begin(self, work: Work, *, zeroed: bool = True) -> Any:
        unstaged = self._fetch(work.a, work.top, work.first * self.block.k)
        if self.starts_early:
            take_over()
        return Ahead(super().begin(work, zeroed=zeroed), unstaged)

    def start(self, sums: Any, a: Stage, b: Stage, accumulate: Any, release: Task | None) -> Ahead:
        """There is no `release` where a barrier of the whole workgroup frees the stage."""
        (rows, column, _), dtype, following = self._own(), self.mma.a_dtype, sums.unstaged
        weights = [each.completed(a.view, (row, column)) for each, row in zip(sums.unstaged, rows, strict=True)]
        for first in cm.unroll(0, self.block.k, _BATCH):
            depths = [*cm.unroll(first, first + _BATCH, self.mma.k)]
            lefts = [
                self.mma.a.from_elements(
                    [row.weights(depth + pair, dtype) for pair in (0, 8) for row in weights[at : at + 2]]
                )
                for depth in depths
                for at in cm.unroll(0, len(weights), 2)
            ]
            self._issue(sums.sums.accumulators, self._corners(), a, b, accumulate, depths, lefts)
            if not first:
                if release:
                    cm.proxy_fence()  # which would also wait for the loads below, so it comes first
                following = self._fetch(a.source, a.corner[OUTER], a.corner[DEPTH] + self.block.k)
            cm.wgmma_wait(1)  # hardware needs this, to free the registers of the batch before
            if release and not first:
                release()
        return Ahead(sums.sums, following)

    def multiply(self, sums: Any, a: Stage, b: Stage, tasks: Sequence[Task] = ()) -> Any:
        sums = self.start(sums, a, b, True, None)
        for task in tasks:
            task()
        cm.wgmma_wait()
        return sums

    def write(self, sums: Any, work: Work, prepared: Any) -> None:
        super().write(sums.sums, work, prepared)
