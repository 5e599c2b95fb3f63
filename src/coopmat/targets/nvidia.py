"""NVIDIA's architectures, Turing to Blackwell.

Layouts, shapes and the architecture that each needs are from the PTX ISA, sections 9.7.14.5 (mma) and
9.7.15.5 (wgmma).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from coopmat.dtypes import (
    DType,
    bfloat16,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
    uint32,
)
from coopmat.errors import InvalidConfigError
from coopmat.targets import codes, tcgen05
from coopmat.targets.layouts import LaneLayout, across, down
from coopmat.targets.mma import Layouts, MmaConfig, portable
from coopmat.targets.target import Feature, Rates, Target

# Name: (shared memory that one workgroup may opt in to, in KiB; multiprocessors of a typical card).
# The sizes are those of `cuda::arch_traits` in NVIDIA's CCCL. An "a" target has instructions that its successors lack.
ARCHITECTURES = {
    "sm_75": (64, 40),
    "sm_80": (163, 108),
    "sm_86": (99, 82),
    "sm_87": (163, 16),
    "sm_89": (99, 128),
    "sm_90": (227, 132),
    "sm_90a": (227, 132),
    "sm_100": (227, 148),
    "sm_100a": (227, 148),
    "sm_103": (227, 148),
    "sm_103a": (227, 148),
    "sm_110": (227, 20),
    "sm_120": (99, 170),
    "sm_120a": (99, 170),
    "sm_121": (99, 48),
}
# By version, from a typical card's data sheet. A device's own memory and cache replace these. GeForce cards sum in
# f32 at half speed, and Hopper's `mma` reaches under two thirds of its wgmma's rate.
_RATES = {
    75: Rates(5.0, 512, 4 << 20),  # T4
    80: Rates(12.7, 1024, 40 << 20),  # A100
    86: Rates(6.7, 256, 6 << 20),  # RTX 3090
    87: Rates(9.8, 1024, 4 << 20),  # AGX Orin
    89: Rates(3.1, 256, 72 << 20),  # RTX 4090
    90: Rates(12.8, 1300, 50 << 20),  # H100
    100: Rates(27.5, 1024, 126 << 20),  # B200
    103: Rates(27.5, 1024, 126 << 20),  # B300
    110: Rates(8.7, 1024, 32 << 20),  # AGX Thor
    120: Rates(4.4, 256, 96 << 20),  # RTX 5090
    121: Rates(2.3, 512, 24 << 20),  # GB10
}
# For each major version of CUDA that we support, the first driver that runs it.
FIRST_DRIVERS = {12: 525, 13: 580}
REGISTER_FILE = 65536
WARPGROUP_SIZE = 128
# A multiprocessor deals its subgroups out to so many schedulers, each with its own tensor core.
SCHEDULERS = 4
MAX_ARRIVALS = 2**20 - 1
MAX_CLUSTER = 8
# How an H200's multiprocessors are grouped, to judge by how many clusters of each size its driver admits.
_HOPPER_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2)
TMA_MAX_BOX = 256
TMA_MAX_RANK = 5
TMA_SHARED_ALIGNMENT = 128

_FIRST_VERSION = {
    Feature.FLOAT64: 75,
    Feature.FLOAT64_MATH: 75,
    Feature.INT64: 75,
    Feature.LDMATRIX: 75,
    Feature.NAMED_BARRIERS: 75,
    Feature.PRINT: 75,
    Feature.WIDE_ATOMICS: 75,
    Feature.ASYNC_COPY: 80,
    Feature.MBARRIER: 80,
    Feature.CLUSTERS: 90,
    Feature.OVERLAPPED_LAUNCH: 90,
    Feature.STMATRIX: 90,
    Feature.TMA: 90,
}
_BYTE_PAIRS = tuple(product((int8, uint8), repeat=2))
_FLOAT8_PAIRS = tuple(product((float8_e4m3, float8_e5m2), repeat=2))


def resident_clusters(processors: int, size: int) -> int:
    """How many clusters run at once, with one workgroup on each multiprocessor.

    A cluster lies within one group of multiprocessors. Other cards are taken to be grouped no better than these.
    """
    known = sum(_HOPPER_GROUPS)
    if size <= 2:
        return max(1, processors // size)
    fitting = sum(group // size for group in _HOPPER_GROUPS)
    return max(1, fitting if processors == known else int(0.9 * fitting * processors / known))


def registers_each(threads: int) -> int:
    """How many registers each thread can start with, if so many share a multiprocessor. They come in eights."""
    return REGISTER_FILE // threads // 8 * 8


def version(name: str) -> int:
    return int(name.removeprefix("sm_").removesuffix("a"))


@cache
def _layouts(m: int, n: int, k: int, bits: int) -> Layouts:
    """Every instruction is built of blocks of 8 rows, in which four lanes share a row, a register each."""

    def blocks(rows: int, columns: int, packed: int) -> LaneLayout:
        warps = max(1, rows // 16)
        return LaneLayout(
            (across(4, packed), down(8), down(warps, 16)),
            (across(packed), down(rows // warps // 8, 8), across(columns // (4 * packed), 4 * packed)),
        )

    packed = max(1, 32 // bits)
    return Layouts(blocks(m, k, packed), blocks(8, k, packed).transposed, blocks(m, n, 2))


def _instruction(m: int, n: int, k: int, a: DType, b: DType, acc: DType) -> MmaConfig:
    return MmaConfig("wgmma" if m == 64 else "mma", m, n, k, a, b, acc, _layouts=_layouts(m, n, k, a.bits))


def _warp_instructions(capability: int) -> Iterator[MmaConfig]:
    """Best first within each type."""
    byte_types = [*((a, b, int32) for a, b in _BYTE_PAIRS), (uint8, uint8, uint32)]
    table = [
        (80, (16, 8, 16), [(float16, float16, float32), (float16, float16, float16)]),
        (75, (16, 8, 8), [(float16, float16, float32), (float16, float16, float16)]),
        (80, (16, 8, 16), [(bfloat16, bfloat16, float32)]),
        (80, (16, 8, 8), [(bfloat16, bfloat16, float32), (tfloat32, tfloat32, float32)]),
        (90, (16, 8, 8), [(float64, float64, float64)]),
        (80, (8, 8, 4), [(float64, float64, float64)]),
        (80, (16, 8, 32), byte_types),
        (75, (8, 8, 16), byte_types),
        (89, (16, 8, 32), [(a, b, float32) for a, b in _FLOAT8_PAIRS]),
    ]
    for first, shape, combinations in table:
        for types in combinations if capability >= first else []:
            yield _instruction(*shape, *types)
            if types[2] is int32:
                yield replace(_instruction(*shape, *types), saturating=True)


def _portable_configurations(instructions: tuple[MmaConfig, ...]) -> Iterator[MmaConfig]:
    best: dict[str, MmaConfig] = {}
    for instruction in instructions:
        best.setdefault(instruction._describe_types(), instruction)
    for instruction in best.values():
        depth = max(instruction.k, 16 if instruction.a_dtype.bits <= 16 else 8)
        yield portable(instruction, 16, 16, depth)
        yield portable(instruction, 32, 8, depth)


def _warpgroup_instructions() -> Iterator[MmaConfig]:
    for a, b, acc in [
        (float16, float16, float32),
        (float16, float16, float16),
        (bfloat16, bfloat16, float32),
        (tfloat32, tfloat32, float32),
        *((a, b, float32) for a, b in _FLOAT8_PAIRS),
        *((a, b, int32) for a, b in _BYTE_PAIRS),
        (uint8, uint8, uint32),
    ]:
        for n in range(256, 0, -8):
            if acc.is_float or n <= 32 or n % 16 == 0:
                yield _instruction(64, n, 256 // a.bits, a, b, acc)


def _scaled_instructions() -> Iterator[MmaConfig]:
    """In bytes, each has the layouts of the 8-bit instruction."""
    plain = _instruction(16, 8, 32, uint8, uint8, float32)
    for scale, block in ((codes.ue8m0, 32), (codes.ue4m3, 16)):
        yield replace(plain, k=64, a_dtype=codes.e2m1, b_dtype=codes.e2m1, scale_dtype=scale, scale_block=block)
    for a, b in product((float8_e4m3, float8_e5m2, codes.e3m2, codes.e2m3, codes.e2m1), repeat=2):
        yield replace(plain, a_dtype=a, b_dtype=b, scale_dtype=codes.ue8m0, scale_block=32)


def describe(name: str) -> Target:
    shared_kib, processors = ARCHITECTURES[name]
    capability = version(name)
    features = {feature for feature, first in _FIRST_VERSION.items() if capability >= first}
    instructions = tuple(_warp_instructions(capability))
    configurations = (*_portable_configurations(instructions), *instructions)
    if name.endswith("a"):
        features.add(Feature.REGISTER_REALLOCATION)
    if name == "sm_120a":
        configurations += tuple(_scaled_instructions())
    if name == "sm_90a":
        features.add(Feature.WGMMA)
        configurations += tuple(_warpgroup_instructions())
    if name in tcgen05.ARCHITECTURES:
        features.add(Feature.TCGEN05)
        configurations += tcgen05.instructions(tcgen05.ARCHITECTURES[name])

    def since(*types: tuple[DType, int]) -> frozenset[DType]:
        return frozenset(dtype for dtype, first in types if capability >= first)

    return Target(
        name=name,
        language="cuda",
        subgroup_size=32,
        max_workgroup_size=1024,
        max_shared_bytes=shared_kib * 1024,
        max_grid=(2**31 - 1, 65535, 65535),
        registers=255,
        processors=processors,
        _rates=_RATES[capability],
        features=frozenset(features),
        conversions=since((float16, 75), (bfloat16, 80), (tfloat32, 80), (float8_e4m3, 89), (float8_e5m2, 89)),
        narrow_arithmetic=since((float16, 75), (bfloat16, 90)),
        _narrow_fma=since((bfloat16, 80)),
        hardware_mma=configurations,
    )


def imitation(card: Target, name: str) -> Target:
    """The card with only the features, instructions and shared memory that it has in common with that architecture."""
    if name not in ARCHITECTURES:
        raise InvalidConfigError(f"{name!r} is not one of {', '.join(ARCHITECTURES)}")
    other = describe(name)
    return card.replace(
        max_shared_bytes=min(card.max_shared_bytes, other.max_shared_bytes),
        features=card.features & other.features,
        conversions=card.conversions & other.conversions,
        narrow_arithmetic=card.narrow_arithmetic & other.narrow_arithmetic,
        _narrow_fma=card._narrow_fma & other._narrow_fma,
        hardware_mma=tuple(each for each in other.hardware_mma if each in card._mma_set),
    )
