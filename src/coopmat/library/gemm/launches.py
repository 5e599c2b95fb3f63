"""A kernel launch as plain data, which a plan can run, describe or export."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from coopmat import ir
from coopmat.cache import Recent
from coopmat.dtypes import DType
from coopmat.lang.trace.tracing import RunTime, trace
from coopmat.library.gemm.spelling import key_for
from coopmat.quant.tensor import flatten, with_planes
from coopmat.runtime import Device, Grid, Origin, Program, Routine
from coopmat.targets import Target

_programs: Recent[Program] = Recent(512)


class Specialization(NamedTuple):
    """`function(constant, *arguments)` for arguments of these types. Equal ones make equal code."""

    function: Callable[..., None]
    constant: Any
    types: tuple[ir.ViewType | DType, ...]
    geometry: ir.Geometry

    def trace(self, target: Target) -> ir.Kernel:
        return trace(self.function, [self.constant, *map(RunTime, self.types)], target, self.geometry)

    def load(self, device: Device) -> Program:
        def make() -> Program:
            return device._load(Origin(lambda: self.trace(device.target), key_for(self, device.target)))

        return _programs.get((self, device), make)

    def launch(self, arguments: Sequence[Any], grid: Grid, device: Device, stream: int = 0) -> None:
        self.load(device).launch(flatten(arguments), grid, stream)


def open_up(routine: Routine, arguments: Iterable[Any]) -> list[Any]:
    """With the memory of each plane of each array left open."""
    return [with_planes(each, lambda plane: plane._replace(memory=routine.open())) for each in arguments]
