"""The interpreter's own locks, which machine code can use without the GIL, and on every system."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_void_p
from typing import Any


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_allocate = python_function("PyThread_allocate_lock", c_void_p)
acquire = python_function("PyThread_acquire_lock", c_int, c_void_p, c_int)
release = python_function("PyThread_release_lock", None, c_void_p)
free = python_function("PyThread_free_lock", None, c_void_p)


def held() -> int:
    lock: int = _allocate()
    acquire(lock, 1)
    return lock
