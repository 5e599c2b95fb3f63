"""How a block lies in shared memory. A product's operands are both seen as [outer, depth]: A as [M, K], B as [N, K]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from coopmat.dtypes import DType
from coopmat.ir import Buffer, ops
from coopmat.lang.storage import CHUNK_BYTES, PATTERN_ROWS, SWIZZLES, Storage, Swizzled
from coopmat.lang.values import Index
from coopmat.lang.views import View
from coopmat.lang.workgroup import dense_view
from coopmat.targets import Feature, Target
from coopmat.tiles.layouts import Place, Shape, power_of_two_in

OUTER, DEPTH = 0, 1
Arrangement = Literal["strided", "dense", "tiled", "swizzled"]
NARROWEST_SWIZZLE, WIDEST_SWIZZLE = min(SWIZZLES), max(SWIZZLES)
# A copy that transposes goes patch by patch. With patches of this shape, a subgroup's stores have no bank conflicts.
TRANSPOSING_PATCH = 32, 8


def swizzle_for(length: int, dtype: DType, widest: int = WIDEST_SWIZZLE) -> int:
    """The widest that suits rows of this length, or 0 if none does."""
    swizzle = min(widest, power_of_two_in(length * dtype.itemsize))
    return swizzle if swizzle >= NARROWEST_SWIZZLE else 0


def suits_ldmatrix(target: Target, dtype: DType, axis: int) -> bool:
    """If so, rows that are contiguous along `axis` are best swizzled. Other loads do better with padded rows."""
    return target.has(Feature.LDMATRIX) and (dtype.bits == 16 or (axis == DEPTH and dtype.bits <= 32))


@dataclass(frozen=True)
class Slab:
    shape: Shape
    dtype: DType
    stages: int
    # The contiguous axis in global memory, and how many elements along it one access moves.
    source_axis: int
    line: int
    # The contiguous axis in shared memory.
    axis: int
    # Rows with padding between them, or with none; one patch after another; or rows whose chunks are permuted.
    arrangement: Arrangement
    # The rectangles that some copies count in, and whether their order runs along K first.
    patch: Shape
    follows_depth: bool = False
    swizzle: int = 0
    # Whether it holds a quantized block's bytes. Its size along `source_axis` then counts those.
    coded: bool = False
    # If it holds another plane of such a block than its first: the block's number in its pipeline, and the plane's.
    beside: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        return math.prod(self._stored_shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def alignment(self) -> int:
        return self.swizzle * PATTERN_ROWS

    @property
    def plane(self) -> int:
        return self.beside[1] if self.beside else 0

    @property
    def patches(self) -> Shape:
        return self.shape[OUTER] // self.patch[OUTER], self.shape[DEPTH] // self.patch[DEPTH]

    @property
    def has_half_rows(self) -> bool:
        """Whether padded rows span half the memory banks. Two such rows share no bank only if they are four apart."""
        as_loaded = self.arrangement == "strided" and self.axis == self.source_axis
        size = self.dtype.itemsize
        return as_loaded and self.line * size >= CHUNK_BYTES and self.shape[self.axis] * size == 4 * CHUNK_BYTES

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        if self.arrangement == "tiled":
            return self.stages, math.prod(self.patches), self.patch[1 - self.axis], self.patch[self.axis]
        # Enough that the rows which a subgroup reads at once start in different banks.
        padding = max(CHUNK_BYTES // self.dtype.itemsize, 4) if self.arrangement == "strided" else 0
        return self.stages, self.shape[1 - self.axis], self.shape[self.axis] + padding

    def view(self, buffer: Buffer) -> View:
        """[stage, outer, depth]."""
        if self.arrangement == "tiled":
            return View._of(Patched(self, dense_view(buffer, self.dtype, self._stored_shape)))
        if self.swizzle:
            stages = View._of(Swizzled(buffer, self._stored_shape, self.swizzle))
        else:
            stages = dense_view(buffer, self.dtype, self._stored_shape)[..., : self.shape[self.axis]]
        return stages if self.axis == DEPTH else stages.mT

    def patch_number(self, outer: Index, depth: Index) -> Index:
        return outer * self.patches[DEPTH] + depth if self.follows_depth else depth * self.patches[OUTER] + outer

    def patch_corner(self, number: Index) -> Place:
        count = self.patches[DEPTH if self.follows_depth else OUTER]
        outer, depth = (number // count, number % count) if self.follows_depth else (number % count, number // count)
        return outer * self.patch[OUTER], depth * self.patch[DEPTH]


class Patched(Storage):
    """Stages that are kept one patch after another."""

    def __init__(self, slab: Slab, patches: View) -> None:
        super().__init__(patches._storage.buffer, slab.dtype, (slab.stages, *slab.shape), 1 + slab.axis)
        self._slab, self._patches = slab, patches if slab.axis == DEPTH else patches.mT

    def patch_at(self, coordinates: Sequence[Index]) -> tuple[View, Place]:
        (stage, outer, depth), (height, width) = coordinates, self._slab.patch
        patch = self._patches[stage, self._slab.patch_number(outer // height, depth // width)]
        return patch, (outer % height, depth % width)

    def index(self, coordinates: Sequence[Index]) -> ops.Value:
        patch, place = self.patch_at(coordinates)
        return patch._index(place)


def with_pitch(stage: View, outer: Index, depth: Index) -> tuple[View, Place]:
    """A matrix that holds this element of a stage and that a fragment can be loaded from, and the element's place."""
    if not isinstance(stage._storage, Patched):
        return stage, (outer, depth)
    return stage._storage.patch_at(stage._coordinates((outer, depth)))
