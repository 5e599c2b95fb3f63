"""An adapter's target. What WebGPU leaves to the driver is used only after a trial shows how it behaves."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from coopmat.dtypes import float16
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.runtime.webgpu import native
from coopmat.targets import Feature, Target, as_target
from coopmat.targets.webgpu import COMPONENT_STORES, F16, NAGA

FEATURES = ("shader-f16", "subgroup", "timestamp-query")

# AMD's and Intel's drivers choose a subgroup size for each shader, and wgpu cannot fix it.
_NVIDIA, _ONE_SIZE_NAMES = 0x10DE, ("Apple", "llvmpipe")

_SUBGROUP_TRIAL = """
@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) at: u32) {
  data[at] = subgroupAdd(data[at]);
}
"""
# A row holds an f32. It gets that packed as f16, then unpacked again, then passed through an f16 in memory.
_FLOAT16_TRIAL = """
enable f16;
@group(0) @binding(0) var<storage, read_write> data: array<vec4u>;
var<workgroup> halves: array<f16, 128>;
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) at: u32) {
  let packed = pack2x16float(vec2f(bitcast<f32>(data[at].x), 0));
  halves[at ^ 1] = f16(unpack2x16float(packed).x);
  workgroupBarrier();
  let stored = pack2x16float(vec2f(f32(halves[at ^ 1]), 0));
  data[at] = vec4u(packed, bitcast<u32>(unpack2x16float(packed).x), stored, 0);
}
"""
_WIDENING_TRIAL = """
@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) at: u32) {
  data[at] = bitcast<u32>(unpack2x16float(data[at]).x);
}
"""
# Four threads store one vector between them.
_COMPONENT_TRIAL = """
@group(0) @binding(0) var<storage, read_write> data: array<vec4u>;
var<workgroup> vectors: array<vec4u, 32>;
@compute @workgroup_size(128) fn main(@builtin(local_invocation_index) at: u32) {
  vectors[at / 4][at % 4] = at;
  workgroupBarrier();
  data[at / 4][at % 4] = vectors[31 - at / 4][at % 4];
}
"""
_TRIAL_THREADS = 128


def _run(device: Any, source: str, data: NDArray[np.uint32]) -> NDArray[np.uint32]:
    buffer = device.create_buffer_with_data(data=data, usage=wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": native.shader_module(device, source)})
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    encoder = device.create_command_encoder()
    commands = encoder.begin_compute_pass()
    commands.set_pipeline(pipeline)
    commands.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    commands.dispatch_workgroups(1)
    commands.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffer), np.uint32).reshape(data.shape)


def _subgroup_size(device: Any) -> int:
    info = device.adapter.info
    fixed = info["vendor_id"] == _NVIDIA or info["device"].startswith(_ONE_SIZE_NAMES)
    if not fixed or "subgroup" not in device.features:
        return 1
    sizes = np.unique(_run(device, _SUBGROUP_TRIAL, np.ones(_TRIAL_THREADS, np.uint32)))
    return int(sizes[0]) if len(sizes) == 1 else 1


def _has_exact_float16(device: Any) -> bool:
    """Whether f16 rounds to even and keeps subnormals, infinities and NaN. WGSL promises none of that."""
    if "shader-f16" not in device.features:
        return False
    # Quarter steps hit exact values, ties and both sides of a tie.
    steps = np.arange(16) / 4
    sizes = np.concatenate(
        [steps * 2.0**-24, 2.0**-14 + (steps - 2) * 2.0**-24, 1 + steps * 2.0**-10, 65472 + steps * 32]
    )
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    values[-3:] = 1e30, np.inf, np.nan
    rows = np.zeros((_TRIAL_THREADS, 4), np.uint32)
    rows[:, 0] = values.view(np.uint32)
    packed, unpacked, stored, _ = _run(device, _FLOAT16_TRIAL, rows).T
    expected = [float16.round(value) for value in values.tolist()]
    found = (
        packed.astype(np.uint16).view(np.float16),
        unpacked.view(np.float32),
        stored.astype(np.uint16).view(np.float16),
    )
    return all(np.array_equal(each, expected, equal_nan=True) for each in found)


def _widens_float16(device: Any) -> bool:
    """Whether unpacking an f16 keeps subnormals, infinities and NaN, even if packing one cannot be trusted."""
    # Of each sign and exponent, the least two.
    codes = np.array([number // 2 << 10 | number % 2 for number in range(_TRIAL_THREADS)], np.uint32)
    expected = codes.astype(np.uint16).view(np.float16)
    return np.array_equal(_run(device, _WIDENING_TRIAL, codes).view(np.float32), expected, equal_nan=True)


def _has_component_stores(device: Any) -> bool:
    if device.adapter.info["backend_type"] != "Vulkan":
        return False
    expected = np.arange(_TRIAL_THREADS, dtype=np.uint32).reshape(-1, 4)[::-1]
    return np.array_equal(_run(device, _COMPONENT_TRIAL, np.zeros(expected.shape, np.uint32)), expected)


def describe(device: Any, name: str) -> Target:
    info, limits, portable = device.adapter.info, device.limits, as_target("webgpu")
    software, exact = info["adapter_type"] == "CPU", _has_exact_float16(device)
    largest = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"])
    extensions = {NAGA: True, F16: exact, COMPONENT_STORES: _has_component_stores(device)}
    return portable.replace(
        name=name,
        subgroup_size=_subgroup_size(device),
        max_workgroup_size=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        max_shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_grid=(min(limits["max-compute-workgroups-per-dimension"], 2**31 - 1),) * 3,
        max_buffer_bytes=largest // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT,
        processors=(os.cpu_count() or 1) if software else portable.processors,
        features=portable.features | ({Feature.FLOAT16_WIDENING} if _widens_float16(device) else set()),
        conversions=frozenset([float16] if exact else []),
        software=software,
        extensions=frozenset(extension for extension, present in extensions.items() if present),
    )
