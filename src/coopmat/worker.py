"""Threads for libraries that an interrupt would leave in pieces.

Ctrl-C raises between any two calls, on the main thread only. Our own code orders its steps so that it can stop at any
of them. The Python halves of llvmlite and wgpu do not, so they run on threads of their own, and only the wait for
their answer is interrupted.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from coopmat.cache import after_fork

T = TypeVar("T")
P = ParamSpec("P")

# On Windows a wait for a lock notices Ctrl-C only when it ends.
_WAIT_SECONDS = 0.1


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.result: Any = None
        self.errors: list[BaseException] = []
        self.running = threading.Lock()
        self.running.acquire()

    def run(self) -> None:
        try:
            self.result = self.work()
        except BaseException as error:
            self.errors.append(error)
        del self.work  # before the caller goes on, since it may count on its arrays being freed
        self.running.release()


class Worker:
    """Runs jobs one at a time, in order and each to its end. Its thread starts with the first."""

    def __init__(self) -> None:
        self._forget()
        after_fork(self._forget)
        atexit.register(self._finish)

    def _forget(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._serving = threading.Lock()
        self._thread = 0

    def _serve(self) -> None:
        if self._serving.acquire(blocking=False):  # two callers may each have started one
            self._thread = threading.get_ident()
            while True:
                self._jobs.get().run()

    def _finish(self) -> None:
        """An interrupted caller's job must not be running while the process unloads its library."""
        if self._thread:
            self.call(lambda: None)

    def post(self, work: Callable[[], object]) -> _Job:
        """Queues a job and does not wait. A finalizer may call this."""
        if not self._thread:
            _thread.start_new_thread(self._serve, ())  # `Thread.start` waits on a condition, which an interrupt breaks
        self._jobs.put(job := _Job(work))
        return job

    def call(self, work: Callable[[], T]) -> T:
        """What `work` gives or raises. It must keep alive all that it uses, since it outlasts an interrupted caller."""
        if threading.get_ident() == self._thread or sys.is_finalizing():
            return work()
        job = self.post(work)
        while not job.running.acquire(timeout=_WAIT_SECONDS):
            pass
        if job.errors:
            raise job.errors.pop()
        result: T = job.result
        job.result = None
        return result

    def runs(self, function: Callable[P, T]) -> Callable[P, T]:
        """Decorates a function so that each call of it is a job."""

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            return self.call(functools.partial(function, *arguments, **keywords))

        return call


llvm_worker, wgpu_worker = Worker(), Worker()
