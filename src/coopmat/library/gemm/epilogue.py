"""What happens to a finished sum: scaling, the addend, the user's function, and one rounding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from coopmat import lang as cm
from coopmat.errors import CompileError
from coopmat.lang import Value, View
from coopmat.lang.blocks import Block
from coopmat.lang.conversions import working_type
from coopmat.lang.trace.activation import traced
from coopmat.lang.values import Index, describe
from coopmat.library.gemm.batches import matrix_of
from coopmat.tiles.tile import Tile, lazily, read_late


@dataclass(frozen=True)
class Epilogue:
    function: Callable[..., Any] | None = field(default=None, compare=False)
    # The function's fingerprint, so that equal lambdas share a kernel and an edited one does not.
    key: Hashable = None
    # Whether the first of the extra arguments is `c`.
    adds: bool = False
    # For each extra argument, which of the result's last two axes it is broadcast along.
    broadcasts: tuple[tuple[bool, bool], ...] = ()


@dataclass(frozen=True, eq=False)
class Output:
    """Where sums go. `view` has the shape [splits, *batch, M, N] until `select` picks one matrix."""

    view: View
    # With no `alpha`, sums are stored as they are, for a later kernel to add up.
    alpha: Value | None = None
    beta: Value | None = None
    extras: tuple[View | Value, ...] = ()
    epilogue: Epilogue = Epilogue()

    @property
    def splits(self) -> Index:
        return 1 if self.alpha is not None else self.view.shape[0]

    def _with_arrays(self, change: Callable[[View], View]) -> tuple[View | Value, ...]:
        return tuple(change(each) if isinstance(each, View) else each for each in self.extras)

    @property
    def mT(self) -> Output:
        flipped = replace(self.epilogue, broadcasts=tuple((across, down) for down, across in self.epilogue.broadcasts))
        return replace(self, view=self.view.mT, extras=self._with_arrays(lambda each: each.mT), epilogue=flipped)

    def select(self, batch: Index, split: Index = 0) -> Output:
        view = matrix_of(self.view if self.alpha is not None else self.view[split], batch)
        return replace(self, view=view, extras=self._with_arrays(lambda each: matrix_of(each, batch)))

    def store(self, total: Value, row: Index, column: Index, axis: int = 1) -> None:
        """Finishes and writes a sum, or a vector of sums along `axis`. What lies past an edge is dropped."""
        inputs = [
            each.load((row, column), len(total), axis=axis) if isinstance(each, View) else each for each in self.extras
        ]
        self.view.store((row, column), self.finish(total, inputs), axis=axis)

    def read_ahead(self, corner: tuple[Index, Index], shape: tuple[int, int]) -> dict[int, Tile]:
        """Loads the extra arguments that are single rows or columns, such as a bias, before the main loop."""
        vectors = [number for number, axes in enumerate(self.epilogue.broadcasts) if any(axes)]
        return {
            each: self._block(each, corner, shape).read() for each in vectors if isinstance(self.extras[each], View)
        }

    def _block(self, number: int, corner: tuple[Index, Index], shape: tuple[int, ...]) -> Block:
        extra, axes = self.extras[number], self.epilogue.broadcasts[number]
        assert isinstance(extra, View)
        start = [0 if flat else index for flat, index in zip(axes, corner, strict=True)]
        return extra.block(start, [1 if flat else size for flat, size in zip(axes, shape, strict=True)])

    def write(self, total: Tile, corner: tuple[Index, Index], early: dict[int, Tile]) -> None:
        """Finishes and writes a block of sums."""
        inputs = [
            early[number]
            if number in early
            else read_late(self._block(number, corner, total.shape))
            if isinstance(extra, View)
            else extra
            for number, extra in enumerate(self.extras)
        ]
        result = total if self.alpha is None else lazily(self._finish_lanes, total, *inputs)
        self.view.block(corner, total.shape).write(result)

    def finish(self, total: Value, inputs: Sequence[Value]) -> Value:
        """The result for a sum or a vector of them, not yet rounded."""
        return total if self.alpha is None else self._finish_lanes(total, *inputs)

    def _finish_lanes(self, total: Value, *inputs: Value) -> Value:
        scaled = self._scale(total, inputs)
        if self.epilogue.function is None:
            return scaled
        results = apply(self.epilogue, scaled, inputs[self.epilogue.adds :])
        return cm.vector([each if isinstance(each, Value) else cm.cast(each, self.view.dtype) for each in results])

    def _scale(self, total: Value, inputs: Sequence[Value]) -> Value:
        assert self.alpha is not None and self.beta is not None
        scaled = total.astype(self.alpha.dtype) * self.alpha
        if not self.epilogue.adds:
            return scaled
        addend = _widened(inputs[0], scaled) if inputs[0].dtype.is_float else inputs[0].astype(scaled.dtype)
        result: Value = cm.where(self.beta == 0, scaled, cm.fma(self.beta, addend, scaled))
        return result


def apply(epilogue: Epilogue, total: Value, inputs: Sequence[Value]) -> list[Value | int | float]:
    """Calls the user's function once for each lane of the vector, since it takes scalars and may branch."""
    function, arguments = traced(epilogue.function), [_widened(each, total) for each in inputs]
    lanes = cm.unroll(len(total))
    results = [function(total[lane], *(each[lane % len(each)] for each in arguments)) for lane in lanes]
    if not isinstance(results[0], Value | int | float) or (isinstance(results[0], Value) and len(results[0]) > 1):
        raise CompileError(f"an epilogue must return one number, not {describe(results[0])}")
    return results


def _widened(value: Value, total: Value) -> Value:
    """An argument at no less than the sum's precision, so that nothing is rounded before the end."""
    if value.dtype.is_float and total.dtype.is_float and total.dtype.bits > value.dtype.bits:
        return value.astype(total.dtype)
    return value.astype(working_type(value.dtype))
