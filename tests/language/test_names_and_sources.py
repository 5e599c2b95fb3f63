"""Any name is safe, and code needs no source file."""

import numpy as np
import pytest
from language.kit import load_module

import coopmat as cm

NAMES = "half", "float", "größe", "main", "kernel", "threadIdx", "__shared__", "_", "v1", "名前", "left", "f32", "var"
NAMED = """
@cm.kernel
def {0}({1}: cm.View, {2}: cm.View, {3}):
    {4} = cm.shared(4, cm.int32)
    {5} = 0
    for {6} in range({3}):
        if 0 < {6} <= {3}:
            {5} += {1}[{6}]
    {4}[0] = {5}
    {2}[0] = {4}[0]
"""


@pytest.mark.parametrize("turn", range(0, len(NAMES), 2))
def test_any_name_is_safe(tmp_path, turn):
    names = (NAMES * 2)[turn : turn + 7]
    kernel = getattr(load_module(tmp_path / "named.py", NAMED.format(*names)), names[0])
    for device in ("cpu", "sim:sm_90a"):
        out = np.zeros(1, np.int32)
        kernel.launch(np.int32([5, 6, 7]), out, 3, grid=1, workgroup=1, device=device)
        assert out.tolist() == [13]
    assert kernel.compile(np.int32([5, 6, 7]), out, 3, target="sm_90a").binary


def typed_at_a_prompt(body):
    scope = {"cm": cm}
    exec(compile(f"@cm.kernel\ndef function(out, n):\n    i = cm.local_id(0)\n{body}", "<stdin>", "exec"), scope)
    out = np.zeros(4, np.int32)
    scope["function"].launch(out, 3, grid=1, workgroup=4, device="sim:sm_90a")
    return out.tolist()


def test_code_with_no_source_has_branches_and_loops():
    body = """
    total = cm.private(1, cm.int32)
    for weight in range(1, 3):
        with cm.loop(n) as j:
            with cm.when(j < i):
                total[0] += weight * (j + 1)
    out[i] = cm.where(i == 0, -1, total[0])
    """
    assert typed_at_a_prompt(body) == [-1, 3, 9, 18]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    if i > 0: out[i] = 1", "coopmat.when"),
        ("    for j in range(n): out[i] = j", "coopmat.loop"),
        ("    with cm.when(i > 0): n = 1", "`n` cannot change here"),
        ("    with cm.loop(n): i += 1", "`i` cannot change here"),
        ("    with cm.when(i > 0): x = i + 1\n    out[i] = x", "outside the run-time block"),
        ("    with cm.when(i > 0): return\n    out[i] = 1", "leaving a `with` block early"),
        (
            "    for j in (1, 2):\n        with cm.when(i > j): break\n        out[i] = j",
            "leaving a `with` block early",
        ),
        ("    for j in (1, 2):\n        with cm.when(i > j): continue\n        out[i] = j", "leaving a `with` block"),
    ],
)
def test_code_with_no_source_is_told_what_it_cannot_do(body, message):
    with pytest.raises(cm.CompileError, match=message) as caught:
        typed_at_a_prompt(body)
    assert caught.value.location.file == "<stdin>"


ANNOTATED = """
from __future__ import annotations
import typing
import coopmat as cm
from coopmat import Const as Fixed, int64 as long

Index, Size = cm.int64, cm.Const[int]

class Types:
    Index = cm.int64

def make():
    Local = cm.int64

    @cm.kernel
    def scale(out: cm.View, n: {}, size: {}):
        out[0] = n * 2**24 + len([0] * size)

    return scale

scale = make()
Later = cm.int64
"""


def annotated(number, constant):
    exec(ANNOTATED.format(number, constant), scope := {})
    scope["scale"].launch(out := np.zeros(1, np.int64), 200, 0, grid=1, workgroup=1, device="sim:sm_80")
    return out[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "annotations",
    [
        ("Index", "Size"),
        ("long", "Fixed[int]"),
        ("Types.Index", "Fixed[Undefined]"),
        ("Local", "'Size'"),
        ("Later", "absent.Const[int]"),
        ("None | Index", "typing.Annotated[Size, 'rows']"),
    ],
)
def test_an_annotation_that_is_text_means_what_it_names(annotations):
    assert annotated(*annotations) == 3355443200


def test_an_annotation_that_names_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="`n: Undefined` in `scale` is ignored"):
        annotated("Undefined", "Size")


def test_code_with_no_source_is_told_of_our_math():
    for call in ("math.exp(i)", "np.exp(i)"):
        with pytest.raises(cm.CompileError, match=r"use `coopmat\.exp`"):
            typed_at_a_prompt(f"    import math, numpy as np\n    out[i] = {call}")
