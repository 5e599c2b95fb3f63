"""Any GPU with a Vulkan 1.3 driver, through the system's loader."""

from __future__ import annotations

from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.device import Device
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.adapter import Adapter
from coopmat.runtime.vulkan.device import VulkanDevice
from coopmat.runtime.vulkan.loader import Instance, enumerate_all, system


def devices() -> list[Device]:
    """Discrete GPUs first, and software drivers last."""
    instance = Instance.shared()
    try:
        instance.check_process()
        handles = enumerate_all(instance.commands.EnumeratePhysicalDevices, vk.Handle, instance.handle)
        adapters = [Adapter(instance, handle) for handle in handles]
        supported = sorted((each for each in adapters if each.supported), key=lambda each: each.rank)
        found: list[Device] = [VulkanDevice(number, each) for number, each in enumerate(supported)]
    except DeviceError as error:
        raise UnavailableError(f"Vulkan found no device ({error}); {system().driver_cure}") from error
    if not found:
        seen = f" (it has {', '.join(each.description for each in adapters)})" if adapters else ""
        raise UnavailableError(f"this machine has no device with Vulkan 1.3{seen}; {system().driver_cure}")
    return found
