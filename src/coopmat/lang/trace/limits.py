"""Refuses a kernel that unrolls too far, long before it gets there: tracing to the limit would take ten seconds."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypeVar

from coopmat.errors import CompileError
from coopmat.lang.context import builder, current, locate

MAX_PASSES, MAX_PASSES_IN_ALL, MAX_RECURSIVE_CALLS = 4096, 250_000, 4096
# A loop's pace is judged once it has emitted this much. Its first pass may be special, so only a part of that counts.
_PACE_OPERATIONS, _FIRST_PASS_DISCOUNT = 2000, 16

T = TypeVar("T")


class Pace:
    """How fast a loop that runs in Python emits operations."""

    def __init__(self, items: Iterable[object], *, may_stop: bool = False) -> None:
        # If so, its length says nothing of the passes to come.
        self.may_stop = may_stop
        self.begun = 0
        self._length = operator.length_hint(items)
        self._start = self._pass_start = builder().count
        self._previous_cost = 0
        self._location = locate()
        self._depth = len(current().paces)
        current().paces.append(self)

    def begin_pass(self) -> None:
        """Judges the enclosing loops too, since one pass of theirs can take long."""
        coming = 0
        for pace in reversed(current().paces):
            coming = pace._project(coming)
        count = builder().count
        self._previous_cost, self._pass_start = count - self._pass_start, count
        self.begun += 1

    def _project(self, coming: int) -> int:
        """The operations still to come in this loop, given those in its current pass. Refuses too many."""
        build = builder()
        if build.count - self._start > _PACE_OPERATIONS and not self.may_stop:
            cost = build.count - self._pass_start + coming
            typical = min(cost, self._previous_cost) if self.begun > 1 else cost // _FIRST_PASS_DISCOUNT
            coming += max(0, self._length - self.begun) * typical
            build.expect(coming, self._location)
        return coming

    def finish(self) -> None:
        del current().paces[self._depth :]


def paced(items: Iterable[T]) -> Iterator[T]:
    """For a comprehension that is sure to take them all."""
    pace = Pace(items)
    for item in items:
        pace.begin_pass()
        yield item
    pace.finish()


def check_passes(count: int) -> None:
    if count > MAX_PASSES:
        raise CompileError(f"a loop unrolls at most {MAX_PASSES:,} times; use `range` for a run-time loop")


def count_pass(number: int) -> None:
    """Stops loops that have no length, or that emit nothing."""
    check_passes(number)
    current().passes += 1
    if current().passes > MAX_PASSES_IN_ALL:
        raise CompileError(f"the kernel's loops unroll more than {MAX_PASSES_IN_ALL:,} times in all; use `range`")


def count_call(frame: FrameType) -> None:
    """Stops recursion that branches, which is too shallow for Python's own limit."""
    code, caller, calls = frame.f_code, frame.f_back, current().recursive_calls
    while caller is not None and caller.f_code is not code:
        caller = caller.f_back
    calls[id(code)] = 0 if caller is None else calls.get(id(code), 0) + 1
    if calls[id(code)] > MAX_RECURSIVE_CALLS:
        raise CompileError(f"one call of this function leads to more than {MAX_RECURSIVE_CALLS:,} others; use `range`")
