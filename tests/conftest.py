import gc
import os
import subprocess
from importlib import metadata

import pytest
from hypothesis import HealthCheck, settings
from support import DEVICES, NEEDS_GPU, open_device

settings.register_profile(
    "coopmat", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("coopmat")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Tests neither read the user's settings nor fill the user's cache. The workers of one run share theirs."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COOPMAT_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        # With OpenBLAS's settings, a benchmark refuses to race NumPy.
        for name in ("COOPMAT_DEVICE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """Each device in turn. COOPMAT_TEST_DEVICES, a comma-separated list, chooses others."""
    return open_device(request.param)


@pytest.fixture
def disassemble(tmp_path):
    try:
        files = metadata.files("nvidia-cuda-nvdisasm")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvdisasm is not installed")
    program = next(file.locate() for file in files if file.stem == "nvdisasm")

    def run(binary):
        (tmp_path / "kernel.cubin").write_bytes(binary)
        return subprocess.check_output([program, "-c", tmp_path / "kernel.cubin"], text=True)

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Some devices take seconds to compile each kernel, so tests marked `heavy` meet them only as slow tests."""
    for item in items:
        name = getattr(item, "callspec", None) and item.callspec.params.get("device")
        heavy = item.get_closest_marker("heavy")
        if heavy and name in (heavy.args or ("cpu", "vulkan", "webgpu", "sim:vulkan")):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """PyTorch, JAX and Transformers leave millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def _forbid_skip(report):
    if os.environ.get("COOPMAT_REQUIRE_TOOLS") and report.skipped and NEEDS_GPU not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"only a missing GPU may skip a test here: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
