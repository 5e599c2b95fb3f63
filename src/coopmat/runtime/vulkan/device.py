"""A Vulkan device and its memory."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

import numpy as np

from coopmat.errors import DeviceError
from coopmat.runtime.device import Bytes, Device
from coopmat.runtime.origin import Origin
from coopmat.runtime.program import Program
from coopmat.runtime.tensor import Memory
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.adapter import Adapter
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import OutOfMemoryError
from coopmat.runtime.vulkan.pool import Block, Pool
from coopmat.runtime.vulkan.program import VulkanProgram
from coopmat.runtime.vulkan.queue import Batch, Queue

# This much can travel within a command buffer. More goes through staging memory, a piece at a time.
INLINE_BYTES, PIECE_BYTES = 65536, 16 << 20
# How much freed memory is kept for the next call, at most.
_KEEPS_BYTES = 1 << 30


class Engine:
    """All that is made when a device is first used, and guarded by its lock."""

    def __init__(self, adapter: Adapter) -> None:
        self.context = context = Context(adapter)
        self.queue = Queue(context)
        heaps = adapter.memory.memoryHeaps[: adapter.memory.memoryHeapCount]
        largest = max(heap.size for heap in heaps if heap.flags & vk.MEMORY_DEVICE_LOCAL)
        self.pool = Pool(context, vk.MEMORY_DEVICE_LOCAL, 0, min(_KEEPS_BYTES, largest // 8))
        visible = vk.MEMORY_HOST_VISIBLE | vk.MEMORY_HOST_COHERENT
        self.staging = Pool(context, visible, vk.MEMORY_HOST_CACHED, 6 * PIECE_BYTES)

    def allocate(self, nbytes: int) -> Block:
        """Commands run in order, so a block can be reused while work on its old contents is still in flight."""
        with contextlib.suppress(OutOfMemoryError):
            return self.pool.take(nbytes)
        self.queue.finish()
        self.pool.trim(0)
        return self.pool.take(nbytes)

    def write_inline(self, block: Block, data: bytes) -> None:
        data = data.ljust(-(-len(data) // 4) * 4, b"\0")
        batch = self.queue.record(block.slab)
        self.context.commands.CmdUpdateBuffer(batch.buffer, block.slab.buffer, block.offset, len(data), data)

    def write(self, block: Block, data: Bytes) -> None:
        for start in range(0, data.size, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            staged = self.staging.take(piece.size)
            ctypes.memmove(staged.slab.address + staged.offset, piece.ctypes.data, piece.size)
            self._copy(staged, 0, block, start, piece.size).retained.append(staged)
            self.queue.submit()

    def read(self, block: Block, first: int, data: Bytes) -> None:
        for start in range(0, data.size, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            staged = self.staging.take(piece.size)
            batch = self._copy(block, first + start, staged, 0, piece.size)
            batch.retained.append(staged)
            self.queue.show_to_host(batch)
            self.queue.finish()
            ctypes.memmove(piece.ctypes.data, staged.slab.address + staged.offset, piece.size)

    def _copy(self, source: Block, source_start: int, destination: Block, start: int, nbytes: int) -> Batch:
        batch = self.queue.record(source.slab, destination.slab)
        region = ctypes.byref(vk.BufferCopy(source.offset + source_start, destination.offset + start, nbytes))
        self.context.commands.CmdCopyBuffer(batch.buffer, source.slab.buffer, destination.slab.buffer, 1, region)
        return batch


class VulkanDevice(Device):
    def __init__(self, ordinal: int, adapter: Adapter) -> None:
        self.name = f"vulkan:{ordinal}"
        self.description = adapter.description
        self.target = adapter.target(self.name)
        self._adapter = adapter
        self._lock = threading.RLock()
        self._engine: Engine | None = None

    @contextlib.contextmanager
    def _locked_engine(self) -> Iterator[Engine]:
        self._adapter.instance.check_process()  # first, since a child may have inherited the lock held
        with self._lock:
            if self._engine is None:
                self._engine = Engine(self._adapter)
                atexit.register(self._settle)
            yield self._engine

    def _settle(self) -> None:
        """A driver's threads must not be running kernels while the process unloads it."""
        with contextlib.suppress(DeviceError):
            self.synchronize()

    def synchronize(self) -> None:
        with self._locked_engine() as engine:
            engine.queue.finish()
            engine.pool.trim()

    def _load(self, origin: Origin) -> Program:
        return VulkanProgram(self, origin)

    def _allocate(self, nbytes: int, stream: int) -> Memory:
        with self._locked_engine() as engine:
            try:
                return Memory(self, 0, nbytes, engine.allocate(nbytes))
            except OutOfMemoryError as error:
                raise DeviceError(f"{self} cannot allocate {nbytes:,} bytes: {error}") from None

    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        with self._locked_engine() as engine:
            if data.size > INLINE_BYTES:
                engine.write(memory.owner, np.ascontiguousarray(data))
            elif data.size:
                engine.write_inline(memory.owner, data.tobytes())

    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        with self._locked_engine() as engine:
            engine.read(memory.owner, start, data)
        return data

    def _time(self, work: Callable[[int], object]) -> float:
        if not self._adapter.timestamp_bits:
            return super()._time(work)
        with self._locked_engine() as engine:
            return engine.queue.time(lambda: work(0))
