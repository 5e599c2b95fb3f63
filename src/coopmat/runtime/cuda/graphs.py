"""Keeps what a CUDA graph uses alive, for as long as the graph or any executable made from it exists."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

from coopmat.runtime import locks
from coopmat.runtime.cuda.driver import api, check


def capture_of(stream: int) -> int:
    """The number of the capture that is recording this stream, or 0."""
    if not stream:
        return 0
    _, status, number, *_ = api.cuStreamGetCaptureInfo(stream)
    return int(number) if status else 0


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
