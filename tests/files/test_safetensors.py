"""`save` and `load`, against the safetensors library and against what docs/files.md says."""

import concurrent.futures
import errno
import json
import os
import re
import subprocess
import sys
import tracemalloc
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from files.kit import assert_same, join, split
from products import random
from quantized import SCHEMES, random_quantized

import coopmat as cm
from coopmat import dtypes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


def again(path, value, device=None):
    cm.save(path, {"w": value})
    return cm.load(path, device=device)["w"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_comes_back_packed_along_the_same_axis(path, scheme):
    weights, values = random_quantized((3, 19, 269), scheme)
    views = {"plain": (0, 0), "transposed": (1, 2), "across": (0, 2), "outer": (0, 1)}
    cm.save(path, {name: weights.swapaxes(*axes) for name, axes in views.items()})
    for name, found in cm.load(path).items():
        saved = weights.swapaxes(*views[name])
        assert (found.scheme, found._tensor.encoding) == (saved.scheme, saved._tensor.encoding)
        np.testing.assert_array_equal(found.numpy(), values.swapaxes(*views[name]))


def test_slices_vectors_and_empty_quantized_arrays(path):
    weights, values = random_quantized((6, 70), "q4f,block=32,zero_point")
    for key in (np.s_[1::2], np.s_[2], np.s_[:, 32:], np.s_[:0], np.s_[:, :0], np.s_[None]):
        np.testing.assert_array_equal(again(path, weights[key]).numpy(), values[key], strict=True)


def test_a_file_never_holds_a_prepared_order(path):
    weights, _ = random_quantized((5, 300), "q4s,block=128,scale=f16")
    prepared = cm.prepare(weights, device="sim:sm_90a")
    assert prepared._tensor.encoding.order
    cm.save(path, {"w": weights.mT})
    plain = path.read_bytes()
    cm.save(path, {"w": prepared.mT})
    assert path.read_bytes() == plain
    dense = random((5, 7), "f16")
    assert_same(again(path, cm.prepare(dense, device="cpu", layout="block4x4").mT), dense.T)


def test_arrays_go_to_and_come_from_any_device(path, device):
    (weights, values), dense = random_quantized((5, 70), "q4_1", device), random((4, 6), "f16")
    cm.save(path, {"w": weights.mT, "x": cm.asarray(dense, device=device).mT[::2]})
    loaded = cm.load(path, device=device)
    assert (loaded["w"].device, loaded["x"].device, cm.load(path)["w"].device) == (device, device, cm.device("cpu"))
    assert_same(loaded["w"], values.T)
    assert_same(loaded["x"], dense.T[::2])


@pytest.mark.parametrize("dtype", [each for each in dtypes.ALL if each is not cm.tfloat32], ids=str)
def test_views_of_every_type_load_equal_to_the_view(path, dtype):
    x = random((5, 6), "i8") > 0 if dtype is cm.bool_ else random((5, 6), dtype)
    views = [x, x.T, x[:, ::2], x[::-1, ::-2], x[2, 3, ...], x[2, 3], x[:0], np.broadcast_to(x[0], (2, 6))]
    cm.save(path, {str(number): view for number, view in enumerate(views)})
    for found, view in zip(cm.load(path).values(), views, strict=True):
        assert_same(found, np.asarray(view))


def test_other_byte_orders_lists_and_numbers(path):
    x = random((3, 4), "f32")
    assert_same(again(path, x.astype(">f4")), x)
    assert_same(again(path, [[1, 2]]), np.array([[1, 2]]))
    assert_same(again(path, 2.5), np.array(2.5))


def test_pytorch_reads_ours_and_we_read_its(path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    x = torch.from_numpy(random((5, 6), "f32"))
    types = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.bool)
    tensors = {str(each): x.to(each).T[::2] for each in types} | {"parameter": torch.nn.Parameter(x), "one": x[1, 2]}
    cm.save(path, tensors)
    theirs = {name: each.clone() for name, each in library.load_file(path).items()}
    library.save_file(theirs, path, {"format": "pt"})
    ours = cm.load(path)
    assert ours.metadata == {"format": "pt"}
    for name, tensor in tensors.items():
        assert theirs[name].dtype == tensor.dtype and torch.equal(theirs[name].float(), tensor.float())
        assert ours[name].dtype is dtypes.as_dtype(tensor.dtype)
        assert_same(ours[name].numpy().astype(np.float32), tensor.detach().float().numpy())


def test_names_never_collide_and_keep_their_order(path):
    (first, first_values), (second, second_values) = (random_quantized((3, 40), "q5_0", seed=seed) for seed in (1, 2))
    x = random((3,), "u8")
    arrays = {"w": first, "w.codes": x, "w.codes_": x + 1, "w.scales": second, "": first, 'é "\n:': x.astype("f8")}
    cm.save(path, arrays)
    loaded = cm.load(path)
    assert list(loaded) == list(arrays)
    expected = [first_values, x, x + 1, second_values, first_values, x.astype("f8")]
    for found, values in zip(loaded.values(), expected, strict=True):
        assert_same(found, values)
    header, data = split(path)
    for name, tensor in safetensors.numpy.load_file(path).items():
        assert (path.stat().st_size - len(data) + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_it_is_a_read_only_mapping(path):
    cm.save(path, {"weight": np.ones(2)}, metadata={"by": "me"})
    loaded = cm.load(str(path))
    assert isinstance(loaded, Mapping) and not isinstance(loaded, MutableMapping)
    assert (len(loaded), "weight" in loaded, loaded.get("bias"), loaded.metadata) == (1, True, None, {"by": "me"})
    with pytest.raises(KeyError, match=r"w\.safetensors: .* 'wieght'; did you mean 'weight'") as error:
        loaded["wieght"]
    assert isinstance(error.value, cm.FileError)
    loaded["weight"][...] = 5
    assert_same(loaded["weight"], np.ones(2))
    cm.save(path, {})
    assert dict(cm.load(path)) == {}


def test_loading_is_lazy_and_copying_holds_one_array(path):
    block = np.ones(1 << 18, np.float32)
    cm.save(path, {str(number): block for number in range(16)}, metadata={"by": "me"})
    before = path.read_bytes()
    tracemalloc.start()
    try:
        loaded = cm.load(path)
        assert "3" in loaded and tracemalloc.get_traced_memory()[1] < block.nbytes / 4
        cm.save(path, loaded)
        assert tracemalloc.get_traced_memory()[1] < 2 * block.nbytes
    finally:
        tracemalloc.stop()
    assert path.read_bytes() == before


def test_threads_share_a_mapping(path):
    cm.save(path, {str(number): np.full(5000, number) for number in range(8)})
    loaded = cm.load(path)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda number: (loaded[str(number % 8)].numpy() == number % 8).all(), range(200)))


def test_a_mapping_outlives_its_files_name(path):
    weights, values = random_quantized((4, 64), "q4_0")
    cm.save(path, {"w": weights})
    loaded = cm.load(path)
    cm.save(path, {"first": np.arange(99), **loaded})
    assert_same(cm.load(path)["w"], values)
    assert_same(loaded["w"], values)
    path.unlink()
    assert_same(loaded["w"], values)


@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_file_that_is_rewritten_in_place_is_noticed(path, kept):
    cm.save(path, {"w": np.ones(999)})
    os.utime(path, (0, 0))
    loaded = cm.load(path)
    path.write_bytes(bytes(int(path.stat().st_size * kept)))
    with pytest.raises(cm.FileError, match=r"w\.safetensors: tensor 'w': the file has been changed"):
        loaded["w"]


def test_modes_and_links_are_kept(path, tmp_path):
    (ordinary := tmp_path / "ordinary").write_text("")
    cm.save(path, {"w": np.zeros(1)})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    cm.save(link, {"w": np.ones(1)})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same(cm.load(path)["w"], np.ones(1))


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_text("precious")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(cm.FileError, match=r"w\.safetensors: No space left"):
        cm.save(path, {"w": np.ones(3)})
    assert [each.read_text() for each in path.parent.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("name", "arrays", "options", "message"),
    [
        ("w", np.ones(2), {}, "a mapping from strings"),
        ("w", {1: np.ones(2)}, {}, "a mapping from strings"),
        ("w", {"a": np.ones(2), "b": None}, {}, "'b' must be an array"),
        ("w", {"a": {"nested": np.ones(2)}}, {}, "'a' must be an array"),
        ("w", {"a": np.ones(2, complex)}, {}, "cannot save 'a': element type complex128"),
        ("w", {"a": np.ma.array([1.0])}, {}, "cannot save 'a': a masked array"),
        ("w", {"__metadata__": np.ones(2)}, {}, "reserved"),
        ("w", {"\udc80": np.ones(2)}, {}, "surrogates"),
        ("w", {}, {"metadata": {"coopmat.version": "9"}}, "reserved"),
        ("w", {}, {"metadata": {"step": 3}}, "strings to strings"),
        ("w.gguf", {}, {}, "writes safetensors"),
        ("missing/w", {}, {}, "folder does not exist"),
        ("a\0b", {}, {}, "null byte"),
        (".", {}, {}, "it is a folder"),
    ],
)
def test_what_cannot_be_saved_is_named_and_writes_nothing(tmp_path, name, arrays, options, message):
    with pytest.raises(cm.CoopmatError, match=message):
        cm.save(tmp_path / name, arrays, **options)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def saved(path):
    weights = [random_quantized((3, 64), "q4f,block=32,scale=f16", seed=seed)[0] for seed in (1, 2)]
    cm.save(path, {"w": weights[0], "v": weights[1], "last": np.ones(5, np.uint8)})
    return path


def test_every_truncation_is_refused(saved):
    whole, data = saved.read_bytes(), split(saved)[1]
    for length in range(0, len(whole), 7):
        saved.write_bytes(whole[:length])
        tensor = "tensor '.*': " * (length >= len(whole) - len(data))
        with pytest.raises(cm.FileError, match=rf"w\.safetensors: {tensor}the file is truncated"):
            cm.load(saved)
    saved.write_bytes(whole[:-1])
    with pytest.raises(cm.FileError, match="tensor 'last'"):
        cm.load(saved)


def describing(**changes):
    def change(header):
        described = json.loads(header["__metadata__"]["coopmat.quantized"])
        described["w"] |= changes
        header["__metadata__"]["coopmat.quantized"] = json.dumps(described)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["__metadata__"].update({"coopmat.version": "2"}), "version 2, .* upgrade coopmat"),
        (lambda header: header["__metadata__"].update({"coopmat.version": "one"}), "coopmat.version is 'one'"),
        (lambda header: header["__metadata__"].update({"coopmat.version": 1}), "not a valid safetensors"),
        (lambda header: header["__metadata__"].pop("coopmat.version"), "coopmat.version is None"),
        (lambda header: header["__metadata__"].pop("coopmat.quantized"), "not a JSON object"),
        (lambda header: header["__metadata__"].update({"coopmat.quantized": "[]"}), "not a JSON object"),
        (lambda header: header["last"].update(shape=[6]), r"'last': the header gives 5 bytes to U8\[6\]"),
        (lambda header: header["last"].update(shape=[-1, -5]), "'last': its shape and offsets"),
        (lambda header: header["last"].update(data_offsets=[0, 5]), "not a valid safetensors"),
        (lambda header: header["last"].pop("dtype"), "header is damaged"),
        (lambda header: header.update(w=header.pop("last")), "'w': it is described as quantized, but"),
        (lambda header: header.update(other=header.pop("w.scales")), "'w': .* 'w.scales' is missing"),
        (lambda header: header["w.scales"].update(dtype="BF16"), r"'w': .* must be F16\[3, 2\], but .* BF16"),
        (describing(shape=[3, 65]), r"'w': .* codes must be U32\[3, 9\], but 'w.codes' is U32\[3, 8\]"),
        (describing(shape=[3, 1 << 70]), "'w': .* codes must be"),
        (describing(shape=[3.0, 64]), "'w': its metadata must give"),
        (describing(axis=2), "'w': its metadata must give"),
        (describing(axis=0), "'w': .* codes must be"),
        (describing(scheme="q4f,block=16,scale=f16"), r"'w': .* scales must be F16\[3, 4\]"),
        (describing(scheme="q4f,block=2x1x32,scale=f16"), "'w': .* too few axes"),
        (describing(scheme="q4f,block=32,scale=f16,zero_point"), "'w': .* has the parts codes, scales, zero_points"),
        (describing(scheme="q7f"), "'w': 'q7f' is not a kind"),
        (describing(parts={"codes": "w.codes", "scales": "v.scales"}), "'v': its part 'v.scales' also belongs to 'w'"),
    ],
)
def test_a_header_that_is_wrong_is_refused_on_opening(saved, change, message):
    header, data = split(saved)
    change(header)
    join(saved, header, data)
    with pytest.raises(cm.FileError, match=rf"w\.safetensors: .*{message}"):
        cm.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (describing(shape=[3, 61]), "more codes than its shape"),
        (describing(scheme="q4s,block=32,scale=f16"), "is -8, which is not a value of q4s"),
        (lambda header: header.update(w=header.pop("last") | {"dtype": "F8_E8M0"}, __metadata__={}), "F8_E8M0 is not"),
    ],
)
def test_what_only_the_data_shows_is_refused_when_read(saved, change, message):
    header, data = split(saved)
    change(header)
    join(saved, header, data)
    loaded = cm.load(saved)
    assert loaded[next(name for name in loaded if name.startswith("v"))].shape[0] == 3
    with pytest.raises(cm.FileError, match=rf"w\.safetensors: tensor 'w': .*{message}"):
        loaded["w"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "it is a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b"PK\x03\x04" + bytes(range(99))), "neither a safetensors .*torch.load"),
        (lambda path: path.write_text('{\n  "weight_map": {}}'), "a checkpoint's index"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01\x00v\x00{"), "numpy.load"),
        (lambda path: path.write_text("version https://git-lfs.example/spec/v1\n"), "Git LFS pointer"),
    ],
)
def test_what_is_no_weight_file_is_named(path, make, message):
    make(path)
    with pytest.raises(cm.FileError, match=rf"w\.safetensors: .*{message}"):
        cm.load(path)


VERSION_1 = Path(__file__).with_name("version_1.safetensors")
VERSION_1_VALUES = {
    "grouped": [[-4, 3.5, 0.5, -1, 6, -14, 0, 2, 0.75], [0.25, 0.5, -0.75, 1, -5, 6, 7, -8, -24]],
    "transposed": [[-1.5, 8], [0, 0], [-0.5, 12]],
    "mxfp4": [[0.125, -1.5, 0.75], [-8, 0, 32]],
    "nvfp4": [[3, -0.375, 4.5]],
    "fp8": [[224, -0.75]],
    "q5_k": [[45.5, 23, -1]],
    "grouped.codes": [1.5, -2],
}


def test_version_1_stays_as_it_is(path):
    """Users have stored such files, so this one is never made again."""
    loaded = cm.load(VERSION_1)
    assert {name: each.numpy().tolist() for name, each in loaded.items()} == VERSION_1_VALUES
    assert (loaded["grouped.codes"].dtype, loaded.metadata) == (cm.bfloat16, {"note": "version 1"})
    cm.save(path, dict(loaded), metadata=loaded.metadata)
    assert path.read_bytes() == VERSION_1.read_bytes()


def read_as_the_manual_says(described, tensors):
    """A transposed matrix of integer codes, by docs/files.md alone."""
    assert described["axis"] == 0
    parts = {kind: tensors[name] for kind, name in described["parts"].items()}
    (rows, length), bits = described["shape"][::-1], int(described["scheme"][1])
    block = re.search(r"block=(\w+)x(\w+)", described["scheme"]).groups()[::-1]
    down, across = (1 << 30 if each == "all" else int(each) for each in block)

    def fields(words, width):
        spread = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(rows, -1, width)
        return (spread @ (1 << np.arange(width)))[:, :length]

    def factor(kind, default):
        at = np.ix_(np.arange(rows) // down, np.arange(length) // (256 if kind.startswith("outer") else across))
        return parts[kind].astype(np.float32)[at] if kind in parts else np.float32(default)

    codes = fields(parts["codes"], 4 if "high_bits" in parts else bits)
    codes += fields(parts["high_bits"], bits - 4) << 4 if "high_bits" in parts else 0
    values = (codes if "offsets" in parts else codes - (codes >> bits - 1 << bits)).astype(np.float32)
    scale = factor("scales", 1) * factor("outer_scales", 1)
    return ((values - factor("zero_points", 0)) * scale + factor("offsets", 0) * factor("outer_offsets", 1)).T


@pytest.mark.parametrize(
    "scheme", ["q2f,block=16x32,scale=f16", "q4f,block=64,zero_point", "q8s,block=1xall,store=native", "q5_k", "q6_k"]
)
def test_the_manual_is_enough_to_read_a_file(path, scheme):
    weights, values = random_quantized((19, 269), scheme)
    cm.save(path, {"w": weights.mT})
    described = json.loads(split(path)[0]["__metadata__"]["coopmat.quantized"])["w"]
    np.testing.assert_array_equal(read_as_the_manual_says(described, safetensors.numpy.load_file(path)), values.T)


def test_no_file_library_is_imported_until_a_file_is_read():
    code = "import coopmat, sys; coopmat.load; print(sorted({'safetensors', 'gguf'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
