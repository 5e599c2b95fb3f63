"""Calls into the CUDA driver."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from cuda.bindings import driver as api

from coopmat.cache import after_fork
from coopmat.errors import DeviceError

__all__ = ["Context", "api", "check", "despite_captures", "in_context"]

T = TypeVar("T")
P = ParamSpec("P")

_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a call returned, if it succeeded."""
    if result[0]:
        _, text = api.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA: {(text or b'unknown error').decode()} ({result[0].name})")
    return result[1] if len(result) > 1 else None


def despite_captures(call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call that has nothing to do with any graph, and that the driver would forbid while one is captured."""
    _, mode = api.cuThreadExchangeStreamCaptureMode(_RELAXED)
    try:
        return call(*arguments)
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)


class Context:
    """A GPU's primary context, which PyTorch and CuPy use too."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._handle: Any = None
        self.usable = True
        after_fork(lambda: setattr(self, "usable", False))

    def run(self, work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Calls `work` with the context current on this thread, and then puts back the caller's.

        This is no context manager, since an interrupt can skip the exit of one. The current context is PyTorch's
        current device, which would then have changed.
        """
        if not self.usable:
            raise DeviceError("CUDA cannot be used after `fork`; start child processes with the `spawn` method")
        if self._handle is None:
            self._handle = check(api.cuDevicePrimaryCtxRetain(self._device))
        callers = check(api.cuCtxGetCurrent())
        if int(callers) == int(self._handle):
            return work(*arguments, **keywords)
        try:
            check(api.cuCtxSetCurrent(self._handle))
            return work(*arguments, **keywords)
        finally:
            api.cuCtxSetCurrent(callers)


class _HasContext(Protocol):
    _context: Context


Owner = TypeVar("Owner", bound=_HasContext)


def in_context(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Decorates a method so that its object's `_context` runs it."""

    @functools.wraps(method)
    def call(self: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._context.run(method, self, *arguments, **keywords)

    return call
