"""A short tour that CI also takes on Windows, on AArch64 and with the oldest dependencies. Each kernel counts."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from files.kit import assert_same, random_blocks, write_gguf
from products import assert_product, random

import coopmat as cm
from coopmat.runtime.cpu import CpuDevice

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cpu():
    return CpuDevice(cm.target("cpu").replace(processors=3))


def test_the_expected_instructions_are_found():
    """An emulator's core is known, so CI says what it must have."""
    assert set(os.environ.get("COOPMAT_EXPECT_EXTENSIONS", "").split()) <= cm.target("cpu").extensions
    assert cm.device("cpu").target.processors >= 1


@pytest.mark.parametrize(
    ("left", "right", "result"), [("f32", "f32", "f32"), ("bf16", "bf16", "f32"), ("i8", "u8", "i32")]
)
def test_dense_products(cpu, left, right, result):
    a, b = random((71, 1101), left), random((1101, 53), right)
    plan = cm.plan(a, b, out_dtype=result, device=cpu)
    assert_product(plan(a, b), a, b)
    assert_product(plan(a[:9, :6], b[:6, :14]), a[:9, :6], b[:6, :14])


def test_a_vector_times_quantized_weights_with_an_epilogue(cpu):
    x, weights = random((1, 256), "f32"), cm.quantize(random((40, 256), "f32"), "q4_0", device="cpu")
    result = cm.matmul(x, weights.mT, epilogue=lambda y: cm.tanh(y / 16), device="cpu")
    assert_product(result, x, weights.numpy().T, finish=lambda y: np.tanh(y / 16), factor_epsilon=cm.float32.epsilon)


@cm.kernel
def mix(values: cm.View, out: cm.View, total: cm.View, turns):
    """It needs the C library, a large stack frame, barriers and atomics."""
    thread, staged, scratch = cm.local_id(0), cm.shared(8, cm.float32), cm.private(4096, cm.float32)
    for turn in range(turns):
        scratch[turn] = cm.sin(values[cm.global_id(0)]) ** 2.0
    staged[thread] = scratch[turns - 1].astype(cm.float16)
    cm.barrier()
    out[cm.global_id(0)] = staged[7 - thread]
    cm.atomic_add(total, 0, 1)


def test_a_kernel_runs_on_workers_and_from_several_threads(cpu):
    def work(seed):
        values, out, total = random((512,), "f32", seed), np.zeros(512, "f4"), np.zeros(1, "i4")
        mix.launch(values, out, total, 20, grid=64, workgroup=8, device=cpu)
        expected = (np.sin(values.astype("f8")) ** 2).reshape(-1, 8)[:, ::-1].ravel()
        np.testing.assert_allclose(out, expected, rtol=cm.float16.epsilon, atol=2.0**-24)
        return total[0]

    work(0)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(work, range(12))) == {512}


def test_constants_may_lie_far_from_the_code_on_windows():
    """Whether they do is up to chance, so the code is read: it must hold no address relative to itself."""
    arguments = cm.Spec(8, "f32"), cm.Spec(8, "f32"), cm.Spec(1, "i32"), 1
    assembly = mix.compile(*arguments, workgroup=8, target="cpu").assembly
    assert "sin" in assembly and not (sys.platform == "win32" and ("(%rip)" in assembly or ".seh_" in assembly))


def test_the_simulator_names_the_line_of_a_stray_access():
    with pytest.raises(cm.SimulationError, match=r"test_anywhere\.py:\d+"):
        mix.launch(*[np.zeros(7, "f4") for _ in range(2)], np.zeros(1, "i4"), 1, grid=1, workgroup=8, device="sim:cpu")


def test_a_file_can_be_saved_over_while_it_is_open(tmp_path):
    path, first = tmp_path / "größe 权重.safetensors", random((5, 64), "bf16")
    cm.save(path, {"w": first, "q": (quantized := cm.quantize(first, "q8_0", device="cpu"))})
    old = cm.load(path, device="cpu")
    cm.save(path, {"w": -first})
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(old.get, ["w"] * 20):
            assert_same(found, first)
    assert_same(old["q"], quantized.numpy())
    assert_same(cm.load(path, device="cpu")["w"], -first)
    del old
    assert os.listdir(tmp_path) == [path.name]


def test_a_gguf_file_opens_and_can_be_replaced(tmp_path):
    blocks = random_blocks("Q4_K", (3, 256))
    loaded = cm.load(path := write_gguf(tmp_path / "model.gguf", {"w": blocks}), device="cpu")
    cm.save(other := tmp_path / "model.safetensors", loaded)
    cm.files.disk.write_file(path, lambda file: file.write(b"gone"))
    for each in (loaded, cm.load(other, device="cpu")):
        assert_same(each["w"], gguf.dequantize(*blocks))


def run(*arguments, folder):
    """Through a pipe that has only Windows' western code page."""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    if "PYTHONPATH" in environment:
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep)))
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode("cp1252", "replace")
    return result.stdout.decode("cp1252")


def test_the_command_line(tmp_path):
    def coopmat(line):
        return run("-m", "coopmat", *line.split(), folder=tmp_path)

    x, weights = random((1, 256), "f32"), random((40, 256), "f32")
    np.save(tmp_path / "x.npy", x)
    cm.save(tmp_path / "in.safetensors", {"w.weight": weights})
    assert "quantize" in coopmat("--help")
    assert "f16 × f16 -> f32" in coopmat("devices cpu")
    coopmat("quantize in.safetensors out.safetensors --scheme q4_0")
    assert "plan" in coopmat("matmul x.npy out.safetensors --transpose-b -o y.npy --device cpu")
    quantized = cm.load(tmp_path / "out.safetensors", device="cpu")["w.weight"].numpy()
    assert_product(np.load(tmp_path / "y.npy"), x, quantized.T, factor_epsilon=cm.float32.epsilon)


def test_plans_and_configurations_print_in_any_western_code_page():
    a = cm.Spec((300, 515), "f16")
    for name in ("cpu", "sm_90a", "vulkan"):
        texts = [cm.plan(a, a.mT, target=name), *cm.target(name).mma]
        assert all(f"{each} {each!r}".encode("cp1252") for each in texts)
