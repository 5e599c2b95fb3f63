"""Indices do not wrap on an axis of more than 2^31 elements. Only the pages that are touched take any memory."""

import warnings

import numpy as np
import pytest
from support import open_device

import coopmat as cm

STEP, COUNT = 2**20, 2052
LENGTH = COUNT * STEP


WAYS = {
    "store": lambda x, i: x.store(i * STEP, 1),
    "an offset": lambda x, i: x.store((i - 3000) * STEP + 1500 * STEP + 1500 * STEP, 1),
    "a shift and a quotient": lambda x, i: x.store((i << 21) // 2, 1),
    "a slice": lambda x, i: x[i * STEP : i * STEP + 4].store(0, 1),
    "a least": lambda x, i: x.store(min(i * STEP, x.shape[0] - 1), 1),
    "a choice": lambda x, i: x.store(cm.where(i * STEP >= 0, i * STEP, 1), 1),
    "a size": lambda x, i: x.as_strided((COUNT, 1), (STEP, 1)).store((i, 0), 1),
}


def guarded(x, i):
    if (at := i * STEP) < x.shape[0]:
        x[at] = 1


def in_a_range(x, i):
    for at in range(i * STEP, x.shape[0], LENGTH):
        cm.prefetch(x, at)
        x[at] += 1


def as_a_block(x, i):
    x.block(i * STEP, 1).write(cm.Tile.full(1, 1))


@cm.kernel
def mark(x: cm.View, first, way):
    way(x, first + cm.workgroup_id(0))


@pytest.mark.parametrize("where", ["cpu", "sim:sm_80", "cuda"])
@pytest.mark.parametrize("way", [*WAYS, guarded, in_a_range, as_a_block])
def test_every_element_is_reached(where, way):
    device, first = open_device(where), COUNT - 6
    x = cm.zeros(LENGTH, "u8", device=device) if where == "cuda" else np.zeros(LENGTH, "u1")
    with warnings.catch_warnings(action="error"):
        mark.launch(
            x,
            first,
            WAYS.get(way, way),
            grid=6,
            workgroup=32 if way is as_a_block and where != "cpu" else 1,
            device=device,
        )
    assert np.asarray(x[first * STEP :: STEP]).tolist() == [1] * 6


def test_a_hash_still_wraps():
    x = np.zeros(LENGTH, "u1")
    mark.launch(x, 5, lambda x, i: x.store((i * 0x61C88647 >> 24) & 255, 1), grid=1)
    assert x[(5 * 0x61C88647 >> 24) & 255] == 1


def test_a_carried_index_is_warned_of():
    def carried(x, i):
        while i < x.shape[0]:
            x[i] = 1
            i += STEP

    with pytest.warns(UserWarning, match="`i` is an i32, and may wrap"):
        mark.compile(cm.Spec(LENGTH, "u8"), 0, carried, target="cpu")
    with warnings.catch_warnings(action="error"):
        mark.compile(cm.Spec(LENGTH, "u8"), np.int64(0), carried, target="cpu")
        mark.compile(cm.Spec(STEP, "u8"), 0, carried, target="cpu")
