"""Quotients and roots as IEEE gives them, from a GPU's estimates. Vulkan leaves roots of zero and infinity open."""

from __future__ import annotations

import math
from collections.abc import Callable

from coopmat.codegen.spirv.spec import Glsl, Op
from coopmat.codegen.spirv.terms import Term
from coopmat.dtypes import float32


def call(name: str, *arguments: Term) -> Term:
    """An IR operator on scalars, as a call to a function that the module defines once."""
    module, type = arguments[0].module, arguments[0].type

    def write(*parameters: int) -> int:
        return FUNCTIONS[name](*(Term(module, each, type) for each in parameters)).id

    function = module.function(name, type, [type] * len(arguments), write)
    return Term.emit(module, Op.FunctionCall, type, function, *(each.id for each in arguments))


def _is_approximate(x: Term) -> bool:
    """Whether division and square roots come from a GPU's estimates, and not from IEEE instructions."""
    return x.type.dtype is float32 and not x.module.target.software


def _divide(x: Term, y: Term) -> Term:
    """One Newton step makes exact quotients exact, which floor division depends on."""
    if not _is_approximate(x):
        return x / y
    scale = y.like(1).replaced(abs(y) > 2.0**126, 0.25)  # or the reciprocal would be flushed to zero
    x, y = x * scale, y * scale
    estimate = x / y
    better = estimate + (-estimate).fma(y, x) / y
    return estimate.replaced((abs(better) < math.inf) & (abs(better) > 0), better)


def _sqrt(x: Term) -> Term:
    root = x.apply(Glsl.Sqrt)
    if _is_approximate(x):
        root = root + (-root).fma(root, x) / (root + root)
    return root.replaced(x.equals(0) | x.equals(math.inf), x).replaced(x < 0, math.nan)


def _rsqrt(x: Term) -> Term:
    estimate = x.apply(Glsl.InverseSqrt) if x.type.dtype is float32 else 1 / x.apply(Glsl.Sqrt)
    return estimate.replaced(x.equals(0) | x.equals(math.inf), 1 / x).replaced(x < 0, math.nan)


FUNCTIONS: dict[str, Callable[..., Term]] = {"divide": _divide, "sqrt": _sqrt, "rsqrt": _rsqrt}
