"""Background copies, mbarriers, TMA and clusters."""

import numpy as np
import pytest
from simulator.planted import caught, numbers

import coopmat as cm

Bug = cm.Const[object]
BOTH = ("bug", "other")
TILE = (8, 32)
TILE_BYTES = 1024


@pytest.mark.parametrize(
    ("bug", "says"),
    [
        ("no commit", "missing wait.*copy_commit"),
        ("no wait", "missing wait.*copy_wait"),
        ("short wait", "missing wait"),
        ("no barrier", "race.*That was waited for, but no barrier"),
    ],
)
def test_a_copy_lands_only_when_it_is_waited_for(bug, says):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, thread = cm.shared((2, 128), cm.float32), cm.local_id()
        for row in cm.unroll(2):
            cm.copy_async(tile, (row, thread * 4), x, (row, thread * 4), 4)  # other
            if bug != "no commit":
                cm.copy_commit()
        if bug != "no wait":
            cm.copy_wait(2 if bug == "short wait" else 1)
        if bug != "no barrier":
            cm.barrier()
        out[thread] = tile[0, thread]  # bug
        cm.copy_wait()

    out = numbers(32) * 0
    caught(kernel, numbers((2, 128)), out, bug=bug, at=BOTH, says=says)
    np.testing.assert_array_equal(out, numbers(32))


def test_the_source_of_a_copy_is_left_alone_until_it_lands():
    @cm.kernel
    def kernel(bug: Bug, x):
        cm.copy_async(cm.shared(32, cm.float32), cm.local_id(), x, cm.local_id(), 1)  # other
        cm.copy_commit()
        cm.copy_wait(int(bug))
        x[cm.local_id()] = 0  # bug

    caught(kernel, numbers(), at=BOTH, says="missing wait.*may still be read by the copy")


def test_only_an_arrival_after_copies_vouches_for_them():
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, landed = cm.shared(32, cm.float32), cm.mbarriers(1, arrivals=32)[0]
        cm.copy_async(tile, cm.local_id(), x, cm.local_id(), 1)  # other
        if bug:
            landed.arrive()
        else:
            landed.arrive_after_copies()
        landed.wait(0)
        out[cm.local_id()] = tile[31 - cm.local_id()]  # bug

    caught(kernel, numbers(), numbers(), at=BOTH, says="missing wait")


def test_one_lanes_arrival_speaks_for_the_others_only_after_a_barrier():
    @cm.kernel
    def kernel(bug: Bug, out):
        tile, done = cm.shared(32, cm.float32), cm.mbarriers(1, arrivals=1)[0]
        if cm.subgroup_id() == 0:
            tile[cm.lane_id()] = 1  # other
            if not bug:
                cm.barrier("subgroup")
            if cm.lane_id() == 0:
                done.arrive()
        else:
            done.wait(0)
            out[cm.lane_id()] = tile[cm.lane_id()]  # bug

    caught(kernel, numbers(), subgroups=2, at=BOTH, says="race: lane 1 of subgroup 1")


@pytest.mark.parametrize("what", ["copy", "load", "store"])
def test_a_workgroup_cannot_end_with_a_transfer_in_flight(what):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, full = cm.shared(TILE, cm.float32), cm.mbarriers(1, arrivals=1)[0]
        if cm.local_id() == 0:
            if what == "copy":
                cm.copy_async(tile, (0, 0), x, (0, 0), 4)  # copy
                cm.copy_commit()
                cm.copy_wait(int(bug))
                return
            full.arrive(expect_bytes=TILE_BYTES)
            cm.tma_load(tile, x, (0, 0), full)  # load
            if what == "store" or not bug:
                full.wait(0)
            if what == "store":
                cm.tma_store(out, (0, 0), tile)  # store
                cm.tma_commit()
                cm.tma_wait(int(bug), reads_only=True)

    caught(kernel, numbers(TILE), numbers(TILE), at=[what], says="early exit.*ends while")


@pytest.mark.parametrize("bug", ["no wait", "one lane waits", "wrong parity"])
def test_a_tma_load_lands_only_for_those_who_wait(bug):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, full = cm.shared(TILE, cm.float32), cm.mbarriers(1, arrivals=1)[0]
        if cm.local_id() == 0:
            cm.tma_load(tile, x, (0, 0), full)  # other
        cm.barrier()
        if bug == "wrong parity":
            full.wait(1)
        else:
            if cm.local_id() == 0:
                full.arrive(expect_bytes=TILE_BYTES)
            if not bug or (bug == "one lane waits" and cm.local_id() == 0):
                full.wait(0)
        out[cm.local_id()] = tile[3, cm.local_id()]  # bug

    caught(kernel, numbers(TILE), numbers(), bug=bug, at=BOTH, says="missing wait.*written by the TMA load")


@pytest.mark.parametrize(
    ("expected", "line", "says"),
    [
        (1024, "load", "overrun.*the 1024 bytes it expected are too few"),
        (1536, "load", "wrong byte count.*to 2048 bytes, but it expects 1536"),
        (4096, "wait", "deadlock.*1 of 1 arrivals and 2048 of 4096 bytes"),
        (2**20, "arrive", "wrong byte count.*from 0 to 1,048,575"),
    ],
)
def test_a_wrong_byte_count_is_caught(expected, line, says):
    @cm.kernel
    def kernel(bug: Bug, x):
        tiles, full = cm.shared((2, *TILE), cm.float32), cm.mbarriers(1, arrivals=1)[0]
        if cm.local_id() == 0:
            # The grid, of one, hides the count from the compiler.
            full.arrive(expect_bytes=(bug or 2 * TILE_BYTES) + 1 - cm.grid_size())  # arrive
            for index in cm.unroll(2):
                cm.tma_load(tiles[index], x, (0, 0), full)  # load
        full.wait(0)  # wait

    caught(kernel, numbers(TILE), bug=expected, at=[line], says=says)


@pytest.mark.parametrize("cure", ["fence", "named barrier"])
def test_an_arrival_alone_does_not_keep_tma_from_overtaking_ordinary_reads(cure):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, full, empty = cm.shared(TILE, cm.float32), cm.mbarriers(1, arrivals=1)[0], cm.mbarriers(1, arrivals=1)[0]
        for step in range(2):
            if cm.local_id() == 32:
                empty.wait(step ^ 1)
                full.arrive(expect_bytes=TILE_BYTES)
                cm.tma_load(tile, x, (step * 8, 0), full)  # bug
            if cm.subgroup_id() == 0:
                full.wait(step)
                out[step, cm.lane_id()] = tile[1, cm.lane_id()]  # other
                if cure == "fence" and (not bug or cm.lane_id() == 0):
                    cm.proxy_fence()
                if cure == "named barrier" and not bug:
                    cm.named_barrier(0, 32)
                cm.barrier("subgroup")
                if cm.lane_id() == 0:
                    empty.arrive()

    x, out = numbers((16, 32)), numbers((2, 32))
    caught(kernel, x, out, subgroups=2, at=BOTH, says="missing proxy fence.*An arrival can overtake")
    np.testing.assert_array_equal(out, x[1::8])


def test_too_many_arrivals_are_caught():
    @cm.kernel
    def kernel(bug: Bug):
        barrier = cm.mbarriers(1, arrivals=1)[0]
        if bug or cm.local_id() == 0:
            barrier.arrive()  # bug

    caught(kernel, says="overrun.*would add 32 .* 0 of 1 arrivals")


def test_nobody_arrives_in_a_phase_before_knowing_that_the_last_has_ended():
    @cm.kernel
    def kernel(bug: Bug):
        barrier = cm.mbarriers(1, arrivals=32)[0]
        for phase in range(2):
            barrier.arrive()  # bug
            if not bug:
                barrier.wait(phase)

    caught(kernel, says="overrun.*in phase 1, but nothing tells it that phase 0 has ended")


def test_a_phase_cannot_end_before_every_waiter_has_seen_the_last():
    @cm.kernel
    def kernel(bug: Bug):
        barrier = cm.mbarriers(1, arrivals=1)[0]
        for phase in range(2):
            if cm.local_id() == 0:
                barrier.arrive()  # other
            barrier.wait(phase)  # bug
            if not bug or phase == 1:
                cm.barrier()
            elif cm.subgroup_id() == 0:
                cm.named_barrier(0, 64)
            elif cm.subgroup_id() == 1:
                cm.named_barrier(0, 64, wait=False)

    caught(kernel, subgroups=3, at=BOTH, says="overrun.*subgroup 2")


@pytest.mark.parametrize(
    ("bug", "says"),
    [("index", "uses mbarrier 2 of the 2"), ("negative", "uses mbarrier -1"), ("rank", "rank 2 in a cluster of 2")],
)
def test_an_mbarrier_that_does_not_exist_is_caught(bug, says):
    @cm.kernel
    def kernel(bug: Bug):
        barriers, own = cm.mbarriers(2, arrivals=32), cm.cluster_rank()
        barriers[own + {"index": 1, "negative": -1}.get(bug, 0)].arrive(rank=own + int(bug == "rank"))  # bug
        cm.barrier("cluster")

    caught(kernel, bug=bug, grid=2, cluster=2, says=f"out of bounds.*{says}")


def test_a_workgroup_outlives_the_arrivals_that_its_peers_send():
    @cm.kernel
    def kernel(bug: Bug):
        cm.mbarriers(1, arrivals=32)[0].arrive(rank=1 - cm.cluster_rank())  # bug
        cm.barrier("workgroup" if bug else "cluster")

    caught(kernel, grid=2, cluster=2, says=r"early exit: workgroup \(0, 0, 0\) ends while .* \(1, 0, 0\) may still")


@pytest.mark.parametrize(
    ("bug", "lines", "says"),
    [
        ("no wait", BOTH, "(race|missing wait).*cluster store"),
        ("ignored", ["bug"], "early exit.*this cluster store may still write"),
        ("same place", ["bug"], "missing wait.*may still be written by the cluster store"),
        ("rank", ["bug"], "out of bounds.*rank 2 in a cluster of 2"),
    ],
)
def test_a_cluster_store_is_waited_for(bug, lines, says):
    @cm.kernel
    def kernel(bug: Bug, out):
        tile, arrived, thread = cm.shared(32, cm.float32), cm.mbarriers(1, arrivals=1)[0], cm.local_id()
        place, peer = thread // 2 if bug == "same place" else thread, 1 + (bug == "rank") - cm.cluster_rank()
        if thread == 0:
            arrived.arrive(expect_bytes=128)
        cm.cluster_store(tile, place, cm.global_id(), rank=peer, barrier=arrived)  # bug
        if bug not in ("no wait", "ignored"):
            arrived.wait(0)
        if bug != "ignored":
            out[cm.global_id()] = tile[thread]  # other

    out = numbers(64)
    caught(kernel, out, bug=bug, grid=2, cluster=2, at=lines, says=says)
    np.testing.assert_array_equal(out, np.roll(np.arange(64), 32))


@pytest.mark.parametrize(
    ("bug", "lines", "says"), [("local", ["bug"], "race|missing wait"), ("mask", ["bug"], "mask 0b111")]
)
def test_a_multicast_needs_the_stage_free_in_every_workgroup(bug, lines, says):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile, full = cm.shared(TILE, cm.float32), cm.mbarriers(2, arrivals=1)
        for step in range(2):
            if cm.local_id() == 0:
                full[step].arrive(expect_bytes=TILE_BYTES)
                if cm.cluster_rank() == 0:
                    cm.tma_load(tile, x, (step * 8, 0), full[step], multicast=7 if bug == "mask" else 3)  # bug
            full[step].wait(0)
            out[step, cm.global_id()] = tile[1, cm.local_id()]
            cm.barrier("workgroup" if bug == "local" else "cluster")

    x, out = numbers((16, 32)), numbers((2, 64))
    caught(kernel, x, out, bug=bug, grid=2, cluster=2, at=lines, says=says)
    np.testing.assert_array_equal(out, np.tile(x[1::8], 2))


@pytest.mark.parametrize(
    ("bug", "lines", "says"),
    [
        ("no fence", ("write", "store"), "missing proxy fence"),
        ("early fence", ("write", "store"), "missing proxy fence"),
        ("late fence", ("write", "store"), "missing proxy fence"),
        ("no barrier", ("write", "store"), "race"),
        ("no wait", ("write", "store"), "missing wait.*may still be read by the TMA store"),
        ("no barrier after the wait", ("write", "store"), "race.*no barrier after the wait"),
        ("same place", ("store",), "missing wait.*may still be written by the TMA store"),
        ("negative", ("store",), r"out of bounds.*at \(-8, 0\)"),
    ],
)
def test_a_tma_store_is_fenced_before_and_waited_for_after(bug, lines, says):
    @cm.kernel
    def kernel(bug: Bug, out):
        tile, lane = cm.shared(TILE, cm.float32), cm.lane_id()
        for step in range(2):
            if bug == "early fence":
                cm.proxy_fence()
            for row in range(8):
                tile[row, lane] = step * 8 + row  # write
            if bug not in ("no fence", "early fence", "late fence"):
                cm.proxy_fence()
            if bug != "no barrier":
                cm.barrier("subgroup")
            if bug == "late fence" and lane != 0:
                cm.proxy_fence()
            if lane == 0:
                cm.tma_store(out, (step * 8 * (bug != "same place") - 8 * (bug == "negative"), 0), tile)  # store
                cm.tma_commit()
                cm.tma_wait(int(bug == "no wait"), reads_only=True)
            if bug != "no barrier after the wait":
                cm.barrier("subgroup")

    out = numbers((16, 32))
    caught(kernel, out, bug=bug, at=lines, says=says)
    np.testing.assert_array_equal(out, np.indices(out.shape)[0])
