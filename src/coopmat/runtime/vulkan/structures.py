"""The structures and numbers of the Vulkan API that we use, under its own names."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

# A 64-bit process passes both kinds of handle as 64 bits.
Handle = c_uint64

QUEUE_COMPUTE = 0x2
SHADER_STAGE_COMPUTE = 0x20
PIPELINE_BIND_POINT_COMPUTE = 1
PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS = 0x2
PIPELINE_CREATE_CAPTURE_STATISTICS_AND_REPRESENTATIONS = 0x40 | 0x80
DESCRIPTOR_TYPE_STORAGE_BUFFER = 7
COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT, COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE = 0x1, 0x4
COMMAND_BUFFER_LEVEL_SECONDARY = 1
QUERY_TYPE_TIMESTAMP = 2
QUERY_RESULT_64, QUERY_RESULT_WAIT = 0x1, 0x2
BUFFER_USAGE_TRANSFER_SRC, BUFFER_USAGE_TRANSFER_DST, BUFFER_USAGE_STORAGE_BUFFER = 0x1, 0x2, 0x20
MEMORY_DEVICE_LOCAL, MEMORY_HOST_VISIBLE, MEMORY_HOST_COHERENT, MEMORY_HOST_CACHED = 0x1, 0x2, 0x4, 0x8
STAGE_COMPUTE_SHADER, STAGE_TRANSFER, STAGE_BOTTOM_OF_PIPE, STAGE_HOST = 0x800, 0x1000, 0x2000, 0x4000
ACCESS_SHADER_READ, ACCESS_SHADER_WRITE = 0x20, 0x40
ACCESS_TRANSFER_READ, ACCESS_TRANSFER_WRITE, ACCESS_HOST_READ = 0x800, 0x1000, 0x2000
WHOLE_SIZE = 2**64 - 1


def _plain(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _tagged(tag: int, **fields: Any) -> Any:
    """A structure that begins with `sType` and `pNext`, and sets the first itself."""

    def initialize(self: ctypes.Structure, **values: Any) -> None:
        ctypes.Structure.__init__(self, sType=tag, **values)

    kind = _plain(sType=c_uint32, pNext=c_void_p, **fields)
    kind.__init__ = initialize
    return kind


def array(kind: Any, items: Iterable[Any]) -> Any:
    items = list(items)
    return (kind * len(items))(*items)


def link(structure: Any) -> c_void_p:
    """A `pNext` that keeps the structure alive."""
    return ctypes.cast(ctypes.pointer(structure), c_void_p)


_NAMES: dict[str, Any] = {
    "enabledLayerCount": c_uint32, "ppEnabledLayerNames": POINTER(c_char_p),
    "enabledExtensionCount": c_uint32, "ppEnabledExtensionNames": POINTER(c_char_p),
}  # fmt: skip

# fmt: off
ApplicationInfo = _tagged(
    0, pApplicationName=c_char_p, applicationVersion=c_uint32, pEngineName=c_char_p, engineVersion=c_uint32,
    apiVersion=c_uint32,
)
InstanceCreateInfo = _tagged(1, flags=c_uint32, pApplicationInfo=POINTER(ApplicationInfo), **_NAMES)
DeviceQueueCreateInfo = _tagged(
    2, flags=c_uint32, queueFamilyIndex=c_uint32, queueCount=c_uint32, pQueuePriorities=POINTER(c_float),
)
DeviceCreateInfo = _tagged(
    3, flags=c_uint32, queueCreateInfoCount=c_uint32, pQueueCreateInfos=POINTER(DeviceQueueCreateInfo), **_NAMES,
    pEnabledFeatures=c_void_p,
)
SubmitInfo = _tagged(
    4, waitSemaphoreCount=c_uint32, pWaitSemaphores=c_void_p, pWaitDstStageMask=c_void_p, commandBufferCount=c_uint32,
    pCommandBuffers=POINTER(Handle), signalSemaphoreCount=c_uint32, pSignalSemaphores=c_void_p,
)
MemoryAllocateInfo = _tagged(5, allocationSize=c_uint64, memoryTypeIndex=c_uint32)
FenceCreateInfo = _tagged(8, flags=c_uint32)
QueryPoolCreateInfo = _tagged(11, flags=c_uint32, queryType=c_uint32, queryCount=c_uint32, pipelineStatistics=c_uint32)
BufferCreateInfo = _tagged(
    12, flags=c_uint32, size=c_uint64, usage=c_uint32, sharingMode=c_uint32, queueFamilyIndexCount=c_uint32,
    pQueueFamilyIndices=c_void_p,
)
ShaderModuleCreateInfo = _tagged(16, flags=c_uint32, codeSize=c_size_t, pCode=c_char_p)
PipelineShaderStageCreateInfo = _tagged(
    18, flags=c_uint32, stage=c_uint32, module=Handle, pName=c_char_p, pSpecializationInfo=c_void_p,
)
ComputePipelineCreateInfo = _tagged(
    29, flags=c_uint32, stage=PipelineShaderStageCreateInfo, layout=Handle, basePipelineHandle=Handle,
    basePipelineIndex=c_int32,
)
PushConstantRange = _plain(stageFlags=c_uint32, offset=c_uint32, size=c_uint32)
PipelineLayoutCreateInfo = _tagged(
    30, flags=c_uint32, setLayoutCount=c_uint32, pSetLayouts=POINTER(Handle), pushConstantRangeCount=c_uint32,
    pPushConstantRanges=POINTER(PushConstantRange),
)
DescriptorSetLayoutBinding = _plain(
    binding=c_uint32, descriptorType=c_uint32, descriptorCount=c_uint32, stageFlags=c_uint32,
    pImmutableSamplers=c_void_p,
)
DescriptorSetLayoutCreateInfo = _tagged(
    32, flags=c_uint32, bindingCount=c_uint32, pBindings=POINTER(DescriptorSetLayoutBinding),
)
DescriptorPoolSize = _plain(type=c_uint32, descriptorCount=c_uint32)
DescriptorPoolCreateInfo = _tagged(
    33, flags=c_uint32, maxSets=c_uint32, poolSizeCount=c_uint32, pPoolSizes=POINTER(DescriptorPoolSize),
)
DescriptorSetAllocateInfo = _tagged(34, descriptorPool=Handle, descriptorSetCount=c_uint32, pSetLayouts=POINTER(Handle))
DescriptorBufferInfo = _plain(buffer=Handle, offset=c_uint64, range=c_uint64)
WriteDescriptorSet = _tagged(
    35, dstSet=Handle, dstBinding=c_uint32, dstArrayElement=c_uint32, descriptorCount=c_uint32, descriptorType=c_uint32,
    pImageInfo=c_void_p, pBufferInfo=POINTER(DescriptorBufferInfo), pTexelBufferView=c_void_p,
)
CommandPoolCreateInfo = _tagged(39, flags=c_uint32, queueFamilyIndex=c_uint32)
CommandBufferAllocateInfo = _tagged(40, commandPool=Handle, level=c_uint32, commandBufferCount=c_uint32)
CommandBufferInheritanceInfo = _tagged(
    41, renderPass=Handle, subpass=c_uint32, framebuffer=Handle, occlusionQueryEnable=c_uint32, queryFlags=c_uint32,
    pipelineStatistics=c_uint32,
)
CommandBufferBeginInfo = _tagged(42, flags=c_uint32, pInheritanceInfo=c_void_p)
MemoryBarrier = _tagged(46, srcAccessMask=c_uint32, dstAccessMask=c_uint32)
BufferCopy = _plain(srcOffset=c_uint64, dstOffset=c_uint64, size=c_uint64)
MemoryRequirements = _plain(size=c_uint64, alignment=c_uint64, memoryTypeBits=c_uint32)
MemoryType = _plain(propertyFlags=c_uint32, heapIndex=c_uint32)
MemoryHeap = _plain(size=c_uint64, flags=c_uint32)
PhysicalDeviceMemoryProperties = _plain(
    memoryTypeCount=c_uint32, memoryTypes=MemoryType * 32, memoryHeapCount=c_uint32, memoryHeaps=MemoryHeap * 16,
)
QueueFamilyProperties = _plain(
    queueFlags=c_uint32, queueCount=c_uint32, timestampValidBits=c_uint32, minImageTransferGranularity=c_uint32 * 3,
)
ExtensionProperties = _plain(extensionName=ctypes.c_char * 256, specVersion=c_uint32)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _tagged(1000225001, requiredSubgroupSize=c_uint32)
CooperativeMatrixProperties = _tagged(
    1000506001, MSize=c_uint32, NSize=c_uint32, KSize=c_uint32, AType=c_uint32, BType=c_uint32, CType=c_uint32,
    ResultType=c_uint32, saturatingAccumulation=c_uint32, scope=c_uint32,
)
PipelineExecutableInfo = _tagged(1000269003, pipeline=Handle, executableIndex=c_uint32)
PipelineExecutableStatistic = _tagged(
    1000269004, name=ctypes.c_char * 256, description=ctypes.c_char * 256, format=c_uint32, value=c_uint64 * 1,
)
PipelineExecutableInternalRepresentation = _tagged(
    1000269005, name=ctypes.c_char * 256, description=ctypes.c_char * 256, isText=c_uint32, dataSize=c_size_t,
    pData=c_void_p,
)
ValidationFeatures = _tagged(
    1000247000, enabledValidationFeatureCount=c_uint32, pEnabledValidationFeatures=POINTER(c_uint32),
    disabledValidationFeatureCount=c_uint32, pDisabledValidationFeatures=c_void_p,
)
# Only its first fields.
DebugUtilsMessengerCallbackData = _tagged(
    1000128003, flags=c_uint32, pMessageIdName=c_char_p, messageIdNumber=c_int32, pMessage=c_char_p,
)
DebugUtilsMessengerCallback = ctypes.CFUNCTYPE(
    c_uint32, c_uint32, c_uint32, POINTER(DebugUtilsMessengerCallbackData), c_void_p,
)
DebugUtilsMessengerCreateInfo = _tagged(
    1000128004, flags=c_uint32, messageSeverity=c_uint32, messageType=c_uint32,
    pfnUserCallback=DebugUtilsMessengerCallback, pUserData=c_void_p,
)
# fmt: on


class Sparse(NamedTuple):
    """A large structure of which we use a few fields, given by byte offset. They are u32 unless a format follows."""

    tag: int
    size: int
    fields: dict[str, int | tuple[int, str]]
    # The extension that defines it.
    extension: str | None = None


class Chain:
    """Sparse structures linked through `pNext`, with their fields taken as one set."""

    def __init__(self, structures: Iterable[Sparse]) -> None:
        self._buffers: list[Any] = []
        self._fields: dict[str, tuple[Any, int, str]] = {}
        for structure in reversed(list(structures)):
            buffer = (c_uint64 * (structure.size // 8))()
            following = ctypes.addressof(self._buffers[0]) if self._buffers else 0
            struct.pack_into("IP", buffer, 0, structure.tag, following)
            self._buffers.insert(0, buffer)
            for name, place in structure.fields.items():
                self._fields[name] = (buffer, place, "I") if isinstance(place, int) else (buffer, *place)

    @property
    def head(self) -> c_void_p:
        return ctypes.cast(self._buffers[0], c_void_p)

    def read(self) -> dict[str, Any]:
        found = {name: struct.unpack_from(format, buffer, at) for name, (buffer, at, format) in self._fields.items()}
        return {name: values if len(values) > 1 else values[0] for name, values in found.items()}

    def enable(self, names: Iterable[str]) -> None:
        for name in self._fields.keys() & set(names):
            struct.pack_into("I", *self._fields[name][:2], 1)


# fmt: off
FEATURES = (
    Sparse(1000059000, 240, {"shaderFloat64": 172, "shaderInt64": 176, "shaderInt16": 180}),
    Sparse(49, 64, {"storageBuffer16BitAccess": 16}),
    Sparse(51, 208, {
        "storageBuffer8BitAccess": 24, "shaderBufferInt64Atomics": 36, "shaderSharedInt64Atomics": 40,
        "shaderFloat16": 44, "shaderInt8": 48, "vulkanMemoryModel": 180,
    }),
    Sparse(53, 80, {"subgroupSizeControl": 44, "computeFullSubgroups": 48, "shaderIntegerDotProduct": 68}),
    Sparse(1000506000, 24, {"cooperativeMatrix": 16}, "VK_KHR_cooperative_matrix"),
    Sparse(1000141000, 32, {"shaderBFloat16Type": 16, "shaderBFloat16CooperativeMatrix": 24}, "VK_KHR_shader_bfloat16"),
    Sparse(1000260000, 64, {
        "shaderBufferFloat32AtomicAdd": 20, "shaderSharedFloat32AtomicAdd": 36,
    }, "VK_EXT_shader_atomic_float"),
    Sparse(1000323000, 24, {"shaderSubgroupUniformControlFlow": 16}, "VK_KHR_shader_subgroup_uniform_control_flow"),
    Sparse(1000269000, 24, {"pipelineExecutableInfo": 16}, "VK_KHR_pipeline_executable_properties"),
    Sparse(1000336000, 32, {
        "workgroupMemoryExplicitLayout": 16, "workgroupMemoryExplicitLayout8BitAccess": 24,
        "workgroupMemoryExplicitLayout16BitAccess": 28,
    }, "VK_KHR_workgroup_memory_explicit_layout"),
)
PROPERTIES = (
    Sparse(1000059001, 840, {
        "apiVersion": 16, "vendorID": 24, "deviceID": 28, "deviceType": 32, "deviceName": (36, "256s"),
        "maxStorageBufferRange": 340,
        "maxPushConstantsSize": 344, "maxPerStageDescriptorStorageBuffers": 388, "maxComputeSharedMemorySize": 528,
        "maxComputeWorkGroupCount": (532, "3I"), "maxComputeWorkGroupInvocations": 544,
        "maxComputeWorkGroupSize": (548, "3I"), "timestampPeriod": (736, "f"),
    }),
    Sparse(1000094000, 32, {"subgroupSize": 16, "supportedOperations": 24}),
    Sparse(1000168000, 32, {"maxMemoryAllocationSize": (24, "Q")}),
    Sparse(1000197000, 88, {
        "denormBehaviorIndependence": 16, "roundingModeIndependence": 20, "SignedZeroInfNanPreserve": (24, "3I"),
        "DenormPreserve": (36, "3I"), "RoundingModeRTE": (60, "3I"),
    }),
    Sparse(1000225000, 32, {
        "minSubgroupSize": 16, "maxSubgroupSize": 20, "maxComputeWorkgroupSubgroups": 24,
        "requiredSubgroupSizeStages": 28,
    }),
    Sparse(1000196000, 536, {"driverID": 16, "driverName": (20, "256s"), "driverInfo": (276, "256s")}),
    Sparse(1000280001, 136, {"integerDotProduct4x8BitPackedMixedSignednessAccelerated": 36}),
    Sparse(1000497001, 32, {"shaderCoreCount": 24}, "VK_ARM_shader_core_builtins"),
    Sparse(1000154001, 24, {"shaderSMCount": 16}, "VK_NV_shader_sm_builtins"),
    Sparse(1000227000, 24, {"activeComputeUnitCount": 20}, "VK_AMD_shader_core_properties2"),
)
# fmt: on
