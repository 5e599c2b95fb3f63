"""Passes finished results through shared memory, so that they reach global memory in whole rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.dtypes import DType
from coopmat.lang import View
from coopmat.lang.values import Index

# Each subgroup moves pieces of its own, so that none waits for another. Their rows are at most this long.
PIECE_ROWS, PIECE_BYTES = 16, 128


@dataclass(frozen=True)
class Writer:
    dtype: DType
    subgroups: int
    # How many pieces each subgroup writes for a block.
    pieces: int
    columns: int
    # Otherwise the lanes copy each row themselves, which works at any address.
    by_tma: bool
    # Whether the result is contiguous along its columns.
    transposed: bool = False

    def __str__(self) -> str:
        return "TMA stores" if self.by_tma else "staged stores"

    @property
    def _row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def _buffers(self) -> int:
        return min(self.pieces, 2 * PIECE_BYTES // self._row_bytes) if self.by_tma else 1

    @property
    def shared_bytes(self) -> int:
        return self._buffers * self.subgroups * PIECE_ROWS * self._row_bytes

    def prepare(self) -> View:
        rows = self.subgroups * PIECE_ROWS
        if self.transposed:
            return cm.shared(
                (self._buffers, self.columns, rows), self.dtype, swizzle=PIECE_ROWS * self.dtype.itemsize
            ).mT
        return cm.shared((self._buffers, rows, self.columns), self.dtype, swizzle=self._row_bytes)

    def write(
        self, buffers: View, number: int, own: Index, fill: Callable[[View], None], out: View, top: Index, left: Index
    ) -> None:
        """Writes a block's `number`th piece, which `fill` stores in the buffer that it is given, from row `own`."""
        buffer = buffers[number % self._buffers]
        rows = buffer.window((own, 0), (PIECE_ROWS, self.columns))
        # The other buffers are free as soon as the first is.
        if not 0 < number < self._buffers:
            if self.by_tma and cm.lane_id() == 0:
                cm.tma_wait(self._buffers - 1 if number else 0, reads_only=True)
            cm.barrier("subgroup")
        fill(buffer)
        if self.by_tma:
            cm.proxy_fence()
        cm.barrier("subgroup")
        if not self.by_tma:
            columns = [cm.lane_id() + each for each in range(0, self.columns, cm.subgroup_size())]
            elements = [(row, column, rows[row, column]) for row in range(PIECE_ROWS) for column in columns]
            for row, column, element in elements:
                out.store((top + row, left + column), element)
        elif cm.lane_id() == 0:
            cm.tma_store(out, (top, left), rows)
            cm.tma_commit()

    def close(self) -> None:
        if self.by_tma and cm.lane_id() == 0:
            cm.tma_wait()
