"""`packed_dot` on whole registers."""

import numpy as np
import pytest
from conformance import test_arithmetic

import coopmat as cm


def test_each_instruction_set_gives_what_numpy_does(cpu):
    test_arithmetic.test_packed_dots_by_lane(cpu, lanes=cpu.target.vector_bytes // 4)


@pytest.mark.parametrize("name", ["avx512_bf16", "neon_dot", "neon_bf16"])
def test_the_simulator_does_too(name):
    test_arithmetic.test_packed_dots_by_lane(cm.device(f"sim:{name}"), lanes=16)


@cm.kernel
def pairs_of_bf16(x: cm.View, y: cm.View, sums: cm.View):
    at = cm.workgroup_id() * 16
    sums.store(at, cm.packed_dot(x.load(at, 16), y.load(at, 16), sums.load(at, 16), factors=("bf16", "bf16")))


def test_bf16_is_rounded_and_flushed_as_the_simulator_says(cpu):
    generator = np.random.default_rng(0)
    x, y = (generator.standard_normal(256).astype(cm.bfloat16.numpy) for _ in (0, 1))
    x[:2], y[:2] = 2.0**-130, 2.0**30
    start = generator.standard_normal(128, np.float32)
    start[0] = 0
    results = [start.copy(), start.copy()]
    has_it = (cm.bfloat16, cm.bfloat16) in cpu.target.packed_dots
    has_it &= "avx512bf16" in cpu.target.extensions  # Arm's keep subnormals
    for sums, device in zip(results, (cpu, "sim:avx512_bf16" if has_it else "sim:avx2"), strict=True):
        pairs_of_bf16.launch(x.view(np.uint32), y.view(np.uint32), sums, grid=8, device=device)
    np.testing.assert_array_equal(*results)
    assert results[0][0] == (0 if has_it else 2.0**-99)
