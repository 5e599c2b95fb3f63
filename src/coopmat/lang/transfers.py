"""Moves the registers of a fragment of known layout to and from memory."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat.dtypes import DType, bool_, int32, uint8, uint32
from coopmat.errors import CompileError
from coopmat.ir import Buffer, Type, ops
from coopmat.ir.types import VECTOR_LANES
from coopmat.lang.context import builder, current, locate
from coopmat.lang.functions import bitcast
from coopmat.lang.trace.control import choose, loop
from coopmat.lang.values import Index, Value, vector
from coopmat.lang.views import Position, View, check_view
from coopmat.lang.workgroup import NAMED_BARRIERS, barrier, dense_view, lane_id, subgroup_id, subgroup_size
from coopmat.targets import Feature, LaneLayout
from coopmat.targets.layouts import Digit, position

Registers = tuple[Value, ...]

# ldmatrix and stmatrix move blocks of 8 rows by 16 bytes, up to four at once.
_BLOCK_ROWS, _BLOCK_BYTES, _MAX_BLOCKS = 8, 16, 4


def register_width(layout: LaneLayout) -> int:
    return min(layout.run.size & -layout.run.size, max(VECTOR_LANES))


def group(layout: LaneLayout, elements: Sequence[Value]) -> Registers:
    width = register_width(layout)
    return tuple(vector(elements[start : start + width]) for start in range(0, len(elements), width))


def lane_in(layout: LaneLayout) -> Value:
    """This thread's number among those that share a fragment, which for wgmma is four subgroups."""
    current().require_whole_groups(layout.lane_count)
    return subgroup_id() % (layout.lane_count // subgroup_size()) * subgroup_size() + lane_id()


def lane_origin(layout: LaneLayout, lane: Index | None = None) -> tuple[Index, Index]:
    """The row and column of a lane's first element."""
    current().require_whole_groups(layout.lane_count)
    within, beyond = split_lanes(layout)
    # In two parts, so that the compiler sees which is the same across the subgroup.
    inner, outer = position(within, lane_id() if lane is None else lane), position(beyond, subgroup_id())
    return outer[0] + inner[0], outer[1] + inner[1]


def split_lanes(layout: LaneLayout) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
    """The digits of the lane within its subgroup, and those of the subgroup within its warpgroup."""
    cut = len(layout.lanes) - (layout.lane_count > subgroup_size())
    return layout.lanes[:cut], layout.lanes[cut:]


def _starts(layout: LaneLayout, corner: Sequence[Index]) -> list[tuple[Index, Index]]:
    row, column = lane_origin(layout)
    row, column = corner[0] + row, corner[1] + column
    return [(row + down, column + across) for down, across in layout.offsets[:: register_width(layout)]]


def _is_whole(layout: LaneLayout, view: View, corner: Sequence[Index], checked: bool) -> object:
    if checked:
        return view._contains(corner, layout.shape)
    view._check(corner, layout.shape)
    return True


def _staging(layout: LaneLayout, view: View) -> View:
    """Lets a lane that holds a whole fragment meet an edge in a loop, which compiles far faster than unrolled."""
    buffer = Buffer("edge", "private", uint8 if view.dtype is bool_ else view.dtype, locate(), layout.length)
    return dense_view(buffer, view.dtype, (layout.length,))


def _place(layout: LaneLayout, corner: Sequence[Index], element: Value) -> tuple[Index, Index]:
    row, column = layout.coordinates(0, element)
    return corner[0] + row, corner[1] + column


def read(layout: LaneLayout, view: View, corner: Sequence[Index], checked: bool) -> Registers:
    """Registers of the view's own type. A uniform test keeps edge handling off the usual path."""
    width, axis = register_width(layout), layout.run.axis

    def inside() -> Registers:
        if (blocks := _blocks(layout, view, corner, Feature.LDMATRIX)) is None:
            return tuple(view._read(start, width, axis, True) for start in _starts(layout, corner))
        return tuple(
            register
            for count, start in blocks
            for register in _load_blocks(view, start, count, _axis_of_blocks(layout) != view.contiguous_axis)
        )

    def at_edge() -> Registers:
        if layout.lane_count > 1:
            return tuple(view.load(start, width, axis=axis) for start in _starts(layout, corner))
        staged = _staging(layout, view)
        with loop(layout.length) as element:
            staged[element] = view.load(_place(layout, corner, element))
        return tuple(staged.load(start, width) for start in range(0, layout.length, width))

    return choose(_is_whole(layout, view, corner, checked), inside, at_edge)


def write(layout: LaneLayout, registers: Registers, view: View, corner: Sequence[Index], checked: bool) -> None:
    axis = layout.run.axis
    registers = tuple(register.astype(view.dtype) for register in registers)

    def inside() -> None:
        if (blocks := _blocks(layout, view, corner, Feature.STMATRIX)) is None:
            for start, register in zip(_starts(layout, corner), registers, strict=True):
                view._write(start, register, axis, True)
            return
        remaining = list(registers)
        for count, start in blocks:
            _store_blocks(view, start, remaining[:count], _axis_of_blocks(layout) != view.contiguous_axis)
            del remaining[:count]

    def at_edge() -> None:
        if layout.lane_count > 1:
            for start, register in zip(_starts(layout, corner), registers, strict=True):
                view.store(start, register, axis=axis)
            return
        staged = _staging(layout, view)
        for number, register in enumerate(registers):
            staged.store(number * len(register), register)
        with loop(layout.length) as element:
            view.store(_place(layout, corner, element), staged[element])

    whole = _is_whole(layout, view, corner, checked)
    # Lanes that hold copies of the same elements would race, except in memory of their own.
    duplicates = tuple(Digit(size, 0, int(step == 0)) for size, _, step in layout.lanes)
    first = view._storage.buffer.space == "private" or position(duplicates, lane_in(layout))[0] == 0
    choose(first, lambda: choose(whole, inside, at_edge), lambda: None)


def _axis_of_blocks(layout: LaneLayout) -> int:
    return layout.lanes[0].axis


def _blocks(
    layout: LaneLayout, view: View, corner: Sequence[Index], feature: Feature
) -> list[tuple[int, tuple[Index, Index]]] | None:
    """For each ldmatrix or stmatrix, its number of blocks and this lane's row. None if they do not apply."""
    packed, unit = 4 // view.dtype.itemsize, view.contiguous_axis
    if not current().target.has(feature) or view._storage.buffer.space != "shared" or unit is None or not packed:
        return None
    axis = _axis_of_blocks(layout)
    fits = split_lanes(layout)[0] == (Digit(4, axis, packed), Digit(_BLOCK_ROWS, 1 - axis, 1))
    if not fits or register_width(layout) != packed or (unit != axis and packed != 2):
        return None
    if packed > 1 and layout.run.axis != axis:
        return None
    offsets, base, lane = layout.offsets[::packed], lane_origin(layout, 0), lane_id()
    blocks: list[tuple[int, tuple[Index, Index]]] = []
    first = 0
    while first < len(offsets):
        count = 1 << min(_MAX_BLOCKS, len(offsets) - first).bit_length() - 1
        start = [corner[each] + base[each] + offsets[first][each] for each in (0, 1)]
        for bit in (1, 2)[: count // 2]:
            for each in (0, 1):
                distance = offsets[first + bit][each] - offsets[first][each]
                start[each] += lane // (_BLOCK_ROWS * bit) % 2 * distance
        start[1 - unit] += lane % _BLOCK_ROWS
        regular = count < 4 or all(
            offsets[first][each] + offsets[first + 3][each] == offsets[first + 1][each] + offsets[first + 2][each]
            for each in (0, 1)
        )
        if not regular or not _is_block_aligned(view, start):
            return None
        blocks.append((count, (start[0], start[1])))
        first += count
    return blocks


def _is_block_aligned(view: View, start: Sequence[Index]) -> bool:
    return view._index(start).facts.divisor * view.dtype.itemsize >= _BLOCK_BYTES


def _load_blocks(view: View, start: Sequence[Index], count: int, transposed: bool) -> Registers:
    load = ops.LoadMatrices(Type(uint32, count), view._storage.buffer, view._index(start), transposed)
    return tuple(bitcast(word, view.dtype) for word in Value(builder().emit(load)))


def _store_blocks(view: View, start: Sequence[Index], registers: Sequence[Value], transposed: bool) -> None:
    words = vector([bitcast(register, uint32) for register in registers])
    builder().emit(ops.StoreMatrices(view._storage.buffer, view._index(start), transposed, words._node))


def _block_row(view: View, index: Position, count: int, transposed: bool) -> tuple[Index, ...]:
    check_view(view)
    start, unit = view._position(index), view.contiguous_axis
    current().require_whole_groups(subgroup_size())
    if view._storage.buffer.space != "shared" or unit is None or view.dtype.bits > 32:
        raise CompileError(f"this needs a shared array of at most 32-bit elements with a contiguous axis, not {view!r}")
    if count not in (1, 2, 4) or (transposed and view.dtype.bits != 16):
        raise CompileError("this moves 1, 2 or 4 blocks, and transposes only 16-bit elements")
    if not _is_block_aligned(view, start):
        raise CompileError(f"each row must provably start at a multiple of {_BLOCK_BYTES} bytes")
    view._check(start, [_BLOCK_BYTES // view.dtype.itemsize if axis == unit else 1 for axis in range(view.ndim)])
    return start


def ldmatrix(view: View, index: Position, count: int = 4, *, transpose: bool = False) -> Registers:
    """Loads `count` blocks of 8 rows by 16 bytes; lane 8j + r gives the `index` of block j's row r.

    Lane l gets the 4-byte vector at position l % 4 of row l // 4 of each block, or of its transpose.
    """
    return _load_blocks(view, _block_row(view, index, count, transpose), count, transpose)


def stmatrix(view: View, index: Position, registers: Sequence[Value], *, transpose: bool = False) -> None:
    """The inverse of `ldmatrix`."""
    converted = [register.astype(view.dtype) for register in registers]
    if any(register._node.type.nbytes != 4 for register in converted):
        raise CompileError(f"each register must hold 4 bytes of {view.dtype}")
    _store_blocks(view, _block_row(view, index, len(converted), transpose), converted, transpose)


def scratch(dtype: DType, shape: tuple[int, int], lanes: int) -> View:
    """A shared tile for each `lanes` threads. Every use begins by waiting for the previous one to end."""
    trace = current()
    groups = trace.geometry.threads // lanes
    key = (dtype, shape[0] * shape[1], groups)
    if key not in trace.scratch:
        trace.scratch[key] = Buffer("scratch", "shared", dtype, locate(), groups * key[1])
        trace.reserve(trace.scratch[key])
    tile: View = dense_view(trace.scratch[key], dtype, (groups, *shape))[subgroup_id() // (lanes // subgroup_size())]
    synchronize(lanes)
    return tile


def synchronize(lanes: int) -> None:
    """A barrier among the threads that share a fragment."""
    if lanes == subgroup_size():
        barrier("subgroup")
    else:
        number = (subgroup_id() // (lanes // subgroup_size()) + 1 + NAMED_BARRIERS).astype(int32)
        builder().emit(ops.NamedBarrier(number._node, lanes, True))
