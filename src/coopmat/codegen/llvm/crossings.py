"""What a thread must keep while the others catch up at a barrier, and which of that all threads share."""

from __future__ import annotations

from coopmat import ir
from coopmat.ir import ops

# An index of up to this many operations is computed again, so that the vectorizer sees how it follows the thread.
_MOST_RECOMPUTED = 24

Slot = ops.Value | ir.Variable


def is_barrier(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Barrier) and operation.scope != "subgroup"


class Crossings:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.barriers = [each for each in kernel.operations if is_barrier(each)]
        # Values that are used beyond a barrier are either kept in a slot or computed again at each use.
        self.kept: set[ops.Value] = set()
        self.recomputed: set[ops.Value] = set()
        # Whether some barrier is not provably reached by all threads together.
        self.may_diverge = False
        self._varying: set[ops.Operation | ir.Variable] = {
            builtin for builtin in kernel.builtins if builtin.name in ("thread", "subgroup")
        }
        # How many operations it would take to compute each cheap integer again.
        self._costs: dict[ops.Value, int] = {}
        # A new epoch begins at each barrier, and at each loop that holds one.
        self._epochs: dict[ops.Operation, int] = {}
        self._epoch = 0
        if self.barriers:
            self._find_crossings(kernel.body)
            known = -1
            while known != len(self._varying):
                known = len(self._varying)
                self._find_varying(kernel.body, False, None)

    def is_uniform(self, slot: Slot) -> bool:
        return not self.may_diverge and slot not in self._varying

    def _find_crossings(self, block: ops.Block) -> None:
        for operation in block:
            repeats = isinstance(operation, ops.For | ops.Loop) and any(map(is_barrier, ops.walk(operation.body)))
            self._epoch += repeats or is_barrier(operation)
            for operand in ops.operands(operation):
                if self._epochs.get(operand, self._epoch) != self._epoch:
                    self._cross(operand)
            self._epochs[operation] = self._epoch
            if isinstance(operation, ops.Pure) and not operation.type.dtype.is_float:
                inputs = sum(self._costs.get(operand, 0) for operand in ops.operands(operation))
                if inputs < _MOST_RECOMPUTED and not any(each.type.dtype.is_float for each in ops.operands(operation)):
                    self._costs[operation] = inputs + 1
            for nested in ops.blocks(operation):
                self._find_crossings(nested)

    def _cross(self, value: ops.Value) -> None:
        if value in self._costs:
            self.recomputed.add(value)
            for operand in ops.operands(value):
                self._cross(operand)
        elif not isinstance(value, ops.Leaf):
            self.kept.add(value)

    def _find_varying(self, block: ops.Block, divergent: bool, loop: ops.Operation | None) -> None:
        """One pass towards the fixed point. A loop counts as varying if threads may leave it at different times."""
        for operation in block:
            varies = any(operand in self._varying for operand in ops.operands(operation))
            match operation:
                case ops.If():
                    for nested in ops.blocks(operation):
                        self._find_varying(nested, divergent or varies, loop)
                case ops.For() | ops.Loop():
                    inside = divergent or varies or operation in self._varying
                    if inside and isinstance(operation, ops.For):
                        self._varying.add(operation.index)
                    self._find_varying(operation.body, inside, operation)
                case ops.Break() | ops.Continue() if divergent and loop:
                    self._varying.add(loop)
                case ops.Assign() if divergent or varies:
                    self._varying.add(operation.variable)
                case ops.Barrier() if divergent and is_barrier(operation):
                    self.may_diverge = True
                case ops.Value() if varies or self._is_personal(operation):
                    self._varying.add(operation)

    def _is_personal(self, value: ops.Value) -> bool:
        if isinstance(value, ops.Read):
            return value.variable in self._varying
        return isinstance(value, ops.Atomic) or (isinstance(value, ops.Load) and value.buffer.space == "private")
