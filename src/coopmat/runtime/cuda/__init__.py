"""NVIDIA GPUs, through the driver API."""

from __future__ import annotations

import sys

from coopmat.codegen.cuda.nvrtc import INSTALL_HINT
from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.device import Device, UnusableHardwareError

_DRIVER_CURE = "if there is such a GPU, install NVIDIA's driver until `nvidia-smi` lists it" + (
    ", and start any container with `--gpus all`" if sys.platform == "linux" else ""
)


def devices() -> list[Device]:
    if sys.platform == "darwin":
        raise UnavailableError("macOS has no CUDA; its GPUs run through Vulkan and WebGPU")
    try:
        from coopmat.runtime.cuda.device import check_driver, enumerate_devices
        from coopmat.runtime.cuda.driver import api, check
    except ImportError as error:
        raise UnavailableError(f"CUDA needs an NVIDIA GPU, and cuda-bindings; {INSTALL_HINT}") from error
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
        raise UnavailableError(f"CUDA needs an NVIDIA GPU and its driver{answer}; {_DRIVER_CURE}") from error
    if not found:
        raise UnavailableError("; ".join(refusals) or "CUDA needs an NVIDIA GPU")
    return list(found)
