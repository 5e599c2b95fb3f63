"""Views that decode as they are read, so that any kernel takes an encoded array in place of a plain one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from coopmat import lang as cm
from coopmat.errors import CompileError
from coopmat.ir import Buffer, ops
from coopmat.lang import Value, View
from coopmat.lang.control import decide
from coopmat.lang.state import STATIC
from coopmat.lang.storage import Storage
from coopmat.lang.values import Index
from coopmat.lang.views import Axis, Position, divisor_of
from coopmat.quant import reader
from coopmat.quant.encoding import SIDE, Encoding, place_in
from coopmat.quant.formats import Format


class Planes(Storage):
    def __init__(self, encoding: Encoding, shape: Sequence[Index], planes: Sequence[View]) -> None:
        super().__init__(planes[0]._storage.buffer, encoding.dtype, shape, encoding.axis)
        self.encoding = encoding
        self.planes = tuple(planes)

    def index(self, coordinates: Sequence[Index]) -> NoReturn:
        raise CompileError("a quantized or prepared array can only be read by indexing, `load` and fragment loads")


@dataclass(frozen=True, eq=False, repr=False)
class EncodedView(View, ABC):
    _storage: Planes = field(metadata=STATIC)

    @property
    def encoding(self) -> Encoding:
        return self._storage.encoding

    def _write(self, start: Sequence[Index], data: Value, axis: int, guard: Any) -> NoReturn:
        raise CompileError("a quantized or prepared array cannot be written")

    def _access_width(self, start: Sequence[Index], lanes: int, axis: int) -> int:
        if axis != self.contiguous_axis:
            return 1
        return min(lanes, divisor_of(self._coordinates(start)[self.encoding.axis]))

    def _read(self, start: Sequence[Index], lanes: int, axis: int, guard: Any) -> Value:
        if decide(guard) is False:
            return cm.vector([0] * lanes, self.dtype)
        width = self._access_width(start, lanes, axis)
        starts = [
            [index + lane * (each == axis) for each, index in enumerate(start)] for lane in range(0, lanes, width)
        ]
        return cm.vector([self._read_run(each, width, guard) for each in starts])

    @abstractmethod
    def _read_run(self, start: Sequence[Index], lanes: int, guard: Any) -> Value:
        """Neighbours along the packed axis, from a multiple of their number."""


@dataclass(frozen=True, eq=False, repr=False)
class BlockedView(EncodedView):
    """Dense elements in blocks of 4×4, each stored whole, row after row."""

    def _access_width(self, start: Sequence[Index], lanes: int, axis: int) -> int:
        return min(super()._access_width(start, lanes, axis), SIDE)

    def _position_in_plane(self, start: Sequence[Index]) -> tuple[Index, ...]:
        coordinates, encoding = self._coordinates(start), self.encoding
        at = [index // extent for index, extent in zip(coordinates, encoding.blocks, strict=True)]
        (other,) = (axis for axis, extent in enumerate(encoding.blocks) if extent > 1 and axis != encoding.axis)
        at[encoding.axis] = (at[encoding.axis] * SIDE + coordinates[other] % SIDE) * SIDE
        at[encoding.axis] += coordinates[encoding.axis] % SIDE
        return self._storage.planes[0]._position(at)

    def _read_run(self, start: Sequence[Index], lanes: int, guard: Any) -> Value:
        return self._storage.planes[0]._read(self._position_in_plane(start), lanes, self.encoding.axis, guard)

    def _nearby(self, start: Sequence[Index]) -> tuple[Buffer, ops.Value]:
        return self._storage.planes[0]._nearby(self._position_in_plane(start))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedView(EncodedView):
    """It reads as f32. The library's own kernels also take it apart, to scale a sum rather than each weight."""

    def _read_run(self, start: Sequence[Index], lanes: int, guard: Any) -> Value:
        weights = self.fetch(start, lanes - 1, guard)
        return cm.vector([weights.weight(lane) for lane in range(lanes)])

    def _nearby(self, start: Sequence[Index]) -> tuple[Buffer, ops.Value]:
        at, encoding = list(self._coordinates(start)), self.encoding
        at[encoding.axis] = place_in(encoding.order, at[encoding.axis]) // (8 // encoding.quantized.values.widths[0])
        return self._storage.planes[0]._nearby(at)

    def fetch(self, start: Position, mask: int, guard: Any = None) -> reader.Weights:
        """Loads the weights of a `reader.Pattern` along the packed axis.

        With no `guard`, those past an edge are some finite number, which the other operand's zeros must cancel.
        """
        pattern, at = reader.Pattern(self.encoding, mask), self._coordinates(self._position(start))
        codes = reader.fetch_codes(pattern, self._storage.planes, [at, at], guard)
        return reader.Weights(codes, self.fetch_factors(start, mask, guard))

    def fetch_factors(self, start: Position, mask: int, guard: Any = None) -> reader.Factors:
        planes = self._storage.planes[len(self.encoding.quantized.values.widths) :]
        at = self._coordinates(self._position(start))
        return reader.fetch_factors(reader.Pattern(self.encoding, mask), planes, at, guard)

    def code_planes(self) -> list[View]:
        """The bytes of an uncut matrix that is packed along one of its own axes."""
        axes = [axis for axis, _ in self._axes]
        key = tuple(slice(None) if axis in axes else index for axis, index in enumerate(self._origin))
        planes = [plane[key] for plane in self._storage.planes[: len(self.encoding.quantized.values.widths)]]
        return planes if axes == sorted(axes) else [plane.mT for plane in planes]


def decoding_view(encoding: Encoding, shape: Sequence[Index], planes: Sequence[View]) -> View:
    rank, padded = len(shape), []
    for view, plane in zip(planes, encoding.planes, strict=True):
        # Which changes nothing, but tells the compiler that a wide load is wholly inside a row or wholly outside.
        sizes = [
            size // plane.items * plane.items if axis == encoding.axis else size for axis, size in enumerate(view.shape)
        ]
        padded.append(View(view._storage, view._origin, view._axes, tuple(sizes)))
    kind = QuantizedView if isinstance(encoding.format, Format) else BlockedView
    return kind(Planes(encoding, shape, padded), (0,) * rank, tuple(map(Axis, range(rank))), tuple(shape))
