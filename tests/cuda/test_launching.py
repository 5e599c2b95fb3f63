"""What the CUDA runtime asks of the driver, where there is none."""

import contextlib
import gc
import struct
from concurrent.futures import ThreadPoolExecutor

import interrupts
import numpy as np
import pytest
from cuda_fake import OK, Driver, api
from launch.test_options import count_visits

import coopmat as cm
from coopmat import cache
from coopmat.api import call
from coopmat.codegen.cuda import nvrtc
from coopmat.launch import repeats
from coopmat.runtime.cuda.device import CudaDevice


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


@pytest.fixture
def gpu(driver):
    yield (device := CudaDevice(0, "sm_90a"))
    device._context.usable = False  # so that nothing of it is ever handed to a real driver


@pytest.fixture
def long_ways(monkeypatch):
    """Grows by one for each call that is checked and planned."""
    made, make = [], call.Call.__init__
    monkeypatch.setattr(call.Call, "__init__", lambda *given, **named: made.append(make(*given, **named)))
    return made


def matrices(gpu, count=3):
    return [cm.empty((256, 256), "bf16", device=gpu) for _ in range(count)]


def mentions(launch, array):
    return struct.pack("Q", array._tensor.address) in launch.parameters


def test_a_repeated_call_launches_what_the_long_way_would(driver, gpu, long_ways):
    """Its tensor maps hold addresses, so they must follow the arrays."""
    sets = [matrices(gpu), matrices(gpu)]
    sets.append([sets[0][1], sets[1][0], sets[0][0]])
    for a, b, out in sets:
        repeats._repeats.clear()
        cm.matmul(a, b, out=out)
        assert all(mentions(driver.launches[-1], each) for each in (a, b, out))
    expected, driver.log = driver.launches, []
    for a, b, out in sets * 2:
        cm.matmul(a, b, out=out)
    assert driver.launches == expected * 2 and len(set(expected)) == len(long_ways) == 3


def test_at_new_addresses_no_map_is_encoded_and_only_those_that_moved_are_changed(driver, gpu, monkeypatch):
    driver.needs_context, (a, b, out, *others) = True, matrices(gpu, 6)
    for _ in range(2):
        cm.matmul(a, b, out=out)
    moved, replace = [], driver.cuTensorMapReplaceAddress
    monkeypatch.setattr(api, "cuTensorMapEncodeTiled", None)
    monkeypatch.setattr(api, "cuTensorMapReplaceAddress", lambda map, at: moved.append(at) or replace(map, at))
    for other in others:
        cm.matmul(other, b, out=out)
        assert mentions(driver.launches[-1], other) and not mentions(driver.launches[-1], a)
    assert set(moved) == {each._tensor.address for each in others} and driver.context == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_call_leaves_no_stale_address_for_the_next(driver, gpu):
    first, second = matrices(gpu), matrices(gpu)

    def work(arrays=second):
        cm.matmul(*arrays[:2], out=arrays[2])

    for arrays in (second, second, first):
        work(arrays)
    for number in range(1, interrupts.at_step(work, 0)):
        work(first)
        with contextlib.suppress(KeyboardInterrupt):
            interrupts.at_step(work, number)
        work()
        assert driver.launches[-1] == driver.launches[0]


def test_a_launch_finds_its_context_and_leaves_the_callers(driver, gpu):
    driver.needs_context, (a, b, out) = True, matrices(gpu)
    for _ in range(3):
        cm.matmul(a, b, out=out)
    assert (len(driver.launches), driver.context) == (3, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_step_leaves_the_callers_context(driver, gpu):
    """On a machine with several GPUs, that context is PyTorch's current device."""

    def work():
        cm.matmul(a, b, strategy=cm.Strategy("multistage", splits=2))
        cm.asarray(np.ones(4, np.float32), device=gpu)

    driver.needs_context, driver.context, (a, b) = True, 77, matrices(gpu, 2)
    work()
    steps = interrupts.at_step(work, 0)
    for number in range(1, steps):
        with contextlib.suppress(KeyboardInterrupt):
            interrupts.at_step(work, number)
        assert driver.context == 77
    assert steps > 50


def test_a_repeated_call_waits_for_the_stream_that_last_used_an_array(driver, gpu):
    a, b, out = matrices(gpu)
    for stream in (0, 0, 7, 0, 7):
        gpu._timing.stream, driver.log = stream, []
        cm.matmul(a, b, out=out)
    assert driver.log == [("record", 0), ("wait", 7)] * 3 + [driver.launches[0]._replace(stream=7)]
    del a
    assert driver.log[-1] == ("free", 7)


@pytest.mark.parametrize("is_same_thread", [True, False])
def test_one_threads_own_stream_is_not_taken_for_anothers(driver, gpu, is_same_thread):
    """Each thread calls its own stream 2. The default stream waits for them all."""
    held = [gpu._reserve(16, 2), gpu._reserve(16, 2)]

    def use_one_and_drop_both():
        gpu._claim(2, held[:1])
        held.pop()
        held.pop()

    if is_same_thread:
        use_one_and_drop_both()
        assert driver.log == [("free", 2), ("free", 2)]
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(use_one_and_drop_both).result()
        assert driver.log == [("record", 0), ("wait", 2), ("free", 0), ("free", 2)]


@pytest.mark.parametrize("reuses", [False, True])
def test_a_repeated_call_holds_no_operand_and_one_workspace(driver, gpu, long_ways, reuses):
    driver.reuses, (a, b) = reuses, matrices(gpu, 2)
    for _ in range(4):
        result = cm.matmul(a, b, strategy=cm.Strategy("multistage", splits=2))
        assert mentions(driver.launches[-1], result) and len(driver.live) <= 4
    del a, b, result
    assert list(driver.live.values()) == [16 << 20] and len(long_ways) == 1


def test_scratch_is_shared_with_no_other_stream_thread_or_graph(driver, gpu, monkeypatch):
    plan = cm.plan(*(arrays := matrices(gpu))[:2], strategy=cm.Strategy("multistage", splits=2))

    def launch_on(stream):
        gpu._timing.stream = stream
        plan(*arrays[:2], out=arrays[2])
        return driver.launches[-1].parameters

    seen = [launch_on(stream) for stream in (0, 0, 0, 7, 7)]
    assert seen[1] == seen[2] != seen[3] == seen[4]
    driver.capturing[7] = 1
    captured = launch_on(7)
    del driver.capturing[7]
    assert captured not in seen and launch_on(7) == seen[4]
    monkeypatch.setattr(gpu, "_hand_back", lambda memory: seen.append(memory))  # as if each call were still under way
    assert launch_on(7) != launch_on(7)


def test_a_graph_keeps_its_arrays_until_it_ends(driver, gpu):
    a, b, out = matrices(gpu)
    gpu._timing.stream = 7
    for _ in range(2):
        cm.matmul(a, b, out=out)
    driver.capturing[7] = 1
    cm.matmul(a, b, out=out)
    del a, b, out, driver.capturing[7]
    gc.collect()
    gpu.synchronize()
    assert len(driver.live) == 3
    driver.end_graph(1)
    gpu.synchronize()
    assert not driver.live


def test_nothing_is_freed_into_another_graph(driver, gpu):
    gpu._timing.stream = 7
    outside = gpu._reserve(16, 7)
    driver.capturing[7] = 1
    inside = gpu._reserve(16, 7)
    driver.capturing[7] = 2
    del outside, inside
    assert len(driver.live) == 2
    del driver.capturing[7]
    gpu.synchronize()
    assert len(driver.live) == 1  # the first graph's own


def test_a_repeated_call_that_runs_out_of_memory_says_so(driver, gpu):
    a, b = matrices(gpu, 2)
    cm.matmul(a, b)
    driver.room = 0
    with pytest.raises(cm.DeviceError, match=r"cuda:0 cannot allocate 131,072 bytes"):
        cm.matmul(a, b)
    driver.room = 1 << 30
    result = cm.matmul(a, b)
    assert mentions(driver.launches[1], result)


def test_the_compiler_is_known_without_loading_it_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))
    (other := tmp_path / "libnvrtc.so").write_text("old")
    installed = nvrtc.identity()
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "_library", None)
        assert nvrtc.identity() == installed
        patch.setattr(cache, "read", lambda *_: bytes(other))
        before = nvrtc.identity()
        other.write_text("newer")
        assert len({installed, before, nvrtc.identity()}) == 3
    other.unlink()
    monkeypatch.setattr(cache, "read", lambda *_: bytes(other))
    assert nvrtc.identity() == installed


@pytest.mark.parametrize(("cluster", "expected"), [(1, 5 * 132), (2, 2 * 61)])
def test_a_resident_grid_is_what_the_driver_counts(driver, gpu, monkeypatch, cluster, expected):
    monkeypatch.setattr(api, "cuOccupancyMaxActiveBlocksPerMultiprocessor", lambda _, threads, __: (OK, 320 // threads))
    monkeypatch.setattr(api, "cuOccupancyMaxActiveClusters", lambda _, config: (OK, 61))
    count_visits.launch(*[cm.empty(9, "i32", device=gpu)] * 2, grid="resident", workgroup=64, cluster=cluster)
    assert driver.launches[0].grid == (expected, 1, 1)


def test_a_resident_grid_has_room_for_its_tensor_memory(driver, gpu, monkeypatch):
    monkeypatch.setattr(api, "cuOccupancyMaxActiveBlocksPerMultiprocessor", lambda *_: (OK, 5))
    monkeypatch.setattr(cm.ir.Kernel, "tensor_columns", 256)
    monkeypatch.setattr(cm.cache, "read", lambda *_: None)
    monkeypatch.setattr(cm.cache, "write", lambda *_: None)
    count_visits.launch(*[cm.empty(9, "i32", device=gpu)] * 2, grid="resident", workgroup=96)
    assert driver.launches[0].grid == (2 * 132, 1, 1)


def test_timing_puts_the_calls_between_two_events_behind_some_ballast(driver, gpu, monkeypatch):
    monkeypatch.setattr(api, "cuMemsetD8Async", lambda *_: (OK, driver.log.append(("fill", 0))))
    monkeypatch.setattr(api, "cuEventSynchronize", lambda _: (OK,))
    monkeypatch.setattr(api, "cuEventElapsedTime", lambda *_: (OK, 4.0))
    arrays = [cm.empty(9, "i32", device=gpu)] * 2
    assert cm.time(lambda: count_visits.launch(*arrays, grid=1), device=gpu) == 0.004
    kinds = ["launch" if each in driver.launches else each[0] for each in driver.log]
    assert kinds[-5:] == ["fill", "record", "launch", "record", "free"]


def test_a_recording_is_captured_once_and_replayed_as_a_graph(driver, gpu, monkeypatch):
    for name in ("cuStreamCreate", "cuStreamEndCapture", "cuGraphInstantiate"):
        monkeypatch.setattr(api, name, lambda *_: (OK, 77))
    for name in ("cuStreamBeginCapture", "cuGraphDestroy", "cuGraphLaunch", "cuGraphExecDestroy"):
        monkeypatch.setattr(api, name, lambda *_, name=name: (OK, driver.log.append((name,))))
    a, b = matrices(gpu, 2)
    with cm.record(gpu) as step:
        for _ in range(2):
            cm.matmul(a, b, strategy=cm.Strategy("multistage", splits=2))
        assert not driver.launches
    assert [each.stream for each in driver.launches] == [77] * 4
    del a, b, driver.log[:]
    gc.collect()
    step.replay()
    assert driver.log == [("cuGraphLaunch",)] and len(driver.live) == 5  # two operands, two results and one scratch
    del step
    gc.collect()
    assert ("cuGraphExecDestroy",) in driver.log and not driver.live
