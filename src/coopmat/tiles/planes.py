"""Stages a quantized block's other planes beside its codes: high bits, scales, zero points and offsets.

Each row of such a plane is a cache line of its own, so a subgroup that loads them for its 16 rows keeps the L1 busy
for 16 clocks a plane. From a stage it takes one or two.
"""

from __future__ import annotations

from coopmat.lang.storage import PATTERN_ROWS
from coopmat.quant.encoding import Encoding
from coopmat.tiles import patterns
from coopmat.tiles.copies import AsyncCopy, Copy, Route, Tma
from coopmat.tiles.layouts import LINE_BYTES, Shape, power_of_two_in
from coopmat.tiles.slabs import DEPTH, Arrangement, Slab, swizzle_for


def varying(encoding: Encoding) -> list[int]:
    """The numbers of the planes, after the first, that differ from row to row and along the packed axis."""
    if encoding.quantized.having("index"):
        return []
    return [
        number
        for number, plane in enumerate(encoding.planes)
        if number
        and all(extent == 1 for axis, extent in enumerate(plane.extents) if axis != encoding.axis)
        and (each := encoding.weights_per_item(number))
        and power_of_two_in(each) == each
    ]


def routes_for(encoding: Encoding, block: int, shape: Shape, axis: int, like: Copy) -> list[Route]:
    """The routes of those planes, for a pipeline's block of this number, which is packed along `axis`.

    TMA moves at least 16 bytes of a row, and `cp.async` 4. If the block needs fewer, the aligned run around them comes.
    """
    rows, weights, routes = shape[1 - axis], shape[axis], []
    if not isinstance(like, Tma | AsyncCopy) or power_of_two_in(weights) != weights or rows % PATTERN_ROWS:
        return []
    copy = Tma() if isinstance(like, Tma) else AsyncCopy(patterns.strided)
    for number in varying(encoding):
        dtype = encoding.planes[number].dtype
        length = max(weights // encoding.weights_per_item(number), copy.alignment // dtype.itemsize, 1)
        line, swizzle = min(length, LINE_BYTES // dtype.itemsize), swizzle_for(length, dtype)
        own = (rows, length) if axis == DEPTH else (length, rows)
        arrangement: Arrangement = "swizzled" if swizzle else "dense"
        slab = Slab(
            own, dtype, 1, axis, line, axis, arrangement, own, swizzle=swizzle, coded=True, beside=(block, number)
        )
        routes.append(Route(slab, copy))
    return routes
