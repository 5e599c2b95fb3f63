"""Atomics that release and acquire order other accesses, and no others do."""

import numpy as np
import pytest
from simulator.planted import SEEDS, run

import coopmat as cm


@cm.kernel
def hand_over(bug, data: cm.View, flag: cm.View, out: cm.View):
    """The first subgroup of the grid passes data to the last, in whichever workgroup that is."""
    if cm.global_id(0) < 32:
        data[cm.lane_id()] = cm.lane_id()
        if bug != "no barrier before":
            cm.barrier("subgroup")
        if cm.lane_id() == 0:
            cm.atomic_exchange(flag, 0, 1, order="acquire" if bug == "no release" else "release")
    elif cm.global_id(0) >= cm.grid_size(0) * cm.workgroup_size() - 32:
        if cm.lane_id() == 0:
            while cm.atomic_add(flag, 0, 0, order="relaxed" if bug == "no acquire" else "acquire") == 0:
                pass
        if bug != "no barrier after":
            cm.barrier("subgroup")
        out[cm.lane_id()] = data[31 - cm.lane_id()]


@pytest.mark.parametrize("shape", [{"grid": 1, "subgroups": 2}, {"grid": 2}, {"grid": "resident"}], ids=str)
@pytest.mark.parametrize("bug", ["no release", "no acquire", "no barrier before", "no barrier after"])
def test_each_link_of_the_chain_is_needed(bug, shape):
    for seed in SEEDS:
        data, flag, out = np.zeros(32, "i4"), np.zeros(1, "i4"), np.zeros(32, "i4")
        with pytest.raises(cm.SimulationError, match=r"race: .*`data"):
            run(hand_over, bug, data, flag, out, seed=seed, **shape)
        data[:] = flag[:] = out[:] = 0
        run(hand_over, None, data, flag, out, seed=seed, **shape)
        assert out.tolist() == list(range(32))[::-1]


@cm.kernel
def under_a_lock(bug, lock: cm.View, total: cm.View):
    if cm.lane_id() == 0:
        while cm.atomic_compare_exchange(lock, 0, 0, 1, order="acquire") != 0:
            pass
        seen = total[0]
        if bug:
            cm.atomic_exchange(lock, 0, 0, order="release")
        total[0] = seen + 1
        if not bug:
            cm.atomic_exchange(lock, 0, 0, order="release")


@pytest.mark.parametrize("shape", [{"grid": 1, "subgroups": 4}, {"grid": 6, "subgroups": 2}], ids=str)
def test_a_lock_covers_only_what_comes_before_its_release(shape):
    with pytest.raises(cm.SimulationError, match="race"):
        run(under_a_lock, True, np.zeros(1, "i4"), np.zeros(1, "i4"), **shape)
    run(under_a_lock, False, np.zeros(1, "i4"), total := np.zeros(1, "i4"), **shape)
    assert total == shape["grid"] * shape["subgroups"]


@cm.kernel
def relay(bug, tickets: cm.View, flags: cm.View, data: cm.View):
    """Each hears only from the one before it, yet the last may overwrite what all the others read."""
    turn = cm.atomic_add(tickets, 0, 1)
    if turn > 0 and (not bug or turn != 2):
        cm.atomic_or(flags, turn - 1, 0, order="acquire")
    if turn < cm.grid_size(0) - 1:
        data[1 + turn] = data[0]
    else:
        data[0] = -1
    cm.atomic_or(flags, turn, 1, order="release")


def test_order_passes_along_a_chain_and_covers_every_earlier_read():
    def arrays():
        return np.zeros(2, "i4"), np.zeros(5, "i4"), np.arange(5, dtype="i4")

    run(relay, False, *arrays(), grid=5, workgroup=1)
    with pytest.raises(cm.SimulationError, match=r"race: .* writes `data\[0\]`, which .* read at .*order=\"release\""):
        run(relay, True, *arrays(), grid=5, workgroup=1)


@cm.kernel
def meet(arrived: cm.View):
    cm.atomic_add(arrived, 0, 1, order="release")
    while cm.atomic_add(arrived, 0, 0, order="acquire") < cm.grid_size(0):
        pass


def test_only_a_resident_grid_can_wait_for_all_of_itself():
    run(meet, np.zeros(1, "i4"), grid="resident", workgroup=1)
    with pytest.raises(cm.SimulationError, match=r"(?s)deadlock.*no running workgroup"):
        run(meet, np.zeros(1, "i4"), grid=4, workgroup=1)
