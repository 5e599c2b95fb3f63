"""Calls into the CUDA driver."""

from __future__ import annotations

import os
from typing import Any

from cuda.bindings import driver as api

from coopmat.errors import DeviceError

__all__ = ["Context", "api", "check"]


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a call returned, if it succeeded."""
    if result[0]:
        _, text = api.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA: {(text or b'unknown error').decode()} ({result[0].name})")
    return result[1] if len(result) > 1 else None


class Context:
    """A GPU's primary context, which PyTorch and CuPy use too. `with` makes it current on this thread."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._handle: Any = None
        self._process = os.getpid()

    @property
    def usable(self) -> bool:
        return os.getpid() == self._process

    def __enter__(self) -> None:
        if not self.usable:
            raise DeviceError("CUDA cannot be used after `fork`; start child processes with the `spawn` method")
        if self._handle is None:
            self._handle = check(api.cuDevicePrimaryCtxRetain(self._device))
        check(api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        api.cuCtxPopCurrent()
