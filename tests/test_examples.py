"""The examples, and the Python in the README and the docs, run as they are written."""

import re
import runpy
from pathlib import Path

import pytest
from support import open_device

ROOT = Path(__file__).parent.parent
# The WebGPU tests run their own examples, which need that back end's tools.
EXAMPLES = sorted(each for each in (ROOT / "examples").glob("*.py") if not each.name.startswith("webgpu_"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# One runs PyTorch's own compiler, and the other downloads a model.
SLOW_PAGES = "operators.md", "models.md"
PAGES = [
    pytest.param(each, marks=[pytest.mark.slow] if each.name in SLOW_PAGES else [])
    for each in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if BLOCK.search(each.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: each.stem)
def test_an_example_checks_its_own_result(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("target", ["sm_90a", "vulkan", "gfx942"])
@pytest.mark.parametrize("name", ["1_matmul", "2_shared_memory", "6_attention", "7_gated_mlp", "8_mixture_of_experts"])
def test_a_portable_example_runs_clean_on_other_targets(name, target, monkeypatch, capsys):
    monkeypatch.setenv("COOPMAT_DEVICE", f"sim:{target}")
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert f"right on sim:{target}" in capsys.readouterr().out


def lessons():
    """Each runs on Hopper's simulator and any GPU. The slow tests add one other device for each."""
    others = "cpu", "sim:gfx942", "sim:vulkan", "sim:webgpu", "sim:sm_80"
    for number, lesson in enumerate(sorted((ROOT / "examples" / "tiles").glob("*.py"))):
        for name in ("sim:sm_90a", "cuda", other := others[number % len(others)]):
            marks = [pytest.mark.slow] if name == other else []
            yield pytest.param(lesson, name, id=f"{lesson.stem}-{name}", marks=marks)


@pytest.mark.parametrize(("lesson", "name"), list(lessons()))
def test_a_lesson_on_tiles_checks_its_own_result(lesson, name, monkeypatch, capsys):
    device = open_device(name)
    monkeypatch.setenv("COOPMAT_DEVICE", name)
    runpy.run_path(str(lesson), run_name="__main__")
    assert f"right on {device}" in capsys.readouterr().out


def test_the_tutorial_lists_every_lesson():
    listed = set(re.findall(r"\]\(([\w/]+\.py)\)", (ROOT / "examples" / "README.md").read_text("utf-8")))
    found = (*(ROOT / "examples").glob("*.py"), *(ROOT / "examples" / "tiles").glob("*.py"))
    assert listed == {each.relative_to(ROOT / "examples").as_posix() for each in found}


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_a_pages_code_runs(page, tmp_path):
    """Its blocks are one script, each on the lines that it has in the page. Kernels need that to be a file."""
    text = page.read_text("utf-8")
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        first, code = text.count("\n", 0, block.start(1)), block[1].splitlines()
        lines[first : first + len(code)] = code
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text("\n".join(lines), "utf-8")
    for name in re.findall(r"""device ?[(=] ?"(cuda|vulkan|webgpu)""", "\n".join(lines)):
        open_device(name)
    if "import torch" in lines:
        pytest.importorskip("transformers" if page.name == "models.md" else "torch")
    runpy.run_path(str(script), run_name="__main__")
