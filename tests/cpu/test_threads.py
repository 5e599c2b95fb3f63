"""The pool of workers, and the settings that choose the device."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coopmat as cm
from coopmat.runtime.cpu import CpuDevice
from coopmat.targets import cpu as targets

# How often a kernel polls before it gives up: several seconds' worth.
PATIENCE = 2**31 - 1


def with_threads(count):
    return CpuDevice(cm.target("cpu").replace(processors=count))


@cm.kernel
def visit(counts: cm.View, repeats):
    """Its run-time loop keeps even a small grid from being run inline. Shared memory must be each worker's own."""
    place, tally = (cm.workgroup_id(2), cm.workgroup_id(1), cm.workgroup_id(0)), cm.shared(8, cm.int32)
    for slot in range(8):
        tally[slot] = 0
    for step in range(repeats):
        tally[(step + place[2]) % 8] += 1
    cm.atomic_add(counts, place, sum(tally[slot] for slot in cm.unroll(8)))


def visits(device, grid, repeats=50):
    counts = np.zeros(grid[::-1], np.int32)
    visit.launch(counts, repeats, grid=grid, device=device)
    return set(counts.flat)


@cm.kernel
def meet(arrived: cm.View, met: cm.View, expected):
    cm.atomic_add(arrived, 0, 1)
    for _ in range(PATIENCE):
        if cm.atomic_add(arrived, 0, 0) >= expected:
            met[cm.workgroup_id()] = 1
            break


def all_meet(threads):
    met = np.zeros(threads, np.int32)
    meet.launch(np.zeros(1, np.int32), met, threads, grid=threads, device=with_threads(threads))
    return met.all()


@pytest.mark.parametrize("threads", [1, 2, 5, 20])
def test_every_workgroup_runs_once(threads):
    device = with_threads(threads)
    for grid in [(1, 1, 1), (2, 1, 1), (1, 1, 7), (3, 5, 7), (1000, 3, 1), (1, 999, 2)]:
        assert visits(device, grid) == {50}


def test_sleeping_workers_all_wake():
    """Eleven is more than the caller wakes itself."""
    for _ in range(2):
        assert all_meet(11)
        time.sleep(0.05)


def test_launches_race_with_workers_that_are_dozing_off():
    device, pauses = with_threads(3), np.random.default_rng(0).uniform(0, 5e-4, 400)
    for pause in pauses:
        assert visits(device, (6, 1, 1), 2000) == {2000}
        time.sleep(pause)


def test_python_runs_while_a_kernel_does():
    arrived, met = np.zeros(1, np.int32), np.zeros(1, np.int32)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(meet.launch, arrived, met, 2, grid=1, device="cpu")
        while not arrived[0] and not running.done():
            time.sleep(0.001)
        arrived[0] = 2
        running.result()
    assert met[0]


def test_callers_may_launch_at_the_same_time():
    device = with_threads(3)
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda number: visits(device, (1 + number % 9, 1, 1), 3000 + number), range(200))
    assert list(results) == [{3000 + number} for number in range(200)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own():
    """It is forked while another thread is in the middle of a launch."""
    arrived, met = np.zeros(1, np.int32), np.zeros(2, np.int32)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(meet.launch, arrived, met, 3, grid=2, device=with_threads(2))
        while arrived[0] < 2 and not running.done():
            time.sleep(0.001)
        if not (child := os.fork()):
            try:
                os._exit(0 if all_meet(3) and visits(with_threads(2), (9, 2, 1)) == {50} else 1)
            finally:
                os._exit(2)
        arrived[0] = 3
    assert met.all()
    assert os.waitpid(child, 0)[1] == 0


def test_large_private_arrays_stay_off_a_small_stack():
    @cm.kernel
    def kernel(out: cm.View, place):
        arrays = [cm.private(16384, cm.int32) for _ in cm.unroll(24)]
        for number, array in enumerate(arrays):
            array[place] = number
        out[0] = sum(array[out[1]] for array in arrays)

    out = np.int32([0, 16000])
    previous = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernel.launch, out, 16000, grid=1, device="cpu").result()
    finally:
        threading.stack_size(previous)
    assert out[0] == sum(range(24))


def test_workers_print_whole_lines_of_any_text(capsys):
    @cm.kernel
    def kernel(repeats):
        for _ in range(repeats):
            print('%n"\\0 größe', cm.workgroup_id() - 1, cm.cast(repeats, cm.uint64) - 2, repeats / 4, repeats > 0)

    kernel.launch(1, grid=40, device=with_threads(3))
    expected = [f'%n"\\0 größe {number - 1} {2**64 - 1} 0.25 True' for number in range(40)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)


def test_an_endless_grid_is_refused():
    with pytest.raises(cm.InvalidConfigError, match="would never finish"):
        visit.launch(np.zeros((1, 1, 1), np.int32), 0, grid=(2**31 - 1,) * 3, device="cpu")


def test_a_process_takes_its_settings_and_exits_with_workers_running(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy, coopmat\n"
        "assert 'llvmlite' not in sys.modules\n"
        "@coopmat.kernel\n"
        "def fill(x):\n"
        "    x[coopmat.workgroup_id()] = 1\n"
        "x = numpy.zeros(10**6)\n"
        "fill.launch(x, grid=x.size, device='cpu')\n"
        "print(coopmat.device('cpu').description, x.sum())\n"
    )
    name = targets.runnable()[-1]
    environment = {**os.environ, "COOPMAT_CPU": name, "COOPMAT_THREADS": "5"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith(f" with {name.upper()}, 5 threads 1000000.0\n")


@pytest.mark.parametrize(
    ("name", "value"),
    [("COOPMAT_THREADS", "0"), ("COOPMAT_THREADS", "many"), ("COOPMAT_THREADS", "9999"), ("COOPMAT_CPU", "mmx")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(cm.InvalidConfigError, match=f"{name}.*{value}"):
        targets.describe("cpu")


def test_the_default_is_a_thread_for_each_allowed_core(monkeypatch):
    monkeypatch.delenv("COOPMAT_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {1, 4, 9}, raising=False)
    assert targets.describe("cpu").processors == 3


def test_code_that_this_processor_cannot_run_gets_no_device():
    for name in targets.INSTRUCTION_SETS.keys() - targets.runnable():
        with pytest.raises(cm.UnavailableError, match=f"cannot run code for {name}"):
            CpuDevice(cm.target(name))
