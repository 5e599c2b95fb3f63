"""The tiled GEMM. It is a tile kernel like any user's, with the tile layer's choices made by the planner."""

from __future__ import annotations

import contextlib
import functools
import operator
from dataclasses import dataclass
from typing import Any

from coopmat import lang as cm
from coopmat.ir import Geometry
from coopmat.lang import View
from coopmat.lang.functions import cdiv
from coopmat.lang.pipelines import overlap_launches
from coopmat.lang.values import Index
from coopmat.launch.formulas import Size
from coopmat.library.gemm.algorithm import Algorithm
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.schedule import Schedule, Work
from coopmat.quant.views import QuantizedView
from coopmat.targets import LaneLayout
from coopmat.tiles import Tile, dot, kernels, pipeline
from coopmat.tiles.choices import Choices, Roles
from coopmat.tiles.dot.decoding import Decoding
from coopmat.tiles.dot.scaled import Scaling
from coopmat.tiles.dot.unit import Unit
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.joins import Join
from coopmat.tiles.loops import Loop, Prefetching
from coopmat.tiles.nodes import Form
from coopmat.tiles.order import corner_of
from coopmat.tiles.stores import Writer
from coopmat.tiles.team import team
from coopmat.tiles.tile import lazily, read_late


def gemm(design: Tiled, a: View, b: View, output: Output) -> None:
    """`a` is [*batch, M, K], and `b` is [*batch, N, K]."""
    bm, bn, bk = design.schedule.block
    for work in design.schedule.works(a, b, output):
        corner = work.top, work.left
        start, stop = (corner_of(design.rounded(step), a.shape[-1], bk) for step in (work.first, work.last))

        weights = work.a.without_constants() if design.scales_last and isinstance(work.a, QuantizedView) else work.a

        def fetch(k: Any, work: Work = work, weights: View = weights) -> Any:
            return weights.block((work.top, k), (bm, bk)), work.b.block((work.left, k), (bn, bk))

        # Making a pipeline loads its first scales. If they never change, that can overlap the previous launch.
        if not design.starts_early:
            overlap_launches()
        steps = pipeline(range(start, stop, bk), fetch)
        if design.starts_early and team().role != "producer":  # whose loop does, once it has asked for weights
            overlap_launches()
        early = work.output.read_ahead(corner, (bm, bn)) if design.reads_ahead else {}

        acc = Tile.full((bm, bn), 0, design.matrix_unit.sum_dtype)
        for _, left, right in steps:
            acc = dot(left, right.mT, acc)

        if isinstance(design.matrix_unit, Scaling) or design.scales_last:
            acc = _with_constant_scales(acc, work)
        with design.join.total(acc) if design.join else contextlib.nullcontext(acc) as total:
            work.output.write(total, corner, early)


def _with_constant_scales(acc: Tile, work: Work) -> Tile:
    """Those that are the same all along K, such as a whole row's."""
    a, b = [view.scales(varying=False) if isinstance(view, QuantizedView) else None for view in (work.a, work.b)]
    blocks = [] if a is None else [a.block((work.top, 0), (acc.shape[0], 1))]
    blocks += [] if b is None else [b.mT.block((0, work.left), (1, acc.shape[1]))]
    return lazily(lambda *factors: functools.reduce(operator.mul, factors), acc, *map(read_late, blocks))


@dataclass(frozen=True)
class Tiled(Algorithm, Choices):
    roles: Roles
    schedule: Schedule
    main_loop: Loop
    matrix_unit: Unit
    # None where results go straight from the registers.
    result_writer: Writer | None = None
    # For a split-K whose splits are the workgroups of a cluster.
    join: Join | None = None
    occupancy: int = 0
    # Whether its weights never change, so that it may ask for them before the previous launch has ended.
    starts_early: bool = False
    # Whether those of A's scales that are the same all along K are applied to its sums, and not to its weights.
    scales_last: bool = False

    @property
    def geometry(self) -> Geometry:
        threads = self.roles.threads + self.roles.loaders
        return Geometry((threads, 1, 1), self.schedule.cluster * self.schedule.joined, self.occupancy)

    @property
    def step(self) -> int:
        return self.schedule.block.k

    @property
    def shared_bytes(self) -> int:
        return sum(
            each.shared_bytes for each in (self.main_loop, self.matrix_unit, self.result_writer, self.join) if each
        )

    @property
    def reads_ahead(self) -> bool:
        """Whether a bias is loaded before the products. With promotion, two sets of sums leave no room for it."""
        return isinstance(self.matrix_unit, Warpgroups) and not self.matrix_unit.promotes

    def rounded(self, step: Index) -> Index:
        """Up to a whole round of the loop. A step past K multiplies zeros."""
        each = self.main_loop.ahead if isinstance(self.main_loop, Prefetching) else 1
        rounded: Index = cdiv(step, each) * each
        return rounded

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        return self.schedule.grid(batch, m, n, splits)

    def enter(self) -> None:
        """Nothing: a thread waits for the previous launch once it has found its block."""

    def run(self, a: View, b: View, output: Output) -> None:
        kernels.run(self, lambda: gemm(self, a, b, output))
        if self.schedule.cluster > 1:
            cm.barrier("cluster")  # a workgroup must outlive the arrivals that its neighbours send it

    def describe(self) -> dict[str, str]:
        schedule, unit, (a, b) = self.schedule, self.matrix_unit, (route.slab for route in self.main_loop.routes[:2])
        notes, tile = [f"{schedule.order.replace('_', '-')} order"], [unit.describe()]
        if schedule.resident:
            notes.append("persistent")
        if schedule.cluster > 1:
            notes.append(f"clusters of {schedule.cluster}")
        if schedule.joined > 1:
            notes.append(f"K is shared by clusters of {schedule.joined}")
        if isinstance(unit, Warpgroups):
            tile.append(str(self.result_writer or "direct stores"))
        if isinstance(unit, Decoding):
            tile.append("weights are decoded into registers")
        loaders = f", and {self.roles.loaders} that only load" if self.roles.loaders else ""
        return {
            "block": f"{schedule.block}; {', '.join(notes)}",
            "tile": "; ".join([*tile, *self.main_loop.remarks()]),
            "stages": f"{b.stages} of {a.dtype} × {b.dtype}, {a.arrangement}; {self.shared_bytes:,} bytes",
            "threads": f"{self.roles.threads}{loaders}",
        }

    # ---- What the tile layer asks

    def loop(self, *_: object) -> Loop:
        return self.main_loop

    def unit(self, *_: object) -> Unit:
        return self.matrix_unit

    def writer(self, *_: object) -> Writer | None:
        return self.result_writer

    def first_form(self, *_: object) -> Form | LaneLayout:
        return self.matrix_unit.way(self.roles.threads)
