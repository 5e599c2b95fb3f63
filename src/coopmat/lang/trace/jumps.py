"""Turns the tracer's jumps, which may leave many loops at once, into the IR's `Break` and `Continue`."""

from __future__ import annotations

from dataclasses import dataclass, field

from coopmat.ir import Variable, ops
from coopmat.ir.builder import Region
from coopmat.ir.types import BOOL
from coopmat.lang.trace.state import State


@dataclass(eq=False)
class Exit(ops.Operation):
    """The end of one path. It leaves or repeats `loop`, or with none simply falls through."""

    region: Region
    state: State
    loop: ops.For | ops.Loop | None = None
    repeats: bool = False
    # Filled in later, once every path to the same point is known.
    assignments: ops.Block = field(default_factory=list)
    # Set if the loop body that holds it was traced again.
    abandoned: bool = False


def fall_out(block: ops.Block, loop: ops.Loop) -> None:
    """Rewrites `if c: return; rest` as `if c: pass; else: rest`, so that most exits need no jump."""

    def leaves(arm: ops.Block) -> bool:
        last = arm[-1] if arm else None
        if isinstance(last, ops.If):
            return leaves(last.then) and leaves(last.otherwise)
        return isinstance(last, Exit) and last.loop is loop

    for position, operation in enumerate(block[:-1]):
        if isinstance(operation, ops.If) and leaves(operation.then) != leaves(operation.otherwise):
            (operation.otherwise if leaves(operation.then) else operation.then).extend(block[position + 1 :])
            del block[position + 1 :]
            break
    last = block[-1] if block else None
    if isinstance(last, Exit) and last.loop is loop:
        last.loop = None
    elif isinstance(last, ops.If):
        fall_out(last.then, loop)
        fall_out(last.otherwise, loop)


def resolve(body: ops.Block) -> ops.Block:
    """A jump past the innermost loop sets a flag and breaks; each loop on the way is followed by a test."""
    flags: dict[tuple[ops.Operation, bool], Variable] = {}

    def jump(target: ops.Operation, repeats: bool, loop: ops.Operation | None) -> ops.Block:
        if target is loop:
            return [ops.Continue() if repeats else ops.Break()]
        flag = flags.setdefault((target, repeats), Variable("leaving", BOOL))
        escapes[-1][target, repeats] = flag
        return [ops.Assign(flag, ops.Constant(BOOL, True)), ops.Break()]

    def lower(block: ops.Block, loop: ops.Operation | None) -> ops.Block:
        result: ops.Block = []
        for operation in block:
            if isinstance(operation, Exit):
                result += lower(operation.assignments, loop)
                if operation.loop is not None:
                    return result + jump(operation.loop, operation.repeats, loop)
            elif isinstance(operation, ops.If):
                operation.then, operation.otherwise = lower(operation.then, loop), lower(operation.otherwise, loop)
                result.append(operation)
            elif isinstance(operation, ops.For | ops.Loop):
                escapes.append({})
                operation.body = lower(operation.body, operation)
                escaped = escapes.pop()
                result += [*(ops.Assign(flag, ops.Constant(BOOL, False)) for flag in escaped.values()), operation]
                for (target, repeats), flag in escaped.items():
                    taken = ops.Read(BOOL, flag)
                    result += [taken, ops.If(taken, jump(target, repeats, loop), [], location=operation.location)]
            else:
                result.append(operation)
        return result

    escapes: list[dict[tuple[ops.Operation, bool], Variable]] = []
    return lower(body, None)
