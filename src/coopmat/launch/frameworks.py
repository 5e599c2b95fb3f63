"""The kinds of array that callers bring. No framework is imported here until the caller has imported it."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from coopmat import runtime
from coopmat.dtypes import DType
from coopmat.errors import CoopmatError, DeviceError, OperandTypeError, OperandValueError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.launch import dlpack
from coopmat.launch.arrays import DeviceArray, Sketch
from coopmat.runtime import Device, Tensor, recording
from coopmat.runtime.host import as_ndarray, check_host_room, host_bytes
from coopmat.runtime.transfer import element_type, host_tensor

# Gives the places of some arrays if they have the layouts that it knows, alignment aside; or else None.
Recognizer = Callable[[Sequence[Any]], list[object] | None]


class Framework(ABC):
    name: str

    @abstractmethod
    def adopt(self, array: Any) -> Any:
        """The array in place: a `Tensor`, or an `Encoded` for one of ours that is quantized or prepared."""

    @abstractmethod
    def sketch(self, array: Any) -> Sketch:
        """Its layout and its place, found far more quickly than `adopt` would find them.

        The layout must cover all that `adopt` looks at but the address: two arrays that agree in it get tensors that
        differ only in their memory. For an array that `adopt` refuses, this may raise anything.
        """

    def address(self, array: Any) -> object:
        """The place in its sketch."""
        return self.sketch(array)[1]

    def can_be_table(self, array: Any) -> bool:
        """Whether Python can read its elements cheaply, as a kernel may have it do while it is traced."""
        return False

    def as_table(self, array: Any) -> Any:
        """The same elements in an array that cannot be written."""
        raise NotImplementedError

    def is_copied(self, array: Any, tensor: Tensor) -> bool:
        """Whether `adopt` gave a copy of it, which would miss later changes."""
        return tensor.address != self.address(array)

    def recognizer(self, arrays: Sequence[Any]) -> Recognizer | None:
        """For several arrays at once, if the framework can do that faster than they can be sketched."""
        return None

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Callable[[], Any]:
        """Makes arrays that `adopt` takes, on the device of `like`. It does not hold `like`."""

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        device = self.adopt(like).memory.device
        if device is None:
            check_host_room(math.prod(shape) * dtype.itemsize)
        try:
            return self.allocator(shape, dtype, like)()
        except CoopmatError:
            raise
        except (MemoryError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            where = f"{self.name} cannot allocate an array of {dtype} with shape {shape} on {device or 'the host'}"
            raise DeviceError(f"{where}: {error}") from None

    def finish(self, result: Any, like: Any) -> Any:
        """What the caller gets for something that `empty` made."""
        return result

    def note_write(self, array: Any) -> None:  # noqa: B027
        """Tells the framework that a kernel changes the array, which it may have saved for a gradient."""

    def stream_finder(self, device: Any) -> Callable[[], int] | None:
        """Gives the CUDA stream on which the framework is queueing this thread's work, if it has such a thing."""
        return None


class _Ours(Framework):
    name = "coopmat"

    def adopt(self, array: DeviceArray) -> Any:
        return array._tensor

    def sketch(self, array: DeviceArray) -> Sketch:
        return array._sketch

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: DeviceArray) -> Callable[[], DeviceArray]:
        kind, device = type(like), like._device
        return lambda: kind(device._empty(shape, dtype), device)


class _NumPy(Framework):
    name = "NumPy"

    def adopt(self, array: Any) -> Tensor:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise OperandTypeError("a masked array's mask would be ignored; fill it first with `.filled(...)`")
        array = np.asarray(array)
        element_type(array.dtype)
        if not array.flags.aligned or not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
            array.flags.writeable = False  # a write would go to the copy
        return host_tensor(array)

    def can_be_table(self, array: Any) -> bool:
        return True

    def as_table(self, array: Any) -> Any:
        (view := array.view()).flags.writeable = False
        return view

    def sketch(self, array: Any) -> Sketch:
        address = array.ctypes.data
        layout = type(array), array.shape, array.strides, array.dtype, address % BUFFER_ALIGNMENT, array.flags.writeable
        return (layout if array.ndim > 1 else (layout, array.dtype.num)), address

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Callable[[], Any]:
        # `long` and `long long` are equal types, whose scalars are of different classes.
        own = getattr(like, "dtype", None)
        return functools.partial(np.empty, shape, own if own is not None and own == dtype.numpy else dtype.numpy)

    def finish(self, result: Any, like: Any) -> Any:
        if not result.ndim:
            recording.refuse("give a NumPy scalar")
        return result if result.ndim else result[()]


class _Torch(Framework):
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch, self._forward = torch, torch.autograd.forward_ad
        self.note_write = torch.autograd.graph.increment_version  # type: ignore[method-assign]
        self.address = torch.Tensor.data_ptr  # type: ignore[method-assign]

    def _has_derivative(self, array: Any) -> bool:
        if array.requires_grad and self._torch.is_grad_enabled():
            return True
        return self._forward._current_level >= 0 and self._forward.unpack_dual(array).tangent is not None

    def adopt(self, array: Any) -> Tensor:
        torch = self._torch
        if self._has_derivative(array):
            raise OperandValueError(
                "this would lose the tensor's gradient; use `coopmat.torch`, `.detach()` or `torch.no_grad()`"
            )
        if not (array.is_cpu or (array.is_cuda and not torch.version.hip)):
            where = f"{array.device} (ROCm)" if array.is_cuda else array.device
            raise OperandValueError(f"coopmat cannot reach a tensor on {where}; move it to the CPU or an NVIDIA GPU")
        if array.layout != torch.strided or array.is_nested or array.is_neg():
            raise OperandValueError("coopmat takes plain strided tensors, not sparse, nested or lazily negated ones")
        if torch._C._is_tracing():
            raise OperandValueError("`torch.jit.trace` would not record this call; use `coopmat.torch`")
        try:
            shape, strides, address = tuple(array.shape), array.stride(), self.address(array)
            backed = 0 in shape or (address and array.untyped_storage().nbytes())
        except RuntimeError:
            backed = False
        if not backed:
            raise OperandValueError("this tensor has no memory of its own (it is a subclass, traced or freed)")
        device = _gpu(array.get_device()) if array.is_cuda else None
        dtype = element_type(array.dtype)
        assert isinstance(address, int)
        if address % dtype.itemsize:  # as in a mapped checkpoint. A write would go to the copy.
            copy = self._aligned_copy(array)
            return Tensor.at(device, copy.data_ptr(), shape, strides, dtype, copy, writable=False)
        return Tensor.at(device, address, shape, strides, dtype, array)

    def _aligned_copy(self, array: Any) -> Any:
        """The bytes that it spans. They are copied as bytes, since a GPU faults on a misaligned element."""
        itemsize, axes = array.element_size(), zip(array.shape, array.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in axes) if array.numel() else 0
        data = self._torch.empty(0, dtype=self._torch.uint8, device=array.device)
        return data.set_(array.untyped_storage(), array.storage_offset() * itemsize, (count * itemsize,)).clone()

    def can_be_table(self, array: Any) -> bool:
        return bool(array.is_cpu and not self._torch.is_inference_mode_enabled())

    def as_table(self, array: Any) -> Any:
        with self._torch.inference_mode():  # outside of which such a tensor refuses writes
            return array.clone()

    def sketch(self, array: Any) -> Sketch:
        address = array.data_ptr()
        refused = array.is_neg() or (
            (array.requires_grad or self._forward._current_level >= 0) and self._has_derivative(array)
        )
        layout = array.shape, array.stride(), array.dtype, array.get_device(), address % BUFFER_ALIGNMENT, refused
        return layout, address

    def recognizer(self, arrays: Sequence[Any]) -> Recognizer | None:
        # What `torch.compile` checks its inputs with: class, type, device, flags, shape and strides.
        try:
            guards = self._torch._C._dynamo.guards.TensorGuards(
                *arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        except (AttributeError, TypeError):  # it is private, and only saves time
            return None
        check, count, forward, address = guards.check, len(arrays), self._forward, self.address
        # Whether a gradient would be lost. `bool()` is the quickest call that gives False.
        is_recorded = self._torch.is_grad_enabled if any(each.requires_grad for each in arrays) else bool

        def recognize(given: Sequence[Any]) -> list[object] | None:
            if len(given) != count or not check(*given) or forward._current_level >= 0 or is_recorded():
                return None
            return [*map(address, given)]

        # A subclass may have no address to give.
        return recognize if {*map(type, arrays)} <= {self._torch.Tensor, self._torch.nn.Parameter} else None

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Callable[[], Any]:
        name = {"float8_e4m3": "float8_e4m3fn", "bool_": "bool"}.get(dtype.name, dtype.name)
        # Of all the ways to ask PyTorch for a tensor, this takes it the least time to read.
        model = self._torch.empty(0, dtype=getattr(self._torch, name), device=like.device)
        return functools.partial(model.new_empty, *(shape or [()]))

    def stream_finder(self, device: Any) -> Callable[[], int] | None:
        if not self._torch.cuda.is_initialized():
            return None
        # `torch.cuda.current_stream` takes longer than a launch does.
        return functools.partial(self._torch._C._cuda_getCurrentRawStream, device._ordinal)


class _CuPy(Framework):
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def adopt(self, array: Any) -> Tensor:
        if self._cupy.cuda.runtime.is_hip:
            raise OperandValueError(f"coopmat cannot reach an array on {array.device} (ROCm); move it to the CPU")
        if any(stride % array.itemsize for stride in array.strides):
            raise OperandValueError("a CuPy array's strides must be multiples of its element's size")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor.at(_gpu(array.device.id), array.data.ptr, array.shape, strides, element_type(array.dtype), array)

    def sketch(self, array: Any) -> Sketch:
        data = array.data
        return (self, array.shape, array.strides, array.dtype, data.device_id, data.ptr % BUFFER_ALIGNMENT), data.ptr

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Callable[[], Any]:
        ordinal = like.device.id

        def allocate() -> Any:
            with self._cupy.cuda.Device(ordinal):
                return self._cupy.empty(shape, dtype.numpy)

        return allocate

    def stream_finder(self, device: Any) -> Callable[[], int]:
        def find() -> int:
            stream = self._cupy.cuda.get_current_stream(device._ordinal)
            if handle := int(stream.ptr):
                device._streams[handle] = stream
            return handle

        return find


class _ForJax(DeviceArray):
    """A result that JAX will take over."""

    _tensor: Tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._tensor)

    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None, **_: object) -> Any:
        return dlpack.export(self._tensor, stream, max_version)


class _Jax(Framework):
    """Its arrays are immutable, so a result is made as one of ours and then handed over. Its streams are hidden."""

    name = "JAX"

    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def adopt(self, array: Any) -> Tensor:
        if isinstance(array, _ForJax):
            return array._tensor
        if isinstance(array, self._jax.core.Tracer):
            raise OperandValueError("coopmat takes JAX arrays eagerly, not under `jit`, `grad` or `vmap`")
        if array.is_deleted() or len(array.devices()) > 1:
            raise OperandValueError("this JAX array has been deleted or donated, or is on several devices")
        device, dtype = self._device(array), element_type(array.dtype)
        if device._home is None:
            return host_tensor(np.asarray(array))._replace(writable=False)
        order = array.format.layout.major_to_minor
        steps = runtime.tensor.dense_strides([array.shape[axis] for axis in order])
        strides = tuple(steps[order.index(axis)] for axis in range(array.ndim))
        address = array.block_until_ready().unsafe_buffer_pointer()
        tensor = Tensor.at(device, address, array.shape, strides, dtype, array, False)
        weakref.finalize(tensor.memory, _give_back, device, array).atexit = False
        return tensor

    def sketch(self, array: Any) -> Sketch:
        raise NotImplementedError  # a call waits for the device, so there is little to gain

    def is_copied(self, array: Any, tensor: Tensor) -> bool:
        return False  # it never changes

    @staticmethod
    def _device(array: Any) -> Device:
        (device,) = array.devices()
        if device.platform == "cpu":
            return runtime.device("cpu")
        if "cuda" not in device.client.platform_version.lower():
            raise OperandValueError(f"coopmat cannot reach an array on {device}; move it to the CPU or an NVIDIA GPU")
        return _gpu(device.local_hardware_id)

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Callable[[], Any]:
        if self._jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
            raise OperandTypeError(f"JAX would narrow a result of {dtype}; set `jax_enable_x64`, or pass `out_dtype`")
        device = self._device(like)
        return lambda: _ForJax(device._empty(shape, dtype), device)

    def finish(self, result: _ForJax, like: Any) -> Any:
        (device,) = like.devices()
        if result._device._home is None:
            return self._jax.device_put(as_ndarray(result._tensor, host_bytes(result._tensor.memory)), device)
        # JAX lets go of memory once its last use is queued, on a stream that we cannot wait for. So it gets a copy.
        result._device.synchronize()
        return self._jax.device_put(self._jax.dlpack.from_dlpack(result), device, may_alias=False).block_until_ready()


def _give_back(device: Device, array: object) -> None:
    """JAX may reuse an array's memory as soon as nothing refers to it."""
    device._finish()


@functools.lru_cache(maxsize=64)
def _gpu(ordinal: int) -> Device:
    return runtime.device(f"cuda:{ordinal}")


OURS, NUMPY = _Ours(), _NumPy()
_FOREIGN = {"torch": ("Tensor", _Torch), "cupy": ("ndarray", _CuPy), "jax": ("Array", _Jax)}
_opened: dict[str, tuple[type, Framework]] = {}


def imported() -> Iterator[tuple[type, Framework]]:
    """The other frameworks that this process has loaded, with the classes of their arrays."""
    for name, (kind, open_framework) in _FOREIGN.items():
        if name not in _opened:
            module = sys.modules.get(name)
            if not hasattr(module, kind) or getattr(module.__spec__, "_initializing", False):  # type: ignore[union-attr]
                continue
            _opened.setdefault(name, (getattr(module, kind), open_framework(module)))
        yield _opened[name]


def framework_of(item: object) -> Framework | None:
    """None if it is not an array."""
    if isinstance(item, np.ndarray):
        return NUMPY
    if isinstance(item, DeviceArray):
        return OURS
    return next((framework for kind, framework in imported() if isinstance(item, kind)), None)


def as_array(item: object, name: str) -> Any:
    """An array as it is; nested lists and numbers as a NumPy array."""
    if framework_of(item) is not None:
        return item
    try:
        array = np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OperandTypeError(f"{name} is not an array: {error}") from None
    if array.dtype.kind in "OUS":
        raise OperandTypeError(f"{name} must be an array of numbers, not {type(item).__name__}")
    return array
