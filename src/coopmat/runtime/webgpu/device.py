"""A WebGPU adapter and its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import wgpu

from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.device import Bytes, Device
from coopmat.runtime.origin import Origin
from coopmat.runtime.program import Program
from coopmat.runtime.recording import Step
from coopmat.runtime.tensor import Memory
from coopmat.runtime.webgpu import capabilities, native
from coopmat.runtime.webgpu.program import WebGpuProgram
from coopmat.runtime.webgpu.queue import Queue
from coopmat.worker import wgpu_worker

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}


class WebGpuDevice(Device):
    def __init__(self, number: int, adapter: Any) -> None:
        self.name = f"webgpu:{number}"
        self.description = f"{adapter.info['device']} through {adapter.info['backend_type']}"
        self._versions = f"wgpu {wgpu.__version__}, {adapter.info['vendor']} {adapter.info['description']}"
        with native.reporting(f"open {self.description}"):
            features = [feature for feature in capabilities.FEATURES if feature in adapter.features]
            self._handle = adapter.request_device_sync(required_features=features)
            self.target = capabilities.describe(self._handle, self.name)
            self._queue = Queue(self._handle)

    @property
    def _driver(self) -> str:
        return self._versions

    def _finish(self) -> None:
        self._queue.synchronize()

    def _load(self, origin: Origin) -> Program:
        return WebGpuProgram(self._handle, self._queue, origin)

    @wgpu_worker.runs
    def _allocate(self, nbytes: int, stream: int) -> Memory:
        self._queue.check_process()
        with native.reporting(f"allocate {nbytes:,} bytes on {self}"):
            try:
                buffer = self._handle.create_buffer(size=nbytes, usage=_USAGE)
            except wgpu.GPUError:
                self._finish()  # unfinished work may be all that keeps other buffers alive
                buffer = self._handle.create_buffer(size=nbytes, usage=_USAGE)
        return Memory(self, 0, nbytes, buffer)

    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        self._queue.upload(memory.owner, data)

    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        return self._queue.download(memory.owner, start, stop)

    def _replayer(self, steps: Sequence[Step]) -> Callable[[int], object]:
        prepared = self._queue.prepare([cast(WebGpuProgram, step.program).describe(*step[1:]) for step in steps])
        return lambda stream: self._queue.replay(prepared)

    def _time(self, work: Callable[[int], object]) -> float:
        if "timestamp-query" not in self._handle.features:
            return super()._time(work)
        return self._queue.time(lambda: work(0))


def enumerate_devices() -> list[WebGpuDevice]:
    """Real GPUs first. One that will not open does not hide the others."""
    found: list[WebGpuDevice] = []
    problem = "WebGPU found no adapter; install a Vulkan, Metal or Direct3D 12 driver (or Mesa's lavapipe, on a CPU)"
    with native.quiet():
        for adapter in sorted(native.adapters(), key=lambda each: _RANKS.get(each.info["adapter_type"], 2)):
            try:
                found.append(WebGpuDevice(len(found), adapter))
            except DeviceError as error:
                problem = f"{error}; try a newer driver"
    if not found:
        raise UnavailableError(problem)
    return found
