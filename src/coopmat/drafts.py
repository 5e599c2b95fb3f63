"""Files are written as drafts and then renamed. A draft does not outlive its process, nor replace a read-only file."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    from coopmat import windows

# By default these end the process without running any `finally`.
_TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_OPEN_FILES = "/proc/self/fd"

# Each folder of drafts, and the process that made it: a forked child must leave its parent's alone.
_folders: dict[Path, int] = {}


def check_writable(path: Path) -> None:
    """A rename ignores the permissions of the file that it replaces, and so does root."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, f"{path.name} is read-only")


def _remove(folder: Path) -> None:
    """`shutil.rmtree` closes a descriptor twice if it is interrupted."""
    with contextlib.suppress(OSError):
        for draft in folder.iterdir():
            draft.unlink()
        folder.rmdir()


def _terminate(number: int, frame: object) -> None:
    for path, owner in list(_folders.items()):
        if owner == os.getpid():
            _remove(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def in_folder(parent: Path, work: Callable[[Path], object]) -> None:
    """Gives `work` a hidden folder that is removed afterwards, even if the process is interrupted or told to end.

    A program's own signal handlers stay.
    """
    path = parent / f".coopmat-{os.urandom(6).hex()}"
    on_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [each for each in _TERMINATIONS if on_main_thread and signal.getsignal(each) == signal.SIG_DFL]

    def clean_up() -> None:
        _remove(path)
        _folders.pop(path, None)
        for each in unhandled:
            if signal.getsignal(each) is _terminate:
                signal.signal(each, signal.SIG_DFL)

    try:
        _folders[path] = os.getpid()
        for each in unhandled:
            signal.signal(each, _terminate)
        path.mkdir()
        work(path)
        clean_up()
    except BaseException:  # not `finally`, since the interrupt may come during the cleaning
        clean_up()
        raise


def _open_nameless(parent: Path) -> IO[bytes] | None:
    """A file that vanishes however its process ends, on the systems that can give it a name later."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return open(os.open(parent, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None


def _write(file: IO[bytes], fill: Callable[[IO[bytes]], object]) -> None:
    fill(file)
    file.flush()
    os.fsync(file.fileno())


def _name(file: IO[bytes], path: Path) -> None:
    try:
        # Python asks the system to follow the link only if it is given a descriptor, which an absolute path ignores.
        os.link(f"{_OPEN_FILES}/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # some file systems have no hard links
        file.seek(0)
        with path.open("wb") as copy:
            _write(copy, lambda _: shutil.copyfileobj(file, copy))


def replace(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """The file is either whole or as it was. `fill` may seek."""
    check_writable(path)
    if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
        with tempfile.TemporaryFile() as file, path.open("wb") as destination:
            fill(file)
            file.seek(0)
            shutil.copyfileobj(file, destination)
        return
    final = Path(os.path.realpath(path))
    nameless = _open_nameless(final.parent)

    def finish(folder: Path) -> None:
        draft = folder / final.name
        if nameless:
            _name(nameless, draft)
        else:
            with draft.open("wb") as named:
                _write(named, fill)
        if final.exists():
            draft.chmod(final.stat().st_mode)
        if sys.platform == "win32":
            windows.replace(draft, final)
        else:
            os.replace(draft, final)

    with nameless or contextlib.nullcontext():
        if nameless:
            _write(nameless, fill)
        in_folder(final.parent, finish)
