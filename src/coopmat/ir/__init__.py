"""The typed, structured representation that the language produces and every back end consumes."""

from coopmat.ir import operations as ops
from coopmat.ir.kernel import Kernel
from coopmat.ir.printer import format_kernel
from coopmat.ir.types import Buffer, Geometry, Mbarriers, TensorMap, Type, Variable, ViewType
from coopmat.ir.validator import validate

__all__ = [
    "Buffer",
    "Geometry",
    "Kernel",
    "Mbarriers",
    "TensorMap",
    "Type",
    "Variable",
    "ViewType",
    "format_kernel",
    "ops",
    "validate",
]
