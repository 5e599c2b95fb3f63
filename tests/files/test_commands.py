"""`coopmat quantize`, and `coopmat matmul` on what it writes."""

import re
import shlex
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from files.kit import assert_same, join, random_blocks, split, write_gguf
from products import assert_product, random
from typer.testing import CliRunner

import coopmat as cm
from coopmat.api import quantizing
from coopmat.cli import app

MATRICES = {"up": random((24, 70), "bf16"), "experts": random((2, 16, 40), "f32"), "zeros": np.zeros((4, 32), "f2")}
OTHERS = {
    "embed[tokens]": random((9, 32), "f16"), "norm": random((70,), "bf16"), "conv": random((20, 20, 3), "f32"),
    "positions": random((4, 32), "i64"), "fp8": random((4, 32), "e4m3"), "fp8_scale_inv": random((2, 2), "f32"),
    "experts.bias": random((2, 16), "f32"), "step": np.array(3.0), "empty": random((0, 32), "f32"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(MATRICES | OTHERS, "in.safetensors", {"format": "pt"})


def run(line):
    return CliRunner().invoke(app, shlex.split(line))


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("scheme", ["q4s,block=32,scale=f16", "NVFP4", "q8f, block = 8×16, zero-point", "e4m3"])
def test_matrices_are_quantized_and_everything_else_is_kept(scheme):
    result = run(f"quantize in.safetensors out.safetensors --scheme '{scheme}' --skip 'embed*' --skip norm")
    assert result.exit_code == 0 and "100%" in result.stderr and "3 of 12 tensors quantized" in result.stdout
    before, after = cm.load("in.safetensors"), cm.load("out.safetensors")
    assert (list(after), after.metadata) == (list(before), {"format": "pt"})
    for name, tensor in OTHERS.items():
        assert_same(after[name], tensor)
        assert re.search(rf"^{re.escape(name)} .* kept: ", result.stdout, re.MULTILINE)
    for name, tensor in MATRICES.items():
        assert_same(after[name], cm.quantize(tensor, scheme).numpy())
        exact = tensor.astype(np.float64)
        difference = after[name].numpy() - exact
        relative = np.linalg.norm(difference) / (np.linalg.norm(exact) or 1)
        report = f"error {relative:.2%} rms, {abs(difference).max():.3g} at most"
        assert re.search(rf"^{name} .* {report}$", result.stdout, re.MULTILINE)


def test_quantized_tensors_and_unknown_types_are_copied():
    assert run("quantize in.safetensors once.safetensors --scheme q4_0 --skip up").exit_code == 0
    header, data = split(Path("once.safetensors"))
    header["fp8"]["dtype"] = "F8_E8M0"
    join(Path("once.safetensors"), header, data)
    assert "kept: already q4f" in run("quantize once.safetensors twice.safetensors --scheme q8_0").stdout
    twice = cm.load("twice.safetensors")
    assert_same(twice["experts"], cm.quantize(MATRICES["experts"], "q4_0").numpy())
    assert_same(twice["up"], cm.quantize(MATRICES["up"], "q8_0").numpy())
    header, data = split(Path("twice.safetensors"))
    assert (header["fp8"]["dtype"], data[slice(*header["fp8"]["data_offsets"])]) == ("F8_E8M0", OTHERS["fp8"].tobytes())


def test_gguf_converts_without_requantizing():
    blocks, dense = random_blocks("Q6_K", (3, 256)), random((3, 64), "f16")
    write_gguf("in.gguf", {"packed": blocks, "dense": dense})
    assert run("quantize in.gguf out.safetensors --scheme mxfp4").exit_code == 0
    after = cm.load("out.safetensors")
    assert after.metadata == {"general.architecture": "llama"}
    assert_same(after["packed"], gguf.dequantize(*blocks))
    assert_same(after["dense"], cm.quantize(dense, "mxfp4").numpy())


def test_memory_does_not_grow_with_the_checkpoint():
    matrix, peaks = random((128, 512), "f32"), []
    for count in (1, 1, 12):  # the first run imports what it needs
        cm.save("in.safetensors", {str(number): matrix for number in range(count)})
        tracemalloc.start()
        try:
            assert run("quantize in.safetensors out.safetensors --scheme q8_0").exit_code == 0
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < Path("out.safetensors").stat().st_size / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.safetensors out --scheme q4s,group=32", "cannot read 'group=32'"),
        ("in.safetensors out --scheme q4_k", "not made"),
        ("in.safetensors out --scheme q4s,block=2x2x2", "in.safetensors: tensor .* too few axes"),
        ("in.safetensors out --scheme q4_0 --skip embed", "matches no whole name"),
        ("in.safetensors ./in.safetensors --scheme q4_0", "it is the input"),
        ("in.safetensors out.gguf --scheme q4_0", "writes safetensors"),
        ("in.safetensors missing/out --scheme q4_0", "folder does not exist"),
        ("missing out --scheme q4_0", "missing: No such file"),
        ("nan.safetensors out --scheme q4_0", r"nan.safetensors: tensor 'b': the weight at \[0, 1\] is nan.*--skip"),
        ("odd.gguf out --scheme q4_0", "odd.gguf: tensor 'w': its type Q8_K"),
    ],
)
def test_a_failure_is_named_and_loses_nothing(arguments, message):
    cm.save("nan.safetensors", {"a": np.ones((2, 2)), "b": np.array([[1, np.nan], [2, 3]])})
    write_gguf("odd.gguf", {"w": random_blocks("Q8_K", (1, 256))})
    Path("out").write_text("precious")
    before = contents()
    error = run(f"quantize {arguments}").exception
    assert isinstance(error, cm.CoopmatError) and re.search(message, str(error))
    assert contents() == before


def test_an_interruption_loses_nothing(monkeypatch):
    calls = []

    def interrupt_the_second(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return cm.quantize(*arguments, **options)

    Path("out").write_text("precious")
    before = contents()
    monkeypatch.setattr(quantizing, "quantize", interrupt_the_second)
    assert run("quantize in.safetensors out --scheme q4_0").exit_code == 130
    assert (len(calls), contents()) == (2, before)


def test_matmul_takes_quantized_tensors_from_both_kinds_of_file():
    blocks, x = random_blocks("Q4_0", (7, 512), tame=True), random((2, 512), "f16")
    np.save("x.npy", x)
    write_gguf("model.GGUF", {"blk.0:up": blocks, "other": x})
    cm.save("w.safetensors", {"w": cm.load("model.GGUF")["blk.0:up"].mT})
    for weights in ("model.GGUF:blk.0:up --transpose-b", "w.safetensors", "w.safetensors:w"):
        assert "f16 × q4f" in run(f"matmul x.npy {weights} -o c.npy --device cpu --strategy naive").stdout
        result = np.load("c.npy")
        assert result.dtype == np.float16
        assert_product(result, x, gguf.dequantize(*blocks).T, factor_epsilon=cm.float16.epsilon)
    assert "did you mean 'blk.0:up'" in str(run("matmul x.npy model.GGUF:blk.0.up").exception)
