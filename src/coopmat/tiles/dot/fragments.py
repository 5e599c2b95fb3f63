"""Products by `mma` or by a driver's cooperative matrices: each subgroup (warp) owns a rectangle of fragments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coopmat.dtypes import DType, float32, tfloat32
from coopmat.lang.fragments import Fragment, FragmentType
from coopmat.lang.products import mul_add
from coopmat.lang.values import Index
from coopmat.lang.views import View
from coopmat.lang.workgroup import subgroup_id
from coopmat.targets import LaneLayout, MmaConfig, Target
from coopmat.targets.layouts import Digit, across, copies, down, spread
from coopmat.tiles import holding
from coopmat.tiles.dot.opaque import Opaque
from coopmat.tiles.dot.unit import Sums, Unit, Wants, as_plain, tasks_of, weave
from coopmat.tiles.layouts import Part, Shape, over
from coopmat.tiles.nodes import Form, Held, Node, converted, covers
from coopmat.tiles.slabs import with_pitch
from coopmat.tiles.stages import Turn
from coopmat.tiles.team import team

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
    def _teams(self) -> Shape:
        return self.shape[0] // self.share[0], self.shape[1] // self.share[1]

    @property
    def _repeats(self) -> Shape:
        return self.share[0] // self.mma.m, self.share[1] // self.mma.n

    @property
    def sum_dtype(self) -> DType:
        return self.mma.acc_dtype

    def _grid(self, threads: int, fragment: LaneLayout, teams: Digit, repeats: Digit) -> LaneLayout:
        lanes = (*fragment.lanes, down(self._teams[0], self.share[0]), teams)
        return over(threads, lanes, (*fragment.elements, repeats, down(self._repeats[0], self.mma.m)))

    def _sums_layout(self, threads: int, fragment: LaneLayout) -> LaneLayout:
        return self._grid(
            threads, fragment, across(self._teams[1], self.share[1]), across(self._repeats[1], self.mma.n)
        )

    def factor_dtype(self, side: int) -> DType:
        return self.mma._dtype_of("b" if side else "a")

    def held_left(self, node: Node) -> Held | None:
        if self.mma._layouts is None or self.mma.emulated:
            return None
        steps = across(node.shape[1] // self.mma.k, self.mma.k)
        layout, now = (
            self._grid(team().threads, self.mma._layouts.a, copies(self._teams[1]), steps),
            holding.leading_layout(node),
        )
        return (
            holding.held(converted(node, self.factor_dtype(0)), layout)
            if now is None or covers(now, Part(layout))
            else None
        )

    def _corners(self, number: Index) -> tuple[list[Index], list[Index]]:
        """The rows and the columns at which the fragments of this subgroup, or warpgroup, start."""
        top, left = number % self._teams[0] * self.share[0], number // self._teams[0] % self._teams[1] * self.share[1]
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

    @property
    def threads(self) -> int:
        return math.prod(self._teams) * self.subgroup_size

    @property
    def shared_bytes(self) -> int:
        """Opaque fragments pass through scratch tiles."""
        largest = self.mma.m * self.mma.n * self.mma.acc_dtype.itemsize
        return 0 if self.mma._layouts else largest * self.threads // self.subgroup_size

    def describe(self) -> str:
        return f"{self.mma}; {self.share[0]}×{self.share[1]} for each subgroup"

    def layout(self, threads: int) -> LaneLayout:
        layouts = self.mma._layouts
        return self._sums_layout(
            threads, layouts.acc if layouts else spread(self.mma.m, self.mma.n, self.subgroup_size)
        )

    def way(self, threads: int) -> Form | LaneLayout:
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
        way, count = self.way(team().threads), math.prod(self._repeats)
        if isinstance(way, Opaque):
            return [Fragment(self.mma.acc, True, (value,)) for value in way.values_of(acc)]
        assert isinstance(way, LaneLayout)
        return fragments_of(holding.held(acc, way), self.mma.acc, count)

    def _result(self, totals: Sequence[Fragment]) -> Node:
        way = self.way(team().threads)
        if isinstance(way, Opaque):
            return Sums(self.shape, self.sum_dtype, way, tuple(each._settled()._registers[0] for each in totals))
        assert isinstance(way, LaneLayout)
        return Held(self.shape, self.sum_dtype, way, tuple(part for each in totals for part in each._registers))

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

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        (rows, columns), totals, tasks, b = self._repeats, self._totals(acc), tasks_of(turn), as_plain(b)
        depths = range(0, a.shape[1], self.mma.k)
        woven = min(len(tasks), len(totals)) if turn and turn.is_urgent else len(totals)
        held = self._held_lefts(a) if isinstance(a, Held) else None
        for step, depth in enumerate(depths):
            lefts, rights = held[step] if held else self._load_a(as_plain(a), depth), self._load_b(b, depth)
            for number in range(len(totals)):
                column, row = divmod(number, rows)
                at = row * columns + column
                if self.promotes:
                    totals[at] += mul_add(lefts[row], rights[column], self.mma.acc.fill(0))
                else:
                    totals[at] = mul_add(lefts[row], rights[column], totals[at])
                if depth == depths[-1] and number < woven:
                    weave(tasks, number, woven)
        return self._result(totals)
