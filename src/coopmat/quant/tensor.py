"""An encoded array in some device's memory, and its type. Each stands wherever a plain one's does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from coopmat.dtypes import DType, int32, int64, uint8
from coopmat.errors import OperandValueError
from coopmat.ir import ViewType
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.lang import View
from coopmat.lang.trace.tracing import Composite
from coopmat.quant import views
from coopmat.quant.encoding import SIDE, Encoding, Plane
from coopmat.quant.formats import Format
from coopmat.runtime import Memory, Tensor
from coopmat.runtime.tensor import dense_strides
from coopmat.targets import Target

T = TypeVar("T")

# So many weights in a row are worth decoding at once: a word of 4-bit codes, or 16 bytes of a 16-bit stage.
_LINE = 8


@dataclass(frozen=True)
class EncodedType(Composite):
    encoding: Encoding = field(kw_only=True)

    def plane_type(self, plane: Plane) -> ViewType:
        alignment = min(plane.items, BUFFER_ALIGNMENT // plane.dtype.itemsize)
        return ViewType(plane.dtype, self.rank, self.unit_axis, alignment, self.index_dtype, self.size_dtype)

    def parts(self) -> dict[str, ViewType]:
        outline = ViewType(uint8, self.rank, None, 1, self.index_dtype, self.size_dtype)
        return {"": outline} | {f".{plane.name}": self.plane_type(plane) for plane in self.encoding.planes}

    def assemble(self, parts: Sequence[View]) -> View:
        return views.decoding_view(self.encoding, parts[0].shape, parts[1:])


class Encoded(NamedTuple):
    """It is never written, so slices and transposes share its planes freely."""

    encoding: Encoding
    shape: tuple[int, ...]
    planes: tuple[Tensor, ...]

    @staticmethod
    def allocate(encoding: Encoding, shape: tuple[int, ...], reserve: Callable[[int], Memory]) -> Encoded:
        """With undefined contents, in memory from `reserve(nbytes)`."""
        if (
            isinstance(encoding.format, Format)
            and encoding.format.values.codebook
            and encoding.blocks[encoding.axis] == 1
        ):
            raise OperandValueError(
                f"{encoding.format.name} codes several weights as one, so it is packed only along its blocks"
            )
        axes, planes = sorted(range(len(shape)), key=lambda axis: axis == encoding.axis), []
        for plane in encoding.planes:
            sizes = encoding.plane_shape(plane, shape)
            steps = dense_strides([sizes[axis] for axis in axes])
            strides = tuple(steps[axes.index(axis)] for axis in range(len(shape)))
            planes.append(Tensor(reserve(math.prod(sizes) * plane.dtype.itemsize), 0, sizes, strides, plane.dtype))
        return Encoded(encoding, shape, tuple(planes))

    @property
    def dtype(self) -> DType:
        return self.encoding.dtype

    @property
    def memory(self) -> Memory:
        return self.planes[0].memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outline(self) -> Tensor:
        """A tensor that is never read, and tells a kernel the shape."""
        return Tensor(self.memory, 0, self.shape, (0,) * len(self.shape), uint8, False)

    def view_type(self, target: Target) -> EncodedType:
        types, encoding = [each.view_type(target) for each in (self.outline, *self.planes)], self.encoding
        index_dtype = int64 if any(each.index_dtype is int64 for each in types) else int32
        size_dtype = int64 if any(each.size_dtype is int64 for each in types) else int32
        line = _LINE if isinstance(encoding.format, Format) else SIDE
        return EncodedType(self.dtype, len(self.shape), encoding.axis, line, index_dtype, size_dtype, encoding=encoding)

    def mismatch(self, type: ViewType) -> str | None:
        """Why a kernel that assumes `type` cannot take it, if it cannot."""
        if not isinstance(type, EncodedType) or type.encoding not in self._readable_as():
            return "is not quantized, packed or prepared as was planned"
        pairs = zip((self.outline, *self.planes), type.parts().values(), strict=True)
        return next(filter(None, (tensor.mismatch(part) for tensor, part in pairs)), None)

    def _readable_as(self) -> tuple[Encoding, ...]:
        return self.encoding, replace(self.encoding, settled=False)

    def with_axes(self, axes: Sequence[int | None]) -> Encoded:
        planes = tuple(each.with_axes(axes) for each in self.planes)
        return Encoded(self.encoding.with_axes(axes), self.outline.with_axes(axes).shape, planes)

    def swapaxes(self, first: int, second: int) -> Encoded:
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = axes[second], axes[first]
        return self.with_axes(axes)

    def with_axis(self, position: int) -> Encoded:
        axes: list[int | None] = list(range(len(self.shape)))
        axes.insert(position, None)
        return self.with_axes(axes)

    def broadcast_to(self, shape: tuple[int, ...], name: str = "the array") -> Encoded:
        """If its packed axis is stretched, so that each code would have to repeat, it raises."""
        self.outline.broadcast_to(shape, name)
        wider = self.with_axes([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])
        encoding = wider.encoding
        if wider.shape[encoding.axis] != shape[encoding.axis]:
            raise OperandValueError(f"{name} cannot be broadcast along its packed axis; make it `contiguous` first")
        planes = zip(wider.planes, encoding.planes, strict=True)
        return Encoded(
            encoding, shape, tuple(tensor.broadcast_to(encoding.plane_shape(plane, shape)) for tensor, plane in planes)
        )


Matrix = Tensor | Encoded


def encoding_of(item: object) -> Encoding | None:
    """Of a tensor or of a type."""
    return item.encoding if isinstance(item, Encoded | EncodedType) else None


def is_quantized(item: object) -> bool:
    return isinstance(getattr(encoding_of(item), "format", None), Format)


def planes_of(matrix: Matrix) -> tuple[Tensor, ...]:
    return matrix.planes if isinstance(matrix, Encoded) else (matrix,)


def with_planes(matrix: T, change: Callable[[Tensor], Tensor]) -> T:
    """An argument with each of its tensors changed, in the order of `planes_of`."""
    result: Any = matrix
    if isinstance(matrix, Encoded):
        result = matrix._replace(planes=tuple(map(change, matrix.planes)))
    elif isinstance(matrix, Tensor):
        result = change(matrix)
    return result  # type: ignore[no-any-return]


def flatten(arguments: Iterable[Any]) -> list[Any]:
    """Arguments as a kernel's launch takes them: in the order of `EncodedType.parts`."""
    return [
        part for each in arguments for part in ((each.outline, *each.planes) if isinstance(each, Encoded) else [each])
    ]
