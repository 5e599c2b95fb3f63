"""Quantized operands for tests, with their values worked out apart from the library's own decoders."""

import ml_dtypes
import numpy as np
from support import DEFAULT_DEVICES, DEVICES

import coopmat as cm

RANGES = {
    "q8f": (-128, 127), "q8s": (-127, 127), "q4f": (-8, 7), "q4s": (-7, 7), "q2f": (-2, 1), "q2s": (-1, 1),
    "q4_1": (0, 15), "q5_0": (-16, 15), "q5_1": (0, 31), "q4_k": (0, 15), "q5_k": (0, 31), "q6_k": (-32, 31),
}  # fmt: skip
FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
SCALES = {
    "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16,
    "ue8m0": ml_dtypes.float8_e8m0fnu, "ue4m3": ml_dtypes.float8_e4m3fn,
}  # fmt: skip
# Between them they have every kind of value, of scale and of block.
SCHEMES = [
    "q4s,block=128,scale=bf16", "q4f,block=64,scale=f16,zero_point", "q8s,store=native", "q8f,block=48,zero_point",
    "q2f,block=16x32,scale=f16", "q2s,block=1xall,scale=ue4m3", "e4m3,block=128x128", "e5m2,block=8x1,scale=bf16",
    "mxfp4", "mxfp8", "nvfp4", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k",
]  # fmt: skip


def on_devices(schemes):
    """Pairs of a device's name and a scheme, for what differs between GPUs only in code that other tests cover.

    By default the stand-ins for GPUs take turns, one simulator and one driver for each scheme. Devices that
    COOPMAT_TEST_DEVICES names run them all.
    """
    resting = [("sim:sm_90a", "webgpu"), ("sim:vulkan", "vulkan")] if ",".join(DEVICES) == DEFAULT_DEVICES else [(), ()]
    return [
        (name, each) for number, each in enumerate(schemes) for name in DEVICES if name not in resting[number // 2 % 2]
    ]


def extents_of(scheme, shape):
    block = [None] * len(shape) if scheme.block is None else np.atleast_1d(scheme.block).tolist()
    block = [1] * (len(shape) - len(block)) + block
    return [extent or max(size, 1) for extent, size in zip(block, shape, strict=True)]


def per_weight(entries, extents, shape):
    return entries[np.ix_(*(np.arange(size) // extent for size, extent in zip(shape, extents, strict=True)))]


def random_quantized(shape, scheme, device="cpu", seed=0):
    """A `QuantArray` of random codes and factors, and its weights in f32."""
    scheme, generator = cm.QuantScheme(str(scheme)), np.random.default_rng([seed, *shape])
    extents = extents_of(scheme, shape)

    def factor(low, high, dtype, span=1):
        own = [extent * span if extent > 1 else 1 for extent in extents]
        counts = [-(-size // extent) for size, extent in zip(shape, own, strict=True)]
        entries = generator.uniform(low, high, counts).astype(dtype)
        return entries, per_weight(entries.astype(np.float32), own, shape)

    if scheme.value in FLOATS:
        codes = (generator.standard_normal(shape) * 2).astype(FLOATS[scheme.value])
    else:
        codes = generator.integers(*RANGES[scheme.value], shape, np.int8, endpoint=True)
    values, zero_points, addend = codes.astype(np.float32), None, np.float32(0)
    if scheme.value.endswith("_k"):
        signed = scheme.value == "q6_k"
        inner, scale = factor(-128, 127, np.int8) if signed else factor(0, 63, np.uint8)
        outer, outer_scale = factor(0.001, 0.01, np.float16, 16 if signed else 8)
        scales, scale = (inner, outer), scale * outer_scale
        if not signed:
            (inner, offset), (outer, outer_offset) = factor(0, 63, np.uint8), factor(-0.1, -0.01, np.float16, 8)
            zero_points, addend = (inner, outer), offset * outer_offset
    else:
        scales, scale = factor(0.03, 0.5, SCALES[scheme.scale])
    if scheme.tensor_scale:
        scales, scale = (scales, np.float32(0.3)), scale * np.float32(0.3)
    if scheme.value.endswith("_1"):
        zero_points, addend = factor(-2, 1, np.float16)
    if scheme.zero_point:
        zero_points, zero = factor(*RANGES[scheme.value], np.int8)
        values = values - zero
    return cm.QuantArray.from_parts(codes, scales, scheme, zero_points, device=device), values * scale + addend
