"""What the CPU's algorithms share: cutting work evenly, and passing rows of sums through the epilogue."""

from __future__ import annotations

from coopmat import lang as cm
from coopmat.dtypes import int64
from coopmat.lang import Value, View
from coopmat.lang.values import Index
from coopmat.library.gemm.epilogue import Output
from coopmat.tiles.cores.panels import lanes_of, sweep


def share(count: Index, part: Index, parts: Index) -> Value:
    """Where one of `parts` nearly equal parts starts, as an i64."""
    whole, rest = divmod(cm.cast(count, int64), parts)
    start: Value = whole * part + rest * part // parts
    return start


def own_depth(k: Index, output: Output, step: int) -> tuple[Index, Index]:
    """Where this workgroup's split of K starts, at a multiple of `step`, and its length."""
    if output.alpha is not None:
        return 0, k
    start, stop = (share(cm.cdiv(k, step), cm.workgroup_id(2) + side, output.splits) * step for side in (0, 1))
    return start, min(stop, k) - start


class Finisher:
    """Applies the epilogue to rows of sums, of up to `columns` each, and writes them."""

    def __init__(self, output: Output, columns: int) -> None:
        self._results = cm.shared(columns, output.view.dtype)

    def __call__(self, sums: View, output: Output, top: Index, left: Index) -> None:
        for row in range(sums.shape[0]):
            self._finish_row(sums[row], output, top + row, left)

    def _finish_row(self, sums: View, output: Output, row: Index, left: Index) -> None:
        def result(column: Index, lanes: int) -> Value:
            place = row, left + column
            inputs = [
                each.load(place, lanes, checked=False) if isinstance(each, View) else each for each in output.extras
            ]
            finished: Value = output.finish(sums.load(column, lanes, checked=False), inputs)
            return finished

        def write(column: Index, lanes: int) -> None:
            output.view.store((row, left + column), result(column, lanes), checked=False)

        if output.epilogue.function is None:
            sweep(sums.shape[0], lanes_of(cm.current_target(), sums.dtype), write)
            return
        # The user's function takes scalars and may branch, so LLVM has to vectorize it. LLVM will not vectorize a
        # loop whose stores might alias its loads, so the results go to a buffer first.
        for column in range(sums.shape[0]):
            self._results[column] = result(column, 1)
        for column in range(sums.shape[0]):
            output.view[row, left + column] = self._results[column]
