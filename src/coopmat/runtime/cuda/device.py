"""An NVIDIA GPU and its memory."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from coopmat import codegen
from coopmat.codegen.cuda import nvrtc
from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.cuda.driver import Context, api, check, despite_captures, in_context
from coopmat.runtime.cuda.graphs import Graph, Keeper, capture_of
from coopmat.runtime.cuda.program import CudaProgram
from coopmat.runtime.device import Bytes, Device
from coopmat.runtime.origin import Origin
from coopmat.runtime.program import Program, fixed_places
from coopmat.runtime.recording import Step
from coopmat.runtime.tensor import Memory, Tensor
from coopmat.targets import as_target, nvidia
from coopmat.targets.target import Rates

# How much freed memory our pool keeps for the next call, rather than returning it to the system.
_POOL_KEEPS_BYTES = 1 << 30
# Even from the pool, scratch takes longer to get than a launch does. So a few streams each keep this much.
_WORKSPACE_BYTES, _WORKSPACES = 16 << 20, 8
# `_clock` keeps the GPU busy by filling this many bytes. A fill takes at least this long, far longer than queueing it.
_BALLAST_BYTES, _BALLAST_SECONDS, _MOST_FILLS = 128 << 20, 25e-6, 400
# CUDA's per-thread default stream: one handle that names a different stream in each thread.
_PER_THREAD_STREAM = 2


class _Thread(threading.local):
    def __init__(self) -> None:
        # The system gives an ended thread's number to a new one, so that would not do.
        self.token = object()


_thread = _Thread()


class Allocation:
    """Memory of our own. It is freed in the order of the stream that last used it."""

    def __init__(self, device: CudaDevice, stream: int, keeper: object, capture: int) -> None:
        # What the driver answered. It is put here by one call, so that no interrupt can lose the address.
        self.answers: list[tuple[Any, ...]] = []
        self.device = device
        self.use_on(stream, keeper)
        # If it was allocated within a graph, which then owns it, the number of that capture.
        self.capture = capture

    def use_on(self, stream: int, keeper: object) -> None:
        """`keeper` is whatever keeps that stream from being destroyed."""
        self.thread = _thread.token if stream == _PER_THREAD_STREAM else None
        self.stream, self.keeper = stream, keeper

    def last_stream(self) -> int:
        """No thread can name another's own stream, but the default stream waits for them all."""
        return self.stream if self.thread is None or self.thread is _thread.token else 0

    def fill(self, allocate: Callable[..., tuple[Any, ...]], *arguments: Any) -> int:
        self.answers.extend(itertools.starmap(allocate, [arguments]))
        return int(check(self.answers[0]))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The default is bound early, since at exit this module's names may be gone."""
        for status, address in getattr(self, "answers", ()):
            if not status and not is_finalizing():
                self.device._free(int(address), self.last_stream(), self.keeper, self.capture)


class _Timing(threading.local):
    stream = 0


class CudaDevice(Device):
    _has_launchers = True

    def __init__(self, ordinal: int, architecture: str) -> None:
        self._ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        self._handle = check(api.cuDeviceGet(ordinal))
        self.description = check(api.cuDeviceGetName(128, self._handle)).split(b"\0")[0].decode()
        self.target = as_target(architecture).replace(
            processors=_attribute(self._handle, "MULTIPROCESSOR_COUNT"),
            max_shared_bytes=_attribute(self._handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            max_buffer_bytes=check(api.cuDeviceTotalMem(self._handle)),
        )
        self.target = self.target.replace(_rates=self._measured_rates())
        # Some virtual GPUs have no memory pools, and nor do those in Windows' TCC mode.
        self._has_pools = bool(_attribute(self._handle, "MEMORY_POOLS_SUPPORTED"))
        self._context = Context(self._handle)
        self._graphs = Keeper()
        self._timing, self._timing_lock = _Timing(), threading.RLock()
        # A framework whose streams die with their objects puts them here, by handle.
        self._streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By stream. A call takes one out while it queues its launches.
        self._workspaces: dict[int, Memory] = {}
        # Allocations that were dropped while their stream was being captured. Any thread may free them.
        self._unfreed: list[tuple[int, int, object]] = []

    def _measured_rates(self) -> Rates:
        """Cards of one architecture differ most in their memory. Some drivers give no clocks, but zeros."""
        clock, memory_clock, width, cache = (
            _attribute(self._handle, name)
            for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH", "L2_CACHE_SIZE")
        )
        typical = self.target._rates
        memory = round(2 * memory_clock * width / 8 / (clock * self.target.processors), 1) if clock else 0
        return typical._replace(memory=memory or typical.memory, cache_bytes=cache or typical.cache_bytes)

    @property
    def _driver(self) -> str:
        return f"a driver for CUDA {_dotted(check(api.cuDriverGetVersion()))}, NVRTC {nvrtc.version()}"

    def _finish(self) -> None:
        check(self._context.run(api.cuCtxSynchronize))
        self._tidy()

    def _load(self, origin: Origin) -> Program:
        return CudaProgram(self, origin.image(codegen.generate, nvrtc.identity()))

    def _precompile(self, origin: Origin) -> None:
        origin.image(codegen.generate, nvrtc.identity())  # which needs no context, and so no memory on the GPU

    def _resident(self, program: Program) -> int:
        assert isinstance(program, CudaProgram)
        return program.resident

    @cached_property
    def _pool(self) -> Any:
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        pool = check(despite_captures(api.cuMemPoolCreate, properties))
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(despite_captures(api.cuMemPoolSetAttribute, pool, threshold, api.cuuint64_t(_POOL_KEEPS_BYTES)))
        return pool

    @in_context
    def _allocate(self, nbytes: int, stream: int) -> Memory:
        self._tidy()
        keeper = self._streams.get(stream) if stream else None
        owner = Allocation(self, stream, keeper, capture_of(stream) if self._has_pools else 0)
        try:
            if self._has_pools:
                address = owner.fill(api.cuMemAllocFromPoolAsync, nbytes, self._pool, stream)
            else:
                address = despite_captures(owner.fill, api.cuMemAlloc, nbytes)
        except DeviceError as error:
            raise DeviceError(f"{self} cannot allocate {nbytes:,} bytes: {error}") from None
        return Memory(self, address, nbytes, owner)

    def _borrow(self, nbytes: int, stream: int) -> Memory:
        if nbytes > _WORKSPACE_BYTES or stream == _PER_THREAD_STREAM or self._is_capturing(stream):
            return self._reserve(nbytes, stream)
        return self._workspaces.pop(stream, None) or self._reserve(_WORKSPACE_BYTES, stream)

    def _hand_back(self, memory: Memory) -> None:
        owner, fits = memory.owner, memory.nbytes == _WORKSPACE_BYTES and len(self._workspaces) < _WORKSPACES
        if fits and not owner.capture and owner.stream != _PER_THREAD_STREAM:
            self._workspaces[owner.stream] = memory

    def _tidy(self) -> None:
        if self._graphs.kept:
            self._graphs.let_go()
        for _ in range(len(self._unfreed)):
            with contextlib.suppress(IndexError):  # another thread took it
                self._free(*self._unfreed.pop(0), 0)

    def _free(self, address: int, stream: int, keeper: object, capture: int) -> None:
        def free() -> None:
            if capture:  # A result that outlives its capture belongs to the graph, which may be replayed at any time.
                if capture == capture_of(stream):
                    api.cuMemFreeAsync(address, stream)
            elif any(api.cuStreamIsCapturing(stream)):
                # The default stream answers with an error while a stream that it would wait for is being captured.
                self._unfreed.append((address, 0 if stream == _PER_THREAD_STREAM else stream, keeper))
            elif self._has_pools:
                despite_captures(api.cuMemFreeAsync, address, stream)
            else:
                despite_captures(api.cuStreamSynchronize, stream)
                despite_captures(api.cuMemFree, address)

        if self._context.usable:
            self._context.run(free)

    @property
    def _stream(self) -> int:
        return self._timing.stream

    def _is_capturing(self, stream: int) -> bool:
        return bool(stream and api.cuStreamIsCapturing(stream)[1])

    def _tracks(self, memory: Memory) -> bool:
        return isinstance(memory.owner, Allocation)

    def _claim(self, stream: int, memories: Sequence[Memory], code: object = None) -> None:
        """Orders `stream` after whatever last used these. A graph under capture keeps them, and the code, instead."""
        if stream and api.cuStreamIsCapturing(stream)[1]:
            owners = [each.owner for each in memories if isinstance(each.owner, Allocation) and not each.owner.capture]
            self._context.run(self._graphs.keep, stream, [code, *owners])
            return
        for memory in memories:
            owner = memory.owner
            if isinstance(owner, Allocation) and (owner.stream != stream or owner.thread) and not owner.capture:
                if (earlier := owner.last_stream()) != stream:
                    self._context.run(self._order, earlier, stream)
                owner.use_on(stream, self._streams.get(stream))

    @staticmethod
    def _order(earlier: int, later: int) -> None:
        event = check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(api.cuEventRecord(event, earlier))
        check(api.cuStreamWaitEvent(later, event, 0))
        check(api.cuEventDestroy(event))

    @in_context
    def _upload(self, memory: Memory, data: Bytes, stream: int) -> None:
        if self._is_capturing(stream):
            raise DeviceError("a host array cannot be used while a CUDA graph is captured; move it to the GPU first")
        check(api.cuMemcpyHtoDAsync(memory.address, data.ctypes.data, data.nbytes, stream))
        check(api.cuStreamSynchronize(stream))

    @in_context
    def _download(self, memory: Memory, start: int, stop: int, stream: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        self._claim(stream, [memory])
        check(api.cuMemcpyDtoHAsync(data.ctypes.data, memory.address + start, data.nbytes, stream))
        check(api.cuStreamSynchronize(stream))
        return data

    @cached_property
    def _timing_stream(self) -> Any:
        """Never destroyed, since what was allocated on it may live on in a traceback."""
        return check(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @in_context
    def _time(self, work: Callable[[int], object]) -> float:
        """Replays the launches as a graph, so that the host's speed does not count."""
        self.synchronize()
        with self._timing_lock, contextlib.ExitStack() as cleanup:

            def own(result: tuple[Any, ...], destroy: Callable[[Any], object]) -> Any:
                cleanup.callback(destroy, handle := check(result))
                return handle

            stream = self._timing_stream
            start, stop = (own(api.cuEventCreate(0), api.cuEventDestroy) for _ in range(2))
            try:
                check(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                self._timing.stream = int(stream)
                work(int(stream))
            finally:
                self._timing.stream = 0
                captured = api.cuStreamEndCapture(stream)
                if not captured[0]:
                    cleanup.callback(api.cuGraphDestroy, captured[1])
            executable = own(api.cuGraphInstantiate(check(captured), 0), api.cuGraphExecDestroy)
            check(api.cuGraphLaunch(executable, stream))  # the first replay also uploads the graph
            check(api.cuEventRecord(start, stream))
            check(api.cuGraphLaunch(executable, stream))
            check(api.cuEventRecord(stop, stream))
            check(api.cuEventSynchronize(stop))
            milliseconds: float = check(api.cuEventElapsedTime(start, stop))
        return milliseconds / 1000

    @in_context
    def _replayer(self, steps: Sequence[Step]) -> Callable[[int], object]:
        """A graph. Within a graph that someone else is capturing, the launches are made one by one."""
        one_by_one, stream = super()._replayer(steps), self._timing_stream
        launches = [
            partial(program.launcher(arguments, scalars, grid, fixed_places(arguments)), [0], int(stream))
            for program, arguments, scalars, grid in steps
        ]
        memories = list({each.memory for step in steps for each in step.arguments if isinstance(each, Tensor)})
        with self._timing_lock:
            graph = Graph(self._context, stream, launches)

        def replay(stream: int) -> None:
            if self._is_capturing(stream):
                one_by_one(stream)
            else:
                self._claim(stream, memories)
                graph.launch(stream)

        return replay

    @in_context
    def _clock(self, work: Callable[[], object], stream: int, host_seconds: float) -> float:
        """A graph would miss other libraries' launches. So the GPU is kept busy while the host gets ahead of it."""
        if self._is_capturing(stream):
            raise DeviceError("nothing can be timed while a CUDA graph is captured")
        ballast = self._reserve(_BALLAST_BYTES, stream)
        with contextlib.ExitStack() as cleanup:
            start, stop = (check(api.cuEventCreate(0)) for _ in range(2))
            for event in (start, stop):
                cleanup.callback(api.cuEventDestroy, event)
            for _ in range(min(1 + int(2 * host_seconds / _BALLAST_SECONDS), _MOST_FILLS)):
                check(api.cuMemsetD8Async(ballast.address, 0, _BALLAST_BYTES, stream))
            check(api.cuEventRecord(start, stream))
            work()
            check(api.cuEventRecord(stop, stream))
            check(api.cuEventSynchronize(stop))
            milliseconds: float = check(api.cuEventElapsedTime(start, stop))
        return milliseconds / 1000


def _attribute(device: Any, name: str) -> int:
    return int(check(api.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def check_driver() -> None:
    """Code from any compiler of one major version of CUDA runs on any driver for that version or a later one."""
    found, needed = check(api.cuDriverGetVersion()), max(api.CUDA_VERSION // 1000, nvrtc.major_version())
    if found // 1000 < needed:
        cure = f"update it to version {nvidia.FIRST_DRIVERS[needed]} or later"
        if found // 1000 in nvidia.FIRST_DRIVERS:
            cure += f', or run `pip install ".[cuda{found // 1000}]"` in a clone of coopmat'
        raise UnavailableError(
            f"NVIDIA's driver is too old: it is for CUDA {_dotted(found)}, and the installed packages are for "
            f"CUDA {needed}; {cure}"
        )


def enumerate_devices() -> tuple[list[CudaDevice], list[str]]:
    """Each keeps the driver's own number. With them come the reasons why any others cannot be used."""
    found, refusals, known = [], [], nvrtc.architectures()
    for ordinal in range(check(api.cuDeviceGetCount())):
        handle = check(api.cuDeviceGet(ordinal))
        major, minor = (_attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        # A cubin runs on any later GPU of its own major version.
        names = [f"sm_{major}{minor}a", *(f"sm_{major}{earlier}" for earlier in range(minor, -1, -1))]
        names = [name for name in names if name in nvidia.ARCHITECTURES]
        if architecture := next((name for name in names if nvidia.version(name) in known), None):
            found.append(CudaDevice(ordinal, architecture))
        elif names:
            refusals.append(f"cuda:{ordinal} is sm_{major}{minor}, which needs a later NVRTC than {nvrtc.version()}")
        else:
            supported = f"{min(nvidia.ARCHITECTURES, key=nvidia.version)} (Turing) to {list(nvidia.ARCHITECTURES)[-1]}"
            refusals.append(f"cuda:{ordinal} is sm_{major}{minor}, and coopmat knows {supported}")
    return found, refusals
