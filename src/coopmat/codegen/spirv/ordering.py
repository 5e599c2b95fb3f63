"""Finds which barriers have to order global memory. The others are cheaper, since loads stay in flight across them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from coopmat import ir
from coopmat.ir import Buffer, ops


class Place(NamedTuple):
    """Where an operation may run, as positions in program order. In a loop, that is the whole loop."""

    operation: ops.Operation
    first: int
    last: int
    in_loop: bool


class Ordering(NamedTuple):
    barriers: frozenset[ops.Operation]
    # The global buffers through which threads may communicate across those barriers.
    buffers: frozenset[Buffer]


def places(block: ops.Block, start: int = 0) -> Iterator[Place]:
    for operation in block:
        if isinstance(operation, ops.For | ops.Loop):
            nested = list(ops.walk(operation.body))
            yield from (Place(each, start, start + 1, True) for each in nested)
            start += 2
        elif isinstance(operation, ops.If):
            for place in places(operation.then + operation.otherwise, start):
                yield place
                start = place.last + 1
        else:
            yield Place(operation, start, start, False)
            start += 1


def global_ordering(kernel: ir.Kernel, overlapping: Collection[int]) -> Ordering:
    """A barrier counts if the same memory may be accessed on both sides of it, and written on either."""
    if kernel.has_ordered_atomics:  # any of them may be a link in a chain that reaches another workgroup
        aliased = any(buffer.argument in overlapping for buffer in kernel.written)
        aliases = (buffer for buffer in kernel.buffers("global") if aliased and buffer.argument in overlapping)
        every = frozenset(each for each in kernel.operations if isinstance(each, ops.Barrier))
        return Ordering(every, kernel.written.union(aliases))
    barriers: list[Place] = []
    regions: dict[Buffer | None, list[tuple[Buffer, bool, Place]]] = defaultdict(list)
    for place in places(kernel.body):
        operation = place.operation
        if isinstance(operation, ops.Barrier):
            barriers.append(place)
        elif isinstance(operation, ops.Access) and (buffer := operation.buffer).space == "global":
            writes = not isinstance(operation, ops.Load | ops.MatrixLoad)
            regions[None if buffer.argument in overlapping else buffer].append((buffer, writes, place))

    ordering_barriers: set[ops.Operation] = set()
    buffers: set[Buffer] = set()
    for accesses in regions.values():
        if written := [place for _, writes, place in accesses if writes]:
            spans = [(accesses[0][2].first, written[-1].last), (written[0].first, accesses[-1][2].last)]
            between = [each for each in barriers if any(low < each.last and each.first < high for low, high in spans)]
            ordering_barriers.update(each.operation for each in between)
            buffers.update(buffer for buffer, _, _ in accesses if between)
    return Ordering(frozenset(ordering_barriers), frozenset(buffers))
