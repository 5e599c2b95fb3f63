"""The simulator, as a device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from coopmat import ir
from coopmat.cache import Recent
from coopmat.dtypes import Number
from coopmat.errors import InvalidConfigError
from coopmat.runtime.device import Device
from coopmat.runtime.host import HostDevice, as_ndarray, host_bytes
from coopmat.runtime.origin import Interface, Origin
from coopmat.runtime.program import Argument, Grid, Program
from coopmat.runtime.tensor import Tensor
from coopmat.simulation import Operand, Simulation
from coopmat.simulation.simulation import RESIDENT_CLUSTERS
from coopmat.targets import Feature, Target


class SimulatedDevice(HostDevice):
    def __init__(self, target: Target, seed: int) -> None:
        self.name = f"sim:{target.name}"
        self.description = f"{target.name}, simulated with seed {seed}"
        # Printing is how kernels are debugged, so it works even where the real device has none.
        self.target = target.replace(features=target.features | {Feature.PRINT})
        self._simulated, self._seed = target, seed

    def __reduce__(self) -> tuple[Any, ...]:
        """Its name tells neither its seed nor what was replaced in its target."""
        return open_simulator, (self._simulated, self._seed)

    def _load(self, origin: Origin) -> Program:
        return SimulatedProgram(origin.kernel, self._seed)

    def _resident(self, program: Program) -> int:
        return RESIDENT_CLUSTERS * program.interface.cluster


class SimulatedProgram(Program):
    def __init__(self, kernel: ir.Kernel, seed: int) -> None:
        super().__init__(Interface.of(kernel))
        self._simulation, self._seed = Simulation(kernel), seed

    def dispatch(self, arguments: Sequence[Argument], scalars: Sequence[Number], grid: Grid, stream: int) -> None:
        operands = {number: _operand(each) for number, each in enumerate(arguments) if isinstance(each, Tensor)}
        self._simulation.run(operands, scalars, grid, self._seed)


def _operand(tensor: Tensor) -> Operand:
    data = host_bytes(tensor.memory)[: tensor.span[1] if tensor.size else 0]
    stored = tensor.dtype.numpy if tensor.dtype.kind != "bool" else data.dtype
    return Operand(data.view(stored), as_ndarray(tensor, data, dtype=stored))


_devices: Recent[Device] = Recent(64)


def open_simulator(target: Target, seed: int) -> Device:
    try:
        number = operator.index(seed)
    except TypeError:
        raise InvalidConfigError(f"a simulator's seed is an integer, not {seed!r}") from None
    return _devices.get((target, number), lambda: SimulatedDevice(target, number))
