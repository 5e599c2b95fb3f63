"""What every back end's runtime provides."""

from __future__ import annotations

import itertools
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coopmat.dtypes import DType, Number
from coopmat.errors import DeviceError, InvalidConfigError, OperandValueError, UnavailableError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.lang.storage import CHUNK_BYTES
from coopmat.lang.workgroup import MAX_GRID
from coopmat.runtime.origin import Interface, Origin, Scalar
from coopmat.runtime.tensor import Memory, Tensor, dense_strides
from coopmat.targets import Target

Argument = Tensor | Number
Grid = tuple[int, int, int]
Bytes = NDArray[np.uint8]
# Does what `Program.dispatch` would, any number of times and from any thread. It holds addresses and no memory,
# which the caller must keep alive, and `_claim`, each time.
Bound = Callable[[], object]
# Takes the address of each argument's memory (anything, for a number), and a stream.
Binder = Callable[[Sequence[int], int], Bound]

_HOST_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


class Device(ABC):
    """Something that runs kernels. Work on it happens in the order in which it was asked for."""

    # What `coopmat.device` takes to give it back, and what its maker calls it.
    name: str
    description: str
    target: Target
    # Whether its programs have a `binder`.
    _binds = False

    def __repr__(self) -> str:
        return f"<coopmat device {self.name}: {self.description}>"

    def __str__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Device:
        return self

    @abstractmethod
    def synchronize(self) -> None:
        """Waits until all work on the device has finished."""

    @abstractmethod
    def _load(self, origin: Origin) -> Program: ...

    @abstractmethod
    def _allocate(self, nbytes: int, stream: int) -> Memory:
        """At least one byte, of undefined contents. Only CUDA has streams; others ignore them."""

    @abstractmethod
    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        """Fills a new allocation from its start. `data` may be reused once this returns."""

    @abstractmethod
    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        """Those bytes, once all earlier work has finished."""

    @property
    def _home(self) -> Device | None:
        """The `device` of the memory that its kernels use."""
        return self

    @property
    def _stream(self) -> int:
        """Where work goes that no framework has a stream for."""
        return 0

    def _is_capturing(self, stream: int) -> bool:
        """Whether launches on this stream are being recorded for later, rather than run."""
        return False

    def _claim(self, stream: int, memories: Sequence[Memory], code: object = None) -> None:  # noqa: B027
        """Says that `code` is about to use these on that stream."""

    def _time(self, work: Callable[[int], object]) -> float:
        """The device's time in seconds for the launches that `work` makes on the stream that it is given."""
        self.synchronize()
        start = time.perf_counter()
        work(0)
        self.synchronize()
        return time.perf_counter() - start

    def _reserve(self, nbytes: int, stream: int = 0) -> Memory:
        if nbytes > self.target.max_buffer_bytes:
            raise UnavailableError(
                f"a buffer of {nbytes:,} bytes is more than the {self.target.max_buffer_bytes:,} that {self} allows"
            )
        return self._allocate(max(1, -(-nbytes // BUFFER_ALIGNMENT)) * BUFFER_ALIGNMENT, stream)

    def _borrow(self, nbytes: int, stream: int) -> Memory:
        """Scratch for one call, which may `_hand_back` it once its launches are queued."""
        return self._reserve(nbytes, stream)

    def _hand_back(self, memory: Memory) -> None:  # noqa: B027
        pass

    def _empty(self, shape: tuple[int, ...], dtype: DType, stream: int = 0) -> Tensor:
        return Tensor(self._reserve(math.prod(shape) * dtype.itemsize, stream), 0, shape, dense_strides(shape), dtype)


def check_host_room(nbytes: int) -> None:
    """A system may grant more than it has, and then kill the process that writes to it."""
    if nbytes > _HOST_BYTES:
        raise DeviceError(f"the host cannot allocate {nbytes:,} bytes; it has {_HOST_BYTES:,} in all")


class HostDevice(Device):
    """A device that works in the host's memory, and has finished when a launch returns."""

    def synchronize(self) -> None:
        pass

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


class Program(ABC):
    """A kernel, ready to run on one device. Any thread may launch it."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface

    def launch(self, arguments: Sequence[Argument], grid: Grid, stream: int = 0) -> None:
        """Runs it on arguments of the types that it was traced for."""
        for scalars, piece in self.prepare(arguments, grid):
            self.dispatch(arguments, scalars, piece, stream)

    def prepare(self, arguments: Sequence[Argument], grid: Grid) -> list[tuple[list[Number], Grid]]:
        """Checks a launch, and gives the scalars and grid of each piece of it. Addresses play no part."""
        self._check(arguments)
        if min(grid) < 0 or max(grid) > MAX_GRID or grid[0] % self.interface.cluster:
            raise InvalidConfigError(
                f"grid {grid} must have sizes from 0 to {MAX_GRID:,}, the first a multiple of the cluster's"
            )
        limits, pieces = self.interface.max_grid, []
        for first in itertools.product(*(range(0, size, limit) for size, limit in zip(grid, limits, strict=True))):
            x, y, z = (min(limit, size - start) for size, limit, start in zip(grid, limits, first, strict=True))
            pieces.append(([_scalar(each, arguments, grid, first) for each in self.interface.scalars], (x, y, z)))
        return pieces

    def _check(self, arguments: Sequence[Argument]) -> None:
        names = self.interface.argument_names
        for number in self.interface.written:
            if not self.tensor(arguments, number).writable:
                raise OperandValueError(f"`{names[number]}` is read-only, and the kernel writes it")
        for each in self.interface.maps:
            tensor = self.tensor(arguments, each.argument)
            if each.is_stored and tensor.shape[each.axes[0]] * tensor.dtype.itemsize % CHUNK_BYTES:
                raise OperandValueError(
                    f"TMA stores {CHUNK_BYTES} bytes at a time, so it would write past the rows of "
                    f"`{names[each.argument]}`, which are {tensor.shape[each.axes[0]]} elements of {tensor.dtype} long"
                )

    @staticmethod
    def tensor(arguments: Sequence[Argument], number: int) -> Tensor:
        tensor = arguments[number]
        assert isinstance(tensor, Tensor)
        return tensor

    @abstractmethod
    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        """Runs a grid that is within the target's limits. `scalars` are the values of `interface.scalars`."""

    def binder(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid) -> Binder:
        """For launches like this one, whatever the addresses of their memories."""
        raise NotImplementedError


def addresses_of(arguments: Sequence[Argument]) -> list[int]:
    return [each.memory.address if isinstance(each, Tensor) else 0 for each in arguments]


def _scalar(parameter: Scalar, arguments: Sequence[Argument], grid: Grid, first: Sequence[int]) -> Number:
    source, axis = parameter.source, parameter.axis
    if parameter.argument < 0:
        return (grid if source == "grid" else first)[axis]
    argument = arguments[parameter.argument]
    if not isinstance(argument, Tensor):
        return parameter.dtype.round(argument)
    if source == "size":
        return argument.shape[axis]
    if not argument.size:
        return 0
    return argument.offset if source == "offset" else argument.strides[axis] if argument.shape[axis] > 1 else 0
