"""Blocks, variables, branches and loops. Lanes that part ways take turns, and meet again at the statement's end."""

from __future__ import annotations

import inspect
import itertools
from functools import lru_cache
from typing import Any

import numpy as np

from coopmat.ir import ops
from coopmat.simulation.agents import NOBODY, Agent, Blocked, Lanes
from coopmat.simulation.steps import Step, Waits, executes, prepares, step_of

Call = tuple[Step, ops.Operation]

# A loop made only of these does the same again once its variables repeat, until an atomic changes memory.
_REPEATABLE = (
    ops.Pure, ops.Read, ops.Assign, ops.Load, ops.Atomic, ops.Check, ops.If, ops.For, ops.Loop, ops.Break,
    ops.Continue, ops.Shuffle, ops.SubgroupReduce, ops.Ballot,
)  # fmt: skip
_SPIN_CHECK_PERIOD = 16


@lru_cache(maxsize=1024)
def _may_wait(code: Any) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


class Block:
    """Runs of steps that never wait, each followed by one that may."""

    def __init__(self, operations: ops.Block) -> None:
        self._runs: list[tuple[list[Call], Any]] = []
        self._last: list[Call] = []
        for operation in operations:
            step = step_of(operation)
            if _may_wait(step.__code__):
                self._runs.append((self._last, (step, operation)))
                self._last = []
            else:
                self._last.append((step, operation))

    def run(self, agent: Agent) -> Waits:
        for calls, (waiting_step, waiting_operation) in self._runs:
            for step, operation in calls:
                step(agent, operation)
            yield from waiting_step(agent, waiting_operation)
            if not agent.active.count:
                return
        for step, operation in self._last:
            step(agent, operation)


@executes(ops.Read)
def _read(agent: Agent, operation: ops.Read) -> None:
    agent.values[operation] = agent.values[operation.variable]


@executes(ops.Assign)
def _assign(agent: Agent, operation: ops.Assign) -> None:
    values, variable = agent.values, operation.variable
    if agent.active.everyone or variable not in values:
        values[variable] = values[operation.value]
    else:
        if variable.type.fragment:
            agent.require_whole_subgroups(operation, "an assignment of an opaque fragment")
        values[variable] = np.where(agent.active.mask, values[operation.value], values[variable])


def _among(lanes: Lanes, condition: Any) -> Lanes:
    """Those of the lanes for which it holds."""
    if not condition.ndim:
        return lanes if condition else NOBODY
    mask = condition if lanes.everyone else condition & lanes.mask
    count = np.count_nonzero(mask)
    return lanes if count == lanes.count else Lanes(mask) if count else NOBODY


def _union(first: Lanes, second: Lanes) -> Lanes:
    return Lanes(first.mask | second.mask) if first.count and second.count else first if first.count else second


@prepares(ops.If)
def _if(operation: ops.If) -> Step:
    then, otherwise = Block(operation.then), Block(operation.otherwise)

    def step(agent: Agent, operation: ops.If) -> Waits:
        entering, condition = agent.active, agent.values[operation.condition]
        taken = _among(entering, condition)
        if taken is entering or taken is NOBODY:
            yield from (then if taken is entering else otherwise).run(agent)
            return
        agent.active = taken
        yield from then.run(agent)
        first, agent.active = agent.active, _among(entering, ~condition)
        yield from otherwise.run(agent)
        agent.active = entering if first.count + agent.active.count == entering.count else _union(first, agent.active)

    return step


@executes(ops.Break)
def _break(agent: Agent, _: ops.Break) -> None:
    agent.active = NOBODY


@executes(ops.Continue)
def _continue(agent: Agent, _: ops.Continue) -> None:
    agent.active, agent.continuing = NOBODY, _union(agent.continuing, agent.active)


def _iterate(agent: Agent, body: Block) -> Waits:
    outer, agent.continuing = agent.continuing, NOBODY
    yield from body.run(agent)
    agent.active, agent.continuing = _union(agent.active, agent.continuing), outer


@prepares(ops.For)
def _for(operation: ops.For) -> Step:
    body, integer = Block(operation.body), operation.index.type.dtype.numpy.type

    def step(agent: Agent, operation: ops.For) -> Waits:
        entering, values = agent.active, agent.values
        index, stop, stride = values[operation.start], values[operation.stop], integer(operation.step)
        while (lanes := _among(agent.active, index < stop)).count:
            agent.active, values[operation.index] = lanes, index
            yield from _iterate(agent, body)
            index = index + stride
        agent.active = entering

    return step


@prepares(ops.Loop)
def _loop(operation: ops.Loop) -> Step:
    body, inside = Block(operation.body), list(ops.walk(operation.body))
    variables = list({each.variable for each in inside if isinstance(each, ops.Assign)})
    may_spin = all(isinstance(each, _REPEATABLE) for each in inside)
    polls = any(isinstance(each, ops.Atomic) for each in inside)

    def state(agent: Agent) -> list[object]:
        held = [agent.active.pick(agent.values[each]).tobytes() for each in variables if each in agent.values]
        return [agent.launch.changes, agent.active.count, *held]

    def spinning(agent: Agent) -> Blocked:
        launch, changes = agent.launch, agent.launch.changes
        if not polls:
            reason = "in a loop whose variables no longer change"
        elif launch.kernel.has_ordered_atomics:
            reason = 'for a change that no running workgroup will make (only a grid="resident" runs all at once)'
        else:
            reason = (
                "for a change that no thread of its cluster will make (other workgroups need not run at the same time)"
            )
        return Blocked(operation, lambda: launch.changes != changes, lambda: reason)

    def step(agent: Agent, _: ops.Loop) -> Waits:
        entering = agent.active
        for iteration in itertools.count(1):
            before = state(agent) if may_spin and iteration % _SPIN_CHECK_PERIOD == 0 else None
            yield from _iterate(agent, body)
            if not agent.active.count:
                break
            if before is not None and before == state(agent):
                yield spinning(agent)
        agent.active = entering

    return step
