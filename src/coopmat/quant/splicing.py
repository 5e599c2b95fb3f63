"""Picks and joins rows or columns of quantized arrays, on the host. No weight changes.

Where that would cut a block or join different scales, the result's scheme has smaller blocks or more scales.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coopmat.errors import OperandValueError
from coopmat.quant import packing
from coopmat.quant.formats import SCALES, TENSOR_SCALES, Factor, Format
from coopmat.quant.packing import Bytes, Numbers
from coopmat.quant.scheme import QuantScheme, scheme_of

# With fewer weights than this to a scale, a quantized array would be no smaller than a dense one.
_LEAST_BLOCK = 8


class CannotSpliceError(OperandValueError):
    """No scheme holds the result."""


class Stored(NamedTuple):
    """An array that is packed along its last axis, with no padding."""

    format: Format
    blocks: tuple[int, ...]
    shape: tuple[int, ...]
    codes: Sequence[Bytes]
    factors: dict[str, Numbers]

    @property
    def scheme(self) -> QuantScheme:
        return scheme_of(self.format, self.blocks)


def _entries(stored: Stored, factor: Factor, axis: int, extent: int, picks: Numbers) -> Numbers:
    """For the weights at `picks` along an axis, if each entry is to cover `extent` of them."""
    old, entries = factor.extents(stored.blocks)[axis], stored.factors[factor.name]
    if not extent:
        return entries
    return entries.take(picks[::extent] // old if old else np.zeros_like(picks[::extent]), axis)


def _in_whole_blocks(picks: Numbers, old: int, new: int) -> bool:
    """Whether each run of `new` picks comes from one block of `old`."""
    return not old or bool((picks // old == np.repeat(picks[::new] // old, new)[: len(picks)]).all())


def _with_extent(stored: Stored, axis: int, extent: int) -> tuple[int, ...]:
    blocks = (*stored.blocks[:axis], extent, *stored.blocks[axis + 1 :])
    rigid = (stored.format.block or stored.format.has_groups) and max(blocks) != max(stored.blocks)
    if blocks != stored.blocks and (rigid or 0 < math.prod(blocks) < _LEAST_BLOCK):
        raise CannotSpliceError(f"it would cut through the blocks of {stored.scheme}")
    return blocks


def take(stored: Stored, axis: int, picks: Numbers) -> Stored:
    """As `numpy.take`, for indices that are in range and not negative."""
    old, format = stored.blocks[axis], stored.format
    if np.array_equal(picks, np.arange(stored.shape[axis])):
        return stored
    divisors = (each for each in range(old, 0, -1) if old % each == 0)
    blocks = _with_extent(stored, axis, next((each for each in divisors if _in_whole_blocks(picks, old, each)), 0))
    extents = [(each.extents(stored.blocks)[axis], each.extents(blocks)[axis]) for each in format.factors]
    if (format.has_groups and old > 1) or not all(_in_whole_blocks(picks, *each) for each in extents):
        raise CannotSpliceError(f"it would cut through the blocks of {stored.scheme}")
    if axis < len(stored.shape) - 1:
        codes = [plane.take(picks, axis) for plane in stored.codes]
    else:
        values = packing.unpack_values(stored.codes, format.values, stored.shape[-1])
        codes = packing.pack_values(values.take(picks, axis), format.values)
    factors = {each.name: _entries(stored, each, axis, each.extents(blocks)[axis], picks) for each in format.factors}
    return Stored(format, blocks, (*stored.shape[:axis], len(picks), *stored.shape[axis + 1 :]), codes, factors)


def _differ(pieces: Sequence[Stored], name: str) -> bool:
    return any(each.factors[name].tobytes() != pieces[0].factors[name].tobytes() for each in pieces)


def _with_own_scales(stored: Stored, axis: int) -> Stored:
    """Its tensor scale as one for each row, if pieces are joined by rows, and otherwise folded into the blocks'."""
    format, factors = stored.format, dict(stored.factors)
    scales, _, *others = format.factors
    if stored.blocks[axis] == 1:
        own = TENSOR_SCALES["row"]
        factors[own.name] = np.broadcast_to(factors[own.name], own.shape(stored.blocks, stored.shape))
        return stored._replace(format=replace(format, factors=(scales, own, *others)), factors=factors)
    factors[scales.name] = factors[scales.name].astype(np.float32) * factors.pop("tensor_scale")
    return stored._replace(
        format=replace(format, factors=(scales._replace(format=SCALES["f32"]), *others)), factors=factors
    )


def _in_blocks(stored: Stored, blocks: tuple[int, ...]) -> Stored:
    """The same weights, given blocks that divide its own."""
    for axis, (extent, size) in enumerate(zip(blocks, stored.shape, strict=True)):
        finer, picks = _with_extent(stored, axis, extent), np.arange(size)
        if finer != stored.blocks:
            factors = {
                each.name: _entries(stored, each, axis, each.extents(finer)[axis], picks)
                for each in stored.format.factors
            }
            stored = stored._replace(blocks=finer, factors=factors)
    return stored


def concatenate(pieces: Sequence[Stored], axis: int) -> Stored:
    """As `numpy.concatenate`."""
    if any("tensor_scale" not in each.factors for each in pieces):
        same_scales = True
    else:
        covered = {each.format.factors[1].extents(each.blocks)[axis] for each in pieces}
        same_scales = covered == {1} or (covered == {0} and not _differ(pieces, "tensor_scale"))
    pieces = pieces if same_scales else [_with_own_scales(each, axis) for each in pieces]
    format, sizes = pieces[0].format, [each.shape[axis] for each in pieces]
    if other := next((each for each in pieces if each.format != format), None):
        raise CannotSpliceError(f"it would join {pieces[0].scheme} with {other.scheme}")
    blocks = [math.gcd(*extents) for extents in zip(*(each.blocks for each in pieces), strict=True)]
    blocks[axis] = math.gcd(blocks[axis], *(sizes[:-1] if all(each.blocks[axis] for each in pieces) else sizes))
    pieces, factors = [_in_blocks(each, tuple(blocks)) for each in pieces], {}
    for factor in format.factors:
        extent = factor.extents(tuple(blocks))[axis]
        shared = extent == 0 and not _differ(pieces, factor.name)
        if not shared and (not extent or any(size % extent for size in sizes[:-1]) or factor.covers == "column"):
            raise CannotSpliceError(f"the {factor.name} of these pieces of {pieces[0].scheme} do not line up")
        factors[factor.name] = np.concatenate(
            [each.factors[factor.name] for each in pieces[: 1 if shared else None]], axis
        )
    if axis < len(blocks) - 1:
        codes = [np.concatenate(planes, axis) for planes in zip(*(each.codes for each in pieces), strict=True)]
    else:
        values = [packing.unpack_values(each.codes, format.values, each.shape[-1]) for each in pieces]
        codes = packing.pack_values(np.concatenate(values, axis), format.values)
    shape = (*pieces[0].shape[:axis], sum(sizes), *pieces[0].shape[axis + 1 :])
    return Stored(format, tuple(blocks), shape, codes, factors)


def stack(pieces: Sequence[Stored]) -> Stored:
    """Along a new first axis."""

    def widened(each: Stored) -> Stored:
        factors = {name: entries[None] for name, entries in each.factors.items()}
        return Stored(each.format, (1, *each.blocks), (1, *each.shape), [plane[None] for plane in each.codes], factors)

    return concatenate([widened(each) for each in pieces], 0)
