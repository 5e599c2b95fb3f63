import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from products import assert_product, random
from support import open_device

import coopmat as cm
from coopmat import cli
from coopmat.bench import products, suites
from coopmat.bench.peers import NumPy
from coopmat.bench.weights import RandomWeights

A, B = random((9, 14), "f32"), random((14, 5), "f32")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds a.npy and b.npy. Gives its exit status or message, and its output."""
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["coopmat", *line.split()])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_files_in_any_order_multiply(run, where):
    open_device(where)
    results = []
    for a, b in [(A, B), (np.asfortranarray(A), B.astype(">f4")), (np.asfortranarray(A.astype(">f4")), B)]:
        np.save("a.npy", a)
        np.save("b.npy", b)
        assert run(f"matmul a.npy b.npy -o c.npy --device {where}")[0] == 0
        results.append(np.load("c.npy"))
        assert_product(results[-1], A, B)
    assert {(each.dtype.str, each.flags.c_contiguous) for each in results} == {(A.dtype.str, True)}


def test_vectors_and_batches_multiply_and_the_output_may_be_an_input(run):
    np.save("v.npy", B[:, 0])
    np.save("stack.npy", np.stack([A, -A]))
    assert run("matmul stack.npy v.npy -o stack.npy")[0] == run("matmul v.npy v.npy -o dot")[0] == 0
    assert_product(np.load("stack.npy"), np.stack([A, -A]), B[:, 0])
    assert_product(np.load("dot"), B[:, 0], B[:, 0])


def test_safetensors_hold_what_npy_cannot(run):
    a, b = random((9, 14), "bf16"), random((14, 5), "e4m3")
    safetensors.numpy.save_file({"x": a, "w": b}, "both.safetensors")
    assert "name one of its 2 tensors" in run("matmul both.safetensors b.npy")[0]
    assert "cannot name bf16" in run("matmul both.safetensors:x both.safetensors:w -o c.npy")[0]
    assert run("matmul both.safetensors:x both.safetensors:w -o c.safetensors")[0] == 0
    assert_product(safetensors.numpy.load_file("c.safetensors")["c"], a, b)


def test_the_output_never_replaces_other_tensors(run):
    safetensors.numpy.save_file({"x": A, "w": B}, "model.safetensors")
    for output in ("model.safetensors", "model.safetensors:x"):
        status, printed = run(f"matmul a.npy model.safetensors:w -o {output}")
        assert "'w' lost with it" in status and not printed
    assert set(cm.load("model.safetensors")) == {"x", "w"}
    assert [run("matmul a.npy b.npy -o y.safetensors:y")[0] for _ in range(2)] == [0, 0]


def _truncate(path, length):
    np.save(path, A)
    path.write_bytes(path.read_bytes()[:length])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "bad.npy: No such file"),
        (lambda path: path.mkdir(), "bad.npy: Is a directory"),
        (lambda path: _truncate(path, -10), "bad.npy: it is truncated: shape (9, 14) of float32 needs 10 more bytes"),
        (lambda path: _truncate(path, 40), "bad.npy: its header is truncated"),
        (lambda path: _truncate(path, 0), "bad.npy: it is not a .npy file"),
        (lambda path: path.write_bytes(pickle.dumps(A)), "bad.npy: it is not a .npy file"),
        (lambda path: np.save(path, A.astype(object)), "bad.npy: it holds pickled objects"),
        (lambda path: np.save(path, random((9, 14), "bf16")), "bad.npy: its element type |V2 is unknown"),
        (lambda path: np.save(path, A.astype("c8")), "bad.npy: element type complex64 is not supported"),
        (lambda path: np.save(path, A.T), "shapes (14, 9) and (14, 5) do not fit"),
    ],
)
def test_a_bad_file_gives_one_line_and_leaves_the_output_alone(run, tmp_path, make, message):
    make(tmp_path / "bad.npy")
    (tmp_path / "c.npy").write_text("precious")
    status, _ = run("matmul bad.npy b.npy -o c.npy")
    assert message in status
    assert "\n" not in status
    assert (tmp_path / "c.npy").read_text() == "precious"


def test_a_failure_exits_with_a_status_and_no_traceback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "coopmat", "matmul", "x.npy", "y.npy"], capture_output=True, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (1, b"coopmat: x.npy: No such file or directory\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul a.npy", "either two files"),
        ("matmul a.npy b.npy -o missing/c.npy", "folder does not exist"),
        ("matmul a.npy b.npy -o c.csv", "written as .npy or"),
        ("matmul --shape 3x4", "reads MxNxK"),
        ("matmul --shape 9999999999x9999999999x9999999999", "cannot hold"),
        ("export --target webgpu --shape 8x8x8 --dtype q4_0 -o kernels", "element type q4_0 is not supported"),
        ("bench tiny", "no suite named"),
        ("bench cpu --only 77x", "no case of cpu matches"),
    ],
)
def test_bad_options_are_named(run, line, message):
    assert message in run(line)[0]


@pytest.mark.parametrize("dtype", ["f16", "u8", "f32 --out-dtype i8"])
def test_generated_operands_are_timed_and_checked(run, dtype):
    status, output = run(f"matmul --shape 40x24x33 --dtype {dtype} --device cpu")
    assert status == 0
    assert [line.split()[0] for line in output.splitlines() if line[0] != " "] == [
        "device",
        "plan",
        "rate",
        "error",
        "result",
    ]


def test_devices_lists_configurations(run):
    assert "cpu: " in run("devices")[1]
    assert "64×(8…256)×16" in run("devices sim:sm_90a")[1]


def test_the_cache_can_be_shown_and_cleared(run, tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))
    cm.cache.write(b"x", "key")
    assert "1 entries" in run("cache --clear")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npy", "b.npy"]


@pytest.fixture
def quick_benchmarks(monkeypatch):
    monkeypatch.setattr(NumPy, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(NumPy, "rotated_bytes", 1)
    monkeypatch.setitem(
        suites.SUITES, "cpu", lambda: [products.Product(suites.Case(20, 30, 40, cm.float32, "TN", batch=2))]
    )


def test_a_benchmark_writes_its_results_and_a_picture(run, tmp_path, quick_benchmarks):
    status, output = run("bench cpu --json results.json --plot results.png")
    assert status == 0
    assert "against NumPy: geometric mean" in output
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert (case["case"], case["ratio"]) == ("f32 2x20x30x40 TN", case["peer_seconds"] / case["seconds"])
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_only_cuda_can_run_as_another_generation(run, quick_benchmarks):
    assert "only a CUDA device can run as sm_80" in run("bench cpu --as sm_80")[0]


def test_the_random_suite_is_new_each_time():
    assert set(suites.SUITES["random"]()) != set(suites.SUITES["random"]())


@pytest.mark.parametrize("scheme", ["q4_k", "e4m3,block=128x128"])
def test_a_benchmarks_random_weights_are_rows_of_their_pool(scheme):
    weights = RandomWeights(scheme, 700, 256)
    np.testing.assert_array_equal(weights.array.numpy(), weights.pool.numpy()[weights.picks])


def test_a_benchmark_refuses_to_time_a_wrong_result(run, quick_benchmarks, monkeypatch):
    def drops_a_term(a, b, **options):
        return cm.matmul(a[..., 1:], b[..., 1:, :], **options)

    monkeypatch.setattr(products, "matmul", drops_a_term)
    assert "is wrong under" in run("bench cpu")[0]


def test_a_benchmark_refuses_a_peer_that_may_have_been_slowed(run, quick_benchmarks, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    status, printed = run("bench cpu")
    assert "could run none" in status
    assert "unset OPENBLAS_CORETYPE," in printed
