"""Races `grouped_matmul` with PyTorch's grouped product, on the experts of published models."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from coopmat.api.grouped import grouped_matmul
from coopmat.api.quantized import QuantArray
from coopmat.api.quantizing import dequantize, prepare, quantize
from coopmat.bench.accuracy import worst_error
from coopmat.bench.quantized import FOUR_BITS
from coopmat.bench.tiles import Bench
from coopmat.bench.trials import Call, Result, Trial, race
from coopmat.dtypes import bfloat16
from coopmat.errors import DeviceError
from coopmat.library.gemm import precision as precisions
from coopmat.runtime import Device

# Experts, how many a token visits, the model's width, and an expert's.
MODELS = {"Mixtral": (8, 2, 4096, 14336), "Qwen3": (128, 8, 2048, 768), "DeepSeek": (256, 8, 7168, 2048)}
# A turn takes so many routings, so that it does not find its weights in the cache.
_ROUTINGS = 8


@dataclass(frozen=True)
class Experts(Trial):
    """The gate and up projections together, or the down projection. Each token visits distinct, random experts."""

    model: str
    is_down: bool
    rows: int
    scheme: str | None = None

    def __str__(self) -> str:
        text = f"{self.model} {'down' if self.is_down else 'up'}, {self.rows} rows"
        return f"{text}, {self.scheme}" if self.scheme else text

    def _ends(self, seed: int) -> Any:
        experts, visits, _, _ = MODELS[self.model]
        chosen = np.random.default_rng(seed).random((self.rows // visits, experts)).argsort(1)[:, :visits]
        return np.bincount(chosen.ravel(), minlength=experts).cumsum()

    def measure(self, device: Device) -> Result:
        bench, (experts, _, width, inner) = Bench(device), MODELS[self.model]
        torch, peer, (n, k) = bench.torch(), bench.peer, (width, inner) if self.is_down else (2 * inner, width)
        w, x = peer.random((experts, n, k), bfloat16), peer.random((self.rows, k), bfloat16)
        out, seeds = peer.poisoned((self.rows, n), bfloat16), range(_ROUTINGS if self.rows <= 4096 else 1)
        routings = [torch.tensor(self._ends(seed), dtype=torch.int32, device=x.device) for seed in seeds]
        weights = prepare(quantize(w, self.scheme)) if self.scheme else w
        ours: list[Call] = [functools.partial(grouped_matmul, x, weights.mT, ends, out=out) for ends in routings]
        ours[0]()
        self._check(bench, out, x, weights)
        theirs: list[Call] = [functools.partial(torch._grouped_mm, x, w.mT, offs=ends) for ends in routings]
        seconds, peer_seconds = race(bench.timer(ours), bench.timer(theirs))
        work, group = 2 * self.rows * n * k, f"experts, {self.scheme or bfloat16}"
        return Result(str(self), seconds, "torch._grouped_mm", peer_seconds, work, "TFLOP/s", group=group)

    def _check(self, bench: Bench, out: Any, x: Any, weights: Any) -> None:
        """The first group that has rows, and the last."""
        ends, exact = [0, *self._ends(0)], bench.peer.exact
        precision = precisions.resolve(bfloat16, bfloat16, None, None, "full")
        for group in np.flatnonzero(np.diff(ends))[[0, -1]].tolist():
            rows, w = slice(ends[group], ends[group + 1]), weights[group]
            a, b = exact(x[rows]), exact(dequantize(w, bfloat16) if isinstance(w, QuantArray) else w).mT
            error = worst_error(exact(out[rows]), a @ b, ((a * a) @ (b * b)) ** 0.5, x.shape[1], precision)
            if not error <= 1:
                raise DeviceError(f"{self} is wrong: {error:.3g} times the allowed error")


def trials() -> list[Trial]:
    layers = [(model, is_down) for model in MODELS for is_down in (False, True)]
    dense = [Experts(*layer, rows) for layer in layers for rows in (8, 64, 512, 4096, 32768)]
    return [*dense, *(Experts(*layer, rows, FOUR_BITS) for layer in layers for rows in (8, 64, 256))]
