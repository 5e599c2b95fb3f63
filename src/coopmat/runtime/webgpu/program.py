"""A kernel as compute pipelines."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import wgpu

from coopmat.cache import Recent
from coopmat.codegen import wgsl
from coopmat.dtypes import Number
from coopmat.errors import UnavailableError
from coopmat.ir.passes import without_checks
from coopmat.runtime.origin import Image, Origin
from coopmat.runtime.program import Argument, Grid, Program
from coopmat.runtime.webgpu import native
from coopmat.runtime.webgpu.queue import Dispatch, Pipeline, Queue
from coopmat.worker import wgpu_worker

# How many ways of overlapping its arguments a kernel keeps compiled.
_VARIANTS = 16


class WebGpuProgram(Program):
    """WebGPU forbids binding a written buffer twice. So arguments in one buffer get a shader that binds it once."""

    def __init__(self, device: Any, queue: Queue, origin: Origin) -> None:
        self._device, self._queue, self._origin = device, queue, origin
        self._disjoint = self._image(None)
        super().__init__(interface := self._disjoint.interface)
        formats = "".join(each.dtype.numpy.char for each in interface.scalars)
        self._uniforms = struct.Struct(f"<{formats}{-4 * len(formats) % 16}x")
        self._pipelines: Recent[Pipeline] = Recent(_VARIANTS)
        limit = device.limits["max-storage-buffers-per-shader-stage"]
        if len(interface.buffers) > limit:
            raise UnavailableError(
                f"`{interface.name}` uses {len(interface.buffers)} arrays, and this device allows {limit}"
            )

    def _image(self, bindings: tuple[int, ...] | None) -> Image:
        return self._origin.image(lambda kernel: wgsl.generate(without_checks(kernel), bindings), bindings)

    def _compile(self, bindings: tuple[int, ...]) -> Pipeline:
        self._queue.check_process()
        return self._create(self._disjoint if len(set(bindings)) == len(bindings) else self._image(bindings), bindings)

    @wgpu_worker.runs
    def _create(self, image: Image, bindings: tuple[int, ...]) -> Pipeline:
        device = self._device
        written = {bindings[self.interface.buffers.index(number)] for number in self.interface.written}
        types = ["storage" if each in written else "read-only-storage" for each in dict.fromkeys(bindings)]
        types += ["uniform"] if self._uniforms.size else []
        entries = [
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": type}}
            for at, type in enumerate(types)
        ]
        with native.reporting(f"compile `{self.interface.name}`"):
            layout = device.create_bind_group_layout(entries=entries)
            handle = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={
                    "module": native.shader_module(device, image.binary.decode()),
                    "entry_point": image.entry_point,
                },
            )
        return Pipeline(handle, layout)

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        self._queue.dispatch(self.describe(arguments, scalars, grid))

    def describe(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid) -> Dispatch:
        buffers = [self.tensor(arguments, number).memory.owner for number in self.interface.buffers]
        written = [self.tensor(arguments, number).memory.owner for number in self.interface.written]
        bindings = tuple(buffers.index(buffer) if buffer in written else at for at, buffer in enumerate(buffers))
        pipeline = self._pipelines.get(bindings, lambda: self._compile(bindings))
        bound = [buffers[at] for at in dict.fromkeys(bindings)]
        return Dispatch(pipeline, bound, self._uniforms.pack(*scalars), grid)
