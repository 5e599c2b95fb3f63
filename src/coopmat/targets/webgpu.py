"""WebGPU with no device at hand: the specification's default limits."""

from __future__ import annotations

from coopmat.targets.target import Target

ARCHITECTURES = ("webgpu",)


def describe(name: str) -> Target:
    return Target(
        name=name,
        language="wgsl",
        subgroup_size=1,
        max_workgroup_size=256,
        max_shared_bytes=16384,
        max_buffer_bytes=2**27,
        processors=32,
    )
