"""Hands out memory from slabs, since drivers allocate slowly and may allow only 4096 allocations."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from ctypes import byref, c_void_p

from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import OutOfMemoryError

# No device asks more alignment of a storage buffer's offset.
_ALIGNMENT = 256
# Small blocks of one size share a slab.
_SLAB_BYTES, _MAX_BLOCKS = 4 << 20, 1024
_USAGE = vk.BUFFER_USAGE_TRANSFER_SRC | vk.BUFFER_USAGE_TRANSFER_DST | vk.BUFFER_USAGE_STORAGE_BUFFER
# A memory type with any other flag is protected, lazily allocated or for debugging, and is passed over.
_ORDINARY = vk.MEMORY_DEVICE_LOCAL | vk.MEMORY_HOST_VISIBLE | vk.MEMORY_HOST_COHERENT | vk.MEMORY_HOST_CACHED


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that nearby sizes can reuse each other's memory."""
    step = max(_ALIGNMENT, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // step) * step


class Slab:
    """A buffer and its memory, cut into equal blocks. Work in flight that uses one must hold on to it."""

    def __init__(self, context: Context, block_bytes: int, required: int, preferred: int) -> None:
        commands, device = context.commands, context.handle
        self.context = context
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
        memory = context.own(self, "AllocateMemory", "FreeMemory", byref(wanted))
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
        # Where each block that has been taken lies. All the rest can be worked out from this.
        self._taken: dict[weakref.ref[Block], tuple[Slab, int]] = {}
        # Blocks die at any time on any thread, so all that they do is append here.
        self._returned: deque[weakref.ref[Block]] = deque()
        self._recount()

    def _recount(self) -> None:
        """Lets go of every idle slab, and works out which blocks of the others are free."""
        self._with_room: dict[int, dict[Slab, None]] = defaultdict(dict)
        # Slabs that are wholly free, oldest first.
        self._idle: dict[Slab, None] = {}
        self.idle_bytes = 0
        offsets = defaultdict(set)
        for slab, offset in self._taken.values():
            offsets[slab].add(offset)
        for slab, taken in offsets.items():
            slab.free = [each for each in reversed(range(0, slab.nbytes, slab.block_bytes)) if each not in taken]
            if slab.free:
                self._with_room[slab.block_bytes][slab] = None
        # True while the counts are being changed, and so after an exception has cut that short.
        self._is_changing = False

    def take(self, nbytes: int) -> Block:
        self._begin_change()
        size = min(
            size_class(nbytes), self._context.adapter.properties["maxMemoryAllocationSize"] // _ALIGNMENT * _ALIGNMENT
        )
        slabs = self._with_room[size]
        slab = next(reversed(slabs)) if slabs else Slab(self._context, size, *self._properties)
        self._mark_busy(slab)
        block = Block(slab, slab.free.pop())
        self._taken[weakref.ref(block, self._returned.append)] = slab, block.offset
        slabs[slab] = None
        if not slab.free:
            del slabs[slab]
        self._is_changing = False
        self.trim()
        return block

    def trim(self, keeps_bytes: int | None = None) -> None:
        """Lets go of idle slabs. The driver gets each back when the last work that uses it has finished."""
        self._begin_change()
        while self.idle_bytes > (self._keeps_bytes if keeps_bytes is None else keeps_bytes):
            slab = next(iter(self._idle))
            self._mark_busy(slab)
            del self._with_room[slab.block_bytes][slab]
        self._is_changing = False

    def _mark_busy(self, slab: Slab) -> None:
        if slab in self._idle:
            del self._idle[slab]
            self.idle_bytes -= slab.nbytes

    def _begin_change(self) -> None:
        """Takes back the blocks that have died."""
        if self._is_changing:
            self._recount()
        self._is_changing = True
        while self._returned:
            if place := self._taken.pop(self._returned[0], None):
                slab, offset = place
                slab.free.append(offset)
                self._with_room[slab.block_bytes][slab] = None
                if len(slab.free) == slab.blocks:
                    self._idle[slab] = None
                    self.idle_bytes += slab.nbytes
            self._returned.popleft()
