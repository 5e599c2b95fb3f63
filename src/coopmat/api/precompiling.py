"""Fills the cache on disk from several processes at once, since tracing holds Python's lock."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from coopmat import cache, runtime
from coopmat.api.products import plan
from coopmat.launch.spec import Spec
from coopmat.runtime import Origin

_MOST_WORKERS = 32


class Product(NamedTuple):
    """A layer's: rows of `dtype` times the transpose of a row-major weight, with or without a bias."""

    device: str
    rows: int
    dtype: str
    shape: Sequence[int]
    # None for a dense weight. A quantized one has been prepared in this order.
    scheme: str | None
    order: Sequence[int]
    has_bias: bool
    precision: str
    activations: str | None = None

    def compile(self) -> None:
        weight, device = Spec(self.shape, self.scheme or self.dtype), runtime.device(self.device)
        if self.scheme is not None:
            encoding = replace(weight._tensor.encoding, order=tuple(self.order), settled=True)
            weight._tensor = weight._tensor.allocate(encoding, weight.shape, lambda size: runtime.Memory(None, 0, size))
        rows, bias = Spec((self.rows, self.shape[1]), self.dtype), Spec(self.shape[0], self.dtype)
        chosen = plan(
            rows,
            weight.mT,
            bias if self.has_bias else None,
            precision=self.precision,
            activations=self.activations,
            target=device.target,
        )
        for each in chosen._sequence.specializations:
            device._precompile(Origin(functools.partial(each.trace, device.target), each.key.on_disk(device.target)))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(products: Sequence[Product], tick: Callable[[], object]) -> None:
    """Calls `tick` after each. It only saves time: whoever then plans them compiles what failed here, or learns why."""
    waiting: queue.SimpleQueue[Product] = queue.SimpleQueue()
    for each in products:
        waiting.put(each)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}

    def serve(worker: subprocess.Popen[str]) -> None:
        assert worker.stdin is not None and worker.stdout is not None
        with contextlib.suppress(queue.Empty, OSError), worker:
            while True:
                print(json.dumps(waiting.get_nowait()), file=worker.stdin, flush=True)
                if not worker.stdout.readline():
                    return
                tick()

    def run() -> bytes:
        count, pipes = min(_cores(), _MOST_WORKERS, len(products)), subprocess.PIPE
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(count))
            served = []
            for _ in range(count):
                command = [sys.executable, "-m", __name__]
                worker = subprocess.Popen(
                    command, stdin=pipes, stdout=pipes, stderr=subprocess.DEVNULL, text=True, env=environment
                )
                stack.callback(worker.kill)
                served.append(pool.submit(serve, worker))
            for each in served:
                each.result()
        return b"done"

    if len(products) > 1 and _cores() > 1:
        cache.derived(run, "precompiled", repr(products), runtime.device(products[0].device).description)


if __name__ == "__main__":
    for line in sys.stdin:
        Product(*json.loads(line)).compile()
        print(flush=True)
