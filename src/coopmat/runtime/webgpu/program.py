"""A kernel as compute pipelines."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import wgpu

from coopmat import ir
from coopmat.cache import Recent
from coopmat.codegen import wgsl
from coopmat.dtypes import Number
from coopmat.errors import UnavailableError
from coopmat.ir.passes import without_checks
from coopmat.runtime.device import Argument, Grid, Program
from coopmat.runtime.webgpu import native
from coopmat.runtime.webgpu.queue import Pipeline, Queue

# How many ways of overlapping its arguments a kernel keeps compiled.
_VARIANTS = 16


class WebGpuProgram(Program):
    """WebGPU forbids binding a written buffer twice. So arguments in one buffer get a shader that binds it once."""

    def __init__(self, device: Any, queue: Queue, kernel: ir.Kernel) -> None:
        super().__init__(without_checks(kernel))
        self._device, self._queue = device, queue
        self._arguments = [buffer.argument for buffer in self.kernel.buffers("global")]
        formats = "".join(parameter.type.dtype.numpy.char for parameter in self.kernel.parameters)
        self._uniforms = struct.Struct(f"<{formats}{-4 * len(formats) % 16}x")
        self._pipelines: Recent[Pipeline] = Recent(_VARIANTS)
        limit = device.limits["max-storage-buffers-per-shader-stage"]
        if len(self._arguments) > limit:
            raise UnavailableError(
                f"`{kernel.name}` uses {len(self._arguments)} arrays, and {kernel.target.name} allows {limit}"
            )

    def _compile(self, bindings: tuple[int, ...]) -> Pipeline:
        self._queue.check_process()
        code, device = wgsl.generate(self.kernel, bindings), self._device
        written = {bindings[self._arguments.index(number)] for number in self._written}
        types = ["storage" if each in written else "read-only-storage" for each in dict.fromkeys(bindings)]
        types += ["uniform"] * bool(self._uniforms.size)
        entries = [
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": type}}
            for at, type in enumerate(types)
        ]
        with native.reporting(f"compile `{self.kernel.name}`"):
            layout = device.create_bind_group_layout(entries=entries)
            handle = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": native.shader_module(device, code.source), "entry_point": code.entry_point},
            )
        return Pipeline(handle, layout)

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        buffers = [self.tensor(arguments, number).memory.owner for number in self._arguments]
        written = [self.tensor(arguments, number).memory.owner for number in self._written]
        bindings = tuple(buffers.index(buffer) if buffer in written else at for at, buffer in enumerate(buffers))
        pipeline = self._pipelines.get(bindings, lambda: self._compile(bindings))
        bound = [buffers[at] for at in dict.fromkeys(bindings)]
        self._queue.dispatch(pipeline, bound, self._uniforms.pack(*scalars), grid)
