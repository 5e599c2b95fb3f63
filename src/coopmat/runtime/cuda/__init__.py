"""NVIDIA GPUs, through the driver API."""

from __future__ import annotations

from coopmat.codegen.cuda.nvrtc import INSTALL_HINT
from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.device import Device


def devices() -> list[Device]:
    try:
        from coopmat.runtime.cuda.device import enumerate_devices
    except ImportError as error:
        raise UnavailableError(f"CUDA needs cuda-bindings; {INSTALL_HINT}") from error
    try:
        found = enumerate_devices()
    except (RuntimeError, DeviceError) as error:
        if "NOT_INITIALIZED" in str(error):  # the parent had started the driver
            raise UnavailableError(
                "CUDA cannot be used after `fork`; start child processes with the `spawn` method"
            ) from error
        raise UnavailableError("CUDA needs an NVIDIA GPU and its driver, version 580 or later") from error
    if not found:
        raise UnavailableError("CUDA needs an NVIDIA GPU of the Turing generation or later")
    return list(found)
