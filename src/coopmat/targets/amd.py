"""AMD's architectures. Layouts are from AMD's matrix instruction calculator."""

from __future__ import annotations

from coopmat.dtypes import DType, bfloat16, float16, float32, int8, int32
from coopmat.targets.layouts import LaneLayout, across, copies, down
from coopmat.targets.mma import Layouts, MmaConfig, portable
from coopmat.targets.target import Feature, Target

# Name: (subgroup size, compute units of a typical card).
ARCHITECTURES = {"gfx90a": (64, 104), "gfx942": (64, 304), "gfx1100": (32, 96), "gfx1201": (32, 64)}


def _instruction(name: str, dtype: DType, acc_dtype: DType) -> MmaConfig:
    if name == "gfx1100":
        a = LaneLayout((down(16), copies(2)), (across(16),))
        acc = LaneLayout((across(16), down(2)), (down(8, 2),))
    elif name == "gfx1201":
        run = 64 // dtype.bits
        a = LaneLayout((down(16), across(2, run)), (across(run), across(8 // run, 8)))
        acc = LaneLayout((across(16), down(2, 8)), (down(8),))
    else:
        run = 8 if name == "gfx942" and dtype.bits == 8 else 4
        a = LaneLayout((down(16), across(4, run)), (across(run),))
        acc = LaneLayout((across(16), down(4, 4)), (down(4),))
    return MmaConfig("mma", 16, 16, a.shape[1], dtype, dtype, acc_dtype, layouts=Layouts(a, a.transposed, acc))


def describe(name: str) -> Target:
    subgroup_size, processors = ARCHITECTURES[name]
    instructions = [_instruction(name, *types) for types in ((float16, float32), (bfloat16, float32), (int8, int32))]
    return Target(
        name=name,
        language="hip",
        subgroup_size=subgroup_size,
        max_workgroup_size=1024,
        max_shared_bytes=65536,
        registers=256,
        processors=processors,
        features=frozenset({Feature.FLOAT64, Feature.INT64, Feature.WIDE_ATOMICS}),
        conversions=frozenset({float16}),
        hardware_mma=(*(portable(each, *each.shape) for each in instructions), *instructions),
    )
