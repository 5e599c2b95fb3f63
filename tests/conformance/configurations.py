"""Which of a target's matrix configurations each test takes."""

import numpy as np
from conformance.harness import random, rounded, small, wide

import coopmat as cm

# Emulated configurations share one implementation, so a few stand for all.
_EMULATED = (
    (cm.float32, cm.float32, cm.float32),
    (cm.int8, cm.uint8, cm.int32),
    (cm.float16, cm.float16, cm.float16),
    (cm.float8_e4m3, cm.float8_e5m2, cm.float32),
    (cm.float64, cm.float64, cm.float64),
)


def distinct(configurations, key):
    """The first for each key."""
    found = {}
    for each in configurations:
        found.setdefault(key(each), each)
    return list(found.values())


def in_hardware(device, *kinds):
    return [each for each in device.target.mma if each.kind in kinds and not each.emulated and not each.scale_dtype]


def emulated(device):
    """Five sets of types in the best shape, and then the other shape."""
    every = [each for each in device.target.mma if each.emulated]
    by_types = {types: each for each in reversed(every) for types in [(each.a_dtype, each.b_dtype, each.acc_dtype)]}
    other = next(each for each in every if each.shape != every[0].shape and each.a_dtype is cm.bfloat16)
    return [*(by_types[types] for types in _EMULATED if types in by_types), other]


def layout_of(mma, role):
    """What decides how a fragment moves and is computed with."""
    return mma.emulated, mma._dtype_of(role).bits, getattr(mma._layouts, role) if mma._layouts else mma._shape_of(role)


def stored(dtype):
    """The type of an array that holds such elements."""
    return cm.float32 if dtype is cm.tfloat32 else dtype


def operands(mma, m, n, k):
    """A, B and C twice over: numbers whose product is exact, then numbers that use every bit."""
    shapes = {"a": (m, k), "b": (k, n), "acc": (m, n)}
    for make in (small, random):
        yield [make(mma._dtype_of(role), shape, seed) for seed, (role, shape) in enumerate(shapes.items())]


def saturating_operands(mma, m, n, k):
    """Each sum moves one way only, so that it does not matter when it is clamped."""
    a, b = random(mma.a_dtype, (m, k), 1) & 127, random(mma.b_dtype, (k, n), 2) & 127
    if mma.a_dtype.is_signed:
        a[::2] *= -1
    if mma.b_dtype.is_signed:
        b[:, ::3] *= -1
    change = a.astype(np.int64) @ b
    low, high = mma.acc_dtype.bounds
    c = np.where(change < 0, low, high) - change // 2 * np.random.default_rng(0).integers(0, 5, (m, n))
    return a, b, c.astype(mma.acc_dtype.numpy), np.clip(c + change, low, high)


def converted(data, dtype):
    return rounded(wide(data), dtype) if dtype.is_float else data.astype(dtype.numpy)


def ptx_coordinates(mma, role, lane, element):
    """The formulas of the PTX ISA's "Matrix Fragments" sections, written apart from the targets' tables."""
    warp, group, member = lane // 32, lane % 32 // 4, lane % 4
    packed = 2 if role == "acc" else max(1, 32 // mma.a_dtype.bits)
    register, along = element // packed, member * packed + element % packed
    if role == "b":
        return along + 4 * packed * register, group
    halves = min(2, mma.m // 8)
    return 16 * warp + group + 8 * (register % halves), along + 4 * packed * (register // halves)
