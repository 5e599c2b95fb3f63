"""Random race-free kernels, against the same text run as one Python generator for each thread."""

import random
import runpy

import numpy as np
import pytest

TEMPLATE = """
import coopmat as cm

@cm.kernel
def kernel(x, u0):
    t, g, threads = cm.local_id(), cm.workgroup_id(), cm.workgroup_size()
    tile, own = cm.shared(threads, cm.int32), cm.private(3, cm.int32)
{kernel}

def thread(x, u0, t, g, threads, tile):
    own = [0] * 3
{thread}
    yield
"""
PLACES = ["v0", "v1", "v2", "own[v0 % 3]", "x[g, 2 * t]", "x[g, 2 * t + 1]"]


class Author(random.Random):
    """`names` are those that hold the same in every thread, and `together` says that all threads get here."""

    def expression(self, names, uniform):
        left, right = self.choices(names if uniform else [*names, *PLACES, "t"], k=2)
        return f"(({left} {self.choice('+-^*')} {right} + {self.randrange(6)}) & 1023)"

    def block(self, names, together, depth, jumps):
        return [line for _ in range(self.randint(2, 5)) for line in self.statement(names, together, depth, jumps)]

    def statement(self, names, together, depth, jumps):
        """`jumps` holds which kinds of condition, uniform or not, may leave the enclosing loop."""
        kind = self.choice(
            ["assign"] * 3 + ["uniform", "exchange", "exchange"] * together + ["if", "for"] * (depth < 3)
        )
        uniform = together and self.random() < 0.65
        if kind == "assign":
            return [f"{self.choice(PLACES)} = {self.expression(names, self.random() < 0.2)}"]
        if kind == "uniform":
            return [f"u{self.randrange(2)} = {self.expression(names, True)}"]
        if kind == "exchange":
            read = self.choice(["v1 = tile[(t + 1) % threads]", "v2 = tile[threads - 1 - t]", "u1 = tile[1]"])
            return [f"tile[t] = {self.expression(names, False)}", "BARRIER", read, "BARRIER"]
        if kind == "if":
            head = f"if {self.expression(names, uniform)} % 3 != 1:"
            body = self.block(names, uniform, depth + 1, jumps)
            body += [self.choice(["break", "continue", "pass"])] * (uniform in jumps)
        else:
            head = f"for i{depth} in range({self.expression(names, uniform)} % 4):"
            body = self.block(names + [f"i{depth}"] * uniform, uniform, depth + 1, {uniform})
        return [head, *(f"    {line}" for line in body)]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_does_what_python_does(tmp_path, seed):
    author, threads = Author(seed), (5, 40, 64)[seed % 3]
    lines = ["u1, v0, v1, v2 = 3, t, 1, g"]
    lines += [line for _ in range(3) for line in author.block(["u0", "u1", "g"], True, 0, set())]
    lines.append("x[g, 2 * t] += v0 + 3 * v1 + 5 * v2 + 7 * u0 + 11 * u1 + own[0] + 13 * own[2]")
    body = "\n".join(f"    {line}" for line in lines)
    path = tmp_path / "program.py"
    path.write_text(
        TEMPLATE.format(kernel=body.replace("BARRIER", "cm.barrier()"), thread=body.replace("BARRIER", "yield"))
    )
    program = runpy.run_path(str(path))

    x = np.random.default_rng(seed).integers(0, 99, (3, 2 * threads), np.int32)
    expected = x.copy()
    for group in range(3):
        tile = [0] * threads
        list(zip(*(program["thread"](expected, seed, t, group, threads, tile) for t in range(threads)), strict=True))
    program["kernel"].launch(x, seed, grid=3, workgroup=threads, device="cpu")
    np.testing.assert_array_equal(x, expected)
