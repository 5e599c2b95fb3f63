"""Atomics, and the order that those which release and acquire bring to other accesses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat.ir import ops
from coopmat.simulation.agents import Agent, Knowledge
from coopmat.simulation.shadow import Access
from coopmat.simulation.steps import Waits, executes

_ATOMICS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "minimum": min,
    "maximum": max,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda _, new: new,
    "compare_exchange": lambda _, new: new,
}


@executes(ops.Atomic)
def _atomic(agent: Agent, operation: ops.Atomic) -> Waits:
    yield None
    lanes, memory, combine = agent.active, agent.memory[operation.buffer], _ATOMICS[operation.operator]
    indices = lanes.pick(agent.values[operation.index]).astype(np.intp)
    given = lanes.pick(agent.values[operation.value])
    expected = None if operation.expected is None else lanes.pick(agent.values[operation.expected])
    assert memory.shadow
    released, cells = memory.shadow.released, memory.first_cells(indices).tolist()
    # An atomic that acquires is itself ordered after what it acquires.
    if operation.acquires:
        for lane, cell in zip(lanes.indices[:, None], cells, strict=True):
            _acquire(Access.by(agent, operation, lanes=lane), released.get(cell, {}))
    memory.update(Access.by(agent, operation), indices)
    before, old = memory.data[indices], np.empty_like(given)
    for turn in agent.launch.random.sample(range(lanes.count), lanes.count):
        old[turn] = memory.data[indices[turn]]
        stores = expected is None or old[turn].tobytes() == expected[turn].tobytes()
        if stores:
            memory.data[indices[turn]] = combine(old[turn], given[turn])
        if operation.order != "relaxed":
            access, known = Access.by(agent, operation, lanes=lanes.indices[[turn]]), released.get(cells[turn], {})
            if operation.acquires and operation.releases:  # from the lanes that went before it
                _acquire(access, known)
            if operation.releases and stores:
                released[cells[turn]] = _release(access, known)
    agent.launch.changes += before.tobytes() != memory.data[indices].tobytes()
    agent.values[operation] = lanes.spread(old)


def _acquire(access: Access, knowledge: Knowledge) -> None:
    """By one lane. Its own cluster's work goes into its clock, and that of others into the cluster's list."""
    agent, cluster = access.agent, access.agent.cluster
    if cluster.number in knowledge:
        agent.clocks.learn(knowledge[cluster.number], access.lanes)
    if not (others := {number: clock for number, clock in knowledge.items() if number != cluster.number}):
        return
    latest, acquires = cluster.acquired[-1] if cluster.acquired else ({}, [])
    if latest.keys() != others.keys() or any(clock is not latest[number] for number, clock in others.items()):
        cluster.acquired.append((others, acquires := []))
    mask, stamp = agent.launch.actors.mask, int(access.stamps[0])
    if not any(each & mask == stamp & mask for each in acquires):  # a loop that spins learns nothing new
        acquires.append(stamp)


def _release(access: Access, knowledge: Knowledge) -> Knowledge:
    """Adds what one lane has done and seen. Earlier releases stay, since each atomic continues their sequence."""
    agent, merged = access.agent, dict(knowledge)
    own = {agent.cluster.number: agent.release(access.lanes)}
    for source in (own, *(each for each, _ in access.acquired(access.lanes))):
        for number, clock in source.items():
            if (held := merged.setdefault(number, clock)) is not clock and (clock > held).any():
                merged[number] = np.maximum(held, clock)
    return merged
