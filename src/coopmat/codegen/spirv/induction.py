"""Finds the integers that advance evenly with a loop, so that an address can cost one addition a round.

Drivers could do this themselves. NVIDIA's does the opposite once registers are scarce: it computes every address
anew in each round, from the thread's number up, while the matrix unit waits.
"""

from __future__ import annotations

from collections.abc import Callable

from coopmat.codegen.spirv.terms import Term
from coopmat.ir import ops

# A value in the first round, and what each round adds to it, if anything.
Progression = tuple[Term, Term | None]


class Progressions:
    """It emits code, and so must be used just ahead of the loop."""

    def __init__(self, loop: ops.For, scalar: Callable[[ops.Value], Term]) -> None:
        self._scalar, self._inside = scalar, set(ops.walk(loop.body))
        start = scalar(loop.start)
        self._known: dict[ops.Value, Progression | None] = {loop.index: (start, start.like(loop.step))}

    def of(self, value: ops.Value) -> Progression | None:
        if value not in self._known:
            self._known[value] = self._derive(value) if value in self._inside else (self._scalar(value), None)
        return self._known[value]

    def _derive(self, value: ops.Value) -> Progression | None:
        if not isinstance(value, ops.Binary) or value.operator not in ("add", "multiply"):
            return None
        if not (left := self.of(value.left)) or not (right := self.of(value.right)):
            return None
        (first, step), (other, other_step) = (left, right) if left[1] else (right, left)
        if value.operator == "add":
            return first + other, step + other_step if step and other_step else step
        return None if other_step else (first * other, step and step * other)
