"""Makes and fills arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coopmat import runtime
from coopmat.api.array import Array
from coopmat.api.quantized import EncodedArray, QuantArray
from coopmat.dtypes import DType, float32
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.launch.frameworks import as_array
from coopmat.launch.placement import Placement
from coopmat.launch.spec import as_array_dtype, as_shape
from coopmat.library import repack as repacking
from coopmat.library.copy import copy
from coopmat.quant.tensor import Encoded
from coopmat.runtime import Device, Tensor, transfer
from coopmat.runtime.tensor import dense_strides


def empty(shape: int | Sequence[int], dtype: object = float32, *, device: str | Device | None = None) -> Array:
    """A row-major array whose contents are undefined."""
    chosen = runtime.device(device)
    return Array(chosen._empty(as_shape(shape), as_array_dtype(dtype)), chosen)


def zeros(shape: int | Sequence[int], dtype: object = float32, *, device: str | Device | None = None) -> Array:
    """A row-major array of zeros."""
    array = empty(shape, dtype, device=device)
    zero = transfer.host_tensor(np.zeros((), f"u{array.dtype.itemsize}"))._replace(dtype=array.dtype)
    _assign(array, Array(zero, array.device))
    return array


def asarray(data: Any, dtype: object = None, *, device: str | Device | None = None) -> Any:
    """`data` as an array on `device`, sharing its memory if it is there already and of that type.

    With no `device`, an array that is on one stays there, and host data goes to `coopmat.device()`. A quantized
    or prepared array stays one.
    """
    if isinstance(data, EncodedArray):
        if dtype is not None:
            raise OperandTypeError("a quantized or prepared array is moved as it is; `dequantize` converts one")
        chosen = data.device if device is None else runtime.device(device)
        return type(data)(repacking.moved(data._tensor, chosen), chosen)
    data = as_array(data, "data")
    origin = Placement([data], None)
    tensor = origin.tensors[0]
    stays = device is None and (isinstance(data, Array) or tensor.memory.device is not None)
    chosen = origin.device if stays else runtime.device(device)
    if dtype is not None and _needs_the_cpu(tensor, as_array_dtype(dtype), chosen):
        return asarray(asarray(data, dtype, device="cpu"), device=chosen)
    if origin.stream:
        origin.device.synchronize()  # from here on it is used on our stream, which knows nothing of the caller's
    if tensor.memory.device is not chosen._home:
        tensor = _on_host(tensor)
        tensor = transfer.upload([tensor], chosen)[0]._replace(writable=True) if chosen._home else tensor
    array = Array(tensor, chosen)
    if dtype is None or as_array_dtype(dtype) is array.dtype:
        return array
    converted = empty(array.shape, dtype, device=chosen)
    _assign(converted, array)
    return converted


def _needs_the_cpu(source: Tensor, dtype: DType, device: Device) -> bool:
    """Whether it must be converted before it travels. Python's numbers arrive with 64 bits, which some GPUs lack."""
    return source.memory.device is None and source.dtype is not dtype and not device.target.holds(source.dtype)


def _on_host(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, on the host and with no gaps."""
    low, high = tensor.span
    if tensor.memory.device is None and high - low == tensor.size * tensor.dtype.itemsize == tensor.memory.nbytes:
        return tensor
    dense = runtime.device("cpu")._empty(tensor.shape, tensor.dtype)
    transfer.download(tensor, dense)
    return dense


def contiguous(data: Any) -> Any:
    """The array in row-major order with no gaps; itself, if it is so already. A quantized one is repacked."""
    if isinstance(data, QuantArray):
        encoding = replace(data._tensor.encoding, axis=data.ndim - 1, order=(), settled=False)
        dense = Encoded.allocate(encoding, data.shape, lambda _: data._tensor.memory)
        if encoding == data._tensor.encoding and all(
            _has_strides_of(*each) for each in zip(data._tensor.planes, dense.planes, strict=True)
        ):
            return data
        return QuantArray(repacking.repack(data._tensor, encoding, data.device), data.device)
    if isinstance(data, EncodedArray):
        return data._decoded(data.dtype)
    array = asarray(data)
    tensor = array._tensor
    if _has_strides_of(tensor, tensor._replace(strides=dense_strides(tensor.shape))):
        return array
    result = empty(array.shape, array.dtype, device=array.device)
    _assign(result, array)
    return result


def _has_strides_of(tensor: Tensor, model: Tensor) -> bool:
    return all(
        size == 1 or own == other for size, own, other in zip(tensor.shape, tensor.strides, model.strides, strict=True)
    )


def check_writable(tensor: Tensor, name: str) -> None:
    if not tensor.writable:
        raise OperandValueError(f"{name} is read-only (or misaligned, or not in this machine's byte order)")
    if tensor.may_overlap_itself():
        raise OperandValueError(f"{name} overlaps itself: several of its elements share an address")


def _assign(array: Array, data: Any) -> None:
    check_writable(array._tensor, "the array")
    if isinstance(data, int) and array.dtype.is_integer and array.dtype.round(data) != data:
        raise OperandValueError(f"{data} does not fit in {array.dtype}")
    data = data._decoded(data.dtype) if isinstance(data, EncodedArray) else as_array(data, "the value")
    placement = Placement([array, data], array.device)
    if _needs_the_cpu(placement.tensors[1], array.dtype, array.device):
        placement = Placement([array, asarray(data, array.dtype, device="cpu")], array.device)
    placement.tensors[1].broadcast_to(array.shape, "the value")
    destination, source = placement.bring()
    if source.may_overlap(destination):
        original, source = source, array.device._empty(source.shape, source.dtype, placement.stream)
        copy(original, source, array.device, placement.stream)
    copy(source.broadcast_to(array.shape), destination, array.device, placement.stream)


Array._assign, Array._upload = _assign, asarray
