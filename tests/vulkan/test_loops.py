"""Long loops, whose addresses the writer advances by addition."""

import numpy as np
import pytest
from conformance.harness import check, random, small
from support import with_target

import coopmat as cm


@cm.kernel
def gather(data, out, first, stride):
    total = cm.vector([0, 0], cm.int32)
    for index in range(first, 24, 3):
        for term in cm.unroll(6):
            total = total * 3 + data.load((index * stride + term) * 2 + cm.local_id() * 4, 2)
            total += data.load(90 - index * 2 + term) + data.load(index * index + term)
        if index % 2:
            continue
        total ^= index
    out.store((cm.local_id(), 0), total)


@pytest.mark.parametrize(("first", "stride"), [(-5, 4), (2, -1), (24, 1)])
def test_indices_advance_with_the_loop(device, first, stride):
    data, results = random(cm.int32, 128), np.zeros((2, 4, 2), np.int32)
    for out, each in zip(results, (device, "sim:vulkan"), strict=True):
        gather.launch(data, out, first, stride, grid=1, workgroup=4, device=each)
    check(results[0], results[1])
    assert results.any() == (first < 24)


@pytest.mark.parametrize("where", ["vulkan", "sim:vulkan"])
@pytest.mark.parametrize(("depth", "splits"), [(299, 1), (352, 2)])
def test_prefetching_two_slabs_ahead_stops_at_edges_and_at_the_end_of_a_split(device, where, depth, splits):
    chosen = cm.device(where)
    if chosen is device:  # with the loops that a real GPU gets
        chosen = with_target(device, device.target.replace(software=False))
    size = chosen.target.find_mma(cm.float16).m
    a, b = small(cm.float16, (2 * size + 3, 400), 1)[:, :depth], small(cm.float16, (size + 5, 400), 2)[:, :depth].T
    parts = {"block": (size, size, 32), "subgroup_tile": (size, size), "splits": splits}
    plan = cm.plan(a, b, device=chosen, strategy=cm.Strategy("prefetching", reader="strided", tile="cmma", **parts))
    assert plan._sequence.design.algorithm.main_loop.ahead == 2
    check(plan(a, b), np.float16(np.float32(a) @ b))
