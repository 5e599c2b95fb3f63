"""The system's Vulkan loader, and our one instance."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p, pointer
from typing import Any, NamedTuple

from coopmat.errors import DeviceError, UnavailableError
from coopmat.runtime.vulkan import structures as vk
from coopmat.targets import vulkan

VALIDATION_SWITCH = "COOPMAT_VULKAN_VALIDATE"
API_VERSION = vulkan.VERSION[0] << 22 | vulkan.VERSION[1] << 12


class _System(NamedTuple):
    # The loader's names, and then those of a driver that can stand in for it.
    libraries: tuple[str, ...]
    # Where they are sought when the system's own search fails.
    folders: tuple[str, ...]
    loader_cure: str
    driver_cure: str


_FROM_THE_MAKER = "install the current driver from your GPU's maker"
_FROM_HOMEBREW = "run `brew install vulkan-loader molten-vk`, or install LunarG's Vulkan SDK"
_SYSTEMS = {
    "win32": _System(("vulkan-1.dll",), (), _FROM_THE_MAKER, _FROM_THE_MAKER),
    "darwin": _System(
        ("libvulkan.1.dylib", "libvulkan.dylib", "libMoltenVK.dylib"),
        ("$VULKAN_SDK/lib", "/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib"),
        _FROM_HOMEBREW,
        _FROM_HOMEBREW,
    ),
    "linux": _System(
        ("libvulkan.so.1", "libvulkan.so"),
        ("$VULKAN_SDK/lib",),
        "run `apt install libvulkan1` or `dnf install vulkan-loader`",
        "install your GPU's driver, or Mesa (`apt install mesa-vulkan-drivers`, or the same with `dnf`)",
    ),
}
_PORTABILITY = "VK_KHR_portability_enumeration"
_ENUMERATE_PORTABILITY, _SYNCHRONIZATION_VALIDATION = 0x1, 4
_WARNINGS_AND_ERRORS, _EVERY_MESSAGE_TYPE = 0x1100, 0x7
_ERRORS = {
    -1: "OUT_OF_HOST_MEMORY", -2: "OUT_OF_DEVICE_MEMORY", -3: "INITIALIZATION_FAILED", -4: "DEVICE_LOST",
    -5: "MEMORY_MAP_FAILED", -6: "LAYER_NOT_PRESENT", -7: "EXTENSION_NOT_PRESENT", -8: "FEATURE_NOT_PRESENT",
    -9: "INCOMPATIBLE_DRIVER", -10: "TOO_MANY_OBJECTS", -13: "UNKNOWN",
}  # fmt: skip

# Each command's parameters: `q` is a handle or another 64-bit number, `i` a 32-bit one and `p` a pointer.
# Those that return a VkResult end in `?`.
_KINDS = {"q": c_uint64, "i": c_uint32, "p": c_void_p}
_SIGNATURES = {
    "EnumerateInstanceExtensionProperties": "ppp?", "CreateInstance": "ppp?", "CreateDebugUtilsMessengerEXT": "qppp?",
    "EnumeratePhysicalDevices": "qpp?", "EnumerateDeviceExtensionProperties": "qppp?",
    "GetPhysicalDeviceProperties2": "qp", "GetPhysicalDeviceFeatures2": "qp", "GetPhysicalDeviceMemoryProperties": "qp",
    "GetPhysicalDeviceQueueFamilyProperties": "qpp", "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "qpp?",
    "CreateDevice": "qppp?", "GetDeviceQueue": "qiip", "QueueSubmit": "qipq?", "QueueWaitIdle": "q?",
    "DeviceWaitIdle": "q?", "CreateFence": "qppp?", "ResetFences": "qip?", "WaitForFences": "qipiq?",
    "CreateBuffer": "qppp?", "DestroyBuffer": "qqp", "GetBufferMemoryRequirements": "qqp", "BindBufferMemory": "qqqq?",
    "AllocateMemory": "qppp?", "FreeMemory": "qqp", "MapMemory": "qqqqip?",
    "CreateShaderModule": "qppp?", "DestroyShaderModule": "qqp",
    "CreateComputePipelines": "qqippp?", "DestroyPipeline": "qqp",
    "CreatePipelineLayout": "qppp?", "DestroyPipelineLayout": "qqp",
    "CreateDescriptorSetLayout": "qppp?", "DestroyDescriptorSetLayout": "qqp",
    "CreateDescriptorPool": "qppp?", "ResetDescriptorPool": "qqi?", "DestroyDescriptorPool": "qqp",
    "AllocateDescriptorSets": "qpp?", "UpdateDescriptorSets": "qipip",
    "CreateCommandPool": "qppp?", "ResetCommandPool": "qqi?", "DestroyCommandPool": "qqp", "DestroyFence": "qqp",
    "AllocateCommandBuffers": "qpp?", "BeginCommandBuffer": "qp?", "EndCommandBuffer": "q?",
    "CreateQueryPool": "qppp?", "GetQueryPoolResults": "qqiiqpqi?", "DestroyQueryPool": "qqp",
    "GetPipelineExecutableStatisticsKHR": "qppp?", "GetPipelineExecutableInternalRepresentationsKHR": "qppp?",
    "CmdBindPipeline": "qiq", "CmdBindDescriptorSets": "qiqiipip", "CmdPushConstants": "qqiiip", "CmdDispatch": "qiii",
    "CmdPipelineBarrier": "qiiiipipip", "CmdCopyBuffer": "qqqip", "CmdUpdateBuffer": "qqqqp",
    "CmdResetQueryPool": "qqii", "CmdWriteTimestamp": "qiqi", "CmdExecuteCommands": "qip",
}  # fmt: skip


class OutOfMemoryError(DeviceError):
    pass


class DeviceLostError(DeviceError):
    pass


_ERROR_KINDS = {-1: OutOfMemoryError, -2: OutOfMemoryError, -10: OutOfMemoryError, -4: DeviceLostError}


class Commands:
    """The commands of an instance, without their `vk`. A failure raises, as does any word from the validation layer."""

    def __init__(self, library: ctypes.CDLL, instance: int | None, messages: deque[str]) -> None:
        self._find = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)(("vkGetInstanceProcAddr", library))
        self._instance, self._messages = instance, messages

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        signature = _SIGNATURES[name]
        # Finalizers cannot raise, so they leave the layer's messages for the next command.
        messages = None if name.startswith(("Destroy", "Free")) else self._messages
        if not (address := self._find(self._instance, f"vk{name}".encode())):
            raise DeviceError(f"the Vulkan loader has no vk{name}")
        returned = c_int32 if signature.endswith("?") else None
        function = ctypes.CFUNCTYPE(returned, *(_KINDS[each] for each in signature.rstrip("?")))(address)

        def command(*arguments: Any) -> int:
            result: int = function(*arguments) or 0
            if messages:
                raise DeviceError("\n".join([f"vk{name} failed validation:", *_drain(messages)]))
            if result < 0:
                kind = _ERROR_KINDS.get(result, DeviceError)
                raise kind(f"vk{name} failed with VK_ERROR_{_ERRORS.get(result, result)}")
            return result

        setattr(self, name, command)
        return command


def _drain(messages: deque[str]) -> list[str]:
    drained = list(messages)
    messages.clear()
    return drained


def create(command: Callable[..., int], *arguments: Any) -> int:
    """The handle from a command whose last parameters are its information, an allocator and the result."""
    handle = vk.Handle()
    command(*arguments[:-1], byref(arguments[-1]), None, byref(handle))
    return handle.value


def enumerate_all(command: Callable[..., int], kind: Any, *arguments: Any) -> list[Any]:
    count = c_uint32()
    command(*arguments, byref(count), None)
    items = vk.array(kind, (kind() for _ in range(count.value)))
    if count.value:
        command(*arguments, byref(count), items)
    return list(items[: count.value])


def extension_names(command: Callable[..., int], *arguments: Any) -> set[str]:
    return {each.extensionName.decode() for each in enumerate_all(command, vk.ExtensionProperties, *arguments, None)}


def names(layers: list[str], extensions: list[str]) -> dict[str, Any]:
    """The fields that ask for these in an instance or a device."""
    return {
        "enabledLayerCount": len(layers),
        "ppEnabledLayerNames": vk.array(c_char_p, map(str.encode, layers)),
        "enabledExtensionCount": len(extensions),
        "ppEnabledExtensionNames": vk.array(c_char_p, map(str.encode, extensions)),
    }


def system() -> _System:
    return _SYSTEMS.get(sys.platform, _SYSTEMS["linux"])


def _open_library() -> ctypes.CDLL:
    libraries, folders, cure, _ = system()
    for name, folder in itertools.product(libraries, ("", *map(os.path.expandvars, folders))):
        if "$" not in folder:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(os.path.join(folder, name))
    raise UnavailableError(f"Vulkan needs its loader, {libraries[0]}; {cure}")


class Instance:
    @staticmethod
    @functools.cache
    def shared() -> Instance:
        return Instance()

    def __init__(self) -> None:
        if ctypes.sizeof(c_void_p) != 8:
            raise UnavailableError("Vulkan needs a 64-bit Python")
        library = _open_library()
        self._process = os.getpid()
        self._messages: deque[str] = deque()
        self.validates = os.environ.get(VALIDATION_SWITCH, "0") not in ("", "0")
        try:
            self.handle = self._create(Commands(library, None, self._messages))
        except DeviceError as error:
            if "LAYER_NOT_PRESENT" in str(error):
                raise UnavailableError(
                    f"{VALIDATION_SWITCH} needs Vulkan's validation layer, from the Vulkan SDK or the system"
                ) from error
            raise UnavailableError(f"Vulkan has no working driver ({error}); {system().driver_cure}") from error
        self.commands = Commands(library, self.handle, self._messages)
        if self.validates:
            self._messenger = vk.DebugUtilsMessengerCreateInfo(
                messageSeverity=_WARNINGS_AND_ERRORS,
                messageType=_EVERY_MESSAGE_TYPE,
                pfnUserCallback=vk.DebugUtilsMessengerCallback(self._receive),
            )
            create(self.commands.CreateDebugUtilsMessengerEXT, self.handle, self._messenger)

    def _create(self, commands: Commands) -> int:
        # Drivers that translate to another API, such as MoltenVK, are hidden unless asked for.
        portable = _PORTABILITY in extension_names(commands.EnumerateInstanceExtensionProperties)
        layers, extensions, checks = [], [_PORTABILITY] if portable else [], None
        if self.validates:
            layers += ["VK_LAYER_KHRONOS_validation"]
            extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
            enabled = vk.array(c_uint32, [_SYNCHRONIZATION_VALIDATION])
            checks = vk.link(vk.ValidationFeatures(enabledValidationFeatureCount=1, pEnabledValidationFeatures=enabled))
        information = vk.InstanceCreateInfo(
            pNext=checks,
            flags=_ENUMERATE_PORTABILITY if portable else 0,
            pApplicationInfo=pointer(vk.ApplicationInfo(pEngineName=b"coopmat", apiVersion=API_VERSION)),
            **names(layers, extensions),
        )
        return create(commands.CreateInstance, information)

    def _receive(self, severity: int, kind: int, data: Any, _: Any) -> bool:
        """True stops the call before it reaches the driver."""
        if data.contents.pMessageIdName == b"Loader Message":  # about this machine's setup, and not about us
            return False
        self._messages.append(data.contents.pMessage.decode(errors="replace"))
        return True

    @property
    def usable(self) -> bool:
        return os.getpid() == self._process

    def check_process(self) -> None:
        if not self.usable:
            raise DeviceError("Vulkan cannot be used after `fork`; start child processes with the `spawn` method")
