"""What a driver says of a physical device, and the target that follows from it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from ctypes import byref
from typing import Any

from coopmat import dtypes
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.loader import API_VERSION, Instance, enumerate_all, extension_names
from coopmat.targets import MmaConfig, Target, families, vulkan

# Discrete, integrated, virtual, other, CPU.
_DEVICE_TYPES_BY_SPEED = (2, 1, 3, 0, 4)
_SUBGROUP_OPERATIONS = {"subgroupArithmetic": 0x4, "subgroupBallot": 0x8, "subgroupShuffle": 0x10}
_INDEPENDENCE = {"DenormPreserve": "denormBehaviorIndependence", "RoundingModeRTE": "roundingModeIndependence"}
# For each VkShaderFloatControlsIndependence, the widths that must be set alike.
_TIED_WIDTHS = ((16, 64), (), (16, 32, 64))
_SUBGROUP_SCOPE = 3
# VkDriverId.
_AMDS_OWN_DRIVERS, _MOLTENVK = (1, 2), 14
# Each VkComponentTypeKHR that we can write, and the features that it needs.
_COMPONENTS = {
    0: (dtypes.float16, {"shaderFloat16"}),
    1: (dtypes.float32, set()),
    2: (dtypes.float64, {"shaderFloat64"}),
    3: (dtypes.int8, {"shaderInt8"}),
    5: (dtypes.int32, set()),
    7: (dtypes.uint8, {"shaderInt8"}),
    9: (dtypes.uint32, set()),
    1000141000: (dtypes.bfloat16, {"shaderBFloat16Type", "shaderBFloat16CooperativeMatrix", "shaderInt16"}),
}


class Adapter:
    """Only `description` and `supported` mean anything for a device that is too old."""

    def __init__(self, instance: Instance, handle: int) -> None:
        self.instance, self.handle = instance, handle
        commands = instance.commands
        self.extensions = extension_names(commands.EnumerateDeviceExtensionProperties, handle)
        self.properties = self._query(commands.GetPhysicalDeviceProperties2, vk.PROPERTIES[:1])
        self.description = _text(self.properties["deviceName"])
        queues = enumerate_all(commands.GetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle)
        computing = [(number, each) for number, each in enumerate(queues) if each.queueFlags & vk.QUEUE_COMPUTE]
        self.supported = bool(computing) and self.properties["apiVersion"] >= API_VERSION
        if not self.supported:
            return
        self.queue_family, self.timestamp_bits = computing[0][0], computing[0][1].timestampValidBits
        self.properties = self._query(commands.GetPhysicalDeviceProperties2, vk.PROPERTIES)
        self.features = {
            name for name, has in self._query(commands.GetPhysicalDeviceFeatures2, vk.FEATURES).items() if has
        }
        self.memory = vk.PhysicalDeviceMemoryProperties()
        commands.GetPhysicalDeviceMemoryProperties(handle, byref(self.memory))

    def chain(self, structures: Iterable[vk.Sparse], extensions: Collection[str]) -> vk.Chain:
        return vk.Chain(each for each in structures if each.extension is None or each.extension in extensions)

    def _query(self, command: Any, structures: Iterable[vk.Sparse]) -> dict[str, Any]:
        chain = self.chain(structures, self.extensions)
        command(self.handle, chain.head)
        return chain.read()

    @property
    def driver(self) -> str:
        name, information, version = (self.properties[each] for each in ("driverName", "driverInfo", "apiVersion"))
        return f"{_text(name)} {_text(information)}, Vulkan {version >> 22}.{version >> 12 & 1023}.{version & 4095}"

    @property
    def rank(self) -> int:
        return _DEVICE_TYPES_BY_SPEED.index(self.properties["deviceType"])

    @property
    def family(self) -> families.Family:
        return _family(self.properties, self.features)

    def can_fix_subgroups(self, size: int, threads: int) -> bool:
        """Whether a pipeline can name its subgroup size. If not, it gets the device's usual one, which is ours."""
        most = self.properties["maxComputeWorkgroupSubgroups"] * size
        return bool(self.properties["requiredSubgroupSizeStages"] & vk.SHADER_STAGE_COMPUTE and threads <= most)

    def target(self, name: str) -> Target:
        matrices = []
        if "cooperativeMatrix" in self.features and has_matrix_unit(self.properties, self.extensions):
            command = self.instance.commands.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
            matrices = enumerate_all(command, vk.CooperativeMatrixProperties, self.handle)
        return describe(name, self.properties, self.features, matrices)


def _text(characters: bytes) -> str:
    return characters.split(b"\0")[0].decode(errors="replace")


def has_matrix_unit(properties: Mapping[str, Any], extensions: Collection[str]) -> bool:
    """AMD's own drivers list matrices on every GPU. Only RDNA3 and later have a unit, and either of these marks."""
    return bool(
        properties["driverID"] not in _AMDS_OWN_DRIVERS
        or properties["integerDotProduct4x8BitPackedMixedSignednessAccelerated"]
        or "VK_EXT_shader_float8" in extensions
    )


def _processors(properties: Mapping[str, Any]) -> int:
    if properties["deviceType"] == _DEVICE_TYPES_BY_SPEED[-1]:
        return os.cpu_count() or 1
    counts = (properties.get(name) for name in ("shaderSMCount", "activeComputeUnitCount", "shaderCoreCount"))
    chip = properties["vendorID"], properties["deviceID"], _text(properties["deviceName"])
    is_discrete = properties["deviceType"] == _DEVICE_TYPES_BY_SPEED[0]
    return next(filter(None, counts), 0) or families.typical_processors(*chip, is_discrete)


def _family(properties: Mapping[str, Any], features: set[str]) -> families.Family:
    has_bf16 = "shaderBFloat16CooperativeMatrix" in features
    return families.family_of(properties["vendorID"], properties["minSubgroupSize"], has_bf16)


def describe(name: str, properties: Mapping[str, Any], features: set[str], matrices: Iterable[Any]) -> Target:
    software = properties["deviceType"] == _DEVICE_TYPES_BY_SPEED[-1]
    family = _family(properties, features)
    size, registers = family.subgroup_size or properties["subgroupSize"], family.registers
    if not properties["requiredSubgroupSizeStages"] & vk.SHADER_STAGE_COMPUTE:
        size, registers = properties["subgroupSize"], registers * size // properties["subgroupSize"]
    offered = features | _float_controls(properties, "shaderFloat64" in features)
    # A software driver runs what exports and MoltenVK get, so that the tests cover it.
    offered |= set() if software or properties["driverID"] == _MOLTENVK else {vulkan.FAST_EXACT_ARITHMETIC}
    offered |= {name for name, bit in _SUBGROUP_OPERATIONS.items() if properties["supportedOperations"] & bit}
    offered |= {vulkan.LARGE_PUSH_CONSTANTS} if properties["maxPushConstantsSize"] >= 256 else set()
    threads = min(properties["maxComputeWorkGroupInvocations"], properties["maxComputeWorkGroupSize"][0])
    if properties["minSubgroupSize"] != properties["maxSubgroupSize"]:
        threads = min(threads, properties["maxComputeWorkgroupSubgroups"] * size)
    x, y, z = (min(count, 2**31 - 1) for count in properties["maxComputeWorkGroupCount"])
    limits = Target(
        name=name,
        language="spirv",
        subgroup_size=size,
        max_workgroup_size=threads,
        max_shared_bytes=properties["maxComputeSharedMemorySize"],
        # Below `MAX_GRID` kernels take their first workgroup as a scalar, which lets a long launch go in pieces.
        max_grid=(min(x, 1 << 24), min(y, 1 << 24), min(z, 1 << 24)),
        max_buffer_bytes=min(properties["maxStorageBufferRange"], properties["maxMemoryAllocationSize"]) // 256 * 256,
        registers=registers,
        _budget=family.budget,
        processors=_processors(properties),
        hardware_mma=_configurations(matrices, features),
        software=software,
    )
    return vulkan.with_features(limits, offered)


def _float_controls(properties: Mapping[str, Any], has_float64: bool) -> set[str]:
    offered = set()
    for mode in vulkan.FLOAT_MODES:
        widths = {bits for bits, has in zip((16, 32, 64), properties[mode], strict=True) if has}
        tied = set(_TIED_WIDTHS[properties[_INDEPENDENCE[mode]]] if mode in _INDEPENDENCE else ())
        tied -= set() if has_float64 else {64}  # a width that no kernel can use needs no setting
        offered |= {f"shader{mode}Float{bits}" for bits in (widths if tied <= widths else widths - tied)}
    return offered


def _configurations(matrices: Iterable[Any], features: set[str]) -> tuple[MmaConfig, ...]:
    usable = {number: dtype for number, (dtype, needs) in _COMPONENTS.items() if needs <= features}
    found = {
        MmaConfig(
            "cmma",
            *(each.MSize, each.NSize, each.KSize),
            *(usable[each.AType], usable[each.BType], usable[each.CType]),
            saturating=bool(each.saturatingAccumulation),
        ): None
        for each in matrices
        if each.scope == _SUBGROUP_SCOPE
        and each.CType == each.ResultType
        and {each.AType, each.BType, each.CType} <= usable.keys()
    }
    return tuple(sorted(found, key=lambda each: (-each.m * each.n, -each.k, -each.acc_dtype.bits, each._loses_sign)))
