"""An operand's slab in shared memory. Both operands are seen as [outer, depth]: A as [M, K], B as [N, K]."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from coopmat import lang as cm
from coopmat.dtypes import DType
from coopmat.lang import View
from coopmat.lang.values import Index

OUTER, DEPTH = 0, 1

Layout = Literal["strided", "tiled", "swizzled"]
Place = tuple[Index, Index]


@dataclass(frozen=True)
class Slab:
    shape: tuple[int, int]
    dtype: DType
    stages: int
    # The contiguous axis in global memory, and how many elements along it one access moves.
    source_axis: int
    line: int
    # The contiguous axis in shared memory.
    axis: int
    # Rows with padding between them; one tile after another; or rows whose chunks are permuted.
    layout: Layout
    # The tiles that some readers count in, and whether their order runs along K first.
    tile: tuple[int, int]
    follows_depth: bool = False
    swizzle: int = 0
    # Whether it holds a quantized operand's bytes. Its depth then counts those.
    coded: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self._stored_shape) * self.dtype.itemsize

    @property
    def tiles(self) -> tuple[int, int]:
        return self.shape[OUTER] // self.tile[OUTER], self.shape[DEPTH] // self.tile[DEPTH]

    @property
    def has_half_rows(self) -> bool:
        """Whether padded rows span half the memory banks. Two such rows share no bank only if they are four apart."""
        as_loaded = self.layout == "strided" and self.axis == self.source_axis
        return as_loaded and self.line * self.dtype.itemsize == 16 and self.shape[self.axis] == 4 * self.line

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        if self.layout == "tiled":
            return self.stages, math.prod(self.tiles), self.tile[1 - self.axis], self.tile[self.axis]
        # Enough that the rows which a subgroup reads at once start in different banks.
        padding = max(16 // self.dtype.itemsize, 4) if self.layout == "strided" else 0
        return self.stages, self.shape[1 - self.axis], self.shape[self.axis] + padding

    def allocate(self) -> View:
        """An array whose first axis is the stage."""
        stages = cm.shared(self._stored_shape, self.dtype, swizzle=self.swizzle)
        if self.layout == "strided":
            stages = stages[..., : self.shape[self.axis]]
        return stages if self.axis == DEPTH else stages.mT

    def tile_number(self, outer: Index, depth: Index) -> Index:
        return outer * self.tiles[DEPTH] + depth if self.follows_depth else depth * self.tiles[OUTER] + outer

    def tile_corner(self, number: Index) -> Place:
        count = self.tiles[DEPTH if self.follows_depth else OUTER]
        outer, depth = (number // count, number % count) if self.follows_depth else (number % count, number // count)
        return outer * self.tile[OUTER], depth * self.tile[DEPTH]

    def locate(self, stage: View, outer: Index, depth: Index) -> tuple[View, Place]:
        """A matrix within one stage that holds this element, and the element's place in it."""
        if self.layout != "tiled":
            return stage, (outer, depth)
        height, width = self.tile
        return stage[self.tile_number(outer // height, depth // width)], (outer % height, depth % width)
