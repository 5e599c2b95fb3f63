"""Finds a block the best way into shared memory: TMA, else `cp.async`, else registers. There always is one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from coopmat.dtypes import DType, int32
from coopmat.ir import Buffer, Type, ViewType
from coopmat.ir.types import BUFFER_ALIGNMENT, VECTOR_LANES
from coopmat.lang.blocks import Block
from coopmat.lang.storage import PATTERN_ROWS, Strided
from coopmat.lang.trace.state import same
from coopmat.lang.views import TakenView, View, divisor_of
from coopmat.quant.encoding import Encoding
from coopmat.quant.formats import Format
from coopmat.quant.tensor import encoding_of
from coopmat.quant.views import EncodedView, QuantizedView, planes_of_matrix
from coopmat.targets import Feature, Target
from coopmat.targets.nvidia import TMA_MAX_BOX, TMA_MAX_RANK
from coopmat.tiles import patterns
from coopmat.tiles.copies import AsyncCopy, Copy, Route, ThroughRegisters, Tma, TmaByRuns, unsliced, with_long_lines
from coopmat.tiles.dot.unit import Factor, Wants
from coopmat.tiles.flow import rehearsal
from coopmat.tiles.layouts import LINE_BYTES, Shape, power_of_two_in
from coopmat.tiles.slabs import DEPTH, OUTER, TRANSPOSING_PATCH, Slab, suits_ldmatrix, swizzle_for
from coopmat.tiles.steps import as_matrix

# A thread's copies are unrolled up to this many.
_MOST_UNROLLED = 16


class Source(NamedTuple):
    """How a matrix lies in memory, seen as [outer, depth]: all that its route depends on.

    A pipeline's block has the same one at every step. A planner has one for each whole operand.
    """

    # Zeros if it is a whole operand.
    shape: Shape
    dtype: DType
    # The contiguous axis, and how many elements along it are provably aligned.
    axis: int | None
    line: int = 1
    # Why it is no plain array, if it is not.
    obstacle: Literal["quantized", "prepared", "gathered", "", "local"] = "local"
    # Whether TMA can describe the array, and if so whether the block's view is all of a matrix.
    mapping: Literal["whole", "sliced"] | None = None
    # If its codes can be staged as they are.
    code_bytes: Source | None = None
    encoding: Encoding | None = None
    scale_extents: Shape = (0, 0)
    # If it is gathered, how many of its rows at a time TMA can bring; or 0.
    run: int = 0

    @property
    def is_quantized(self) -> bool:
        return self.obstacle == "quantized"

    @property
    def quantized(self) -> Format | None:
        return self.encoding.format if self.encoding and isinstance(self.encoding.format, Format) else None

    @property
    def codes(self) -> Source:
        """The bytes that hold its codes; itself, if those are not staged."""
        return self.code_bytes or self

    @property
    def alignment(self) -> int:
        """In bytes."""
        return self.line * self.dtype.itemsize

    @property
    def element_bytes(self) -> float:
        return self.quantized.values.bits / 8 if self.quantized else self.dtype.itemsize

    @property
    def depth_extent(self) -> int:
        """How many weights along K share a scale; 0 for all."""
        return self.scale_extents[DEPTH]

    @staticmethod
    def aligned(dtype: DType, axis: int | None) -> Source:
        """A plain array that suits the widest access."""
        return Source((0, 0), dtype, axis, BUFFER_ALIGNMENT // dtype.itemsize, "")

    @staticmethod
    def of(type: ViewType, *, transposed: bool) -> Source:
        """The last two axes of an array. If it is encoded, `dtype` and `line` are what a thread gets by decoding it."""
        axes = (type.rank - 1, type.rank - 2) if transposed else (type.rank - 2, type.rank - 1)
        axis = axes.index(type.unit_axis) if type.unit_axis in axes else None
        source = Source((0, 0), type.dtype, axis, type.alignment, "")
        if (encoding := encoding_of(type)) is None:
            return source
        extents = encoding.blocks[axes[OUTER]], encoding.blocks[axes[DEPTH]]
        source = source._replace(obstacle="prepared", encoding=encoding, scale_extents=extents)
        if (format := source.quantized) is None:
            return source
        return source._replace(obstacle="quantized", code_bytes=Source.aligned(format.values.stored_dtype, axis))


def _array_of(view: View) -> View:
    return _array_of(view._storage.source) if isinstance(view, TakenView) else view


def is_quantized(view: View) -> bool:
    return isinstance(_array_of(view), QuantizedView)


def buffers_of(view: View) -> Iterator[Buffer]:
    if isinstance(view, TakenView):
        yield from view._storage.lists
        yield from buffers_of(view._storage.source)
    else:
        yield view._storage.buffer


def _is_uncut(view: View) -> bool:
    whole = unsliced(view)
    pairs = zip((*view._origin, *view.shape), (*whole._origin, *whole.shape), strict=True)
    return all(step == 1 for _, step in view._axes) and all(same(*pair) for pair in pairs)


def source_of(block: Block) -> Source:
    block = as_matrix(block)
    view, (rows, columns), array = block._view, block.shape, _array_of(block._view)
    source = Source((rows, columns), block.dtype, view.contiguous_axis)
    if isinstance(array, EncodedView):
        source = source._replace(obstacle="quantized" if is_quantized(view) else "prepared")
    elif array._storage.buffer.space == "global":
        source = source._replace(obstacle="gathered" if array is not view else "")
    if (axis := source.axis) is None:
        return source
    source = source._replace(line=_line(block, axis), mapping=_mapping(block, axis), run=_run(block, axis))
    if type(view) is QuantizedView and _is_uncut(view) and (codes := _codes_of(block, axis)) is not None:
        extents = [view.encoding.blocks[storage] for storage, _ in view._axes]
        source = source._replace(encoding=view.encoding, scale_extents=(extents[0], extents[1]))
        return source._replace(code_bytes=source_of(codes))
    return source


def _line(block: Block, axis: int) -> int:
    view = block._view
    most = max(VECTOR_LANES) if isinstance(_array_of(view), EncodedView) else LINE_BYTES // view.dtype.itemsize
    line = min(most, power_of_two_in(block.shape[axis]), divisor_of(block._corner[axis]))
    with rehearsal(Type(int32)) as (anywhere,):
        array, start, _ = view._find([each + (anywhere if at != axis else 0) for at, each in enumerate(block._corner)])
        return array._access_width(start, line, array.contiguous_axis or 0)


def _mapping(block: Block, axis: int) -> Literal["whole", "sliced"] | None:
    view, storage = block._view, block._view._storage
    if (
        not isinstance(storage, Strided)
        or (type := storage.argument) is None
        or any(step != 1 for _, step in view._axes)
    ):
        return None
    start = view._coordinates(block._corner)[view._axes[axis].storage]
    aligned = min(type.alignment, divisor_of(start)) * view.dtype.itemsize >= Tma.alignment
    if not aligned or type.rank > TMA_MAX_RANK or type.size_dtype is not int32:
        return None
    return "whole" if _is_uncut(view) else "sliced"


def _run(block: Block, axis: int) -> int:
    view, (top, left) = block._view, block._corner
    if not isinstance(view, TakenView) or axis != DEPTH or view._axes[OUTER].storage or not _is_uncut(view):
        return 0
    array, run = view._storage.source, math.gcd(view._storage.run, power_of_two_in(block.shape[OUTER]), divisor_of(top))
    if (
        run < PATTERN_ROWS
        or power_of_two_in(block.shape[OUTER]) != block.shape[OUTER]
        or array.ndim != view._storage.leading + 1
    ):
        return 0
    matrix = Block(array[(0,) * (array.ndim - 2)], (0, left), block.shape)
    return min(run, TMA_MAX_BOX) if _mapping(matrix, DEPTH) == "whole" else 0


def _codes_of(block: Block, axis: int) -> Block | None:
    """The bytes of its first plane of codes, if they are whole rows that the block provably starts on."""
    assert isinstance(block._view, QuantizedView)
    length, per_byte = block.shape[axis], 8 // block._view.encoding.quantized.values.widths[0]
    if length % (LINE_BYTES * per_byte) or divisor_of(block._corner[axis]) < power_of_two_in(length):
        return None
    corner, shape = list(block._corner), list(block.shape)
    corner[axis], shape[axis] = corner[axis] // per_byte, length // per_byte
    return Block(planes_of_matrix(block._view)[0], tuple(corner), tuple(shape))


def factor_of(source: Source, *, flipped: bool) -> Factor:
    """As an operand whose stage holds its codes, if it is quantized."""
    assert source.axis is not None
    return Factor(None, False, source.encoding, source.axis ^ flipped, source.scale_extents[DEPTH ^ flipped])


def route_for(source: Source, wants: Wants, target: Target, *, threads: int, by_tma: bool = False) -> Route:
    """To a single stage. `threads` copy it, unless TMA does."""
    coded = wants.is_coded and source.code_bytes is not None
    if coded:
        source, wants = source.codes, wants._replace(dtype=source.codes.dtype)
    along = source.axis if source.axis is not None and source.shape[source.axis] > 1 else int(source.shape[DEPTH] > 1)
    axis, dtype = along if wants.axis is None else wants.axis, wants.dtype
    line = min(source.line if along == source.axis else 1, max(LINE_BYTES // dtype.itemsize, 4))
    as_it_is = (
        dtype is source.dtype and axis == along and source.obstacle in ("", "gathered") and source.axis is not None
    )
    by_tma = by_tma and as_it_is and bool(source.mapping or source.run) and along == source.axis
    swizzles = (
        by_tma or wants.swizzle == "always" or (wants.swizzle == "if_it_can" and suits_ldmatrix(target, dtype, axis))
    )
    swizzle = swizzle_for(source.shape[axis], dtype) if swizzles and source.shape[1 - axis] % PATTERN_ROWS == 0 else 0
    patch = source.shape
    if axis != along:
        patch = math.gcd(patch[OUTER], TRANSPOSING_PATCH[along ^ 1]), math.gcd(patch[DEPTH], TRANSPOSING_PATCH[along])
        line = min(line, patch[along])
    slab = Slab(
        source.shape, dtype, 1, along, line, axis, "swizzled" if swizzle else "strided", patch, False, swizzle, coded
    )
    if source.is_quantized and source.line > line:
        slab = with_long_lines(slab, threads)
    is_short = patterns.lines_in(slab) <= _MOST_UNROLLED * threads
    copy: Copy
    if by_tma and swizzle:
        copy = TmaByRuns(is_sliced=True, run=source.run) if source.run else Tma(is_sliced=source.mapping == "sliced")
    elif as_it_is and target.has(Feature.ASYNC_COPY) and line * dtype.itemsize >= AsyncCopy.alignment:
        copy = AsyncCopy(patterns.strided if is_short else None)
    else:
        copy = ThroughRegisters((patterns.cyclic if axis != along else patterns.strided_apart) if is_short else None)
    return Route(slab, copy)


def explain(source: Source, route: Route, target: Target, *, by_tma: bool) -> str:
    """For the report: the route, and why it is no better."""
    slab, copy = route
    text = f"by {copy.name}, as {'codes' if slab.coded else slab.dtype} in {slab.stages} {slab.arrangement} stages"
    if isinstance(copy, Tma):
        return text + ("; threads copy the blocks that cross the slice's edge" if copy.is_sliced else "")
    if source.obstacle and not slab.coded:
        reason = f"it is {source.obstacle}"
    elif source.axis is None:
        reason = "neither of its axes is contiguous"
    elif slab.line * slab.dtype.itemsize < min(LINE_BYTES, source.shape[source.axis] * slab.dtype.itemsize):
        reason = "its address, its pitch or its corner is not provably a multiple of 16 bytes"
    elif not slab.coded and (slab.dtype is not source.dtype or slab.axis != slab.source_axis):
        reason = "the product needs it converted or transposed"
    elif not target.has(Feature.TMA):
        reason = f"{target.name} has no {'TMA' if isinstance(copy, AsyncCopy) else 'background copies'}"
    else:
        reason = "TMA takes rows in eights, of a multiple of 32 bytes" if by_tma else "the kernel runs in lockstep"
    return f"{text}, {slab.line * source.codes.dtype.itemsize} bytes at a time: {reason}"
