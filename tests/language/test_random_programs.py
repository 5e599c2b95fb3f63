"""Random programs give what Python gives, and random kernels what the simulator does."""

import os
import random
from typing import NamedTuple

import numpy as np
import pytest
from conformance import harness
from language.kit import load_module
from language.programs import ROW_LENGTH, Declarations, program

import coopmat as cm

WORKGROUPS = 2


def seeds(default):
    return pytest.mark.parametrize("seed", range(int(os.environ.get("COOPMAT_TEST_EXAMPLES", default))))


@cm.kernel
def run_program(main, inputs: cm.View, out: cm.View):
    i = cm.local_id(0)
    out.store((i, 0), cm.vector(main(inputs[i, 0], inputs[i, 1]), cm.int32))


@seeds(30)
def test_a_random_program_gives_what_python_does(seed, tmp_path):
    text = program(random.Random(seed))
    main = load_module(tmp_path / "program.py", text).main
    inputs = np.random.default_rng(seed).integers(-4, 9, (32, 2), np.int32)
    out = np.zeros((32, 8), np.int32)
    run_program.launch(main, inputs, out, grid=1, workgroup=32, device="cpu" if seed % 3 == 0 else "sim:sm_90a")
    assert out.tolist() == [main(x, y) for x, y in inputs.tolist()], text


class Memory(NamedTuple):
    tile: cm.View
    counters: cm.View
    private: cm.View
    row: cm.View
    seed: cm.Value


@cm.kernel
def run_kernel(main, types, seed, inputs: cm.View, out: cm.View, rows: cm.View, *slots: cm.View):
    i = cm.global_id(0)
    tile, counters = cm.shared((types.threads, 2), types.tile), cm.shared(2, cm.int32)
    if cm.local_id() < 2:
        counters[cm.local_id()] = 0
    cm.barrier()
    typed = [view.load((i, 0), lanes) for view, (_, lanes) in zip(slots, types.slots, strict=True)]
    memory = Memory(tile, counters, cm.private(3, types.private), rows[i], seed)
    out.store((i, 0), cm.vector(main(inputs[i, 0], inputs[i, 1], typed, memory), cm.int32))
    for view, value in zip(slots, typed, strict=True):
        view.store((i, 0), value)


def results(device, main, types, seed):
    generator, count = np.random.default_rng(seed), WORKGROUPS * types.threads

    def data(dtype, columns):
        if dtype.is_float:
            return (generator.integers(-256, 256, (count, columns)) / 8).astype(np.float32).astype(dtype.numpy)
        return harness.random(dtype, (count, columns), generator.integers(99))

    inputs = generator.integers(-4, 9, (count, 2), np.int32)
    arrays = [data(cm.int32, 8), data(types.row, ROW_LENGTH), *(data(*slot) for slot in types.slots)]
    run_kernel.launch(main, types, seed % 7, inputs, *arrays, grid=WORKGROUPS, workgroup=types.threads, device=device)
    return arrays


@seeds(3)
def test_a_random_kernel_gives_what_the_simulator_does(device, seed, tmp_path):
    """The simulated target is none of those under test, so the language spells out other things for it."""
    generator = random.Random(seed)
    types = Declarations.draw(generator, wide=bool(seed % 2) and harness.offers(device, cm.int64, cm.float64))
    text = program(generator, types)
    main = load_module(tmp_path / "program.py", text).main
    actual, expected = (results(each, main, types, seed) for each in (device, "sim:gfx942"))
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        harness.check(*pair, f"{types}\n{text}\narray {number}")
