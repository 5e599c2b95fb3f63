"""Whatever a kernel reads at compile time may change, and nothing else makes it compile again."""

import array
import importlib
import math
import sys
import types
from dataclasses import dataclass

import numpy as np
import pytest
from language.kit import INPUTS, load_module, run

import coopmat as cm
from coopmat.lang import context

SCALE = 2
TABLE = {"offset": [1]}


def helper(x):
    return x * SCALE + TABLE["offset"][0]


class Settings:
    scale = 2

    @staticmethod
    def scaled(x):
        return x * Settings.scale


@dataclass(frozen=True)
class Scaled:
    factor: object

    def __call__(self, x):
        return x * self.factor


class Count(int):
    pass


def is_fresh(function):
    return run(function) == [function(x) for x in INPUTS.tolist()]


@pytest.fixture
def traces(monkeypatch):
    """Grows by one each time that a kernel is traced."""
    begun, begin = [], context.Trace.__init__
    monkeypatch.setattr(context.Trace, "__init__", lambda *arguments: begun.append(begin(*arguments)))
    return begun


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "SCALE", 5),
        lambda patch: patch.setitem(globals(), "helper", lambda x: x - 1),
        lambda patch: patch.setattr(helper, "__code__", (lambda x: x - 2).__code__),
        lambda patch: patch.setitem(TABLE, "offset", [9]),
        lambda patch: patch.setattr(Settings, "scale", 7),
        lambda patch: patch.setattr(Settings, "scaled", staticmethod(lambda x: -x)),
    ],
    ids=["global", "helper", "helper's code", "item", "class attribute", "method"],
)
def test_a_changed_global_is_seen(change, monkeypatch):
    def function(x):
        return helper(x) + 100 * Settings.scaled(x)

    before = run(function)
    change(monkeypatch)
    assert is_fresh(function) and run(function) != before


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: n, lambda held: held),
        (lambda n: Count(n), int),
        (lambda n: np.array([0, n]), lambda held: int(held[1])),
        (lambda n: array.array("i", [n]), lambda held: held[0]),
        (lambda n: slice(n, 9), lambda held: held.start),
        (lambda n: range(n, 0), lambda held: held.start),
        (lambda n: {"key": n}.get, lambda held: held("key")),
        (lambda n: Scaled(n), lambda held: held(1)),
        (lambda n: Scaled(n).__call__, lambda held: held(1)),
        (lambda n: types.SimpleNamespace(inner={n}), lambda held: max(held.inner)),
        (lambda n: lambda factor=n: factor, lambda held: held()),
    ],
)
def test_a_changed_capture_is_seen(make, read):
    def function(x):
        return x * read(held)

    for number in (2, 3):
        held = make(number)
        assert run(function) == (INPUTS * number).tolist()


def test_numbers_that_python_calls_equal_are_told_apart():
    for zero in (0.0, -0.0):
        assert set(run(lambda x, zero=zero: 1 / (abs(x) * zero), dtype=np.float32)) == {math.copysign(math.inf, zero)}
    types = [run(lambda x, one=one: (x.astype(cm.int8) * one).dtype.bits)[0] for one in (1, 1.0)]
    assert types == [8, 32]


def test_a_module_is_followed_however_it_is_reached(tmp_path, monkeypatch):
    module = load_module(tmp_path / "tuning.py", "SIZE = 2\ndef shift(x): return x + 1")
    monkeypatch.setitem(sys.modules, "tuning", module)
    holder = types.SimpleNamespace(module=module)

    def imported(x):
        from tuning import SIZE, shift

        return shift(x) * SIZE

    def use(held, x):
        return held.shift(x) * held.SIZE

    functions = lambda x: module.shift(x) * module.SIZE, lambda x: use(holder.module, x), imported
    for name, value in [("SIZE", 2), ("SIZE", 3), ("shift", lambda x: x - 4)]:
        setattr(module, name, value)
        assert all(map(is_fresh, functions))


def test_a_module_that_is_named_like_one_of_pythons_is_followed_too(tmp_path, monkeypatch):
    module = load_module(tmp_path / "wave.py", "SIZE = 2\ndef scaled(x): return x * SIZE")
    monkeypatch.setitem(sys.modules, "wave", module)
    for module.SIZE in (2, 3):
        assert is_fresh(module.scaled)


BRANCHING = """
def function(x):
    if x > 2:
        x += {}
    {}x *= 2
    return x
"""


def test_a_reloaded_module_runs_its_new_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "reloaded.py"
    path.write_text("")
    module = importlib.import_module("reloaded")
    monkeypatch.setitem(sys.modules, "reloaded", sys.modules.pop("reloaded"))
    for amount, indentation in [(1, ""), (10, ""), (10, "    "), (1, ""), (2, "")]:
        path.write_text(BRANCHING.format(amount, indentation))
        importlib.reload(module)
        assert is_fresh(lambda x: module.function(x))


@pytest.mark.parametrize("edit", [BRANCHING.format(7, ""), BRANCHING.format(1, "    "), "\n" * 9, "def broken("])
def test_a_file_edited_after_import_never_runs_as_edited(tmp_path, edit):
    original = BRANCHING.format(1, "")
    with_kernel = load_module(tmp_path / "first.py", original + "unused = cm.kernel(function)")
    without = load_module(tmp_path / "second.py", original)
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text("import coopmat as cm\n" + edit)
    assert is_fresh(with_kernel.function)
    with pytest.raises(cm.CompileError, match="has changed since `function` was imported"):
        run(without.function)


def test_an_inline_lambda_compiles_once_for_each_capture(traces):
    for factor in (11, 12, 11, 12, 11):
        assert run(lambda x: Scaled(factor)(x) + 1) == (INPUTS * factor + 1).tolist()  # noqa: B023
    assert len(traces) == 2


def test_sizes_and_run_time_numbers_do_not_compile_again(traces):
    @cm.kernel
    def fill(out: cm.View, value, step: cm.Const[int]):
        for i in range(0, out.shape[0], step):
            out[i] = value

    for size, value, step in [(4, 1.5, 1), (9, -2.0, 1), (5, 3.0, 2)]:
        out = np.zeros(size, np.float32)
        fill.launch(out, value, step, grid=1, device="cpu")
        assert out.tolist() == [0 if i % step else value for i in range(size)]
    assert len(traces) == 2
