"""Background copies, cluster stores, TMA, and the queues that track them.

The data moves at once, but under the name of an actor that nobody has seen until the proper wait. So a copy is
in flight for as long as it possibly could be, and any use in the meantime is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from coopmat import ir
from coopmat.errors import SimulationError
from coopmat.ir import ops
from coopmat.simulation import mbarriers, warpgroups
from coopmat.simulation.agents import Agent, Part, Workgroup
from coopmat.simulation.memory import GlobalMemory, describe_actor, offsets
from coopmat.simulation.ordering import Array, Kind
from coopmat.simulation.shadow import Access
from coopmat.simulation.steps import Step, executes, prepares
from coopmat.simulation.swizzling import chunk_length, swizzled


@functools.lru_cache(maxsize=8)
def _most_pending(kernel: ir.Kernel) -> int:
    return max((each.pending for each in kernel.operations if isinstance(each, ops.Wait)), default=0)


class Queue(Part):
    """Each thread's groups of copies, or of TMA stores."""

    def __init__(self, workgroup: Workgroup, name: ops.Queue) -> None:
        self._workgroup, self._name, kernel = workgroup, name, workgroup.launch.kernel
        # The first is the one that uses shared memory.
        self._kinds = [Kind.COPY] if name == "copy" else [Kind.STORE_READ, Kind.STORE_WRITE]
        # When each thread closed its last groups, the latest first; and the stamp of its last operation.
        self._commits = np.zeros((1 + _most_pending(kernel), kernel.geometry.threads), np.int64)
        self._started = np.zeros(kernel.geometry.threads, np.int64)

    def start(self, access: Access) -> None:
        self._started[access.agent.seat.threads[access.lanes]] = access.stamps

    def commit(self, agent: Agent) -> None:
        threads = agent.active.pick(agent.seat.threads)
        self._commits[1:, threads] = self._commits[:-1, threads]
        self._commits[0, threads] = agent.launch.advance()

    def wait(self, agent: Agent, operation: ops.Wait) -> None:
        closed, finished = (
            self._commits[operation.pending, agent.active.pick(agent.seat.threads)],
            agent.cluster.finished,
        )
        for kind in self._kinds[: 1 if operation.reads_only else None]:
            if kind in agent.seat.actors:
                actors = agent.active.pick(agent.seat.actors[kind])
                finished[actors] = np.maximum(finished[actors], closed)

    def check_exit(self, clock: Array) -> None:
        launch = self._workgroup.launch
        unfinished = self._started[self._started > clock[self._started & launch.actors.mask]]
        if len(unfinished):
            stamp = int(unfinished[0])
            name, prefix = ("copy", "copy") if self._name == "copy" else ("TMA store", "tma")
            raise SimulationError(
                f"early exit: {describe_actor(launch, stamp)} ends while this {name} may still use shared memory; "
                f"`{prefix}_commit()` and `{prefix}_wait()` must come first",
                launch.actors.identify(stamp)[0].location,
            )


def _commit(agent: Agent, operation: ops.Commit) -> None:
    agent.workgroup.part(Queue, operation.queue).commit(agent)


def _wait(agent: Agent, operation: ops.Wait) -> None:
    agent.workgroup.part(Queue, operation.queue).wait(agent, operation)


@prepares(ops.Commit)
def _choose_commit(operation: ops.Commit) -> Step:
    return warpgroups.commit if operation.queue == "wgmma" else _commit


@prepares(ops.Wait)
def _choose_wait(operation: ops.Wait) -> Step:
    return warpgroups.wait if operation.queue == "wgmma" else _wait


@executes(ops.CopyAsync)
def _copy(agent: Agent, operation: ops.CopyAsync) -> None:
    lanes, count, source = agent.active, operation.count, agent.memory[operation.source]
    to, start, valid = (
        lanes.pick(agent.values[each]).astype(np.intp)
        for each in (operation.destination_index, operation.source_index, operation.valid)
    )
    access = Access.by(agent, operation, Kind.COPY)
    if valid[valid.argmin()] == count:
        data = source.load(access, start, count)
    else:
        element, lane = (offsets(count, 1) < valid).nonzero()
        data = np.zeros((count, lanes.count), source.data.dtype)
        if len(lane):
            reader = access._replace(lanes=access.lanes[lane], stamps=access.stamps[lane])
            data[element, lane] = source.load(reader, start[lane] + element)
    agent.memory[operation.destination].store(access, to, data if count > 1 else data.ravel(), count)
    agent.workgroup.part(Queue, "copy").start(access)


@executes(ops.ProxyFence)
def _proxy_fence(agent: Agent, _: ops.ProxyFence) -> None:
    table, lanes = agent.launch.actors, agent.active.indices
    agent.drain()
    if table.has(Kind.FENCED):
        agent.clocks.fence(lanes, table.ordinary)
        actors, stamps = agent.own_work(lanes)
        ordinary = actors < table.ordinary
        agent.cluster.finished[actors[ordinary] + table.ordinary] = stamps[ordinary]


@executes(ops.ClusterStore)
def _cluster_store(agent: Agent, operation: ops.ClusterStore) -> None:
    type, threads = operation.value.type, len(agent.seat.threads)
    indices = np.broadcast_to(agent.values[operation.index], threads).astype(np.intp)
    values = np.broadcast_to(agent.values[operation.value], (type.lanes, threads))
    for lanes, (barrier_index, rank) in agent.cases(operation.barrier_index, operation.rank):
        barrier = mbarriers.find(agent, operation, lanes, barrier_index, rank)
        memory, stamps = agent.cluster.workgroups[rank].memory[operation.buffer], np.array([barrier.actor])
        # Lanes share a stamp, so two that meet are told apart only if they go in turn.
        for part in [lanes] if len(np.unique(indices[lanes])) == len(lanes) else lanes[:, None]:
            access = Access(agent, operation, Kind.MBARRIER, part, agent.stamp(operation, stamps))
            memory.store(access, indices[part], values[:, part] if type.lanes > 1 else values[0, part], type.lanes)
        barrier.credit(agent, operation, lanes, len(lanes) * type.nbytes)


# ---- TMA


def _issues(agent: Agent, *operands: ops.Value | None) -> Iterator[tuple[Array, list[int]]]:
    """Each executing lane starts a transfer of its own."""
    for lanes, numbers in agent.cases(*operands):
        for position in range(len(lanes)):
            yield lanes[position : position + 1], numbers


def _box(agent: Agent, operation: ops.TensorLoad | ops.TensorStore, corner: Sequence[int]) -> tuple[Array, ...]:
    """Which of the box's elements lie inside the array, in the box's order, and where they are."""
    memory, tensor_map = agent.memory[operation.map.buffer], operation.map
    assert isinstance(memory, GlobalMemory)
    axes = [*zip(tensor_map.axes, corner, tensor_map.box, strict=True)][::-1]
    ranges = [(axis, np.arange(start, start + extent)) for axis, start, extent in axes]
    masks = [(each >= 0) & (each < memory.view.shape[axis]) for axis, each in ranges]
    steps = [each[mask] * memory.strides[axis] for (axis, each), mask in zip(ranges, masks, strict=True)]
    inside, elements = functools.reduce(np.logical_and.outer, masks), functools.reduce(np.add.outer, steps)
    return inside.ravel(), elements.ravel() + memory.offset


def _chunks(operation: ops.TensorLoad | ops.TensorStore, index: int) -> Array:
    buffer, tensor_map = operation.buffer, operation.map
    starts = np.arange(index, index + tensor_map.nbytes // buffer.dtype.itemsize, chunk_length(buffer))
    return swizzled(starts, buffer, tensor_map.swizzle)


@executes(ops.TensorLoad)
def _tensor_load(agent: Agent, operation: ops.TensorLoad) -> None:
    operands = operation.index, operation.barrier_index, operation.multicast, *operation.coordinates
    source, workgroups = agent.memory[operation.map.buffer], agent.cluster.workgroups
    for lane, (index, barrier_index, multicast, *corner) in _issues(agent, *operands):
        mask = 1 << agent.seat.rank if multicast is None else multicast
        if not 0 < mask < 1 << len(workgroups):
            text = f"multicasts with mask {mask:#b} in a cluster of {len(workgroups)}"
            raise agent.error(operation, "out of bounds", text, lane)
        inside, elements = _box(agent, operation, corner)
        box, length = np.zeros(len(inside), source.data.dtype), chunk_length(operation.buffer)
        receivers = [each for each in workgroups if mask >> each.rank & 1]
        for workgroup in receivers:
            barrier = mbarriers.find(agent, operation, lane, barrier_index, workgroup.rank)
            access = Access(agent, operation, Kind.MBARRIER, lane, agent.stamp(operation, np.array([barrier.actor])))
            if len(elements) and workgroup is receivers[0]:
                box[inside] = source.load(access, elements)
            workgroup.memory[operation.buffer].store(
                access, _chunks(operation, index), box.reshape(-1, length).T, length
            )
            barrier.credit(agent, operation, lane, operation.map.nbytes)


@executes(ops.TensorStore)
def _tensor_store(agent: Agent, operation: ops.TensorStore) -> None:
    for lane, (index, *corner) in _issues(agent, operation.index, *operation.coordinates):
        if min(corner) < 0:
            ordered = [start for _, start in sorted(zip(operation.map.axes, corner, strict=True))]
            text = f"starts a TMA store at {tuple(ordered)}; only a load may start at a negative coordinate"
            raise agent.error(operation, "out of bounds", text, lane)
        reader, length = Access.by(agent, operation, Kind.STORE_READ, lane), chunk_length(operation.buffer)
        box = agent.memory[operation.buffer].load(reader, _chunks(operation, index), length).T.ravel()
        inside, elements = _box(agent, operation, corner)
        if len(elements):
            writer = Access.by(agent, operation, Kind.STORE_WRITE, lane)
            agent.memory[operation.map.buffer].store(writer, elements, box[inside])
        agent.workgroup.part(Queue, "tma_store").start(reader)
