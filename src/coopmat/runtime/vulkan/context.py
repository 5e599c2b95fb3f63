"""A logical device, and the lifetime of the objects made on it."""

from __future__ import annotations

import weakref
from ctypes import byref, c_float, pointer
from typing import Any

from coopmat.errors import DeviceError
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.adapter import Adapter
from coopmat.runtime.vulkan.loader import create, names
from coopmat.targets import vulkan


class Context:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.commands = adapter, adapter.instance.commands
        # Vulkan demands that the portability subset be enabled on any driver that lists it.
        extensions = [*vulkan.extensions_for(adapter.features), *adapter.extensions & {"VK_KHR_portability_subset"}]
        features = adapter.chain(vk.FEATURES, extensions)
        features.enable(adapter.features)
        queue = vk.DeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, queueCount=1, pQueuePriorities=pointer(c_float(1))
        )
        information = vk.DeviceCreateInfo(
            pNext=features.head, queueCreateInfoCount=1, pQueueCreateInfos=pointer(queue), **names([], extensions)
        )
        self.handle = create(self.commands.CreateDevice, adapter.handle, information)

    def create(self, owner: object, kind: str, information: Any) -> int:
        """An object of a kind such as "Fence", which lasts as long as `owner`."""
        return self.own(owner, f"Create{kind}", f"Destroy{kind}", byref(information))

    def own(self, owner: object, constructor: str, destructor: str, *arguments: Any) -> int:
        """Work in flight must hold on to `owner`. The finalizer comes first, so that an interrupt leaks nothing."""
        handle = vk.Handle()
        weakref.finalize(owner, self._destroy, destructor, handle).atexit = False
        try:
            getattr(self.commands, constructor)(self.handle, *arguments, None, byref(handle))
        except DeviceError:
            handle.value = 0  # a failure leaves it undefined
            raise
        return handle.value

    def _destroy(self, destructor: str, handle: vk.Handle) -> None:
        if handle.value and self.adapter.instance.usable:
            getattr(self.commands, destructor)(self.handle, handle, None)
