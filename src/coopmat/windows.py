"""What Python's standard library has no call for on Windows. Only Windows imports this."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from ctypes import wintypes
from pathlib import Path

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


def replace(source: Path, destination: Path) -> None:
    """As `os.replace`, which refuses a destination that is open, even if its opener allowed for that."""
    try:
        os.replace(source, destination)
    except PermissionError:
        # With a name for the old file, no failure leaves it deleted. The name goes when the file is last closed.
        old = destination.with_name(f".coopmat-{os.urandom(6).hex()}")
        if not _kernel.ReplaceFileW(str(destination), str(source), str(old), 0, None, None):
            error = ctypes.WinError(ctypes.get_last_error())
            if old.exists() and not destination.exists():
                os.replace(old, destination)
            raise error from None
        with contextlib.suppress(OSError):
            old.unlink()
