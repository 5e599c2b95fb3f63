"""AMD's architectures. Layouts agree with AMD's matrix instruction calculator."""

from __future__ import annotations

from typing import Literal, NamedTuple

from coopmat.dtypes import DType, bfloat16, float16, float32, int8, int32
from coopmat.targets import families
from coopmat.targets.layouts import LaneLayout, across, copies, down
from coopmat.targets.mma import Layouts, MmaConfig, portable
from coopmat.targets.target import Feature, Target

Generation = Literal["cdna2", "cdna3", "rdna3", "rdna4"]


class Architecture(NamedTuple):
    generation: Generation
    # What clang calls the processors that share these layouts.
    family: str
    subgroup_size: int
    # Of a typical card.
    compute_units: int


ARCHITECTURES = {
    "gfx90a": Architecture("cdna2", "GFX9", 64, 104),
    "gfx942": Architecture("cdna3", "GFX9", 64, 304),
    "gfx1100": Architecture("rdna3", "GFX11", 32, 96),
    "gfx1201": Architecture("rdna4", "GFX12", 32, 64),
}
_MAX_WORKGROUP_SIZE = 1024
_FAMILIES = {"cdna2": families.CDNA, "cdna3": families.CDNA, "rdna3": families.RDNA3, "rdna4": families.RADEON}


def _instruction(generation: Generation, dtype: DType, acc_dtype: DType) -> MmaConfig:
    if generation == "rdna3":
        a = LaneLayout((down(16), copies(2)), (across(16),))
        acc = LaneLayout((across(16), down(2)), (down(8, 2),))
    elif generation == "rdna4":
        run = 64 // dtype.bits
        a = LaneLayout((down(16), across(2, run)), (across(run), across(8 // run, 8)))
        acc = LaneLayout((across(16), down(2, 8)), (down(8),))
    else:
        run = 8 if generation == "cdna3" and dtype.bits == 8 else 4
        a = LaneLayout((down(16), across(4, run)), (across(run),))
        acc = LaneLayout((across(16), down(4, 4)), (down(4),))
    return MmaConfig("mma", 16, 16, a.shape[1], dtype, dtype, acc_dtype, _layouts=Layouts(a, a.transposed, acc))


def describe(name: str) -> Target:
    architecture = ARCHITECTURES[name]
    family = _FAMILIES[architecture.generation]
    types = ((float16, float32), (bfloat16, float32), (int8, int32))
    instructions = [_instruction(architecture.generation, *each) for each in types]
    return Target(
        name=name,
        language="hip",
        subgroup_size=architecture.subgroup_size,
        max_workgroup_size=_MAX_WORKGROUP_SIZE,
        max_shared_bytes=65536,
        # A launch counts its threads along an axis in 32 bits.
        max_grid=((2**32 - 1) // _MAX_WORKGROUP_SIZE, 65535, 65535),
        registers=family.registers,
        _budget=family.budget and family.budget._replace(hoists_loads=True),
        processors=architecture.compute_units,
        features=frozenset({Feature.FLOAT64, Feature.INT64, Feature.WIDE_ATOMICS}),
        conversions=frozenset({float16}),
        hardware_mma=(*(portable(each, *each.shape) for each in instructions), *instructions),
    )
