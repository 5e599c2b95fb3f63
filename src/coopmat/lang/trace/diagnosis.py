"""Turns whatever went wrong while tracing into an error at the user's line, which names the cause and the way out."""

from __future__ import annotations

import inspect
import math
import re
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from coopmat import lang
from coopmat.errors import CompileError, CoopmatError, LocatedError, Location, TargetLimitError, UnavailableError
from coopmat.ir import ops
from coopmat.lang.context import Trace, is_kernel_code, is_users, locate_user
from coopmat.lang.trace.rewrite import ACTIVATION
from coopmat.lang.trace.source import has_source
from coopmat.lang.values import NotConstantError, Traced, Value

# These have no file, so an error in one belongs to its caller.
_DATACLASS_METHOD = "__create_fn__."
# What to write for a function of Python's, NumPy's or PyTorch's, where coopmat's has another name.
_EQUIVALENTS = {
    **dict.fromkeys(("abs", "absolute", "fabs"), "abs(x)"),
    **dict.fromkeys(("clamp", "clip"), "min(max(x, low), high)"),
    **dict.fromkeys(("float_power", "pow", "power"), "x ** y"),
    **dict.fromkeys(("around", "round"), "coopmat.rint"),
    **{name: f"x.astype(coopmat.{name})" for name in ("float16", "float32", "float64", "int8", "int32", "int64")},
    "expit": "coopmat.sigmoid",
    "float": "x.astype(coopmat.float32)",
    "int": "x.astype(coopmat.int32)",
    "isinf": "abs(x) == math.inf",
    "isnan": "x != x",
    "log10": "coopmat.log(x) / math.log(10)",
    "square": "x * x",
}
_WAYS_OUT = "`coopmat.where` or `with coopmat.when(...)`"


def _equivalent(name: str) -> str | None:
    return _EQUIVALENTS.get(name) or (f"coopmat.{name}" if name in lang.__all__ else None)


def on_host(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A function that runs at compile time, and that says so if it fails on a run-time value."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (AttributeError, CompileError, TypeError, ValueError) as error:
            called_back = any(is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
            if called_back or not any(isinstance(each, Traced) for each in (*arguments, *keywords.values())):
                raise
            ours = _equivalent(name.rpartition(".")[2].lower())
            use = f"Use `{ours}`" if ours else "Use coopmat's own casts and math functions"
            origin = _origin(getattr(error, "subject", None), forgotten_only=True)
            message = f"`{name}` needs a constant, and this value is known only at run time. {use}"
            raise CompileError(f"{message}. Here {origin}" if origin else message) from None

    return call


def _sources(node: ops.Value) -> list[ops.Value]:
    """The values that it was computed from, and that were not computed themselves."""
    found, pending = {node: None}, [node]
    while pending:
        if isinstance(value := pending.pop(), ops.Pure):
            pending += (new := [each for each in ops.operands(value) if each not in found])
            found |= dict.fromkeys(new)
    return [each for each in found if not isinstance(each, ops.Pure | ops.Constant)]


def _origin(subject: object, *, forgotten_only: bool = False) -> str | None:
    """Why a value is not a constant, and how to make it one."""
    if not isinstance(subject, Value):
        return None
    sources = _sources(subject._node)
    parameters = [each for each in sources if isinstance(each, ops.Parameter) and each.source in ("value", "size")]
    numbers = [each for each in parameters if each.source == "value"]
    if numbers and len(numbers) == len(sources):
        kinds = {each.name: "float" if each.type.dtype.is_float else "int" for each in numbers}
        annotations = " and ".join(f"`{name}: coopmat.Const[{kind}]`" for name, kind in sorted(kinds.items()))
        return f"it comes from a run-time argument; to make that a constant, annotate it as {annotations}"
    if forgotten_only:
        return None
    if parameters and len(parameters) == len(sources):
        size = next(each for each in parameters if each.source == "size")
        shape = f"{size.name.rpartition('_size_')[0]}.shape[{size.axis}]"
        return f"it comes from `{shape}`, and an array's sizes are run-time values; pass the size as a `coopmat.Const`"
    table = "keep the table in an array: an argument, or `coopmat.private`"
    if any(isinstance(each, ops.BlockArgument) for each in sources):
        return (
            f"it comes from the variable of a `range` loop, which is a run-time loop; use `coopmat.unroll`, or {table}"
        )
    if variables := [each.variable.name for each in sources if isinstance(each, ops.Read)]:
        return f"`{variables[0]}` changes under run-time control; loop with `coopmat.unroll`, or {table}"
    return f"it depends on the thread or on an array's elements; to look something up with it, {table}"


def _explain(error: NotConstantError, code: CodeType) -> str:
    """`code` is the innermost that belongs to the kernel."""
    is_rewritten = ACTIVATION in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    sourceless = not is_rewritten and not has_source(code.co_filename)
    if not error.is_condition:
        functions = [] if is_rewritten else _functions_named(code)
        hints = [*functions, _origin(error.subject, forgotten_only=bool(functions))]
        hints += ["with no source file, a run-time loop is `with coopmat.loop(...)`"] if sourceless else []
        return ". ".join([error.message, *(hint[0].upper() + hint[1:] for hint in hints if hint)])
    if is_rewritten:
        why = (
            "A built-in such as `sorted`, `min(key=)` or `list.index` cannot branch on it; use `if` or `coopmat.where`"
        )
    elif sourceless:
        why = f"`if`, `while`, `and`, `or` and `not` take one only in code that has a source file; use {_WAYS_OUT}"
    elif code.co_flags & inspect.CO_GENERATOR:
        why = f"A generator cannot branch on it; use {_WAYS_OUT}"
    else:
        why = (
            f"`{code.co_name}` cannot branch on it, since Python calls it for you; call it yourself, or use {_WAYS_OUT}"
        )
    return f"{error.message}. {why}"


def _functions_named(code: CodeType) -> list[str]:
    """For code whose calls are not seen as they are made."""
    if {"math", "np", "numpy", "torch"}.isdisjoint(code.co_names):
        return []
    names = (name for name in code.co_names if hasattr(math, name) or isinstance(vars(np).get(name), np.ufunc))
    found = [f"`{ours}`" for name in names if (ours := _equivalent(name))]
    return [f"for a run-time value, use {' or '.join(found)}"] if found else []


def locate_error(error: Exception, state: Trace, home: CodeType) -> CoopmatError:
    """Any failure while tracing is the kernel's, at the innermost line that a user wrote."""
    frames = [
        (frame.f_code, Location(frame.f_code.co_filename, line))
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_kernel_code(frame.f_code.co_filename) and not frame.f_code.co_qualname.startswith(_DATACLASS_METHOD)
    ] or [(home, Location(home.co_filename, home.co_firstlineno))]
    # In a kernel of the library's, that is the line which called for it.
    lines = [line for _, line in frames if is_users(line.file)] or [locate_user()]
    code, location = frames[-1][0], lines[-1]
    if isinstance(error, RecursionError):
        message = "this calls itself under run-time control, or too deeply; write it as a loop"
        return CompileError(message, max(lines, key=lines.count))
    if isinstance(error, NotConstantError):
        return CompileError(_explain(error, code), location)
    if isinstance(error, LocatedError):
        error.location = error.location if error.location and is_users(error.location.file) else location
        return error
    if isinstance(error, CoopmatError):
        return (TargetLimitError if isinstance(error, UnavailableError) else CompileError)(str(error), location)
    unbound = re.search(r"variable '(.+?)'", str(error)) if isinstance(error, NameError) else None
    if unbound:
        reason = state.unbound.get(unbound[1], "it is not assigned on every run-time path that leads here")
        return CompileError(f"`{unbound[1]}` has no value: {reason}", location)
    hints = _functions_named(code) if "ufunc" in str(error) else []
    return CompileError("; ".join([f"{type(error).__name__}: {error}", *hints]), location)
