"""NVIDIA GPUs, through the driver API."""

from __future__ import annotations

from coopmat.codegen.cuda.nvrtc import INSTALL_HINT
from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.device import Device, UnusableHardwareError


def devices() -> list[Device]:
    try:
        from coopmat.runtime.cuda.device import check_driver, enumerate_devices
        from coopmat.runtime.cuda.driver import api, check
    except ImportError as error:
        raise UnavailableError(f"CUDA needs cuda-bindings; {INSTALL_HINT}") from error
    try:
        check(api.cuInit(0))
        check_driver()
        found, refusals = enumerate_devices()
    except UnavailableError as error:
        raise UnusableHardwareError(str(error)) from None
    except (RuntimeError, DeviceError) as error:
        if "NOT_INITIALIZED" in str(error):  # the parent had started the driver
            raise UnavailableError(
                "CUDA cannot be used after `fork`; start child processes with the `spawn` method"
            ) from error
        answer = f" ({error})" if isinstance(error, DeviceError) else ""
        raise UnavailableError(f"CUDA needs an NVIDIA GPU and its driver{answer}") from error
    if not found:
        raise UnavailableError("; ".join(refusals) or "CUDA needs an NVIDIA GPU")
    return list(found)
