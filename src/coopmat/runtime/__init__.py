"""Devices, their memory, and launching kernels on them."""

from coopmat.runtime.device import Device
from coopmat.runtime.origin import Origin
from coopmat.runtime.program import Argument, Grid, Program
from coopmat.runtime.registry import device, devices, simulator
from coopmat.runtime.routine import Routine
from coopmat.runtime.tensor import Memory, Tensor

__all__ = [
    "Argument",
    "Device",
    "Grid",
    "Memory",
    "Origin",
    "Program",
    "Routine",
    "Tensor",
    "device",
    "devices",
    "simulator",
]
