"""The manifest is enough: a host that reads nothing else gets the right answers."""

import functools
import json

import numpy as np
import pytest
from conformance.harness import check, poison, small, wide
from export import host, platforms
from export.kernels import gemm
from support import open_device

import coopmat as cm


def run(folder, sizes, arrays, platform=platforms.on_host_threads, **numbers):
    return host.run(folder, sizes, arrays, numbers, functools.partial(platform, folder))["out"]


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text())


def operands(dtype, out_dtype, m, n, k, batch=()):
    arrays = {"a": small(dtype, (*batch, m, k), 1), "b": small(dtype, (*batch, k, n), 2)}
    product = arrays["a"].astype(np.float64) @ arrays["b"].astype(np.float64)
    sizes = {"m": m, "n": n, "k": k} | {f"batch.{axis}": size for axis, size in enumerate(batch)}
    return sizes, arrays | {"out": poison(out_dtype, product.shape)}, product


def gate(x, scale, floor):
    return x * scale if x > floor else floor


@pytest.mark.parametrize(("target", "dtype"), [("apple7", cm.float16), ("gfx942", cm.bfloat16)], ids=str)
def test_a_plan_with_an_epilogue_runs_at_other_sizes(tmp_path, target, dtype):
    a, weights, bias, scale = (
        cm.Spec((64, 64), dtype),
        cm.Spec((32, 64), dtype),
        cm.Spec(32, dtype),
        cm.Spec((64, 1), "f32"),
    )
    cm.plan(a, weights.mT, bias, epilogue=gate, epilogue_args=(scale, 0.0), out_dtype="f32", target=target).export(
        tmp_path
    )
    assert {
        each["name"]: (each["dtype"], each["shape"], each["unit_axis"]) for each in manifest_in(tmp_path)["arrays"]
    } == {
        "a": (str(dtype), ["m", "k"], 1),
        "b": (str(dtype), ["k", "n"], 0),
        "out": ("f32", ["m", "n"], 1),
        "c": (str(dtype), [1, "n"], 1),
        "epilogue_args[0]": ("f32", ["m", 1], 0),
    }
    for m, n, k in [(1, 1, 1), (70, 45, 83), (5, 131, 16)]:
        sizes, arrays, product = operands(dtype, cm.float32, m, n, k)
        arrays |= {"c": small(dtype, (1, n), 3), "epilogue_args[0]": small(cm.float32, (m, 1), 4)}
        total = 0.5 * product - 2 * wide(arrays["c"])
        found = run(tmp_path, sizes, arrays, alpha=0.5, beta=-2, **{"epilogue_args[1]": 1.5})
        check(found, np.where(total > 1.5, total * arrays["epilogue_args[0]"], 1.5))


def test_batches_splits_scratch_and_grids_in_pieces(tmp_path):
    target, strategy = (
        cm.target("apple7").replace(max_grid=(2, 1, 1)),
        cm.Strategy("simple", block=(16, 16, 16), splits=3),
    )
    cm.plan(cm.Spec((2, 33, 257), "f32"), cm.Spec((2, 257, 35), "f32"), strategy=strategy, target=target).export(
        tmp_path
    )
    assert [each["name"] for each in manifest_in(tmp_path)["scratch"]] == ["sums"]
    for shape in [(37, 18, 70, (3,)), (2, 3, 20, (1,))]:
        sizes, arrays, product = operands(cm.float32, cm.float32, *shape)
        check(run(tmp_path, sizes, arrays, alpha=3), 3 * product)


def test_the_cpus_object_file_runs(tmp_path):
    cm.plan(cm.Spec((64, 64), "f32"), cm.Spec((64, 64), "f32"), device="cpu").export(tmp_path)
    sizes, arrays, product = operands(cm.float32, cm.float32, 150, 77, 35)
    check(run(tmp_path, sizes, arrays, platforms.on_cpu, alpha=2), 2 * product)


@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (1001, 1003, 1005), (128, 128, 65536)], ids=str)
def test_a_cubin_runs(tmp_path, shape):
    device, (m, n, k) = open_device("cuda"), shape
    cm.plan(cm.Spec((m, k), "f16"), cm.Spec((k, n), "f16"), out_dtype="f32", device=device).export(tmp_path)
    sizes, arrays, product = operands(cm.float16, cm.float32, 300, 516, 1234)
    check(device._context.run(run, tmp_path, sizes, arrays, platforms.on_cuda, alpha=2), 2 * product)


def test_copies_feed_tensor_maps(tmp_path):
    pytest.importorskip("cuda.bindings")
    a, b = cm.Spec((257, 259), "f16"), cm.Spec((259, 261), "f16")
    cm.plan(a, b, strategy=cm.Strategy("simple/tma/mma", block=(64, 64, 64), splits=1), target="sm_90a").export(
        tmp_path
    )
    calls = []

    def record(folder, manifest, launch):
        assert (folder / launch["binary"]).read_bytes().startswith(b"\x7fELF")
        assert f" {launch['entry_point']}(" in (folder / launch["source"]).read_text()
        return lambda maps, bound, *_: calls.append((launch["entry_point"], maps, bound))

    run(tmp_path, *operands(cm.float16, cm.float16, 10, 20, 30)[:2], record, alpha=1)
    (first, _, (_, packed_a)), (second, _, (_, packed_b)), (third, (map_a, map_b, *_), _) = calls
    assert len({first, second, third}) == 3
    assert map_a["buffer"] is packed_a and map_b["buffer"] is packed_b
    assert (map_a["shape"], map_a["strides"][0], packed_a.nbytes) == ([30, 10, 1], 32, 10 * 32 * 2)
    assert (map_b["shape"], map_b["strides"][0], packed_b.nbytes) == ([20, 30, 1], 24, 30 * 24 * 2)


@pytest.mark.parametrize(("n", "splits", "multiple"), [(256, 1, 8), (255, 1, 1), (256, 2, 1)])
def test_rows_that_tma_stores_must_be_whole_chunks(tmp_path, n, splits, multiple):
    pytest.importorskip("cuda.bindings")
    strategy = cm.Strategy("specialized/tma/wgmma", block=(64, 64, 64), splits=splits)
    cm.plan(cm.Spec((256, 256), "f16"), cm.Spec((n, 256), "f16").mT, strategy=strategy, target="sm_90a").export(
        tmp_path
    )
    assert [each["multiple"] for each in manifest_in(tmp_path)["sizes"]] == [1, multiple, 1]


def test_a_size_that_the_kernel_cannot_vary_is_fixed(tmp_path):
    """With one row, the broadcast axis of `c` passes for its contiguous one."""
    a, b = cm.Spec((1, 16), "f32"), cm.Spec((16, 16), "f32")
    cm.plan(a, b, cm.Spec((), "f32"), strategy="naive", target="apple7").export(tmp_path)
    most = {each["name"]: each["maximum"] for each in manifest_in(tmp_path)["sizes"]}
    sizes, arrays, product = operands(cm.float32, cm.float32, min(most["m"], 5), 7, 9)
    check(run(tmp_path, sizes, arrays | {"c": np.full((1, 1), 4, np.float32)}, alpha=1, beta=1), product + 4)


def test_a_lone_kernel_runs_and_its_metadata_is_its_manifest(tmp_path):
    square, mma = cm.Spec((64, 64), "f16"), cm.target("apple7").find_mma("f16")
    compiled = gemm.compile(square, square.mT, cm.Spec((64, 64), "f32"), mma, target="apple7")
    document = json.loads(compiled.export(tmp_path).read_text())
    (launch,) = document.pop("launches")
    assert compiled.metadata == document | launch
    assert (compiled.source, compiled.binary) == ((tmp_path / launch["source"]).read_text(), None)
    _, arrays, product = operands(cm.float16, cm.float32, 13, 22, 19)
    sizes = {f"{name}.size.{axis}": size for name in arrays for axis, size in enumerate(arrays[name].shape)}
    check(run(tmp_path, sizes | {"grid.0": 2, "grid.1": 3, "grid.2": 1}, arrays), product + 3)


@cm.kernel
def fill(out: cm.View, *terms):
    out[cm.workgroup_id(0)] = cm.grid_size(0) + terms[0] + terms[1].astype(cm.int64) + terms[2][1].astype(cm.int64)


@pytest.mark.parametrize("target", ["apple7", "gfx1100"])
def test_scalars_of_each_width_arrive(tmp_path, target):
    fill.compile(cm.Spec(4, "i64"), 2**40, 1.0, cm.Spec(4, "u8"), workgroup=1, target=target).export(tmp_path)
    sizes = {"grid.0": 3, "grid.1": 1, "grid.2": 1, "out.size.0": 3, "terms[2].size.0": 2}
    arrays = {"out": np.zeros(3, np.int64), "terms[2]": np.array([1, 200], np.uint8)}
    check(run(tmp_path, sizes, arrays, **{"terms[0]": 2**50, "terms[1]": 20.5}), 2**50 + 223)


@cm.kernel
def scale(data: cm.View, factor: cm.float32):
    data[cm.global_id(0)] *= factor


def test_version_1_stays_as_it_is():
    """Users have stored these. A key may be added; any other change here needs a new version."""
    metadata = scale.compile(cm.Spec(64, "f16"), 1.0, target="gfx942").metadata
    grid = [{"name": f"grid.{axis}", "minimum": 0, "maximum": 2**31 - 1, "multiple": 1} for axis in range(3)]
    data = {"name": "data", "dtype": "f16", "shape": ["data.size.0"], "written": True}
    assert metadata == {
        "version": 1,
        "target": "gfx942",
        "language": "hip",
        "description": "scale",
        "sizes": [*grid, {"name": "data.size.0", "minimum": 0, "maximum": 2**30 - 1, "multiple": 1}],
        "arrays": [data | {"unit_axis": 0, "alignment": 8, "limit": 2**30 - 1}],
        "numbers": [{"name": "factor", "dtype": "f32"}],
        "scratch": [],
        "source": "scale_kernel.hip",
        "binary": None,
        "entry_point": "scale_kernel",
        "workgroup_size": 64,
        "subgroup_size": 64,
        "cluster": 1,
        "shared_bytes": 0,
        "grid": ["grid.0", "grid.1", "grid.2"],
        "max_grid": [2**22 - 1, 65535, 65535],
        "bindings": [{"buffer": "data", "written": True}],
        "scalars": [
            {"name": "first_workgroup_0", "dtype": "i32", "offset": 0, "value": "first_workgroup.0"},
            {"name": "data_offset", "dtype": "i32", "offset": 4, "value": "data.offset"},
            {"name": "factor", "dtype": "f32", "offset": 8, "value": "factor"},
        ],
        "tensor_maps": [],
        "details": {},
    }
