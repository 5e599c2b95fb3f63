"""Launches a cubin."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from coopmat.dtypes import Number, float32, float64, int32, int64, uint32, uint64
from coopmat.errors import OperandValueError
from coopmat.lang.storage import CHUNK_BYTES
from coopmat.runtime.cuda.driver import Context, api, check, despite_captures, in_context
from coopmat.runtime.origin import Image, Map
from coopmat.runtime.program import Argument, Binder, Bound, Grid, Program, addresses_of
from coopmat.runtime.tensor import Memory

if TYPE_CHECKING:
    from coopmat.runtime.cuda.device import CudaDevice

_FORMATS = {int32: "i", uint32: "I", int64: "q", uint64: "Q", float32: "f", float64: "d"}
_TENSOR_MAP_BYTES = 128


class CudaProgram(Program):
    def __init__(self, device: CudaDevice, image: Image) -> None:
        super().__init__(interface := image.interface)
        self._device, self._context = device, device._context
        self._function = self._load(image)
        self._arrays = {*interface.buffers, *(each.argument for each in interface.maps)}

        # A launch's block of memory holds a pointer to each parameter, and then the parameters.
        formats = [f"{_TENSOR_MAP_BYTES}s"] * len(interface.maps) + ["Q"] * len(interface.buffers)
        formats += [_FORMATS[each.dtype] for each in interface.scalars]
        self._layout = struct.Struct(f"={len(formats)}Q{''.join(formats)}")
        self._offsets = [*itertools.accumulate(map(struct.calcsize, formats), initial=8 * len(formats))][:-1]
        self._block_type = ctypes.c_uint64 * (self._layout.size // 8 + 1)

    @functools.cached_property
    @in_context
    def resident(self) -> int:
        """How many workgroups run at once, given the registers and shared memory that this code takes."""
        threads, cluster, shared_bytes = self.interface.threads, self.interface.cluster, self.interface.shared_bytes
        if cluster > 1:
            config = _config((cluster, 1, 1), threads, shared_bytes, False, 0)
            return max(1, int(check(api.cuOccupancyMaxActiveClusters(self._function, config)))) * cluster
        each = check(api.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, shared_bytes))
        return max(1, int(each)) * self._device.target.processors

    @in_context
    def _load(self, image: Image) -> Any:
        module = check(api.cuModuleLoadData(image.binary))
        weakref.finalize(self, _unload, self._context, module).atexit = False
        function = check(api.cuModuleGetFunction(module, image.entry_point.encode()))
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(api.cuFuncSetAttribute(function, limit, self.interface.shared_bytes))
        return function

    @in_context
    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        launch = self.binder(arguments, scalars, grid)(addresses_of(arguments), stream)
        self._device._claim(stream, [self.tensor(arguments, number).memory for number in self._arrays], self)
        launch()

    def binder(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid) -> Binder:
        interface, context = self.interface, self._context
        maps = [self._map_of(each, arguments) for each in interface.maps]

        def bind(addresses: Sequence[int], stream: int) -> Bound:
            start = ctypes.addressof(block := self._block_type())
            self._layout.pack_into(
                block,
                0,
                *map(start.__add__, self._offsets),
                *[
                    _encode(context, layout, at if number is None else addresses[number] + at)
                    for number, at, layout in maps
                ],
                *map(addresses.__getitem__, interface.buffers),
                *scalars,
            )
            config = _config(grid, interface.threads, interface.shared_bytes, interface.overlapped, stream)
            return functools.partial(self._launch, config, start, block)

        return bind

    def _launch(self, config: Any, parameters: int, _owner: object) -> None:
        # The context is nearly always current already. If it is not, the driver refuses, and nothing has happened.
        if api.cuLaunchKernelEx(config, self._function, parameters, 0)[0]:
            check(self._context.run(api.cuLaunchKernelEx, config, self._function, parameters, 0))

    def _map_of(self, description: Map, arguments: Sequence[Argument]) -> tuple[int | None, int, _MapLayout]:
        """The argument whose memory it maps and the offset there, or None and an address; and the rest of the map."""
        tensor = self.tensor(arguments, description.argument)
        itemsize, rank = tensor.dtype.itemsize, len(tensor.shape)
        if 0 not in tensor.shape:
            layout = _map_layout(description, itemsize, tensor.shape, tensor.strides)
            return description.argument, tensor.offset * itemsize, layout
        if description.is_stored:
            name = self.interface.argument_names[description.argument]
            raise OperandValueError(f"TMA cannot store to `{name}`, which is empty")
        # No map can be empty. One of a single zero reads as zeros everywhere, just the same.
        return None, self._zero.address, _map_layout(description, itemsize, (1,) * rank, (0,) * rank)

    @functools.cached_property
    @in_context
    def _zero(self) -> Memory:
        memory = self._device._allocate(CHUNK_BYTES, 0)
        self._device._upload(memory, np.zeros(CHUNK_BYTES, np.uint8), 0)
        return memory


def _unload(context: Context, module: Any) -> None:
    if context.usable:
        context.run(despite_captures, api.cuModuleUnload, module)


@functools.lru_cache(maxsize=1024)
def _config(grid: Grid, threads: int, shared_bytes: int, overlapped: bool, stream: int) -> Any:
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if overlapped:
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class _MapLayout:
    """The driver's arguments but for the address. They take far longer to make than a map does."""

    def __init__(self, description: Map, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        axes = description.axes
        # A copy needs only the element's size, and zero is the same bits in every type.
        element = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[itemsize]
        swizzle = f"{description.swizzle}B" if description.swizzle else "NONE"
        self.before = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"), len(axes)
        self.after = (
            [api.cuuint64_t(shape[axis]) for axis in axes],
            [api.cuuint64_t(strides[axis] * itemsize if shape[axis] > 1 else 16) for axis in axes[1:]]
            or [api.cuuint64_t(16)],
            [api.cuuint32_t(extent) for extent in description.box],
            [api.cuuint32_t(1)] * len(axes),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )


_map_layout = functools.lru_cache(maxsize=1024)(_MapLayout)


@functools.lru_cache(maxsize=4096)
def _encode(context: Context, layout: _MapLayout, address: int) -> bytes:
    encoded = check(context.run(api.cuTensorMapEncodeTiled, *layout.before, address, *layout.after))
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
