"""A word with each optional dependency. CI also runs this with the oldest versions that pyproject.toml allows."""

import json

import numpy as np
import pytest
from products import assert_product, random
from support import open_device

import coopmat as cm
from coopmat.codegen.cuda import nvrtc

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", "f16"), ("sm_89", "e4m3"), ("sm_90a", "bf16")])
def test_nvrtc_compiles_a_plan(tmp_path, target, dtype):
    pytest.importorskip("cuda.bindings", reason="the CUDA extra is not installed")
    a = cm.Spec((4096, 4096), dtype)
    (launch,) = json.loads(cm.plan(a, a.mT, target=target).export(tmp_path).read_bytes())["launches"]
    assert (tmp_path / launch["binary"]).read_bytes().startswith(b"\x7fELF")


def test_the_compiler_is_of_the_bindings_version():
    bindings = pytest.importorskip("cuda.bindings", reason="the CUDA extra is not installed")
    assert nvrtc.major_version() == int(bindings.__version__.partition(".")[0])


def test_wgpu_multiplies():
    a, b = random((9, 14), "f32"), random((14, 5), "f32")
    assert_product(cm.matmul(a, b, strategy="naive", device=open_device("webgpu")), a, b)


def test_matplotlib_draws_beside_this_numpy(tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    figure.subplots().bar(["a", "b"], np.arange(2))
    figure.savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
