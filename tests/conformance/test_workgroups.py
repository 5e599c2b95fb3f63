"""Grids, barriers, atomics, subgroup operations and printing."""

import ctypes

import numpy as np
import pytest
from conformance.harness import (
    Surrounded,
    check,
    given,
    is_simulated,
    output,
    random,
    refused_without,
    small,
    wide,
)

import coopmat as cm


@cm.kernel
def write_indices(out: cm.View):
    place = out[cm.global_id(0), cm.global_id(1), cm.global_id(2)]
    for axis in cm.unroll(3):
        place[axis] = cm.workgroup_id(axis)
        place[3 + axis] = cm.local_id(axis)
        place[6 + axis] = cm.grid_size(axis) * 100 + cm.workgroup_size(axis)
    place[9] = cm.subgroup_id() * cm.subgroup_size() + cm.lane_id()


def test_every_thread_knows_its_place(device):
    grid, workgroup = np.array([2, 3, 2]), np.array([5, 4, 3])
    out = output(device, (*grid * workgroup, 10), cm.int32)
    write_indices.launch(out.array, grid=grid.tolist(), workgroup=workgroup.tolist())
    group, local = np.divmod(np.moveaxis(np.indices(grid * workgroup), 0, -1), workgroup)
    result = out.result()
    check(result[..., :6], np.concatenate([group, local], axis=-1))
    check(result[..., 6:9], grid * 100 + workgroup)
    check(result[..., 9], local @ [1, 5, 20])


@cm.kernel
def number_workgroups(out: cm.View):
    out[sum(cm.workgroup_id(axis) for axis in (0, 1, 2))] += cm.grid_size(0) * cm.grid_size(1) * cm.grid_size(2)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_grid_may_be_longer_than_the_hardwares_or_empty(device, axis):
    length = 65535 + 6
    if is_simulated(device):  # where so many workgroups would take seconds
        device, length = cm.simulator(device.target.replace(max_grid=(4, 4, 4))), 11
    data = np.arange(length, dtype=np.int32)
    out = Surrounded(device, data)
    for size in (length, 0):
        number_workgroups.launch(out.array, grid=np.roll([size, 1, 1], axis).tolist(), workgroup=1)
    check(out.result(), data + length)


@cm.kernel
def scan(data: cm.View, totals: cm.View):
    """Prefix sums, with barriers in a loop, under a uniform branch, and ordering global memory."""
    thread, row = cm.local_id(0), data[cm.workgroup_id(0)]
    tile = cm.shared(cm.workgroup_size(), data.dtype)
    total, distance = row[thread], 1
    while distance < row.shape[0]:
        tile[thread] = total
        cm.barrier()
        total += tile.load(thread - distance)
        cm.barrier()
        distance *= 2
    row[thread] = total
    if cm.workgroup_id(0) != 1:
        cm.barrier()
        if thread == 0:
            totals[cm.workgroup_id(0)] = row[-1]


@pytest.mark.parametrize("threads", [1, 45, 256])
def test_barriers_order_shared_and_global_memory(device, threads):
    data = random(cm.int32, (3, threads))
    sums, totals = Surrounded(device, data), Surrounded(device, np.zeros(3, np.int32))
    scan.launch(sums.array, totals.array, grid=3, workgroup=threads)
    check(sums.result(), data.cumsum(1, np.int32))
    check(totals.result(), data.sum(1, np.int32) * [1, 0, 1])


@cm.kernel
def update_atomically(data: cm.View, cells: cm.View, seen: cm.View, in_shared: cm.Const[bool]):
    thread, row = cm.local_id(0), cm.workgroup_id(0)
    place = cm.shared(8, cells.dtype) if in_shared else cells[0]
    if in_shared:
        if thread < 8:
            place[thread] = cells[row, thread]
        cm.barrier()
    value = data[row, thread]
    seen[0, row, thread] = cm.atomic_add(place, 0, 1)
    cm.atomic_add(place, 1, value)
    if not cells.dtype.is_float:
        cm.atomic_min(place, 2, value)
        cm.atomic_max(place, 3, value)
        cm.atomic_xor(place, 4, value)
        cm.atomic_or(place, 5, value & cm.cast(1, cells.dtype) << thread % 31)
        cm.atomic_and(place, 5, ~(cm.cast(1, cells.dtype) << 31))
        seen[1, row, thread] = cm.atomic_exchange(place, 6, value)
        seen[2, row, thread] = cm.atomic_compare_exchange(place, 7, 5, value)
    if in_shared:
        cm.barrier()
        if thread < 8:
            cells[row, thread] = place[thread]


@pytest.mark.parametrize("in_shared", [False, True], ids=["global", "shared"])
@pytest.mark.parametrize("dtype", [cm.int32, cm.uint32, cm.int64, cm.uint64, cm.float32], ids=str)
def test_atomics_lose_no_update_and_return_the_old_value(device, dtype, in_shared):
    data = (small if dtype.is_float else random)(dtype, (3, 40))
    initial = np.array([0, 1, dtype.bounds[1], 100, 0, dtype.round(2**31), 9, 5], dtype.numpy)
    with refused_without(device, *([cm.Feature.WIDE_ATOMICS] if dtype.bits == 64 else [])):
        cells, seen = Surrounded(device, np.tile(initial, (3, 1))), output(device, (3, *data.shape), dtype)
        update_atomically.launch(given(device, data), cells.array, seen.array, in_shared, grid=3, workgroup=40)
        for number, rows in enumerate([0, 1, 2] if in_shared else [slice(None)]):
            values, final, old = data[rows].ravel(), cells.result()[number], seen.result()[:, rows].reshape(3, -1)
            check(np.sort(old[0]), np.arange(values.size), "tickets")
            check(final[:2], np.array([values.size, values.sum(dtype=values.dtype) + 1], values.dtype), "sums")
            if not dtype.is_float:
                bits = (data & (1 << np.arange(40) % 31).astype(data.dtype))[rows]
                expected = values.min(), values.max(), np.bitwise_xor.reduce(values), np.bitwise_or.reduce(bits, None)
                check(final[2:6], np.array(expected), "minimum, maximum and bits")
                assert sorted([*old[1], final[6]]) == sorted([*values, 9])
                assert values[old[2] == 5].tolist() == [final[7]]
                assert set(old[2].tolist()) == {5, final[7]}


@cm.kernel
def exchange_in_subgroups(data: cm.View, out: cm.View, lanes: cm.Const[int], chosen):
    thread, lane = cm.local_id(0), cm.lane_id()
    value = data.load((thread, 0), lanes)
    results = (
        cm.subgroup_broadcast(value),
        cm.subgroup_broadcast(value, chosen),
        cm.subgroup_shuffle(value, lane * lane - 3),
        cm.subgroup_shuffle_xor(value, 5),
        cm.subgroup_min(value),
        cm.subgroup_max(value),
        cm.subgroup_sum(value),
    )
    for number, result in enumerate(results):
        out.store((number, thread, 0), result)


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [(cm.int32, 1), (cm.uint32, 1), (cm.float32, 1), (cm.int8, 1), (cm.float16, 4), (cm.int64, 1), (cm.bool_, 2)],
    ids=str,
)
def test_subgroups_shuffle_and_reduce(device, dtype, lanes):
    size = device.target.subgroup_size
    data, lane = random(dtype, (2, size, lanes)), np.arange(size)
    if dtype.is_float:
        data[1, size // 2, 0] = np.nan
    values = wide(data)
    sources = 0 * lane, 0 * lane + 3, lane * lane - 3, lane ^ 5
    expected = [values[:, source % size] for source in sources]
    expected += [each(values, axis=1, keepdims=True) for each in (np.min, np.max)]
    with refused_without(device, dtype):
        out = output(device, (7, 2 * size, lanes), dtype)
        exchange_in_subgroups.launch(given(device, data.reshape(-1, lanes)), out.array, lanes, 3, grid=1, subgroups=2)
        *results, total = out.result().reshape(7, *data.shape)
        for number, (result, each) in enumerate(zip(results, expected, strict=True)):
            check(result, each, f"result {number}")
        epsilon = size * cm.float32.epsilon + dtype.epsilon if dtype.is_float else 0
        tolerance = epsilon and epsilon * np.nansum(np.abs(values), 1, keepdims=True)
        check(total, values.sum(1, values.dtype, keepdims=True), "sum", tolerance)


@cm.kernel
def vote(flags: cm.View, ballots: cm.View, out: cm.View):
    thread, size = cm.local_id(0), cm.subgroup_size()
    tile = cm.shared(cm.workgroup_size(), cm.int32)
    ballots.store((thread, 0), cm.subgroup_ballot(flags[thread]))
    total = 0
    for _ in range(cm.subgroup_id()):  # the subgroups diverge from each other
        tile[thread] = total + cm.lane_id()
        cm.barrier("subgroup")
        total = cm.subgroup_sum(tile[thread ^ size - 1] * flags[thread])
        cm.barrier("subgroup")
    out[thread] = total


def test_subgroups_vote_and_run_independently(device):
    size = device.target.subgroup_size
    flags, words = random(cm.bool_, (3, size), 3), -(-size // 32)
    ballots, out = output(device, (3 * size, words), cm.uint32), output(device, (3 * size,), cm.int32)
    vote.launch(given(device, flags.ravel()), ballots.array, out.array, grid=1, subgroups=3)
    padded = np.pad(flags, ((0, 0), (0, 32 * words - size)))
    check(ballots.result(), np.packbits(padded, axis=1, bitorder="little").view(np.uint32).repeat(size, 0))
    totals = [0, 0, 0]
    for subgroup in (1, 2, 2):
        totals[subgroup] = (totals[subgroup] + np.arange(size)[::-1]) @ flags[subgroup]
    check(out.result(), np.repeat(totals, size))


@cm.kernel
def say(data: cm.View):
    thread = cm.local_id(0)
    if thread != 1:
        pair = cm.vector([thread, -thread - 1])
        print('größe 100% %s {0} "\\', thread, data[thread], pair, cm.cast(-1, cm.uint32) - thread.astype(cm.uint32))


def test_each_thread_prints_a_line(device, capfd):
    with refused_without(device, cm.Feature.PRINT):
        say.launch(given(device, np.float16([1.5, 0, -0.25])), grid=1, workgroup=3)
        device.synchronize()
        ctypes.CDLL(None).fflush(None)
        assert sorted(capfd.readouterr().out.splitlines()) == [
            'größe 100% %s {0} "\\ 0 1.5 [0, -1] 4294967295',
            'größe 100% %s {0} "\\ 2 -0.25 [2, -3] 4294967293',
        ]
