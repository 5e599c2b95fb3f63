"""The library's kernels take one record of constants, and then run-time values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coopmat import ir
from coopmat.dtypes import DType
from coopmat.lang.trace.tracing import RunTime
from coopmat.launch import specialization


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
