"""Exchanges among a subgroup's lanes, for any type, in terms of the 32-bit ones that targets have."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

from coopmat.dtypes import bool_, float32, int32, uint32
from coopmat.ir import Type, ops
from coopmat.ir.types import INT32
from coopmat.lang import functions
from coopmat.lang.context import builder, current
from coopmat.lang.conversions import convert, widen
from coopmat.lang.values import Index, Scalar, Value, as_condition, as_index, as_node, vector
from coopmat.lang.workgroup import subgroup_size


def _shuffle(mode: Literal["index", "xor", "broadcast"], item: Scalar, lane: Index) -> Value:
    build, value = builder(), Value(as_node(item))
    current().require_whole_groups(subgroup_size())
    if subgroup_size() == 1:
        return value
    if value.dtype is bool_:
        return _shuffle(mode, value.astype(int32), lane).astype(bool_)
    type = value._node.type
    if type.nbytes < 4:
        padded = functions.bitcast(vector([value] * (4 // type.nbytes)), uint32)
        return functions.bitcast(_shuffle(mode, padded, lane), type.dtype)[: type.lanes]
    if type.lanes > 1 and type.nbytes > 4:
        half = type.lanes // 2
        return vector([_shuffle(mode, value[:half], lane), _shuffle(mode, value[half:], lane)])
    if type not in (INT32, Type(uint32), Type(float32)):
        return functions.bitcast(_shuffle(mode, functions.bitcast(value, uint32), lane), type.dtype)
    source = Value(as_index(lane, int32)) % subgroup_size()
    return Value(build.emit(ops.Shuffle(type, mode, value._node, source._node, facts=value._node.facts)))


def subgroup_broadcast(value: Scalar, lane: Index = 0) -> Value:
    """The `value` of one lane, which every lane must name alike."""
    return _shuffle("broadcast", value, lane)


def subgroup_shuffle(value: Scalar, lane: Index) -> Value:
    """The `value` of the lane that each lane names, modulo the subgroup's size."""
    return _shuffle("index", value, lane)


def subgroup_shuffle_xor(value: Scalar, mask: Index) -> Value:
    """The `value` of lane `lane_id() ^ mask`."""
    return _shuffle("xor", value, mask)


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "minimum": functions.minimum,
    "maximum": functions.maximum,
}


def _reduce(name: Literal["add", "minimum", "maximum"], item: Scalar) -> Value:
    node = as_node(item)
    current().require_whole_groups(subgroup_size())
    dtype = int32 if node.type.dtype is bool_ else node.type.dtype
    value = Value(widen(convert(node, dtype)))
    if len(value) > 1:
        value = vector([_reduce(name, lane) for lane in value])
    elif subgroup_size() > 1 and (value.dtype in (int32, uint32) or (value.dtype is float32 and name == "add")):
        value = Value(builder().emit(ops.SubgroupReduce(value._node.type, name, value._node)))
    else:
        for bit in range(subgroup_size().bit_length() - 1):
            value = REDUCTIONS[name](value, subgroup_shuffle_xor(value, 1 << bit))
    return value.astype(dtype)


def subgroup_sum(value: Scalar) -> Value:
    """The sum over the subgroup, in every lane."""
    return _reduce("add", value)


def subgroup_min(value: Scalar) -> Value:
    """The least over the subgroup, in every lane."""
    return _reduce("minimum", value)


def subgroup_max(value: Scalar) -> Value:
    """The greatest over the subgroup, in every lane."""
    return _reduce("maximum", value)


def subgroup_ballot(condition: Scalar) -> Value:
    """A bit for each lane whose condition holds: a u32, or a vector of them for more than 32 lanes."""
    current().require_whole_groups(subgroup_size())
    if subgroup_size() == 1:
        return Value(convert(as_condition(condition), uint32))
    type = Type(uint32, functions.cdiv(subgroup_size(), 32))
    return Value(builder().emit(ops.Ballot(type, as_condition(condition))))
