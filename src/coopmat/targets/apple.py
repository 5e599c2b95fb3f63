"""Apple's GPUs, from the M1 on. No hardware has confirmed this.

The matrices are the Metal Shading Language Specification's SIMD-group matrices; mixed types go beyond it.
"""

from __future__ import annotations

from coopmat.dtypes import bfloat16, float16, float32
from coopmat.targets.mma import MmaConfig
from coopmat.targets.target import Feature, Target

ARCHITECTURES = ("apple7",)


def describe(name: str) -> Target:
    types = [(float16, float32), (float16, float16), (bfloat16, float32), (bfloat16, bfloat16), (float32, float32)]
    return Target(
        name=name,
        language="metal",
        subgroup_size=32,
        max_workgroup_size=1024,
        max_shared_bytes=32768,
        processors=8,
        features=frozenset({Feature.INT64}),
        conversions=frozenset({float16}),
        hardware_mma=tuple(MmaConfig("cmma", 8, 8, 8, dtype, dtype, acc) for dtype, acc in types),
    )
