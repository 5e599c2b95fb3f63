"""Neither a slip on the command line nor a signal costs a file, or leaves a draft."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from files.kit import assert_same, write_gguf
from products import random
from typer.testing import CliRunner

import coopmat as cm
from coopmat import drafts
from coopmat.cli import app

W = random((4, 32), "f32")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", W)
    safetensors.numpy.save_file({"w": W}, "in.safetensors")


def run(line):
    return CliRunner().invoke(app, shlex.split(line))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def precious(name):
    whole = safetensors.numpy.save({"other": W})
    if name == "tuned.safetensors":  # the input's names, and weights of its own
        cm.save(name, {"w": 2 * W})
    elif name == "gguf-blob":
        write_gguf(name, {"other": W})
    else:
        cut = {"partial.safetensors": whole[:-9], "partial-blob": whole[:20], "sparse.safetensors": bytes(99)}
        Path(name).write_bytes(cut.get(name, whole))
    return contents()


NAMES = [*(f"{each}.safetensors" for each in ("shard", "tuned", "partial", "sparse")), "partial-blob", "gguf-blob"]


@pytest.mark.parametrize("name", [*NAMES, "misnamed.npy"])
def test_no_command_replaces_weights_unasked(name):
    before = precious(name)
    for line in (
        "quantize in.safetensors {} --scheme q4_0",
        "matmul w.npy w.npy --transpose-b -o {}",
        "bench cpu --json {}",
    ):
        error = run(line.format(name)).exception
        assert isinstance(error, cm.FileError) and name in str(error)
        assert contents() == before
    assert run(f"quantize in.safetensors {name} --scheme q4_0 --force").exit_code == 0
    assert list(cm.load(name)) == ["w"]


def test_quantize_replaces_its_own_output_and_an_empty_file():
    Path("out.safetensors").touch()
    for options in ("q4_0 --skip w", "q4_0", "q4_0", "q8_0"):
        assert run(f"quantize in.safetensors out.safetensors --scheme {options}").exit_code == 0
    assert_same(cm.load("out.safetensors")["w"], cm.quantize(W, "q8_0").numpy())


def test_a_read_only_file_is_never_replaced():
    plan = cm.plan(W, W.T, target="webgpu", strategy="naive")
    cm.save("out.safetensors", {"w": cm.quantize(W, "q4_0")})
    for path in (Path("out.safetensors"), Path("w.npy"), plan.export("code")):
        path.chmod(0o444)
    before = contents()
    for write in (lambda: cm.save("out.safetensors", {}), lambda: plan.export("code")):
        with pytest.raises(cm.FileError, match="is read-only"):
            write()
    for line in ("quantize in.safetensors out.safetensors --scheme q8_0 --force", "matmul --shape 1x1x1 -o w.npy"):
        assert "is read-only" in str(run(line).exception)
    assert contents() == before


ENDED_WHILE_WRITING = """
import os, sys, threading, time
from pathlib import Path
from coopmat import drafts

def fill(file):
    file.write(b"half")
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(20)

if sys.argv[2] == "named":
    drafts._open_nameless = lambda parent: None
thread = threading.Thread(target=drafts.replace, args=(Path("in.safetensors"), fill))
thread.start() if sys.argv[2] == "thread" else thread.run()
"""


@pytest.mark.parametrize(("name", "how"), [("TERM", "named"), ("HUP", "named"), ("TERM", "thread"), ("KILL", "main")])
def test_a_signal_ends_the_process_and_leaves_no_draft(name, how):
    if how != "named" and sys.platform != "linux":
        pytest.skip("only Linux has nameless files")
    before, number = contents(), getattr(signal, f"SIG{name}")
    script = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n{ENDED_WHILE_WRITING}"
    assert subprocess.run([sys.executable, "-c", script, str(int(number)), how]).returncode == -number
    assert contents() == before


def test_saving_needs_no_hard_links_and_leaves_the_handlers_as_they_were(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(drafts.os, "link", refuse)
    before = signal.getsignal(signal.SIGTERM)
    cm.save("out.safetensors", {"w": W})
    assert_same(cm.load("out.safetensors")["w"], W)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    "line",
    ["quantize in.safetensors out.safetensors --scheme q4_0", "matmul w.npy w.npy --transpose-b -o out.safetensors"],
)
def test_a_file_is_written_after_the_reader_of_the_output_has_gone(line):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "coopmat", *line.split()]
    status = subprocess.run(command, stdout=writing, stderr=writing, env=os.environ | {"COOPMAT_DEVICE": "cpu"})
    os.close(writing)
    assert (status.returncode, len(cm.load("out.safetensors"))) == (0, 1)


def test_a_folder_replaces_only_its_own_output(monkeypatch):
    monkeypatch.setattr("coopmat.cli.models._SHARD_BYTES", 100)
    for folder in (Path("model"), Path("other")):
        folder.mkdir()
        cm.save(folder / "model.safetensors", {"embed.weight": W, "up.weight": W, "down.weight": -W})
        (folder / "config.json").write_text("{}")
    Path("model/tokenizer.json").write_text("tokens")
    for options in ("q8_0", "q4_k --method search --embeddings q8_0", "q4_0"):
        assert run(f"quantize model out --scheme {options}").exit_code == 0
    assert_same(cm.load("out")["down.weight"], cm.quantize(-W, "q4_0").numpy())
    assert_same(cm.load("out")["embed.weight"], W)
    assert len(list(Path("out").glob("*.safetensors"))) == 3 and Path("out/tokenizer.json").read_text() == "tokens"
    cm.save("other/model.safetensors", {"up.weight": W * np.nan})
    before = contents()
    for line, message in [
        ("model other", "holds other files"),
        ("other out", "holds other tensors"),
        ("other out --force", "is nan"),
        ("other new", "is nan"),
        ("model model/. --force", "it is the input"),
        ("model model/model.safetensors --force", "it is the input"),
        ("model w.npy --force", "not a folder"),
    ]:
        assert message in str(run(f"quantize {line} --scheme q4_0").exception)
    assert contents() == before
    assert run("quantize model other --scheme q4_0 --force").exit_code == 0
    assert cm.load("other").keys() == cm.load("model").keys()
