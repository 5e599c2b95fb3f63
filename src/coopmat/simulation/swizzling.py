"""Where TMA and wgmma find things in shared memory."""

from __future__ import annotations

from coopmat import ir
from coopmat.lang.storage import CHUNK_BYTES, PATTERN_ROWS
from coopmat.simulation.ordering import Array


def chunk_length(buffer: ir.Buffer) -> int:
    return CHUNK_BYTES // buffer.dtype.itemsize


def swizzled(starts: Array, buffer: ir.Buffer, swizzle: int) -> Array:
    """Where the chunks that would start at these elements really do."""
    if not swizzle:
        return starts
    moved: Array = starts ^ starts // PATTERN_ROWS & (swizzle // CHUNK_BYTES - 1) * chunk_length(buffer)
    return moved
