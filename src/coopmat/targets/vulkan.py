"""Vulkan with no device at hand. A real device's target is read from its driver.

`Target.extensions` holds the Vulkan features and properties that a device has, under Vulkan's own names.
"""

from __future__ import annotations

from collections.abc import Collection

from coopmat.dtypes import float16, float32, int8, int32, uint8, uint32
from coopmat.targets.mma import MmaConfig
from coopmat.targets.target import Feature, Target

ARCHITECTURES = ("vulkan",)
VERSION = (1, 3)

# The float controls that we set, for each width that has "shader{mode}Float{bits}".
FLOAT_MODES = ("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE")
# Our name for a `maxPushConstantsSize` of at least 256. Every device has 128.
LARGE_PUSH_CONSTANTS = "largePushConstants"
# Our name for a driver that takes no longer over a sum or product that must not be regrouped. MoltenVK makes a call of
# each, to a function that it forbids Metal to optimize, but leaves a fused multiply-add alone.
FAST_EXACT_ARITHMETIC = "fastExactArithmetic"

# The features that are not part of Vulkan 1.3, by how their names begin.
_EXTENSIONS = {
    "cooperativeMatrix": "VK_KHR_cooperative_matrix",
    "pipelineExecutableInfo": "VK_KHR_pipeline_executable_properties",
    "shaderBFloat16": "VK_KHR_shader_bfloat16",
    "shaderBufferFloat32Atomic": "VK_EXT_shader_atomic_float",
    "shaderSharedFloat32Atomic": "VK_EXT_shader_atomic_float",
    "shaderSubgroupUniformControlFlow": "VK_KHR_shader_subgroup_uniform_control_flow",
    "workgroupMemoryExplicitLayout": "VK_KHR_workgroup_memory_explicit_layout",
}

# What desktop GPUs with cooperative matrices have in common.
_COMMON = frozenset({
    "cooperativeMatrix", "shaderFloat16", "shaderInt8", "shaderInt16", "shaderIntegerDotProduct",
    "shaderRoundingModeRTEFloat16", "shaderSignedZeroInfNanPreserveFloat16", "shaderSignedZeroInfNanPreserveFloat32",
    "storageBuffer8BitAccess", "storageBuffer16BitAccess",
    "subgroupArithmetic", "subgroupBallot", "subgroupShuffle", "vulkanMemoryModel",
})  # fmt: skip


def extensions_for(features: Collection[str]) -> list[str]:
    """The device extensions that must be enabled for these features."""
    return sorted({name for start, name in _EXTENSIONS.items() if any(each.startswith(start) for each in features)})


def push_constant_bytes(target: Target) -> int:
    return 256 if LARGE_PUSH_CONSTANTS in target.extensions else 128


def with_features(target: Target, offered: Collection[str]) -> Target:
    """The target with these Vulkan features, and all that follows from them."""
    needs = {
        Feature.FLOAT64: {"shaderFloat64"},
        Feature.INT64: {"shaderInt64"},
        Feature.WIDE_ATOMICS: {"shaderInt64", "shaderBufferInt64Atomics", "shaderSharedInt64Atomics"},
        Feature.FRAGMENT_ELEMENTS: {"cooperativeMatrix"},
    }
    # A conversion rounds either way unless it is told, and then the language's own is used.
    halves = frozenset([float16] if {"shaderFloat16", "shaderRoundingModeRTEFloat16"} <= set(offered) else [])
    return target.replace(
        extensions=frozenset(offered),
        features=frozenset(feature for feature, names in needs.items() if names <= set(offered)),
        conversions=halves,
        narrow_arithmetic=halves,
        hardware_mma=target.hardware_mma if "cooperativeMatrix" in offered else (),
    )


def describe(name: str) -> Target:
    limits = Target(
        name=name,
        language="spirv",
        subgroup_size=32,
        max_workgroup_size=1024,
        max_shared_bytes=32768,
        max_buffer_bytes=2**31,
        processors=32,
        hardware_mma=(
            MmaConfig("cmma", 16, 16, 16, float16, float16, float32),
            MmaConfig("cmma", 16, 16, 16, float16, float16, float16),
            MmaConfig("cmma", 16, 16, 32, int8, int8, int32),
            MmaConfig("cmma", 16, 16, 32, uint8, uint8, uint32),
        ),
    )
    return with_features(limits, _COMMON)
