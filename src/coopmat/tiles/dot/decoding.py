"""Quantized weights against many vectors: each lane decodes its part of them into registers, as a product's A."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from coopmat.dtypes import DType
from coopmat.lang import transfers
from coopmat.lang.blocks import Block
from coopmat.lang.fragments import Fragment
from coopmat.lang.functions import where
from coopmat.lang.trace.control import choose
from coopmat.lang.values import Index, Value, vector
from coopmat.lang.views import View
from coopmat.lang.workgroup import lane_id, subgroup_id
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.reader import Weights
from coopmat.targets import LaneLayout
from coopmat.targets.layouts import across, down, position
from coopmat.tiles import holding
from coopmat.tiles.dot.fragments import Fragments, Lagging, OnFragments
from coopmat.tiles.dot.runs import shuffled
from coopmat.tiles.dot.unit import Wants, as_plain, run_tasks, spread_out
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.layouts import Place, elements_of
from coopmat.tiles.nodes import Held, Node
from coopmat.tiles.slabs import DEPTH
from coopmat.tiles.stages import CodedStage, Turn
from coopmat.tiles.team import team

# So much of K is decoded for wgmma at a time.
_BATCH = 64


def pairs_of(
    source: Block,
    starts: Sequence[Place],
    weights: Sequence[Weights],
    places: Sequence[tuple[int, int]],
    dtype: DType,
    masks: bool,
) -> tuple[Value, ...]:
    """Two rounded weights for each place, which is the number of a start in the block and an offset from it."""
    pairs = tuple(weights[row].weights(offset, dtype) for row, offset in places)

    def masked() -> tuple[Value, ...]:
        (top, k), view = source._corner, source._view
        tests = [
            [view._contains((top + starts[row][0], k + starts[row][1] + at + each), (1, 1)) for each in (0, 1)]
            for row, at in places
        ]
        return tuple(where(vector(test, bool), pair, 0) for test, pair in zip(tests, pairs, strict=True))

    return choose(source._view._contains(source._corner, source.shape), lambda: pairs, masked) if masks else pairs


@dataclass(frozen=True)
class Decoding(OnFragments):
    """The instruction takes the weights as its A. If they are B it is `swapped`, and its sizes are the transpose's."""

    swapped: bool = field(default=False, kw_only=True)
    # Whether weights past an edge must be zeros. Otherwise they are finite, and the other operand's zeros cancel them.
    masks: bool = field(default=False, kw_only=True)
    # A lane may decode any rows that it likes. If its two are neighbours, so are their results in memory.
    pairs_rows: bool = field(default=False, kw_only=True)

    loads_itself: ClassVar[bool] = True
    fetches_ahead: ClassVar[bool] = True

    def _fragment_layout(self) -> LaneLayout:
        """Of one instruction's sums, as they belong in the result."""
        layout = self.mma.acc.layout
        if not self.pairs_rows:
            return layout
        lanes = [down(8, 2) if each == down(8) else each for each in layout.lanes]
        return LaneLayout(tuple(lanes), tuple(down(2) if each == down(2, 8) else each for each in layout.elements))

    def layout(self, threads: int) -> LaneLayout:
        layout = self._sums_layout(threads, self._fragment_layout())
        return layout.transposed if self.swapped else layout

    def held_left(self, node: Node) -> None:
        return None

    def _rows(self, holder: Index, lane: Index) -> list[Index]:
        """The lane's rows in the block: two for each instruction's."""
        layout = self._fragment_layout()
        row, lower = position(layout.lanes, lane)[0], layout.offsets[2][0]
        return [top + row + half for top in self._corners(holder)[0] for half in (0, lower)]

    def _lefts(
        self, source: Block, starts: Sequence[Place], weights: Sequence[Weights], steps: Sequence[tuple[int, int]]
    ) -> list[list[Fragment]]:
        """By step and then by row. A step is the offsets, from the lane's starts, of its two pairs of weights."""
        places = [(row, offset) for step in steps for offset in step for row in range(len(starts))]
        found = dict(zip(places, pairs_of(source, starts, weights, places, self.mma.a_dtype, self.masks), strict=True))
        return [
            [
                self.mma.a.from_elements([found[first + half, offset] for offset in step for half in (0, 1)])
                for first in range(0, len(starts), 2)
            ]
            for step in steps
        ]


@dataclass(frozen=True)
class DecodingWarpgroups(Decoding, Warpgroups):
    """It decodes one batch while wgmma multiplies the one before."""

    def wants(self, side: int) -> Wants:
        wants = super().wants(side ^ self.swapped)
        return wants._replace(axis=DEPTH, is_coded=True) if side == self.swapped else wants

    def accepts(self, side: int, view: View) -> bool:
        return super().accepts(side ^ self.swapped, view)

    def _starts(self) -> list[Place]:
        lane = subgroup_id() % 4 * 32 + lane_id()
        return [(row, lane_id() % ROW_LANES * 2) for row in self._rows(self._warpgroup(), lane)]

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        a, b = (b, a) if self.swapped else (a, b)
        assert isinstance(a, CodedStage)
        (home, adds), products, depth = self._home_for(acc), team().products, a.source.shape[DEPTH]
        weights, fetch_next = a.weights(self._starts, depth - 1 - 2 * (ROW_LANES - 1))
        batch = min(_BATCH, depth // 2)
        for first in range(0, depth, batch):
            depths, before = range(first, first + batch, self.mma.k), products.mark()
            lefts = self._lefts(a.source, self._starts(), weights, [(each, each + 8) for each in depths])
            self._issue(
                dict(enumerate(home.each)),
                lambda row, at: lefts[depths.index(at)][row],  # noqa: B023
                b,
                depths,
                adds=first > 0 or adds,
                lingers=True,
            )
            if not first:
                a._turn.fence()  # first, since a proxy fence would also wait for the loads below
                fetch_next()
            products.wait(before)  # hardware needs this, to free the registers of the batch before
        run_tasks(turn)
        return home.read()


@dataclass(frozen=True)
class DecodingFragments(Decoding, Fragments):
    """By `mma`. A sum may be taken in any order, so a lane takes a run of neighbours from both operands."""

    run: int = field(default=8, kw_only=True)

    def wants(self, side: int) -> Wants:
        return Wants(self.mma.b_dtype, DEPTH, "always", is_coded=side == self.swapped)

    def accepts(self, side: int, view: View) -> bool:
        return view.contiguous_axis == DEPTH

    def _fragment_layout(self) -> LaneLayout:
        """Its vectors are `shuffled`."""
        layout = super()._fragment_layout()
        return LaneLayout((across(4), *layout.lanes[1:]), (across(2, 4), *layout.elements[1:]))

    def _starts(self) -> list[Place]:
        return [(row, lane_id() % ROW_LANES * self.run) for row in self._rows(subgroup_id(), lane_id())]

    def _totals(self, acc: Node) -> list[Fragment]:
        sums = elements_of(holding.held(acc, self.layout(team().threads)).registers)
        return [self.mma.acc.from_elements(sums[first : first + 4]) for first in range(0, len(sums), 4)]

    def _result(self, totals: Sequence[Fragment]) -> Node:
        layout = self.layout(team().threads)
        sums = [lane for each in totals for register in each._registers for lane in register]
        return Held(layout.shape, self.sum_dtype, layout, transfers.group(layout, sums))

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        a, b = (b, a) if self.swapped else (a, b)
        assert isinstance(a, CodedStage)
        depth, chunk, way = a.source.shape[DEPTH], ROW_LANES * self.run, self.way(team().threads)
        weights, fetch_next = a.weights(self._starts, depth - 1 - (chunk - self.run))
        copies, starts, stage = turn.take_copies() if turn else [], self._starts(), as_plain(b)
        vectors = [left + shuffled(lane_id() // ROW_LANES) for left in self._corners(subgroup_id())[1]]
        totals, waiting = way.resumed(acc) if isinstance(way, Lagging) else (self._totals(acc), None)
        products, count = itertools.count(), depth // self.mma.k * len(totals)
        for first in range(0, depth, chunk):
            runs = [stage.load((each, first + starts[0][1]), self.run, checked=False) for each in vectors]
            steps = [(offset, offset + 2) for offset in range(first, first + self.run, 4)]
            for step, lefts in enumerate(self._lefts(a.source, starts, weights, steps)):
                factors = lefts, [self.mma.b.from_elements([run[4 * step : 4 * step + 4]]) for run in runs]
                if waiting:
                    factors, waiting = waiting, factors
                for _ in self._add_products(*factors, totals):
                    spread_out(copies, next(products), count)
        run_tasks(turn)  # first, since their proxy fence would also wait for the loads below
        fetch_next()
        return way.paused(totals, waiting) if isinstance(way, Lagging) and waiting else self._result(totals)
