"""The functions that the writer spells out, across all of f32."""

import numpy as np
import pytest

import coopmat as cm


@cm.kernel
def apply(x: cm.View, out: cm.View, function):
    out[cm.workgroup_id()] = function(x[cm.workgroup_id()])


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh"])
@np.errstate(all="ignore")
def test_it_is_within_three_units_in_the_last_place(cpu, name):
    everywhere = np.arange(0, 2**32, 16411, dtype=np.int64).astype(np.uint32).view(np.float32)
    edges = np.float32([0, 1, 2**-149, 2**-126, 88.72283, 88.72284, 103.9, 127.99999, 128, 149, 150, 3.4e38, np.inf])
    x = np.concatenate([everywhere, edges, -edges])
    out = np.empty_like(x)
    apply.launch(x, out, getattr(cm, name), grid=x.size, device=cpu)
    exact = getattr(np, name)(x.astype(np.float64))
    nearest = exact.astype(np.float32)
    finite = np.isfinite(nearest)
    assert (abs(out - exact) / np.spacing(abs(nearest)))[finite].max() < 3
    np.testing.assert_array_equal(out[~finite], nearest[~finite])
    np.testing.assert_array_equal(np.signbit(out[finite]), np.signbit(nearest[finite]))


def test_powers_of_two_are_exact_both_ways(cpu):
    powers = np.arange(-149, 128, dtype=np.float32)
    values, back = np.empty_like(powers), np.empty_like(powers)
    apply.launch(powers, values, cm.exp2, grid=powers.size, device=cpu)
    apply.launch(values, back, cm.log2, grid=powers.size, device=cpu)
    np.testing.assert_array_equal(values, 2.0 ** powers.astype(np.float64))
    np.testing.assert_array_equal(back, powers)
