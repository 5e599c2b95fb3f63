"""Writes random programs.

A plain one is control flow on small integers, and runs as Python too. A kernel adds typed arithmetic, vectors, casts,
memory and barriers. It has no races, and every target must give it the same answer.
"""

import random
from dataclasses import dataclass, replace

import coopmat as cm

HELPERS = 2
# Early returns leave changes in `items`, `box`, `table` and `typed`, so the caller looks at those too.
PRELUDE = """
import argparse

TALLY, SETTINGS = {"count": 0}, argparse.Namespace(level=0)

class Base:
    marks = [0]

    def step(self, value):
        return value % 5

class Box(Base):
    def __init__(self):
        self.value, self.digest = 3, 0

    def step(self, value):
        return super().step(value + 1) if value > 1 else value < 0 and super().step(-value)

class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y

def effect(value, last=[0]):
    TALLY["count"] = (TALLY["count"] * 3 + last[0] + 1) % 101
    Box.marks[0], SETTINGS.level, last[0] = SETTINGS.level, (Box.marks[0] + value) % 13, value
    return value

def main(x, y, typed=None, memory=None):
    items, box, table = [1, x, 2], Box(), {"key": y}
    effect(0)
    TALLY["count"] = SETTINGS.level = Base.marks[0] = 0
    result = function_2(x, y, items, box, table, typed, memory)
    effects = (TALLY["count"] * 13 + SETTINGS.level) * 13 + Base.marks[0]
    return [*result, *items, box.value, table["key"], box.digest + effects]

def noted(box, value):
    # So that no wrong value is overwritten unseen.
    for lane in cm.cast(value, cm.float32) * 8 if value.dtype.is_float else value:
        box.digest = box.digest * 31 + cm.cast(lane, cm.int32)
    return value

def tidy(x):
    return cm.rint((x - cm.floor(x * 0.015625) * 64 - 32) * 8) * 0.125
"""
PLACES = ("a", "b", "c", "items[0]", "items[2]", "box.value", 'table["key"]', "own[0]", "own[1]")
READ_ONLY = ("x", "y", "pair[0]", "pair[1][0]", "row[0]", "row[1]", "items[1]", "point.x", "point.y")
# These hold the same in every thread of a workgroup.
COMMON = ("u0", "u1", "cm.workgroup_id()")
INTEGERS = (cm.int8, cm.uint8, cm.int16, cm.uint16, cm.int32, cm.int32, cm.uint32, cm.uint32)
NARROW_FLOATS = (cm.float16, cm.bfloat16, cm.float8_e4m3, cm.float8_e5m2)
SLOTS, MOST_LANES, ROW_LENGTH = 6, 8, 11


@dataclass(frozen=True)
class Declarations:
    """The types of a kernel's variables and arrays."""

    integers: tuple
    floats: tuple
    # The element type and lanes of each item of `typed`.
    slots: tuple
    # Of shared memory, private memory, and each thread's row of global memory.
    tile: cm.DType
    private: cm.DType
    row: cm.DType
    threads: int

    @staticmethod
    def draw(generator, wide):
        integers, floats = INTEGERS + (cm.int64, cm.uint64) * wide, (cm.float32,) * 3 + (cm.float64,) * wide
        stored = [*integers, *floats, *NARROW_FLOATS]
        slots = tuple((generator.choice(stored), generator.choice([1, 1, 1, 2, 4, MOST_LANES])) for _ in range(SLOTS))
        return Declarations(integers, floats, slots, *generator.choices(stored, k=3), generator.choice([5, 40, 64]))


@dataclass(frozen=True)
class Arithmetic:
    """Writes typed expressions. Integers wrap freely.

    Floats are multiples of 1/8 within ±32, so no product or sum rounds, whether or not a compiler fuses or regroups it.
    """

    random: random.Random
    types: Declarations
    # Gives a small integer.
    atom: object

    def pick(self, *makers):
        return self.random.choice(makers)()

    def of(self, dtype, lanes, depth=2):
        if dtype in NARROW_FLOATS:
            return f"cm.cast({self.of(cm.float32, lanes, depth)}, cm.{dtype.name})"
        if not depth:
            return self.leaf(dtype, lanes)
        return (self.float if dtype.is_float else self.integer)(dtype, lanes, depth - 1)

    def leaf(self, dtype, lanes):
        slot, types = self.random.randrange(SLOTS), self.types
        text, source, width = self.pick(
            *[lambda: (f"typed[{slot}]", *types.slots[slot])] * 5,
            lambda: (f"cm.cast({self.random.choice([self.atom(), 'cm.local_id()'])}, cm.int32)", cm.int32, 1),
            lambda: (f"memory.private[({self.atom()}) % 3]", types.private, 1),
            lambda: (f"memory.row.load({self.atom()}, {lanes})", types.row, lanes),
        )
        if width > lanes:
            start = self.random.randrange(width - lanes + 1)
            text = f"{text}[{start}:{start + lanes}]" if lanes > 1 else f"{text}[{start}]"
        elif width < lanes:
            text = f"cm.vector([{text}] * {lanes // width})"
        return self.cast(text, source, dtype)

    def cast(self, text, source, dtype):
        if dtype.is_float and source.is_integer:
            return f"tidy(cm.cast(cm.cast({text}, cm.int16), cm.{dtype.name}) * 0.125)"
        return text if source is dtype else f"cm.cast({text}, cm.{dtype.name})"

    def mask(self, lanes, depth):
        dtype = self.random.choice([*self.types.integers, *self.types.floats, cm.float16])
        relation = self.random.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"({self.of(dtype, lanes, depth)} {relation} {self.of(dtype, lanes, 0)})"

    def common(self, dtype, lanes, depth):
        """The forms that integers and floats share."""

        def x():
            return self.of(dtype, lanes, depth)

        def regrouped():
            half = lanes // 2
            parts = f"{self.of(dtype, half, depth)}, {self.of(dtype, half, 0)}" if half else x()
            return f"cm.vector([{parts}]){'[::-1]' * self.random.randrange(2) * (lanes > 1)}"

        other = self.random.choice([*self.types.integers, *self.types.floats, *NARROW_FLOATS])
        return (
            x,
            regrouped,
            lambda: f"abs({x()})",
            lambda: f"(-{x()})",
            lambda: f"{self.random.choice(['min', 'max'])}({x()}, {x()})",
            lambda: f"cm.where({self.mask(lanes, depth)}, {x()}, {x()})",
            lambda: self.cast(self.of(other, lanes, depth), other, dtype),
        )

    def integer(self, dtype, lanes, depth):
        choice, (low, high), name = self.random.choice, dtype.bounds, f"cm.{dtype.name}"

        def x():
            return self.of(dtype, lanes, depth)

        def y():
            return choice([x, x, lambda: choice([0, 1, 2, 3, 7, 16, 100, low, high, max(low, -1), max(low, -5)])])()

        def reinterpreted():
            other = choice([each for each in self.types.integers if 1 <= lanes * dtype.bits / each.bits <= MOST_LANES])
            return f"cm.bitcast({self.of(other, lanes * dtype.bits // other.bits, depth)}, {name})"

        def word():
            return self.of(cm.uint32, lanes, depth)

        def count():
            return choice([f"({x()} % 70 - 2)", str(choice([0, 1, 5, dtype.bits - 1, dtype.bits]))])

        factors = choice([("i8", "i8"), ("u8", "i8"), ("i8", "u8"), ("u8", "u8"), ("i16", "i16")])
        return self.pick(
            *self.common(dtype, lanes, depth),
            *[lambda: f"({x()} {choice('++--**^^&|')} {y()})"] * 6,
            *[lambda: f"({x()} {choice(['//', '%'])} {y()})", lambda: f"({x()} {choice(['<<', '>>'])} {count()})"] * 2,
            reinterpreted,
            lambda: f"(~{x()})",
            lambda: f"cm.cast({self.mask(lanes, depth)} {choice('&|^')} ~{self.mask(lanes, 0)}, {name})",
            lambda: f"cm.cast(cm.{choice(['popcount', 'leading_zeros'])}({word()}), {name})",
            lambda: f"cm.cast(cm.packed_dot({word()}, {word()}, factors={factors}), {name})",
            lambda: f"cm.cast({self.of(cm.float32, lanes, depth)} * {2.0 ** (dtype.bits - 5)}, {name})",
        )

    def float(self, dtype, lanes, depth):
        choice = self.random.choice

        def x():
            return self.of(dtype, lanes, depth)

        def rounded_product():
            narrow = choice(NARROW_FLOATS)
            result = f"{self.of(narrow, lanes, depth)} {choice('+-*')} {self.of(narrow, lanes, 0)}"
            return f"tidy(cm.cast({result}, cm.{dtype.name}))"

        return self.pick(
            *self.common(dtype, lanes, depth),
            *[lambda: f"tidy({x()} {choice('+-*')} {choice([x, x, lambda: choice([0.5, -3.25, 7])])()})"] * 4,
            rounded_product,
            lambda: f"tidy(cm.fma({x()}, {x()}, {x()}))",
            lambda: f"tidy({x()} {choice(['//', '%'])} {choice([1.5, -3.25, 7])})",
            lambda: f"cm.{choice(['floor', 'ceil', 'trunc', 'rint'])}({x()})",
        )


@dataclass(frozen=True)
class Writer:
    """Writes statements, on integers that stay so small that nothing wraps."""

    random: random.Random
    function: int
    # Only for a kernel.
    types: Declarations | None = None
    # Whether all of a workgroup's threads get here.
    together: bool = False
    # The ways out that would leave no thread alone at a barrier.
    jumps: tuple = ("return",)
    depth: int = 0
    names: tuple = PLACES + READ_ONLY
    common: tuple = COMMON

    def pick(self, *makers):
        return self.random.choice(makers)()

    def atom(self):
        return self.random.choice([*self.names, "0", "1", "5", "-2"])

    def expression(self):
        first, second, choice = self.atom(), self.atom(), self.random.choice
        return self.pick(
            lambda: first,
            lambda: f"({first} {choice('+-*^&|')} {second}) % 23 - 6",
            lambda: f"({first} + {second}) // {choice([2, 3, -4])}",
            lambda: f"{first} if {self.condition()} else {second}",
            lambda: f"{choice(['min', 'max'])}({first}, {second})",
            lambda: f"({first} {choice(['and', 'or'])} {second})",
            lambda: f"{self.observed(first)} + 0",
        )

    def observed(self, text):
        """A call that shows whether it ran. What differs between threads stays out of what they must agree on."""
        return self.random.choice([f"effect({text})", f"box.step({text})"]) if "x" in self.names else text

    def idiom(self):
        first, second, third, choice = self.atom(), self.atom(), self.atom(), self.random.choice
        relation = choice(["<", "<=", "==", "!=", ">"])
        reduction = choice(["any", "all", "sum"])
        container = choice(["(1, 3)", f"[{second}, 0]", "{-2, 5}", "range(-1, 6, 2)", f"range({second}, 4)"])
        return self.pick(
            lambda: f"{first} {choice(['in', 'not in'])} {container}",
            lambda: f"({first} % 2, {second}) {relation} (1, {third})",
            lambda: f"({first} > {second}) {choice(['is', 'is not'])} {choice(['True', 'False', f'({third} > 1)'])}",
            lambda: f"{choice(['any', 'all'])}({self.observed('each')} {relation} 1 for each in ({first}, {second}))",
            lambda: f"{reduction}({self.observed('each')} > {second} for each in range({first} % 4))",
            lambda: f"0 {relation} {first} < {self.observed(second)}",
        )

    def condition(self):
        first, second, choice = self.atom(), self.atom(), self.random.choice
        unknown = choice("xy" if "x" in self.names else COMMON)
        return self.pick(
            lambda: f"{first} {choice(['<', '>=', '!='])} {second}",
            lambda: f"({first} + {unknown}) % {choice('23')} == 0",
            lambda: f"{unknown} > {choice('024')}",
            lambda: f"-2 < {first} <= {second}",
            lambda: f"not {first} % 2",
            self.idiom,
            self.idiom,
            lambda: f"({self.condition()} {choice(['and', 'or'])} {first} > {second})",
        )

    def jump(self):
        jump = self.random.choice(self.jumps or ["pass"])
        results = ["own", "own", f"[{self.atom()}, a + b + c]"]
        return [f"return {self.random.choice(results)}" if jump == "return" else jump]

    def simple(self):
        place, other = self.random.sample(PLACES, 2)
        statements = [
            f"{place} = {self.expression()}",
            f"{place} = ({place} + {self.atom()}) % 17",
            f"{place}, {other} = {other}, {place}",
            f"pair = (pair[1][0], ({self.expression()}, None))",
            f"row = [row[1], {self.expression()}]",
            f"point = Point(point.y, {self.expression()})",
            f"assert -999 < {self.atom()} < 999",
        ]
        if self.function:
            callee = f"function_{self.random.randrange(self.function)}"
            statements.append(f"{place}, {other} = {callee}({self.atom()} % 9, y, items, box, table, typed, memory)")
        return [self.random.choice(statements)]

    def typed(self):
        types, slot = self.types, self.random.randrange(SLOTS)

        def of(dtype, lanes):
            return f"noted(box, {Arithmetic(self.random, types, self.atom).of(dtype, lanes)})"

        return self.pick(
            *[lambda: [f"typed[{slot}] = {of(*types.slots[slot])}"]] * 4,
            lambda: [f"{self.random.choice(PLACES)} = {of(cm.int32, 1)} % 23"],
            lambda: [f"memory.private[{self.atom()} % 3] = {of(types.private, 1)}"],
            lambda: [f"memory.row.store({self.atom()}, {of(types.row, self.random.choice([1, 2, 4]))})"],
        )

    def exchange(self):
        types, arithmetic = self.types, Arithmetic(self.random, self.types, self.atom)
        slot, lanes = self.random.randrange(SLOTS), self.random.choice([1, 2])
        other = f"(cm.local_id() * 3 + {self.atom()}) % {types.threads}"
        fetched = arithmetic.cast(f"memory.tile.load(({other}, 0), {lanes})[{lanes - 1}]", types.tile, cm.int32)
        operator = self.random.choice(["add", "max", "xor"])
        write, read = self.pick(
            lambda: (
                f"memory.tile.store((cm.local_id(), 0), {arithmetic.of(types.tile, lanes)})",
                f"{self.random.choice(PLACES)} = noted(box, {fetched}) % 23",
            ),
            lambda: (
                f"cm.atomic_{operator}(memory.counters, {self.atom()} % 2, {arithmetic.of(cm.int32, 1, 1)})",
                f"u{slot % 2} = noted(box, memory.counters[{lanes - 1}]) % 11",
            ),
        )
        return [write, "cm.barrier()", read, "cm.barrier()"]

    def agreed(self):
        return replace(self, names=self.common)

    def sides(self):
        """A writer for what decides a branch or a loop, and one for what is inside it."""
        if not self.together:
            return self, self
        return (self.agreed(), self) if self.random.random() < 0.6 else (self, replace(self, together=False, jumps=()))

    def nested(self, header, *first):
        body = replace(self, depth=self.depth + 1).block()
        return [header, *(f"    {line}" for line in (*first, *body))]

    def guarded_jump(self):
        outside, inside = self.sides()
        return [f"if {outside.condition()}:", f"    {inside.jump()[0]}"]

    def branch(self):
        outside, inside = self.sides()
        lines = inside.nested(f"if {outside.condition()}:")
        for header in (f"elif {outside.condition()}:", "else:"):
            lines += inside.nested(header) if self.random.random() < 0.35 else []
        return lines

    def match(self):
        (outside, inside), choice, name = self.sides(), self.random.choice, f"m{self.depth}"
        capturing = replace(inside, names=(*self.names, name, name))
        lines = []
        for _ in range(self.random.randint(1, 3)):
            pattern = f"({choice(['True', 'False', '_'])}, {choice(['0', '1 | 2', '_'])})"
            guard = choice(["", f" if {name} > {outside.atom()}"])
            lines += self.pick(
                lambda: inside.nested(f"case {pattern}:"),  # noqa: B023
                lambda: capturing.nested(f"case [True, {name}] | [_, 1 as {name}]{guard}:"),  # noqa: B023
            )
        subject = f"(bool({outside.condition()}), {outside.atom()} % 3)"
        return [f"match {subject}:", *(f"    {line}" for line in lines)]

    def loop(self):
        (outside, inside), name = self.sides(), f"i{self.depth}"
        jumps = tuple(each for each in inside.jumps if each == "return") + ("break", "continue") * 2
        inside = replace(inside, jumps=jumps, names=(*self.names, name, name), common=(*self.common, name))
        bounds = self.random.choice(["3", f"{outside.atom()} % 4", f"{outside.atom()} % 5, 0, -2", "0"])
        test = self.random.choice(["True", outside.condition()])
        limit = f"{name} += 1", f"if {name} > 3: break"
        return self.pick(
            lambda: inside.nested(f"for {name} in range({bounds}):"),
            lambda: inside.nested(f"for {name} in reversed(range({bounds})):"),
            lambda: inside.nested(f"for {name} in (2, {outside.atom()}):"),
            lambda: [f"{name} = 0", *inside.nested(f"while {test}:", *limit)],
        )

    def block(self):
        def agree():
            return [f"u{self.random.randrange(2)} = {self.agreed().expression()}"]

        nesting = max(0, 2 - self.depth + self.function // 2 - (self.types is not None))
        makers = (
            [self.simple] * 3
            + [self.guarded_jump]
            + [self.random.choice([self.branch, self.branch, self.match]), self.loop] * nesting
        )
        makers += [self.typed] * 4 * (self.types is not None) + [agree, self.exchange, self.exchange] * self.together
        count = self.random.randint(4, 6) if self.together and not self.depth else self.random.randint(1, 3)
        lines = [line for _ in range(count) for line in self.pick(*makers)]
        return lines + (self.jump() if self.depth and self.random.random() < 0.15 else [])

    def definition(self):
        start = ["a, b, c, own = x, 1, y, [0, y]", "pair, row, point = (2, (x, None)), [4, 7], Point(y, 1)"]
        start += ["u0, u1 = memory.seed, 3", *self.typed(), *self.exchange(), *self.typed()] if self.together else []
        mixed = "own[1] = (a + 3 * b + 5 * c + 7 * pair[0] + pair[1][0] + row[0] - row[1] + own[1]) % 29"
        end = mixed, "own[0] = (own[0] + point.x - 2 * point.y) % 31", "return own"
        body = (*start, *self.block(), *end)
        return "\n    ".join([f"def function_{self.function}(x, y, items, box, table, typed, memory):", *body])


def program(generator, types=None):
    """The text of a module with a `main`."""
    writers = [Writer(generator, number, types, bool(types) and number == HELPERS) for number in range(HELPERS + 1)]
    return "\n\n".join([PRELUDE, *(writer.definition() for writer in writers)])
