"""Hardware fragments in wgpu's and Dawn's dialects, and the example that uses them."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conformance.harness import Surrounded, check, given, output, product, small
from support import open_device, require_program
from webgpu import hosts

import coopmat as cm

EXAMPLE = Path(__file__).parents[2] / "examples" / "webgpu_cooperative_matrix.py"
example = runpy.run_path(str(EXAMPLE))


@pytest.fixture(params=[hosts.naga, hosts.dawn])
def host(request):
    device = request.param()
    assert device.target.hardware_mma
    return device


def test_the_example_runs(monkeypatch, capsys):
    open_device("webgpu")
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    example["main"]()
    assert "Right" in capsys.readouterr().out


def test_the_example_exports_both_shapes_and_their_compilers_accept_them(tmp_path):
    example["export"](tmp_path)
    for shape, type in (("16x16-f16", "coop_mat16x16<f16, A>"), ("8x8-f32", "coop_mat8x8<f32, A>")):
        source = (tmp_path / f"webgpu-wgpu-{shape}" / "multiply_add_kernel.wgsl").read_text()
        assert type in source
        command = [require_program("spirv-val"), "--target-env", "vulkan1.3", "-"]
        subprocess.run(command, input=hosts.naga_spirv(source), check=True)
    for mma in example["preferred"](cm.target("webgpu-dawn")):
        compiled = example["multiply_add"].compile(*example["operands"](mma), mma, target="webgpu-dawn")
        assert compiled.metadata["details"]["subgroup_size"] == 32
        hosts.dawn_validate(compiled.source, compiled.metadata["details"])


def test_the_compilers_do_reject_bad_code():
    source = "@compute @workgroup_size(1) fn main() { let x: u32 = 1.5; }"
    with pytest.raises(hosts.Rejected):
        hosts.naga_spirv(source)
    with pytest.raises(hosts.Rejected):
        hosts.dawn_validate(source, {})


def test_the_example_is_right_in_every_shape_that_the_driver_lists(host):
    assert not example["choose"](host.target).emulated
    for mma in host.target.hardware_mma:
        assert example["run"](host, mma)[1] <= 1


@cm.kernel
def multiply_by_subgroups(a: cm.View, b: cm.View, out: cm.View, start: cm.float32, mma: cm.MmaConfig):
    """Subgroups take different numbers of tiles, and only some of those meet an edge."""
    for row in range(cm.subgroup_id() * mma.m, out.shape[0], 2 * mma.m):
        total = mma.acc.fill(start)
        for k in range(0, a.shape[1], mma.k):
            total = cm.mul_add(mma.a.load(a, row, k), mma.b.load(b, k, 0), total)
        total.store(out, row, 0)


def check_product(device, mma, layouts):
    m, n, k = 2 * mma.m + 3, mma.n, 2 * mma.k + 1
    a, b = small(mma.a_dtype, (m, k), 1), small(mma.b_dtype, (k, n), 2)
    out = output(device, (m, n), mma.acc_dtype, layouts[2])
    arrays = given(device, a, layouts[0]), given(device, b, layouts[1]), out.array
    multiply_by_subgroups.launch(*arrays, 3.0, mma, grid=1, subgroups=2, device=device)
    check(out.result(), product(a, b, np.full((m, n), 3, mma.acc_dtype.numpy)))


@pytest.mark.parametrize(
    ("acc", "layouts"), [("f32", ("rows", "columns", "columns")), ("f16", ("misaligned", "rows", "rows"))]
)
def test_fragments_fill_move_and_stop_at_edges_while_subgroups_diverge(host, acc, layouts):
    mma = host.target.find_mma(cm.float16, acc=acc)
    assert not mma.emulated
    check_product(host, mma, layouts)


@cm.kernel
def store_tile_of_bytes(out: cm.View, mma: cm.MmaConfig):
    mma.a.fill(-3).store(out, 0, 0)


def test_dawn_multiplies_bytes_but_cannot_store_them_by_both_tile_and_element():
    device = hosts.dawn(("i8",))
    (mma,) = device.target.hardware_mma
    check_product(device, mma, ("rows", "columns", "rows"))
    with pytest.raises(cm.UnavailableError, match="stores of less than 4 bytes"):
        store_tile_of_bytes.launch(Surrounded(device, small(cm.int8, (9, 9))).array, mma, grid=1, device=device)


def test_a_shape_that_wgpu_cannot_name_is_refused():
    mma = cm.MmaConfig("cmma", 16, 8, 16, cm.float16, cm.float16, cm.float32)
    target = cm.target("webgpu-wgpu").replace(hardware_mma=(mma,))
    with pytest.raises(cm.UnavailableError, match="no WGSL type"):
        example["multiply_add"].compile(*example["operands"](mma), mma, target=target)


def test_matmul_uses_the_matrices(host):
    a, b = small(cm.float16, (41, 40), 1), small(cm.float16, (40, 24), 2)
    assert cm.plan(a, b, device=host).strategy.tile == "cmma"
    check(cm.matmul(a, b, device=host), a.astype(np.float32) @ b)
