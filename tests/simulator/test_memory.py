"""Bounds, uninitialized memory and races."""

import contextlib
import itertools
import mmap
import tracemalloc

import numpy as np
import pytest
from simulator.planted import caught, numbers, run

import coopmat as cm
from coopmat.simulation import shadow, simulation

Bug = cm.Const[object]
READ, WRITE, ADD = 1, 2, 3
WORKGROUP = 4
BOTH = ("bug", "other")
NARROW = cm.target("vulkan").replace(subgroup_size=4)
WIDE = cm.target("vulkan").replace(subgroup_size=128, max_shared_bytes=16384)
everywhere = pytest.mark.parametrize("target", ["sm_90a", "gfx942", "webgpu", NARROW, WIDE], ids=str)


def test_an_index_past_a_row_is_caught_although_it_stays_in_the_buffer():
    @cm.kernel
    def kernel(bug: Bug, x):
        x[cm.workgroup_id(), cm.local_id() + int(bug)] = 1  # bug

    says = r"out of bounds: lane 31 of subgroup 1 \(thread 63\) of workgroup \(0, 0, 0\) uses index 64 on axis 1.*`x`"
    caught(kernel, numbers((4, 64)), workgroup=64, says=says)


@pytest.mark.parametrize("space", ["global", "shared", "private"])
@pytest.mark.parametrize("offset", [-1, 1])
def test_a_strided_view_cannot_leave_its_array(space, offset):
    @cm.kernel
    def kernel(bug: Bug, x):
        array = x if space == "global" else getattr(cm, space)(32, cm.float32)
        array.as_strided((32,), (1,), offset * int(bug))[cm.local_id()] = 1  # bug
        x[cm.local_id()] = array[cm.local_id()]

    lane, element = (0, -1) if offset < 0 else (31, 32)
    caught(kernel, numbers(64)[3:35], says=f"out of bounds: lane {lane} .* element {element} of .* spans 32")


@everywhere
def test_shared_memory_that_was_never_written_cannot_be_read(target):
    @cm.kernel
    def kernel(bug: Bug, x):
        tile = cm.shared(128, cm.float32)  # other
        if cm.local_id() != 77 or not bug:
            tile[cm.local_id()] = 0
        cm.barrier()
        x[cm.local_id()] = tile[127 - cm.local_id()]  # bug

    caught(kernel, numbers(), workgroup=128, target=target, at=BOTH, says="uninitialized.*element 77.*nothing has")


@everywhere
@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize(("bug", "lines"), [("first", ("write", "read")), ("second", ("read", "rewrite"))])
def test_a_missing_barrier_names_both_lines(target, space, bug, lines):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, thread = x if space == "global" else cm.shared(256, cm.float32), cm.local_id()
        tile[thread] = thread  # write
        if bug != "first":
            cm.barrier()
        out[thread] = tile[thread ^ 1]  # read
        if bug != "second":
            cm.barrier()
        tile[thread] = 0  # rewrite

    out = numbers()
    caught(kernel, numbers(), out, bug=bug, at=lines, workgroup=256, target=target, says="race: .*No barrier")
    np.testing.assert_array_equal(out, np.arange(256) ^ 1)


def test_a_read_that_beats_its_write_is_a_race_too():
    @cm.kernel
    def kernel(bug: Bug, out):
        tile = cm.shared(32, cm.float32)
        for turn in range(2):
            if cm.subgroup_id() == 0 and turn == int(not bug):
                out[cm.lane_id()] = tile[cm.lane_id()]  # other
            if cm.subgroup_id() == 1 and turn == 0:
                tile[cm.lane_id()] = 1  # bug
            cm.barrier()

    caught(kernel, numbers(), subgroups=2, at=BOTH, says="race: lane 0 of subgroup 1 .* writes .* read at")


@pytest.mark.parametrize("target", ["sm_90a", NARROW, WIDE], ids=str)
@pytest.mark.parametrize("independent", [False, True])
def test_a_subgroup_barrier_orders_only_its_own_lanes(target, independent):
    @cm.kernel
    def kernel(bug: Bug, out, counter):
        tile, thread = cm.shared(256, cm.float32), cm.local_id()
        if independent:
            cm.atomic_add(counter, 0, 1)
        tile[thread] = thread  # other
        cm.barrier("subgroup")
        out[thread] = tile[thread ^ (cm.subgroup_size() if bug else 1)]  # bug

    caught(kernel, numbers(), numbers(1, np.int32), workgroup=256, target=target, at=BOTH, says="race")


def test_every_reader_of_an_element_is_remembered():
    @cm.kernel
    def kernel(bug: Bug, out):
        tile = cm.shared(1, cm.float32)
        if cm.local_id() == 31:
            tile[0] = 1
        cm.barrier()
        out[cm.local_id()] = tile[0]  # other
        if not bug:
            cm.barrier()
        if cm.local_id() == 31:
            tile[0] = tile[0] + 1  # bug

    caught(kernel, numbers(), at=BOTH, says="race: lane 31 .* writes .* which lane 0 .* read")


@pytest.mark.parametrize("lane", [0, 7, 31])
@pytest.mark.parametrize("earlier", ["read", "atomic"])
def test_lanes_that_store_to_one_place_all_race_with_an_earlier_access_by_one(lane, earlier):
    @cm.kernel
    def kernel(bug: Bug, x):
        if cm.local_id() == lane:
            x[1] = x[0] if earlier == "read" else cm.atomic_add(x, 0, 1)  # other
        if not bug:
            cm.barrier()
        x[0] = 5  # bug

    caught(kernel, numbers(2, np.int32), at=BOTH, says=f"race: .* writes .* which lane {lane} ")


def test_a_long_log_of_reads_forgets_none(monkeypatch):
    monkeypatch.setattr(shadow, "_LOG_LIMIT", 100)

    @cm.kernel
    def kernel(bug: Bug, x):
        total = x[cm.local_id() ^ 1]  # other
        for step in range(50):
            total += x[64 + step % 3]
        if not bug:
            cm.barrier()
        x[cm.local_id()] = total  # bug

    caught(kernel, numbers(), at=BOTH, says="race")


def test_lanes_may_store_to_one_place_only_the_same_bits_from_one_subgroup():
    @cm.kernel
    def kernel(bug: Bug, x):
        x[0 if bug == "subgroups" else cm.subgroup_id()] = cm.lane_id() if bug == "values" else 5  # bug

    caught(kernel, numbers(), bug="values", workgroup=64, says=r"race: lane 0 .*`x\[0\]`, which lane 31 of subgroup 0")
    caught(kernel, numbers(), bug="subgroups", workgroup=64, says="race: lane 0 of subgroup 0 .* of subgroup 1")


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-1, 1::2]])
def test_nothing_orders_two_workgroups(view):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        row = cm.workgroup_id(1)
        if row == 1:
            out[cm.local_id()] = x[2 if bug else 1, 5]  # other
        cm.barrier()
        x[row, cm.local_id()] = 0  # bug

    error = caught(kernel, numbers((3, 64))[view], numbers(), grid=(1, 3), at=BOTH, says=r"`x\[2, 5\]`.*two workgroups")
    assert "workgroup (0, 1, 0)" in str(error) and "workgroup (0, 2, 0)" in str(error)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_race_through_two_names_for_one_array_is_caught(dtype):
    @cm.kernel
    def kernel(bug: Bug, source, out):
        value = source[cm.local_id() * (4 // source.dtype.itemsize)]  # other
        if not bug:
            cm.barrier()
        out[cm.local_id()] = value  # bug

    data = numbers()
    caught(kernel, data.view(dtype), data[5:], at=BOTH, says="race")


@cm.kernel
def follow_script(script, scopes, cells, sink):
    """In each round, each thread reads or writes the cell that the script names; then a barrier may follow."""
    total = 0
    for turn in range(script.shape[0]):
        action, cell = script[turn, cm.global_id(), 0], script[turn, cm.global_id(), 1]
        if action == READ:
            total += cells[cell]
        elif action == WRITE:
            cells[cell] = cm.global_id()
        elif action == ADD:
            cm.atomic_add(cells, cell, 1)
        if scopes[turn] == WORKGROUP:
            cm.barrier()
        elif scopes[turn] >> cm.subgroup_id() & 1:
            cm.barrier("subgroup")
    sink[cm.global_id()] = total


def has_race(script, scopes):
    """By comparing every pair of accesses. There are two workgroups, each of two subgroups of four."""
    for (early, first), (late, second) in itertools.combinations(np.argwhere(script[..., 0]).tolist(), 2):
        (action, cell), (other_action, other_cell) = script[early, first], script[late, second]
        between = scopes[early:late]
        ordered = first == second or (first // 8 == second // 8 and WORKGROUP in between)
        ordered |= first // 4 == second // 4 and (between >> first // 4 % 2 & 1).any()
        if cell == other_cell and (action != other_action or action == WRITE) and not ordered:
            return True
    return False


@pytest.mark.parametrize("independent", [False, True])
def test_races_are_found_exactly_when_a_search_of_all_pairs_finds_one(independent, monkeypatch):
    monkeypatch.setattr(simulation, "_SMALLEST_OBSERVED_SUBGROUP", 4 if independent else 8)
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(250):
        script, scopes = np.zeros((5, 16, 2), np.int32), generator.integers(0, 5, 5).astype(np.int32)
        reach = generator.choice([4, 8, 10])
        for _ in range(6):
            script[generator.integers(5), generator.integers(reach)] = generator.integers((1, 0), (4, 3))
        outcomes.append(has_race(script, scopes))
        with pytest.raises(cm.SimulationError, match="race") if outcomes[-1] else contextlib.nullcontext():
            arrays = script, scopes, np.zeros(3, np.int32), np.zeros(16, np.int32)
            run(follow_script, *arrays, target=NARROW, seed=100 + independent, grid=2, workgroup=8)
    assert 50 < sum(outcomes) < 200


def test_neighbouring_bytes_do_not_race():
    @cm.kernel
    def kernel(x):
        x[cm.global_id()] = x[cm.global_id()] + 1

    data = numbers(256, np.int8)
    run(kernel, data, grid=4, workgroup=64)
    np.testing.assert_array_equal(data, numbers(256, np.int8) + 1)


@pytest.mark.parametrize(("bug", "lines"), [("first", ("clear", "add")), ("second", ("add", "read"))])
def test_atomics_race_with_plain_accesses_but_not_with_each_other(bug, lines):
    @cm.kernel
    def kernel(bug: Bug, out):
        total = cm.shared(1, cm.int32)
        if cm.local_id() == 0:
            total[0] = 0  # clear
        if bug != "first":
            cm.barrier()
        cm.atomic_add(total, 0, cm.local_id())  # add
        if bug != "second":
            cm.barrier()
        out[cm.local_id()] = total[0]  # read

    out = numbers(32, np.int32)
    caught(kernel, out, bug=bug, at=lines, says="race.*atomically")
    assert (out == 31 * 32 // 2).all()


def test_checks_take_memory_for_what_is_touched_and_not_for_what_lies_between():
    @cm.kernel
    def kernel(bug: Bug, x):
        x[1 if bug else cm.workgroup_id(), cm.local_id()] = cm.workgroup_id() + 1  # bug

    distance = 2**31 + 16
    batches = np.ndarray((2, 32), np.uint8, mmap.mmap(-1, distance + 32), strides=(distance, 1))
    tracemalloc.start()
    try:
        caught(kernel, batches, grid=2, says=r"race.*`x\[1, 0\]`")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < distance // 32
    assert batches.tolist() == [[1] * 32, [2] * 32]


def test_an_overlapped_kernel_waits_before_it_touches_global_memory():
    @cm.kernel
    def kernel(bug: Bug, x, out):
        if cm.local_id() == 0:
            cm.await_previous_launch()
        if not bug:
            cm.barrier()
        out[cm.local_id()] = x[cm.local_id()]  # bug

    caught(kernel, numbers(), numbers(), says="overlapped launch: lane 1 .*`x` before `await_previous_launch")
