"""Quantized weights against a few dozen vectors, on `mma`.

Staging lets many rows share one reading of the vectors. A block has too few sums to occupy enough subgroups, so
each stage is also cut into slices along K, which different subgroups take.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from coopmat.dtypes import DType, float32, uint8
from coopmat.ir import Type
from coopmat.lang.context import builder
from coopmat.lang.fragments import Fragment
from coopmat.lang.transfers import Registers
from coopmat.lang.values import Index, Value
from coopmat.lang.views import View
from coopmat.lang.workgroup import dense_view, lane_id, subgroup_id
from coopmat.quant.orders import ROW_LANES
from coopmat.targets import LaneLayout
from coopmat.targets.layouts import across, down
from coopmat.tiles import moves
from coopmat.tiles.dot.runs import QuantizedProducts, shuffled
from coopmat.tiles.dot.unit import Deferred, Sums, Unit, Wants, as_plain, is_zero, run_tasks
from coopmat.tiles.flow import branch
from coopmat.tiles.joins import RUN
from coopmat.tiles.layouts import Part, Place, Shape, in_lines
from coopmat.tiles.nodes import Form, Held, Node
from coopmat.tiles.slabs import DEPTH
from coopmat.tiles.stages import CodedStage, Turn
from coopmat.tiles.team import SharedMemory, team

# So that the lanes of a fragment store their sums to different banks.
_PADDING = 8


# Where a fragment's sums belong, given that its rows and its columns were both `shuffled`.
_SHUFFLED = LaneLayout((across(4), down(2, 4), down(4)), (across(2, 4), down(2, 8)))


@dataclass(frozen=True)
class Sliced(Unit, Deferred):
    products: QuantizedProducts
    slices: int
    # The length of one slice.
    depth: int
    subgroup_size: int

    fetches_ahead: ClassVar[bool] = True

    @property
    def _holders(self) -> Shape:
        return self.shape[0] // self.products.share[0], self.shape[1] // self.products.share[1]

    @property
    def threads(self) -> int:
        return self._holders[0] * self._holders[1] * self.slices * self.subgroup_size

    @property
    def sum_dtype(self) -> DType:
        return float32

    @property
    def _partials(self) -> tuple[int, int, int]:
        return self.slices, self.shape[1], self.shape[0] + _PADDING

    @property
    def shared_bytes(self) -> int:
        return math.prod(self._partials) * float32.itemsize + self.products.shared_bytes

    def describe(self) -> str:
        share = "×".join(map(str, (*self.products.share, self.depth)))
        return f"{self.products.describe()}; {share} for each subgroup; sums are scaled, not weights"

    def wants(self, side: int) -> Wants:
        return Wants(self.products.mma.b_dtype, DEPTH, "always", is_coded=not side)

    def layout(self, threads: int) -> LaneLayout:
        return in_lines(self.shape, threads, RUN, 0)

    def way(self, threads: int) -> Form:
        return self

    def _corner(self) -> tuple[Index, Index, Index]:
        """The subgroup's first row and vector, and the number of its slice."""
        (rows, columns), (height, width), subgroup = self._holders, self.products.share, subgroup_id()
        return subgroup % rows * height, subgroup // rows % columns * width, subgroup // (rows * columns) % self.slices

    def _own(self) -> tuple[list[list[Index]], list[Index], Index]:
        """The lane's rows and vectors in the block, and where its slice begins."""
        (top, left, number), line = self._corner(), shuffled(lane_id() // ROW_LANES)
        return self.products.rows(top + line), self.products.vectors(left + line), number * self.depth

    def _starts(self) -> list[Place]:
        pairs, _, first = self._own()
        return [(row, self.products.own(first)) for pair in pairs for row in pair]

    def _ready_products(self) -> QuantizedProducts:
        if (table := self.products.table) is None:
            return self.products
        entries = dense_view(SharedMemory.new("pairs", uint8, table.nbytes), uint8, (table.nbytes,))
        with branch(team().is_member):
            table.fill(entries, self.threads // self.subgroup_size)
        team().meet()
        return replace(self.products, entries=entries)

    def multiply(self, a: Any, b: View, acc: Node, turn: Turn | None) -> Node:
        assert isinstance(a, CodedStage)
        (pairs, vectors, first), products, values = (
            self._own(),
            team().keep(self, self._ready_products),
            iter(self.values_of(acc)),
        )
        weights, fetch_next = a.weights(self._starts, products.mask(self.depth))
        fetched = tuple(zip(weights[::2], weights[1::2], strict=True))
        runs = [products.load_runs(as_plain(b), vector, first, self.depth, False) for vector in vectors]
        sums = [[Fragment(products.mma.acc, False, (next(values), next(values))) for _ in vectors] for _ in pairs]
        totals = products.add(fetched, runs, self.depth, sums)
        run_tasks(turn)  # first, since their proxy fence would also wait for the loads below
        fetch_next()
        return Sums(
            self.shape, float32, self, tuple(part for row in totals for each in row for part in each._registers)
        )

    # ---- Adding up the slices

    @property
    def _held(self) -> LaneLayout:
        """How a subgroup holds its slice's sums."""
        (rows, vectors), mma = self.products.share, self.products.mma
        return _SHUFFLED.repeated(across(vectors // mma.n, mma.n), down(rows // mma.m, mma.m))

    def result_layout(self) -> LaneLayout:
        return self.layout(self.threads)

    def types(self) -> list[Type]:
        return [Type(float32, 2)] * (self._held.length // 2)

    def gather(self, node: Node) -> Sequence[Value]:
        assert is_zero(node)
        return [part for row in self.products.zeros() for each in row for part in each._registers]

    def spread(self, sums: Sums, part: Part) -> Registers:
        return builder().once((sums, self), lambda: self._add_up(sums)).evaluate(part)

    def _add_up(self, sums: Sums) -> Held:
        (top, left, number), whole = self._corner(), Part(self.result_layout())
        with team().borrowed("partial_sums", float32, math.prod(self._partials)) as buffer:
            partials = dense_view(buffer, float32, self._partials)[..., : self.shape[0]].mT
            moves.store(
                partials[number], (top, left), Part(self._held), tuple(lane for each in sums.values for lane in each)
            )
            team().meet()
            slices = [moves.load(partials[each], (0, 0), whole) for each in range(self.slices)]
        totals = tuple(functools.reduce(operator.add, each) for each in zip(*slices, strict=True))
        return Held(self.shape, float32, whole.layout, totals)
