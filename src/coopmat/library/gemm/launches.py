"""The library's kernels take one record of constants, and then run-time values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from coopmat import ir
from coopmat.dtypes import DType
from coopmat.lang.trace.tracing import RunTime
from coopmat.launch import specialization
from coopmat.launch.formulas import Size
from coopmat.quant.tensor import Encoded
from coopmat.runtime import Argument, Memory

# Makes scratch memory for a named array of so many elements, which kernels will take as that type.
Allocate = Callable[[str, Size, ir.ViewType], Memory]


class Specialization(specialization.Specialization):
    """`function(constant, *arguments)` for arguments of these types."""

    def __init__(
        self,
        function: Callable[..., None],
        constant: Any,
        types: tuple[ir.ViewType | DType, ...],
        geometry: ir.Geometry,
    ) -> None:
        super().__init__(function, (constant, *map(RunTime, types)), geometry)

    @property
    def constant(self) -> Any:
        return self.arguments[0]


class Launch(NamedTuple):
    specialization: Specialization
    arguments: list[Argument | Encoded]
    grid: tuple[Size, Size, Size]
