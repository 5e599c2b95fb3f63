"""Races `attention`: with cuDNN on CUDA, with PyTorch on the CPU, and elsewhere with our own GEMM's rate."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from coopmat.api.attention import attention
from coopmat.api.products import matmul
from coopmat.bench.accuracy import check_close
from coopmat.bench.tiles import Bench, element_type
from coopmat.bench.trials import Call, Result, Trial, race
from coopmat.dtypes import DType, float32
from coopmat.errors import UnavailableError
from coopmat.runtime import Device

# The cube whose rate stands in for a peer where there is none.
_GEMM = 4096


@dataclass(frozen=True)
class Attention(Trial):
    batch: int
    heads: int
    groups: int
    queries: int
    keys: int
    width: int
    causal: bool = False
    page_size: int = 0

    def __str__(self) -> str:
        text = f"{self.batch}x{self.heads}/{self.groups} heads, {self.queries}x{self.keys}x{self.width}"
        text += " causal" if self.causal else ""
        return f"{text} in pages of {self.page_size}" if self.page_size else text

    @property
    def _group(self) -> str:
        if self.queries > 1:
            return f"prefill, width {self.width}"
        return f"decoding, pages of {self.page_size}" if self.page_size else "decoding"

    def measure(self, device: Device) -> Result:
        bench = Bench(device)
        peer, dtype = bench.peer, float32 if device.target.serial else element_type(device.target)
        shape, cache = (
            (self.batch, self.heads, self.queries, self.width),
            (self.batch, self.groups, self.keys, self.width),
        )
        nbytes = 2 * math.prod(cache) * dtype.itemsize
        with peer.scope():
            count = peer.copies(nbytes) if self.queries == 1 else 1
            q, out = peer.random(shape, dtype), bench.ours(peer.poisoned(shape, dtype))
            caches = [(peer.random(cache, dtype), peer.random(cache, dtype)) for _ in range(count)]
            ours = [self._ours(bench, bench.ours(q), k, v, out) for k, v in caches]
            ours[0]()
            self._check(peer.exact, peer.exact(out), q, *caches[0], dtype)
            work = 4 * math.prod(shape) * self.keys // (2 if self.causal else 1)
            with contextlib.ExitStack() as stack:
                name, theirs, share = self._theirs(bench, stack, q, caches, dtype, work)
                seconds, peer_seconds = race(bench.timer(ours), bench.timer(theirs))
        amount, unit = (nbytes, "TB/s") if self.queries == 1 else (work, "TFLOP/s")
        return Result(str(self), seconds, name, peer_seconds * share, amount, unit, group=self._group)

    def _ours(self, bench: Bench, q: Any, k: Any, v: Any, out: Any) -> Call:
        call = functools.partial(attention, causal=self.causal, out=out, device=bench.device)
        if not self.page_size:
            return functools.partial(call, q, bench.ours(k), bench.ours(v))
        torch, each = bench.torch(), self.keys // self.page_size
        pages = torch.randperm(self.batch * each, device=k.device, dtype=torch.int32)
        k, v = (
            cache.unflatten(2, (each, -1)).transpose(1, 2).flatten(0, 1)[pages.argsort()].contiguous()
            for cache in (k, v)
        )
        lengths = torch.full((self.batch,), self.keys, device=k.device, dtype=torch.int32)
        return functools.partial(call, q, k, v, pages=pages.view(self.batch, each), lengths=lengths)

    def _theirs(
        self, bench: Bench, stack: contextlib.ExitStack, q: Any, caches: list[Any], dtype: DType, work: int
    ) -> tuple[str, list[Call], float]:
        """The peer's name, its calls, and how many of them do our work."""
        if not (bench.device.target.serial or bench.peer.shares_arrays(bench.device)):
            a, b, out = (bench.ours(bench.peer.random((_GEMM, _GEMM), dtype)) for _ in range(3))
            return "matmul's rate", [functools.partial(matmul, a, b.mT, out=out)], work / (2 * _GEMM**3)
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            raise UnavailableError("its peer is PyTorch, which is not installed") from None
        if not bench.device.target.serial:
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION))
        call = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=self.causal, enable_gqa=self.groups < self.heads
        )
        calls: list[Call] = [functools.partial(call, *map(torch.as_tensor, (q, k, v))) for k, v in caches]
        return "PyTorch" if bench.device.target.serial else "cuDNN", calls, 1

    def _check(self, exact: Any, result: Any, q: Any, k: Any, v: Any, dtype: DType) -> None:
        """Rows from all over the first head and the last."""
        rows = np.unique(np.linspace(0, self.queries - 1, 97).astype(int)).tolist()
        seen = exact(np.arange(self.keys) <= np.array(rows)[:, None] + (0 if self.causal else self.keys))
        for at in (0, -1):
            scores = exact(q[at, at])[rows] @ exact(k[at, at]).mT / math.sqrt(self.width)
            weights, values = math.e**scores * seen, exact(v[at, at])
            weights /= weights.sum(-1)[:, None]
            # The weights are rounded, and so is the result. In f32 the scores' own errors count for more.
            allowed = (2 * dtype.epsilon + 64 * float32.epsilon) * (weights @ abs(values))
            check_close(self, result[at, at][rows], weights @ values, allowed)


@dataclass(frozen=True)
class Prefill(Attention):
    """A CPU takes one sequence with a few of the heads, since it would need minutes for them all."""

    def measure(self, device: Device) -> Result:
        if not (device.target.serial or device.target.software):
            return super().measure(device)
        heads = max(2, 16384 // self.keys)
        return Attention(1, heads, heads, self.queries, self.keys, self.width, self.causal).measure(device)


def prefill_trials() -> list[Trial]:
    """16,384 tokens of a model that is 2,048 wide, as in FlashAttention's papers."""
    cases = itertools.product((128, 64), (False, True), (1024, 2048, 4096, 8192, 16384))
    return [
        Prefill(16384 // keys, 2048 // width, 2048 // width, keys, keys, width, causal) for width, causal, keys in cases
    ]


def decoding_trials() -> list[Trial]:
    """Llama 3 8B's heads."""
    cases = itertools.product((0, 16, 256), (1, 8, 64), (1024, 4096, 32768))
    return [Attention(batch, 32, 8, 1, keys, 128, page_size=size) for size, batch, keys in cases]
