"""CUDA graphs: our own, and keeping what another's uses alive for as long as it or any executable of it exists."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from coopmat.runtime import locks
from coopmat.runtime.cuda.driver import Context, api, check, despite_captures, in_context


def capture_of(stream: int) -> int:
    """The number of the capture that is recording this stream, or 0."""
    if not stream:
        return 0
    _, status, number, *_ = api.cuStreamGetCaptureInfo(stream)
    return int(number) if status else 0


class Graph:
    """The launches that these functions make on `stream`, which must be idle. The context must be current."""

    def __init__(self, context: Context, stream: Any, launches: Iterable[Callable[[], object]]) -> None:
        self._context = context
        try:
            check(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            for launch in launches:
                launch()
        finally:
            captured = api.cuStreamEndCapture(stream)
        graph = check(captured)
        try:
            self._executable = check(despite_captures(api.cuGraphInstantiate, graph, 0))
            weakref.finalize(self, _destroy, context, self._executable).atexit = False
        finally:
            api.cuGraphDestroy(graph)

    @in_context
    def launch(self, stream: int) -> None:
        check(api.cuGraphLaunch(self._executable, stream))


def _destroy(context: Context, executable: Any) -> None:
    """The driver puts it off while a launch is in flight."""
    if context.usable:
        context.run(despite_captures, api.cuGraphExecDestroy, executable)


class Keeper:
    """The driver tells of a graph's end by releasing a lock, since Python must not run on the driver's thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # By capture: that lock, and what the graph uses.
        self.kept: dict[int, tuple[int, set[object]]] = {}

    def keep(self, stream: int, items: Iterable[object]) -> None:
        """For the graph that is being captured from `stream`."""
        check(found := api.cuStreamGetCaptureInfo(stream))
        number, graph = int(found[2]), found[3]
        with self._lock:
            if number not in self.kept:
                self.kept[number] = _signal_at_end(graph), set()
            self.kept[number][1].update(items)

    def let_go(self) -> None:
        """Of all that only graphs which have ended were using."""
        with self._lock:
            ended = [self.kept.pop(number) for number, (lock, _) in list(self.kept.items()) if locks.acquire(lock, 0)]
        for lock, _ in ended:
            locks.free(lock)


def _signal_at_end(graph: Any) -> int:
    lock, release = locks.held(), api.CUhostFn(ctypes.cast(locks.release, ctypes.c_void_p).value)
    signal = check(api.cuUserObjectCreate(lock, release, 1, api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))
    check(api.cuGraphRetainUserObject(graph, signal, 1, api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
    return lock
