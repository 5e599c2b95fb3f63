"""`COOPMAT_DEBUG`, the one dial for what coopmat says of its work on standard error."""

from __future__ import annotations

import enum
import os
import sys

from coopmat.errors import InvalidConfigError


class Level(enum.IntEnum):
    """Each shows what those before it do, and more."""

    PLANS = 1
    TIMES = 2
    IR = 3
    CODE = 4


def shows(level: Level) -> bool:
    setting = os.environ.get("COOPMAT_DEBUG") or "0"
    if not (setting.isascii() and setting.isdigit()):
        raise InvalidConfigError(f"COOPMAT_DEBUG is a number from 0 to {max(Level)}, not {setting!r}")
    return int(setting) >= level


def say(text: object) -> None:
    print(f"coopmat: {str(text).rstrip()}", file=sys.stderr, flush=True)
