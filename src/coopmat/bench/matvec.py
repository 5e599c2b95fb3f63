"""Races every matrix-vector kernel against one that only reads as many bytes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coopmat import lang as cm
from coopmat.api.array import Array
from coopmat.api.creation import asarray, contiguous, empty
from coopmat.api.products import matmul
from coopmat.api.quantizing import prepare
from coopmat.bench.accuracy import worst_error
from coopmat.bench.peers import Cublas, peer_for
from coopmat.bench.products import turn_timer
from coopmat.bench.trials import Call, Result, Timer, Trial, device_timer, race
from coopmat.dtypes import DType, float16, float32, uint8, uint32
from coopmat.errors import DeviceError
from coopmat.launch.kernel import Const, kernel
from coopmat.library.gemm import precision as precisions
from coopmat.library.gemm.strategy import Strategy
from coopmat.runtime import Device

ROWS, COLUMNS = 32768, 2048
_DISPATCHES, _ROUNDS = 100, 3
_WORDS = 4


@kernel
def read(words: cm.View, sums: cm.View, loads: Const[int]) -> None:
    cm.await_previous_launch()
    cm.release_next_launch()
    first = cm.workgroup_id() * loads * cm.workgroup_size() + cm.local_id()
    total = cm.vector([0] * _WORDS, uint32)
    for number in cm.unroll(loads):
        total += words.load((first + number * cm.workgroup_size()) * _WORDS, _WORDS, checked=False)
    total = cm.subgroup_sum(sum(total))
    if cm.lane_id() == 0:
        sums[cm.workgroup_id(), cm.subgroup_id()] = total


def _timer(calls: Sequence[Call], device: Device) -> Timer:
    calls[0]()
    return device_timer(list(itertools.islice(itertools.cycle(calls), _DISPATCHES)), device)


class Operands:
    """A matrix and a few vectors. `small` ones hold whole numbers that even f16 sums exactly."""

    def __init__(self, dtype: DType, small: bool, device: Device) -> None:
        self.device, self.peer, generator = device, peer_for(device), np.random.default_rng(0)

        def random(*shape: int) -> Any:
            if dtype.is_float and not small:
                return generator.standard_normal(shape, np.float32).astype(dtype.numpy)
            low, high = (-1 * dtype.is_float, 1) if small else dtype.bounds
            return generator.integers(low, high, shape, np.int16, endpoint=True).astype(dtype.numpy)

        self._matrix, self.vectors = random(ROWS, COLUMNS), random(4, COLUMNS)
        left, right = self._matrix.astype(np.float64), self.vectors.T.astype(np.float64)
        self.exact, self.norm = left @ right, np.sqrt(np.square(left, out=left) @ (right * right))
        self.nbytes, copies = self._matrix.nbytes, self.peer.copies(self._matrix.nbytes)
        resident = asarray(self._matrix, device=device)
        self.layouts = {
            "rows": [prepare(resident) for _ in range(copies)],
            "columns": [contiguous(resident.mT).mT for _ in range(copies)],
            "4x4": [prepare(resident, layout="block4x4") for _ in range(copies)],
        }
        self.read_only = min(map(self._read_only, (2, 4, 8, 16)), key=lambda timer: min(timer(), timer()))

    def _read_only(self, loads: int) -> Timer:
        device, words = self.device, self._matrix.view(np.uint32).ravel()
        threads = 1 if device.target.serial else min(256, device.target.max_workgroup_size)
        loads *= 8 if device.target.serial else 1
        grid = words.size // (threads * loads * _WORDS)
        sums, calls = empty((grid, cm.cdiv(threads, device.target.subgroup_size)), uint32, device=device), []
        for matrix in self.layouts["rows"]:
            flat = Array(matrix._tensor._replace(shape=words.shape, strides=(1,), dtype=uint32), device)
            calls.append(functools.partial(read.launch, flat, sums, loads, grid=grid, workgroup=threads))
        timer = _timer(calls, device)
        if sums.numpy().sum(dtype=np.uint32) != words.sum(dtype=np.uint32):
            raise DeviceError("the read-only kernel did not read every word once")
        return timer


# Cases that follow one another share their operands.
operands_of = functools.lru_cache(maxsize=1)(Operands)


@dataclass(frozen=True)
class Variant(Trial):
    storage: DType
    sum: DType
    strategy: Strategy
    layout: str
    vectors: int = 1

    def __str__(self) -> str:
        vectors = f" {self.vectors} vectors" if self.vectors > 1 else ""
        polyfill = " polyfill" if self.strategy.packed_dot is False else ""
        return f"{self.storage} sum {self.sum} {self.strategy.name} {self.layout}{vectors}{polyfill}"

    def measure(self, device: Device) -> Result:
        operands = operands_of(self.storage, self.sum is float16, device)
        precision = precisions.resolve(self.storage, self.storage, None, self.sum, "full")
        x = asarray(operands.vectors[: self.vectors], device=device).mT
        out = empty((self.vectors, ROWS), precision.result, device=device).mT
        out[...] = np.nan if out.dtype.is_float else out.dtype.bounds[1]
        options: dict[str, Any] = {"out": out, "acc_dtype": self.sum, "strategy": self.strategy}
        timers = [
            _timer([functools.partial(matmul, each, x, **options) for each in operands.layouts[self.layout]], device)
        ]
        got, exact, norm = (each[:, : self.vectors] for each in (out.numpy(), operands.exact, operands.norm))
        if not (
            np.array_equal(got, exact)
            if self.sum is float16
            else worst_error(got, exact, norm, COLUMNS, precision) <= 1
        ):
            raise DeviceError(f"{self} is wrong")
        timers.append(operands.read_only)
        if isinstance(operands.peer, Cublas) and self._is_plain:
            timers.append(turn_timer(operands.peer.vector_products(ROWS, COLUMNS, self.storage, 2), operands.peer))
        seconds, peer_seconds, *others = race(*timers, rounds=_ROUNDS)
        note = "".join(f"{each / seconds:.2f} of torch.mv" for each in others)
        return Result(
            str(self), seconds, "reading alone", peer_seconds, operands.nbytes, "TB/s", note, str(self.storage)
        )

    @property
    def _is_plain(self) -> bool:
        """Whether `torch.mv` does the same."""
        usual = (self.sum, self.strategy.reader, self.layout, self.vectors) == (float32, "coalesced", "rows", 1)
        return usual and self.storage.is_float


def trials() -> list[Trial]:
    types = [
        (float32, float32),
        (float16, float32),
        (float16, float16),
        (uint8, uint32),
        (uint8, float32),
        (uint8, float16),
    ]
    kernels = [
        *itertools.product(("naive", "subgroup", "workgroup_shared"), ("rows", "4x4"), [1]),
        *[("coalesced", "rows", 1), ("coalesced", "columns", 1), ("coalesced", "rows", 4)],
    ]
    return [
        Variant(storage, total, Strategy("matvec", name, packed_dot=packed), layout, vectors)
        for storage, total in types
        for name, layout, vectors in kernels
        for packed in ((None, False) if total is uint32 and layout != "columns" else (None,))
    ]
