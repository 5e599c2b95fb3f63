"""Seeded tile kernels agree with NumPy, bit for bit, on every device and on every kind of target."""

import os

import pytest
from tiles.tile_programs import check, generate

import coopmat as cm

# COOPMAT_TILE_PROGRAMS=500 makes a long run of it.
COUNT = int(os.environ.get("COOPMAT_TILE_PROGRAMS", "0"))


@pytest.mark.parametrize("number", range(COUNT or 3))
def test_on_each_device(device, number, tmp_path):
    seed = number + sum(device.name.encode()) * 1000
    check(generate(seed, device.target), device, tmp_path, seed)


@pytest.mark.parametrize("number", range(COUNT // 4 or 1))
@pytest.mark.parametrize(
    "target", ["sm_75", "sm_80", "sm_120a", "gfx942", "gfx1100", "gfx1201", "apple7", "webgpu-dawn", "avx2"]
)
def test_on_other_targets(target, number, tmp_path):
    seed, device = number + sum(target.encode()) * 1000, cm.simulator(target)
    check(generate(seed, device.target), device, tmp_path, seed)


@pytest.mark.parametrize("seed", range(20, 28))
def test_more_on_hopper_whose_lowering_has_the_most_parts(seed, tmp_path):
    device = cm.simulator("sm_90a")
    check(generate(seed, device.target), device, tmp_path, seed)
