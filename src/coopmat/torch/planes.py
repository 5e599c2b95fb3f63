"""A quantized matrix as tensors of bytes, one for each plane. They come in two forms.

*Stored* planes are what a state dict holds: [rows, bytes], in no device's order and with no padding.

*Packed* planes are what kernels read: [pieces, rows, bytes], with padded rows. Each piece is a run of columns that
was packed on its own, so that K can be sharded between pieces wherever the padding falls. An unsharded matrix has one.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from coopmat import runtime
from coopmat.api.array import Array
from coopmat.api.quantized import QuantArray
from coopmat.api.quantizing import dequantize
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.library import repack as repacking
from coopmat.quant import orders
from coopmat.quant.encoding import Encoding, count_blocks
from coopmat.quant.scheme import QuantScheme, blocks_of, format_of, scheme_of
from coopmat.quant.tensor import Encoded
from coopmat.runtime import Device, Tensor
from coopmat.targets import Target

Planes = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Packing:
    """How a piece lies in its planes. Operators take it as two arguments: `columns` and its `str`."""

    encoding: Encoding
    columns: int

    @staticmethod
    def plain(scheme: QuantScheme, columns: int) -> Packing:
        return Packing(Encoding(format_of(scheme), blocks_of(scheme, (1, columns)), axis=1), columns)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(columns: int, text: str) -> Packing:
        scheme, _, digits = text.partition(" in order ")
        order = tuple(map(int, digits)) if re.fullmatch("[0-9]*", digits) else None
        if columns < 0 or order is None or sorted(order) != list(range(len(order))):
            raise OperandValueError(f"{columns} columns of {text!r} describe no quantized matrix")
        return Packing.plain(QuantScheme(scheme), columns).in_order(order)

    def __str__(self) -> str:
        order = "".join(map(str, self.encoding.order))
        return f"{self.scheme} in order {order}" if order else str(self.scheme)

    @property
    def scheme(self) -> QuantScheme:
        return scheme_of(self.encoding.quantized, self.encoding.blocks)

    def in_order(self, order: tuple[int, ...]) -> Packing:
        return replace(self, encoding=replace(self.encoding, order=order))

    def prepared(self, device: torch.device) -> Packing:
        """A layer sums over its columns, whichever way the blocks run, so the packed axis stays."""
        wanted = self.encoding if device.type == "meta" else orders.prepared(self.encoding, target_of(device))
        return self.in_order(wanted.order if wanted.axis == 1 else ())

    def steps(self) -> list[tuple[int, ...]]:
        """For each plane, the fewest rows and columns that make whole entries of it; 0 where one entry covers all."""
        format = self.encoding.quantized
        codes = [(1, 8 // bits) for bits in format.values.widths]
        return [*codes, *(factor.extents(self.encoding.blocks) for factor in format.factors)]

    def stored_shapes(self, rows: int) -> list[tuple[int, int]]:
        counts = (count_blocks((rows, self.columns), step) for step in self.steps())
        pairs = zip(counts, self.encoding.planes, strict=True)
        return [(height, width * plane.dtype.itemsize) for (height, width), plane in pairs]

    def packed_shapes(self, pieces: int, rows: int) -> list[tuple[int, ...]]:
        shapes: list[tuple[int, ...]] = []
        for plane in self.encoding.planes:
            height, width = self.encoding.plane_shape(plane, (rows, self.columns))
            marks = [] if shapes else [1] * self._marks
            shapes.append((pieces, height, *marks, width * plane.dtype.itemsize))
        return shapes

    @property
    def _marks(self) -> int:
        """Codes get so many more axes, so that no `copy_` can mix up plain ones, mma's order and wgmma's."""
        if not self.encoding.order:
            return 0
        return 1 if self.encoding.order == orders.lane_order(self.encoding, for_wgmma=False) else 2

    def check(self, planes: Planes) -> tuple[int, int]:
        """The matrix's shape. Kernels trust it, so every plane is held to it. Fake tensors will do."""
        expected = self.encoding.planes
        if len(planes) != len(expected) or planes[0].ndim < 3 or not planes[0].shape[0]:
            names, shapes = ", ".join(plane.name for plane in expected), [list(each.shape) for each in planes]
            raise OperandValueError(f"{self} takes planes of [pieces, rows, bytes] for {names}, not shapes {shapes}")
        pieces, rows = planes[0].shape[:2]
        for plane, tensor, shape in zip(expected, planes, self.packed_shapes(pieces, rows), strict=True):
            if tensor.dtype != torch.uint8:
                raise OperandTypeError(f"{plane.name} must be bytes (torch.uint8), not {tensor.dtype}")
            if tuple(tensor.shape) != shape or tensor.device != planes[0].device:
                raise OperandValueError(
                    f"{plane.name} of {rows}×{self.columns} weights in {self} must have shape {list(shape)} on "
                    f"{planes[0].device}, not {list(tensor.shape)} on {tensor.device}"
                )
        return rows, pieces * self.columns


def device_of(device: torch.device) -> Device:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise OperandValueError(f"coopmat takes tensors on the CPU or CUDA, not on {device}")
    return runtime.device(str(device))


def target_of(device: torch.device) -> Target:
    return device_of(device).target


def _wrap(planes: Planes, packing: Packing, *, settled: bool = False) -> list[QuantArray]:
    """Each piece, in place if its rows are aligned."""
    rows, _ = packing.check(planes)
    device, shape, arrays = device_of(planes[0].device), (rows, packing.columns), []
    encoding = replace(packing.encoding, settled=settled)
    for piece in range(len(planes[0])):
        tensors = []
        for plane, whole in zip(encoding.planes, planes, strict=True):
            tensor, sizes = whole[piece], encoding.plane_shape(plane, shape)
            if not tensor.is_contiguous() or tensor.data_ptr() % BUFFER_ALIGNMENT:
                tensor, encoding = tensor.clone(memory_format=torch.contiguous_format), packing.encoding
            if tensor.numel() and tensor.untyped_storage().nbytes() < tensor.storage_offset() + tensor.numel():
                raise OperandValueError(f"the memory of {plane.name} has been freed")
            tensors.append(Tensor.at(device._home, tensor.data_ptr(), sizes, (sizes[1], 1), plane.dtype, tensor, False))
        arrays.append(QuantArray(Encoded(encoding, shape, tuple(tensors)), device))
    return arrays


def _places(planes: Planes) -> list[object]:
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in planes]


class Settled:
    """While it lives, operators know these planes: they skip the checks, and let kernels read ahead.

    Reading ahead is safe only once all writes have finished, so any later change to the planes ends it.
    """

    def __init__(self, planes: Planes, packing: Packing) -> None:
        self._arrays = _finished(planes, packing, settled=True)
        self._planes, self._versions = planes, [each._version for each in planes]
        self._key = (packing.columns, str(packing), _places(planes))
        if planes[0].numel():
            _settled[planes[0].data_ptr()] = self


# By the address of their codes.
_settled: weakref.WeakValueDictionary[int, Settled] = weakref.WeakValueDictionary()


def arrays_of(planes: Planes, columns: int, packing: str) -> list[QuantArray]:
    """The pieces that an operator was handed."""
    known = _settled.get(planes[0].data_ptr()) if planes else None
    if (
        known is not None
        and known._key == (columns, packing, _places(planes))
        and known._versions == [each._version for each in known._planes]
    ):
        return known._arrays
    return _wrap(planes, Packing.parse(columns, packing))


def _finished(planes: Planes, packing: Packing, *, settled: bool = False) -> list[QuantArray]:
    """Each piece, once PyTorch has written it. Repacking and decoding do not run on PyTorch's stream."""
    arrays = _wrap(planes, packing, settled=settled)
    device_of(planes[0].device).synchronize()
    return arrays


def _copies(encoded: Encoded, device: Device, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """Each plane's corner of that many rows and bytes, in PyTorch's own memory."""
    results = []
    for plane, shape in zip(encoded.planes, shapes, strict=True):
        where = "cpu" if plane.memory.device is None else device.name
        results.append(torch.empty(shape, dtype=torch.uint8, device=where))
        if results[-1].numel():
            source = torch.from_dlpack(Array(plane._replace(writable=True), device))
            rows = results[-1].view(-1, shape[-1]).view(source.dtype)
            rows.copy_(source[:, : rows.shape[1]])
    device.synchronize()  # the source may be freed as soon as this returns
    return results


def stored_planes(array: QuantArray) -> list[torch.Tensor]:
    """A copy of a matrix, on its device if PyTorch can reach that, and otherwise on the host."""
    encoded, device, (rows, columns) = array._tensor, array.device, array.shape
    packing = Packing.plain(array.scheme, columns)
    if replace(encoded.encoding, settled=False) != packing.encoding:
        encoded = repacking.repack(encoded, packing.encoding, device)
    if device._home is None or device.target.language != "cuda":
        device = runtime.device("cpu")
    return _copies(repacking.moved(encoded, device), device, packing.stored_shapes(rows))


def unpack(planes: Planes, packing: Packing) -> list[torch.Tensor]:
    """From packed planes of one piece to stored ones."""
    if planes[0].is_meta:
        return [planes[0].new_empty(shape) for shape in packing.stored_shapes(planes[0].shape[1])]
    return stored_planes(*_finished(planes, packing))


def pack(stored: Planes, packing: Packing) -> tuple[list[torch.Tensor], Packing]:
    """From stored planes to packed ones, in the order that their device reads fastest."""
    plain, rows, device = packing.in_order(()), len(stored[0]), stored[0].device
    planes = [each.new_zeros(shape) for each, shape in zip(stored, plain.packed_shapes(1, rows), strict=True)]
    for plane, content in zip(planes, stored, strict=True):
        plane[0, :, : content.shape[1]] = content
    if (wanted := plain.prepared(device)) == plain:
        return planes, plain
    (array,) = _finished(planes, plain)
    encoded = repacking.repack(array._tensor, wanted.encoding, array.device)
    return _copies(encoded, array.device, wanted.packed_shapes(1, rows)), wanted


def decode(planes: Planes, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    """The weights in packed planes of one piece."""
    (array,) = _finished(planes, packing)
    decoded = dequantize(array, dtype)
    result = torch.from_dlpack(decoded).clone()
    array.device.synchronize()  # before `decoded` is freed
    return result
