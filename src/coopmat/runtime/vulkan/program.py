"""Launches SPIR-V."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, pointer
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from coopmat import ir
from coopmat.cache import Bounded, Recent
from coopmat.codegen import Code, spirv
from coopmat.dtypes import Number
from coopmat.errors import DeviceError, TargetLimitError
from coopmat.ir.passes import without_checks
from coopmat.runtime.origin import Image, Origin
from coopmat.runtime.program import Argument, Grid, Program, Statistics, cut_grid
from coopmat.runtime.tensor import Memory, Tensor
from coopmat.runtime.vulkan import statistics
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.estimates import count_operations, estimate
from coopmat.runtime.vulkan.loader import create
from coopmat.runtime.vulkan.pool import Slab
from coopmat.runtime.vulkan.queue import BATCH_DESCRIPTORS, BATCH_SECONDS, Command, CommandBuffer

if TYPE_CHECKING:
    from coopmat.runtime.vulkan.device import Engine, VulkanDevice

_STORAGE_BUFFER, _COMPUTE = vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.SHADER_STAGE_COMPUTE
# No GPU holds more workgroups than this on one processor.
_MOST_RESIDENT = 64

# A slab, and the offset and size of a part of it.
_Range = tuple[Slab, int, int]


class _Schedule(NamedTuple):
    """A launch goes in pieces of this size, each of which may take this long."""

    piece: Grid
    seconds: float


class Pipeline:
    """A compiled module, and how its arguments are bound."""

    def __init__(self, context: Context, image: Image, flags: int) -> None:
        self.context = context
        self.pushes = image.details["push_constants"]
        count = len(image.interface.buffers) + (not self.pushes)
        scalar_bytes = sum(each.dtype.itemsize for each in image.interface.scalars)
        if count > (limit := min(BATCH_DESCRIPTORS, context.adapter.properties["maxPerStageDescriptorStorageBuffers"])):
            raise TargetLimitError(f"the kernel uses {count} buffers, and {context.adapter.description} allows {limit}")
        bindings = [vk.DescriptorSetLayoutBinding(number, _STORAGE_BUFFER, 1, _COMPUTE) for number in range(count)]
        described = vk.DescriptorSetLayoutCreateInfo(
            bindingCount=count, pBindings=vk.array(vk.DescriptorSetLayoutBinding, bindings)
        )
        set_layout = pointer(vk.Handle(context.create(self, "DescriptorSetLayout", described)))
        layout = vk.PipelineLayoutCreateInfo(
            setLayoutCount=1,
            pSetLayouts=set_layout,
            pushConstantRangeCount=self.pushes and scalar_bytes > 0,
            pPushConstantRanges=pointer(vk.PushConstantRange(_COMPUTE, 0, scalar_bytes)),
        )
        self._layout = context.create(self, "PipelineLayout", layout)
        self.handle = self._compile(image, flags)

        # Refilled for each launch. One write runs on through consecutive bindings.
        self._set = vk.Handle()
        self._allocation = vk.DescriptorSetAllocateInfo(descriptorSetCount=1, pSetLayouts=set_layout)
        self._buffers = (vk.DescriptorBufferInfo * count)()
        self._write = vk.WriteDescriptorSet(
            descriptorCount=count, descriptorType=_STORAGE_BUFFER, pBufferInfo=self._buffers
        )

    def _compile(self, image: Image, flags: int) -> int:
        context, commands = self.context, self.context.commands
        source = vk.ShaderModuleCreateInfo(codeSize=len(image.binary), pCode=image.binary)
        module = create(commands.CreateShaderModule, context.handle, source)
        stage = vk.PipelineShaderStageCreateInfo(stage=_COMPUTE, module=module, pName=image.entry_point.encode())
        if size := image.details["required_subgroup_size"]:
            stage.flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS
            if context.adapter.can_fix_subgroups(size, image.interface.threads):
                stage.pNext = vk.link(vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size))
        wanted = vk.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=self._layout, basePipelineIndex=-1)
        try:
            return context.own(self, "CreateComputePipelines", "DestroyPipeline", 0, 1, byref(wanted))
        finally:
            commands.DestroyShaderModule(context.handle, module, None)

    def write(self, ranges: Sequence[_Range], scalars: bytes, grid: Grid, batch: CommandBuffer) -> None:
        commands, device, buffer = self.context.commands, self.context.handle, batch.buffer
        commands.CmdBindPipeline(buffer, vk.PIPELINE_BIND_POINT_COMPUTE, self.handle)
        if ranges:
            for entry, (slab, offset, nbytes) in zip(self._buffers, ranges, strict=True):
                entry.buffer, entry.offset, entry.range = slab.buffer, offset, nbytes
            self._allocation.descriptorPool = batch.descriptor_pool
            commands.AllocateDescriptorSets(device, byref(self._allocation), byref(self._set))
            self._write.dstSet = self._set
            commands.UpdateDescriptorSets(device, 1, byref(self._write), 0, None)
            commands.CmdBindDescriptorSets(
                buffer, vk.PIPELINE_BIND_POINT_COMPUTE, self._layout, 0, 1, byref(self._set), 0, None
            )
        if self.pushes and scalars:
            commands.CmdPushConstants(buffer, self._layout, _COMPUTE, 0, len(scalars), scalars)
        commands.CmdDispatch(buffer, *grid)


def _generate(kernel: ir.Kernel, overlapping: frozenset[int]) -> Code:
    code = spirv.generate(without_checks(kernel), overlapping)
    has_atomics = any(isinstance(each, ir.ops.Atomic) for each in code.kernel.operations)
    return replace(code, details=code.details | {"operations": count_operations(code.kernel), "atomics": has_atomics})


class VulkanProgram(Program):
    """It is compiled for arguments that share no memory, and again if a launch brings some that do."""

    def __init__(self, device: VulkanDevice, origin: Origin) -> None:
        self._device, self._origin = device, origin
        self._disjoint = self._image(frozenset())
        super().__init__(self._disjoint.interface)
        self._scalars = struct.Struct("@" + "".join(each.dtype.numpy.char for each in self.interface.scalars))
        self._pipelines: Recent[Pipeline] = Recent(8)
        self._schedules: Bounded[_Schedule] = Bounded(64)
        self._pipeline(frozenset())

    def _image(self, overlapping: frozenset[int]) -> Image:
        return self._origin.image(lambda kernel: _generate(kernel, overlapping), sorted(overlapping))

    def _pipeline(self, overlapping: frozenset[int], flags: int = 0) -> Pipeline:
        context = (self._device._engine or self._device._with_engine(lambda engine: engine)).context

        def compile_it() -> Pipeline:
            context.adapter.instance.check_process()
            return Pipeline(context, self._image(overlapping) if overlapping else self._disjoint, flags)

        return self._pipelines.get((context, overlapping, flags), compile_it)

    def _overlapping(self, memories: Sequence[Memory]) -> frozenset[int]:
        """The arguments that share their memory with one that is written."""
        if len(set(memories)) == len(memories):
            return frozenset()
        pairs = list(zip(self.interface.buffers, memories, strict=True))
        written = {
            memory for number, memory in pairs if number in self.interface.written and memories.count(memory) > 1
        }
        return frozenset(number for number, memory in pairs if memory in written)

    def _schedule(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid) -> _Schedule:
        details, processors = self._disjoint.details, self._device.target.processors
        longest = max((size for each in arguments if isinstance(each, Tensor) for size in each.shape), default=0)
        least, most = estimate(details["operations"], scalars, grid, self.interface.threads, processors, longest)
        workgroups = math.prod(grid)
        if least <= BATCH_SECONDS:
            return _Schedule(grid, most)
        # Through atomics, workgroups may wait for one another. So any grid that could be resident stays whole.
        fewest = processors * (_MOST_RESIDENT if details["atomics"] else 2)
        room, piece = max(fewest, int(workgroups * BATCH_SECONDS / least)), []
        for size in grid:
            piece.append(min(size, room))
            room = max(1, room // size)
        x, y, z = piece
        return _Schedule((x, y, z), most * x * y * z / workgroups)

    def _starting_at(self, first: Grid, scalars: Sequence[Number]) -> bytes:
        """A piece learns its place from a scalar. With `vkCmdDispatchBase`, NVIDIA's driver leaves workgroups out."""
        starts = [first[each.axis] if each.source == "first_workgroup" else 0 for each in self.interface.scalars]
        return self._scalars.pack(
            *(each + start if start else each for each, start in zip(scalars, starts, strict=True))
        )

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        commands_for = self.commands(arguments, scalars, grid, [])
        self._device._with_engine(lambda engine: engine.run(commands_for(engine)))

    def commands(
        self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, kept: list[Memory]
    ) -> Callable[[Engine], list[Command]]:
        """Compiles with no lock held, and gives what makes the commands from the engine. Their memory joins `kept`."""
        memories = [self.tensor(arguments, number).memory for number in self.interface.buffers]
        packed = self._scalars.pack(*scalars)
        if (schedule := self._schedules.get((packed, grid))) is None:
            self._schedules.put((packed, grid), schedule := self._schedule(arguments, scalars, grid))
        pipeline, pieces = self._pipeline(self._overlapping(memories)), [(packed, grid)]
        if schedule.piece != grid:
            pieces = [(self._starting_at(first, scalars), piece) for first, piece in cut_grid(grid, schedule.piece)]

        def command(engine: Engine, packed: bytes, piece: Grid) -> Command:
            own = list(memories)
            if not pipeline.pushes:
                own.append(self._device._reserve(len(packed)))
                kept.append(own[-1])
                engine.write_inline(own[-1].owner, packed)
            ranges = [(engine.block(each).slab, each.owner.offset, each.nbytes) for each in own]
            return Command(functools.partial(pipeline.write, ranges, packed, piece), len(ranges), schedule.seconds)

        def make(engine: Engine) -> list[Command]:
            if pipeline.context is not engine.context:
                raise DeviceError(f"{self._device} was reset during this launch")
            return [command(engine, *each) for each in pieces]

        return make

    def statistics(self) -> Statistics:
        if statistics.FEATURE not in self._device._adapter.features:
            return Statistics()
        pipeline = self._pipeline(frozenset(), vk.PIPELINE_CREATE_CAPTURE_STATISTICS_AND_REPRESENTATIONS)
        return statistics.read(pipeline.context, pipeline.handle)
