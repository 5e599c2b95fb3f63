"""Launches SPIR-V."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from ctypes import byref, pointer
from typing import TYPE_CHECKING

from coopmat.cache import Recent
from coopmat.codegen import spirv
from coopmat.dtypes import Number
from coopmat.errors import TargetLimitError
from coopmat.ir.passes import without_checks
from coopmat.runtime.origin import Image, Origin
from coopmat.runtime.program import Argument, Grid, Program
from coopmat.runtime.tensor import Memory
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import create
from coopmat.runtime.vulkan.queue import BATCH_DESCRIPTORS, Batch

if TYPE_CHECKING:
    from coopmat.runtime.vulkan.device import VulkanDevice

_STORAGE_BUFFER, _COMPUTE = vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.SHADER_STAGE_COMPUTE


class Pipeline:
    """A compiled module, and how its arguments are bound."""

    def __init__(self, context: Context, image: Image) -> None:
        self._context = context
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
        self._handle = context.adopt(self, "DestroyPipeline", self._compile(image))

        # Refilled for each launch. One write runs on through consecutive bindings.
        self._set = vk.Handle()
        self._allocation = vk.DescriptorSetAllocateInfo(descriptorSetCount=1, pSetLayouts=set_layout)
        self._buffers = (vk.DescriptorBufferInfo * count)()
        self._write = vk.WriteDescriptorSet(
            descriptorCount=count, descriptorType=_STORAGE_BUFFER, pBufferInfo=self._buffers
        )

    def _compile(self, image: Image) -> int:
        context, commands = self._context, self._context.commands
        source = vk.ShaderModuleCreateInfo(codeSize=len(image.binary), pCode=image.binary)
        module = create(commands.CreateShaderModule, context.handle, source)
        stage = vk.PipelineShaderStageCreateInfo(stage=_COMPUTE, module=module, pName=image.entry_point.encode())
        if size := image.details["required_subgroup_size"]:
            stage.flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS
            if context.adapter.can_fix_subgroups(image.interface.threads):
                stage.pNext = vk.link(vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size))
        information = vk.ComputePipelineCreateInfo(stage=stage, layout=self._layout, basePipelineIndex=-1)
        try:
            return create(commands.CreateComputePipelines, context.handle, 0, 1, information)
        finally:
            commands.DestroyShaderModule(context.handle, module, None)

    def record(self, batch: Batch, memories: Sequence[Memory], scalars: bytes, grid: Grid) -> None:
        commands, device, buffer = self._context.commands, self._context.handle, batch.buffer
        commands.CmdBindPipeline(buffer, vk.PIPELINE_BIND_POINT_COMPUTE, self._handle)
        if memories:
            for entry, memory in zip(self._buffers, memories, strict=True):
                entry.buffer, entry.offset, entry.range = memory.owner.slab.buffer, memory.owner.offset, memory.nbytes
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


class VulkanProgram(Program):
    """It is compiled for arguments that share no memory, and again if a launch brings some that do."""

    def __init__(self, device: VulkanDevice, origin: Origin) -> None:
        self._device, self._origin = device, origin
        image = self._image(frozenset())
        super().__init__(image.interface)
        self._scalars = struct.Struct("@" + "".join(each.dtype.numpy.char for each in self.interface.scalars))
        self._disjoint = self._compile(image)
        self._overlapping: Recent[Pipeline] = Recent(8)

    def _image(self, overlapping: frozenset[int]) -> Image:
        return self._origin.image(
            lambda kernel: spirv.generate(without_checks(kernel), overlapping), sorted(overlapping)
        )

    def _compile(self, image: Image) -> Pipeline:
        with self._device._locked_engine() as engine:
            context = engine.context
        return Pipeline(context, image)

    def _pipeline(self, memories: Sequence[Memory]) -> Pipeline:
        if len(set(memories)) == len(memories):
            return self._disjoint
        pairs = list(zip(self.interface.buffers, memories, strict=True))
        written = {
            memory for number, memory in pairs if number in self.interface.written and memories.count(memory) > 1
        }
        overlapping = frozenset(number for number, memory in pairs if memory in written)
        if not overlapping:
            return self._disjoint
        return self._overlapping.get(overlapping, lambda: self._compile(self._image(overlapping)))

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        memories = [self.tensor(arguments, number).memory for number in self.interface.buffers]
        pipeline, packed = self._pipeline(memories), self._scalars.pack(*scalars)
        with self._device._locked_engine() as engine:
            if not pipeline.pushes:
                memories.append(self._device._reserve(len(packed)))
                engine.write_inline(memories[-1].owner, packed)
            batch = engine.queue.record(pipeline, *[each.owner.slab for each in memories], descriptors=len(memories))
            pipeline.record(batch, memories, packed, grid)
            engine.queue.submit_if_idle()
