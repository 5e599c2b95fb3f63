"""Assembles a named strategy's parts into algorithms that fit a target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from coopmat.dtypes import DType, float32, tfloat32
from coopmat.errors import CoopmatError, InvalidConfigError, UnavailableError
from coopmat.ir.types import BUFFER_ALIGNMENT, VECTOR_LANES
from coopmat.matmul import loops, sizing
from coopmat.matmul.direct import Naive
from coopmat.matmul.patterns import Crew, strided_apart
from coopmat.matmul.precision import PROMOTION_DEPTH
from coopmat.matmul.readers import READERS, Reader, ThroughRegisters, Tma
from coopmat.matmul.request import Design, Request, Source
from coopmat.matmul.schedule import Block, Schedule
from coopmat.matmul.sizing import Shape
from coopmat.matmul.stages import DEPTH, OUTER, Layout, Slab
from coopmat.matmul.tiles import Fragments, Registers, Tile, VectorMatrix
from coopmat.matmul.warpgroups import PIECE_BYTES, Warpgroups, Writer
from coopmat.targets import Feature, MmaConfig
from coopmat.targets.nvidia import MAX_CLUSTER, TMA_MAX_BOX, WARPGROUP_SIZE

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
_SHARING_BYTES = 96 << 20
_WIDEST_SWIZZLE, _NARROWEST_SWIZZLE = 128, 32
# By the number of multiplying warpgroups: registers for each loading thread, and for each multiplying one.
_REGISTER_SPLITS = {2: (40, 232), 3: (32, 160)}


def designs(request: Request) -> Iterator[Design]:
    """Cheapest first. If nothing fits, it raises what the cheapest ran into."""
    if request.strategy.loop == "naive":
        yield _naive(request)
        return
    kit = _kit(request)
    failure: CoopmatError | None = None
    found = False
    for shape in sorted(kit.shapes(), key=lambda shape: shape.cost):
        for depth in [request.strategy.block[2]] if request.strategy.block else kit.depths(shape):
            try:
                design = kit.assemble(shape, Block(shape.block[0], shape.block[1], depth))
            except (UnavailableError, InvalidConfigError) as error:
                failure = failure or error
            else:
                found = True
                yield design
                break
    if not found:
        raise failure or InvalidConfigError("no sizes fit together")


def _kit(request: Request) -> _Kit:
    if request.strategy.loop.endswith("unit"):
        return _UnitKit(request)
    if request.strategy.loop.endswith("vecmat"):
        return _VectorKit(request)
    return _WarpgroupKit(request) if request.strategy.tile == "wgmma" else _FragmentKit(request)


def _naive(request: Request) -> Design:
    strategy, threads = request.strategy, min(256, request.target.max_workgroup_size)
    columns = min(32, threads)
    schedule = Schedule(Block(threads // columns, columns, 1), strategy.order or "row_major")
    resolved = replace(strategy, order=schedule.order, splits=strategy.splits or 1)
    return Design(Naive(schedule, request.precision.sum), resolved, request.a, request.b)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidConfigError(message)


def _power_of_two_in(size: int) -> int:
    return size & -size


@dataclass
class _Kit:
    """The parts for one kind of tile."""

    request: Request

    def __post_init__(self) -> None:
        request, target = self.request, self.request.target
        self.strategy = request.strategy
        self.reader: Reader = READERS[request.strategy.reader or "cyclic"]
        if self.reader.feature and not target.has(self.reader.feature):
            raise UnavailableError(f"{target.name} does not have {self.reader.feature.value}")
        if isinstance(self.reader, Tma) and not request.mappable:
            raise UnavailableError("the arrays have too many axes, or too long ones, for TMA")
        self.converts = isinstance(self.reader, ThroughRegisters)

    def shapes(self) -> Iterator[Shape]:
        raise NotImplementedError

    def depths(self, shape: Shape) -> list[int]:
        raise NotImplementedError

    def tile(self, shape: Shape, block: Block) -> Tile:
        raise NotImplementedError

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        """How operand 0 or 1 must lie in global memory, and its slab with one stage."""
        raise NotImplementedError

    def forced(self, tile: Tile) -> dict[str, object]:
        return {}

    def occupancy(self, tile: Tile) -> int:
        return 0

    def _source(self, side: int, dtype: DType | None = None, axis: int | None = None) -> Source:
        """The operand as it is, if the reader can take it so and it has this type and contiguous axis."""
        source = (self.request.a, self.request.b)[side]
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
        _require(
            swizzle >= _NARROWEST_SWIZZLE and shape[1 - axis] % 8 == 0 and shape[1 - axis] <= TMA_MAX_BOX,
            f"a swizzled {shape[0]}×{shape[1]} slab of {dtype} needs up to {TMA_MAX_BOX} rows, in eights, "
            f"of a multiple of {_NARROWEST_SWIZZLE} bytes",
        )
        width = swizzle // dtype.itemsize
        return self._slab(side, block, source, dtype, axis, "swizzled", (8, width) if axis == DEPTH else (width, 8))

    def _cluster(self, block: Block) -> int:
        """Two workgroups share B once the operands are far larger than the L2."""
        _, m, n, k = self.request.sizes
        large = (
            m % (2 * block.m) == 0
            and block.n >= 128
            and block.m >= 128
            and (m + n) * k * self.request.a.dtype.itemsize >= _SHARING_BYTES
        )
        inferred = self.strategy.loop == "specialized" and self.request.target.has(Feature.WGMMA) and large
        return self.strategy.cluster or (2 if inferred else 1)

    def assemble(self, shape: Shape, block: Block) -> Design:
        strategy, target = self.strategy, self.request.target
        _require(block.m % shape.share[0] == block.n % shape.share[1] == 0, f"{shape.share} does not divide {block}")
        tile = self.tile(shape, block)
        (a, a_slab), (b, b_slab) = self.operand(0, tile), self.operand(1, tile)
        kind, stages = _LOOPS[strategy.loop]
        schedule = Schedule(block, strategy.order or "grouped")
        algorithm = kind(tile, self.reader, a_slab, b_slab, schedule, (strategy.loaders or 0) * target.subgroup_size)
        if isinstance(algorithm, loops.Specialized):
            algorithm = self._specialize(algorithm)
            room = (target.max_shared_bytes - tile.shared_bytes) // (a_slab.nbytes + b_slab.nbytes + 16)
            stages = max(2, min(stages, room))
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
            "persistent": bool(algorithm.schedule.resident), **self.forced(tile),
        }  # fmt: skip
        return Design(algorithm, strategy._with(inferred), a, b, shape.cost)

    def _lookahead(self, algorithm: loops.Prefetching, shape: Shape) -> int:
        """One step is shorter than a trip to DRAM, so two slabs are kept in flight where the registers allow."""
        target, block, size = self.request.target, algorithm.tile.block, self.request.a.dtype.itemsize
        slab = (block.m + block.n) * block.k * size // algorithm.tile.threads
        sums = math.prod(shape.share) * self.request.precision.sum.itemsize // target.subgroup_size
        factors = sum(shape.share) * _FACTOR_BYTES // target.subgroup_size
        return 1 if target.software or (sums + factors + 2 * slab) // 4 + _SPARE_REGISTERS > target.registers else 2

    def _specialize(self, algorithm: loops.Specialized) -> loops.Specialized:
        strategy, target, threads = self.strategy, self.request.target, algorithm.tile.threads
        _require(strategy.loaders != 0, "specialized needs a subgroup that only loads")
        cluster = self._cluster(algorithm.tile.block)
        _require(
            cluster <= MAX_CLUSTER and algorithm.tile.block.n % (8 * cluster) == 0,
            f"{cluster} workgroups cannot share B evenly",
        )
        if cluster > 1 and not target.has(Feature.CLUSTERS):
            raise UnavailableError(f"{target.name} does not have clusters")
        registers = _REGISTER_SPLITS.get(threads // WARPGROUP_SIZE) if threads % WARPGROUP_SIZE == 0 else None
        if not target.has(Feature.REGISTER_REALLOCATION) or algorithm.loaders not in (0, WARPGROUP_SIZE):
            registers = None
        resident = 0 if strategy.persistent is False else max(target.processors, cluster)
        return replace(
            algorithm,
            schedule=replace(algorithm.schedule, cluster=cluster, resident=resident),
            loaders=algorithm.loaders
            or (WARPGROUP_SIZE if registers or strategy.tile == "wgmma" else target.subgroup_size),
            registers=registers,
        )

    def _check(self, algorithm: loops.Staged) -> None:
        target, threads = self.request.target, algorithm.geometry.threads
        if threads > target.max_workgroup_size:
            raise UnavailableError(f"it needs {threads} threads, and {target.name} allows {target.max_workgroup_size}")
        if algorithm.shared_bytes > target.max_shared_bytes:
            raise UnavailableError(
                f"it needs {algorithm.shared_bytes:,} bytes of shared memory, "
                f"and {target.name} allows {target.max_shared_bytes:,}"
            )
        _require(self.strategy.tile != "wgmma" or threads % WARPGROUP_SIZE == 0, "with wgmma, loaders come in fours")
        crew = Crew(0, algorithm.loaders or algorithm.tile.threads, target.subgroup_size)
        for pattern, slab in zip(self.reader.patterns, (algorithm.a, algorithm.b), strict=False):
            next(pattern(slab, crew))  # which raises if the threads cannot share this slab


class _UnitKit(_Kit):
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


class _VectorKit(_Kit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.vector_shapes(self.request)

    def depths(self, shape: Shape) -> list[int]:
        return [lanes * self.request.target.subgroup_size for lanes in (8, 4, 2, 1)]

    def tile(self, shape: Shape, block: Block) -> Tile:
        lanes, vectors = self.request.target.subgroup_size, (1, *VECTOR_LANES)
        _require(
            block.m == 1 and block.n in vectors and block.k / lanes in vectors,
            f"a vecmat block is 1 by up to 16 by up to 16 subgroup widths, all powers of two, not {block}",
        )
        return VectorMatrix(block, self.request.precision.sum, lanes)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        source, block = self._source(side), tile.block
        return source, self._slab(
            side, block, source, self.request.precision.sum, DEPTH, "strided", (block[side], block.k)
        )


class _MatrixKit(_Kit):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.mma = find_config(self.request)
        self.factors = (self.mma.a_dtype, self.mma.b_dtype)
        self.promotes = self.request.precision.promotes and self.mma.a_dtype.bits == 8 and not self.mma.emulated

    def _depths(self, *lengths: int) -> list[int]:
        """From lengths of a slab's row in bytes."""
        return list(dict.fromkeys(max(self.mma.k, each // self.mma.a_dtype.itemsize) for each in lengths))

    def _stage_dtype(self, side: int) -> DType:
        return float32 if self.factors[side] is tfloat32 else self.factors[side]

    def forced(self, tile: Tile) -> dict[str, object]:
        assert isinstance(tile, Fragments | Warpgroups)
        return {"subgroup_tile": tile.share, "register_tile": tile.mma.shape}

    def _check_tile(self, mma: MmaConfig, shape: Shape, block: Block) -> None:
        _require(
            shape.share[0] % mma.m == shape.share[1] % mma.n == block.k % mma.k == 0,
            f"{mma} does not divide a share of {shape.share} with a depth of {block.k}",
        )
        _require(
            self.strategy.reader != "ordered" or shape.share[1] == block.n,
            "the ordered reader needs each subgroup's share to span the block's width",
        )


class _FragmentKit(_MatrixKit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.fragment_shapes(self.request, self.mma)

    def depths(self, shape: Shape) -> list[int]:
        if self.mma.emulated or self.request.target.software:
            return [2 * self.mma.k, self.mma.k]
        if self.strategy.loop == "specialized" and self.request.sizes.k >= 1024:
            return self._depths(256, 128, 64, 32)  # each stage ends in a fence, and begins with a wait for its loads
        # A reader that holds a slab in registers beside two stages has room for less.
        return (
            self._depths(64, 32) if self.converts and self.strategy.loop != "prefetching" else self._depths(128, 64, 32)
        )

    def tile(self, shape: Shape, block: Block) -> Tile:
        mma, target = self.mma, self.request.target
        self._check_tile(mma, shape, block)
        wider = (each for each in target.hardware_mma if each.instruction == mma and each.k == mma.k and each.n > mma.n)
        wide = next((each for each in wider if shape.share[1] % each.n == 0), None)
        return Fragments(block, mma, shape.share, target.subgroup_size, self.promotes, wide)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        assert isinstance(tile, Fragments)
        source, block, mma = self._source(side), tile.block, self.mma
        dtype = self._stage_dtype(side) if self.converts else source.dtype
        axis = DEPTH if source.axis is None else source.axis
        counted = ((mma.m, (tile.wide or mma).n)[side], mma.k)
        if self.reader.feature is Feature.TMA and mma.kind == "cmma":  # strips one tile wide
            strip = max(_NARROWEST_SWIZZLE, counted[axis] * dtype.itemsize)
            return source, self._swizzled(side, block, source, dtype, axis, min(strip, _WIDEST_SWIZZLE))
        # ldmatrix suits swizzled rows; the other loads suit padded ones.
        by_blocks = self.request.target.has(Feature.LDMATRIX) and (
            dtype.bits == 16 or (axis == DEPTH and dtype.bits <= 32)
        )
        if self.reader.feature is Feature.TMA or (mma.kind == "mma" and by_blocks):
            return source, self._swizzled(side, block, source, dtype, axis, _WIDEST_SWIZZLE)
        return source, self._slab(
            side, block, source, dtype, axis, "tiled" if self.reader.tiled else "strided", counted
        )


class _WarpgroupKit(_MatrixKit):
    def shapes(self) -> Iterator[Shape]:
        return sizing.warpgroup_shapes(self.request, self.mma)

    def depths(self, shape: Shape) -> list[int]:
        deep = [256] * (sizing.is_thin(shape.block) and self.request.sizes.k >= 1024 and not self.promotes)
        return self._depths(64, 32) if self.converts else self._depths(*deep, 128, 64, 32)

    def _config(self, n: int) -> MmaConfig:
        mma = self.mma
        return self.request.target.find_mma(*self.factors, acc=mma.acc_dtype, shape=(mma.m, n, mma.k), kind="wgmma")

    def tile(self, shape: Shape, block: Block) -> Tile:
        request, (rows, columns) = self.request, shape.share
        # Promotion needs a second set of sums, so it takes a wide share in halves.
        mma = (
            self.mma
            if self.strategy.register_tile
            else self._config(columns // (2 if self.promotes and columns > 192 else 1))
        )
        self._check_tile(mma, shape, block)
        _require(
            not self.promotes or block.k <= PROMOTION_DEPTH, f"fp8 is promoted every {PROMOTION_DEPTH} of K at most"
        )
        _require(
            rows * columns <= 128 * WARPGROUP_SIZE, f"a share of {shape.share} does not fit in a warpgroup's registers"
        )
        ordered = self.strategy.reader == "ordered"
        _require(not ordered or rows == mma.m, f"the ordered reader needs shares of {mma.m} rows")
        out = request.out if shape.splits == 1 else Source(request.precision.sum, request.sums_axis, BUFFER_ALIGNMENT)
        piece = PIECE_BYTES // out.dtype.itemsize
        writer: Writer = "tma" if out.alignment >= BUFFER_ALIGNMENT and request.mappable else "staged"
        if out.axis != 1 or mma.n % piece or (writer == "staged" and piece < request.target.subgroup_size):
            writer, piece = "direct", 64 if mma.n % 64 == 0 else mma.n
        return Warpgroups(block, mma, shape.share, self._config(piece), writer, out.dtype, self.promotes, ordered)

    def operand(self, side: int, tile: Tile) -> tuple[Source, Slab]:
        dtype = self._stage_dtype(side)
        # Only 16-bit operands may be stored along M or N.
        source = self._source(side, dtype, None if dtype.bits == 16 else DEPTH)
        axis = source.axis if dtype.bits == 16 and source.axis is not None else DEPTH
        if self.strategy.reader == "ordered" and side == 0:
            axis = DEPTH  # so that a subgroup's 16 rows are whole tiles
        return source, self._swizzled(side, tile.block, source, dtype, axis, _WIDEST_SWIZZLE)


def find_config(request: Request) -> MmaConfig:
    """The best configuration of the strategy's kind, on hardware if any pair of factor types has one."""
    strategy, total = request.strategy, request.precision.sum
    pairs = (*request.factors, (total, total))
    matches = [
        config
        for config in request.target.mma
        if config.kind == strategy.tile
        and config.acc_dtype is total
        and (config.a_dtype, config.b_dtype) in pairs
        and not (config.saturating or config.scale_dtype)
        and strategy.register_tile in (None, config.shape)
    ]
    if not matches:
        shape = f" of shape {strategy.register_tile}" if strategy.register_tile else ""
        hint = '; precision="fast" allows tf32' if pairs[0] == (float32, float32) else ""
        raise UnavailableError(
            f"{request.target.name} has no {strategy.tile} configuration{shape} "
            f"for {request.a.dtype} × {request.b.dtype} summed in {total}{hint}"
        )
    return min(matches, key=lambda config: (config.emulated, pairs.index((config.a_dtype, config.b_dtype))))
