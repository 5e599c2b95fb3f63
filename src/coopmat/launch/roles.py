"""What a parameter's annotation says of it: that it is a constant, an array, or a number of some type."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from types import FrameType, FunctionType
from typing import Annotated, Any, TypeVar, get_args

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.lang import View

T = TypeVar("T")

# Marks a parameter as a compile-time constant: `size: Const[int]`.
Const = Annotated[T, "coopmat.Const"]
# The role of an annotation that was left as text, and whose names cannot be found.
UNRESOLVED = object()

# For a module that imports these only for a type checker.
_BY_NAME = {"Const": Const, "View": View, **{dtype.name: dtype for dtype in dtypes.ALL}}


def enclosing_names(function: FunctionType) -> Mapping[str, Any]:
    """The local names of the functions and classes around its definition, of those that are still running."""
    names: dict[str, Any] = {}
    code = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(each is code for each in frame.f_code.co_consts):
            names, code = {**frame.f_locals, **names}, frame.f_code
        frame = frame.f_back
    return names


def role_of(annotation: Any, function: FunctionType, names: Mapping[str, Any]) -> object:
    """`Const`, `View`, an element type, `UNRESOLVED` or None."""
    if isinstance(annotation, str):
        try:
            return _role_of_text(ast.parse(annotation.strip(), mode="eval").body, function, names)
        except (SyntaxError, RecursionError):
            return None
    if type(annotation).__name__ == "TypeAliasType":
        return role_of(annotation.__value__, function, names)
    if get_args(Const)[1] in getattr(annotation, "__metadata__", ()):
        return Const
    return annotation if annotation is View or isinstance(annotation, DType) else None


def _role_of_text(node: ast.expr, function: FunctionType, names: Mapping[str, Any]) -> object:
    if isinstance(node, ast.BinOp):  # as in `cm.View | None`
        return _role_of_text(node.left, function, names) or _role_of_text(node.right, function, names)
    try:
        value = eval(compile(ast.Expression(node), "<annotation>", "eval"), function.__globals__, dict(names))
    except Exception:
        if isinstance(node, ast.Subscript):  # what is inside `Const[...]` does not matter
            return _role_of_text(node.value, function, names)
        return _BY_NAME.get(getattr(node, "id", None) or getattr(node, "attr", ""), UNRESOLVED)
    return role_of(value, function, names)
