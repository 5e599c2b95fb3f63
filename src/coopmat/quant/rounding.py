"""Chooses scales and rounds weights to values, on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coopmat.errors import OperandValueError
from coopmat.quant.encoding import count_blocks
from coopmat.quant.formats import Format, Values
from coopmat.quant.packing import Numbers, numpy_type, spread, values_type

# Weights are taken about this many at a time, which keeps the temporaries in a cache.
_PIECE = 1 << 18

Key = tuple[slice, ...]


def position_of(wrong: Numbers, corner: Sequence[int] = ()) -> list[int]:
    """Of the first that is true."""
    position = np.unravel_index(np.argmax(wrong), wrong.shape)
    return [int(index) + (corner[axis] if corner else 0) for axis, index in enumerate(position)]


def _pieces(shape: tuple[int, ...]) -> Iterator[Key]:
    """In the order of a row-major array, none empty."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _PIECE)
    step = _PIECE // max(1, math.prod(shape[axis + 1 :]))
    for outer in np.ndindex(shape[:axis]) if math.prod(shape) else ():
        for start in range(0, shape[axis], step):
            own = slice(start, min(start + step, shape[axis]))
            yield *(slice(index, index + 1) for index in outer), own, *(slice(0, size) for size in shape[axis + 1 :])


def _blocks_in(key: Key, blocks: Sequence[int]) -> list[Numbers]:
    """Along each axis of a piece, each weight's block."""
    return [np.arange(part.start, part.stop) // (extent or part.stop) for part, extent in zip(key, blocks, strict=True)]


def extremes(weights: Numbers, blocks: tuple[int, ...]) -> tuple[Numbers, Numbers]:
    """Each block's least and greatest weight, with 0 counted among them."""
    lows, highs = (np.zeros(count_blocks(weights.shape, blocks)) for _ in range(2))
    for key in _pieces(weights.shape):
        piece, numbers = _widened(weights[key]), _blocks_in(key, blocks)
        if not np.isfinite(piece).all():
            position = position_of(~np.isfinite(piece), [part.start for part in key])
            raise OperandValueError(f"the weight at {position} is {weights[tuple(position)]}, and cannot be quantized")
        own = tuple(slice(each[0], each[-1] + 1) for each in numbers)
        for found, combine in ((lows, np.minimum), (highs, np.maximum)):
            reduced = piece
            for axis, each in reversed(list(enumerate(numbers))):
                if blocks[axis] != 1:
                    reduced = combine.reduceat(reduced, np.flatnonzero(np.diff(each, prepend=-1)), axis)
            combine(found[own], reduced, out=found[own])
    return lows, highs


def _widened(piece: Numbers) -> Numbers:
    return piece.astype(np.float64 if piece.itemsize > 4 else np.float32, copy=False)


def levels(values: Values) -> Numbers:
    """The distinct values, in order, in f32."""
    if values.float is None:
        return np.unique(np.array(values.table or range(values.low, values.high + 1), np.float32))
    numbers = np.arange(1 << values.bits, dtype=np.uint8).view(values_type(values)).astype(np.float32)
    return np.unique(numbers[np.isfinite(numbers)] + np.float32(0))


def nearest_codes(numbers: Numbers, values: Values) -> Numbers:
    """Of `values_type`."""
    if not values.table:
        return np.clip(numbers if values.float else np.rint(numbers), values.low, values.high).astype(
            values_type(values)
        )
    ordered, codes = np.unique(np.array(values.table), return_index=True)
    places = np.zeros(numbers.shape, np.uint8)
    for middle in (ordered[1:] + ordered[:-1]) / 2:
        places += numbers > numbers.dtype.type(middle)
    return codes.astype(np.int8)[places]


def reach(values: Values) -> float:
    """How far past its range a number may be and still round to within half a step."""
    if values.float is None:
        return float(np.diff(levels(values))[[0, -1]].min()) / 2
    return math.ldexp(values.float.epsilon, math.frexp(values.high)[1] - 2)


def greatest_scale(format: Format) -> float:
    """What a tensor's scale leaves to its greatest block: the top of the type, if its range is short."""
    return {"ue4m3": 448.0, "f16": 32768.0}.get(format.factors[0].format.short_name, 1.0)


def _round_scales(ideal: Numbers, least: Numbers, dtype: np.dtype[Any]) -> Numbers:
    """The nearest, or the next above that if it is below `least`. Too large a one comes out infinite or NaN."""
    smallest = np.zeros((), f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    scales = np.maximum(ideal, smallest).astype(dtype)
    scales.view(f"u{dtype.itemsize}")[...] += scales.astype(np.float64) < least
    return scales


def choose_factors(weights: Numbers, format: Format, blocks: tuple[int, ...]) -> dict[str, Numbers]:
    """By name. Each scale is the least that brings its block within the values' range."""
    with np.errstate(over="ignore", invalid="ignore"):
        return _covering(*extremes(weights, blocks), format, blocks)


def _covering(lows: Numbers, highs: Numbers, format: Format, blocks: tuple[int, ...]) -> dict[str, Numbers]:
    (low, high), margin, factors = format.values.bounds, reach(format.values), {}
    if format.having("zero_point"):  # whose own rounding takes up the reach
        ideal = least = (highs - lows) / (high - low)
    else:
        ideal = np.maximum(highs / high, lows / low)
        least = np.maximum(highs / (high + margin), lows / (low - margin))
    scale_format, outer = format.factors[0].format, np.ones(1)
    for factor in format.having("scale")[1:]:
        axes = tuple(axis for axis, extent in enumerate(factor.extents(blocks)) if not extent)
        wanted = ideal.max(axes, initial=0, keepdims=True) / greatest_scale(format)
        wanted[wanted == 0] = 1
        outer = factors[factor.name] = _round_scales(wanted, wanted, factor.format.numpy)
    factors["scales"] = _round_scales(np.abs(ideal) / outer, least / outer, numpy_type(scale_format))
    steps = _steps(factors)
    if (wrong := ~np.isfinite(steps * np.float32(high - low if format.having("zero_point") else -low))).any():
        block = position_of(wrong)
        raise OperandValueError(
            f"block {block} has a weight of magnitude {max(highs[tuple(block)], -lows[tuple(block)]):.6g}, "
            f"too large for {format.name} with {scale_format} scales; use wider scales, or tensor_scale=True"
        )
    for factor in format.having("zero_point"):
        exact = low - lows / steps
        zero_points = np.clip(exact if factor.format.is_float else np.rint(exact), low, high)
        factors[factor.name] = np.where(highs > lows, zero_points, 0).astype(factor.format.numpy)
    return factors


def _steps(factors: dict[str, Numbers]) -> Numbers:
    """What a block's weights are divided by. Only a block of zeros has no scale."""
    steps = factors["scales"].astype(np.float32) * factors.get("tensor_scale", np.float32(1))
    return np.where(steps == 0, np.float32(1), steps)


def round_weights(weights: Numbers, factors: dict[str, Numbers], format: Format, blocks: tuple[int, ...]) -> Numbers:
    """The code nearest to each weight, for any factors."""
    numbers, grid = np.empty(weights.shape, values_type(format.values)), factors["scales"].shape
    of_blocks = {
        role: _for_each_block(role, factors, format, blocks, grid) for role in ("scale", "zero_point", "offset")
    }
    steps = np.where(of_blocks["scale"] == 0, np.float32(1), of_blocks["scale"])
    for key in _pieces(weights.shape):
        own, piece = _blocks_in(key, blocks), _widened(weights[key])
        if format.having("offset"):
            piece = piece - _for_each_weight(of_blocks["offset"], own)
        piece = piece / _for_each_weight(steps, own)
        for factor in format.having("zero_point"):
            # A tie goes to the even distance from an integer zero point.
            piece = piece if factor.format.is_float else np.rint(piece)
            piece += _for_each_weight(of_blocks["zero_point"], own)
        numbers[key] = nearest_codes(piece, format.values)
    return numbers


def _for_each_block(
    role: Any, factors: dict[str, Numbers], format: Format, blocks: tuple[int, ...], grid: tuple[int, ...]
) -> Numbers:
    product = np.ones((), np.float32)
    for factor in format.having(role):
        spans = [extent // (block or 1) for extent, block in zip(factor.extents(blocks), blocks, strict=True)]
        product = product * spread(factors[factor.name].astype(np.float32), spans, grid)
    return product


def _for_each_weight(entries: Numbers, blocks: Sequence[Numbers]) -> Numbers:
    entries = entries[tuple(slice(each[0], each[-1] + 1) for each in blocks)]
    for axis, each in enumerate(blocks):
        if 1 < entries.shape[axis] < len(each):
            entries = np.repeat(entries, np.bincount(each - each[0]), axis)
    return entries
