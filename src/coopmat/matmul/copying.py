"""Copies between any two layouts and types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.ir import Geometry
from coopmat.lang import Value, View
from coopmat.matmul.launches import Specialization
from coopmat.runtime import Device, Grid, Tensor
from coopmat.targets import Target

_THREADS = 256
# Each thread reads this many elements before it writes any, so that their latencies overlap.
_DEPTH = 16


@dataclass(frozen=True)
class Tiling:
    """A workgroup copies a tile. Neighbouring threads write neighbouring columns."""

    rows: int
    columns: int
    # If so they also read neighbouring rows, and the tile turns in shared memory.
    transposes: bool


def matrix_of(view: View, number: Value) -> View:
    """The `number`th matrix, counting through all the leading axes."""
    index = []
    for size in view.shape[-3:0:-1]:
        number, within = divmod(number, size)
        index.append(within)
    matrix: View = view[(number, *reversed(index))[: view.ndim - 2]]
    return matrix


def copy_tiles(tiling: Tiling, source: View, destination: View) -> None:
    cm.await_previous_launch()
    cm.release_next_launch()
    source, destination = (matrix_of(view, cm.workgroup_id(1)) for view in (source, destination))
    down, across = divmod(cm.workgroup_id(0).astype(source.shape[1].dtype), cm.cdiv(source.shape[1], tiling.columns))  # type: ignore[union-attr]
    top, left, threads = down * tiling.rows, across * tiling.columns, cm.workgroup_size()
    if threads == 1:
        for row in range(top, min(top + tiling.rows, source.shape[0])):
            for column in range(left, min(left + tiling.columns, source.shape[1])):
                destination[row, column] = source[row, column]
        return
    numbers = [cm.local_id() + first for first in cm.unroll(0, tiling.rows * tiling.columns, threads)]
    places = [divmod(number, tiling.columns) for number in numbers]
    if tiling.transposes:
        tile = cm.shared((tiling.rows, tiling.columns + 1), destination.dtype)
        for column, row in [divmod(number, tiling.rows) for number in numbers]:
            tile[row, column] = source.load((top + row, left + column))
        cm.barrier()
        elements = [tile[place] for place in places]
    else:
        elements = [source.load((top + row, left + column)) for row, column in places]
    for (row, column), element in zip(places, elements, strict=True):
        destination.store((top + row, left + column), element)


def merge_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """The same elements with as few of the first `count` axes as all the tensors' strides allow."""
    shape: list[int] = []
    strides: list[tuple[int, ...]] = []
    for axis, size in enumerate(tensors[0].shape[:count]):
        steps = tuple(tensor.strides[axis] for tensor in tensors)
        if (
            strides
            and size != 1
            and all(outer == inner * size for outer, inner in zip(strides[-1], steps, strict=True))
        ):
            shape[-1] *= size
            strides[-1] = steps
        elif size != 1:
            shape.append(size)
            strides.append(steps)
    return [
        tensor._replace(
            shape=(*shape, *tensor.shape[count:]),
            strides=(*(steps[number] for steps in strides), *tensor.strides[count:]),
        )
        for number, tensor in enumerate(tensors)
    ]


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor._replace(
        shape=tuple(tensor.shape[axis] for axis in order), strides=tuple(tensor.strides[axis] for axis in order)
    )


def plan_copy(source: Tensor, destination: Tensor, target: Target) -> tuple[Specialization, list[Tensor], Grid]:
    order = sorted(range(len(source.shape)), key=lambda axis: -abs(destination.strides[axis]))
    tensors = merge_axes([_permuted(tensor, order) for tensor in (source, destination)], len(order))
    while len(tensors[0].shape) < 2:
        tensors = [tensor.with_axis(0) for tensor in tensors]
    strides, (*_, columns) = tensors[0].strides, tensors[0].shape
    transposes = abs(strides[-1]) > 1 and 1 in strides
    if transposes:
        tensors = [tensor.swapaxes(strides.index(1), -2) for tensor in tensors]
    threads = 1 if target.serial else min(_THREADS, target.max_workgroup_size)
    area = _THREADS * _DEPTH if threads == 1 else threads * (4 if transposes or target.software else _DEPTH)
    width = (
        math.isqrt(area)
        if transposes
        else min(area, 32 if columns <= 64 else 256 if tensors[0].shape[-2] >= 8 else area)
    )
    width = 1 << width.bit_length() - 1
    tiling = Tiling(area // width, width, transposes)
    *batch, rows, columns = tensors[0].shape
    grid = (cm.cdiv(rows, tiling.rows) * cm.cdiv(columns, tiling.columns), math.prod(batch), 1)
    types = tuple(tensor.view_type(target) for tensor in tensors)
    return Specialization(copy_tiles, tiling, types, Geometry((threads, 1, 1))), tensors, grid


def copy(source: Tensor, destination: Tensor, device: Device, stream: int = 0) -> None:
    """Converts and copies a tensor into another of its shape, which it must not overlap."""
    if destination.size:
        specialization, arguments, grid = plan_copy(source, destination, device.target)
        specialization.load(device).launch(arguments, grid, stream)
