"""Keeps indices from wrapping in a kernel that has an axis too long for 32 bits.

Thread and workgroup numbers are i32 whatever the arrays' sizes, and so are their sums and products. Where one of those
indexes such an axis, or meets an i64, it is computed again from its leaves in 64 bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from coopmat.dtypes import int64
from coopmat.ir import ops
from coopmat.ir.types import BOOL, INT32
from coopmat.lang.context import builder, current, is_users, locate, warn
from coopmat.lang.conversions import convert


def widened(node: ops.Value) -> ops.Value:
    """An integer as an i64, with the value that it would have had if it had been one all along."""
    if node.type != INT32 or not current().has_long_axis:
        return convert(node, int64)
    parts = _expression(node)
    if not any(isinstance(each, ops.Binary) and each.wraps for each in parts):
        return convert(node, int64)
    build, wide = builder(), dict[ops.Value, ops.Value]()
    for each in parts:
        operands = [wide[operand] for operand in _operands(each)]
        if not operands:
            wide[each] = convert(each, int64) if each.type == INT32 else each
        elif isinstance(each, ops.Binary):
            wide[each] = build.binary(each.operator, *operands)
        elif isinstance(each, ops.Compare):
            wide[each] = build.compare(each.relation, *operands)
        else:
            wide[each] = build.select(*operands)
    return wide[node]


def as_long_index(node: ops.Value) -> ops.Value:
    """What a variable carries from one turn or branch to another cannot be computed again, so that is warned of."""
    if node.type == INT32 and is_users(locate().file):
        for each in _expression(node):
            if isinstance(each, ops.Read) and each.type == INT32:
                warn(
                    f"`{each.variable.name}` is an i32, and may wrap before it indexes this axis of 2^30 elements or "
                    "more; start it as an i64, with `coopmat.cast(..., coopmat.int64)`"
                )
    return widened(node)


def _operands(node: ops.Value) -> Sequence[ops.Value]:
    """None, for a leaf."""
    if isinstance(node, ops.Binary):
        inner = node.type == BOOL or (node.type == INT32 and not _is_masked(node))
    else:
        inner = node.left.type == INT32 if isinstance(node, ops.Compare) else isinstance(node, ops.Select)
    return ops.operands(node) if inner else ()


def _expression(root: ops.Value) -> list[ops.Value]:
    """Its nodes, each after its operands."""
    done: dict[ops.Value, None] = {}
    pending = [root]
    while pending:
        if missing := [each for each in _operands(pending[-1]) if each not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _is_masked(node: ops.Binary) -> bool:
    """Code that keeps only the low bits of a product, as a hash does, means it to wrap."""
    return node.operator == "and" and node.facts.low >= 0
