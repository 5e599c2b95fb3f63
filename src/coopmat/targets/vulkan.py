"""Vulkan with no device at hand. A real device's target is read from its driver."""

from __future__ import annotations

from coopmat.dtypes import float16, float32, int8, int32, uint8, uint32
from coopmat.targets.mma import MmaConfig
from coopmat.targets.target import Feature, Target

ARCHITECTURES = ("vulkan",)


def describe(name: str) -> Target:
    return Target(
        name=name,
        language="spirv",
        subgroup_size=32,
        max_workgroup_size=1024,
        max_shared_bytes=32768,
        max_buffer_bytes=2**31,
        processors=32,
        features=frozenset({Feature.FRAGMENT_ELEMENTS}),
        conversions=frozenset({float16}),
        hardware_mma=(
            MmaConfig("cmma", 16, 16, 16, float16, float16, float32),
            MmaConfig("cmma", 16, 16, 16, float16, float16, float16),
            MmaConfig("cmma", 16, 16, 32, int8, int8, int32),
            MmaConfig("cmma", 16, 16, 32, uint8, uint8, uint32),
        ),
    )
