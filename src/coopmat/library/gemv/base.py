"""What the matrix-vector kernels share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from coopmat import lang as cm
from coopmat.dtypes import DType, int8, uint8
from coopmat.ir import Geometry
from coopmat.lang import Value, View
from coopmat.lang.values import Index
from coopmat.launch.formulas import Size
from coopmat.library.gemm.algorithm import Algorithm
from coopmat.library.gemm.epilogue import Output
from coopmat.library.gemm.schedule import BlockShape, Schedule, Work
from coopmat.library.gemv.partials import add_up

State = TypeVar("State")


@dataclass(frozen=True)
class Dot:
    """Adds the dot product of two short vectors to a sum."""

    dtype: DType
    # Whether bytes are multiplied four at a time by one instruction, rather than taken apart.
    packed: bool = False

    def __call__(self, left: Value, right: Value, total: Value) -> Value:
        if self.packed and len(left) >= 4:
            return cm.packed_dot(left, right, total).astype(self.dtype)
        for x, y in zip(left.astype(self.dtype), right.astype(self.dtype), strict=True):
            total = cm.fma(x, y, total)
        return total

    @staticmethod
    def can_pack(a: DType, b: DType, total: DType) -> bool:
        return {a, b} <= {int8, uint8} and total.is_integer and total.bits == 32

    def __str__(self) -> str:
        return f"{self.dtype} sums by packed dot products" if self.packed else f"{self.dtype} sums"


@dataclass(frozen=True)
class Matvec(Algorithm):
    # A workgroup's rows and vectors, and how much of K makes a step.
    block: BlockShape
    threads: int

    @property
    def geometry(self) -> Geometry:
        return Geometry((self.threads, 1, 1))

    @property
    def step(self) -> int:
        return self.block.k

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.block, "row_major")  # so that workgroups which read the same rows run together

    def grid(self, batch: Size, m: Size, n: Size, splits: Size) -> tuple[Size, Size, Size]:
        return self._schedule.grid(batch, m, n, splits)

    def run(self, a: View, b: View, output: Output) -> None:
        self._multiply(*self._schedule.works(a, b, output))

    @abstractmethod
    def _multiply(self, work: Work) -> None: ...

    def _add_up(self, partial: View, work: Work) -> None:
        """Finishes a block from `partial[part, vector, row]`, which the workgroup has just written."""
        cm.barrier()
        add_up(partial, work, self.threads)

    def _whole_steps(self, work: Work) -> Index:
        """Where the steps that lie wholly within K end."""
        end: Index = cm.minimum(work.last, work.a.shape[1] // self.step)
        return end

    def _along_k(self, work: Work, state: State, do: Callable[[Index, bool, State], State]) -> State:
        """Calls `do(k, checked, state)` for each step. Only a last, partial one needs its loads checked."""
        whole = self._whole_steps(work)
        for step in range(work.first, whole):
            state = do(step * self.step, False, state)
        if work.first <= whole < work.last:
            state = do(whole * self.step, True, state)
        return state
