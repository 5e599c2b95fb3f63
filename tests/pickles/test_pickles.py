"""What an earlier release pickled still opens and works, and today's pickles hold nothing that is likely to move."""

import copy
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pickles import samples
from pickles.samples import BIAS, A, B

import coopmat as cm

with zipfile.ZipFile(Path(__file__).with_name("version_1.zip")) as archive:
    OLD = {name: archive.read(name) for name in archive.namelist()}
PRODUCT = A.astype("f4") @ B.astype("f4")


def old(name):
    return pickle.loads(OLD[name])


def named(kind):
    return [name.removeprefix(f"{kind} ") for name in OLD if name.startswith(f"{kind} ")]


def modules_in(data):
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return found


@pytest.mark.parametrize("name", named("plan"))
def test_an_old_plan_is_the_same_as_a_new_one_and_runs(name, tmp_path):
    plan, (operands, options) = old(f"plan {name}"), samples.plans()[name]
    fresh = cm.plan(*operands, **options | {"strategy": plan.strategy})
    assert (plan.strategy, plan.scratch_bytes) == (fresh.strategy, fresh.scratch_bytes)
    assert str(plan).splitlines()[2:] == str(fresh).splitlines()[2:]
    if "target" in options:
        if name == "for webgpu":
            assert json.loads(plan.export(tmp_path).read_text())["launches"]
        return
    a, b = (np.asarray(each.numpy() if hasattr(each, "numpy") else each, "f4") for each in operands[:2])
    expected = 0.5 * PRODUCT + 2 * BIAS if name == "addend" else a @ b
    np.testing.assert_allclose(plan(*operands), expected, rtol=2**-9, atol=2**-11 * abs(expected).max())


def test_an_old_plan_opens_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer))); import coopmat; coopmat.matmul.__call__"
    done = subprocess.run([sys.executable, "-c", code], input=OLD["plan dense"], capture_output=True)
    assert done.stdout.startswith(b"<coopmat plan packed") and not done.returncode, done.stderr.decode()


@pytest.mark.parametrize("scheme", named("weights"))
def test_old_weights_keep_their_values(scheme):
    weights, first_rows = old(f"weights {scheme}")
    np.testing.assert_array_equal(weights.numpy()[:2], first_rows)
    assert weights.scheme == samples.weights(scheme).scheme
    if scheme == "q4_k":  # whose format has the most parts
        vector = A[0].astype("f4")
        np.testing.assert_allclose(cm.matmul(weights, vector)[:2], first_rows @ vector, rtol=1e-4)


@pytest.mark.parametrize("target", named("compiled"))
def test_an_old_compiled_kernel_keeps_its_code(target, tmp_path):
    compiled, source, metadata = old(f"compiled {target}")
    assert compiled.source == source and compiled.metadata == metadata
    assert "Atomic" in compiled.ir
    assert compiled.assembly and compiled.report.threads == cm.target(target).subgroup_size
    assert json.loads(compiled.export(tmp_path).read_text())["launches"]


def test_old_names_are_the_same_objects():
    assert {name: each for name, each in old("names").items() if each != getattr(cm, name)} == {}


def test_other_old_objects_equal_new_ones():
    assert old("strategy") == cm.Strategy("multistage/async_strided/mma", block=(64, 64, 32), stages=3)
    for target in old("targets"):
        fresh = cm.target(target.name)  # whose private fields, which only refine estimates, may be newer
        assert all(getattr(target, name) == getattr(fresh, name) for name in vars(target) if name[0] != "_")
    assert old("fragment type") == cm.target("sm_80").find_mma("f16").acc
    assert (old("spec").shape, old("spec").dtype) == ((4, 3), cm.bfloat16)
    np.testing.assert_array_equal(old("array").numpy(), A[:3])
    np.testing.assert_array_equal(old("blocks").numpy(), B)
    np.testing.assert_array_equal(old("parts").codes, samples.weights("q8s").parts().codes)


@pytest.mark.parametrize("fast_math", [None, False, True])
def test_a_kernel_launches_after_unpickling(fast_math):
    data = OLD["kernel"] if fast_math is None else pickle.dumps(cm.kernel(samples.scale, fast_math=fast_math))
    kernel, x = pickle.loads(data), np.arange(4, dtype="f4")
    kernel.launch(x, 3, grid=1, workgroup=4, device="cpu")
    assert x.tolist() == [0, 3, 6, 9] and kernel._definition.fast_math == bool(fast_math)


def test_a_target_with_block_scaled_products_survives_pickling():
    assert pickle.loads(pickle.dumps(cm.target("sm_120a"))) == cm.target("sm_120a")


def shifted(total, bias):
    return cm.gelu(total) + bias


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_plan_that_has_run_and_has_an_epilogue_can_be_copied(duplicate):
    plan = cm.plan(A, B, epilogue=shifted, epilogue_args=(BIAS,), strategy="naive", device="cpu")
    results = [plan(A, B, epilogue_args=(BIAS,)) for _ in range(3)]
    other = duplicate(plan)
    assert str(other) == str(plan)
    np.testing.assert_array_equal(other(A, B, epilogue_args=(BIAS,)), results[0])


def test_a_plans_pickle_names_no_part_of_a_kernel():
    """A module that is added here must stay importable for ever; see `coopmat.moved`."""
    plan = cm.plan(A, samples.weights("q4_0").mT, target="sm_90a", epilogue=cm.gelu)
    assert {name.removeprefix("coopmat.") for name in modules_in(pickle.dumps(plan))} == {
        *("api.products", "dtypes", "ir.types", "lang.functions", "quant.encoding", "quant.formats", "quant.tensor"),
        *("library.gemm.epilogue", "library.gemm.precision", "library.gemm.problem", "library.gemm.strategy"),
        *("targets.layouts", "targets.mma", "targets.target"),
    }
