"""A matrix against a few dozen vectors, on the matrix unit, straight from global memory.

The matrix is the 16-row operand. A sum may be taken in any order, so a lane does not take the columns that the
instruction's layout names: it takes a run of neighbours from both operands, which makes each load 16 bytes wide.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from coopmat import lang as cm
from coopmat.ir import Geometry
from coopmat.lang import Fragment, Value, View
from coopmat.lang.values import Index
from coopmat.matmul.matvec.base import Matvec, add_up, within
from coopmat.matmul.schedule import Work
from coopmat.quant import orders
from coopmat.quant.formats import Role
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.views import QuantizedView
from coopmat.targets import MmaConfig

# For each tile of rows, what the lane has loaded of its two rows; and a sum for each tile of vectors.
Fetched = tuple[tuple[Any, ...], ...]
Sums = list[list[Fragment]]
# For each tile of vectors, the lane's runs.
Runs = list[tuple[Value, ...]]

# Of one instruction's K, a lane holds two pairs.
_HELD = 4
# After each row of partial sums, so that the lanes of a fragment store to different banks.
PADDING = 4
SPREAD_VECTORS = 2


@dataclass(frozen=True)
class OnFragments(Matvec):
    """Each subgroup takes all the block's rows, and every so-manyth step of K."""

    mma: MmaConfig
    # How many neighbours a lane takes before the next lane's.
    run_length: int
    occupancy: int
    # Whether the weights never change, so that they may be read before the previous launch has ended.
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
            "tile": str(self.mma),
        }

    @abstractmethod
    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any: ...

    @abstractmethod
    def _pair(self, row: Any, offset: int) -> Value:
        """Two neighbours, so far past the lane's first."""

    @abstractmethod
    def _add_step(self, fetched: Fetched, runs: Runs, length: int, sums: Sums) -> Sums: ...

    def _multiply(self, work: Work) -> None:
        subgroups, whole = self.threads // cm.subgroup_size(), self._whole_steps(work)
        first, sums = work.first + cm.subgroup_id(), self._zeros(len(self._rows()))
        if first < whole:
            fetched = self._fetch(work, first * self.step, self.step, False)
            self._await()
            for step in range(first, whole, subgroups):
                runs = self._load_vectors(work, step * self.step, self.step, False)
                sums = self._add_step(fetched, runs, self.step, sums)
                if step + subgroups < whole:
                    fetched = self._fetch(work, (step + subgroups) * self.step, self.step, False)
        else:
            self._await()
        rest, length = cm.maximum(whole, work.first) * self.step, self._shortest_step
        end = cm.minimum(work.last * self.step, work.a.shape[1])
        for k in range(rest + cm.subgroup_id() * length, end, subgroups * length):
            sums = self._add_step(
                self._fetch(work, k, length, True), self._load_vectors(work, k, length, True), length, sums
            )
        columns, pitch = max(self.block.n, self.mma.n), self.block.m + PADDING
        stored = cm.shared(subgroups * columns * pitch, "f32")
        own = stored.as_strided((self.block.m, columns), (1, pitch), cm.subgroup_id() * columns * pitch)
        for row, totals in zip(self._rows(), sums, strict=True):
            for column, total in zip(self._columns(), totals, strict=True):
                total.store(own, row, column, checked=False)
        shape = (subgroups * columns // self.block.n, self.block.n, self.block.m)
        add_up(stored.as_strided(shape, (self.block.n * pitch, pitch, 1)), work)

    def _await(self) -> None:
        if self.starts_early:
            cm.await_previous_launch()

    def _rows(self) -> list[int]:
        return [*cm.unroll(0, self.block.m, self.mma.m)]

    def _columns(self) -> list[int]:
        return [*cm.unroll(0, self.block.n, self.mma.n)]

    def _zeros(self, tiles: int) -> Sums:
        return [[self.mma.acc.fill(0) for _ in self._columns()] for _ in cm.unroll(tiles)]

    @property
    def _chunk(self) -> int:
        """The length of K in which each lane has one run."""
        return ROW_LANES * self.run_length

    @property
    def _shortest_step(self) -> int:
        """What is left of K after the whole steps is shared out in these."""
        return self._chunk

    def _own(self, k: Index) -> Index:
        return k + cm.lane_id() % ROW_LANES * self.run_length

    def _load_runs(self, view: View, row: Index, k: Index, length: int, checked: bool) -> tuple[Value, ...]:
        places = [self._own(k) + chunk for chunk in cm.unroll(0, length, self._chunk)]
        return tuple([view.load((row, place), self.run_length, checked=checked) for place in places])

    def _fetch(self, work: Work, k: Index, length: int, checked: bool) -> Fetched:
        top = work.top + cm.lane_id() // ROW_LANES
        pairs = [within(work.a, [top + row, top + row + self.mma.m // 2]) for row in self._rows()]
        return tuple([tuple([self._fetch_row(work.a, row, k, length, checked) for row in pair]) for pair in pairs])

    def _load_vectors(self, work: Work, k: Index, length: int, checked: bool) -> Runs:
        vectors = within(work.b, [work.left + column + cm.lane_id() // ROW_LANES for column in self._columns()])
        return [self._load_runs(work.b, vector, k, length, checked) for vector in vectors]

    def _elements(self, runs: Sequence[Value], offset: int, count: int) -> Value:
        chunk, start = divmod(offset, self._chunk)
        return runs[chunk][start : start + count]

    def _add_products(self, fetched: Fetched, runs: Runs, first: int, length: int, sums: Sums) -> Sums:
        """Of a part of a step. If there is one more row of sums than of tiles, its matrix is all ones."""
        for chunk in cm.unroll(first, first + length, self._chunk):
            for offset in cm.unroll(chunk, chunk + self.run_length, _HELD):
                rights = [self.mma.b.from_elements([self._elements(each, offset, _HELD)]) for each in runs]
                lefts = [
                    self.mma.a.from_elements([self._pair(row, offset + pair) for pair in (0, 2) for row in rows])
                    for rows in fetched
                ]
                sums = [
                    [cm.mul_add(left, right, total) for right, total in zip(rights, totals, strict=True)]
                    for left, totals in zip([*lefts, self.mma.a.fill(1)], sums, strict=False)
                ]
        return sums


@dataclass(frozen=True)
class DenseFragments(OnFragments):
    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        return self._load_runs(a, row, k, length, checked)

    def _pair(self, row: Any, offset: int) -> Value:
        return self._elements(row, offset, 2)

    def _add_step(self, fetched: Fetched, runs: Runs, length: int, sums: Sums) -> Sums:
        return self._add_products(fetched, runs, 0, length, sums)


@dataclass(frozen=True)
class QuantizedFragments(OnFragments):
    """Values are multiplied as they are, and each block's sum is then scaled, so no weight is ever rounded."""

    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        assert isinstance(a, QuantizedView)
        return a.fetch((row, self._own(k)), length - 1 - (self._chunk - self.run_length), None if checked else True)

    def _pair(self, row: Any, offset: int) -> Value:
        pair: Value = row.values(offset, self.mma.a_dtype)
        return pair

    def _add_step(self, fetched: Fetched, runs: Runs, length: int, sums: Sums) -> Sums:
        encoding, tiles = fetched[0][0].codes.pattern.encoding, len(fetched)
        grain, has_offsets = min(orders.grain(encoding), length), bool(encoding.quantized.having("offset"))
        for first in cm.unroll(0, length, grain):
            parts = self._add_products(fetched, runs, first, grain, self._zeros(tiles + has_offsets))
            sums = self._add_multiples(fetched, "scale", first, parts[:tiles], sums)
            if has_offsets:  # which multiply the plain sum of a vector's elements
                sums = self._add_multiples(fetched, "offset", first, parts[tiles:] * tiles, sums)
        return sums

    def _add_multiples(self, fetched: Fetched, role: Role, offset: int, parts: Sums, sums: Sums) -> Sums:
        column = self.mma.acc.reduced(1)
        factors = [column.from_elements([row.factors.product(role, offset) for row in rows]) for rows in fetched]
        return [
            [cm.fma(part, factor, total) for part, total in zip(own, totals, strict=True)]
            for factor, own, totals in zip(factors, parts, sums, strict=True)
        ]


@dataclass(frozen=True)
class SpreadFragments(QuantizedFragments):
    """For one or two vectors and short blocks, whose factors would cost more to decode than their weights.

    The instruction's spare columns keep four blocks apart: block j goes into columns 2j and 2j + 1, with zeros in
    the others. Each lane of a row then holds one block's sums, and decodes only that block's factors.
    """

    @property
    def _shortest_step(self) -> int:
        return ROW_LANES * self._chunk

    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        assert isinstance(a, QuantizedView)
        start = row, k + cm.lane_id() % ROW_LANES * self._chunk
        factors = a.fetch_factors(start, length - self._shortest_step, None if checked else True)
        return replace(super()._fetch_row(a, row, k, length, checked), factors=factors)

    def _load_vectors(self, work: Work, k: Index, length: int, checked: bool) -> Runs:
        block, vector = divmod(cm.lane_id() // ROW_LANES, SPREAD_VECTORS)
        (row,), starts = within(work.b, [work.left + vector]), cm.unroll(0, length, self._shortest_step)
        places = [k + start + block * self._chunk for start in starts]
        return [self._load_runs(work.b, row, place, self._chunk, checked) for place in places]

    def _add_step(self, fetched: Fetched, runs: Runs, length: int, sums: Sums) -> Sums:
        has_offsets = bool(fetched[0][0].codes.pattern.encoding.quantized.having("offset"))
        own = cm.lane_id() // (ROW_LANES * SPREAD_VECTORS)
        apart = [tuple([cm.where(own == block, run, 0) for (run,) in runs for block in cm.unroll(ROW_LANES)])]
        for first, together in zip(cm.unroll(0, length, self._shortest_step), runs, strict=True):
            parts = self._add_products(fetched, apart, first, self._shortest_step, self._zeros(len(fetched)))
            sums = self._add_multiples(fetched, "scale", first, parts, sums)
            if has_offsets:
                plain = self._add_products((), [together], 0, self._chunk, self._zeros(1))
                sums = self._add_multiples(fetched, "offset", first, plain * len(fetched), sums)
        return sums
