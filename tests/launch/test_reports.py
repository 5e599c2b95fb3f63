"""What a compiled kernel tells of itself, and the debug dial."""

import inspect
import re
import subprocess
import warnings

import numpy as np
import pytest
from conformance.test_atomics import histogram
from support import require_program
from vulkan.test_modules import CONFIGURATIONS, DESKTOP, multiply

import coopmat as cm
from coopmat.targets import vulkan

ROW = cm.Spec(4096, "f32")


@cm.kernel
def rotate(x: cm.View, out: cm.View, count: cm.Const[int]):
    tile, thread = cm.shared(1024, cm.float32), cm.local_id(0)
    tile[thread] = x[thread]
    cm.barrier()
    held = [x[thread + i] for i in cm.unroll(count)]
    for j in range(x.shape[0]):
        held = [a * tile[j] + b for a, b in zip(held, held[1:] + held[:1], strict=True)]
    for i, each in enumerate(held):
        out[thread + i] = each


@cm.kernel
def product(a: cm.View, b: cm.View, out: cm.View, block: cm.Const[tuple]):
    m, n, k = block
    acc = cm.Tile.full((m, n), 0.0)
    for _, left, right in cm.pipeline(
        range(0, a.shape[1], k), lambda at: (a.block((0, at), (m, k)), b.block((0, at), (n, k)))
    ):
        acc = cm.dot(left, right.mT, acc)
    out.block((0, 0), (m, n)).write(acc)


def test_a_report_gives_the_resources_and_each_blocks_route():
    aligned, odd = cm.Spec((64, 256), "f16"), cm.Spec((64, 255), "f16")
    with warnings.catch_warnings(action="error"):
        compiled = product.compile(aligned, odd, cm.Spec((64, 64), "f32"), (64, 64, 64), target="sm_90a")
    report = compiled.report
    assert 16 <= report.registers <= 255 and report.spills == 0
    assert (report.threads, report.shared_bytes) == tuple(
        map(compiled.metadata.get, ("workgroup_size", "shared_bytes"))
    )
    assert re.search(rf"(?s)registers +{report.registers}\n +spills +none\n.*block \d.*block \d.*wgmma", str(report))
    assert ".target sm_90a" in compiled.assembly and "wgmma.mma_async" in compiled.assembly


@pytest.mark.parametrize(
    ("target", "text"), [("cpu", "rotate_kernel:"), ("vulkan", "OpControlBarrier"), ("webgpu", "@compute")]
)
def test_other_targets_have_their_own_text_and_no_count_of_registers(target, text):
    compiled = rotate.compile(ROW, ROW, 2, target=cm.target(target), workgroup=64)
    assert text in compiled.assembly and (compiled.report.registers, compiled.report.shared_bytes) == (None, 4096)
    assert "not known" in str(compiled.report)


def test_spirv_text_assembles_to_the_same_module():
    @cm.kernel
    def constants(x, wide, whole):
        x[0] = cm.subgroup_sum(cm.exp(x[1]) - 1e-40) + cm.packed_dot(whole.load(0, 4), whole.load(4, 4), -3)
        wide[0] = cm.minimum(wide[1], -np.inf) * 0.1 + (x[0].astype(cm.int64) + -(2**40))

    wide = vulkan.with_features(DESKTOP, DESKTOP.extensions | {"shaderFloat64", "shaderInt64"})
    halves, compiled = (
        cm.Spec((2, 8), "f16"),
        [constants.compile(ROW, cm.Spec(2, "f64"), cm.Spec(8, "i8"), target=wide)],
    )
    compiled.append(histogram.compile(cm.Spec(8, "f16"), halves, cm.Spec(8, "f16"), True, target=DESKTOP))
    for mma in CONFIGURATIONS[::4]:
        specs = [cm.Spec((32, 32), dtype) for dtype in (mma.a_dtype, mma.b_dtype, mma.acc_dtype)]
        compiled.append(multiply.compile(*specs, 3, mma, target=DESKTOP))
    command = [require_program("spirv-as"), "--preserve-numeric-ids", "--target-env", "spv1.5", "-o", "-", "-"]
    for each in compiled:
        assert subprocess.check_output(command, input=each.assembly.encode())[20:] == each.binary[20:]


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_75", "sm_120"))]
)
def test_spills_in_an_inner_loop_are_warned_of_at_that_loop(target):
    with pytest.warns(UserWarning, match="`rotate` spills registers in an inner loop") as caught:
        report = rotate.compile(ROW, ROW, 80, target=target, workgroup=1024).report
    lines, first = inspect.getsourcelines(rotate.__wrapped__)
    assert caught[0].filename == __file__ and "for j in range" in lines[caught[0].lineno - first]
    assert report.registers <= 64 and report.spills > 0 and "inner loop" in str(report)


def test_spills_around_a_loop_are_only_reported():
    @cm.kernel
    def waits(x, out):
        held, total = [x[cm.local_id(0) + i] for i in cm.unroll(80)], 0.0
        cm.barrier()
        out[0] = 0
        for j in range(x.shape[0]):
            total = total * x[j] + 1
        for i, each in enumerate(held):
            out[cm.local_id(0) + i] = each * total

    with warnings.catch_warnings(action="error"):
        assert waits.compile(ROW, ROW, target="sm_80", workgroup=1024).report.spills > 0


def test_a_tile_too_large_for_its_registers_is_warned_of():
    operands = cm.Spec((256, 256), "f16"), cm.Spec((256, 256), "f16"), cm.Spec((256, 256), "f32")
    with pytest.warns(UserWarning, match="spills registers") as caught:
        product.compile(*operands, (128, 128, 32), target="sm_80", subgroups=8, occupancy=4)
    assert caught[0].filename == __file__


def test_each_level_of_the_debug_dial_adds_to_the_one_before(monkeypatch, capsys):
    for level in range(5):
        monkeypatch.setenv("COOPMAT_DEBUG", str(level))
        rotate.launch(np.zeros(9, "f4"), np.zeros(9, "f4"), level + 1, grid=1)
        cm.plan(cm.Spec((77 + level, 64), "f16"), cm.Spec((64, 64), "f16"), target="sm_80")
        out, said = capsys.readouterr()
        shown = [each in said for each in ("Strategy(", "1 threads", "traced in", "argument 'x'", "define void")]
        assert not out and shown == [level >= each for each in (1, 1, 2, 3, 4)]
    monkeypatch.setenv("COOPMAT_DEBUG", "yes")
    with pytest.raises(cm.InvalidConfigError, match="COOPMAT_DEBUG is a number"):
        rotate.launch(np.zeros(9, "f4"), np.zeros(9, "f4"), 7, grid=1)
