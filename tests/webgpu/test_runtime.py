"""The device on the `wgpu` package."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conformance.harness import check, random
from support import open_device

import coopmat as cm


@pytest.fixture
def device():
    return open_device("webgpu")


def run_python(program, **environment):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


@cm.kernel
def scale_and_add(source: cm.View, out: cm.View, addend):
    at = cm.global_id(0)
    out.store(at, source.load(at) * 3 + addend)


def test_a_software_adapter_is_marked_and_ranks_after_the_cpu(device):
    assert device.name == "webgpu:0"
    assert device.target.software == ("llvmpipe" in device.description)
    order = cm.devices()
    assert (order.index(device) > order.index(cm.device("cpu"))) == device.target.software


def test_the_trials_pass_on_drivers_known_to_pass_them(device):
    """A failed trial is safe, but costs speed without a word."""
    target = device.target
    if device.description.startswith(("llvmpipe", "NVIDIA")) and device.description.endswith("Vulkan"):
        assert target.subgroup_size == (8 if target.software else 32)
        assert "component_stores" in target.extensions
        assert "f16" in target.extensions or not target.software  # NVIDIA's driver fails that trial
    assert ("f16" in target.extensions) == (cm.float16 in target.conversions)


def test_a_missing_package_says_what_to_install():
    program = """
        import sys
        sys.modules["wgpu"] = None
        import coopmat as cm
        try:
            cm.device("webgpu")
        except cm.UnavailableError as error:
            print(error)
    """
    assert 'pip install ".[webgpu]"' in run_python(program)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the system always has a driver")
def test_a_missing_driver_says_what_to_install_and_nothing_else(device, tmp_path):
    program = """
        import coopmat as cm
        assert not [each for each in cm.devices() if each.name.startswith("webgpu")]
        try:
            cm.device("webgpu")
        except cm.UnavailableError as error:
            print(error)
    """
    absent = str(tmp_path / "absent.json")
    assert "install a Vulkan" in run_python(program, VK_DRIVER_FILES=absent, VK_ICD_FILENAMES=absent)


def test_a_forked_child_is_refused_and_the_parent_exits_cleanly_with_work_in_flight(device):
    program = """
        import os, warnings
        import numpy as np
        import coopmat as cm
        warnings.simplefilter("ignore", DeprecationWarning)
        x = cm.asarray(np.ones((64, 64), np.float32), device="webgpu")
        if not os.fork():
            try:
                x.numpy()
            except cm.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        for _ in range(20):
            cm.matmul(x, x, strategy="naive")
    """
    assert "fork" in run_python(program)


def test_a_buffer_past_the_limit_is_refused_with_the_limit(device):
    limit = device.target.max_buffer_bytes
    with pytest.raises(cm.UnavailableError, match=f"{limit:,}"):
        cm.empty(limit + 1, cm.uint8, device=device)


def test_more_arrays_than_bindings_are_refused(device, monkeypatch):
    @cm.kernel
    def touch(*arrays: cm.View):
        for array in arrays:
            array[0] = 1

    monkeypatch.setitem(device._handle.limits, "max-storage-buffers-per-shader-stage", 8)
    with pytest.raises(cm.UnavailableError, match="uses 9 arrays"):
        touch.launch(*(np.zeros(1, np.int32) for _ in range(9)), grid=1, device=device)


@pytest.mark.parametrize("size", [1, 2, 7, 4099, 8192])
def test_transfers_take_any_length_and_start_and_go_in_pieces(device, size, monkeypatch):
    monkeypatch.setattr("coopmat.runtime.webgpu.queue._TRANSFER_BYTES", 1024)
    data = random(cm.uint8, size)
    array = cm.asarray(data, device=device)
    check(array.numpy(), data)
    check(array[1:].numpy(), data[1:])


def test_one_kernel_takes_arguments_that_are_apart_then_in_one_buffer(device):
    data = np.arange(64, dtype=np.int32)
    first, second = cm.asarray(data, device=device), cm.asarray(data, device=device)
    for source, out in ((first[:32], second[32:]), (first[:32], first[32:]), (first[:32], first[:32])):
        scale_and_add.launch(source, out, 1, grid=1, workgroup=32)
        check(out.numpy(), data[:32] * 3 + 1)


@cm.kernel
def mix_types(floats: cm.View, signed: cm.View, octets: cm.View):
    thread = cm.local_id(0)
    cm.atomic_min(signed, 4, (floats[thread] * -2).astype(cm.int32))
    cm.atomic_add(floats, 5, floats[thread])
    octets[25 + thread] = thread + 1


def test_arguments_of_different_types_share_one_buffer(device):
    data = np.array([1, 5, 3, 2, 0, 0.5, 0, 0], np.float32)
    mix_types.launch(data, data.view(np.int32), data.view(np.uint8), grid=1, workgroup=4, device=device)
    assert (data.view(np.int32)[4], data[5]) == (-10, 11.5)
    check(data.view(np.uint8)[24:], [0, 1, 2, 3, 4, 0, 0, 0])


def test_a_grid_past_65535_runs_in_pieces(device):
    data = cm.asarray(np.arange(70_000, dtype=np.int32), device=device)
    scale_and_add.launch(data, data, 2, grid=70_000, workgroup=1)
    check(data.numpy(), np.arange(70_000) * 3 + 2)


def test_batched_launches_keep_their_order_and_their_scalars(device, monkeypatch):
    monkeypatch.setattr("coopmat.runtime.webgpu.queue._BATCH_SECONDS", 1e9)
    monkeypatch.setattr("coopmat.runtime.webgpu.queue._UNIFORM_BYTES", 1024)
    expected = np.arange(32, dtype=np.int32)
    data = cm.asarray(expected, device=device)
    for addend in range(100):
        scale_and_add.launch(data, data, addend, grid=1, workgroup=32)
        expected = expected * 3 + addend
    check(data.numpy(), expected)


def test_a_batch_keeps_arrays_that_the_program_has_dropped(device, monkeypatch):
    monkeypatch.setattr("coopmat.runtime.webgpu.queue._BATCH_SECONDS", 1e9)
    data = cm.asarray(np.arange(32, dtype=np.int32), device=device)
    for _ in range(5):
        source, data = data, cm.empty(32, cm.int32, device=device)
        scale_and_add.launch(source, data, 0, grid=1, workgroup=32)
    check(data.numpy(), np.arange(32) * 3**5)


def test_a_refusal_by_wgpu_is_a_device_error_and_the_device_lives_on(device):
    with pytest.raises(cm.DeviceError, match="could not allocate"):
        device._allocate(device._handle.limits["max-buffer-size"] + 16 & -16, 0)
    check(cm.zeros(4, cm.int32, device=device).numpy(), 0)


def test_threads_share_the_device(device):
    def work(number):
        for size in range(2, 20):
            data, out = random(cm.int32, size, number), np.zeros(size, np.int32)
            scale_and_add.launch(data, out, number, grid=1, workgroup=32, device=device)
            check(out, data * 3 + number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_timestamps_count_the_device_and_not_the_host(device):
    data = cm.zeros(1 << 16, cm.int32, device=device)
    waited = []

    def work(stream):
        for _ in range(2):
            scale_and_add.launch(data, data, 1, grid=1 << 11, workgroup=32)
            start = time.perf_counter()
            time.sleep(0.02)
            waited.append(time.perf_counter() - start)

    start = time.perf_counter()
    seconds = device._time(work)
    assert 0 < seconds < time.perf_counter() - start - sum(waited)
    check(data.numpy(), 4)
    assert device._time(lambda stream: None) == 0
