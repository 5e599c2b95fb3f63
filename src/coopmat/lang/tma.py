"""TMA: whole tiles that one thread sends between global and shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat.dtypes import int32
from coopmat.errors import CompileError, TargetLimitError
from coopmat.ir import TensorMap, ops
from coopmat.lang.context import builder, current
from coopmat.lang.pipelines import Mbarrier, barrier_slot, check_transfer, wait_for
from coopmat.lang.storage import CHUNK_BYTES, PATTERN_ROWS, Strided, Swizzled
from coopmat.lang.trace.state import same
from coopmat.lang.values import Index, as_index
from coopmat.lang.views import Position, View, divisor_of
from coopmat.targets import Feature
from coopmat.targets.nvidia import (
    TMA_MAX_BOX,
    TMA_MAX_RANK,
    TMA_SHARED_ALIGNMENT,
)


def _boxes(tile: View, array: View, corner: Position) -> list[tuple[TensorMap, tuple[ops.Value, ...], ops.Value]]:
    """The copies that move a tile: a map, coordinates and an index in shared memory for each of its slabs."""
    current().require(Feature.TMA)
    check_transfer(tile, array)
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
    mask = None if multicast is None or current().geometry.cluster == 1 else as_index(multicast, int32)
    slot = barrier_slot(barrier)
    for tensor_map, coordinates, index in _boxes(tile, array, corner):
        builder().emit(ops.TensorLoad(tensor_map, coordinates, tile._storage.buffer, index, *slot, mask))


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
