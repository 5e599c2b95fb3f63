"""A pipe on Windows has only its code page, and printing anything else raises."""

import ast
from pathlib import Path

import coopmat as cm


def test_every_string_fits_the_western_code_page():
    unfit = []
    for path in Path(cm.__file__).parent.rglob("*.py"):
        if not fits(source := path.read_text(encoding="utf-8")):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
            strings = (each for each in nodes if isinstance(each, ast.Constant) and each not in docstrings)
            unfit += [f"{path}:{each.lineno}" for each in strings if not fits(str(each.value))]
    assert not unfit


def fits(text):
    return text.encode("cp1252", "ignore").decode("cp1252") == text
