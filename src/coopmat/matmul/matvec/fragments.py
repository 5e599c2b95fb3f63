"""Quantized weights against a few dozen vectors, on the matrix unit, straight from global memory.

The weights are the 16-row operand. A sum may be taken in any order, so a lane does not take the columns that the
instruction's layout names: it takes a run of neighbours from both operands, which makes each load 16 bytes wide.
"""

from __future__ import annotations

from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.lang import Fragment, View
from coopmat.lang.values import Index
from coopmat.matmul.matvec.base import Matvec, add_up, within
from coopmat.matmul.schedule import Work
from coopmat.quant import orders
from coopmat.quant.formats import Role
from coopmat.quant.orders import ROW_LANES, STEP
from coopmat.quant.reader import Weights
from coopmat.quant.views import QuantizedView
from coopmat.targets import MmaConfig

# For each tile of rows, the lane's two rows; and a sum for each tile of vectors.
Fetched = tuple[tuple[Weights, Weights], ...]
Sums = list[list[Fragment]]

# Of one instruction's K, a lane holds two pairs.
_HELD = 4


@dataclass(frozen=True)
class OnFragments(Matvec):
    """Each subgroup takes all the block's rows, and every so-manyth step of K."""

    mma: MmaConfig
    # How many neighbours a lane takes before the next lane's.
    run_length: int
    # How many steps each subgroup has asked for at any time.
    stages: int
    settled: bool

    @property
    def starts_early(self) -> bool:
        return self.settled

    def describe(self) -> dict[str, str]:
        return {
            "block": f"{self.block.m}×{self.block.n}; {self.threads} threads split K, {self.stages} steps ahead",
            "tile": f"{self.mma}; each block of weights is scaled after it is summed",
        }

    def _multiply(self, work: Work) -> None:
        subgroups, whole = self.threads // cm.subgroup_size(), self._whole_steps(work)
        first = work.first + cm.subgroup_id()
        ring = [self._fetch(work, first + stage * subgroups) for stage in cm.unroll(self.stages)]
        if self.starts_early:
            cm.await_previous_launch()
        sums = [[self.mma.acc.fill(0) for _ in self._columns()] for _ in self._rows()]
        for lap in range(first, whole, self.stages * subgroups):
            for stage in cm.unroll(self.stages):
                step = lap + stage * subgroups
                if step < whole:
                    sums = self._add_step(work, ring[stage], step, False, sums)
                ring[stage] = self._fetch(work, step + self.stages * subgroups)
        if whole < work.last and cm.subgroup_id() == subgroups - 1:
            sums = self._add_step(work, self._fetch(work, whole), whole, True, sums)
        # Padded, so that the lanes of a fragment store to different banks.
        partial = cm.shared((subgroups, self.block.n, self.block.m + 4), "f32")[..., : self.block.m]
        for row, totals in zip(self._rows(), sums, strict=True):
            for column, total in zip(self._columns(), totals, strict=True):
                total.store(partial[cm.subgroup_id()].mT, row, column, checked=False)
        add_up(partial, work)

    def _rows(self) -> list[int]:
        return [*cm.unroll(0, self.block.m, self.mma.m)]

    def _columns(self) -> list[int]:
        return [*cm.unroll(0, self.block.n, self.mma.n)]

    def _start(self, step: Index) -> Index:
        return step * STEP + cm.lane_id() % ROW_LANES * self.run_length

    def _fetch(self, work: Work, step: Index) -> Fetched:
        a, top, mask = work.a, work.top + cm.lane_id() // ROW_LANES, STEP - 1 - (ROW_LANES - 1) * self.run_length
        assert isinstance(a, QuantizedView)
        pairs = [within(a, [top + row, top + row + self.mma.m // 2]) for row in self._rows()]
        return tuple(
            [
                (a.fetch((upper, self._start(step)), mask), a.fetch((lower, self._start(step)), mask))
                for upper, lower in pairs
            ]
        )

    def _load_vectors(self, work: Work, k: Index, checked: bool) -> list[list[Fragment]]:
        """For each instruction that a run is good for, a fragment for each tile of vectors."""
        b: View = work.b
        vectors = within(b, [work.left + column + cm.lane_id() // ROW_LANES for column in self._columns()])
        runs = [b.load((vector, k), self.run_length, checked=checked).astype(self.mma.b_dtype) for vector in vectors]
        return [
            [self.mma.b.from_elements([run[start : start + _HELD]]) for run in runs]
            for start in cm.unroll(0, self.run_length, _HELD)
        ]

    def _add_step(self, work: Work, fetched: Fetched, step: Index, checked: bool, sums: Sums) -> Sums:
        encoding, mma = fetched[0][0].codes.pattern.encoding, self.mma
        grain, has_offsets = orders.grain(encoding), bool(encoding.quantized.having("offset"))
        for first in cm.unroll(0, STEP, grain):
            parts = [[mma.acc.fill(0) for _ in totals] for totals in sums]
            # An offset multiplies the plain sum of a vector's elements, which a row of ones gives.
            plain = [mma.acc.fill(0) for _ in self._columns()]
            for chunk in cm.unroll(first, first + grain, ROW_LANES * self.run_length):
                for number, rights in enumerate(self._load_vectors(work, self._start(step) + chunk, checked)):
                    lefts = [self._values(rows, chunk + number * _HELD) for rows in fetched]
                    parts = [_add_products(left, rights, own) for left, own in zip(lefts, parts, strict=True)]
                    if has_offsets:
                        plain = _add_products(mma.a.fill(1), rights, plain)
            sums = self._add_multiples(fetched, "scale", first, parts, sums)
            if has_offsets:
                sums = self._add_multiples(fetched, "offset", first, [plain] * len(sums), sums)
        return sums

    def _values(self, rows: tuple[Weights, Weights], offset: int) -> Fragment:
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
