"""`coopmat.pipeline`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from coopmat.errors import CompileError
from coopmat.lang.trace.scripts import Scripted, ScriptedLoop
from coopmat.lang.values import simplify
from coopmat.tiles.steps import Steps
from coopmat.tiles.team import team


class Pipeline(Scripted):
    def __init__(self, steps: Steps, stages: int | None) -> None:
        self._steps, self._loop = steps, team().choices.loop(steps, stages)

    def _script(self, flow: ScriptedLoop) -> Iterator[object]:
        return self._loop.script(flow, self._steps)


def pipeline(steps: Any, fetch: Callable[[Any], Any], stages: int | None = None) -> Any:
    """A run-time loop over a `range` that yields `(step, *stages)`, with the blocks of `fetch(step)` in shared memory.

    The blocks are loaded some steps ahead, so `fetch` must be pure, and read nothing that the kernel writes.
    """
    if stages is not None and operator.index(stages := simplify(stages)) < 1:
        raise CompileError(f"a pipeline needs at least one stage, not {stages}")
    team()
    return Pipeline(Steps(steps, fetch), stages)
