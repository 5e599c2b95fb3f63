"""The host's own memory, and the devices that work in it."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coopmat.errors import DeviceError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.runtime import recording
from coopmat.runtime.device import Bytes, Device
from coopmat.runtime.tensor import Memory, Tensor

_HOST_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def check_host_room(nbytes: int) -> None:
    """A system may grant more than it has, and then kill the process that writes to it."""
    if nbytes > _HOST_BYTES:
        raise DeviceError(f"the host cannot allocate {nbytes:,} bytes; it has {_HOST_BYTES:,} in all")


class HostDevice(Device):
    """A device that works in the host's memory, and has finished when a launch returns."""

    @property
    def _home(self) -> None:
        return None

    def _allocate(self, nbytes: int, stream: int) -> Memory:
        line = 64
        check_host_room(nbytes)
        try:
            owner = np.empty(nbytes + line, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(f"the host cannot allocate {nbytes:,} bytes") from None
        return Memory(None, -(-owner.ctypes.data // line) * line, nbytes, owner)

    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        host_bytes(memory)[: data.size] = data

    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        return host_bytes(memory)[start:stop]


class _Exposed:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.nbytes,),
            "data": (memory.address or BUFFER_ALIGNMENT, False),
        }


def host_bytes(memory: Memory) -> Bytes:
    """The memory as an array that keeps it alive. Only the host's own may be read through it."""
    recording.refuse("read an array's contents, or bring a host array to a GPU,")
    return np.asarray(_Exposed(memory))


def as_ndarray(tensor: Tensor, data: Bytes, start: int = 0, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """The tensor's elements within `data`, which holds its memory from byte `start` on."""
    itemsize, dtype = tensor.dtype.itemsize, dtype or tensor.dtype.numpy
    if not tensor.size:
        return np.empty(tensor.shape, dtype)
    strides = [
        stride * itemsize if size > 1 else itemsize for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    return np.ndarray(tensor.shape, dtype, data, tensor.offset * itemsize - start, strides)
