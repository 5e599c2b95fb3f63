"""The benchmark of overhead runs, and checks what it times."""

import pytest

import coopmat as cm
from coopmat.bench import overhead


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    for name in ("_CALLS", "_ROUNDS", "_PROCESSES"):
        monkeypatch.setattr(overhead, name, 1)


@pytest.mark.parametrize("trial", [each for each in overhead.trials() if "cold" not in str(each)], ids=str)
def test_a_trial_runs_on_the_cpu(trial):
    result = trial.measure(cm.device("cpu"))
    assert result.case == str(trial) and min(result.seconds, result.peer_seconds) > 0


def test_a_result_that_goes_wrong_only_when_repeated_is_caught(monkeypatch):
    monkeypatch.setattr(cm.launch.repeats.Repeat, "run", lambda *_: True)
    with pytest.raises(cm.DeviceError, match="wrong result"):
        overhead.Repeated("plan", overhead.Bench.planned, (2, 8, 128)).measure(cm.device("cpu"))
