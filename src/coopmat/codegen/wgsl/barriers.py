"""What WGSL needs to know about a kernel's barriers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from coopmat.ir import Buffer, Variable, ops

Jump = ops.Break | ops.Continue


def has_barrier(operation: ops.Operation) -> bool:
    return any(isinstance(each, ops.Barrier) for each in ops.walk([operation]))


def jumps_out(operation: ops.Operation) -> bool:
    """Whether it may break or continue a loop that encloses it."""
    if isinstance(operation, ops.If):
        return any(map(jumps_out, (*operation.then, *operation.otherwise)))
    return isinstance(operation, Jump)


def divergent(body: ops.Block, constant: Collection[Buffer]) -> set[ops.Operation]:
    """The branches and loops that WGSL's uniformity analysis may not see every thread take alike.

    `constant` holds the buffers that are bound read-only.
    """
    varying: set[object] = set()

    def varies(value: ops.Value) -> bool:
        return value in varying or (isinstance(value, ops.Builtin) and not value.name.startswith("workgroup"))

    def visit(block: ops.Block, apart: bool, loop: ops.Operation | None) -> None:
        for operation in block:
            tainted = apart or operation in varying or any(map(varies, ops.operands(operation)))
            marked: ops.Operation | Variable | None = operation
            match operation:
                case ops.If():
                    visit([*operation.then, *operation.otherwise], tainted, loop)
                case ops.For() | ops.Loop():
                    if tainted and isinstance(operation, ops.For):
                        varying.add(operation.index)
                    visit(operation.body, tainted, operation)
                case ops.Break() | ops.Continue():
                    marked = loop
                case ops.Assign():
                    marked = operation.variable
                case ops.Read():
                    tainted |= operation.variable in varying
                case ops.Load():
                    tainted |= operation.buffer not in constant
                case _:
                    tainted |= not isinstance(operation, ops.Pure)
            if tainted:
                varying.add(marked)

    count = -1
    while count != len(varying):
        count = len(varying)
        visit(body, False, None)
    return {each for each in varying if isinstance(each, ops.If | ops.For | ops.Loop)}


def ordering_storage(body: ops.Block, written: Sequence[Sequence[Buffer]]) -> set[ops.Operation]:
    """The barriers that may stand between two accesses to one written binding. Only they pay for its fence."""

    def steps(block: ops.Block) -> Iterator[list[ops.Operation]]:
        """In order of execution, with a whole loop as one step."""
        for operation in block:
            if isinstance(operation, ops.If):
                yield from steps([*operation.then, *operation.otherwise])
            else:
                yield list(ops.walk([operation]))

    timeline = [(time, each) for time, step in enumerate(steps(body)) for each in step]
    spans = [
        [time for time, each in timeline if isinstance(each, ops.Access) and each.buffer in group] for group in written
    ]
    return {
        each
        for time, each in timeline
        if isinstance(each, ops.Barrier) and any(span[0] <= time <= span[-1] for span in spans)
    }
