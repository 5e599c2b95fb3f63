"""Calls into the CUDA driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as api

from coopmat.cache import after_fork
from coopmat.errors import DeviceError

__all__ = ["Context", "api", "check", "despite_captures"]

_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a call returned, if it succeeded."""
    if result[0]:
        _, text = api.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA: {(text or b'unknown error').decode()} ({result[0].name})")
    return result[1] if len(result) > 1 else None


def despite_captures(call: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
    """Makes a call that has nothing to do with any graph, and that the driver would forbid while one is captured."""
    _, mode = api.cuThreadExchangeStreamCaptureMode(_RELAXED)
    try:
        return call(*arguments)
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)


class Context:
    """A GPU's primary context, which PyTorch and CuPy use too. `with` makes it current on this thread."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._handle: Any = None
        self.usable = True
        after_fork(lambda: setattr(self, "usable", False))

    def __enter__(self) -> None:
        if not self.usable:
            raise DeviceError("CUDA cannot be used after `fork`; start child processes with the `spawn` method")
        if self._handle is None:
            self._handle = check(api.cuDevicePrimaryCtxRetain(self._device))
        check(api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        api.cuCtxPopCurrent()
