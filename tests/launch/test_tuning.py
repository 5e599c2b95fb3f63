"""`tune` and `time`. Clocks are played here, or only seen to run; benchmarks judge speed."""

import numpy as np
import pytest
from conformance.harness import Surrounded, check, small

import coopmat as cm
from coopmat import cache
from coopmat.launch import tuning
from coopmat.runtime import Routine

OFFSET = 1


@cm.kernel
def add_in_place(x: cm.View, alias: cm.View, launches: cm.View, step: cm.Const[int], shared: cm.Const[int] = 1):
    """It would stray on data that it had been run on before, and needs `x` and `alias` to stay one array."""
    cm.shared(shared, cm.float32)
    for start in range(cm.global_id(0) * step, x.shape[0], cm.grid_size(0) * step):
        for i in range(start, min(start + step, x.shape[0])):
            x[i] += OFFSET
            alias[i] *= 2
    if cm.workgroup_id(0) == 0:
        x[launches[0] * 1000] += 0
        launches[0] += 1


CONFIGS = [
    {"step": 1, "grid": 1},
    {"step": 2, "grid": 1, "shared": 1 << 28},
    {"step": 4, "grid": 3},
    {"step": 8, "grid": 2},
]


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """A launch of three workgroups is the fastest. It gives a list of the grids that were timed."""
    timed, run = [], Routine.run

    def play(device, work, stream, host_seconds):
        count = len(timed)
        monkeypatch.setattr(
            Routine, "run", lambda self, *rest: timed.append(self._steps[0][2][0][1][0]) or run(self, *rest)
        )
        work()
        monkeypatch.setattr(Routine, "run", run)
        return (len(timed) - count) * (0.01 if timed[-1] == 3 else 0.02)

    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cm.Device, "_clock", play)
    return timed


def test_tuning_writes_nothing_and_skips_what_does_not_fit(device):
    data = small(cm.float32, (21,))
    x, launches = Surrounded(device, data, "misaligned"), cm.zeros(3, "i32", device=device)
    best = add_in_place.tune(x.array, x.array[:], launches, configs=CONFIGS, workgroup=1)
    assert best in CONFIGS and best != CONFIGS[1] and not launches.numpy().any()
    check(x.result(), data)
    add_in_place.launch(x.array, x.array[:], launches, workgroup=1, **best)
    check(x.result(), (data + 1) * 2)


def test_the_fastest_wins_and_is_remembered_until_something_changes(clock, monkeypatch):
    def times(size=21, configs=CONFIGS):
        clock.clear()
        monkeypatch.setattr(tuning, "_traces", cache.Recent(8))  # as in a new process
        x = np.zeros(size, "f4")
        assert add_in_place.tune(x, x, np.zeros(3, "i4"), configs=configs) == CONFIGS[2]
        return set(clock)

    assert times() == {1, 2, 3} and not times()
    assert times(22) and times(configs=CONFIGS[::-1]) and not times()
    monkeypatch.setitem(globals(), "OFFSET", 2)
    assert times() and not times()


@cm.kernel
def sums(x: cm.View, out: cm.View, order, workspace=None):
    total = cm.cast(0, x.dtype)
    for i in order:
        total += x[cm.workgroup_id(0), i]
    out[cm.workgroup_id(0)] = total
    if workspace is not None:
        workspace[0] = order[0]


def test_configurations_may_differ_by_rounding_and_in_their_own_arrays_but_no_more(clock):
    x, forwards = np.random.default_rng(0).standard_normal((40, 8)).astype("f4"), tuple(range(8))
    out = x.sum(1)  # which a grid that is too small would leave looking right
    good = [{"order": each, "grid": 40, "workspace": np.zeros(1, "f4")} for each in (forwards, forwards[::-1])]
    assert sums.tune(x, out, configs=good)["grid"] == 40
    for bad in ({"order": forwards[1:], "grid": 40}, {"order": forwards, "grid": 39}):
        with pytest.raises(cm.InvalidConfigError, match=r"(?s)disagree.* at \[\d+\] of `out`"):
            sums.tune(x, out, configs=[good[0], bad])


@pytest.mark.parametrize(
    ("configs", "error", "says"),
    [
        ([], cm.InvalidConfigError, "one or more dicts"),
        ({"step": 1, "grid": 1}, cm.InvalidConfigError, "one or more dicts"),
        ([{"step": 1}], cm.InvalidConfigError, "needs a `grid`"),
        ([CONFIGS[1]], cm.UnavailableError, "(?s)no configuration.*'shared': 268435456.*shared memory"),
        ([CONFIGS[0], {"step": "one", "grid": 1}], cm.CompileError, "while tuning `add_in_place` with {'step': 'one'"),
    ],
)
def test_a_mistake_is_named(clock, configs, error, says):
    with pytest.raises(error, match=says):
        add_in_place.tune(*[np.zeros(4, "f4")] * 2, np.zeros(1, "i4"), configs=configs)


@pytest.mark.parametrize("kind", ["coopmat", "numpy"])
def test_time_runs_the_function_on_the_devices_clock(device, kind):
    counts, calls = np.zeros(1, "i4"), []
    counts = cm.asarray(counts, device=device) if kind == "coopmat" else counts

    @cm.kernel
    def count(counts):
        counts[0] += 1

    seconds = cm.time(lambda: calls.append(count.launch(counts, grid=1, workgroup=1, device=device)), device=device)
    assert 0 < seconds < 10 and np.asarray(counts) == len(calls) > 5
    with pytest.raises(TypeError, match="takes a function to call"):
        cm.time(None)


def test_time_is_that_of_one_call(monkeypatch):
    calls = []

    def play(device, work, stream, host_seconds):
        calls.clear()
        work()
        return len(calls) * 1e-4

    monkeypatch.setattr(cm.Device, "_clock", play)
    assert cm.time(lambda: calls.append(0), device="cpu") == pytest.approx(1e-4) and len(calls) > 1
