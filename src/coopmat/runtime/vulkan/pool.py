"""Hands out memory from slabs, since drivers allocate slowly and may allow only 4096 allocations."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from ctypes import byref, c_void_p

from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import OutOfMemoryError, create

# No device asks more alignment of a storage buffer's offset.
_ALIGNMENT = 256
# Small blocks of one size share a slab.
_SLAB_BYTES, _MAX_BLOCKS = 4 << 20, 1024
_USAGE = vk.BUFFER_USAGE_TRANSFER_SRC | vk.BUFFER_USAGE_TRANSFER_DST | vk.BUFFER_USAGE_STORAGE_BUFFER
# Protected, lazily allocated and debugging types have others.
_ORDINARY = vk.MEMORY_DEVICE_LOCAL | vk.MEMORY_HOST_VISIBLE | vk.MEMORY_HOST_COHERENT | vk.MEMORY_HOST_CACHED


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that nearby sizes can reuse each other's memory."""
    step = max(_ALIGNMENT, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // step) * step


class Slab:
    """A buffer and its memory, cut into equal blocks. Work in flight that uses one must hold on to it."""

    def __init__(self, context: Context, block_bytes: int, required: int, preferred: int) -> None:
        commands, device = context.commands, context.handle
        self.block_bytes, self.blocks = block_bytes, max(1, min(_SLAB_BYTES // block_bytes, _MAX_BLOCKS))
        self.nbytes = self.blocks * block_bytes
        self.free = list(reversed(range(0, self.nbytes, block_bytes)))
        self.buffer = context.create(self, "Buffer", vk.BufferCreateInfo(size=self.nbytes, usage=_USAGE))
        needs, offered = vk.MemoryRequirements(), context.adapter.memory
        commands.GetBufferMemoryRequirements(device, self.buffer, byref(needs))
        types = [
            (each.propertyFlags & preferred != preferred, number)
            for number, each in enumerate(offered.memoryTypes[: offered.memoryTypeCount])
            if needs.memoryTypeBits >> number & 1
            and each.propertyFlags & required == required
            and not each.propertyFlags & ~_ORDINARY
            and offered.memoryHeaps[each.heapIndex].size >= needs.size
        ]
        if not types:
            raise OutOfMemoryError("it has no memory heap that large")
        wanted = vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=min(types)[1])
        memory = context.adopt(self, "FreeMemory", create(commands.AllocateMemory, device, wanted))
        commands.BindBufferMemory(device, self.buffer, memory, 0)
        address = c_void_p()
        if required & vk.MEMORY_HOST_VISIBLE:
            commands.MapMemory(device, memory, 0, vk.WHOLE_SIZE, 0, byref(address))
        self.address = address.value or 0


class Block:
    """Part of a slab. It returns to its pool once nothing refers to it."""

    def __init__(self, slab: Slab, offset: int) -> None:
        self.slab, self.offset = slab, offset


class Pool:
    """The caller holds the device's lock."""

    def __init__(self, context: Context, required: int, preferred: int, keeps_bytes: int) -> None:
        self._context, self._properties = context, (required, preferred)
        self._keeps_bytes = keeps_bytes
        # Finalizers run at any time on any thread, so all that they do is append here.
        self._returned: deque[tuple[Slab, int]] = deque()
        self._with_room: dict[int, dict[Slab, None]] = defaultdict(dict)
        # Slabs that are wholly free, oldest first.
        self._idle: dict[Slab, None] = {}
        self.idle_bytes = 0

    def take(self, nbytes: int) -> Block:
        self._collect()
        size = min(
            size_class(nbytes), self._context.adapter.properties["maxMemoryAllocationSize"] // _ALIGNMENT * _ALIGNMENT
        )
        slabs = self._with_room[size]
        slab = next(reversed(slabs)) if slabs else Slab(self._context, size, *self._properties)
        self._mark_busy(slab)
        block = Block(slab, slab.free.pop())
        weakref.finalize(block, self._returned.append, (slab, block.offset)).atexit = False
        slabs[slab] = None
        if not slab.free:
            del slabs[slab]
        self.trim()
        return block

    def trim(self, keeps_bytes: int | None = None) -> None:
        """Lets go of idle slabs. The driver gets each back when the last work that uses it has finished."""
        self._collect()
        while self.idle_bytes > (self._keeps_bytes if keeps_bytes is None else keeps_bytes):
            slab = next(iter(self._idle))
            self._mark_busy(slab)
            del self._with_room[slab.block_bytes][slab]

    def _mark_busy(self, slab: Slab) -> None:
        if slab in self._idle:
            del self._idle[slab]
            self.idle_bytes -= slab.nbytes

    def _collect(self) -> None:
        while self._returned:
            slab, offset = self._returned.popleft()
            slab.free.append(offset)
            self._with_room[slab.block_bytes][slab] = None
            if len(slab.free) == slab.blocks:
                self._idle[slab] = None
                self.idle_bytes += slab.nbytes
