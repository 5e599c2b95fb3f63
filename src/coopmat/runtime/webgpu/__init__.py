"""Any GPU that the `wgpu` package reaches: through Vulkan, Metal or Direct3D 12."""

from __future__ import annotations

from coopmat.errors import UnavailableError
from coopmat.runtime.device import Device
from coopmat.worker import wgpu_worker


@wgpu_worker.runs
def devices() -> list[Device]:
    try:
        from coopmat.runtime.webgpu.device import enumerate_devices
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(
            'WebGPU needs the wgpu package; in a clone of coopmat, run `pip install ".[webgpu]"`'
        ) from error
    return list(enumerate_devices())
