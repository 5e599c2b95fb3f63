"""What `fast_math` makes of f32 functions: the hardware's estimates, with no guards and no refinement."""

from __future__ import annotations

import math
from typing import cast

from coopmat.dtypes import float32
from coopmat.ir import ops
from coopmat.lang.context import builder, current


def _applies(operand: ops.Value) -> bool:
    trace = current()
    return trace.fast_math and operand.type.dtype is float32 and bool(trace.target._estimates)


def function(name: ops.UnaryOperator, x: ops.Value) -> ops.Value | None:
    """None if the exact function is to be used."""
    if not _applies(x):
        return None
    build = builder()
    if f"fast_{name}" in current().target._estimates:
        return build.unary(cast(ops.UnaryOperator, f"fast_{name}"), x)
    if name == "exp":
        return build.unary("fast_exp2", build.binary("multiply", x, math.log2(math.e)))
    if name == "log":
        return build.binary("multiply", build.unary("fast_log2", x), math.log(2))
    return None


def quotient(x: ops.Value, y: ops.Value) -> ops.Value | None:
    if not _applies(x):
        return None
    build = builder()
    if isinstance(y, ops.Constant):
        return build.binary("multiply", x, 1 / y.value) if 2.0**-126 <= abs(y.value) <= 2.0**126 else None
    reciprocal = build.unary("fast_reciprocal", y)
    return reciprocal if isinstance(x, ops.Constant) and x.value == 1 else build.binary("multiply", x, reciprocal)
