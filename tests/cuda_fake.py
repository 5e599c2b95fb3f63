"""A CUDA driver that runs nothing, and records what it is asked for."""

import collections
import ctypes
import gc
import itertools
import struct
import types

import pytest

from coopmat.runtime import locks

api = pytest.importorskip("cuda.bindings.driver")
OK = api.CUresult.CUDA_SUCCESS
Launch = collections.namedtuple("Launch", "stream grid parameters")


class Driver:
    """Its memory is never reused unless `reuses` is set. A stream is captured while it is in `capturing`."""

    def __init__(self, monkeypatch):
        gc.collect()  # or a real GPU's arrays, left by an earlier test, could be freed through this driver
        self.log, self.live, self.capturing, self.signals = [], {}, {}, {}
        self.reuses, self.room, self.context, self.needs_context = False, 1 << 40, 0, False
        self.version, self.capabilities, self.has_pools = api.CUDA_VERSION, [(9, 0)], True
        self._addresses, self._spare = itertools.count(1 << 40, 1 << 32), []
        answers = {
            "cuDeviceGetName": lambda *_: (OK, b"Fake\0"),
            "cuDriverGetVersion": lambda: (OK, self.version),
            "cuDeviceGetCount": lambda: (OK, len(self.capabilities)),
            "cuDeviceGet": lambda ordinal: (OK, ordinal),
            "cuCtxGetCurrent": lambda: (OK, self.context),
            "cuDeviceTotalMem": lambda _: (OK, 1 << 36),
            "cuGetErrorString": lambda _: (OK, b"it failed"),
            "cuStreamIsCapturing": lambda stream: (OK, int(stream in self.capturing)),
            "cuStreamGetCaptureInfo": lambda stream: (
                OK,
                int(stream in self.capturing),
                *[self.capturing.get(stream)] * 2,
            ),
            "cuUserObjectCreate": lambda lock, *_: (OK, lock),
            "cuGraphRetainUserObject": lambda graph, lock, *_: (OK, self.signals.setdefault(graph, lock)),
            "cuEventRecord": lambda event, stream: (OK, self.log.append(("record", stream))),
            "cuStreamWaitEvent": lambda stream, *_: (OK, self.log.append(("wait", stream))),
        }
        plain = (
            "cuInit cuDevicePrimaryCtxRetain cuCtxSynchronize cuModuleLoadData cuModuleGetFunction cuModuleUnload "
            "cuFuncSetAttribute cuMemPoolCreate cuMemPoolSetAttribute cuThreadExchangeStreamCaptureMode cuEventCreate "
            "cuEventDestroy cuMemcpyHtoDAsync cuStreamSynchronize"
        )
        answers |= dict.fromkeys(plain.split(), lambda *_: (OK, 1))
        answers |= {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}
        for name, answer in answers.items():
            monkeypatch.setattr(api, name, answer)

    @property
    def launches(self):
        return [each for each in self.log if isinstance(each, Launch)]

    def end_graph(self, number):
        locks.release(self.signals.pop(number))

    def cuDeviceGetAttribute(self, name, ordinal):
        attributes = {
            "MULTIPROCESSOR_COUNT": 132,
            "CLOCK_RATE": 1_980_000,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "L2_CACHE_SIZE": 50 << 20,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
            "MEMORY_POOLS_SUPPORTED": self.has_pools,
            "COMPUTE_CAPABILITY_MAJOR": self.capabilities[ordinal][0],
            "COMPUTE_CAPABILITY_MINOR": self.capabilities[ordinal][1],
        }
        return OK, attributes[name.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuCtxSetCurrent(self, context):
        self.context = context
        return (OK,)

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        return self.cuMemAlloc(nbytes) if self.has_pools else (api.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)

    def cuMemFree(self, address):
        return self.cuMemFreeAsync(address, None)

    def cuMemAlloc(self, nbytes):
        if nbytes > self.room:
            return api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        address = self._spare.pop() if self.reuses and self._spare else next(self._addresses)
        self.live[address] = nbytes
        return OK, address

    def cuMemFreeAsync(self, address, stream):
        del self.live[address]
        self._spare.append(address)
        self.log.append(("free", stream))
        return (OK,)

    def cuTensorMapEncodeTiled(self, element, rank, address, *_):
        data = ctypes.create_string_buffer(struct.pack("Q", address), 128)
        return OK, types.SimpleNamespace(getPtr=lambda: data)

    def cuTensorMapReplaceAddress(self, map, address):
        if self.needs_context and self.context != 1:
            return (api.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        assert map.getPtr() % 128 == address % 16 == 0
        ctypes.c_uint64.from_address(map.getPtr()).value = address
        return (OK,)

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        if self.needs_context and self.context != 1:
            return (api.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        # The parameters follow the pointers to them, and the last is taken to have four bytes.
        first = ctypes.c_uint64.from_address(pointers).value
        last = ctypes.c_uint64.from_address(first - 8).value
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        self.log.append(Launch(int(config.hStream), grid, ctypes.string_at(first, last + 4 - first)))
        return (OK,)
