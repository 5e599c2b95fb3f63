"""What the HIP and Metal writers must both get right."""

import numpy as np
import pytest
from export import hosted

import coopmat as cm


@cm.kernel
def reread(data: cm.View, out: cm.View, place: cm.int32, lanes: cm.Const[int]):
    before = data.load(0, lanes, checked=False)
    data[place] = 7
    out.store(0, data.load(0, lanes, checked=False) - before, checked=False)


@pytest.mark.parametrize("name", ["apple7", "gfx942"])
@pytest.mark.parametrize("lanes", [2, 8])
def test_the_optimizer_keeps_vector_and_scalar_accesses_in_order(name, lanes):
    device = hosted.device(name, "-O2")
    data, out = cm.zeros(8, cm.int16, device=device), cm.zeros(8, cm.int16, device=device)
    reread.launch(data, out, 1, lanes, grid=1, workgroup=1, device=device)
    assert np.array_equal(out.numpy(), [0, 7, 0, 0, 0, 0, 0, 0])


@cm.kernel
def bits_of(data: cm.View, out: cm.View):
    out.store(0, cm.bitcast(data.load(0, 4, checked=False), cm.uint32), checked=False)


@pytest.mark.parametrize("name", ["apple7", "gfx942"])
def test_a_bit_cast_takes_each_lane_of_a_loaded_vector(name):
    device, data = hosted.device(name), np.array([1.5, -2, 3, 4.25], np.float32)
    out = cm.zeros(4, cm.uint32, device=device)
    bits_of.launch(cm.asarray(data, device=device), out, grid=1, workgroup=1, device=device)
    assert np.array_equal(out.numpy(), data.view(np.uint32))
