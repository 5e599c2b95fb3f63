"""The kinds of array that callers bring. No framework is imported here until the caller has imported it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from coopmat import runtime
from coopmat.api.array import Array, BaseArray
from coopmat.dtypes import DType
from coopmat.errors import DeviceError, OperandTypeError, OperandValueError
from coopmat.runtime import Device, Tensor
from coopmat.runtime.transfer import element_type, host_tensor


class Framework(ABC):
    @abstractmethod
    def adopt(self, array: Any) -> Any:
        """The array in place: a `Tensor`, or an `Encoded` for one of ours that is quantized or prepared."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        """Something that `adopt` takes, on the device of `like`."""

    def finish(self, result: Any) -> Any:
        """What the caller gets for something that `empty` made."""
        return result

    def note_write(self, array: Any) -> None:  # noqa: B027
        """Tells the framework that a kernel changes the array, which it may have saved for a gradient."""

    def stream(self, device: Any) -> int:
        """The CUDA stream on which the framework is queueing its work."""
        return 0


class _Ours(Framework):
    def adopt(self, array: BaseArray) -> Any:
        return array._tensor

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Array) -> Array:
        return Array(like.device._empty(shape, dtype), like.device)


class _NumPy(Framework):
    def adopt(self, array: Any) -> Tensor:
        if isinstance(array, np.ma.MaskedArray):
            raise OperandTypeError("a masked array's mask would be ignored; fill it first with `.filled(...)`")
        array = np.asarray(array)
        element_type(array.dtype)
        if not array.flags.aligned or not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
            array.flags.writeable = False  # a write would go to the copy
        return host_tensor(array)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        try:
            return np.empty(shape, dtype.numpy)
        except (MemoryError, ValueError):
            raise DeviceError(f"the host cannot allocate an array of {dtype} with shape {shape}") from None


class _Torch(Framework):
    def adopt(self, array: Any) -> Tensor:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise OperandValueError("this would lose the tensor's gradient; `.detach()` it, or use `torch.no_grad()`")
        reachable = array.is_cpu or (array.is_cuda and not torch.version.hip)
        if not reachable or array.layout != torch.strided or array.is_neg():
            raise OperandValueError(
                f"coopmat takes plain strided tensors on the CPU or CUDA, not this one on {array.device}"
            )
        try:
            shape, strides, address = tuple(array.shape), array.stride(), array.data_ptr()
            backed = 0 in shape or (address and array.untyped_storage().nbytes())
        except RuntimeError:
            backed = False
        if not backed:
            raise OperandValueError("this tensor has no memory of its own (it is a subclass, traced or freed)")
        device = runtime.device(f"cuda:{array.get_device()}") if array.is_cuda else None
        return Tensor.at(device, address, shape, strides, element_type(array.dtype), array)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        torch = sys.modules["torch"]
        name = {"float8_e4m3": "float8_e4m3fn", "bool_": "bool"}.get(dtype.name, dtype.name)
        try:
            return torch.empty(shape, dtype=getattr(torch, name), device=like.device)
        except RuntimeError as error:
            raise DeviceError(f"{like.device} cannot allocate an array of {dtype} with shape {shape}") from error

    def note_write(self, array: Any) -> None:
        if not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)

    def stream(self, device: Any) -> int:
        return int(sys.modules["torch"].cuda.current_stream(device.ordinal).cuda_stream)


class _CuPy(Framework):
    def adopt(self, array: Any) -> Tensor:
        if any(stride % array.itemsize for stride in array.strides):
            raise OperandValueError("a CuPy array's strides must be multiples of its element's size")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        device = runtime.device(f"cuda:{array.device.id}")
        return Tensor.at(device, array.data.ptr, array.shape, strides, element_type(array.dtype), array)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype.numpy)

    def stream(self, device: Any) -> int:
        stream = sys.modules["cupy"].cuda.get_current_stream(device.ordinal)
        device.streams[stream.ptr] = stream
        return int(stream.ptr)


class _Jax(Framework):
    """Its arrays are immutable, so a result is made as one of ours and then handed over."""

    def adopt(self, array: Any) -> Tensor:
        if isinstance(array, Array):
            return array._tensor
        if isinstance(array, sys.modules["jax"].core.Tracer) or len(array.devices()) > 1:
            raise OperandValueError("coopmat takes JAX arrays eagerly and on one device, not traced or sharded")
        if array.device.platform == "cpu":
            return host_tensor(np.asarray(array))._replace(writable=False)
        strides = runtime.tensor.dense_strides(array.shape)
        address = array.block_until_ready().unsafe_buffer_pointer()
        return Tensor.at(self._device(array), address, array.shape, strides, element_type(array.dtype), array, False)

    @staticmethod
    def _device(array: Any) -> Device:
        if array.device.platform not in ("cpu", "gpu"):
            raise OperandValueError(f"coopmat cannot reach an array on {array.device}")
        return runtime.device("cpu" if array.device.platform == "cpu" else f"cuda:{array.device.local_hardware_id}")

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        return Array(self._device(like)._empty(shape, dtype), self._device(like))

    def finish(self, result: Array) -> Any:
        result.device.synchronize()  # JAX may free the inputs as soon as this returns
        return sys.modules["jax"].dlpack.from_dlpack(result)


OURS, NUMPY = _Ours(), _NumPy()
_FOREIGN = (("torch", "Tensor", _Torch()), ("cupy", "ndarray", _CuPy()), ("jax", "Array", _Jax()))


def framework_of(item: object) -> Framework | None:
    """None if it is not an array."""
    if isinstance(item, BaseArray):
        return OURS
    if isinstance(item, np.ndarray):
        return NUMPY
    for module, name, framework in _FOREIGN:
        if isinstance(item, getattr(sys.modules.get(module), name, ())):
            return framework
    return None


def as_array(item: object, name: str) -> Any:
    """An array as it is; nested lists and numbers as a NumPy array."""
    if framework_of(item) is not None:
        return item
    try:
        array = np.asarray(item)
    except (ValueError, TypeError) as error:
        raise OperandTypeError(f"{name} is not an array: {error}") from None
    if array.dtype.kind in "OUS":
        raise OperandTypeError(f"{name} must be an array of numbers, not {type(item).__name__}")
    return array
