"""Devices that take WGSL where the `wgpu` package cannot: through Dawn, and through a newer naga onto Vulkan."""

import atexit
import base64
import dataclasses
import functools
import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import open_device, require_program, with_target

import coopmat as cm
from coopmat.codegen import wgsl
from coopmat.dtypes import as_dtype
from coopmat.ir.passes import without_checks
from coopmat.runtime.device import Device
from coopmat.runtime.origin import Image, Interface
from coopmat.runtime.program import Program
from coopmat.runtime.tensor import Memory
from coopmat.runtime.vulkan.estimates import count_operations
from coopmat.runtime.vulkan.program import VulkanProgram

# SPIR-V opcodes.
_CAPABILITY, _TYPE_ARRAY, _DECORATE, _CONTROL_BARRIER = 17, 28, 71, 224
# f16 in uniforms and in stage inputs: naga declares them for any f16, and our Vulkan device does not enable them.
_UNUSED_CAPABILITIES = (4434, 4436)


class Rejected(Exception):
    """What a compiler said."""


@functools.cache
def _node():
    if "COOPMAT_NODE_MODULES" not in os.environ:
        pytest.skip("naga and Dawn are not installed; see .ci/tools/webgpu.sh")
    command = [require_program("node"), Path(__file__).with_name("compilers.mjs")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def _ask(command, **arguments):
    print(json.dumps({"command": command, **arguments}), file=_node().stdin, flush=True)
    answer = json.loads(_node().stdout.readline())
    if "error" in answer:
        raise Rejected(answer["error"])
    return answer["result"]


def naga_spirv(source):
    """naga's translation, less the declarations that Vulkan's validation objects to."""
    words = np.frombuffer(base64.b64decode(_ask("translate", source=source, to="spirv")), np.uint32).tolist()
    header, instructions, at = words[:5], [], 5
    while at < len(words):
        instructions.append(words[at : (at := at + (words[at] >> 16))])
    header[1] = 0x00010300  # it says version 1.0, which has no subgroups
    sized = {each[1] for each in instructions if each[0] & 0xFFFF == _TYPE_ARRAY}
    for each in instructions:
        opcode = each[0] & 0xFFFF
        if opcode == _CONTROL_BARRIER:  # `storageBarrier` gets a device's scope, which it does not declare
            each[2] = each[1]
        if opcode == _DECORATE and each[1] in sized:  # workgroup arrays get a stride, which only buffers may have
            each.clear()
        if opcode == _CAPABILITY and each[1] in _UNUSED_CAPABILITIES:
            each.clear()
    return np.concatenate([header, *instructions]).astype(np.uint32).tobytes()


@functools.cache
def _dawn_adapter():
    return _ask("open") or pytest.skip("Dawn found no adapter")


def dawn_validate(source, details):
    _dawn_adapter()
    _ask("compile", source=source, details=details)


class _DawnProgram(Program):
    def __init__(self, kernel):
        super().__init__(Interface.of(kernel))
        self.kernel = kernel

    def dispatch(self, arguments, scalars, grid, stream):
        stores = [arguments[buffer.argument].memory.owner for buffer in self.kernel.buffers("global")]
        bindings = [list(map(id, stores)).index(id(store)) for store in stores]
        code, stores = wgsl.generate(self.kernel, bindings), [stores[at] for at in dict.fromkeys(bindings)]
        formats = "".join(parameter.type.dtype.numpy.char for parameter in self.kernel.parameters)
        uniforms = struct.pack(f"<{formats}{-4 * len(formats) % 16}x", *scalars)
        *buffers, uniforms = (base64.b64encode(each).decode() for each in (*stores, uniforms))
        results = _ask("run", source=code.source, details=code.details, buffers=buffers, uniforms=uniforms, grid=grid)
        for store, result in zip(stores, results, strict=True):
            store[:] = np.frombuffer(base64.b64decode(result), np.uint8)


class Dawn(Device):
    """Its arrays stay here, and travel to Node for each launch."""

    description = "Dawn under Node"

    def __init__(self, target):
        self.name, self.target = f"dawn:{target.name}", target

    def synchronize(self):
        pass

    def _load(self, origin):
        return _DawnProgram(without_checks(origin.kernel))

    def _allocate(self, nbytes, stream):
        return Memory(self, 0, nbytes, np.zeros(nbytes, np.uint8))

    def _upload(self, memory, data, stream):
        memory.owner[: data.size] = data

    def _download(self, memory, start, stop, stream):
        return memory.owner[start:stop].copy()


@functools.cache
def portable():
    """The plain "webgpu" target, through the compiler that Chromium uses."""
    _dawn_adapter()
    return Dawn(cm.target("webgpu").replace(software=True))


@functools.cache
def dawn(operands=("f16", "f32")):
    """Dawn's dialect, with the driver's subgroups and the matrices that it lists for these types."""
    adapter = _dawn_adapter()
    matrices = tuple(
        cm.MmaConfig("cmma", m, n, k, as_dtype(operand), as_dtype(operand), as_dtype(result))
        for m, n, k, operand, result in adapter["matrices"]
        if operand in operands
    )
    (size,) = set(adapter["subgroupSizes"])
    return Dawn(cm.target("webgpu-dawn").replace(subgroup_size=size, hardware_mma=matrices, software=True))


class _NagaProgram(VulkanProgram):
    def _image(self, overlapping):
        assert not overlapping
        code = wgsl.generate(without_checks(self._origin.kernel))
        naga_spirv(code.source)
        # Our Vulkan runtime has no uniform buffers, and a storage buffer of scalars is laid out the same.
        binary = naga_spirv(code.source.replace("var<uniform>", "var<storage>"))
        details = {"push_constants": False, "required_subgroup_size": code.details["subgroup_size"]}
        details |= {"operations": count_operations(code.kernel), "atomics": True}
        return Image.of(dataclasses.replace(code, binary=binary, details=details))


@functools.cache
def naga():
    """wgpu's dialect, with those of the Vulkan driver's matrices that it can name."""
    vulkan, dialect = open_device("vulkan"), cm.target("webgpu-wgpu")
    matrices = tuple(mma for mma in dialect.hardware_mma if mma in vulkan.target.hardware_mma)
    target = dialect.replace(subgroup_size=vulkan.target.subgroup_size, hardware_mma=matrices, software=True)
    device = with_target(vulkan, target)
    device._load = functools.partial(_NagaProgram, device)
    return device
