"""Tells whether a source file may differ from the code that this process is running."""

import os
import time

_IMPORTED_AT = time.time()


def is_edited(file: str) -> bool:
    """Whether it has been written, or moved into place, since coopmat was imported."""
    try:
        status = os.stat(file)
    except OSError:
        return False
    return max(status.st_mtime, status.st_ctime) > _IMPORTED_AT  # a move changes only ctime
