"""Quantized and blocked operands, run by a host that knows them only as the planes that the manifest lists."""

import functools
import json

import numpy as np
import pytest
import safetensors.numpy
from export import host, platforms
from export.kernels import gemm
from products import assert_product, poison, random
from quantized import random_quantized
from support import open_device
from typer.testing import CliRunner

import coopmat as cm
from coopmat.cli import app

PLATFORMS = {"llvm": platforms.on_cpu, "cuda": platforms.on_cuda}


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text())


def run(folder, sizes, operands, **numbers):
    manifest, arrays = manifest_in(folder), dict(operands)
    for encoded in manifest["encoded"]:
        planes = arrays.pop(encoded["name"]).planes()
        arrays |= {name: planes[kind] for kind, name in encoded["planes"].items()}
    for array in manifest["arrays"]:
        assert str(cm.dtypes.as_dtype(arrays[array["name"]].dtype)) == array["dtype"]
    platform = PLATFORMS.get(manifest["language"], platforms.on_host_threads)
    return host.run(folder, sizes, arrays, numbers, functools.partial(platform, folder))["out"]


def multiply(folder, a, b, dtype="f32"):
    (*batch, m, k), n = a.shape, b.shape[-1]
    sizes = {"m": m, "n": n, "k": k} | {f"batch.{axis}": size for axis, size in enumerate(batch)}
    return run(folder, sizes, {"a": a, "b": b, "out": poison((*batch, m, n), dtype)}, alpha=1)


@pytest.mark.parametrize(
    ("scheme", "target", "rows"),
    [("q4s,block=128,scale=f16", "apple7", 1), ("q5_k", "cpu", 1), ("nvfp4", "cpu", 64), ("q8s", "gfx942", 64)],
)
def test_a_plan_from_specs_runs_at_other_sizes(tmp_path, scheme, target, rows):
    weights = cm.Spec((256, 512), cm.QuantScheme(scheme))
    cm.plan(cm.Spec((rows, 512), "f16"), weights.mT, out_dtype="f32", target=target).export(tmp_path)
    for m, n, k in [(1, 1, 1), (3, 37, 301)]:
        x, (weights, values) = random((m, k), "f16"), random_quantized((n, k), scheme)
        assert_product(multiply(tmp_path, x, weights.mT), x, values.T, factor_epsilon=cm.float16.epsilon)


@pytest.mark.parametrize("rows", [1, 16, 512])
def test_a_cubin_takes_prepared_weights(tmp_path, rows):
    device, x = open_device("cuda"), random((rows, 1024), "f16")
    weights, values = random_quantized((304, 1024), "q4s,block=128,scale=f16")
    prepared = cm.prepare(weights, device=device).mT
    cm.plan(cm.Spec(x.shape, "f16"), prepared, out_dtype="f32", target=device.target).export(tmp_path)
    assert_product(device._context.run(multiply, tmp_path, x, prepared), x, values.T, factor_epsilon=cm.float16.epsilon)


def test_both_operands_may_be_encoded_in_batches(tmp_path):
    (a, left), right = random_quantized((2, 9, 70), "q2f,block=4x32,zero_point"), random((2, 70, 6), "f32")
    b = cm.prepare(right, device="cpu", layout="block4x4")
    cm.plan(a, b, strategy="naive", target="cpu").export(tmp_path)
    assert [(each["scheme"], each["block"], each["axis"]) for each in manifest_in(tmp_path)["encoded"]] == [
        ("q2f,block=4x32,zero_point", [1, 4, 32], 2),
        (None, [1, 4, 4], 2),
    ]
    assert_product(multiply(tmp_path, a, b), left, right)


def test_a_batch_that_codes_are_packed_along_is_shown_even_if_planned_at_one(tmp_path):
    planned, (weights, values) = (random_quantized((5, 7, count), "q4f,block=2") for count in (1, 3))
    cm.plan(cm.Spec((1, 4, 7), "f32"), planned[0].swapaxes(0, 2), strategy="naive", target="cpu").export(tmp_path)
    x = random((3, 4, 7), "f32")
    assert_product(multiply(tmp_path, x, weights.swapaxes(0, 2)), x, values.swapaxes(0, 2))


def test_a_lone_kernel_takes_prepared_weights_whose_order_the_manifest_gives(tmp_path):
    x, (weights, values) = random((13, 150), "f16"), random_quantized((22, 150), "q4f,block=64")
    prepared, mma = cm.prepare(weights, device="sim:sm_90a").mT, cm.target("apple7").find_mma("f16")
    compiled = gemm.compile(x, prepared, cm.Spec((13, 22), "f32"), mma, target="apple7")
    compiled.export(tmp_path)
    arrays = {"a": x, "b": prepared, "out": poison((13, 22), "f32")}
    sizes = {f"{name}.size.{axis}": size for name in arrays for axis, size in enumerate(arrays[name].shape)}
    found = run(tmp_path, sizes | {"grid.0": 2, "grid.1": 3, "grid.2": 1}, arrays)
    assert_product(found, x, values.T, factor_epsilon=cm.float16.epsilon, finish=lambda exact: exact + 3)

    order, index = compiled.metadata["encoded"][0]["order"], np.arange(150)
    place = (index >> len(order) << len(order)) + sum((index >> bit & 1) << to for bit, to in enumerate(order))
    assert (place != index).any()
    codes = prepared.planes()["codes"].T[:, place // 2] >> place % 2 * 4 & 15
    np.testing.assert_array_equal(codes, weights.parts().codes & 15)


@cm.kernel
def first_of_each(out: cm.View, *arrays, scale):
    out[0] = sum(each[0] for each in arrays) * scale


def test_arguments_after_an_encoded_one_keep_their_names():
    weights, plain = cm.Spec(64, cm.QuantScheme("q4_0")), cm.Spec(4, "f32")
    metadata = first_of_each.compile(plain, weights, plain, weights, scale=2.0, target="apple7").metadata
    names = ["out", "arrays[0].codes", "arrays[0].scales", "arrays[1]", "arrays[2].codes", "arrays[2].scales"]
    assert [each["name"] for each in metadata["arrays"]] == [each["buffer"] for each in metadata["bindings"]] == names
    assert [each["name"] for each in metadata["numbers"]] == ["scale"]


@pytest.mark.parametrize("scheme", ["q6_k", "q8f,block=48,zero_point", "e2m1,block=8x16,scale=ue8m0,tensor_scale"])
def test_planes_are_a_files_parts_with_rows_padded_by_zeros(tmp_path, scheme):
    weights, _ = random_quantized((9, 301), scheme)
    cm.save(tmp_path / "w", {"w": weights.mT})
    parts = safetensors.numpy.load_file(tmp_path / "w")
    for kind, plane in weights.mT.planes().items():
        rows, stored = np.ascontiguousarray(plane.T).view(np.uint8), parts[f"w.{kind}"].view(np.uint8)
        np.testing.assert_array_equal(rows, np.pad(stored, [(0, 0), (0, rows.shape[1] - stored.shape[1])]))


def test_the_command_takes_a_scheme_and_version_1_stays_as_it_is(tmp_path):
    line = f"export --target webgpu --shape 1x64x256 --dtype f16 --scheme q4s,block=32,scale=f16 -o {tmp_path}"
    assert CliRunner().invoke(app, line.split()).exit_code == 0
    manifest = manifest_in(tmp_path)
    assert manifest["encoded"] == [
        {
            "name": "b",
            "shape": ["k", "n"],
            "scheme": "q4s,block=32x1,scale=f16",
            "block": [32, 1],
            "axis": 0,
            "order": [],
            "planes": {"codes": "b.codes", "scales": "b.scales"},
        }
    ]
    assert {each["name"]: (each["dtype"], each["shape"], each["unit_axis"]) for each in manifest["arrays"]} == {
        "a": ("f16", ["m", "k"], 1),
        "b.codes": ("u8", [["multiply", ["divide_up", "k", 32], 16], "n"], 0),
        "b.scales": ("f16", [["multiply", ["divide_up", "k", 256], 8], "n"], 0),
        "out": ("f16", ["m", "n"], 1),
    }
