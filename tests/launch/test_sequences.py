"""Tuples and lists of arrays, as data and as tables."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from conformance.harness import small

import coopmat as cm
from coopmat.launch import kernel, specialization


class Term(NamedTuple):
    weight: float
    values: object


@cm.kernel
def combine(outs, terms, *, skipped=()):
    i = cm.global_id(0)
    outs[0][i] = sum(term.weight * term.values[i] for term in terms)
    outs[1][0][i] = len(terms)
    for each in skipped:
        if i < 0:
            each[0] = 9


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], specialization.Specialization.trace
    monkeypatch.setattr(specialization.Specialization, "trace", lambda *given: made.append(0) or trace(*given))
    return made


@pytest.mark.parametrize("kind", ["coopmat", "numpy"])
def test_arrays_in_sequences_are_run_time_arguments(device, kind, traces):
    def put(data):
        return cm.asarray(data, device=device) if kind == "coopmat" else data

    for seed, weights in enumerate([(2, -1), (2, -1), (2, -1), (2, 5), (1, 2, 3)]):
        data, before = small(cm.float32, (len(weights), 32), seed), len(traces)
        outs, untouched = (put(np.zeros(32, "f4")), [put(np.zeros(32, "i4"))]), put(np.zeros(1, "f4"))
        terms = [Term(weight, put(row.copy())) for weight, row in zip(weights, data, strict=True)]
        combine.launch(outs, terms, skipped=[untouched], grid=1, workgroup=32, device=device)
        assert (np.asarray(outs[0]) == weights @ data).all() and (np.asarray(outs[1][0]) == len(weights)).all()
        assert np.asarray(untouched) == 0 and (seed not in (1, 2) or len(traces) == before)


def test_a_repeated_call_finds_each_array_and_tells_structures_apart(monkeypatch):
    @cm.kernel
    def count(first, second):
        for number, group in enumerate((first, second)):
            for each in group:
                each[0] += 10**number

    a, b, c = (cm.zeros(1, "i32", device="cpu") for _ in range(3))
    count.launch(second=[c], first=[a, b], grid=1)
    count.launch(second=[b, c], first=[a], grid=1)
    monkeypatch.setattr(kernel, "_launch", None)
    count.launch(second=[a], first=[c, b], grid=1)
    assert [each.numpy()[0] for each in (a, b, c)] == [12, 12, 21]


def test_tensors_in_a_list_are_not_written_while_tracing():
    torch = pytest.importorskip("torch")
    outs, skipped = (torch.zeros(4), [torch.zeros(4)]), [torch.zeros(1), np.zeros(1, "f4")]
    combine.launch(outs, [Term(3, torch.arange(4.0))], skipped=skipped, grid=4)
    assert outs[0].tolist() == [0, 3, 6, 9] and outs[0]._version and skipped[0] == skipped[1] == 0


@cm.kernel
def polynomial(x: cm.View, tables, as_data: cm.Const[bool]):
    coefficients, powers = tables
    if as_data:
        x[0] = coefficients[x[0].astype(cm.int32)]
    else:
        x[0] = sum(each * x[0] ** int(power) for each, power in zip(coefficients, powers, strict=True))


def test_numpy_tables_are_still_read_while_tracing(device):
    tables = np.float32([1, 10]), np.int32([0, 2])
    for as_data, expected in ((False, 11), (True, 20), (False, 31)):
        polynomial.launch(x := np.ones(1, "f4"), tables, as_data, grid=1, workgroup=1, device=device)
        assert x == expected
        tables[0][1] += 10


def test_tables_beside_data_must_be_marked():
    @cm.kernel
    def unmarked(outs, tables):
        outs[0][0] = int(tables[0][0])

    @cm.kernel
    def marked(outs, tables: cm.Const[tuple]):
        outs[0][0] = int(tables[0][0])

    arguments = (np.zeros(1, "i4"),), (np.array([7]),)
    with pytest.raises(cm.CompileError, match=r"(?s)needs a constant.*mark any that Python must read"):
        unmarked.launch(*arguments, grid=1)
    marked.launch(*arguments, grid=1)
    assert arguments[0][0] == 7


def test_an_export_names_each_array_and_may_fix_its_grid():
    spec = cm.Spec(32, "f32")
    compiled = combine.compile((spec, [spec]), [Term(1, spec)], target="gfx942", workgroup=256, grid="resident")
    assert [each["name"] for each in compiled.metadata["arrays"]] == ["outs[0]", "outs[1][0]", "terms[0][1]"]
    assert compiled.metadata["grid"] == [8 * cm.target("gfx942").processors, 1, 1]


def test_tensors_are_tables_only_where_they_cannot_be_data():
    torch = pytest.importorskip("torch")

    @cm.kernel
    def scale(x, tensors, then):
        x[0] *= float(tensors[0][1])
        then(tensors[0])

    scale.launch(x := np.full(1, 3, "f4"), [table := torch.tensor([0.0, 2])], lambda _: None, grid=1)
    with pytest.raises(cm.CompileError):
        scale.launch(x, [table], lambda each: each.add_(1), grid=1)
    assert x == 6 and table.tolist() == [0, 2]


@pytest.mark.parametrize("kind", ["numpy", "coopmat", "torch"])
@pytest.mark.parametrize("way", ["dict", "attribute", "capture"])
def test_a_store_to_an_array_that_is_no_argument_is_refused(kind, way):
    @cm.kernel
    def store(flag, holder, find):
        if flag[0] > 0:
            own = np.zeros(2)
            own[1] = 5  # which is the kernel's own, and Python's to fill
            find(holder)[0] = own[1]

    make = {"numpy": np.asarray, "coopmat": lambda x: cm.asarray(x, device="cpu")}.get(kind)
    array = (make or pytest.importorskip("torch").from_numpy)(np.zeros(1))
    holder, find = {
        "dict": ({"a": array}, lambda holder: holder["a"]),
        "attribute": (SimpleNamespace(a=array), lambda holder: holder.a),
        "capture": (None, lambda _: array),
    }[way]
    with pytest.raises(cm.CompileError, match=r"(?s)not a run-time argument.*find\(holder\)"):
        store.launch(np.zeros(1, "f4"), holder, find, grid=1)
    assert np.asarray(array) == 0
