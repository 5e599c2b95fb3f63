"""The leading axes of a stack of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from coopmat.lang import View
from coopmat.lang.values import Index
from coopmat.quant.tensor import Encoded, Matrix, planes_of, with_planes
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


def has_plain_batch(stack: Matrix) -> bool:
    """Whether each of its matrices is packed and scaled by itself, or shares its scales with all the others."""
    if not isinstance(stack, Encoded):
        return True
    return stack.encoding.axis >= len(stack.shape) - 2 and max(stack.encoding.blocks[:-2], default=0) <= 1


def merge_batches(stacks: Sequence[Matrix]) -> list[Matrix]:
    """`merge_axes` for stacks that have the same batch, and may be encoded."""
    if not all(map(has_plain_batch, stacks)):
        return list(stacks)
    batch = stacks[0].shape[:-2]
    planes = [plane.broadcast_to((*batch, *plane.shape[-2:])) for each in stacks for plane in planes_of(each)]
    merged = iter(merge_axes(planes, len(batch)))
    return [_rebatched(with_planes(each, lambda _: next(merged))) for each in stacks]


def _rebatched(stack: Matrix) -> Matrix:
    """The encoded stack, given the leading axes that its planes now have."""
    if not isinstance(stack, Encoded):
        return stack
    shape, rank = (*stack.planes[0].shape[:-2], *stack.shape[-2:]), len(stack.shape)
    encoding = stack.encoding.with_axes([*[None] * (len(shape) - 2), rank - 2, rank - 1])
    planes = zip(stack.planes, encoding.planes, strict=True)
    return Encoded(
        encoding, shape, tuple(each._replace(shape=encoding.plane_shape(kind, shape)) for each, kind in planes)
    )


def stacked(matrix: Matrix, original: Matrix) -> Matrix:
    """The matrix with a batch axis of 1. It is encoded as a longer batch would be, so that one plan takes both."""
    if isinstance(matrix, Encoded) and isinstance(original, Encoded):
        stack = matrix.with_axis(0)
        blocks = (int(any(original.encoding.blocks)), *matrix.encoding.blocks)
        return stack._replace(encoding=replace(stack.encoding, blocks=blocks))
    return matrix.with_axis(0)
