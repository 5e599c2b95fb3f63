"""What Python's standard library has no call for on Windows. Only Windows imports this."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE
_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING, _NORMAL = wintypes.DWORD(1 << 31), 7, 3, 0x80
_INVALID_HANDLE = wintypes.HANDLE(-1).value


def open_replaceable(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for reading, as `open` takes. Unlike Python's own, it lets another file take the name meanwhile."""
    handle = _kernel.CreateFileW(
        os.fspath(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, _NORMAL, None
    )
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def replace(source: os.PathLike[str], destination: os.PathLike[str]) -> None:
    """As `os.replace`, which refuses a destination that is open, even if its opener allowed for that."""
    try:
        os.replace(source, destination)
    except PermissionError:
        # With a name for the old file, no failure leaves it deleted.
        old = f"{os.fspath(source)}.old"
        if not _kernel.ReplaceFileW(os.fspath(destination), os.fspath(source), old, 0, None, None):
            error = ctypes.WinError(ctypes.get_last_error())
            if os.path.exists(old) and not os.path.exists(destination):
                os.replace(old, destination)
            raise error from None
