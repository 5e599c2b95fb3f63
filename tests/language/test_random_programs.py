"""Random structured programs give what Python gives."""

import os
import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from language.kit import load_module

import coopmat as cm

SEEDS = int(os.environ.get("COOPMAT_TEST_SEEDS", 60))
HELPERS = 2

# Early returns leave changes in `items`, `box` and `table`, so the caller looks at those too.
PRELUDE = """
class Box:
    def __init__(self):
        self.value = 3

def main(x, y):
    items, box, table = [1, x, 2], Box(), {"key": y}
    result = function_2(x, y, items, box, table)
    return cm.vector([*result, *items, box.value, table["key"], 0], cm.int32) if isinstance(x, cm.Value) else [
        *result, *items, box.value, table["key"], 0
    ]
"""
PLACES = ("a", "b", "c", "items[0]", "items[2]", "box.value", 'table["key"]', "own[0]", "own[1]")
READ_ONLY = ("x", "y", "pair[0]", "pair[1][0]", "row[0]", "row[1]", "items[1]")


@dataclass(frozen=True)
class Writer:
    """Writes Python whose numbers stay small, so that nothing wraps."""

    random: random.Random
    function: int
    depth: int = 0
    in_loop: bool = False
    counters: tuple = field(default=())

    def pick(self, *makers):
        return self.random.choice(makers)()

    def atom(self):
        return self.random.choice([*PLACES, *READ_ONLY, *self.counters, *self.counters, "0", "1", "5", "-2"])

    def expression(self):
        first, second, choice = self.atom(), self.atom(), self.random.choice
        return self.pick(
            lambda: first,
            lambda: f"({first} {choice('+-*^&|')} {second}) % 23 - 6",
            lambda: f"({first} + {second}) // {choice([2, 3, -4])}",
            lambda: f"{first} if {self.condition()} else {second}",
            lambda: f"{choice(['min', 'max'])}({first}, {second})",
            lambda: f"({first} {choice(['and', 'or'])} {second})",
        )

    def condition(self):
        first, second, choice = self.atom(), self.atom(), self.random.choice
        return self.pick(
            lambda: f"{first} {choice(['<', '>=', '!='])} {second}",
            lambda: f"({first} + {choice('xy')}) % {choice('23')} == 0",
            lambda: f"{choice('xy')} > {choice('024')}",
            lambda: f"-2 < {first} <= {second}",
            lambda: f"not {first} % 2",
            lambda: f"({self.condition()} {choice(['and', 'or'])} {first} > {second})",
        )

    def result(self):
        return self.random.choice(["return own", "return own", f"return [{self.atom()}, a + b + c]"])

    def jump(self):
        return [self.random.choice([self.result(), *["break", "continue"] * 2 * self.in_loop])]

    def simple(self):
        place, other = self.random.sample(PLACES, 2)
        statements = [
            f"{place} = {self.expression()}",
            f"{place} = ({place} + {self.atom()}) % 17",
            f"{place}, {other} = {other}, {place}",
            f"pair = (pair[1][0], ({self.expression()}, None))",
            f"row = [row[1], {self.expression()}]",
        ]
        if self.function:
            callee = f"function_{self.random.randrange(self.function)}"
            statements.append(f"{place}, {other} = {callee}({self.atom()} % 9, y, items, box, table)")
        return [self.random.choice(statements)]

    def nested(self, header, *first, **changes):
        body = replace(self, depth=self.depth + 1, **changes).block()
        return [header, *(f"    {line}" for line in (*first, *body))]

    def branch(self):
        lines = self.nested(f"if {self.condition()}:")
        for header in (f"elif {self.condition()}:", "else:"):
            lines += self.nested(header) if self.random.random() < 0.35 else []
        return lines

    def loop(self):
        name = f"i{self.depth}"
        inside = {"in_loop": True, "counters": (*self.counters, name)}
        bounds = self.random.choice(["3", f"{self.atom()} % 4", f"{self.atom()} % 5, 0, -2", "0"])
        test = self.random.choice(["True", self.condition()])
        limit = f"{name} += 1", f"if {name} > 3: break"
        return self.pick(
            lambda: self.nested(f"for {name} in range({bounds}):", **inside),
            lambda: self.nested(f"for {name} in (2, {self.atom()}):", **inside),
            lambda: [f"{name} = 0", *self.nested(f"while {test}:", *limit, **inside)],
        )

    def block(self):
        def guarded_jump():
            return [f"if {self.condition()}:", f"    {self.jump()[0]}"]

        makers = (
            [self.simple] * 3 + [guarded_jump] + [self.branch, self.loop] * max(0, 2 - self.depth + self.function // 2)
        )
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.pick(*makers)]
        return lines + (self.jump() if self.depth and self.random.random() < 0.15 else [])

    def definition(self):
        start = "a, b, c, own = x, 1, y, [0, y]", "pair, row = (2, (x, None)), [4, 7]"
        end = "own[1] = (a + 3 * b + 5 * c + 7 * pair[0] + pair[1][0] + row[0] - row[1] + own[1]) % 29", "return own"
        body = (*start, *self.block(), *end)
        return "\n    ".join([f"def function_{self.function}(x, y, items, box, table):", *body])


def program(seed):
    generator = random.Random(seed)
    return "\n\n".join([PRELUDE, *(Writer(generator, number).definition() for number in range(HELPERS + 1))])


@cm.kernel
def run_program(main, inputs: cm.View, out: cm.View):
    i = cm.local_id(0)
    out.store((i, 0), main(inputs[i, 0], inputs[i, 1]))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_gives_what_python_does(seed, tmp_path):
    text = program(seed)
    main = load_module(tmp_path / "program.py", text).main
    inputs = np.random.default_rng(seed).integers(-4, 9, (32, 2), np.int32)
    out = np.zeros((32, 8), np.int32)
    run_program.launch(main, inputs, out, grid=1, workgroup=32, device="cpu" if seed % 3 == 0 else "sim:sm_90a")
    assert out.tolist() == [main(x, y) for x, y in inputs.tolist()], text
