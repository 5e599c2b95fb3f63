"""Products by `mma` or by a driver's cooperative matrices: each subgroup (warp) owns a rectangle of fragments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from coopmat.dtypes import DType, float32, tfloat32
from coopmat.ir import Type
from coopmat.lang.context import builder
from coopmat.lang.fragments import Fragment, FragmentType
from coopmat.lang.products import mul_add
from coopmat.lang.transfers import Registers
from coopmat.lang.values import Index, Value
from coopmat.lang.views import View
from coopmat.lang.workgroup import subgroup_id
from coopmat.targets import LaneLayout, MmaConfig, Target
from coopmat.targets.layouts import Digit, across, copies, down, spread
from coopmat.tiles import holding
from coopmat.tiles.dot.opaque import Opaque
from coopmat.tiles.dot.unit import Deferred, Sums, Unit, Wants, as_plain, spread_out, tasks_of, weave
from coopmat.tiles.layouts import Part, Shape, over
from coopmat.tiles.nodes import Form, Held, Node, converted, covers
from coopmat.tiles.slabs import with_pitch
from coopmat.tiles.stages import Turn
from coopmat.tiles.team import team

# One step's fragments of A and of B.
Factors = tuple[list[Fragment], list[Fragment]]
# What a compiler holds of each row of A and B while it multiplies, and the registers that it needs for addresses.
_FACTOR_BYTES, _SPARE_REGISTERS = 64, 12


def stored_type(factor: DType) -> DType:
    return float32 if factor is tfloat32 else factor


def fragments_of(node: Held, type: FragmentType, count: int) -> list[Fragment]:
    """A tile whose layout repeats that of `type`, cut into its repeats."""
    each = len(node.registers) // count
    pieces = [node.registers[start : start + each] for start in range(0, len(node.registers), each)]
    return [Fragment(type.astype(node.dtype), False, piece) for piece in pieces]


@dataclass(frozen=True)
class OnFragments(Unit):
    """What the units have in common whose threads hold a grid of some instruction's fragments."""

    mma: MmaConfig
    # One subgroup's share of the result, or one warpgroup's.
    share: Shape

    @property
    def _holders(self) -> Shape:
        """How many subgroups, or warpgroups, hold shares of the result: down and across."""
        return self.shape[0] // self.share[0], self.shape[1] // self.share[1]

    @property
    def _repeats(self) -> Shape:
        """How many instructions make up a share: down and across."""
        return self.share[0] // self.mma.m, self.share[1] // self.mma.n

    @property
    def sum_dtype(self) -> DType:
        return self.mma.acc_dtype

    def _grid(self, threads: int, fragment: LaneLayout, columns: Digit, repeats: Digit) -> LaneLayout:
        lanes = (*fragment.lanes, down(self._holders[0], self.share[0]), columns)
        return over(threads, lanes, (*fragment.elements, repeats, down(self._repeats[0], self.mma.m)))

    def _sums_layout(self, threads: int, fragment: LaneLayout) -> LaneLayout:
        return self._grid(
            threads, fragment, across(self._holders[1], self.share[1]), across(self._repeats[1], self.mma.n)
        )

    def factor_dtype(self, side: int) -> DType:
        return self.mma._dtype_of("b" if side else "a")

    def held_left(self, node: Node) -> Held | None:
        if (layouts := self.mma._layouts or self.mma._probed) is None or self.mma.emulated:
            return None
        steps = across(node.shape[1] // self.mma.k, self.mma.k)
        layout, now = (
            self._grid(team().threads, layouts.a, copies(self._holders[1]), steps),
            holding.leading_layout(node),
        )
        return (
            holding.held(converted(node, self.factor_dtype(0)), layout)
            if now is None or covers(now, Part(layout))
            else None
        )

    def _corners(self, number: Index) -> tuple[list[Index], list[Index]]:
        """The rows and the columns at which the fragments of this subgroup, or warpgroup, start."""
        top, left = (
            number % self._holders[0] * self.share[0],
            number // self._holders[0] % self._holders[1] * self.share[1],
        )
        return (
            [top + row for row in range(0, self.share[0], self.mma.m)],
            [left + column for column in range(0, self.share[1], self.mma.n)],
        )

    def _held_lefts(self, a: Held) -> list[list[Fragment]]:
        """By step along K, and then by row."""
        steps = a.shape[1] // self.mma.k
        lefts = fragments_of(a, self.mma.a, steps * self._repeats[0])
        return [lefts[step::steps] for step in range(steps)]


@dataclass(frozen=True)
class Fragments(OnFragments):
    subgroup_size: int
    # Whether each product is added to the sums by ordinary arithmetic, since the unit's own keeps too few bits.
    promotes: bool = False
    # A wider configuration through which B is read, since one load then fills several fragments.
    wide: MmaConfig | None = None
    # Whether its sums are `Lagging`.
    lags: bool = field(default=False, kw_only=True)

    @property
    def threads(self) -> int:
        return math.prod(self._holders) * self.subgroup_size

    @property
    def shared_bytes(self) -> int:
        """Opaque fragments pass through scratch tiles."""
        largest = self.mma.m * self.mma.n * self.mma.acc_dtype.itemsize
        return 0 if self.mma._layouts or self.mma._probed else largest * self.threads // self.subgroup_size

    def describe(self) -> str:
        return f"{self.mma}; {self.share[0]}×{self.share[1]} for each subgroup"

    def layout(self, threads: int) -> LaneLayout:
        layouts = self.mma._layouts or self.mma._probed
        return self._sums_layout(
            threads, layouts.acc if layouts else spread(self.mma.m, self.mma.n, self.subgroup_size)
        )

    def way(self, threads: int) -> Form | LaneLayout:
        if self.lags:
            return Lagging(self)
        is_opaque = self.mma._layouts is None and self.sum_dtype is self.mma.acc_dtype
        return self.layout(threads) if not is_opaque else Opaque(self.mma, self.layout(threads))

    def wants(self, side: int) -> Wants:
        by_ldmatrix = self.mma.kind == "mma"
        return Wants(stored_type(self.factor_dtype(side)), None, "if_it_can" if by_ldmatrix else "never")

    def lookahead(self, target: Target, waiting: int) -> int:
        """How many steps ahead to fetch, if one step's lines take `waiting` registers.

        A step is shorter than a trip to DRAM, so two are kept in flight where the registers allow.
        """
        sums = math.prod(self.share) * self.sum_dtype.itemsize // self.subgroup_size
        factors = sum(self.share) * _FACTOR_BYTES // self.subgroup_size
        fits = (sums + factors) // 4 + 2 * waiting + _SPARE_REGISTERS <= target.registers
        return 2 if fits and not target.software else 1

    def _totals(self, acc: Node) -> list[Fragment]:
        """Row by row."""
        way = self.way(team().threads)
        if isinstance(way, Opaque):
            return [Fragment(self.mma.acc, True, (value,)) for value in way.values_of(acc)]
        return fragments_of(holding.held(acc, self.layout(team().threads)), self.mma.acc, math.prod(self._repeats))

    def _result(self, totals: Sequence[Fragment]) -> Node:
        way = self.way(team().threads)
        if isinstance(way, Opaque):
            return Sums(self.shape, self.sum_dtype, way, tuple(each._settled()._registers[0] for each in totals))
        registers = tuple(part for each in totals for part in each._registers)
        return Held(self.shape, self.sum_dtype, self.layout(team().threads), registers)

    def _load_a(self, a: View, depth: int) -> list[Fragment]:
        places = [with_pitch(a, row, depth) for row in self._corners(subgroup_id())[0]]
        return [self.mma.a.load(matrix, *corner, checked=False) for matrix, corner in places]

    def _load_b(self, b: View, depth: int) -> list[Fragment]:
        config, fragments = self.wide or self.mma, []
        for column in self._corners(subgroup_id())[1][:: config.n // self.mma.n]:
            matrix, (outer, inner) = with_pitch(b, column, depth)
            loaded = config.b.load(matrix.mT, inner, outer, checked=False)
            starts = range(0, config.n, self.mma.n)
            fragments += [self.mma.b.cast(loaded, column=start) for start in starts] if self.wide else [loaded]
        return fragments

    def _add_products(
        self, lefts: Sequence[Fragment], rights: Sequence[Fragment], totals: list[Fragment]
    ) -> Iterator[int]:
        """Updates `totals`, and yields each product's number after it, so that the caller can put other work there."""
        rows, columns = self._repeats
        for number in range(len(totals)):
            column, row = divmod(number, rows)
            at = row * columns + column
            if self.promotes:
                totals[at] += mul_add(lefts[row], rights[column], self.mma.acc.fill(0))
            else:
                totals[at] = mul_add(lefts[row], rights[column], totals[at])
            yield number

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        tasks, copies, b = tasks_of(turn), turn.take_copies() if turn else [], as_plain(b)
        depths, held = range(0, a.shape[1], self.mma.k), self._held_lefts(a) if isinstance(a, Held) else None
        way = self.way(team().threads)
        totals, waiting = way.resumed(acc) if isinstance(way, Lagging) else (self._totals(acc), None)
        woven = min(len(tasks), len(totals)) if turn and turn.is_urgent else len(totals)
        for step, depth in enumerate(depths):
            factors = held[step] if held else self._load_a(as_plain(a), depth), self._load_b(b, depth)
            if waiting:
                factors, waiting = waiting, factors
            for number in self._add_products(*factors, totals):
                spread_out(copies, step * len(totals) + number, len(depths) * len(totals))
                if depth == depths[-1] and number < woven:
                    weave(tasks, number, woven)
        return way.paused(totals, waiting) if isinstance(way, Lagging) and waiting else self._result(totals)


@dataclass(frozen=True)
class Lagging(Deferred):
    """Sums, and the factors of one more step that have been loaded but not yet multiplied.

    A turn then has products to start on while the first fragments of its own stage are on their way.
    """

    unit: Fragments

    @property
    def _parts(self) -> list[FragmentType]:
        (rows, columns), mma = self.unit._repeats, self.unit.mma
        return [*[mma.acc] * (rows * columns), *[mma.a] * rows, *[mma.b] * columns]

    def result_layout(self) -> LaneLayout:
        return self.unit.layout(team().threads)

    def holds(self, dtype: DType) -> bool:
        return dtype is self.unit.sum_dtype

    def types(self) -> list[Type]:
        return [register._node.type for each in self._parts for register in each.fill(0)._registers]

    def gather(self, node: Node) -> Sequence[Value]:
        zeros = [each.fill(0) for each in self._parts[math.prod(self.unit._repeats) :]]
        return [part for each in (*self.unit._totals(node), *zeros) for part in each._registers]

    def resumed(self, node: Node) -> tuple[list[Fragment], Factors]:
        values, (rows, columns) = iter(self.values_of(node)), self.unit._repeats
        parts = [
            Fragment(each, False, tuple(itertools.islice(values, len(each.fill(0)._registers)))) for each in self._parts
        ]
        return parts[: rows * columns], (parts[rows * columns : -columns], parts[-columns:])

    def paused(self, totals: Sequence[Fragment], factors: Factors) -> Sums:
        values = tuple(part for each in (*totals, *factors[0], *factors[1]) for part in each._registers)
        return Sums(self.result_layout().shape, self.unit.sum_dtype, self, values)

    def spread(self, sums: Sums, part: Part) -> Registers:
        def finish() -> Node:
            totals, factors = self.resumed(sums)
            list(self.unit._add_products(*factors, totals))
            return self.unit._result(totals)

        return builder().once((sums, self), finish).evaluate(part)
