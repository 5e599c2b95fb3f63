"""The choices for a user's kernel, made from its survey."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from coopmat.errors import TargetLimitError
from coopmat.ir import Buffer
from coopmat.lang.blocks import Block
from coopmat.lang.context import locate
from coopmat.targets import Feature, LaneLayout, Target
from coopmat.targets.nvidia import WARPGROUP_SIZE, registers_each
from coopmat.tiles import patterns, planes, routes, stores
from coopmat.tiles.arrays import InArray
from coopmat.tiles.choices import Choices, Roles
from coopmat.tiles.copies import AsyncCopy, Route, ThroughRegisters
from coopmat.tiles.dot import selection
from coopmat.tiles.dot.decoding import DecodingFragments, DecodingWarpgroups
from coopmat.tiles.dot.fragments import Fragments
from coopmat.tiles.dot.registers import OuterProducts
from coopmat.tiles.dot.scaled import ScaledWarpgroups
from coopmat.tiles.dot.unit import Product, Unit, Wants
from coopmat.tiles.dot.warpgroups import Warpgroups
from coopmat.tiles.loops import Loop, Multistage, Plain, Prefetching, Simple
from coopmat.tiles.nodes import Form, Node
from coopmat.tiles.routes import Source
from coopmat.tiles.slabs import NARROWEST_SWIZZLE
from coopmat.tiles.specialized import Specialized, needs_no_threads, register_split
from coopmat.tiles.steps import Steps
from coopmat.tiles.stores import PIECE_BYTES, PIECE_ROWS, Writer
from coopmat.tiles.survey import Multiplied, Piped, Staged, Survey, identify
from coopmat.tiles.team import team

# In a kernel with no product, each thread takes about this many elements of the largest tile.
_ELEMENTS_EACH, _MOST_THREADS = 16, 512
# More stages than these gain nothing.
_MOST_SPECIALIZED, _MOST_IN_LOCKSTEP = 6, 3
# Blocks are prefetched into registers only if they take no more than a third of them.
_WAITING_SHARE = 3


class Budget(NamedTuple):
    """How freely shared memory is spent. A kernel that does not fit is traced again with less."""

    stages: int
    # Whether there is room for what only adds speed: staged stores, staged scales, and the producer's own stages for
    # blocks that are the same on every turn.
    has_extras: bool = True
    # Whether a stage may hold wider elements than its block, so that its product need not convert them.
    widens: bool = True
    scratch_bytes: int = 0


class Inferred(Choices):
    def __init__(self, survey: Survey, target: Target, threads: int | None, occupancy: int = 0) -> None:
        self._survey, self._target, self._occupancy = survey, target, occupancy
        shapes = {(each.product.m, each.product.n) for each in survey.products.values()}
        # Rows that stay in one subgroup are reduced by shuffles, and are the next product's A for free.
        self._by_rows = bool(shapes & survey.reduced_rows) or any(
            each.product.a.is_tile for each in survey.products.values()
        )
        self._threads = threads or self._team_size()
        self._in_memory = target.serial and self._threads == 1 and not survey.takes_elements
        self._units = {key: self._unit_of(each, self._threads) for key, each in survey.products.items()}
        may_specialize = target.has(Feature.TMA) and bool(survey.pipelines)
        self._lockstep_reason = self._why_lockstep() if may_specialize else ""
        self._is_specialized = may_specialize and not self._lockstep_reason
        self._lagging = {
            key for piped in survey.pipelines.values() for key in piped.accumulated if self._may_lag(piped)
        }
        self._units |= {
            key: (product, replace(unit, lags=True))
            for key, (product, unit) in self._units.items()
            if key in self._lagging and isinstance(unit, Fragments)
        }
        self.spend(self._first_budget())
        self._check_registers()

    def _check_registers(self) -> None:
        """ptxas cannot spill a wgmma's sums, so it fails if they do not fit."""
        threads = self.roles.threads + self.roles.loaders
        room = registers_each(threads * max(self._occupancy, 1))
        for _, unit in self._units.values():
            if isinstance(unit, Warpgroups) and (needed := selection.registers_for(unit.mma)) > room:
                raise TargetLimitError(
                    f"occupancy={self._occupancy} leaves each of {threads} threads {room} registers, and "
                    f"{unit.mma} needs {needed}; lower it, or take a smaller block"
                )

    def spend(self, budget: Budget) -> None:
        self.budget, threads = budget, self._threads
        self.produces_invariants = budget.has_extras
        fences = any(isinstance(unit, Warpgroups) for _, unit in self._units.values())
        self.roles = Roles(threads, in_memory=self._in_memory, fences=fences, scratch_bytes=budget.scratch_bytes)
        self.loops = {key: self._loop_of(piped) for key, piped in self._survey.pipelines.items()}
        if self._is_specialized:
            alone = needs_no_threads(self.loops.values())
            # `setmaxnreg` shares out a whole register file. With part of one, the consumers would wait for ever.
            registers = (
                None if self._occupancy > 1 else register_split(self._target, threads, copies_by_threads=not alone)
            )
            self.roles = replace(
                self.roles, loaders=WARPGROUP_SIZE, producers=1 if alone else WARPGROUP_SIZE, registers=registers
            )

    # ---- Threads and units

    def _team_size(self) -> int:
        target, products = self._target, list(self._survey.products.values())
        if target.serial:
            return 1
        most = min(_MOST_THREADS, target.max_workgroup_size)
        if not products:
            largest = max((math.prod(shape) for shape, _ in self._survey.tiles), default=1)
            return min(max(1 << (largest // _ELEMENTS_EACH).bit_length() >> 1, target.subgroup_size, 32), most)
        main = max(products, key=lambda each: each.product.m * each.product.n * each.product.k)

        def merit(threads: int) -> tuple[Any, ...]:
            units = [self._unit_of(each, threads) for each in products]
            product, unit = units[products.index(main)]
            sums = sum(-(-each.m * each.n // by.threads) * max(1, by.sum_dtype.itemsize // 4) for each, by in units)
            spills = max(0, sums - selection.sums_that_fit(unit, target, threads))
            whole_rows = (
                not self._by_rows
                or isinstance(unit, OuterProducts)
                or getattr(unit, "share", unit.shape)[1] == unit.shape[1]
            )
            usual = 2 * WARPGROUP_SIZE if isinstance(unit, Warpgroups) else 4 * max(target.subgroup_size, 8)
            kind = (
                product.a.encoding is product.b.encoding is None,
                not isinstance(unit, Warpgroups),
                isinstance(unit, OuterProducts),
            )
            return *kind, unit.threads < threads, spills, not whole_rows, abs(math.log2(threads / usual))

        step = max(target.subgroup_size, 8 if target.hardware_mma else 32)
        return min((count * step for count in (1, 2, 3, 4, 6, 8, 12, 16, 32) if count * step <= most), key=merit)

    def _unit_of(self, multiplied: Multiplied, threads: int) -> tuple[Product, Unit]:
        """With its quantized stages as codes, if some unit takes them so."""
        if self._target.serial and threads == 1 and not self._survey.takes_elements:
            return multiplied.product, selection.on_a_core(multiplied.product, self._target)
        for each in multiplied.variants():
            if unit := selection.unit_for(each, self._target, threads, by_rows=self._by_rows):
                return each, unit
        raise AssertionError("threads can multiply anything")

    def _may_lag(self, piped: Piped) -> bool:
        """Whether it only adds one product to its sums, by `mma` and in lockstep: a barrier then begins each turn."""
        if len(piped.accumulated) != 1 or piped.accumulated[0] not in self._survey.adding or self._is_specialized:
            return False
        product, unit = self._units[piped.accumulated[0]]
        is_dense = type(unit) is Fragments and unit.mma.kind == "mma" and not unit.promotes
        is_plain = is_dense or type(unit) is DecodingFragments
        is_alone = sum(each == product for each, _ in self._units.values()) == 1
        return is_plain and is_alone and self._target.has(Feature.ASYNC_COPY)

    def unit(self, product: Product) -> Unit:
        known = (unit for each, unit in self._units.values() if each == product)
        return next(known, None) or self._unit_of(Multiplied(product, (None, None), 0), self._threads)[1]

    def first_form(self, node: Node) -> Form | LaneLayout | None:
        return InArray() if self._in_memory else None

    # ---- Pipelines

    def _why_lockstep(self) -> str:
        """Why it cannot be warp-specialized although the target has TMA; empty if it can."""
        if self._survey.lockstep:
            return self._survey.lockstep
        if self._threads % WARPGROUP_SIZE or self._threads + WARPGROUP_SIZE > self._target.max_workgroup_size:
            return "its team is no whole number of warpgroups"
        if any(isinstance(unit, OuterProducts) for _, unit in self._units.values()):
            return "a product uses no matrix unit"
        return ""

    def narrowed(self, wants: Wants, source: Source) -> Wants:
        if self.budget.widens or wants.swizzle == "always" or source.is_quantized:
            return wants
        return wants._replace(dtype=source.dtype) if wants.dtype.bits > source.dtype.bits else wants

    def _wants(self, staged: Staged) -> Wants:
        """Those of its first product, in the block's own axes, as far as its other uses allow."""
        source, found = staged.source, []
        for key, side, flipped in staged.uses:
            product, unit = self._units[key]
            wants = self.narrowed(unit.wants(side), source)
            is_coded = wants.is_coded and (product.a, product.b)[side].encoding is not None
            found.append(
                wants._replace(axis=wants.axis if wants.axis is None else wants.axis ^ flipped, is_coded=is_coded)
            )
        if not found or self._in_memory:
            return Wants(source.dtype)
        exact = staged.is_indexed or len({each.dtype for each in found}) > 1 or (source.is_quantized and staged.is_read)
        return found[0]._replace(dtype=source.dtype) if exact else found[0]

    def _loop_of(self, piped: Piped) -> Loop:
        target, specialized, blocks = self._target, self._is_specialized, piped.blocks
        if self._in_memory and not any(each.is_cut or each.is_indexed for each in blocks):
            return Plain(())
        threads = WARPGROUP_SIZE if specialized else self._threads
        found = [
            routes.route_for(each.source, self._wants(each), target, threads=threads, by_tma=specialized)
            for each in blocks
        ]
        units = [self._units[use.product][1] for each in blocks for use in each.uses]
        alone = len({use.product for each in blocks for use in each.uses}) == 1 and piped.is_straight
        weaves = alone and all(each.is_only_multiplied for each in blocks)
        waiting = sum(_waiting_registers(route, threads) for route in found)
        if specialized or self._in_memory or waiting * _WAITING_SHARE > target.registers:
            found = [
                Route(slab, ThroughRegisters()) if isinstance(copy, ThroughRegisters) else Route(slab, copy)
                for slab, copy in found
            ]
        found += self._planes(blocks, found)
        stages = piped.stages or self.budget.stages
        if specialized:
            stages = max(stages, 1 if piped.stages else 2)
            nests = any(each.depth > piped.depth for each in self._survey.pipelines.values())
            takes_turns = self._threads > WARPGROUP_SIZE and stages > 1 and not nests
            by_mma = all(isinstance(unit, Fragments) for unit in units)
            decodes = any(isinstance(unit, DecodingWarpgroups) for unit in units)
            return Specialized(
                _with_stages(found, stages), weaves and by_mma, takes_turns=takes_turns, keeps_runs=decodes
            )
        if piped.is_left_early or self._in_memory or piped.stages == 1:
            return Simple(tuple(found))
        in_background = any(isinstance(copy, AsyncCopy) for _, copy in found)
        prefetches = all(type(copy) is ThroughRegisters and copy.pattern for _, copy in found)
        by_threads = any(isinstance(unit, OuterProducts) for unit in units)
        if piped.stages or (stages > 1 and (in_background or (prefetches and by_threads))):
            is_plain = all(type(copy) is AsyncCopy and copy.pattern for _, copy in found)
            spreads = is_plain and weaves and not any(each.source.obstacle == "gathered" for each in blocks)
            spreads &= all(isinstance(unit, DecodingFragments) or getattr(unit, "lags", False) for unit in units)
            return Multistage(_with_stages(found, stages if piped.stages or in_background else 2), weaves, spreads)
        if not prefetches:
            return Simple(tuple(found))
        ahead = units[0].lookahead(target, waiting) if weaves and isinstance(units[0], Fragments) else 1
        return Prefetching(tuple(found), weaves, ahead)

    def _planes(self, blocks: Sequence[Staged], found: Sequence[Route]) -> list[Route]:
        """The routes of the other planes of blocks whose codes are staged, for the units that read them so."""
        more = []
        for number, (staged, (slab, copy)) in enumerate(zip(blocks, found, strict=True)):
            if slab.coded and staged.source.encoding and self.budget.has_extras:
                unit = self._units[next(iter(staged.uses)).product][1]
                if unit.fetches_ahead or isinstance(unit, ScaledWarpgroups):
                    more += planes.routes_for(staged.source.encoding, number, staged.source.shape, slab.axis, copy)
        return more

    def loop(self, steps: Steps, stages: int | None) -> Loop:
        key, sources = identify(steps, stages)
        if key not in self.loops:  # it depends on the size of the team, so the survey saw another
            piped = Piped(locate(), [Staged(each, is_indexed=True) for each in sources], 1, stages, set(), 0, True)
            self.loops[key] = self._loop_of(piped)
        loop = self.loops[key]
        if team().role != "producer":
            self._report(loop, sources)
        return loop

    def _report(self, loop: Loop, sources: Sequence[Source]) -> None:
        own = team()
        because = f" in lockstep, since {self._lockstep_reason}" if self._lockstep_reason else ""
        own.note(f"a {loop.name} pipeline{because}")
        for number, (source, route) in enumerate(zip(sources, loop.routes, strict=False)):
            explanation = routes.explain(source, route, self._target, by_tma=self._is_specialized)
            own.note(f"block {number}, {source.shape[0]}×{source.shape[1]}, comes {explanation}")

    # ---- Stores

    @property
    def _writes_by_pieces(self) -> bool:
        return self._target.has(Feature.STMATRIX) or bool(self._lagging)

    def writer(self, block: Block, layout: LaneLayout) -> Writer | None:
        strips, source, itemsize = stores.strips_of(layout), routes.source_of(block), block.dtype.itemsize
        suits = self._writes_by_pieces and self.budget.has_extras and itemsize in (2, 4)
        if not suits or strips is None or source.axis is None or source.obstacle not in ("", "gathered"):
            return None
        rows, length = strips
        columns = math.gcd(length, PIECE_BYTES // itemsize)
        if columns * itemsize < NARROWEST_SWIZZLE:
            return None
        subgroups = self._threads // self._target.subgroup_size
        return Writer(
            block.dtype, subgroups, len(rows) * length // columns, columns, False, source.axis == 0, source.line
        )

    # ---- Memory

    def is_written(self, buffer: Buffer) -> bool:
        return buffer.space != "global" or buffer.argument in self._survey.written

    def is_contended(self, buffer: Buffer) -> bool:
        return buffer.space != "global" or buffer.argument in self._survey.contended

    def uses_grid_axis(self, axis: int) -> bool:
        return axis in self._survey.grid_axes

    @property
    def unit_bytes(self) -> int:
        """What the matrix units need besides their operands."""
        return sum(unit.shared_bytes for unit in {unit for _, unit in self._units.values()})

    @property
    def stage_bytes(self) -> int:
        """Of all the rings that are alive at once. Pipelines in lockstep that follow each other share their memory."""
        depths = {key: piped.depth for key, piped in self._survey.pipelines.items()}
        rings = {(loop, depths.get(key, 0)) for key, loop in self.loops.items()}
        if self._is_specialized:
            return sum(loop.shared_bytes for loop, _ in rings)
        return sum(
            max(loop.shared_bytes for loop, depth in rings if depth == each) for each in {depth for _, depth in rings}
        )

    def _first_budget(self) -> Budget:
        """By an estimate of what else needs room, which spares most kernels a second trace."""
        target, survey = self._target, self._survey
        limit, subgroups = target.max_shared_bytes, self._threads // target.subgroup_size
        others = sum(each.loose_bytes for each in survey.products.values()) + self.unit_bytes
        pieces = subgroups * PIECE_ROWS * PIECE_BYTES if self._writes_by_pieces and survey.products else 0
        for budget in self._budgets(Budget(_MOST_SPECIALIZED if self._is_specialized else _MOST_IN_LOCKSTEP)):
            self.spend(budget)
            if (spare := limit - self.stage_bytes - others - (pieces if budget.has_extras else 0)) >= 0:
                break
        return budget._replace(scratch_bytes=min(max(spare // 2, 0), limit // 4))

    def _budgets(self, budget: Budget) -> Iterator[Budget]:
        """This one, and then ever smaller ones."""
        for stages in range(budget.stages, 1, -1):
            yield (budget := budget._replace(stages=stages))
            # A lone wgmma releases its stage a turn late, so for it a third stage is worth more than the extras.
            if stages == 2 or (stages == 3 and len(self._units) == 1):
                yield budget._replace(has_extras=False)
        budget = budget._replace(has_extras=False)
        yield (budget := budget._replace(stages=1))
        yield budget._replace(widens=False)

    def economize(self, excess: int) -> bool:
        """Moves to a budget that should take so many bytes fewer, or else to the least. False if this is the least."""
        before, spent = self.budget, self.stage_bytes
        if before.scratch_bytes:
            self.spend(before._replace(scratch_bytes=0))
            return True
        for budget in self._budgets(before):
            self.spend(budget)
            if budget != before and (spent - self.stage_bytes >= excess or budget.has_extras != before.has_extras):
                break
        return self.budget != before


def _with_stages(found: Sequence[Route], stages: int) -> tuple[Route, ...]:
    return tuple(Route(replace(slab, stages=stages), copy) for slab, copy in found)


def _waiting_registers(route: Route, threads: int) -> int:
    slab, copy = route
    if not isinstance(copy, ThroughRegisters):
        return 0
    return -(-patterns.lines_in(slab) // threads) * max(1, slab.line * slab.dtype.itemsize // 4)
