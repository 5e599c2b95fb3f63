"""The cache on disk: what it spares a new process, and that nothing which happens to it does more than cost time."""

import errno
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from products import assert_product, random

import coopmat as cm
from coopmat import cache
from coopmat.launch import specialization

PRODUCT = "a = numpy.ones((3, 3), 'f4'); print(coopmat.matmul(a, a, strategy='naive').sum())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path / "cache"))
    # Or else editing the source while the tests run would turn the cache off.
    monkeypatch.setattr(cache, "_own_source", lambda: ([], "a version"))
    return tmp_path / "cache"


@pytest.fixture
def restart(monkeypatch):
    """Forgets what is in memory, as a new process would have. It gives a list of the kernels traced from then on."""
    trace = specialization.Specialization.trace

    def forget():
        traced = []
        monkeypatch.setattr(specialization, "_programs", cache.Recent(8))
        monkeypatch.setattr(specialization.Specialization, "trace", lambda *given: traced.append(0) or trace(*given))
        cm.launch.repeats._repeats.clear()
        return traced

    return forget


def start(program, **environment):
    command = [sys.executable, "-c", f"import numpy, coopmat\n{program}"]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate(timeout=120)[0].strip()


def multiply(device, **options):
    a, b = random((9, 32), "f16"), random((32, 8), "f16")
    assert_product(
        cm.matmul(a, b, device=device, strategy="auto" if "cuda" in device.name else "naive", **options), a, b
    )


def test_a_warm_start_traces_nothing_and_a_damaged_one_only_costs_time(device, folder, restart):
    kept = not device.name.startswith("sim")
    for damage in (None, lambda data: data[:-1], lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:]):
        for entry in folder.glob("*"):
            entry.write_bytes(damage(entry.read_bytes()))
        for warm in (False, True):
            traced = restart()
            multiply(device)
            assert bool(traced) != (warm and kept)


def test_a_kernel_from_the_disk_is_traced_if_its_arguments_come_to_overlap(device, folder, restart):
    for expected in (False, True):
        restart()
        a = cm.asarray(np.ones((4, 4), "f4"), device=device)
        c = cm.asarray(np.ones((4, 4), "f4"), device=device)
        out = c if expected else cm.empty((4, 4), device=device)
        assert (cm.matmul(a, a, c, out=out, strategy="naive").numpy() == 5).all()


def test_a_users_epilogue_is_never_taken_from_the_disk(folder, restart):
    a = np.ones((1, 1), "f4")
    for factor in (2, 3):
        restart()
        disguised = functools.wraps(cm.relu)(lambda y, factor=factor: y * factor)
        assert cm.matmul(a, a, epilogue=disguised, strategy="naive") == factor


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "vulkan", "cpu"])
def test_every_library_kernel_has_a_key_of_its_own(target):
    keys, weights = {}, [cm.Spec((512, 512), each).mT for each in ("f16", cm.QuantScheme("q4s", block=128))]
    for b in weights:
        for rows in (1, 300):
            for strategy in ("auto", *cm.strategies()[:: 1 if target == "cpu" else 3]):
                try:
                    plan = cm.plan(cm.Spec((rows, 512), "f16"), b, strategy=strategy, target=target, epilogue=cm.gelu)
                except cm.CoopmatError:
                    continue
                keys |= {each.key: each.key.on_disk(cm.target(target)) for each in plan._sequence.specializations}
    smaller = (
        cm.target(target).replace(max_shared_bytes=1024),
        cm.target(target).replace(hardware_mma=cm.target("gfx942").mma[:1]),
    )
    keys |= {each: next(iter(keys)).on_disk(each) for each in smaller}
    assert len(set(keys.values())) == len(keys) > 4 and not any("0x" in key for key in keys.values())


def test_edited_source_never_runs_its_old_code(folder, tmp_path):
    """Nor does a process that is running old code store it as the new source's."""
    copy = Path(shutil.copytree(Path(cm.__file__).parent, tmp_path / "source" / "coopmat"))
    file, path = copy / "library" / "gemm" / "algorithm.py", str(copy.parent)
    edited = file.read_text().replace("Output(out, alpha, beta", "Output(out, alpha * 2, beta")
    assert output(start(PRODUCT, PYTHONPATH=path)) == "27.0"
    edit = f"open({str(file)!r}, 'w').write({edited!r})"
    traced_first = f"coopmat.matmul(a := numpy.ones((3, 3), 'f4'), a, strategy='naive', device='sim:sm_80')\n{edit}\n"
    assert output(start(traced_first + PRODUCT, PYTHONPATH=path)) == "27.0"
    assert output(start(PRODUCT, PYTHONPATH=path)) == "54.0"


def test_two_processes_fill_one_cold_cache(folder):
    assert list(map(output, [start(PRODUCT) for _ in range(2)])) == ["27.0"] * 2
    assert {each.suffix for each in folder.iterdir()} == {cache.SUFFIX}
    assert output(start("coopmat.matmul; coopmat.lang.trace.tracing.Trace = None\n" + PRODUCT)) == "27.0"


def test_a_process_that_is_killed_while_writing_leaves_nothing_for_good(folder):
    killed = start("import os; os.replace = lambda *_: os.kill(os.getpid(), 9); coopmat.cache.write(b'lost', 'key')")
    assert (output(killed), killed.returncode) == ("", -signal.SIGKILL)
    (draft,) = folder.iterdir()
    assert cache.remembered(lambda: b"made", "key") == b"made" and draft.exists()  # its writer might be alive
    os.utime(draft, (0, 0))
    cache._sweep.cache_clear()
    cache.write(b"more", "another key")
    assert [each.suffix for each in folder.iterdir()] == [cache.SUFFIX] * 2


def test_a_full_disk_only_costs_time(folder, restart):
    restart()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        multiply(cm.device("cpu"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


def test_a_read_only_folder_is_still_read(folder, restart, monkeypatch):
    """Permissions do not bind root, so the system's refusal is played here."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    restart()
    multiply(cm.device("cpu"))
    for name in ("mkdir", "write_bytes", "replace", "unlink"):
        monkeypatch.setattr(Path, name, refuse)
    traced = restart()
    multiply(cm.device("cpu"))
    assert not traced
    multiply(cm.device("cpu"), out_dtype="f32")
    assert traced
