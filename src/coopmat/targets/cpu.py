"""CPUs: a subgroup of one, and wide vectors."""

from __future__ import annotations

from coopmat.dtypes import float16, int64
from coopmat.targets.target import Feature, Target

ARCHITECTURES = ("cpu",)


def describe(name: str) -> Target:
    return Target(
        name=name,
        language="llvm",
        subgroup_size=1,
        max_workgroup_size=1024,
        max_shared_bytes=4 << 20,
        max_grid=(2**31 - 1,) * 3,
        vector_bytes=32,
        index_dtype=int64,
        serial=True,
        features=frozenset(
            {
                Feature.FLOAT64,
                Feature.FLOAT64_MATH,
                Feature.INT64,
                Feature.PRINT,
                Feature.UNALIGNED_VECTORS,
                Feature.WIDE_ATOMICS,
            }
        ),
        conversions=frozenset({float16}),
    )
