"""The steps of a pipeline, and the blocks that each of them names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang.blocks import Block
from coopmat.lang.context import builder
from coopmat.lang.functions import cdiv, maximum, minimum, where
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.anchors import Anchor
from coopmat.lang.trace.control import Range
from coopmat.lang.trace.jumps import Exit
from coopmat.lang.values import Index, Value, describe, simplify
from coopmat.lang.views import all_of
from coopmat.tiles.flow import Cells, as_value, values_in


def as_matrix(block: Block) -> Block:
    if len(block.shape) == 2:
        return block
    return Block(block._view[None, :], (0, *block._corner), (1, *block.shape), block._anchor)


class Steps:
    """They count from `start` towards `stop` by a positive constant, whatever the user's range does."""

    def __init__(self, steps: range | Range, fetch: Callable[[Any], Any]) -> None:
        if not isinstance(steps, range | Range):
            raise CompileError(f"a pipeline's steps are a `range`, not {describe(steps)}")
        if not callable(fetch):
            raise CompileError(f"`fetch` must be a function of the step that returns blocks, not {describe(fetch)}")
        self._fetch = traced(fetch)
        first, stop, step = (simplify(as_value(each)) for each in (steps.start, steps.stop, steps.step))
        self.start: Index
        self.stop: Index
        self.value: Callable[[Index], Any]
        if isinstance(step, int) and step > 0:
            self.start, self.stop, self.stride, self.value = first, stop, step, as_value
        else:
            count = where(step > 0, cdiv(stop - first, step), cdiv(first - stop, -step))
            self.start, self.stop, self.stride = 0, simplify(count), 1
            self.value = lambda number: as_value(first + number * step)
        self.last = self.start + maximum(self.stop - self.start - 1, 0) // self.stride * self.stride
        with self.sample() as (_, _, code):
            # If naming the blocks is mere arithmetic, nobody can tell that it was done for a step too many.
            self._is_total = all(isinstance(each, ops.Pure | Exit) for each in code)
        # Of the loop that is being built: the place just before it, its first step, and how far each round takes it.
        self.anchor, self.first, self.round = Anchor(), self.start, self.stride

    @property
    def range(self) -> Range:
        return Range(self.start, self.stop, self.stride)

    def part(self, first: Index, stop: Index, each: int = 1) -> Range:
        """For a loop that comes next, and takes only these steps, so many in each round."""
        self.anchor, self.first, self.round = Anchor(), self.clamped(first), each * self.stride
        return Range(first, stop, self.round)

    def has(self, step: Index) -> Any:
        return simplify(step < self.stop)

    @property
    def may_begin(self) -> Any:
        """Whether `fetch` may be called for the first step."""
        return self._is_total or self.has(self.start)

    def clamped(self, step: Index) -> Index:
        """The last step in place of one past it, so that there is no branch, and `fetch` still sees only real ones."""
        nearest: Index = step if self._is_total else minimum(step, self.last)
        return nearest

    def blocks(self, step: Index) -> tuple[Block, ...]:
        given = self._fetch(self.value(step))
        found = tuple(given) if isinstance(given, tuple | list) else (given,)
        for each in found:
            if not isinstance(each, Block):
                raise CompileError(f"`fetch` must return blocks, as from `view.block(...)`, not {describe(each)}")
        return found

    @contextmanager
    def sample(self) -> Iterator[tuple[Value, tuple[Block, ...], ops.Block]]:
        """An unknown step, its blocks, and the code that names them, which is thrown away."""
        loop, variable = self.range.begin()
        with builder().nested(loop.index) as code:
            step = variable()
            yield step, self.blocks(step), code

    def slides(self, number: int, axis: int) -> bool:
        """Whether this block's corner is the step itself along that axis, and all else about it stays the same."""
        with self.sample() as (step, blocks, _):
            moves = [_moves_with(each, step) for each in (*blocks[number]._corner, *values_in(blocks[number]._view))]
        return moves == [at == axis for at in range(len(moves))]

    def count_inside(self) -> Value:
        """How many of the first steps have all their blocks wholly inside their views."""
        reach = Cells.given("edge", self.may_begin, lambda: as_value(self._first_near_an_edge() - self.start)).get()
        count: Value = cdiv(reach, self.stride)
        return count

    def _first_near_an_edge(self) -> Index:
        first, end, tests = self.blocks(self.start), self.stop, []
        with self.sample() as (step, sampled, _):
            moves = [[_moves_with(each, step) for each in block._corner] for block in sampled]
            views = [block._view for block in sampled]
            shifts = any(_moves_with(each, step) is not False for view in views for each in values_in(view))
        if shifts or any(view._storage is not block._view._storage for view, block in zip(views, first, strict=True)):
            return self.start
        for block, axes in zip(first, moves, strict=True):
            for corner, extent, size, follows in zip(block._corner, block.shape, block._view.shape, axes, strict=True):
                if follows is None:
                    return self.start
                tests += [corner >= 0, corner <= size - extent]
                end = minimum(end, size - extent + 1) if follows else end
        edge: Index = where(all_of(tests), end, self.start)
        return edge


def _moves_with(index: Index, step: Value) -> bool | None:
    """True if it is the step itself, False if it is the same for every step, and otherwise None."""
    if not isinstance(index, Value):
        return False
    pending, seen, inside = [index._node], set(), builder().home(step._node)
    while pending:
        node = pending.pop()
        if node is step._node:
            return True if node is index._node else None
        if node not in seen and (home := builder().home(node)) is not None and home.loop is inside:
            if isinstance(node, ops.Read):  # what was assigned to it is not followed
                return None
            seen.add(node)
            pending += ops.operands(node)
    return False
