"""Quantized weights against a few dozen vectors, on the matrix unit, straight from global memory.

The weights are the 16-row operand. A sum may be taken in any order, so a lane does not take the columns that the
instruction's layout names: it takes a run of neighbours from both operands, which makes each load 16 bytes wide.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coopmat import lang as cm
from coopmat.ir import Geometry
from coopmat.lang import Fragment, Value
from coopmat.lang.values import Index
from coopmat.matmul.matvec.base import Matvec, add_up, within
from coopmat.matmul.schedule import Work
from coopmat.quant import orders
from coopmat.quant.formats import Role
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.reader import Weights
from coopmat.quant.views import QuantizedView
from coopmat.targets import MmaConfig

# For each tile of rows, the lane's two rows; and a sum for each tile of vectors.
Fetched = tuple[tuple[Weights, ...], ...]
Sums = list[list[Fragment]]
# For each of the lane's runs, its elements of each tile of vectors.
Runs = list[list[Value]]

# Of one instruction's K, a lane holds two pairs.
_HELD = 4
# After each row of partial sums, so that the lanes of a fragment store to different banks.
PADDING = 4


@dataclass(frozen=True)
class OnFragments(Matvec):
    """Each subgroup takes all the block's rows, and every so-manyth step of K."""

    mma: MmaConfig
    # How many neighbours a lane takes before the next lane's.
    run_length: int
    occupancy: int
    settled: bool

    @property
    def geometry(self) -> Geometry:
        return Geometry((self.threads, 1, 1), occupancy=self.occupancy)

    @property
    def starts_early(self) -> bool:
        return self.settled

    def describe(self) -> dict[str, str]:
        return {
            "block": f"{self.block.m}×{self.block.n}; {self.threads} threads split K in steps of {self.step}",
            "tile": f"{self.mma}; each block of weights is scaled after it is summed",
        }

    def _multiply(self, work: Work) -> None:
        subgroups, whole = self.threads // cm.subgroup_size(), self._whole_steps(work)
        first = work.first + cm.subgroup_id()
        fetched = self._fetch(work, first * self.step, self.step, first < whole)
        if self.starts_early:
            cm.await_previous_launch()
        sums = [[self.mma.acc.fill(0) for _ in self._columns()] for _ in self._rows()]
        for step in range(first, whole, subgroups):
            sums = self._add_step(fetched, self._load_runs(work, step * self.step, self.step, False), sums)
            if step + subgroups < whole:
                fetched = self._fetch(work, (step + subgroups) * self.step, self.step, True)
        # What is left of K is shared out a chunk at a time.
        rest = cm.maximum(whole, work.first) * self.step + cm.subgroup_id() * self._chunk
        for k in range(rest, cm.minimum(work.last * self.step, work.a.shape[1]), subgroups * self._chunk):
            sums = self._add_step(
                self._fetch(work, k, self._chunk, None), self._load_runs(work, k, self._chunk, True), sums
            )
        partial = cm.shared((subgroups, self.block.n, self.block.m + PADDING), "f32")[..., : self.block.m]
        for row, totals in zip(self._rows(), sums, strict=True):
            for column, total in zip(self._columns(), totals, strict=True):
                total.store(partial[cm.subgroup_id()].mT, row, column, checked=False)
        add_up(partial, work)

    def _rows(self) -> list[int]:
        return [*cm.unroll(0, self.block.m, self.mma.m)]

    def _columns(self) -> list[int]:
        return [*cm.unroll(0, self.block.n, self.mma.n)]

    @property
    def _chunk(self) -> int:
        """The length of K in which each lane has one run."""
        return ROW_LANES * self.run_length

    def _own(self, k: Index) -> Index:
        return k + cm.lane_id() % ROW_LANES * self.run_length

    def _fetch(self, work: Work, k: Index, length: int, guard: Any) -> Fetched:
        a, top, mask = work.a, work.top + cm.lane_id() // ROW_LANES, length - 1 - (self._chunk - self.run_length)
        assert isinstance(a, QuantizedView)
        pairs = [within(a, [top + row, top + row + self.mma.m // 2]) for row in self._rows()]
        return tuple([tuple([a.fetch((row, self._own(k)), mask, guard) for row in pair]) for pair in pairs])

    def _load_runs(self, work: Work, k: Index, length: int, checked: bool) -> Runs:
        vectors = within(work.b, [work.left + column + cm.lane_id() // ROW_LANES for column in self._columns()])
        places = [self._own(k) + chunk for chunk in cm.unroll(0, length, self._chunk)]
        return [[work.b.load((each, place), self.run_length, checked=checked) for each in vectors] for place in places]

    def _add_step(self, fetched: Fetched, runs: Runs, sums: Sums) -> Sums:
        encoding, mma, length = fetched[0][0].codes.pattern.encoding, self.mma, len(runs) * self._chunk
        grain, has_offsets = min(orders.grain(encoding), length), bool(encoding.quantized.having("offset"))
        for first in cm.unroll(0, length, grain):
            parts = [[mma.acc.fill(0) for _ in totals] for totals in sums]
            # An offset multiplies the plain sum of a vector's elements, which a row of ones gives.
            plain = [mma.acc.fill(0) for _ in self._columns()]
            for chunk in cm.unroll(first, first + grain, self._chunk):
                for start in cm.unroll(0, self.run_length, _HELD):
                    rights = [mma.b.from_elements([run[start : start + _HELD]]) for run in runs[chunk // self._chunk]]
                    lefts = [self._values(rows, chunk + start) for rows in fetched]
                    parts = [_add_products(left, rights, own) for left, own in zip(lefts, parts, strict=True)]
                    if has_offsets:
                        plain = _add_products(mma.a.fill(1), rights, plain)
            sums = self._add_multiples(fetched, "scale", first, parts, sums)
            if has_offsets:
                sums = self._add_multiples(fetched, "offset", first, [plain] * len(sums), sums)
        return sums

    def _values(self, rows: tuple[Weights, ...], offset: int) -> Fragment:
        return self.mma.a.from_elements(
            [row.values(offset + pair, self.mma.a_dtype) for pair in (0, 2) for row in rows]
        )

    def _add_multiples(self, fetched: Fetched, role: Role, offset: int, parts: Sums, sums: Sums) -> Sums:
        column = self.mma.acc.reduced(1)
        factors = [column.from_elements([row.factors.product(role, offset) for row in rows]) for rows in fetched]
        return [
            [cm.fma(part, factor, total) for part, total in zip(own, totals, strict=True)]
            for factor, own, totals in zip(factors, parts, sums, strict=True)
        ]


def _add_products(left: Fragment, rights: list[Fragment], totals: list[Fragment]) -> list[Fragment]:
    return [cm.mul_add(left, right, total) for right, total in zip(rights, totals, strict=True)]
