"""Copies that run in the background, the barriers that track them, and other tools of a pipelined kernel."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from coopmat.dtypes import int32
from coopmat.errors import CompileError, TargetLimitError
from coopmat.ir import Mbarriers, TensorMap, ops
from coopmat.lang.context import builder, current, locate
from coopmat.lang.functions import maximum, minimum, where
from coopmat.lang.state import STATIC, same
from coopmat.lang.storage import CHUNK_BYTES, PATTERN_ROWS, Strided, Swizzled
from coopmat.lang.values import Index, Scalar, Traced, Value, as_index, describe
from coopmat.lang.views import Position, View, as_integer, divisor_of
from coopmat.targets import Feature
from coopmat.targets.nvidia import (
    MAX_ARRIVALS,
    REGISTER_FILE,
    TMA_MAX_BOX,
    TMA_MAX_RANK,
    TMA_SHARED_ALIGNMENT,
    WARPGROUP_SIZE,
)


def wait_for(queue: ops.Queue, pending: int, reads_only: bool = False) -> None:
    if operator.index(pending) < 0:
        raise CompileError(f"`pending` counts groups, so it cannot be {pending}")
    builder().emit(ops.Wait(queue, pending, reads_only))


# ---- Asynchronous copies


def _check_transfer(tile: View, array: View) -> None:
    for view, space in ((tile, "shared"), (array, "global")):
        if not isinstance(view, View) or view._storage.buffer.space != space or view.contiguous_axis is None:
            raise CompileError(f"this needs a {space} view with a contiguous axis, not {describe(view)}")
    if not isinstance(array._storage, Strided):
        raise CompileError("a background copy cannot decode a quantized or prepared array; use `load`")
    if tile.dtype is not array.dtype:
        raise CompileError(f"a background copy cannot convert between {array.dtype} and {tile.dtype}")


def copy_async(
    tile: View, tile_index: Position, array: View, array_index: Position, count: int, *, checked: bool = True
) -> None:
    """Starts copying `count` neighbours (4, 8 or 16 bytes) from a global `array` to a shared `tile`.

    Elements past the array's edge become zero, unless `checked=False` promises that there are none. Wait with
    `copy_commit` and `copy_wait`, then a barrier; or with `Mbarrier.arrive_after_copies`.
    """
    current().require(Feature.ASYNC_COPY)
    _check_transfer(tile, array)
    to, start = tile._position(tile_index), array._position(array_index)
    if operator.index(count) * tile.dtype.itemsize not in (4, 8, 16):
        raise CompileError(f"a copy moves 4, 8 or 16 bytes, not {count} elements of {tile.dtype}")
    axis = array.contiguous_axis or 0
    destination, source = tile._index(to), array._index(start)
    if min(destination.facts.divisor, source.facts.divisor, divisor_of(start[axis])) < count:
        raise CompileError(f"both ends of the copy must provably be aligned to {count} elements")
    tile._check(to, [count if each == tile.contiguous_axis else 1 for each in range(tile.ndim)])
    valid, safe = count, source
    if checked:
        inside = array._contains(start, [1] * array.ndim)
        valid = where(inside, maximum(minimum(array.shape[axis] - start[axis], count), 0), 0)
        # Even a copy of nothing must be given an address inside the buffer.
        safe = where(inside, Value(source), 0)._node
    else:
        array._check(start, [count if each == axis else 1 for each in range(array.ndim)])
    builder().emit(
        ops.CopyAsync(tile._storage.buffer, destination, array._storage.buffer, safe, count, as_index(valid, int32))
    )


def prefetch(view: View, index: Position) -> None:
    """Asks for the cache line of `view[index]`, which may be past an edge. Only CPUs take the hint."""
    if current().target.has(Feature.PREFETCH):
        builder().emit(ops.Prefetch(*view._nearby(view._position(index))))


def copy_commit() -> None:
    """Closes a group of the `copy_async`s that this thread has started."""
    builder().emit(ops.Commit("copy"))


def copy_wait(pending: int = 0) -> None:
    """Waits until at most `pending` of this thread's groups of copies are unfinished."""
    wait_for("copy", pending)


# ---- mbarriers


@dataclass(frozen=True, eq=False)
class Mbarrier(Traced):
    """A barrier whose phase ends when its arrivals and its expected bytes have all come."""

    _barriers: Mbarriers = field(metadata=STATIC)
    _index: Index

    def arrive(self, *, expect_bytes: Index | None = None, rank: Index | None = None) -> None:
        """Counts one arrival, here or at the same barrier in the cluster's workgroup `rank`.

        `expect_bytes` makes the phase also wait for that many bytes of TMA loads and cluster stores.
        """
        if current().geometry.cluster == 1:
            rank = None
        options = [None if each is None else as_index(each, int32) for each in (expect_bytes, rank)]
        builder().emit(ops.MbarrierArrive(self._barriers, as_index(self._index, int32), options[0], options[1]))

    def arrive_after_copies(self) -> None:
        """Counts one arrival once this thread's earlier `copy_async`s have landed."""
        builder().emit(ops.MbarrierArrive(self._barriers, as_index(self._index, int32), after_copies=True))

    def wait(self, parity: Index) -> None:
        """Waits for the end of the phase of this parity: 0, then 1, then 0. A new barrier passes 1 at once."""
        phase = Value(as_index(parity, int32)) & 1
        builder().emit(ops.MbarrierWait(self._barriers, as_index(self._index, int32), phase._node))


class MbarrierArray(Traced):
    def __init__(self, barriers: Mbarriers) -> None:
        self._barriers = barriers

    def __len__(self) -> int:
        return self._barriers.count

    def __getitem__(self, index: Index) -> Mbarrier:
        position = as_integer(index)
        return Mbarrier(self._barriers, range(len(self))[position] if isinstance(position, int) else position)


def mbarriers(count: int, arrivals: int) -> MbarrierArray:
    """`count` barriers, each of whose phases takes `arrivals`. They are ready when the kernel starts."""
    current().require(Feature.MBARRIER)
    if operator.index(count) < 1 or not 1 <= operator.index(arrivals) <= MAX_ARRIVALS:
        raise CompileError(f"mbarriers need a positive count, and from 1 to {MAX_ARRIVALS:,} arrivals")
    barriers = Mbarriers(count, arrivals, locate())
    current().reserve(barriers)
    return MbarrierArray(barriers)


def cluster_store(tile: View, index: Position, value: Scalar, *, rank: Index, barrier: Mbarrier) -> None:
    """Starts writing one, two or four 32-bit neighbours to a shared `tile` in the cluster's workgroup `rank`.

    Their bytes are credited to that workgroup's `barrier`, which must expect them.
    """
    if current().geometry.cluster == 1:
        raise CompileError("cluster_store needs a cluster; launch with `cluster=2` or more")
    if not isinstance(barrier, Mbarrier):
        raise CompileError(f"a cluster store reports to one of `mbarriers(...)`, not {describe(barrier)}")
    if not isinstance(tile, View) or tile._storage.buffer.space != "shared" or tile.dtype.bits != 32:
        raise CompileError(f"a cluster store needs a shared view of 32-bit elements, not {describe(tile)}")
    start, data, last = tile._position(index), tile._stored(value), tile.ndim - 1
    if tile._access_width(start, len(data), last) < len(data):
        raise CompileError("a cluster store moves up to four neighbours along the last axis, provably so aligned")
    tile._inside(start, len(data), last, checked=False)
    buffer, rank_node, slot = tile._storage.buffer, as_index(rank, int32), as_index(barrier._index, int32)
    builder().emit(ops.ClusterStore(buffer, tile._index(start), data._node, rank_node, barrier._barriers, slot))


# ---- TMA


def _boxes(tile: View, array: View, corner: Position) -> list[tuple[TensorMap, tuple[ops.Value, ...], ops.Value]]:
    """The copies that move a tile: a map, coordinates and an index in shared memory for each of its slabs."""
    current().require(Feature.TMA)
    _check_transfer(tile, array)
    tensor_axes = _tensor_axes(array)
    inner, itemsize = array.contiguous_axis, array.dtype.itemsize
    if tile.ndim != array.ndim or tile.ndim > 2 or tile.contiguous_axis != inner:
        raise CompileError(f"TMA needs views with one or two axes, contiguous along the same: {tile!r}, {array!r}")
    rows, columns, width = _tile_extents(tile)
    start = list(array._coordinates(array._position(corner)))
    if divisor_of(start[tensor_axes[0]]) * itemsize < CHUNK_BYTES:
        raise CompileError(f"the corner must provably be a multiple of {CHUNK_BYTES} bytes along the contiguous axis")
    storage = tile._storage
    box = (width, rows, *[1] * TMA_MAX_RANK)[: len(tensor_axes)]
    tensor_map = TensorMap(array._storage.buffer, tensor_axes, box, getattr(storage, "swizzle", 0))
    locate_slab = storage.unswizzled_index if isinstance(storage, Swizzled) else storage.index
    boxes = []
    for column in range(0, columns, width):
        first, *others = (start[axis] for axis in tensor_axes)
        coordinates = tuple(as_index(each, int32) for each in (first + column, *others))
        index = locate_slab((*tile._origin[:-1], tile._origin[-1] + column))
        alignment = tensor_map.swizzle * PATTERN_ROWS or TMA_SHARED_ALIGNMENT
        if index.facts.divisor * itemsize < alignment:
            raise CompileError(f"the tile must provably start at a multiple of {alignment} bytes of its array")
        storage.buffer.alignment = max(storage.buffer.alignment, TMA_SHARED_ALIGNMENT)
        boxes.append((tensor_map, coordinates, index))
    return boxes


def _tensor_axes(array: View) -> tuple[int, ...]:
    """The argument's axes in TMA's order: the contiguous one, the tile's other one, and the rest."""
    storage = array._storage
    whole = all(
        step == 1 and same(array._origin[axis], 0) and same(size, storage.shape[axis])
        for (axis, step), size in zip(array._axes, array.shape, strict=True)
    )
    if not isinstance(storage, Strided) or storage.argument is None or not whole:
        raise CompileError("TMA stops at the edges of the kernel's argument, so pass it unsliced, with a corner")
    if storage.argument.alignment * array.dtype.itemsize < CHUNK_BYTES:
        raise TargetLimitError(f"TMA needs an array whose address and strides are multiples of {CHUNK_BYTES} bytes")
    if storage.argument.rank > TMA_MAX_RANK or storage.argument.size_dtype is not int32:
        raise TargetLimitError(f"TMA takes arrays of at most {TMA_MAX_RANK} axes, each shorter than 2^30")
    order = [storage.unit_axis or 0, *(axis for axis, _ in array._axes), *reversed(range(len(storage.shape)))]
    return tuple(dict.fromkeys(order))


def _tile_extents(tile: View) -> tuple[int, int, int]:
    """Its rows and columns as stored, and the columns of one box."""
    storage, rank = tile._storage, len(tile._storage.shape)
    extents = {axis: size for (axis, step), size in zip(tile._axes, tile.shape, strict=True) if step == 1}
    rows, columns = extents.get(rank - 2, 1), extents.get(rank - 1)
    if not isinstance(rows, int) or not isinstance(columns, int) or sorted(extents) != [*range(rank)][-tile.ndim :]:
        raise CompileError("TMA needs a tile of constant shape in the last axes of its array; see `view.window`")
    width = storage.width if isinstance(storage, Swizzled) else columns
    dense = isinstance(storage, Swizzled) or rows == 1 or _row_pitch(storage) == columns
    if not dense or columns % width or width * tile.dtype.itemsize % CHUNK_BYTES or max(rows, width) > TMA_MAX_BOX:
        raise CompileError(
            f"TMA moves at most {TMA_MAX_BOX} whole rows of a shared array (or of its swizzled slabs), each a "
            f"multiple of {CHUNK_BYTES} bytes and at most {TMA_MAX_BOX} elements; {tile!r} is not that"
        )
    return rows, columns, width


def _row_pitch(storage: object) -> int | None:
    strides: Sequence[Index] = getattr(storage, "strides", ())
    return strides[-2] if isinstance(strides[-2], int) else None


def tma_load(tile: View, array: View, corner: Position, barrier: Mbarrier, *, multicast: Index | None = None) -> None:
    """Starts filling a shared `tile` from `array` at `corner`, with zeros past its edges. One thread calls it.

    The whole tile's bytes are credited to `barrier`. `multicast` is a mask of the cluster's workgroups, each
    of which gets the tile and the credit. The launcher makes the tensor map.
    """
    if not isinstance(barrier, Mbarrier):
        raise CompileError(f"a TMA load reports to one of `mbarriers(...)`, not {describe(barrier)}")
    mask = None if multicast is None or current().geometry.cluster == 1 else as_index(multicast, int32)
    slot = as_index(barrier._index, int32)
    for tensor_map, coordinates, index in _boxes(tile, array, corner):
        builder().emit(
            ops.TensorLoad(tensor_map, coordinates, tile._storage.buffer, index, barrier._barriers, slot, mask)
        )


def tma_store(array: View, corner: Position, tile: View) -> None:
    """Starts writing a shared `tile` to `array` at `corner`, dropping what lies past its end.

    One thread calls it, after the tile's writers have called `proxy_fence` and met it at a barrier. The
    hardware cuts a row only at a multiple of 16 bytes, so a launch refuses an array whose rows end elsewhere.
    """
    for tensor_map, coordinates, index in _boxes(tile, array, corner):
        builder().emit(ops.TensorStore(tensor_map, coordinates, tile._storage.buffer, index))


def tma_commit() -> None:
    """Closes a group of the `tma_store`s that this thread has started."""
    builder().emit(ops.Commit("tma_store"))


def tma_wait(pending: int = 0, *, reads_only: bool = False) -> None:
    """Waits until at most `pending` groups of stores are unfinished, or have yet to read their tiles."""
    wait_for("tma_store", pending, reads_only)


def proxy_fence() -> None:
    """Orders this thread's ordinary uses of shared memory before later ones by TMA and wgmma.

    It is needed between writing a tile and the barrier after which they read it, and between reading a tile and
    the mbarrier arrival after which TMA refills it.
    """
    builder().emit(ops.ProxyFence())


# ---- Registers and launches


def reallocate_registers(count: int) -> None:
    """Gives each thread of this warpgroup `count` registers. More than it started with waits for releases."""
    trace = current()
    trace.require(Feature.REGISTER_REALLOCATION)
    trace.require_whole_groups(WARPGROUP_SIZE)
    if operator.index(count) % 8 or not 24 <= count <= 256:
        raise CompileError(f"a thread has from 24 to 256 registers, in steps of 8, not {count}")
    initial = min(REGISTER_FILE // (trace.geometry.threads * max(1, trace.geometry.occupancy)), 255) // 8 * 8
    trace.builder.emit(ops.SetRegisters(count, count >= initial))


def await_previous_launch() -> None:
    """Lets this kernel start before the previous one ends, and waits here for that one's writes.

    Nothing before this call may touch memory that the previous kernel uses. Where launches cannot overlap it
    does nothing, and the same holds for `release_next_launch`.
    """
    if current().target.has(Feature.OVERLAPPED_LAUNCH):
        builder().emit(ops.LaunchOrder("await_previous"))


def release_next_launch() -> None:
    """Lets the next kernel start, if it calls `await_previous_launch`, once every workgroup has got here."""
    if current().target.has(Feature.OVERLAPPED_LAUNCH):
        builder().emit(ops.LaunchOrder("release_next"))
