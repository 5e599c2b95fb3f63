"""Chooses scales and rounds weights to values, on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coopmat.errors import OperandValueError
from coopmat.quant.encoding import count_blocks
from coopmat.quant.formats import TENSOR_SCALE, ZERO_POINTS, Format, Values
from coopmat.quant.packing import Numbers, numpy_type, values_type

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


def _extremes(weights: Numbers, blocks: tuple[int, ...]) -> tuple[Numbers, Numbers]:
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


def _reach(values: Values) -> float:
    """How far past its range a number may be and still round to within half a step."""
    if values.float is None:
        return 0.5
    return math.ldexp(values.float.epsilon, math.frexp(values.high)[1] - 2)


def _round_scales(ideal: Numbers, least: Numbers, dtype: np.dtype[Any]) -> Numbers:
    """The nearest, or the next above that if it is below `least`. Too large a one comes out infinite or NaN."""
    smallest = np.zeros((), f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    scales = np.maximum(ideal, smallest).astype(dtype)
    scales.view(f"u{dtype.itemsize}")[...] += scales.astype(np.float64) < least
    return scales


def _choose_factors(lows: Numbers, highs: Numbers, format: Format) -> dict[str, Numbers]:
    values, reach, factors = format.values, _reach(format.values), {}
    if ZERO_POINTS in format.factors:  # whose own rounding takes up the reach
        ideal = least = (highs - lows) / (values.high - values.low)
    else:
        ideal = np.maximum(highs / values.high, lows / values.low)
        least = np.maximum(highs / (values.high + reach), lows / (values.low - reach))
    scale_format, outer = format.factors[0].format, 1.0
    if TENSOR_SCALE in format.factors:
        # The greatest block takes the greatest scale, in a type whose range is short enough for that to matter.
        top = {"ue4m3": 448.0, "f16": 32768.0}.get(scale_format.short_name, 1.0)
        wanted = np.full((1,) * ideal.ndim, ideal.max(initial=0) / top or 1)
        factors[TENSOR_SCALE.name] = _round_scales(wanted, wanted, TENSOR_SCALE.format.numpy)
        outer = factors[TENSOR_SCALE.name].item()
    factors["scales"] = _round_scales(np.abs(ideal) / outer, least / outer, numpy_type(scale_format))
    steps = _steps(factors)
    largest = values.high - values.low if ZERO_POINTS in format.factors else -values.low
    if (wrong := ~np.isfinite(steps * np.float32(largest))).any():
        block = position_of(wrong)
        raise OperandValueError(
            f"block {block} has a weight of magnitude {max(highs[tuple(block)], -lows[tuple(block)]):.6g}, "
            f"too large for {format.name} with {scale_format} scales; use wider scales, or tensor_scale=True"
        )
    if ZERO_POINTS in format.factors:
        zero_points = np.clip(np.rint(values.low - lows / steps), values.low, values.high)
        factors[ZERO_POINTS.name] = np.where(highs > lows, zero_points, 0).astype(np.int8)
    return factors


def _steps(factors: dict[str, Numbers]) -> Numbers:
    """What a block's weights are divided by. Only a block of zeros has no scale."""
    steps = factors["scales"].astype(np.float32) * factors.get(TENSOR_SCALE.name, np.float32(1))
    return np.where(steps == 0, np.float32(1), steps)


def quantize(weights: Numbers, format: Format, blocks: tuple[int, ...]) -> tuple[Numbers, dict[str, Numbers]]:
    """The values, and the factors by name."""
    values = format.values
    with np.errstate(over="ignore", invalid="ignore"):
        factors = _choose_factors(*_extremes(weights, blocks), format)
    numbers, steps = np.empty(weights.shape, values_type(values)), _steps(factors)
    for key in _pieces(weights.shape):
        own = _blocks_in(key, blocks)
        piece = _widened(weights[key]) / _for_each_weight(steps, own)
        if values.float is None:
            np.rint(piece, out=piece)
        if ZERO_POINTS in format.factors:
            piece += _for_each_weight(factors[ZERO_POINTS.name], own)
        numbers[key] = np.clip(piece, values.low, values.high, out=piece)
    return numbers, factors


def _for_each_weight(entries: Numbers, blocks: Sequence[Numbers]) -> Numbers:
    entries = entries[tuple(slice(each[0], each[-1] + 1) for each in blocks)]
    for axis, each in enumerate(blocks):
        if 1 < entries.shape[axis] < len(each):
            entries = np.repeat(entries, np.bincount(each - each[0]), axis)
    return entries
