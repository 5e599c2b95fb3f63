"""Chooses a strategy and its sizes, by rules and estimates. It times nothing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from coopmat.dtypes import DType, float64, int32
from coopmat.errors import CoopmatError, InvalidConfigError, UnavailableError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.library.gemm.planning.designs import candidates_for, designs, has_hardware
from coopmat.library.gemm.planning.fitted import Costs
from coopmat.library.gemm.planning.request import Design, Request, Source
from coopmat.library.gemm.planning.sizing import MOST_SLICED_VECTORS, MOST_STREAMED_ROWS, MOST_VECTORS
from coopmat.library.gemm.problem import Problem, Sizes
from coopmat.library.gemm.sequence import LaunchSequence
from coopmat.library.gemm.strategy import CPU_LOOPS, LOOPS, TILES, Strategy
from coopmat.quant.tensor import is_quantized
from coopmat.targets import Feature, Target
from coopmat.targets.nvidia import TMA_MAX_RANK
from coopmat.tiles.slabs import DEPTH

# A strategy's name, and the reason to choose it.
Rung = tuple[str, str]

# Below this many multiplications, a launch that repacks an operand costs more than it saves.
_WORTH_REPACKING = 2**27
# With fewer rows or columns than this, an operand is read about once, and copying it would double the work.
_THIN = 64
# Along a longer side than this, the last block counts for little.
_LONGEST_UNEVEN = 4000
# A side up to this long is always a block's width. As its height, it would leave most of each product empty.
_NARROW = 32
# Like wgmma, these decode their first operand.
_DECODING = ("matvec/mma", "specialized/tma/mma", "multistage/async_strided/mma")
# With more vectors than this, decoding weights into a stage is quicker than decoding them again for each few.
_MOST_DIRECT_VECTORS = 128
# Decoding a weight again for each few rows costs a CPU less than packing it, up to so many.
_MOST_STREAMED_QUANTIZED = 8


def _request(strategy: Strategy, problem: Problem, sizes: Sizes, target: Target) -> Request:
    arrays = (problem.a, problem.b, problem.out)
    mappable = all(each.size_dtype is int32 and each.rank < TMA_MAX_RANK for each in arrays)
    return Request.of(strategy, problem, sizes, mappable, target)


def _lone_quantized(problem: Problem) -> str | None:
    """The name of the quantized operand, if the other is not."""
    return {(True, False): "a", (False, True): "b"}.get((is_quantized(problem.a), is_quantized(problem.b)))


def _along_k(problem: Problem) -> bool:
    """Whether both operands are contiguous along K, and aligned."""
    a, b = Source.of(problem.a, transposed=False), Source.of(problem.b, transposed=True)
    return all((each.axis, each.alignment, each.encoding) == (DEPTH, BUFFER_ALIGNMENT, None) for each in (a, b))


def _orientations(strategy: Strategy, problem: Problem, sizes: Sizes) -> list[bool]:
    """Whether to swap the operands. Results are written along rows, and wgmma's short side is its second."""
    if strategy.swapped is not None:
        return [strategy.swapped]
    by_columns, quantized = problem.out.unit_axis == problem.out.rank - 2, _lone_quantized(problem)
    if quantized and (strategy.name in _DECODING or strategy.tile == "wgmma"):
        return [quantized == "b"]
    if strategy.loop == "matvec":
        return [sizes.m < sizes.n]
    if strategy.block is not None:
        return [False]
    if strategy.loop.endswith("vecmat"):
        return [sizes.n < sizes.m]
    # A block's width is chosen more finely than its height, and TMA is slow to fill rows past an edge.
    is_uneven = (
        strategy.tile in ("wgmma", "tcgen05") and min(sizes.m, sizes.n) <= _LONGEST_UNEVEN and sizes.m != sizes.n
    )
    if is_uneven and strategy.tile == "wgmma" and min(sizes.m, sizes.n) <= _NARROW and max(sizes.m, sizes.n) > 256:
        return [sizes.m < sizes.n]
    if strategy.loop in CPU_LOOPS or (is_uneven and max(sizes.m, sizes.n) > 256):
        return [by_columns, not by_columns]
    return [by_columns]


def candidates(strategy: Strategy, problem: Problem, sizes: Sizes, target: Target, limit: int = 1) -> list[Design]:
    """The cheapest designs of a strategy whose parts are all named."""
    found: list[Design] = []
    failure: CoopmatError | None = None
    for swapped in _orientations(strategy, problem, sizes):
        request = _request(replace(strategy, swapped=swapped), problem, sizes, target)
        try:
            found += itertools.islice(designs(request), limit)
        except (UnavailableError, InvalidConfigError) as error:
            failure = failure or type(error)(f"{strategy.name} cannot run: {error}")
    if failure is not None and not found:
        raise failure
    return sorted(found, key=lambda design: design.cost)[:limit]


def _completions(strategy: Strategy) -> Iterator[Strategy]:
    """The strategy with its reader and tile filled in, likeliest first."""
    readers = LOOPS[strategy.loop].readers
    tiles = TILES[::-1] if strategy.loop == "specialized" else ("mma", "cmma")
    if not LOOPS[strategy.loop].tiles:
        yield replace(strategy, reader=strategy.reader or next(iter(readers), None))
        return
    for reader in [strategy.reader] if strategy.reader else readers[:1]:
        yield from (
            replace(strategy, reader=reader, tile=tile) for tile in ([strategy.tile] if strategy.tile else tiles)
        )


def _check_types(problem: Problem, target: Target) -> None:
    for type in (problem.precision.sum, problem.precision.epilogue, problem.a, problem.b, problem.out, *problem.extras):
        if not target.holds(dtype := type if isinstance(type, DType) else type.dtype):
            raise UnavailableError(f"{target.name} has no {dtype}; convert the operands or `c`, or use another device")


def named(strategy: Strategy, problem: Problem, sizes: Sizes, target: Target) -> LaunchSequence:
    _check_types(problem, target)
    *earlier, last = _completions(strategy)
    for each in earlier:
        with contextlib.suppress(UnavailableError, InvalidConfigError):
            return named(each, problem, sizes, target)
    return LaunchSequence(problem, candidates(last, problem, sizes, target)[0], sizes, target, "it was asked for")


def cost_model(strategy: Strategy, problem: Problem, sizes: Sizes, target: Target) -> Callable[[Costs], float]:
    """The cost of a strategy whose sizes are all filled in, under any costs."""
    request = _request(strategy, problem, sizes, target)
    return lambda costs: min(each.sizing.cost for each in candidates_for(replace(request, costs=costs)))


def _decoding_rungs(request: Request, rungs: list[Rung]) -> list[Rung]:
    """The ladder of a quantized A."""
    vectors, target = request.sizes.n, request.target
    direct = "matvec/mma", "weights go from memory to the matrix unit, decoded in registers"
    if target.has(Feature.LDMATRIX):
        rungs = [(name.replace("double_buffering/cyclic", "prefetching/strided"), reason) for name, reason in rungs]
    rungs = [rung for rung in rungs if rung[0] != "specialized/tma/mma"]
    if MOST_VECTORS < vectors <= _MOST_DIRECT_VECTORS:  # only background copies of the codes beat it
        rungs.insert([name for name, _ in rungs].index("multistage/async_strided/mma") + 1, direct)
    if vectors <= MOST_SLICED_VECTORS and request.b.dtype.bits == 16:
        rungs.insert(0, ("specialized/tma/mma", "staging lets many rows of weights share one reading of the vectors"))
    if vectors <= MOST_VECTORS:
        rungs[:0] = direct, ("matvec/coalesced", "one operand is a few vectors, so the other is read once, in order")
    return rungs


def ladder(problem: Problem, sizes: Sizes, target: Target) -> Iterator[tuple[Strategy, str]]:
    """The strategies that "auto" tries, best first, with the reason for each."""
    _check_types(problem, target)
    rungs = [
        ("specialized/tma/wgmma", "wgmma fed by TMA is the fastest path"),
        ("multistage/async_strided/mma", "a ring of background copies keeps the matrix unit fed"),
        ("double_buffering/cyclic/mma", "it feeds the matrix unit from operands as they lie"),
        ("prefetching/strided/cmma", "it feeds the matrix unit with the least shared memory"),
        ("double_unit", "no matrix unit takes these types at this precision"),
        ("simple_unit", "there is little shared memory"),
        ("naive", "nothing else fits"),
    ]
    thin, quantized = min(sizes.m, sizes.n), _lone_quantized(problem)
    is_large = min(sizes[1:]) >= 1024 and _along_k(problem)
    if not target.has(Feature.WGMMA) or (problem.precision.sum is float64 and is_large):
        rungs.insert(1, ("specialized/tma/mma", "there is no wgmma for it, and mma is fastest when TMA feeds it"))
    if quantized and not target.serial:
        rungs = _decoding_rungs(_request(Strategy("naive", swapped=quantized == "b"), problem, sizes, target), rungs)
    elif thin <= MOST_VECTORS and not target.serial:
        # For a few vectors a matrix unit is still the quicker, if it is fed in the background.
        place = 0 if thin == 1 else [name for name, _ in rungs].index("double_buffering/cyclic/mma")
        rungs.insert(place, ("matvec/coalesced", "one operand is a few vectors, so the other is read once, in order"))
    # With so few rows, splitting K within a workgroup fills the processors where a staged loop needs a second kernel.
    most = 8 if target.has(Feature.WGMMA) and sizes.k >= 4096 else 16  # or a cluster
    if not quantized and thin <= most and max(sizes.m, sizes.n) <= 32 * target.processors and _along_k(problem):
        rungs.insert(0, ("matvec/mma", "a short matrix goes from memory to the matrix unit with no stage between"))
    if target.serial:
        rungs.insert(0, ("packed", "it keeps panels in a core's caches and sums in its vector registers"))
        decodes = quantized and problem.a.dtype.is_float and problem.b.dtype.is_float
        if thin <= (_MOST_STREAMED_QUANTIZED if decodes else MOST_STREAMED_ROWS):
            rungs.insert(0, ("streamed", "one operand is thin, so the other is read once, where it lies"))
    if not all(sizes):
        rungs = [("naive", "there is nothing to multiply")]
    for name, reason in rungs:
        if is_hardware(strategy := Strategy(name), problem, sizes, target):
            yield strategy, reason


def is_hardware(strategy: Strategy, problem: Problem, sizes: Sizes, target: Target) -> bool:
    """Whether its tile, if it has one, would run on a matrix unit."""
    return has_hardware(_request(strategy, problem, sizes, target))


def _feasible(
    rungs: Iterable[tuple[Strategy, str]], problem: Problem, sizes: Sizes, target: Target
) -> Iterator[LaunchSequence]:
    batch, m, n, k = sizes
    may_repack = batch * m * n * k >= _WORTH_REPACKING and min(m, n) >= _THIN and not problem.repeats
    for strategy, reason in rungs:
        with contextlib.suppress(UnavailableError, InvalidConfigError):
            sequence = LaunchSequence(problem, candidates(strategy, problem, sizes, target)[0], sizes, target, reason)
            if may_repack or not sequence.copies:
                yield sequence


def contest(problem: Problem, sizes: Sizes, target: Target) -> list[LaunchSequence]:
    """The ladder's first strategy that can run; and if that slices quantized weights, wgmma's, which may cost less."""
    *better, _ = ladder(problem, sizes, target)
    sequences = _feasible(better, problem, sizes, target)
    found = list(itertools.islice(sequences, 1))
    if found and found[0].strategy.name == "specialized/tma/mma" and _lone_quantized(problem):
        found += [each for each in itertools.islice(sequences, 1) if each.strategy.tile == "wgmma"]
    return found


def automatic(problem: Problem, sizes: Sizes, target: Target) -> LaunchSequence:
    if found := contest(problem, sizes, target):
        return min(found, key=lambda sequence: sequence.design.cost)
    *_, (last, reason) = ladder(problem, sizes, target)
    return replace(named(last, problem, sizes, target), reason=reason)
