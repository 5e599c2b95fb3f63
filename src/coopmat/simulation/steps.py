"""The table from each kind of operation to the function that executes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from coopmat.ir import ops
from coopmat.simulation.agents import Agent, Blocked

# A step that may have to wait is a generator. It yields None merely to let other agents have a turn.
Waits = Iterator[Blocked | None]
Step = Callable[[Agent, Any], Waits | None]
StepT = TypeVar("StepT", bound=Step)
MakerT = TypeVar("MakerT", bound=Callable[[Any], Step])

_MAKERS: dict[type[ops.Operation], Callable[[Any], Step]] = {}


def prepares(kind: type[ops.Operation]) -> Callable[[MakerT], MakerT]:
    """Registers a function that chooses or builds an operation's step, once for each kernel."""

    def register(maker: MakerT) -> MakerT:
        _MAKERS[kind] = maker
        return maker

    return register


def executes(kind: type[ops.Operation]) -> Callable[[StepT], StepT]:
    """Registers the step of every operation of this kind."""

    def register(step: StepT) -> StepT:
        _MAKERS[kind] = lambda _: step
        return step

    return register


def step_of(operation: ops.Operation) -> Step:
    return _MAKERS[type(operation)](operation)
