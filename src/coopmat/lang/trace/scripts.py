"""`for` statements over things that lay out their own run-time loops, as `pipeline` and `blocks` do.

Such a thing's *script* is a generator. Each `yield` stands for the statement's body:

    def _script(self, flow):
        fill(0)
        for step in flow.repeat(Range(0, count, 1)):   # a run-time loop
            wait(step)
            yield step                                 # the body, with `step` as its target
            fill(step + 1)

A script may yield twice in one loop, which unrolls it, or have several loops. Like any loop's body, the code under
`repeat` may be traced more than once, so it must keep its own run-time state in IR variables.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn, cast

from coopmat.errors import CompileError
from coopmat.lang.trace.control import UNCHANGED, Branch, Jumps, Range, RunTimeLoop, decide
from coopmat.lang.trace.state import State
from coopmat.lang.values import Traced, Value


class Scripted(Traced, ABC):
    @abstractmethod
    def _script(self, flow: ScriptedLoop) -> Iterator[object]: ...

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "this is a run-time loop, so only a `for` statement can take it, in a function whose source is available"
        )


class ScriptedLoop:
    """Runs a script for one `for` statement."""

    def __init__(self, scripted: Scripted, names: Sequence[str], jumps: Jumps) -> None:
        self._names = names
        # Whether the body has a `break` or a `continue`, or was seen to return.
        self.is_left_early = bool(jumps)
        self._script = scripted._script(self)
        self._loops: list[RunTimeLoop] = []
        self._frame: FrameType
        # What the names stand for now, if the frame has not been told yet; None where no path goes on.
        self._state: State | None = UNCHANGED
        self.item: object = None

    # ---- For scripts

    def repeat(self, bounds: Range) -> Iterator[Value]:
        """A run-time loop. A `break` in the body leaves the innermost of these."""
        loop = RunTimeLoop(bounds, self._now(), self._names)
        self._loops.append(loop)
        while (state := loop.begin_pass(self._frame)) is not None:
            self._state = state
            yield cast(Value, loop.item)
            loop.end_pass(self._now(), self._state is not None)
        self._state = self._loops.pop().finish(self._frame)

    def provided(self, test: object) -> Iterator[None]:
        """A run-time `if` with no `else`."""
        if isinstance(condition := decide(test), bool):
            yield from [None] * condition
            return
        branch = Branch(condition, self._now(), self._names)
        yield
        branch.end_arm(self._now(), self._state is not None)
        self._state = branch.begin_otherwise()
        branch.end_arm(self._now(), True)
        self._state = branch.finish()

    def _now(self) -> FrameType:
        """The frame as it will be once it has rebound its names."""
        frame, state = self._frame, self._state
        if state is None or state is UNCHANGED:
            return frame
        names: dict[str, Any] = {name: item for name, item in frame.f_locals.items() if name not in self._names}
        names |= {name: state[name] for name in self._names if name in state}
        return cast(FrameType, SimpleNamespace(f_locals=names, f_globals=frame.f_globals, f_code=frame.f_code))

    # ---- For the traced function

    def begin_pass(self, frame: FrameType) -> State | None:
        self._frame = frame
        self.item = next(self._script, self)
        return None if self.item is self else self._state

    def jump(self, frame: FrameType, repeats: bool) -> None:
        self._loops[-1].jump(frame, repeats)

    def end_pass(self, frame: FrameType, alive: bool) -> State | None:
        self._state = UNCHANGED if alive else None
        return self._state

    def finish(self, frame: FrameType) -> State | None:
        del self._frame  # which holds this loop, and whose callers hold the launch's arrays
        return self._state
