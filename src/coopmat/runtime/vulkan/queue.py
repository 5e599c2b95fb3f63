"""Records commands in batches, and keeps what they use alive until they have run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from ctypes import byref, c_uint64, pointer, sizeof

from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context

# A batch holds this many commands, and this many descriptors, which also bounds a kernel's arrays.
BATCH_COMMANDS, BATCH_DESCRIPTORS = 64, 512
_MAX_IN_FLIGHT = 4
# Short enough that Ctrl-C is noticed.
_WAIT_NANOSECONDS = 100_000_000
_STAGES = vk.STAGE_COMPUTE_SHADER | vk.STAGE_TRANSFER
_WRITES = vk.ACCESS_SHADER_WRITE | vk.ACCESS_TRANSFER_WRITE
_AFTER_EARLIER = vk.MemoryBarrier(
    srcAccessMask=_WRITES, dstAccessMask=_WRITES | vk.ACCESS_SHADER_READ | vk.ACCESS_TRANSFER_READ
)
_TO_HOST = vk.MemoryBarrier(srcAccessMask=vk.ACCESS_TRANSFER_WRITE, dstAccessMask=vk.ACCESS_HOST_READ)


class Batch:
    """A command buffer, with its descriptor sets and its fence."""

    def __init__(self, context: Context) -> None:
        family = context.adapter.queue_family
        self.command_pool = context.create(self, "CommandPool", vk.CommandPoolCreateInfo(queueFamilyIndex=family))
        self.buffer = vk.Handle()
        wanted = vk.CommandBufferAllocateInfo(commandPool=self.command_pool, commandBufferCount=1)
        context.commands.AllocateCommandBuffers(context.handle, byref(wanted), byref(self.buffer))
        size = vk.DescriptorPoolSize(vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, BATCH_DESCRIPTORS)
        sets = vk.DescriptorPoolCreateInfo(maxSets=BATCH_COMMANDS, poolSizeCount=1, pPoolSizes=pointer(size))
        self.descriptor_pool = context.create(self, "DescriptorPool", sets)
        self.fence = vk.Handle(context.create(self, "Fence", vk.FenceCreateInfo()))
        self.commands = self.descriptors = 0
        self.retained: list[object] = []


class Queue:
    """Each command runs after the one before it. The caller holds the device's lock."""

    def __init__(self, context: Context) -> None:
        self._context, self._commands = context, context.commands
        self._handle = vk.Handle()
        self._commands.GetDeviceQueue(context.handle, context.adapter.queue_family, 0, byref(self._handle))
        self._timestamps = context.create(
            self, "QueryPool", vk.QueryPoolCreateInfo(queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=2)
        )
        self._recorded: deque[Batch] = deque()
        self._in_flight: deque[Batch] = deque()
        self._spare: deque[Batch] = deque(maxlen=_MAX_IN_FLIGHT + 1)
        self._timing = False

    def record(self, *retained: object, descriptors: int = 0) -> Batch:
        """A batch with room for one more command, which will see all that earlier ones wrote."""
        batch = self._recorded[-1] if self._recorded else None
        if not batch or batch.commands == BATCH_COMMANDS or batch.descriptors + descriptors > BATCH_DESCRIPTORS:
            if not self._timing:
                self.submit()
            batch = self._spare.pop() if self._spare else Batch(self._context)
            begin = vk.CommandBufferBeginInfo(flags=vk.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT)
            self._commands.BeginCommandBuffer(batch.buffer, byref(begin))
            self._recorded.append(batch)
        batch.commands += 1
        batch.descriptors += descriptors
        batch.retained += retained
        self._commands.CmdPipelineBarrier(batch.buffer, _STAGES, _STAGES, 0, 1, byref(_AFTER_EARLIER), 0, None, 0, None)
        return batch

    def show_to_host(self, batch: Batch) -> None:
        stages = vk.STAGE_TRANSFER, vk.STAGE_HOST
        self._commands.CmdPipelineBarrier(batch.buffer, *stages, 0, 1, byref(_TO_HOST), 0, None, 0, None)

    def submit_if_idle(self) -> None:
        """Commands gather while the device has work, since a submission costs far more than a command."""
        while self._in_flight and not self._commands.GetFenceStatus(self._context.handle, self._in_flight[0].fence):
            self._retire()
        if not self._in_flight and not self._timing:
            self.submit()

    def submit(self) -> None:
        while self._recorded:
            batch = self._recorded.popleft()
            self._commands.EndCommandBuffer(batch.buffer)
            submission = vk.SubmitInfo(commandBufferCount=1, pCommandBuffers=pointer(batch.buffer))
            self._commands.QueueSubmit(self._handle, 1, byref(submission), batch.fence)
            self._in_flight.append(batch)
        self._wait_until(_MAX_IN_FLIGHT)

    def finish(self) -> None:
        self.submit()
        self._wait_until(0)

    def _wait_until(self, in_flight: int) -> None:
        while len(self._in_flight) > in_flight:
            fence = byref(self._in_flight[0].fence)
            if not self._commands.WaitForFences(self._context.handle, 1, fence, True, _WAIT_NANOSECONDS):
                self._retire()

    def _retire(self) -> None:
        batch, device = self._in_flight.popleft(), self._context.handle
        self._commands.ResetFences(device, 1, byref(batch.fence))
        self._commands.ResetCommandPool(device, batch.command_pool, 0)
        self._commands.ResetDescriptorPool(device, batch.descriptor_pool, 0)
        batch.commands = batch.descriptors = 0
        batch.retained.clear()
        self._spare.append(batch)

    def time(self, work: Callable[[], object]) -> float:
        """The device's seconds. Nothing is submitted until all is recorded, so the host's speed does not count."""
        commands, adapter = self._commands, self._context.adapter
        self.finish()
        self._timing = True
        try:
            buffer = self.record().buffer
            commands.CmdResetQueryPool(buffer, self._timestamps, 0, 2)
            commands.CmdWriteTimestamp(buffer, vk.STAGE_BOTTOM_OF_PIPE, self._timestamps, 0)
            work()
            commands.CmdWriteTimestamp(self.record().buffer, vk.STAGE_BOTTOM_OF_PIPE, self._timestamps, 1)
        finally:
            self._timing = False
        self.finish()
        ticks, flags = (c_uint64 * 2)(), vk.QUERY_RESULT_64 | vk.QUERY_RESULT_WAIT
        commands.GetQueryPoolResults(self._context.handle, self._timestamps, 0, 2, sizeof(ticks), ticks, 8, flags)
        return float((ticks[1] - ticks[0]) % 2**adapter.timestamp_bits * adapter.properties["timestampPeriod"] * 1e-9)
