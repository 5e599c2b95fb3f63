"""Finds the syntax tree that a function was compiled from."""

from __future__ import annotations
import __future__

import ast
import bisect
import contextlib
import copy
import dis
import itertools
import linecache
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType

from coopmat.cache import Bounded
from coopmat.edits import is_edited
from coopmat.errors import CompileError, Location

Definition = ast.FunctionDef | ast.Lambda

_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag
_INCIDENTAL = ("EXTENDED_ARG", "NOP", "POP_TOP", "PUSH_NULL")
_MAX_VERSIONS = 16
# The texts that each file has had while we watched, newest first.
_versions: Bounded[list[str]] = Bounded(1024)


def remember(file: str) -> list[str]:
    """Keeps the file's text as it is now, in case it is edited while its old code is still in use."""
    linecache.checkcache(file)
    text, texts = "".join(linecache.getlines(file)), _versions.get(file, [])
    if text:
        texts = [text, *(each for each in texts if each != text)][:_MAX_VERSIONS]
        _versions.put(file, texts)
    return texts


def has_source(file: str) -> bool:
    return bool(remember(file))


def find_definition(code: CodeType) -> Definition | None:
    """A private copy of the function's tree; None if it has no source, as when typed at a prompt."""
    file = code.co_filename
    texts = remember(file)
    edited = len(texts) > 1 or is_edited(file)
    for text in texts:
        candidates = [node for node in _definitions(text).get(code.co_firstlineno, ()) if _covers(node, code)]
        # An import hook, such as pytest's, makes code differ from its text, so compare them only if in doubt.
        if len(candidates) == 1 and not edited:
            return _copy(candidates[0], code)
        for node in (_copy(each, code) for each in reversed(candidates)):
            with contextlib.suppress(SyntaxError):
                if _outline(compile_definition(node, code)) == _outline(code):
                    return node
    if texts and edited:
        message = f"the file has changed since `{code.co_name}` was imported; reload it"
        raise CompileError(message, Location(file, code.co_firstlineno))
    return None


def _copy(node: Definition, code: CodeType) -> Definition:
    """With private names spelt as they are inside the function's class, since it is compiled outside."""
    node = copy.deepcopy(node)
    owners = re.findall(r"(?:^|\.)_*(\w+)(?=\.(?!<locals>))", code.co_qualname)
    for each in ast.walk(node) if owners else ():
        field = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg", ast.MatchAs: "name"}.get(type(each))
        if field and (name := getattr(each, field) or "").startswith("__") and not name.endswith("__"):
            setattr(each, field, f"_{owners[-1]}{name}")
    return node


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
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> object:
        if isinstance(step.argval, CodeType):
            return _outline(step.argval)
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else repr(step.argval)

    return [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step)) for step in steps]


def leaves_with_early(frame: FrameType) -> bool:
    """Whether the `with` block that is ending was left by `break`, `continue` or `return`.

    Its exception handler leads to where the block would otherwise have gone on.
    """
    steps = {step.offset: step for step in dis.get_instructions(frame.f_code)}
    following = dict(itertools.pairwise(steps))
    lines = {offset: step.positions and step.positions.lineno for offset, step in steps.items()}

    def next_line(offset: int) -> int | None:
        for _ in steps:
            name = steps[offset].opname
            jumps = name.startswith("JUMP") or (name.endswith("IF_TRUE") and lines[offset] == frame.f_lineno)
            if name.startswith("RETURN") or offset not in following:
                break
            if not jumps and name not in _INCIDENTAL and lines[offset] not in (frame.f_lineno, None):
                return lines[offset]
            offset = steps[offset].argval if jumps else following[offset]
        return None

    handlers = (at for at, step in steps.items() if step.opname == "WITH_EXCEPT_START" and lines[at] == frame.f_lineno)
    here = max(offset for offset in steps if offset <= frame.f_lasti)
    return next_line(next(handlers, here)) != next_line(here)
