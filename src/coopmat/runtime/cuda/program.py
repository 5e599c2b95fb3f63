"""Launches a cubin."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from coopmat.codegen import Code
from coopmat.dtypes import Number, float32, float64, int32, int64, uint32, uint64
from coopmat.errors import OperandValueError
from coopmat.ir import TensorMap
from coopmat.runtime.cuda.driver import Context, api, check
from coopmat.runtime.device import Argument, Grid, Program
from coopmat.runtime.tensor import Tensor

if TYPE_CHECKING:
    from coopmat.runtime.cuda.device import CudaDevice

_FORMATS = {int32: "i", uint32: "I", int64: "q", uint64: "Q", float32: "f", float64: "d"}
_TENSOR_MAP_BYTES = 128


class CudaProgram(Program):
    def __init__(self, device: CudaDevice, code: Code) -> None:
        super().__init__(code.kernel)
        kernel, self._device = code.kernel, device
        with device.context:
            module = check(api.cuModuleLoadData(code.binary))
            weakref.finalize(self, _unload, device.context, module).atexit = False
            self._function = check(api.cuModuleGetFunction(module, code.entry_point.encode()))
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(api.cuFuncSetAttribute(self._function, limit, kernel.shared_bytes))
        self._buffers = [buffer.argument for buffer in kernel.buffers("global")]
        self._arrays = {*self._buffers, *(each.buffer.argument for each in kernel.tensor_maps)}

        # One block of parameters, refilled under the lock for each launch; the driver copies it.
        formats = [f"{_TENSOR_MAP_BYTES}s"] * len(kernel.tensor_maps) + ["Q"] * len(self._buffers)
        formats += [_FORMATS[parameter.type.dtype] for parameter in kernel.parameters]
        self._layout = struct.Struct("=" + "".join(formats))
        self._block = ctypes.create_string_buffer(self._layout.size + 1)
        offsets = [struct.calcsize("=" + "".join(formats[:count])) for count in range(len(formats))]
        self._pointers = (ctypes.c_void_p * len(formats))(*(ctypes.addressof(self._block) + each for each in offsets))
        self._lock = threading.Lock()

        self._config = config = api.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.geometry.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if kernel.overlapped:
            attribute = api.CUlaunchAttribute()
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        with self._device.context, self._lock:
            maps = [_tensor_map(each, self.tensor(arguments, each.buffer.argument)) for each in self.kernel.tensor_maps]
            addresses = [self.tensor(arguments, number).memory.address for number in self._buffers]
            self._device.claim(stream, [self.tensor(arguments, number).memory for number in self._arrays], self)
            self._layout.pack_into(self._block, 0, *maps, *addresses, *scalars)
            config = self._config
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.hStream = stream
            check(api.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._pointers), 0))


def _unload(context: Context, module: Any) -> None:
    if context.usable:
        with context:
            api.cuModuleUnload(module)


def _tensor_map(description: TensorMap, tensor: Tensor) -> bytes:
    if not tensor.size:
        raise OperandValueError(f"TMA cannot address `{description.buffer.name}`, which is empty")
    return _encode(description, tensor.address, tensor.shape, tensor.strides)


@functools.lru_cache(maxsize=1024)
def _encode(description: TensorMap, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    dtype, axes = description.buffer.dtype, description.axes
    # A copy needs only the element's size, and zero is the same bits in every type.
    element = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[dtype.itemsize]
    swizzle = f"{description.swizzle}B" if description.swizzle else "NONE"
    encoded = check(
        api.cuTensorMapEncodeTiled(
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(axes),
            address,
            [api.cuuint64_t(shape[axis]) for axis in axes],
            [api.cuuint64_t(strides[axis] * dtype.itemsize if shape[axis] > 1 else 16) for axis in axes[1:]]
            or [api.cuuint64_t(16)],
            [api.cuuint32_t(extent) for extent in description.box],
            [api.cuuint32_t(1)] * len(axes),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
