"""Finds the syntax tree that a function was compiled from, and what its code refers to."""

from __future__ import annotations

import ast
import copy
import dis
import linecache
import os
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType

from coopmat.errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda

_IMPORTED_AT = time.time()
_FUTURE_ANNOTATIONS = annotations.compiler_flag  # type: ignore[name-defined]
# Every text that each file has had while we watched, oldest first.
_versions: dict[str, dict[str, None]] = {}


def remember(file: str) -> list[str]:
    """Keeps the file's text as it is now, in case it is edited while its old code is still in use."""
    linecache.checkcache(file)
    texts = _versions.setdefault(file, {})
    if text := "".join(linecache.getlines(file)):
        texts[text] = None
    return list(texts)


def find_definition(code: CodeType) -> Definition | None:
    """A private copy of the function's tree; None if it has no source, as when typed at a prompt."""
    file = code.co_filename
    texts = remember(file)
    untouched = len(texts) == 1 and not (os.path.exists(file) and os.path.getmtime(file) > _IMPORTED_AT)
    for text in reversed(texts):
        candidates = [node for node in _definitions(text).get(code.co_firstlineno, ()) if _covers(node, code)]
        if candidates:
            node = copy.deepcopy(candidates[-1])
            if untouched or _outline(compile_definition(node, code)) == _outline(code):
                return node
    if texts and not untouched:
        message = f"the file has changed since `{code.co_name}` was imported; reload it"
        raise CompileError(message, Location(file, code.co_firstlineno))
    return None


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """A file's functions by first line, outer ones first."""
    found: dict[int, list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = getattr(node, "decorator_list", None) or [node]
            found.setdefault(first[0].lineno, []).append(node)
    return found


def _covers(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef) or code.co_name != "<lambda>":
        return getattr(node, "name", None) == code.co_name
    # Several lambdas may share a line.
    body = node.body
    return all(
        (body.lineno, body.col_offset) <= (line, column) and (last, end) <= (body.end_lineno, body.end_col_offset)
        for line, last, column, end in code.co_positions()
        if line and last and column is not None and end
    )


def compile_definition(node: Definition, like: CodeType, free: Sequence[str] = ()) -> CodeType:
    """Compiles one function, with the free variables of `like` and `free`."""
    inner: ast.stmt = ast.Expr(node) if isinstance(node, ast.Lambda) else copy.copy(node)
    if isinstance(inner, ast.FunctionDef):
        inner.name, inner.decorator_list = "<inner>", []  # its own name must keep meaning what it did
    outer = ast.parse(f"def outer({', '.join((*like.co_freevars, *free))}): pass")
    assert isinstance(outer.body[0], ast.FunctionDef)
    outer.body[0].body = [inner]
    flags = like.co_flags & _FUTURE_ANNOTATIONS
    module = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", flags, dont_inherit=True)
    *_, code = _nested(next(_nested(module)))
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def _nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def _outline(code: CodeType) -> list[object]:
    """What the code does, less the details that depend on the module around it."""
    incidental = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
    return [
        _outline(step.argval) if isinstance(step.argval, CodeType)
        else step.opname if step.opcode in dis.hasjrel or step.arg is None
        else repr(step.argval)
        for step in dis.get_instructions(code)
        if step.opname not in incidental
    ]  # fmt: skip


@lru_cache(maxsize=4096)
def _names(code: CodeType, opnames: tuple[str, ...]) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in opnames)
    return tuple(dict.fromkeys((*own, *(name for inner in _nested(code) for name in _names(inner, opnames)))))


def global_names(code: CodeType) -> tuple[str, ...]:
    return _names(code, ("LOAD_GLOBAL",))


def attribute_names(code: CodeType) -> tuple[str, ...]:
    return _names(code, ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))


def imported_names(code: CodeType) -> tuple[str, ...]:
    return _names(code, ("IMPORT_NAME",))


def closure_values(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(None)
    return values
