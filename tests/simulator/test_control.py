"""Divergence, deadlock, named barriers, the seed, and printing."""

import threading

import numpy as np
import pytest
from simulator.planted import caught, line_of, numbers, run

import coopmat as cm

Bug = cm.Const[object]
BOTH = ("bug", "other")


@pytest.mark.parametrize("target", ["sm_90a", "webgpu"])
def test_a_barrier_after_an_early_return_is_divergent(target):
    @cm.kernel
    def kernel(bug: Bug, x):
        if cm.local_id() >= x.shape[0] and bug:
            return
        cm.barrier()  # bug

    says = r"divergent control: threads 0-49 of workgroup \(0, 0, 0\) reached a workgroup barrier without threads 50-63"
    caught(kernel, numbers(50), workgroup=64, target=target, says=says)


def test_subgroups_cannot_meet_at_different_barriers():
    @cm.kernel
    def kernel(bug: Bug, counter):
        cm.atomic_add(counter, 0, 1)
        if cm.subgroup_id() == 0 or not bug:
            cm.barrier()  # bug
        else:
            cm.barrier()  # other

    caught(kernel, numbers(1, np.int32), subgroups=2, at=BOTH, says="divergent control.*waits at another")


def test_a_subgroup_that_ends_early_is_named():
    @cm.kernel
    def kernel(bug: Bug, counter):
        cm.atomic_add(counter, 0, 1)
        if cm.subgroup_id() != 2 or not bug:
            cm.barrier()  # bug

    says = "deadlock.*subgroups 0-1, 3 .* for subgroup 2 .* ended without reaching it"
    caught(kernel, numbers(1, np.int32), subgroups=4, says=says)


@pytest.mark.parametrize("subgroups", [1, 3])
@pytest.mark.parametrize("what", ["shuffle", "reduction", "ballot", "barrier", "product", "ldmatrix", "named"])
def test_a_cooperative_operation_needs_every_lane(what, subgroups):
    @cm.kernel
    def kernel(bug: Bug, mma):
        tile, lane = cm.shared((8, 8), cm.float16), cm.lane_id()
        if cm.subgroup_id() == 0:
            tile.store((lane // 4, lane % 4 * 2), cm.vector([cm.cast(lane, cm.float16)] * 2))
        cm.barrier()
        a, b, acc = mma.a.fill(1), mma.b.fill(1), mma.acc.fill(0)
        if cm.subgroup_id() == subgroups - 1 and (lane != 5 or not bug):
            if what == "shuffle":
                cm.subgroup_shuffle_xor(lane, 1)  # shuffle
            elif what == "reduction":
                cm.subgroup_sum(lane)  # reduction
            elif what == "ballot":
                cm.subgroup_ballot(lane > 2)  # ballot
            elif what == "barrier":
                cm.barrier("subgroup")  # barrier
            elif what == "product":
                cm.mul_add(a, b, acc)  # product
            elif what == "ldmatrix":
                cm.ldmatrix(tile, (lane % 8, 0), 1)  # ldmatrix
            else:
                cm.named_barrier(0, 32)  # named

    says = f"divergent control: lanes 0-4, 6-31 of subgroup {subgroups - 1} .*{what}.* without lane 5"
    caught(kernel, cm.target("sm_90a").find_mma(cm.float16), subgroups=subgroups, at=[what], says=says)


def test_a_broadcast_names_one_lane():
    @cm.kernel
    def kernel(bug: Bug, x):
        x[cm.local_id()] = cm.subgroup_broadcast(cm.lane_id(), cm.lane_id() // 8 if bug else cm.subgroup_id())  # bug

    caught(kernel, numbers(), subgroups=2, says="non-uniform operand: lane 8 .* gives 1 .* lane 0 gives 0")


def test_a_loop_that_stops_changing_is_reported():
    @cm.kernel
    def kernel(bug: Bug, x):
        count = cm.local_id()
        while count < 100:  # bug
            count += cm.local_id() % 7 + int(not bug)
        x[cm.local_id()] = count

    caught(kernel, numbers(), says="deadlock.*lanes 0, 7, 14, 21, 28 .* no longer change")


@pytest.mark.parametrize("target", ["sm_90a", "webgpu"])
def test_a_subgroup_may_spin_until_another_sets_a_flag(target):
    @cm.kernel
    def kernel(bug: Bug, flag):
        if cm.local_id() == 0:
            while cm.atomic_or(flag, 0, 0) == 0:  # bug
                pass
        if cm.local_id() == 32 and not bug:
            for _ in range(100):
                cm.atomic_add(flag, 1, 1)
            cm.atomic_exchange(flag, 0, 1)

    caught(kernel, np.zeros(2, np.int32), workgroup=64, target=target, says="deadlock.*for a change that no thread")


def test_a_named_barrier_orders_those_who_wait_after_those_who_arrive():
    @cm.kernel
    def kernel(bug: Bug, out):
        tile = cm.shared(32, cm.float32)
        if cm.subgroup_id() == 0:
            tile[cm.lane_id()] = 1
        cm.barrier()
        if cm.subgroup_id() == 0:
            tile[cm.lane_id()] = 2  # other
            cm.named_barrier(3, 64, wait=False)
        else:
            cm.named_barrier(3, 64, wait=not bug)
            out[cm.lane_id()] = tile[cm.lane_id()]  # bug

    out = numbers(32)
    caught(kernel, out, subgroups=2, at=BOTH, says="race")
    assert (out == 2).all()


@pytest.mark.parametrize(
    ("bug", "says"),
    [
        ("count", "deadlock.*at named barrier 0 for 32 more of its 96 threads"),
        ("range", "named barrier 7, but they are numbered 0 to 6"),
        ("reuse", "named barrier 0, but its last use .* may not have opened"),
    ],
)
def test_named_barriers_are_used_properly(bug, says):
    @cm.kernel
    def kernel(bug: Bug):
        pair = cm.subgroup_id() // 2
        number = pair * {"range": 7, "reuse": 0}.get(bug, 1)
        cm.named_barrier(number, 96 if bug == "count" else 64)  # bug

    caught(kernel, bug=bug, subgroups=4, says=says)


def test_a_named_barrier_has_one_count_at_a_time():
    @cm.kernel
    def kernel(bug: Bug):
        if cm.subgroup_id() == 0:
            cm.named_barrier(1, 96 if bug else 64)  # bug
        elif cm.subgroup_id() == 1:
            cm.named_barrier(1, 64)  # other

    caught(kernel, subgroups=3, at=BOTH, says=r"misused named barrier.*for \d+ threads, while")


def test_a_deadlock_says_who_waits_on_what():
    @cm.kernel
    def kernel(bug: Bug):
        barriers = cm.mbarriers(2, arrivals=32)  # declared
        if cm.subgroup_id() == 0:
            if not bug or cm.lane_id() < 3:
                barriers[1].arrive()
            barriers[0].wait(0)  # bug
        elif cm.subgroup_id() == 1:
            barriers[1].wait(0)  # other
            barriers[0].arrive()
        cm.barrier()  # bystanders

    error = caught(kernel, subgroups=4, at=BOTH, says="deadlock")
    first, second, last, declared = (line_of(kernel, each) for each in ("bug", "other", "bystanders", "declared"))
    home = "of workgroup (0, 0, 0)"
    assert error.message.splitlines()[1:] == [
        f"  {first}: subgroup 0 {home}, waiting for phase 0 of mbarrier 0 of those from {declared}, "
        "which has had 0 of 32 arrivals",
        f"  {second}: subgroup 1 {home}, waiting for phase 0 of mbarrier 1 of those from {declared}, "
        "which has had 3 of 32 arrivals",
        f"  {last}: subgroups 2-3 {home}, waiting at a workgroup barrier for subgroups 0-1 {home}",
    ]


@cm.kernel
def take_tickets(counter, tickets):
    tickets[cm.global_id()] = cm.atomic_add(counter, 0, 1)


def tickets_of(seed, **shape):
    tickets = np.zeros(128, np.int32)
    run(take_tickets, np.zeros(1, np.int32), tickets, seed=seed, **shape)
    assert sorted(tickets) == list(range(128))
    return tickets


@pytest.mark.parametrize("shape", [{"grid": 4}, {"subgroups": 4}], ids=str)
def test_the_seed_fixes_and_varies_the_order_of_workgroups_and_subgroups(shape):
    np.testing.assert_array_equal(tickets_of(5, **shape), tickets_of(5, **shape))
    assert len({tuple(tickets_of(seed, **shape)[::32] // 32) for seed in range(8)}) > 2


def test_threads_can_share_a_simulator():
    results = []
    workers = [threading.Thread(target=lambda: results.append(tickets_of(3, subgroups=4))) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    np.testing.assert_array_equal(results, [tickets_of(3, subgroups=4)] * 4)


def test_equal_arguments_give_the_same_device():
    assert cm.device("sim:gfx942") is cm.simulator(cm.target("gfx942").replace(), seed=0)
    assert cm.simulator("gfx942", seed=1) is not cm.simulator("gfx942")
    assert cm.simulator("gfx942", seed=1).name == "sim:gfx942"
    with pytest.raises(cm.InvalidConfigError, match="seed is an integer"):
        cm.simulator("gfx942", seed="one")


@pytest.mark.parametrize("target", ["sm_90a", "apple7", "webgpu"])
def test_kernels_print_on_every_target(target, capsys):
    @cm.kernel
    def kernel(x):
        if cm.local_id() % 31 == 1:
            print("100% {of}", cm.local_id(), x[cm.local_id()] / 8, x.load(0, 2), cm.local_id() > 1)

    run(kernel, numbers(), workgroup=40, target=target)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["100% {of} 1 0.375 [-4, 3] False", "100% {of} 32 0 [-4, 3] True"]
