"""wgmma with quantized weights: each lane decodes its part of them into registers while the batch before runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from coopmat.lang.blocks import Block
from coopmat.lang.fragments import Fragment
from coopmat.lang.functions import where
from coopmat.lang.trace.control import choose
from coopmat.lang.values import Index, vector
from coopmat.lang.views import View
from coopmat.quant.orders import ROW_LANES
from coopmat.quant.reader import Weights
from coopmat.quant.views import QuantizedView
from coopmat.targets import LaneLayout
from coopmat.tiles.dot.unit import Wants, tasks_of
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.nodes import Node
from coopmat.tiles.slabs import DEPTH
from coopmat.tiles.stages import CodedStage, Turn
from coopmat.tiles.team import team

# So much of K is decoded at a time.
_BATCH = 64


@dataclass(frozen=True)
class DecodingWarpgroups(Warpgroups):
    """Only A can come from registers. If the weights are B it is `swapped`, and its sizes describe the transpose."""

    swapped: bool = False
    # Whether weights past an edge must be zeros. Otherwise they are finite, and the other operand's zeros cancel them.
    masks: bool = False

    loads_itself: ClassVar[bool] = True
    fetches_ahead: ClassVar[bool] = True

    def layout(self, threads: int) -> LaneLayout:
        return super().layout(threads).transposed if self.swapped else super().layout(threads)

    def held_left(self, node: Node) -> None:
        return None

    def wants(self, side: int) -> Wants:
        wants = super().wants(side ^ self.swapped)
        return wants._replace(axis=DEPTH, is_coded=True) if side == self.swapped else wants

    def accepts(self, side: int, view: View) -> bool:
        return super().accepts(side ^ self.swapped, view)

    def _own(self) -> tuple[list[Index], Index]:
        """The lane's rows in the block, and its first column."""
        (row, column), lower = self.mma.a.coordinates(0), self.mma.a.layout.offsets[2][0]
        return [top + row + half for top in self._corners(self._warpgroup())[0] for half in (0, lower)], column

    def _fetch(self, block: Block) -> tuple[Weights, ...]:
        """For each of the lane's rows, all that a stage needs and does not hold."""
        (rows, column), (top, k), view = self._own(), block._corner, block._view
        assert isinstance(view, QuantizedView)
        mask = block.shape[DEPTH] - 1 - 2 * (ROW_LANES - 1)
        return tuple(view.fetch((top + row, k + column), mask, staged=True) for row in rows)

    def _decode(self, source: Block, weights: list[Weights], depths: range) -> dict[tuple[int, int], Fragment]:
        (rows, column), dtype = self._own(), self.mma.a_dtype
        places = [(row, depth + pair) for depth in depths for pair in (0, 8) for row in range(len(rows))]
        pairs = tuple(weights[row].weights(depth, dtype) for row, depth in places)

        def masked() -> tuple[Any, ...]:
            (top, k), view = source._corner, source._view
            tests = [
                [view._contains((top + rows[row], k + column + at + each), (1, 1)) for each in (0, 1)]
                for row, at in places
            ]
            return tuple(where(vector(test, bool), pair, 0) for test, pair in zip(tests, pairs, strict=True))

        if self.masks:
            pairs = choose(source._view._contains(source._corner, source.shape), lambda: pairs, masked)
        found = dict(zip(places, pairs, strict=True))
        return {
            (tile, depth): self.mma.a.from_elements(
                [found[2 * tile + half, depth + pair] for pair in (0, 8) for half in (0, 1)]
            )
            for depth in depths
            for tile in range(self._repeats[0])
        }

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        a, b = (b, a) if self.swapped else (a, b)
        assert isinstance(a, CodedStage)
        (rows, column), (home, adds), products = self._own(), self._home_for(acc), team().products
        unstaged, fetch_next = a.ahead(self._fetch)
        weights = [each.completed(a.codes(), (row, column)) for each, row in zip(unstaged, rows, strict=True)]
        for first in range(0, a.source.shape[DEPTH], _BATCH):
            depths, before = range(first, first + _BATCH, self.mma.k), products.mark()
            lefts = self._decode(a.source, weights, depths)
            self._issue(
                dict(enumerate(home.each)),
                lambda *place: lefts[place],  # noqa: B023
                b,
                depths,
                adds=adds or first > 0,
                lingers=True,
            )
            if not first:
                a._turn.fence()  # which would also wait for the loads below, so it comes first
                fetch_next()
            products.wait(before)  # hardware needs this, to free the registers of the batch before
        for task in tasks_of(turn):
            task()
        return home.read()
