"""Runs kernels on the host's own cores."""

from __future__ import annotations

from coopmat.runtime.cpu.device import CpuDevice
from coopmat.runtime.device import Device
from coopmat.targets import as_target

__all__ = ["CpuDevice", "devices"]


def devices() -> list[Device]:
    return [CpuDevice(as_target("cpu"))]
