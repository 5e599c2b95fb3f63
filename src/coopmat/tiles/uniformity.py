"""Refuses a kernel whose threads would disagree about a tile: about its corner, its value, or whether it is reached."""

from __future__ import annotations

from collections.abc import Collection

from coopmat.errors import CompileError
from coopmat.ir import ops

_THREAD_IDS = "thread", "lane", "subgroup"
# What a subgroup agrees on may differ from the next subgroup's, or may not. It has the benefit of the doubt.
_AGREED = ops.Shuffle, ops.SubgroupReduce, ops.Ballot


class _Analysis:
    def __init__(self, claims: Collection[ops.Operation]) -> None:
        self._claims = claims
        # The values, variables and private arrays that come from a thread's id.
        self.varying: set[object] = set()

    def _varies(self, value: ops.Value) -> bool:
        return value in self.varying or (isinstance(value, ops.Builtin) and value.name in _THREAD_IDS)

    def visit(self, block: ops.Block, diverged: bool) -> bool:
        """Whether some threads, and not all, may have left the block by a jump."""
        jumped = False
        for operation in block:
            apart, varies = diverged or jumped, any(map(self._varies, ops.operands(operation)))
            match operation:
                case ops.CheckUniform() if operation in self._claims and (apart or varies):
                    raise _refusal(operation, apart)
                case ops.If():
                    jumped |= any([self.visit(arm, apart or varies) for arm in ops.blocks(operation)])  # noqa: C419
                case ops.For() | ops.Loop():
                    self.visit(operation.body, apart or varies)
                case ops.Break() | ops.Continue():
                    jumped |= apart
                case ops.Assign(variable=place) | ops.Store(buffer=place) if apart or varies:
                    if getattr(place, "space", "private") == "private":
                        self.varying.add(place)
                case ops.Read(variable=place) | ops.Load(buffer=place) if place in self.varying:
                    self.varying.add(operation)
                case ops.Value() if (varies and not isinstance(operation, _AGREED)) or type(operation) is ops.Atomic:
                    self.varying.add(operation)
        return jumped


def _refusal(claim: ops.CheckUniform, apart: bool) -> CompileError:
    if apart:
        text = "the whole workgroup holds a tile, so all its threads must get here, and that depends on a thread's id"
    else:
        text = f"{claim.role} must be the same in every thread, and this one comes from a thread's id or an atomic"
    return CompileError(f"{text}; pass one thread's value to the others through shared memory", claim.location)


def check(body: ops.Block, claims: Collection[ops.Operation]) -> None:
    """Each claim is a `CheckUniform` that must hold across the workgroup, and that all its threads must reach."""
    analysis, known = _Analysis(claims), -1
    while known < len(analysis.varying):  # a loop may carry a value back to its top
        known = len(analysis.varying)
        analysis.visit(body, False)
