"""An NVIDIA GPU and its memory."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from coopmat import codegen, ir
from coopmat.errors import DeviceError
from coopmat.runtime.cuda.driver import Context, api, check
from coopmat.runtime.cuda.program import CudaProgram
from coopmat.runtime.device import Bytes, Device, Program
from coopmat.runtime.tensor import Memory
from coopmat.targets import as_target, nvidia

# How much freed memory our pool keeps for the next call, rather than returning it to the system.
_POOL_KEEPS_BYTES = 1 << 30


class Allocation:
    """Memory of our own. It is freed in the order of the stream that last used it."""

    def __init__(self, address: int, stream: int, keeper: object, captured: bool) -> None:
        self.address = address
        self.stream = stream
        # Whatever keeps that stream from being destroyed.
        self.keeper = keeper
        # If so, it was allocated within a graph, and the graph frees it.
        self.captured = captured


class CudaDevice(Device):
    def __init__(self, ordinal: int, architecture: str) -> None:
        self.ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        self._handle = check(api.cuDeviceGet(ordinal))
        self.description = check(api.cuDeviceGetName(128, self._handle)).split(b"\0")[0].decode()
        self.target = as_target(architecture).replace(
            processors=_attribute(self._handle, "MULTIPROCESSOR_COUNT"),
            max_shared_bytes=_attribute(self._handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            max_buffer_bytes=check(api.cuDeviceTotalMem(self._handle)),
        )
        self.context = Context(self._handle)
        self._held_by_graphs: set[object] = set()
        self._timing = threading.local()
        # A framework whose streams die with their objects puts them here, by handle.
        self.streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Allocations that were dropped while their stream was being captured.
        self._unfreed: list[Allocation] = []

    def synchronize(self) -> None:
        with self.context:
            check(api.cuCtxSynchronize())

    def _load(self, kernel: ir.Kernel) -> Program:
        return CudaProgram(self, codegen.generate(kernel))

    @cached_property
    def _pool(self) -> Any:
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = check(api.cuMemPoolCreate(properties))
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(api.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(_POOL_KEEPS_BYTES)))
        return pool

    def _allocate(self, nbytes: int, stream: int) -> Memory:
        for _ in range(len(self._unfreed)):
            with contextlib.suppress(IndexError):  # another thread took it
                self._free(self._unfreed.pop(0))
        with self.context:
            try:
                address = int(check(api.cuMemAllocFromPoolAsync(nbytes, self._pool, stream)))
            except DeviceError as error:
                raise DeviceError(f"{self} cannot allocate {nbytes:,} bytes: {error}") from None
            memory = Memory(
                self, address, nbytes, Allocation(address, stream, self.streams.get(stream), self._is_capturing(stream))
            )
        weakref.finalize(memory, self._free, memory.owner).atexit = False
        return memory

    def _free(self, allocation: Allocation) -> None:
        if self.context.usable:
            with self.context:
                # A result that outlives its capture belongs to the graph, which may be replayed at any time.
                if allocation.captured == self._is_capturing(allocation.stream):
                    api.cuMemFreeAsync(allocation.address, allocation.stream)
                elif not allocation.captured:
                    self._unfreed.append(allocation)

    @property
    def _stream(self) -> int:
        return getattr(self._timing, "stream", 0)

    def _is_capturing(self, stream: int) -> bool:
        return bool(stream) and bool(api.cuStreamIsCapturing(stream)[1])

    def claim(self, stream: int, memories: list[Memory], program: object = None) -> None:
        """Orders `stream` after whatever last used these. A graph under capture keeps them for good instead."""
        allocations = [memory for memory in memories if isinstance(memory.owner, Allocation)]
        if self._is_capturing(stream):
            held = self._timing.held if stream == self._stream else self._held_by_graphs
            held.update([program, *(each for each in allocations if not each.owner.captured)])
            return
        for memory in allocations:
            if memory.owner.stream != stream and not memory.owner.captured:
                self.order(memory.owner.stream, stream)
                memory.owner.stream, memory.owner.keeper = stream, self.streams.get(stream)

    @staticmethod
    def order(earlier: int, later: int) -> None:
        event = check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(api.cuEventRecord(event, earlier))
        check(api.cuStreamWaitEvent(later, event, 0))
        check(api.cuEventDestroy(event))

    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        with self.context:
            if self._is_capturing(stream):
                raise DeviceError(
                    "a host array cannot be used while a CUDA graph is captured; move it to the GPU first"
                )
            check(api.cuMemcpyHtoDAsync(memory.address, data.ctypes.data, data.nbytes, stream))
            check(api.cuStreamSynchronize(stream))

    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        with self.context:
            self.claim(stream, [memory])
            check(api.cuMemcpyDtoHAsync(data.ctypes.data, memory.address + start, data.nbytes, stream))
            check(api.cuStreamSynchronize(stream))
        return data

    def _time(self, work: Callable[[int], object]) -> float:
        """Replays the launches as a graph, so that the host's speed does not count."""
        self.synchronize()
        with self.context:
            stream = check(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
            start, stop = (check(api.cuEventCreate(0)) for _ in range(2))
            check(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._timing.stream, self._timing.held = int(stream), set()
                work(int(stream))
            finally:
                self._timing.stream = 0
                graph = check(api.cuStreamEndCapture(stream))
            executable = check(api.cuGraphInstantiate(graph, 0))
            check(api.cuGraphLaunch(executable, stream))  # the first replay also uploads the graph
            check(api.cuEventRecord(start, stream))
            check(api.cuGraphLaunch(executable, stream))
            check(api.cuEventRecord(stop, stream))
            check(api.cuEventSynchronize(stop))
            milliseconds: float = check(api.cuEventElapsedTime(start, stop))
            api.cuGraphExecDestroy(executable), api.cuGraphDestroy(graph), api.cuStreamDestroy(stream)
            api.cuEventDestroy(start), api.cuEventDestroy(stop)
            self._timing.held = set()
        return milliseconds / 1000


def _attribute(device: Any, name: str) -> int:
    return int(check(api.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))


def enumerate_devices() -> list[CudaDevice]:
    check(api.cuInit(0))
    found = []
    for ordinal in range(check(api.cuDeviceGetCount())):
        handle = check(api.cuDeviceGet(ordinal))
        major, minor = (_attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        # A cubin runs on any later GPU of its own major version.
        names = [f"sm_{major}{minor}a", *(f"sm_{major}{earlier}" for earlier in range(minor, -1, -1))]
        if architecture := next((name for name in names if name in nvidia.ARCHITECTURES), None):
            found.append(CudaDevice(ordinal, architecture))
    return found
