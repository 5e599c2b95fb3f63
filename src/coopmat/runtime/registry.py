"""Finds devices by name. Each back end is a module here with a `devices` function, imported when needed."""

from __future__ import annotations

import importlib
import os
import threading
import warnings
from collections.abc import Iterator

from coopmat.cache import after_fork
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.runtime.device import Device, UnusableHardwareError
from coopmat.targets import Target, as_target

# Fastest first, for the same hardware.
BACK_ENDS = ("cuda", "vulkan", "webgpu", "cpu")

_lock = threading.RLock()
_found: dict[str, list[Device]] = {}


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


after_fork(_replace_lock)


def devices_of(back_end: str) -> list[Device]:
    """Never empty: a back end with no device raises `UnavailableError`, saying what to install."""
    with _lock:
        if back_end not in _found:
            _found[back_end] = importlib.import_module(f"coopmat.runtime.{back_end}").devices()
        return _found[back_end]


def _available() -> Iterator[Device]:
    for back_end in BACK_ENDS:
        try:
            yield from devices_of(back_end)
        except UnusableHardwareError as error:
            warnings.warn(f"coopmat is passing over {back_end}. {error}", stacklevel=1)  # so it is shown once
        except UnavailableError:
            pass


def devices() -> list[Device]:
    """The real devices, fastest first. A GPU driver that runs in software comes after the CPU."""
    return sorted(_available(), key=lambda each: each.target.software)


def simulator(target: str | Target, *, seed: int = 0) -> Device:
    """A device that runs kernels as `target` would, and checks them. `seed` varies the order of events."""
    opened: Device = importlib.import_module("coopmat.runtime.simulated").open_simulator(as_target(target), seed)
    return opened


def chosen_by_environment() -> str | None:
    return os.environ.get("COOPMAT_DEVICE") or None


def device(name: str | Device | None = None) -> Device:
    """The device called "cuda", "cuda:1", "vulkan", "webgpu", "cpu" or "sim:sm_90a".

    With no name it is the one that `COOPMAT_DEVICE` names, or else the fastest.
    """
    name = chosen_by_environment() if name is None else name
    if isinstance(name, Device):
        return name
    if name is None:
        return next(each for each in _available() if not each.target.software)
    back_end, separator, suffix = str(name).strip().lower().partition(":")
    if back_end == "sim":
        return simulator(suffix)
    if back_end not in BACK_ENDS or (separator and not suffix.isdecimal()):
        raise InvalidConfigError(
            f"there is no device named {name!r}; use {', '.join(BACK_ENDS)} (each may add :N) or sim:TARGET"
        )
    found = devices_of(back_end)
    # CUDA's numbers are the driver's, and so PyTorch's. They have a gap where a GPU cannot be used.
    for each in found:
        if not suffix or int(suffix) == int(each.name.partition(":")[2] or 0):
            return each
    raise UnavailableError(f"there is no {name} that coopmat can use; this machine has {', '.join(map(str, found))}")
