"""WebGPU with no device at hand: the specification's default limits, and the two dialects that have matrices."""

from __future__ import annotations

from coopmat.dtypes import float16, float32
from coopmat.targets.mma import MmaConfig
from coopmat.targets.target import Target

# What `Target.extensions` may hold.
F16 = "f16"
# The compiler is naga, which has subgroups without an `enable` line and cannot bitcast f16.
NAGA = "naga"
# Storing one component of a vector leaves the others alone. WGSL does not promise that; Vulkan does.
COMPONENT_STORES = "component_stores"
WGPU_MATRICES = "wgpu_cooperative_matrix"
DAWN_MATRICES = "chromium_experimental_subgroup_matrix"

_DIALECTS = {"webgpu-wgpu": {F16, NAGA, WGPU_MATRICES}, "webgpu-dawn": {F16, DAWN_MATRICES}}
ARCHITECTURES = ("webgpu", *_DIALECTS)

# NVIDIA's and AMD's shape, then Apple's. No adapter has all of them.
_MATRICES = (
    MmaConfig("cmma", 16, 16, 16, float16, float16, float32),
    MmaConfig("cmma", 16, 16, 16, float16, float16, float16),
    MmaConfig("cmma", 8, 8, 8, float16, float16, float32),
    MmaConfig("cmma", 8, 8, 8, float16, float16, float16),
    MmaConfig("cmma", 8, 8, 8, float32, float32, float32),
)


def describe(name: str) -> Target:
    has_matrices = name in _DIALECTS
    return Target(
        name=name,
        language="wgsl",
        subgroup_size=32 if has_matrices else 1,
        max_workgroup_size=256,
        max_shared_bytes=16384,
        max_buffer_bytes=2**27,
        processors=32,
        hardware_mma=_MATRICES if has_matrices else (),
        extensions=frozenset(_DIALECTS.get(name, ())),
    )
