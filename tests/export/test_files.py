"""What exporting does to a folder, from Python and from the command line."""

import errno
import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

import coopmat as cm
from coopmat import targets
from coopmat.cli import app


def planned(dtype="f32", target="apple7"):
    return cm.plan(cm.Spec((8, 8), dtype), cm.Spec((8, 8), dtype), strategy="naive", target=target)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("target", targets.NAMES)
def test_every_target_writes_just_the_files_that_it_names(tmp_path, target):
    if cm.target(target).language == "cuda":
        pytest.importorskip("cuda.bindings")
    planned(target=target).export(tmp_path / "new" / "folder")
    files = contents(tmp_path / "new" / "folder")
    manifest = json.loads(files.pop("manifest.json"))
    assert manifest["target"] == cm.target(target).name
    assert files.keys() == {launch[key] for launch in manifest["launches"] for key in ("source", "binary")} - {None}
    assert all(manifest["launches"][0]["entry_point"].encode() in data for data in files.values())


def test_other_files_stay_and_equal_plans_write_equal_bytes(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    planned().export(tmp_path)
    first = contents(tmp_path)
    planned("f16").export(str(tmp_path))
    assert contents(tmp_path).keys() == first.keys() and contents(tmp_path) != first
    planned().export(tmp_path)
    assert contents(tmp_path) == first and notes.read_text() == "mine"
    assert {path.stat().st_mode for path in tmp_path.iterdir()} == {notes.stat().st_mode}


def fail(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_leaves_the_old_export(tmp_path, monkeypatch):
    planned().export(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(cm.FileError, match="No space left"):
        planned("f16").export(tmp_path)
    assert contents(tmp_path) == before


def test_no_manifest_outlives_its_code(tmp_path, monkeypatch):
    planned().export(tmp_path)
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda old, new: (fail if new.suffix == ".json" else replace)(old, new))
    with pytest.raises(cm.FileError):
        planned("f16").export(tmp_path)
    assert list(contents(tmp_path)) == ["matmul_kernel.metal"]


def test_what_is_not_a_folder_is_refused(tmp_path):
    (file := tmp_path / "file").write_text("mine")
    for path in (file, file / "within", f"{tmp_path}/a\0b"):
        with pytest.raises(cm.FileError, match="cannot export to"):
            planned().export(path)
    with pytest.raises(TypeError, match="must be a path"):
        planned().export(None)
    assert contents(tmp_path) == {"file": b"mine"}


def command(folder, **changes):
    options = {"target": "gfx1201", "shape": "64x48x32", "dtype": "i8", "strategy": "naive"} | changes
    words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    return CliRunner().invoke(app, ["export", *words, "-o", str(folder)])


@pytest.mark.parametrize(
    ("options", "arrays"),
    [
        ({}, [("i8", 1), ("i8", 1), ("i32", 1)]),
        ({"b_layout": "column", "out_dtype": "f32"}, [("i8", 1), ("i8", 0), ("f32", 1)]),
        ({"a_layout": "column", "out_layout": "column", "dtype": "bf16"}, [("bf16", 0), ("bf16", 1), ("bf16", 0)]),
    ],
)
def test_the_command_takes_types_and_layouts(tmp_path, options, arrays):
    result = command(tmp_path, **options)
    assert result.exit_code == 0 and "naive for 64×48×32 on gfx1201" in result.output
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [(each["dtype"], each["unit_axis"]) for each in manifest["arrays"]] == arrays


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"shape": "64x48"}, "MxNxK"),
        ({"target": "gfx803"}, "gfx1201"),
        ({"dtype": "f17"}, "bf16"),
        ({"strategy": "tuned"}, "real operands"),
        ({"target": "apple7", "dtype": "f64"}, "f64"),
    ],
)
def test_the_command_refuses_bad_options_and_writes_nothing(tmp_path, options, complaint):
    result = command(tmp_path / "folder", **options)
    assert result.exit_code != 0 and complaint in result.output + str(result.exception)
    assert not contents(tmp_path)
