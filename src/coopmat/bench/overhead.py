"""What a call costs the host: when it is repeated, and when it is a process's first."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from coopmat import lang as cm
from coopmat.api.creation import asarray
from coopmat.api.products import matmul, plan
from coopmat.api.quantizing import prepare, quantize
from coopmat.bench.accuracy import worst_error
from coopmat.bench.peers import Cublas, Peer, peer_for
from coopmat.bench.quantized import decoding_error
from coopmat.bench.trials import Result, Timer, Trial, race
from coopmat.dtypes import DType, bfloat16, float32
from coopmat.errors import DeviceError
from coopmat.launch.kernel import kernel
from coopmat.library.gemm import precision as precisions
from coopmat.runtime import Device

# Few enough that a driver's queue never fills, which would make the host wait for the device.
_CALLS, _ROUNDS = 200, 31
# More addresses than a repeated call remembers.
_UNSEEN = 10_000
_PROCESSES = 3

# Makes a product of this left operand.
Way = Callable[[Any], Any]


@kernel
def _multiply(a: cm.View, b: cm.View, out: cm.View) -> None:
    row, column, total = cm.workgroup_id(0), cm.workgroup_id(1), cm.cast(0, float32)
    for depth in range(a.shape[1]):
        total += a[row, depth].astype(float32) * b[depth, column].astype(float32)
    out[row, column] = total


class Bench:
    """Operands for both sides. Each left one is a row further into one array than the last."""

    def __init__(self, device: Device, peer: Peer, shape: tuple[int, int, int], dtype: DType, count: int) -> None:
        m, n, k = shape
        given = peer.random((m + count, k), dtype), *(peer.random(each, dtype) for each in ((n, k), (n,), (m, n)))
        in_place = peer.shares_arrays(device)
        rows, weights, self.bias, self.out = (each if in_place else asarray(each, device=device) for each in given)
        self.lefts, self.right = [rows[start : start + m] for start in range(count)], weights.mT
        self.their_lefts, self.their_right = [given[0][start : start + m] for start in range(count)], given[1].mT
        # A GPU's arrays say where they are.
        self.device = device if device._home is None else None
        self.exact_right, self._peer, self._runner = peer.exact(self.their_right), peer, device

    def product(self) -> Way:
        b, device = self.right, self.device
        return lambda a: matmul(a, b, device=device)

    def planned(self) -> Way:
        b, out, planned = self.right, self.out, plan(self.lefts[0], self.right, out=self.out, device=self.device)
        return lambda a: planned(a, b, out=out)

    def fused(self) -> Way:
        b, bias, device = self.right, self.bias, self.device
        return lambda a: matmul(a, b, bias, epilogue=cm.gelu, device=device)

    def quantized(self) -> Way:
        device = self.device
        weights = prepare(quantize(self.right.mT, "q4s,block=128,scale=f16"), device=self._runner)
        self.exact_right = self._peer.exact(asarray(weights.numpy(), device="cpu")).mT
        return lambda a: matmul(a, weights.mT, device=device)

    def launched(self) -> Way:
        b, out, grid, device = self.right, self.out, tuple(self.out.shape), self.device
        return lambda a: _multiply.launch(a, b, out, grid=grid, device=device)


@dataclass(frozen=True)
class Repeated(Trial):
    """The time to ask for a product that has been asked for before, against the peer's plainest call."""

    name: str
    way: Callable[[Bench], Way]
    # A CPU has to do the work too, so there it is cut to next to nothing.
    shape: tuple[int, int, int]
    places: int = 1

    def __str__(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.shape))}"

    def measure(self, device: Device) -> Result:
        peer = peer_for(device)
        torch = sys.modules["torch"] if isinstance(peer, Cublas) else None
        shape, dtype = (self.shape, bfloat16) if torch else ((min(self.shape[0], 2), 8, 128), float32)
        bench = Bench(device, peer, shape, dtype, self.places)
        ours, multiply, right = self.way(bench), torch.mm if torch else np.matmul, bench.their_right
        self._check(ours, bench, peer, dtype)

        def wait() -> None:
            device.synchronize()
            if torch:
                torch.cuda.synchronize()

        with peer.scope():
            theirs = _host_timer(lambda a: multiply(a, right), bench.their_lefts, wait)
            seconds, peer_seconds = race(_host_timer(ours, bench.lefts, wait), theirs, rounds=_ROUNDS)
        note = "" if torch else f"cut to {'×'.join(map(str, shape))}"
        return Result(
            str(self), seconds, "torch.mm" if torch else "NumPy", peer_seconds, note=note, group="repeated calls"
        )

    def _check(self, ours: Way, bench: Bench, peer: Peer, dtype: DType) -> None:
        a, b = peer.exact(bench.their_lefts[0]), bench.exact_right
        exact = peer.gelu(a @ b + peer.exact(bench.bias)) if self.way is Bench.fused else a @ b
        norm, precision = ((a * a) @ (b * b)) ** 0.5, precisions.resolve(dtype, dtype, None, None, "full")
        for _ in range(3):  # only a repeated call takes the fast path that is timed
            bench.out[...] = float("nan")
            result = peer.exact(bench.out if (made := ours(bench.lefts[0])) is None else made)
            error = worst_error(result, exact, norm, len(b), precision)
            if not (decoding_error(result, a, b, dtype, peer) if self.way is Bench.quantized else error) <= 1:
                raise DeviceError(f"{self} gives a wrong result")


@dataclass(frozen=True)
class Captured(Trial):
    """A repeated call whose epilogue reads one attribute of a large object, against one that reads a constant."""

    def __str__(self) -> str:
        return "an epilogue that reads self.scale"

    def measure(self, device: Device) -> Result:
        a, out = (asarray(np.ones((2, 2), np.float32), device=device) for _ in range(2))
        layer = SimpleNamespace(scale=0.5, weights=np.zeros(1 << 22, np.float32))

        def timer(text: str) -> Timer:
            # Code in this package is taken on trust, so it is compiled as a user's would be.
            make = eval(f"lambda self: lambda y: y * {text}", {})
            for _ in range(3):
                if not (matmul(a, a, epilogue=make(layer), out=out).numpy() == 1).all():
                    raise DeviceError(f"{self} gives a wrong result")
            return _host_timer(lambda a: matmul(a, a, epilogue=make(layer), out=out), [a], device.synchronize)

        seconds, constant = race(timer("self.scale"), timer("0.5"), rounds=_ROUNDS)
        return Result(str(self), seconds, "a constant", constant, group="what a function captures")


def _host_timer(call: Way, operands: Sequence[Any], wait: Callable[[], None]) -> Timer:
    endless = itertools.cycle(operands)

    def run() -> float:
        turn = list(itertools.islice(endless, _CALLS))
        wait()
        start = time.perf_counter()
        for operand in turn:
            call(operand)
        return (time.perf_counter() - start) / _CALLS

    return run


# The first call's time includes loading the rest of coopmat and its back end. Only opening the device is left out.
_PROGRAM = """
import importlib, sys, time, numpy

def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start

coopmat, importing = timed(lambda: importlib.import_module("coopmat"))
if len(sys.argv) == 1:
    sys.exit(print(importing))
name, size, dtype = sys.argv[1], int(sys.argv[2]), sys.argv[3]
back_end = "simulated" if name.startswith("sim") else name.partition(":")[0] + ".device"
_, loading = timed(lambda: (coopmat.matmul, importlib.import_module("coopmat.runtime." + back_end)))
coopmat.device(name).synchronize()
a, b = numpy.random.default_rng(0).integers(-1, 2, (2, size, size)).astype(dtype)
result, calling = timed(lambda: coopmat.matmul(a, b, device=name))
assert (result == a.astype("f4") @ b.astype("f4")).all(), "the result is wrong"
print(loading + calling)
"""


def _in_a_new_process(cache: str, *arguments: str) -> float:
    environment = os.environ | {"COOPMAT_CACHE_DIR": cache}
    done = subprocess.run([sys.executable, "-c", _PROGRAM, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(f"a new process failed: {done.stderr.strip().splitlines()[-1:]}")
    return float(done.stdout)


@dataclass(frozen=True)
class Start(Trial):
    """In a new process. It has no peer, and is held to a limit in seconds."""

    name: str
    limit: float

    def __str__(self) -> str:
        return self.name

    def measure(self, device: Device) -> Result:
        size, dtype = (256, "float32") if device._home is None or device.target.software else (1024, "float16")
        arguments = () if self.name == "import" else (device.name, str(size), dtype)
        with tempfile.TemporaryDirectory() as folder:
            if "warm" in self.name:
                _in_a_new_process(os.path.join(folder, "0"), *arguments)
            caches = [os.path.join(folder, str(number * ("cold" in self.name))) for number in range(_PROCESSES)]
            seconds = statistics.median(_in_a_new_process(cache, *arguments) for cache in caches)
        return Result(
            self.name,
            seconds,
            "its limit",
            self.limit,
            note=f"{size}³ in {dtype}" if arguments else "",
            group="starting",
        )


def trials() -> list[Trial]:
    cube, token = (256, 256, 256), (1, 4096, 4096)
    return [
        Repeated("matmul", Bench.product, cube),
        Repeated("matmul", Bench.product, token),
        Repeated("plan", Bench.planned, cube),
        Repeated("plan", Bench.planned, token),
        Repeated("matmul, 4-bit", Bench.quantized, token),
        Repeated("matmul, 4-bit", Bench.quantized, (16, 4096, 4096)),
        Repeated("matmul, bias and gelu", Bench.fused, cube),
        Repeated("matmul, at new addresses", Bench.product, cube, _UNSEEN),
        Repeated("a user's kernel", Bench.launched, (16, 16, 64)),
        Captured(),
        Start("import", 0.1),
        Start("first call, cold cache", 2),
        Start("first call, warm cache", 0.3),
    ]
