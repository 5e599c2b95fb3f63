"""What each suite measures."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from coopmat.dtypes import DType, bfloat16, float8_e4m3, float16, float32, float64, int8
from coopmat.matmul.strategy import strategies

# N and K of the linear layers of an 8-billion-parameter transformer.
_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: DType = bfloat16
    # "N" if A is stored by rows and "T" if by columns; then the same for B. Weights stored [N, K] are "NT".
    layout: str = "NT"
    batch: int = 1
    precision: str = "full"
    strategy: str = "auto"
    # Whether it adds a bias and applies GELU. Its peer is then our own plain product.
    fused: bool = False

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        notes = [
            "fast" * (self.precision == "fast"),
            "bias+gelu" * self.fused,
            self.strategy * (self.strategy != "auto"),
        ]
        shape = f"{self.batch}x" * (self.batch > 1) + f"{self.m}x{self.n}x{self.k}"
        return " ".join(filter(None, [str(self.dtype), shape, self.layout, *notes]))


def _layers(*heights: int) -> list[Case]:
    return [Case(m, n, k) for m in heights for n, k in _LAYERS]


def _large() -> list[Case]:
    cubes = itertools.product((bfloat16, float16), (2048, 4096, 8192), ("NN", "NT", "TN", "TT"))
    return [Case(size, size, size, dtype, layout) for dtype, size, layout in cubes] + _layers(2048)


def _small() -> list[Case]:
    cubes = [Case(size, size, size) for size in (256, 512, 1024)]
    return [*cubes, *_layers(1, 16, 128), Case(128, 128, 65536), Case(512, 512, 64, batch=64)]


def _types() -> list[Case]:
    kinds = [
        (float64, "full"),
        (float32, "full"),
        (float32, "fast"),
        (int8, "full"),
        (float8_e4m3, "full"),
        (float8_e4m3, "fast"),
    ]
    return [Case(4096, 4096, 4096, dtype, precision=precision) for dtype, precision in kinds]


def _cpu() -> list[Case]:
    shapes = [(256,) * 3, (1024,) * 3, (2048,) * 3, (1000, 999, 1001), (1, 4096, 4096)]
    cases = [Case(m, n, k, float32, "NN") for m, n, k in shapes]
    return cases + [Case(2048, 2048, 2048, dtype, "NN") for dtype in (bfloat16, int8)]


SUITES: dict[str, Callable[[], list[Case]]] = {
    "large": _large,
    "small": _small,
    "unaligned": lambda: [Case(4097, 4095, 4093), Case(1024, 50257, 768), Case(2049, 2049, 2049)],
    "types": _types,
    "strategies": lambda: [Case(4096, 4096, 4096, float16, strategy=name) for name in strategies()],
    "epilogue": lambda: [Case(4096, 4096, 4096, fused=True)],
    "cpu": _cpu,
}
