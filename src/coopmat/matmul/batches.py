"""The leading axes of a stack of matrices."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat.lang import View
from coopmat.lang.values import Index
from coopmat.runtime import Tensor


def matrix_of(view: View, number: Index) -> View:
    """The `number`th matrix, counting through all the leading axes."""
    index = []
    for size in view.shape[-3:0:-1]:
        number, within = number // size, number % size
        index.append(within)
    matrix: View = view[(number, *reversed(index))[: view.ndim - 2]]
    return matrix


def merge_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """The same elements with as few of the first `count` axes as all the tensors' strides allow."""
    shape: list[int] = []
    strides: list[tuple[int, ...]] = []
    for axis, size in enumerate(tensors[0].shape[:count]):
        steps = tuple(tensor.strides[axis] for tensor in tensors)
        if size == 1:
            continue
        if strides and strides[-1] == tuple(step * size for step in steps):
            shape[-1] *= size
            strides[-1] = steps
        else:
            shape.append(size)
            strides.append(steps)
    return [
        tensor._replace(
            shape=(*shape, *tensor.shape[count:]),
            strides=(*(steps[number] for steps in strides), *tensor.strides[count:]),
        )
        for number, tensor in enumerate(tensors)
    ]
