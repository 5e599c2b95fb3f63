"""Assembles a reader, a loop and a tile into an algorithm that fits a target. A kit knows one kind of tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from coopmat.dtypes import DType
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.ir.types import BUFFER_ALIGNMENT, VECTOR_LANES
from coopmat.library.gemm import loops, sizing
from coopmat.library.gemm.costs import Shape, shares_b
from coopmat.library.gemm.patterns import Crew, strided_apart
from coopmat.library.gemm.readers import READERS, Reader, ThroughRegisters, Tma
from coopmat.library.gemm.request import Design, Request, Source
from coopmat.library.gemm.schedule import Block, Schedule
from coopmat.library.gemm.stages import DEPTH, OUTER, Layout, Slab
from coopmat.library.gemm.tiles import Fragments, Registers, Tile, VectorMatrix
from coopmat.library.gemm.warpgroups import Warpgroups
from coopmat.targets import Feature, Target
from coopmat.targets.nvidia import MAX_CLUSTER, REGISTER_FILE, TMA_MAX_BOX, WARPGROUP_SIZE

# Each loop's class, and how many stages it has unless told.
_LOOPS: dict[str, tuple[type[loops.Staged], int]] = {
    "simple": (loops.Simple, 1),
    "simple_unit": (loops.Simple, 1),
    "simple_vecmat": (loops.Simple, 1),
    "prefetching": (loops.Prefetching, 1),
    "double_buffering": (loops.Ring, 2),
    "double_unit": (loops.Ring, 2),
    "double_vecmat": (loops.Ring, 2),
    "ordered_double_buffering": (loops.Ring, 2),
    "multistage": (loops.Ring, 3),
    "specialized": (loops.Specialized, 8),
}
# What a compiler holds of each row of A and B while it multiplies, and the registers that it needs for addresses.
_FACTOR_BYTES, _SPARE_REGISTERS = 64, 12
# ptxas refuses a wgmma unless each thread starts with this many registers besides those of its sums.
_WGMMA_SPARE_REGISTERS = 26
WIDEST_SWIZZLE, NARROWEST_SWIZZLE = 128, 32
# By the number of multiplying warpgroups: registers for each loading thread, and for each multiplying one.
_REGISTER_SPLITS = {2: (40, 232), 3: (32, 160)}


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidConfigError(message)


def require_threads(target: Target, threads: int) -> None:
    if threads > target.max_workgroup_size:
        raise UnavailableError(f"it needs {threads} threads, and {target.name} allows {target.max_workgroup_size}")


def require_shared_bytes(target: Target, nbytes: int) -> None:
    if nbytes > target.max_shared_bytes:
        raise UnavailableError(
            f"it needs {nbytes:,} bytes of shared memory, and {target.name} allows {target.max_shared_bytes:,}"
        )


def _power_of_two_in(size: int) -> int:
    return size & -size


class Kit(ABC):
    """The parts for one kind of tile."""

    def __init__(self, request: Request) -> None:
        self.request, target = request, request.target
        self.strategy = request.strategy
        self.reader: Reader = READERS[request.strategy.reader or "cyclic"]
        if self.reader.feature and not target.has(self.reader.feature):
            raise UnavailableError(f"{target.name} does not have {self.reader.feature.value}")
        if isinstance(self.reader, Tma) and not request.mappable:
            raise UnavailableError("the arrays have too many axes, or too long ones, for TMA")
        self.converts = isinstance(self.reader, ThroughRegisters)

    @abstractmethod
    def shapes(self) -> Iterator[Shape]: ...

    @abstractmethod
    def depths(self, shape: Shape) -> list[int]:
        """The lengths along K to try for a stage, best first."""

    @abstractmethod
    def tile(self, shape: Shape, block: Block) -> Tile: ...

    @abstractmethod
    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        """How operand 0 or 1 must lie in global memory, and its slab with one stage."""

    def forced(self, tile: Tile) -> dict[str, object]:
        """The options of a `Strategy` that would choose this tile again."""
        return {}

    def occupancy(self, tile: Tile) -> int:
        return 0

    def _source(self, side: int, dtype: DType | None = None, axis: int | None = None) -> Source:
        """The operand as it is, if the reader can take it so and it has this type and contiguous axis."""
        source = (self.request.a, self.request.b)[side]
        name = "ab"[side ^ bool(self.strategy.swapped)]
        require(self.converts or not source.encoding, f"its reader cannot decode operand {name}")
        fits = source.axis is not None and source.alignment >= self.reader.alignment
        if self.converts or (fits and dtype in (None, source.dtype) and axis in (None, source.axis)):
            return source
        return Source(
            dtype or source.dtype,
            next(each for each in (axis, source.axis, DEPTH) if each is not None),
            BUFFER_ALIGNMENT,
        )

    def _slab(
        self, side: int, block: Block, source: Source, dtype: DType, axis: int, layout: Layout, tile: tuple[int, int]
    ) -> Slab:
        shape, reader = (block[side], block.k), self.strategy.reader
        along = axis if source.axis is None else source.axis
        line = 1 if source.axis is None else source.alignment // source.dtype.itemsize
        # With two stages, tiles run along A's rows and B's; a subgroup's own run always lies along K.
        by_rows = self.strategy.loop != "simple" and (side == 0 or reader == "tilewise")
        swizzle = tile[axis] * dtype.itemsize if layout == "swizzled" else 0
        return Slab(
            shape, dtype, 1, along, min(line, _power_of_two_in(tile[along])), axis, layout, tile, by_rows, swizzle
        )

    def _swizzled(self, side: int, block: Block, source: Source, dtype: DType, axis: int, widest: int) -> Slab:
        shape = (block[side], block.k)
        share = shape[axis] // (self._cluster(block) if (side, axis) == (1, OUTER) else 1)
        swizzle = min(widest, _power_of_two_in(share * dtype.itemsize))
        require(
            swizzle >= NARROWEST_SWIZZLE and shape[1 - axis] % 8 == 0 and shape[1 - axis] <= TMA_MAX_BOX,
            f"a swizzled {shape[0]}×{shape[1]} slab of {dtype} needs up to {TMA_MAX_BOX} rows, in eights, "
            f"of a multiple of {NARROWEST_SWIZZLE} bytes",
        )
        width = swizzle // dtype.itemsize
        return self._slab(side, block, source, dtype, axis, "swizzled", (8, width) if axis == DEPTH else (width, 8))

    def _cluster(self, block: Block) -> int:
        return self.strategy.cluster or (2 if shares_b(self.request, block[:2]) else 1)

    def assemble(self, shape: Shape, block: Block) -> Design:
        strategy, target = self.strategy, self.request.target
        tile = self.tile(shape, block)
        (a, a_slab), (b, b_slab) = self.operand(0, tile), self.operand(1, tile)
        kind, stages = _LOOPS[strategy.loop]
        schedule = Schedule(block, strategy.order or "grouped")
        algorithm = kind(tile, self.reader, a_slab, b_slab, schedule, (strategy.loaders or 0) * target.subgroup_size)
        if isinstance(algorithm, loops.Specialized):
            algorithm = self._specialize(algorithm, shape)
            most, room = self._ring_limits(shape, stages)
            stages = max(2, min(most, (room - tile.shared_bytes) // (a_slab.nbytes + b_slab.nbytes + 16)))
        if isinstance(algorithm, loops.Prefetching) and isinstance(tile, Fragments):
            reader = ThroughRegisters((strided_apart,) * 2)
            algorithm = replace(algorithm, reader=reader, ahead=self._lookahead(algorithm, shape))
        stages = strategy.stages or stages
        a_stages = 1 if strategy.reader == "ordered" else stages
        algorithm = replace(algorithm, a=replace(a_slab, stages=a_stages), b=replace(b_slab, stages=stages))
        algorithm = replace(algorithm, occupancy=self.occupancy(tile))
        self._check(algorithm)
        inferred = {
            "block": tuple(block), "order": schedule.order, "splits": shape.splits, "stages": stages,
            "loaders": algorithm.loaders // target.subgroup_size, "cluster": algorithm.schedule.cluster,
            "persistent": bool(algorithm.schedule.resident), "joined": shape.joined, **self.forced(tile),
        }  # fmt: skip
        return Design(algorithm, strategy._with(inferred), a, b, shape.cost)

    def _ring_limits(self, shape: Shape, stages: int) -> tuple[int, int]:
        """In stages and in bytes. A thin block's launch is short, and leaves room for the next to start beside it."""
        return stages, self.request.target.max_shared_bytes // (2 if sizing.is_thin(shape.block) else 1)

    def _lookahead(self, algorithm: loops.Prefetching, shape: Shape) -> int:
        """One step is shorter than a trip to DRAM, so two slabs are kept in flight where the registers allow."""
        target, block, size = self.request.target, algorithm.tile.block, self.request.a.dtype.itemsize
        slab = (block.m + block.n) * block.k * size // algorithm.tile.threads
        sums = math.prod(shape.share) * self.request.precision.sum.itemsize // target.subgroup_size
        factors = sum(shape.share) * _FACTOR_BYTES // target.subgroup_size
        coded = algorithm.a.coded or algorithm.b.coded  # which cannot be cut short, as a round's last steps must be
        fits = (sums + factors + 2 * slab) // 4 + _SPARE_REGISTERS <= target.registers
        return 2 if fits and not (target.software or coded) else 1

    def _specialize(self, algorithm: loops.Specialized, shape: Shape) -> loops.Specialized:
        strategy, target, threads = self.strategy, self.request.target, algorithm.tile.threads
        require(strategy.loaders != 0, "specialized needs a subgroup that only loads")
        cluster = self._cluster(algorithm.tile.block)
        require(
            cluster <= MAX_CLUSTER and algorithm.tile.block.n % (8 * cluster) == 0,
            f"{cluster} workgroups cannot share B evenly",
        )
        if cluster > 1 and not target.has(Feature.CLUSTERS):
            raise UnavailableError(f"{target.name} does not have clusters")
        registers = _REGISTER_SPLITS.get(threads // WARPGROUP_SIZE) if threads % WARPGROUP_SIZE == 0 else None
        if not target.has(Feature.REGISTER_REALLOCATION) or algorithm.loaders not in (0, WARPGROUP_SIZE):
            registers = None
        resident = 0 if strategy.persistent is False else max(target.processors, cluster)
        schedule = replace(algorithm.schedule, cluster=cluster, resident=resident)
        if shape.joined:
            schedule = replace(algorithm.schedule, joined=shape.splits)
        loaders = WARPGROUP_SIZE if registers or strategy.tile == "wgmma" else target.subgroup_size
        rests = sizing.rests(shape.block) and not algorithm.tile.loads_itself
        bands = shape.block[0] // shape.share[0] if rests else 1
        return replace(
            algorithm, schedule=schedule, loaders=algorithm.loaders or loaders, registers=registers, bands=bands
        )

    def _check(self, algorithm: loops.Staged) -> None:
        target, threads = self.request.target, algorithm.geometry.threads
        require_threads(target, threads)
        require_shared_bytes(target, algorithm.shared_bytes)
        if isinstance(algorithm.tile, Warpgroups):
            require(threads % WARPGROUP_SIZE == 0, "with wgmma, loaders come in fours")
            mma = algorithm.tile.mma
            sums = mma.m * mma.n * mma.acc_dtype.bits // 32 // WARPGROUP_SIZE
            require(
                sums + _WGMMA_SPARE_REGISTERS <= REGISTER_FILE // threads // 8 * 8,
                f"{threads} threads have too few registers each for {mma}; choose a smaller block",
            )
        crew = Crew(0, algorithm.loaders or algorithm.tile.threads, target.subgroup_size)
        for pattern, slab in zip(self.reader.patterns, (algorithm.a, algorithm.b), strict=False):
            next(pattern(slab, crew))  # which raises if the threads cannot share this slab


class UnitKit(Kit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.register_shapes(self.request)

    def depths(self, shape: Shape) -> list[int]:
        return [8, 4] if self.request.target.software or self.request.target.serial else [16, 8, 4]

    def tile(self, shape: Shape, block: Block) -> Tile:
        return Registers(block, shape.share, self.request.precision.sum)

    def forced(self, tile: Tile) -> dict[str, object]:
        assert isinstance(tile, Registers)
        return {"register_tile": tile.share}

    def occupancy(self, tile: Tile) -> int:
        """Left alone, the compiler takes a few registers more than the 128 that let a second workgroup in."""
        assert isinstance(tile, Registers)
        return 512 // tile.threads if math.prod(tile.share) * tile.dtype.itemsize == 256 and tile.threads >= 128 else 0

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        source, block = self._source(side), tile.block
        # Threads that store a line each down a column of such a tile meet no bank twice.
        counted = math.gcd(block[side], 32), math.gcd(block.k, 8)
        return source, self._slab(side, block, source, self.request.precision.sum, OUTER, "strided", counted)


class VectorKit(Kit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.vector_shapes(self.request)

    def depths(self, shape: Shape) -> list[int]:
        return [lanes * self.request.target.subgroup_size for lanes in (8, 4, 2, 1)]

    def tile(self, shape: Shape, block: Block) -> Tile:
        lanes, vectors = self.request.target.subgroup_size, (1, *VECTOR_LANES)
        require(
            block.m == 1 and block.n in vectors and block.k / lanes in vectors,
            f"a vecmat block is 1 by up to 16 by up to 16 subgroup widths, all powers of two, not {block}",
        )
        return VectorMatrix(block, self.request.precision.sum, lanes)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        source, block = self._source(side), tile.block
        return source, self._slab(
            side, block, source, self.request.precision.sum, DEPTH, "strided", (block[side], block.k)
        )
