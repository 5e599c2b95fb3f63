"""Runs a kernel with and without its planted bug. Comments such as `# bug` mark the lines that must be named."""

import inspect
import re

import numpy as np
import pytest

import coopmat as cm

SEEDS = (0, 1, 2)


def line_of(kernel, marker):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    found = [first + number for number, line in enumerate(lines) if re.search(rf"#.*\b{marker}\b", line)]
    assert len(found) == 1, f"{kernel} has {len(found)} lines marked {marker!r}"
    return f"{inspect.getsourcefile(kernel.__wrapped__)}:{found[0]}"


def numbers(shape=256, dtype=np.float32):
    return (np.arange(np.prod(shape)) * 7 % 11 - 4).reshape(shape).astype(dtype)


def run(kernel, *arguments, target="sm_90a", seed=0, grid=1, **options):
    kernel.launch(*arguments, grid=grid, device=cm.simulator(target, seed=seed), **options)


def caught(kernel, *arguments, says, at=("bug",), bug=True, **options):
    """The kernel's first argument plants the bug. With any seed, the error names every line in `at`, one of them
    as its own location, and matches `says`. With no bug the kernel runs clean.
    """
    lines = [line_of(kernel, marker) for marker in at]
    for seed in SEEDS:
        with pytest.raises(cm.SimulationError, match=re.compile(says, re.DOTALL)) as raised:
            run(kernel, bug, *arguments, seed=seed, **options)
        assert str(raised.value.location) in lines, raised.value
        assert all(re.search(rf"{re.escape(line)}\b", str(raised.value)) for line in lines), raised.value
    for seed in SEEDS:
        run(kernel, False, *arguments, seed=seed, **options)
    return raised.value
