"""Lets a small model's weights share huge pages. Each small page would cost a core a miss in its TLB."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat.errors import DeviceError
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.runtime.tensor import Memory

PAGE_BYTES, HUGE_PAGE_BYTES = 4096, 2 << 20
# Less would gain nothing, and NumPy asks for huge pages by itself from two of them up.
SHARING = range(4 * PAGE_BYTES, 2 * HUGE_PAGE_BYTES)
_REGION_BYTES, _LINE_BYTES = 8 * HUGE_PAGE_BYTES, 64


class HugePages:
    """One thread's. It hands out a region piece by piece, and the region is freed with the last of its pieces."""

    def __init__(self) -> None:
        self._latest: tuple[Callable[[], Any], int] = (lambda: None, 0)

    def take(self, nbytes: int) -> Memory:
        nbytes, (reference, start) = -(-nbytes // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT, self._latest
        region = reference()
        if region is None or start + nbytes > region.size:
            try:
                region = np.empty(_REGION_BYTES + HUGE_PAGE_BYTES, np.uint8)
            except MemoryError:
                raise DeviceError(f"the host cannot allocate {_REGION_BYTES:,} bytes") from None
            start = -region.ctypes.data % HUGE_PAGE_BYTES
        self._latest = weakref.ref(region), start + -(-nbytes // _LINE_BYTES) * _LINE_BYTES
        return Memory(None, region.ctypes.data + start, nbytes, region)
