"""What the builder knows of an integer, and every shortcut that it takes, holds when integers wrap."""

import operator
import random

import pytest

from coopmat.dtypes import bool_, int8, int32, int64, uint32, uint64
from coopmat.ir import Type, ops
from coopmat.ir.builder import Builder
from coopmat.ir.facts import Facts

TYPES = (int32, int32, uint32, int64, uint64)
SAMPLES = 12


def truncated(left, right):
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


BINARY = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": truncated,
    "remainder": lambda left, right: left - truncated(left, right) * right,
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}
RELATIONS = {"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le}


def wrap(number, dtype):
    low, high = dtype.bounds
    return (number - low) % (high - low + 1) + low


def evaluate(node, known):
    """The node's value in each sample, by the IR's rules. Its facts and its `wraps` must hold in all."""
    if node not in known:
        operands = [evaluate(operand, known) for operand in ops.operands(node)]
        match node:
            case ops.Constant():
                exact = [node.value] * SAMPLES
            case ops.Binary():
                exact = list(map(BINARY[node.operator], *operands))
            case ops.Compare():
                exact = list(map(RELATIONS[node.relation], *operands))
            case ops.Select():
                exact = [first if condition else second for condition, first, second in zip(*operands, strict=True)]
            case ops.Cast():
                (exact,) = operands
        known[node] = values = [wrap(each, node.type.dtype) for each in exact]
        assert getattr(node, "wraps", True) or values == exact
        if node.type.dtype is not bool_:
            low, high, divisor = node.facts
            assert all(low <= each <= high and each % divisor == 0 for each in values), (node, values)
    return known[node]


def interesting(generator, dtype):
    scale = 1 << generator.choice([0, 0, 2, 3, 4, 7, dtype.bits - 2, dtype.bits - 1])
    return wrap(generator.choice([1, 1, -1, 3, 0]) * scale + generator.choice([0, 0, 0, -1, 1, -16]), dtype)


def unknown_value(generator, dtype, known):
    divisor = 1 << generator.choice([0, 0, 2, 4])
    first, last = sorted(interesting(generator, dtype) // divisor for _ in range(2))
    node = ops.Parameter(Type(dtype), "x", "value", facts=Facts(first * divisor, last * divisor, divisor))
    choices = [first, last, min(max(0, first), last)]
    known[node] = [divisor * generator.choice([*choices, generator.randint(first, last)]) for _ in range(SAMPLES)]
    return node, known[node]


@pytest.mark.parametrize("seed", range(4))
def test_facts_and_folding_are_sound(seed):
    generator = random.Random(seed)
    for _ in range(250):
        build, known, dtype = Builder(lambda: ops.NOWHERE), {}, generator.choice(TYPES)
        # Each pair is what the builder made and what was asked of it.
        pool = [unknown_value(generator, dtype, known) for _ in range(3)]
        for _ in range(25):
            (left, x), (right, y) = generator.choice(pool[-4:]), generator.choice(pool)
            name = generator.choice([*BINARY, "add", "add", "subtract", "select", "cast"])
            if name.startswith("shift") and generator.random() < 0.3:
                right, y = build.binary("and", right, 31), [each & 31 for each in y]
            elif name.startswith("shift") or generator.random() < 0.5:
                number = (
                    generator.choice([0, 1, 2, 4, 31]) if name.startswith("shift") else interesting(generator, dtype)
                )
                right, y = build.constant(number, left.type), [number] * SAMPLES
            if name in ("divide", "remainder") and {0, -1} & set(y):
                continue
            if name == "select":
                relation = generator.choice(list(RELATIONS))
                node = build.select(build.compare(relation, left, right), right, left)
                expected = [b if RELATIONS[relation](a, b) else a for a, b in zip(x, y, strict=True)]
            elif name == "cast":
                other = generator.choice([*TYPES, int8])
                node, expected = build.cast(build.cast(left, other), dtype), [wrap(each, other) for each in x]
            else:
                node, expected = build.binary(name, left, right), map(BINARY[name], x, y)
            pool.append((node, [wrap(each, dtype) for each in expected]))
            assert evaluate(node, known) == pool[-1][1], (name, left, right)
