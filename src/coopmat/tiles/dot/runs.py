"""How one subgroup multiplies some rows by a few dozen vectors on the matrix unit, with loads of its own.

The matrix is the 16-row operand. A sum may be taken in any order, so a lane does not take the columns that the
instruction's layout names: it takes a run of neighbours from both operands, which makes each load 16 bytes wide.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from coopmat import lang as cm
from coopmat.lang import Fragment, Value, View
from coopmat.lang.values import Index
from coopmat.quant import orders
from coopmat.quant.formats import Role
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.views import QuantizedView
from coopmat.targets import MmaConfig
from coopmat.tiles.dot.pairs import PairTable

# For each tile of rows, what the lane has loaded of its two rows; and a sum for each tile of vectors.
Fetched = tuple[tuple[Any, ...], ...]
Totals = list[list[Fragment]]
# For each tile of vectors, the lane's runs.
Runs = list[tuple[Value, ...]]

# Of one instruction's K, a lane holds two pairs.
_HELD = 4
SPREAD_VECTORS = 2


def shuffled(row: Index) -> Index:
    """Neighbouring rows of a fragment are read together. In a swizzled stage they share no bank if taken four apart."""
    return row >> 1 | (row & 1) << 2


def within(view: View, rows: Sequence[Index]) -> list[Index]:
    """Past the last row, that row is read again, and its sums are dropped when they are stored."""
    return [cm.minimum(row, view.shape[0] - 1) for row in rows]


@dataclass(frozen=True)
class Products(ABC):
    mma: MmaConfig
    # The subgroup's rows and vectors.
    share: tuple[int, int]
    # How many neighbours a lane takes before the next lane's.
    run_length: int
    # What quantized weights are looked up in, if anything; and, in a kernel, the shared memory that holds it.
    table: PairTable | None = None
    entries: View | None = None

    @abstractmethod
    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any: ...

    @abstractmethod
    def _pair(self, row: Any, offset: int) -> Value:
        """Two neighbours, so far past the lane's first."""

    @abstractmethod
    def add(self, fetched: Fetched, runs: Runs, length: int, sums: Totals) -> Totals: ...

    @property
    def _chunk(self) -> int:
        """The length of K in which each lane has one run."""
        return ROW_LANES * self.run_length

    @property
    def shortest_step(self) -> int:
        return self._chunk

    def describe(self) -> str:
        return f"{self.mma}; codes are looked up in pairs" if self.table else str(self.mma)

    @property
    def shared_bytes(self) -> int:
        return self.table.nbytes if self.table else 0

    def rows(self, first: Index) -> list[list[Index]]:
        """For each tile, the two of a lane whose first row this is."""
        return [[first + row, first + row + self.mma.m // 2] for row in cm.unroll(0, self.share[0], self.mma.m)]

    def vectors(self, first: Index) -> list[Index]:
        return [first + column for column in cm.unroll(0, self.share[1], self.mma.n)]

    def own(self, k: Index) -> Index:
        return k + cm.lane_id() % ROW_LANES * self.run_length

    def mask(self, length: int) -> int:
        """Of the lane's elements of a step, counted from its `own` first."""
        return length - 1 - (self._chunk - self.run_length)

    def zeros(self, tiles: int = 0) -> Totals:
        return [[self.mma.acc.fill(0) for _ in self.vectors(0)] for _ in cm.unroll(tiles or len(self.rows(0)))]

    def load_runs(self, view: View, row: Index, k: Index, length: int, checked: bool) -> tuple[Value, ...]:
        places = [self.own(k) + chunk for chunk in cm.unroll(0, length, self._chunk)]
        return tuple([view.load((row, place), self.run_length, checked=checked) for place in places])

    def fetch(self, a: View, top: Index, k: Index, length: int, checked: bool) -> Fetched:
        pairs = [within(a, pair) for pair in self.rows(top + cm.lane_id() // ROW_LANES)]
        return tuple([tuple([self._fetch_row(a, row, k, length, checked) for row in pair]) for pair in pairs])

    def load_vectors(self, b: View, left: Index, k: Index, length: int, checked: bool) -> Runs:
        vectors = within(b, self.vectors(left + cm.lane_id() // ROW_LANES))
        return [self.load_runs(b, vector, k, length, checked) for vector in vectors]

    def store(self, sums: Totals, partial: View, top: Index, left: Index) -> None:
        for (row, _), totals in zip(self.rows(top), sums, strict=True):
            for column, total in zip(self.vectors(left), totals, strict=True):
                total.store(partial, row, column, checked=False)

    def _elements(self, runs: Sequence[Value], offset: int, count: int) -> Value:
        chunk, start = divmod(offset, self._chunk)
        return runs[chunk][start : start + count]

    def _add_products(self, fetched: Fetched, runs: Runs, first: int, length: int, sums: Totals) -> Totals:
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
class DenseProducts(Products):
    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        return self.load_runs(a, row, k, length, checked)

    def _pair(self, row: Any, offset: int) -> Value:
        return self._elements(row, offset, 2)

    def add(self, fetched: Fetched, runs: Runs, length: int, sums: Totals) -> Totals:
        return self._add_products(fetched, runs, 0, length, sums)


@dataclass(frozen=True)
class QuantizedProducts(Products):
    """Values are multiplied as they are, and each block's sum is then scaled, so no weight is ever rounded."""

    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        assert isinstance(a, QuantizedView)
        return a.fetch((row, self.own(k)), self.mask(length), None if checked else True)

    def _pair(self, row: Any, offset: int) -> Value:
        if self.table:
            assert self.entries is not None
            return self.table.pair(self.entries, *row.codes.fields(offset), *row.codes.fields(offset + 1))
        pair: Value = row.values(offset, self.mma.a_dtype)
        return pair

    def add(self, fetched: Fetched, runs: Runs, length: int, sums: Totals) -> Totals:
        encoding, tiles = fetched[0][0].codes.pattern.encoding, len(fetched)
        if not encoding.quantized.having("scale"):  # they are all left for the finished sums
            return self._add_products(fetched, runs, 0, length, sums)
        grain, has_offsets = min(orders.grain(encoding), length), bool(encoding.quantized.having("offset"))
        for first in cm.unroll(0, length, grain):
            parts = self._add_products(fetched, runs, first, grain, self.zeros(tiles + has_offsets))
            sums = self._add_multiples(fetched, "scale", first, parts[:tiles], sums)
            if has_offsets:  # which multiply the plain sum of a vector's elements
                sums = self._add_multiples(fetched, "offset", first, parts[tiles:] * tiles, sums)
        return sums

    def _add_multiples(self, fetched: Fetched, role: Role, offset: int, parts: Totals, sums: Totals) -> Totals:
        column = self.mma.acc.reduced(1)
        factors = [column.from_elements([row.factors.product(role, offset) for row in rows]) for rows in fetched]
        return [
            [cm.fma(part, factor, total) for part, total in zip(own, totals, strict=True)]
            for factor, own, totals in zip(factors, parts, sums, strict=True)
        ]


@dataclass(frozen=True)
class SpreadProducts(QuantizedProducts):
    """For one or two vectors and short blocks, whose factors would cost more to decode than their weights.

    The instruction's spare columns keep four blocks apart: block j goes into columns 2j and 2j + 1, with zeros in
    the others. Each lane of a row then holds one block's sums, and decodes only that block's factors.
    """

    @property
    def shortest_step(self) -> int:
        return ROW_LANES * self._chunk

    def _fetch_row(self, a: View, row: Index, k: Index, length: int, checked: bool) -> Any:
        assert isinstance(a, QuantizedView)
        start = row, k + cm.lane_id() % ROW_LANES * self._chunk
        factors = a.fetch_factors(start, length - self.shortest_step, None if checked else True)
        return replace(super()._fetch_row(a, row, k, length, checked), factors=factors)

    def load_vectors(self, b: View, left: Index, k: Index, length: int, checked: bool) -> Runs:
        block, vector = divmod(cm.lane_id() // ROW_LANES, SPREAD_VECTORS)
        (row,), starts = within(b, [left + vector]), cm.unroll(0, length, self.shortest_step)
        places = [k + start + block * self._chunk for start in starts]
        return [self.load_runs(b, row, place, self._chunk, checked) for place in places]

    def add(self, fetched: Fetched, runs: Runs, length: int, sums: Totals) -> Totals:
        has_offsets = bool(fetched[0][0].codes.pattern.encoding.quantized.having("offset"))
        own = cm.lane_id() // (ROW_LANES * SPREAD_VECTORS)
        apart = [tuple([cm.where(own == block, run, 0) for (run,) in runs for block in cm.unroll(ROW_LANES)])]
        for first, together in zip(cm.unroll(0, length, self.shortest_step), runs, strict=True):
            parts = self._add_products(fetched, apart, first, self.shortest_step, self.zeros())
            sums = self._add_multiples(fetched, "scale", first, parts, sums)
            if has_offsets:
                plain = self._add_products((), [together], 0, self._chunk, self.zeros(1))
                sums = self._add_multiples(fetched, "offset", first, plain * len(fetched), sums)
        return sums
