"""GGUF files that the `gguf` package writes, against that package's decoder."""

import json
import struct
import sys

import gguf
import numpy as np
import pytest
from files.kit import HALVES, Kind, assert_same, random_blocks, write_gguf
from products import assert_product, random

import coopmat as cm


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", HALVES)
def test_every_type_decodes_bit_for_bit_and_survives_saving(path, name):
    # The second is read in several pieces.
    tensors = {str(shape): random_blocks(name, shape) for shape in [(5, 768), (3, 333, 512), (256,)]}
    loaded = cm.load(write_gguf(path, tensors))
    cm.save(path.with_suffix(".safetensors"), loaded)
    for key, (blocks, kind) in tensors.items():
        expected = gguf.dequantize(blocks, kind)
        assert loaded[key].scheme == cm.QuantScheme(name, tensor_scale=False)
        assert_same(loaded[key], expected)
        assert_same(cm.load(path.with_suffix(".safetensors"))[key], expected)


@pytest.mark.parametrize("name", HALVES)
def test_every_type_multiplies_as_it_is(path, name):
    blocks = random_blocks(name, (7, 512), tame=True)
    weights, expected = cm.load(write_gguf(path, {"w": blocks}))["w"], gguf.dequantize(*blocks)
    # The identity picks out every weight, and adding zeros to one changes nothing.
    x = np.concatenate([np.eye(512, dtype=np.float32), random((3, 512), "f32")])
    result = cm.matmul(x, weights.mT, strategy="naive")
    np.testing.assert_array_equal(result[:512], expected.T)
    assert_product(result, x, expected.T)
    if name in ("Q4_K", "MXFP4"):  # tests/quant runs the planner's own choice on every scheme
        assert_product(cm.matmul(x[-1], weights.mT), x[-1], expected.T)


def test_every_type_that_the_package_decodes_loads_and_stays_small(path):
    assert {kind.name for kind in gguf.quants._type_traits} == {*HALVES, "BF16"}
    tensors = {name: random_blocks(name, (64, 4096)) for name in HALVES}
    for name, weights in cm.load(write_gguf(path, tensors)).items():
        assert weights.nbytes <= 1.3 * tensors[name][0].nbytes, name


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "IQ2_XS")) for each in ("IQ2_XS", "IQ1_M", "IQ3_S")]
)
def test_a_codebook_is_read_on_every_device(path, name, device):
    blocks, x = random_blocks(name, (7, 512), tame=True), random((2, 256), "f16")
    weights = cm.prepare(cm.load(write_gguf(path, {"w": blocks}))["w"], device=device)[1:, 256:]
    expected = gguf.dequantize(*blocks)[1:, 256:]
    np.testing.assert_array_equal(cm.dequantize(weights).numpy(), expected)
    assert_product(cm.matmul(x, weights.mT, device=device), x, expected.T, factor_epsilon=cm.float16.epsilon)
    with pytest.raises(cm.CoopmatError, match="packed only along its blocks"):
        cm.contiguous(weights.mT)


def test_a_file_loads_onto_any_device(path, device):
    blocks = random_blocks("Q4_K", (2, 3, 256), tame=True)
    experts = cm.load(write_gguf(path, {"experts": blocks}), device=device)["experts"]
    assert experts.device is device
    assert_same(cm.dequantize(experts[1]), gguf.dequantize(*blocks)[1])


def test_plain_tensors_and_metadata_by_content_not_by_name(tmp_path):
    def describe(writer):
        writer.add_custom_alignment(256)
        writer.add_token_list([b"a", "é".encode(), b"\xff", b""])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_float32("rope", 0.5)
        writer.add_bool("tied", True)

    plain = {each: random((2, 3, 5), each) for each in ("f16", "f32", "f64", "i8", "i16", "i32", "i64")}
    plain |= {"vector": random((7,), "f32"), "empty": random((0, 4), "f32")}
    brain = random((3, 5), "bf16")
    tensors = plain | {"bf16": (brain.view(np.uint8), Kind.BF16), "none": random_blocks("Q4_0", (0, 32))}
    loaded = cm.load(write_gguf(tmp_path / "sha256-0123", tensors, describe))
    assert list(loaded) == list(tensors)
    for name, expected in (plain | {"bf16": brain, "none": np.zeros((0, 32), np.float32)}).items():
        assert_same(loaded[name], expected)
    metadata = dict(loaded.metadata)
    assert json.loads(metadata.pop("tokenizer.ggml.tokens")) == ["a", "é", "\\xff", ""]
    assert metadata == {
        "general.architecture": "llama", "general.alignment": "256",
        "nested": "[[1, 2], [3]]", "rope": "0.5", "tied": "true",
    }  # fmt: skip


@pytest.fixture
def written(path):
    tensors = {"first": random_blocks("Q4_0", (2, 256)), "odd": random_blocks("Q8_K", (2, 256))}
    return write_gguf(
        path, tensors | {"last": np.ones(8, np.float32)}, lambda writer: writer.add_token_list(["a", "b"])
    )


def patch(path, after, skip, format, value):
    """Changes the number that lies `skip` bytes past the end of some text."""
    data = bytearray(path.read_bytes())
    struct.pack_into(format, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)


@pytest.mark.parametrize(("code", "name"), [(Kind.Q8_K, "Q8_K"), (9999, "number 9999")])
def test_an_unsupported_type_is_refused_only_when_read(written, code, name):
    patch(written, b"odd", 20, "<I", code)
    loaded = cm.load(written)
    assert (list(loaded), loaded["first"].shape, loaded["last"].shape) == (["first", "odd", "last"], (2, 256), (8,))
    for use in (lambda: loaded["odd"], lambda: loaded.get("odd"), lambda: cm.save(written.with_suffix(""), loaded)):
        with pytest.raises(cm.FileError, match=rf"model\.gguf: tensor 'odd': its type {name} is not supported"):
            use()


def test_every_truncation_is_refused(written):
    whole, start = written.read_bytes(), gguf.GGUFReader(written).data_offset
    for length in range(4, len(whole), 5):
        written.write_bytes(whole[:length])
        with pytest.raises(cm.FileError, match=r"model\.gguf: " + "tensor '.*" * (length >= start) + ".*truncated"):
            cm.load(written)
    written.write_bytes(whole[:-1])
    with pytest.raises(cm.FileError, match="tensor 'last': the file is truncated"):
        cm.load(written)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((b"GGUF", 0, "<I", 4), "version 4"),
        ((b"GGUF", 4, "<Q", 1 << 62), ""),
        ((b"GGUF", 12, "<Q", 1 << 62), ""),
        ((b"tokens", 0, "<I", 77), "77.* is not a valid"),
        ((b"tokens", 8, "<Q", 1 << 62), "truncated"),
        ((b"tokens", 16, "<Q", (1 << 64) - 1), "truncated"),
        ((b"first", 4, "<Q", 250), "tensor 'first': .* whole blocks of Q4_0"),
        ((b"first", 12, "<Q", 3), "tensor 'odd': .* overlaps"),
        ((b"first", 12, "<Q", 1 << 62), "tensor 'first': the file is truncated"),
        ((b"first", 24, "<Q", 2), "tensor 'first': its data is misaligned"),
    ],
)
def test_a_wrong_header_is_refused_on_opening(written, change, message):
    patch(written, *change)
    with pytest.raises(cm.FileError, match=rf"model\.gguf: .*{message}"):
        cm.load(written)


def test_a_scale_that_is_no_number_is_refused_when_read(path):
    blocks, kind = random_blocks("Q8_0", (2, 64))
    blocks[1, 34:36] = np.float16([np.nan]).view(np.uint8)
    loaded = cm.load(write_gguf(path, {"w": (blocks, kind)}))
    with pytest.raises(cm.FileError, match=r"model\.gguf: tensor 'w': scales\[1, 1\] is nan"):
        loaded["w"]


def test_big_endian_files_are_refused(path):
    with pytest.raises(cm.FileError, match=r"model\.gguf: it is a big-endian"):
        cm.load(write_gguf(path, {"w": np.ones(4, np.float32)}, endianess=gguf.GGUFEndian.BIG))


def test_any_file_of_a_split_model_gives_all_of_it(path):
    tensors = {name: random_blocks("Q5_0", (rows, 64)) for rows, name in enumerate("abc", 1)}
    write_gguf(path, tensors, split_max_tensors=2, small_first_shard=True)
    first, second, third = sorted(path.parent.iterdir())
    for shard in (first, third):
        loaded = cm.load(shard)
        assert (list(loaded), loaded.metadata) == (list(tensors), {"general.architecture": "llama"})
        for name, blocks in tensors.items():
            assert_same(loaded[name], gguf.dequantize(*blocks))
    second.rename(path)
    with pytest.raises(cm.FileError, match=r"model\.gguf: it is one of 3 files"):
        cm.load(path)
    with pytest.raises(cm.FileError, match=r"00002-of-00003\.gguf: it is missing"):
        cm.load(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(cm.FileError, match=r"00002-of-00003\.gguf: it is not file 2"):
        cm.load(first)


def test_the_missing_extra_is_named(written, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(cm.FileError, match=r"model\.gguf: .*\[gguf\]"):
        cm.load(written)
