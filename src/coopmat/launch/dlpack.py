"""Hands arrays to other libraries."""

from __future__ import annotations

import ctypes
from typing import Any

from coopmat import dtypes
from coopmat.runtime import Tensor
from coopmat.runtime.transfer import raw_elements

_CPU, _CUDA = 1, 2
HOST = _CPU, 0
_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}
_TYPE_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3: 10, dtypes.float8_e5m2: 12}
# In DLManagedTensorVersioned the tensor follows a version, a context, a deleter and flags.
_VERSIONED_HEADER_BYTES, _FLAGS_OFFSET, _IS_COPIED = 32, 24, 0x2


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def can_share(tensor: Tensor) -> bool:
    device = tensor.memory.device
    return device is None or device.target.language == "cuda"


def device_of(tensor: Tensor) -> tuple[int, int]:
    device: Any = tensor.memory.device
    if not can_share(tensor):
        raise BufferError(f"an array on {device} cannot be shared through DLPack; `numpy()` copies it to the host")
    return HOST if device is None else (_CUDA, device._ordinal)


def export(tensor: Tensor, stream: int | None, max_version: tuple[int, int] | None, *, is_copy: bool = False) -> Any:
    """A capsule that NumPy builds and will free, with the device and element type corrected."""
    device: Any = tensor.memory.device
    device_type, device_id = device_of(tensor)
    if any(stride < 0 < size - 1 for stride, size in zip(tensor.strides, tensor.shape, strict=True)):
        raise BufferError("a reversed view ends the process in some consumers; export `coopmat.contiguous` of it")
    if device is not None and stream != -1:
        device._claim(stream or 0, [tensor.memory])
    array = raw_elements(tensor)  # never read, so its address may be the GPU's
    array.flags.writeable = tensor.writable
    capsule = array.__dlpack__(max_version=max_version)
    api = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    start, is_versioned = get_pointer(capsule, name), name.endswith(b"versioned")
    if is_copy and is_versioned:
        ctypes.c_uint64.from_address(start + _FLAGS_OFFSET).value |= _IS_COPIED
    head = _TensorHead.from_address(start + (_VERSIONED_HEADER_BYTES if is_versioned else 0))
    head.device_type, head.device_id = device_type, device_id
    head.type_code = _TYPE_CODES.get(tensor.dtype, _KIND_CODES[tensor.dtype.kind])
    if not tensor.size:
        head.data = None
    return capsule
