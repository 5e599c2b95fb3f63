"""Chooses the factors that leave the least squared error, on the host.

A block's error is far from smooth in its scale, so many scales are tried. Each is first taken as a real number and
improved by least squares. The best is then rounded to the factors' types, and its neighbours there are tried too.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from coopmat.errors import OperandValueError
from coopmat.quant import rounding
from coopmat.quant.encoding import count_blocks
from coopmat.quant.formats import Factor, Format, Values
from coopmat.quant.packing import Numbers, numpy_type

# Weights are taken about this many at a time, which keeps the temporaries in a cache.
_PIECE = 1 << 16
# A table's range is cut into about this many cells, each of which knows its nearest value.
_CELLS = 4096
_TINY = np.finfo(np.float32).tiny


@functools.cache
def _rounder(values: Values) -> Callable[[Numbers], Numbers]:
    """A function from f32 to the nearest values, which may reuse its argument. A near tie may go either way."""
    (low, high), format = values.bounds, values.float
    if values.table:
        levels, density = rounding.levels(values), 2.0 ** math.floor(math.log2(_CELLS / (high - low)))
        middles = low + (np.arange(int((high - low) * density) + 1) + 0.5) / density
        cells = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, middles)]
        return lambda x: cells.take(((np.clip(x, low, high, out=x) - low) * density).astype(np.intp), mode="clip")
    if format is None:
        return lambda x: np.rint(np.clip(x, low, high, out=x), out=x)

    def to_small_float(x: Numbers) -> Numbers:
        # Adding a number whose last bit is worth one step of x's binade rounds x to that step.
        binade = (np.clip(x, low, high, out=x).view(np.uint32) & 0x7F800000).view(np.float32)
        large = np.maximum(binade, 2.0 ** (1 - format.bias)) * (1.5 * 2.0**23 * format.epsilon)
        rounded: Numbers = x + large - large
        return rounded

    return to_small_float


def _ratio(numerator: Numbers, denominator: Numbers) -> Numbers:
    """Zero where there is nothing to divide by."""
    return np.where(abs(denominator) > _TINY, numerator / denominator, 0).astype(np.float32)


class Fit(NamedTuple):
    """For each block, weights of `value × scale + shift`."""

    scale: Numbers
    shift: Numbers


class Blocks:
    """Some blocks, one in each column, and how much each weight's error counts."""

    def __init__(self, weights: Numbers, importance: Numbers | None, values: Values) -> None:
        self.weights, self._importance, self.values = weights, importance, values
        self.zeros = np.zeros(weights.shape[1], np.float32)

    def emphasised(self) -> Blocks:
        """With larger weights counting for somewhat more. That adds under 1% to the error, and models diverge less."""
        squares = np.square(self.weights)
        emphasis = np.sqrt(squares + squares.mean(0))
        return Blocks(self.weights, emphasis if self._importance is None else emphasis * self._importance, self.values)

    def dot(self, first: Numbers, second: Numbers) -> Numbers:
        terms = [first, second] if self._importance is None else [first, second, self._importance]
        total: Numbers = functools.reduce(np.multiply, terms).sum(0)
        return total

    def _shifted(self, fit: Fit) -> Numbers:
        return self.weights if fit.shift is self.zeros else self.weights - fit.shift

    def nearest(self, fit: Fit) -> Numbers:
        return _rounder(self.values)(self._shifted(fit) * _ratio(np.ones(1, np.float32), fit.scale))

    def error(self, fit: Fit) -> Numbers:
        difference = self.nearest(fit) * fit.scale - self._shifted(fit)
        return self.dot(difference, difference)

    def scaled(self, fit: Fit) -> tuple[Numbers, Fit]:
        """The best scale for the values that a fit picks, with no shift; and its error, less a constant."""
        values = self.nearest(fit)
        both = self.dot(values, self.weights)
        scale = _ratio(both, self.dot(values, values))
        return -scale * both, Fit(scale, self.zeros)

    @functools.cached_property
    def _sums(self) -> tuple[Numbers, Numbers, Numbers]:
        ones = np.ones_like(self.weights)
        return ones, self.dot(ones, ones), self.dot(ones, self.weights)

    def affine(self, fit: Fit, most_shift: float) -> tuple[Numbers, Fit]:
        """The same with a shift."""
        values, (ones, count, total) = self.nearest(fit), self._sums
        first, second, both = self.dot(values, ones), self.dot(values, values), self.dot(values, self.weights)
        spread = count * second - first * first
        shift = np.where(spread > 1e-4 * count * second, _ratio(second * total - first * both, spread), fit.shift)
        shift = np.minimum(shift, most_shift)
        scale = _ratio(both - shift * first, second)
        return shift * (shift * count - 2 * total) - scale * (both - shift * first), Fit(scale, shift)


def _least(trials: Iterable[tuple[Numbers, Sequence[Numbers]]]) -> tuple[Numbers, list[Numbers]]:
    """For each block, the least error and the arrays that go with it. The first wins a tie."""
    (least, first), *_ = itertools.islice(trials := iter(trials), 1)
    best = list(first)
    for error, arrays in trials:
        better = (error < least) | np.isnan(least)
        least = np.where(better, error, least)
        best = [np.where(better, new, old) for new, old in zip(arrays, best, strict=True)]
    return least, best


def _fit_scale(blocks: Blocks) -> Fit:
    """The block's largest weight goes near either end of the values, since a scale may be negative."""
    lows, highs, levels = blocks.weights.min(0), blocks.weights.max(0), rounding.levels(blocks.values)
    peak, ends = np.where(highs >= -lows, highs, lows), [(levels[-1], levels[-1] - levels[-2])]
    if levels[0] != -levels[-1]:
        ends.append((levels[0], levels[0] - levels[1]))
    # Finer codes have more near misses to choose from. Longer blocks gain from clipping more.
    start, stop = (-1.2, 1.0) if blocks.values.bits <= 4 else (-2.4, 0.9)
    stop += max(0, math.log2(len(blocks.weights) / 32)) / 2
    targets = [end + gap * step for end, gap in ends for step in np.linspace(start, stop, 12 if len(ends) > 1 else 20)]
    fits = (Fit(peak / np.float32(each), blocks.zeros) for each in targets if abs(each) > 0.4 * levels[-1])
    _, (scale, _) = _least(map(blocks.scaled, fits))
    return blocks.scaled(Fit(scale, blocks.zeros))[1]


def _fit_affine(blocks: Blocks, most_shift: float) -> Fit:
    """The block's range, a little stretched or squeezed, goes on the values' from its bottom or from its top."""
    lows, highs = np.minimum(blocks.weights.min(0), most_shift), blocks.weights.max(0)
    (low, high), stop = blocks.values.bounds, 1.2 + max(0, math.log2(len(blocks.weights) / 32))
    scales = [(highs - lows) / np.float32(high - low + step) for step in np.linspace(-1, stop, 12)]
    fits = (Fit(scale, end - scale * value) for scale in scales for end, value in ((lows, low), (highs, high)))
    fit = Fit(*_least(blocks.affine(each, most_shift) for each in fits)[1])
    for _ in range(2):
        fit = blocks.affine(fit, most_shift)[1]
    return fit


def _rounded(numbers: Numbers, factor: Factor) -> Numbers:
    """To the factor's type and range, and back to f32."""
    if factor.format.is_integer:
        low = -(1 << factor.bits - 1) if factor.format.is_signed else 0
        return np.clip(np.rint(numbers), low, low + (1 << factor.bits) - 1).astype(np.float32)
    return numbers.astype(numpy_type(factor.format)).astype(np.float32)


def _search_open(blocks: Blocks, format: Format, scales: Numbers, outer: Numbers, *zeros: Numbers) -> list[Numbers]:
    """For a scheme of options. It starts from the factors that plain rounding chose, so it is never worse."""
    factor, (low, high) = format.factors[0], format.values.bounds
    trials = [(scales, *zeros)]
    if factor.stored_dtype.itemsize == 1:  # so few that every likely one is tried
        dtype, steps = numpy_type(factor.format), range(-4, 8) if factor.format.mantissa_bits else range(-2, 2)
        codes = scales.astype(dtype).view(np.uint8).astype(np.int16)
        last = 126 if factor.format.mantissa_bits else 254
        trials += [
            (np.clip(codes + each, 0, last).astype(np.uint8).view(dtype).astype(np.float32), *zeros) for each in steps
        ]
    elif not zeros:
        trials.append((_rounded(_fit_scale(blocks).scale / outer, factor),))
    elif (zero_points := format.having("zero_point")[0]).format.is_float:
        fit = _fit_affine(blocks, math.inf)
        scale = _rounded(fit.scale / outer, factor)
        trials.append((scale, _rounded(_ratio(-fit.shift, scale * outer), zero_points)))
    else:
        fit = _fit_affine(blocks, math.inf)
        for whole, stretch in itertools.product((np.floor, np.ceil), (0.9, 0.95, 1, 1.05, 1.1)):
            zero = np.clip(whole(_ratio(-fit.shift, fit.scale)), low, high)
            values = blocks.nearest(Fit(fit.scale * stretch, -zero * fit.scale * stretch)) - zero
            scale = _ratio(blocks.dot(values, blocks.weights), blocks.dot(values, values))
            trials.append((_rounded(scale / outer, factor), zero))

    def error(scale: Numbers, zero: Numbers | None = None) -> Numbers:
        return blocks.error(Fit(scale * outer, blocks.zeros if zero is None else -zero * scale * outer))

    return _least((error(*each), each) for each in trials)[1]


def _search_fixed(blocks: Blocks, format: Format) -> list[Numbers]:
    """For GGUF's types. Each block gets every factor, in the format's order."""
    roles = [factors for factors in (format.having("scale"), format.having("offset")) if factors]
    nested = len(roles[0]) > 1
    blocks = blocks.emphasised() if nested else blocks
    # An unsigned integer times one f16 gives all of a superblock's offsets the same sign.
    fit = _fit_affine(blocks, 0 if nested else math.inf) if len(roles) > 1 else _fit_scale(blocks)
    if not nested:
        return [_rounded(wanted, factor) for wanted, (factor,) in zip(fit, roles, strict=False)]
    span = roles[0][1].span

    def over_superblocks(combine: Callable[..., Numbers], numbers: Numbers) -> Numbers:
        return np.repeat(combine(numbers.reshape(-1, span), axis=1), span)

    def settle(outers: Sequence[Numbers]) -> tuple[Numbers, list[Numbers]]:
        """Each superblock's error under these outer factors, and with them the best inner ones."""
        choices = [
            [_rounded(_ratio(wanted, outer) + step, inner) for step in (0, -1, 1)]
            for wanted, outer, (inner, _) in zip(fit, outers, roles, strict=False)
        ]
        errors, inners = _least(
            (blocks.error(_product(each, outers, blocks)), each) for each in itertools.product(*choices)
        )
        return over_superblocks(np.sum, errors), [each for pair in zip(inners, outers, strict=True) for each in pair]

    def spanning(wanted: Numbers, inner: Factor, outer: Factor) -> Numbers:
        lows, highs = over_superblocks(np.min, wanted), over_superblocks(np.max, wanted)
        end = -(1 << inner.bits - 1) if inner.format.is_signed else (1 << inner.bits) - 1
        return _rounded(np.where(highs >= -lows, highs, lows) / end, outer)

    first = settle([spanning(wanted, *factors) for wanted, factors in zip(fit, roles, strict=False)])
    # With its codes and inner factors held, a superblock's outer scale is a least-squares problem of its own.
    inners, outers = first[1][::2], first[1][1::2]
    held = _product(inners, outers, blocks)
    values = blocks.nearest(held) * inners[0]
    sums = (over_superblocks(np.sum, blocks.dot(values, each)) for each in (blocks.weights - held.shift, values))
    return _least([first, settle([_rounded(_ratio(*sums), roles[0][1]), *outers[1:]])])[1]


def _product(inners: Sequence[Numbers], outers: Sequence[Numbers], blocks: Blocks) -> Fit:
    return Fit(inners[0] * outers[0], inners[1] * outers[1] if len(inners) > 1 else blocks.zeros)


def _as_rows(numbers: Numbers, lengths: Sequence[int], grid: Sequence[int]) -> Numbers:
    """A row for each block of the grid, padded with zeros."""
    padded = np.zeros([count * length for count, length in zip(grid, lengths, strict=True)], np.float32)
    padded[tuple(map(slice, numbers.shape))] = numbers
    cut = padded.reshape([size for pair in zip(grid, lengths, strict=True) for size in pair])
    return cut.transpose(*range(0, cut.ndim, 2), *range(1, cut.ndim, 2)).reshape(math.prod(grid), -1)


def choose_factors(
    weights: Numbers, format: Format, blocks: tuple[int, ...], importance: Numbers | None = None
) -> dict[str, Numbers]:
    """By name. `importance` broadcasts against the weights, and multiplies each one's squared error."""
    if format.block and blocks[-1] == 1:
        axis = blocks.index(format.block)
        across = None if importance is None else np.broadcast_to(importance, weights.shape).swapaxes(axis, -1)
        found = choose_factors(weights.swapaxes(axis, -1), format, (*[1] * (len(blocks) - 1), format.block), across)
        return {name: entries.swapaxes(axis, -1) for name, entries in found.items()}
    if format.block:
        rounding.extremes(weights, blocks)  # which refuses what is not finite
        start = {each.name: np.zeros(each.shape(blocks, weights.shape), each.format.numpy) for each in format.factors}
    else:
        start = rounding.choose_factors(weights, format, blocks)
    if not weights.size:
        return start
    span, (*outer_grid, count) = max(each.span for each in format.factors), count_blocks(weights.shape, blocks)
    grid = (*outer_grid, -(-count // span) * span)
    lengths = [extent or size for extent, size in zip(blocks, weights.shape, strict=True)]
    lengths = lengths if format.block else list(map(min, lengths, weights.shape))
    rows = _as_rows(weights, lengths, grid)
    if importance is None and rows.size > weights.size:
        importance = np.ones(1, np.float32)
    counts = None if importance is None else _as_rows(np.broadcast_to(importance, weights.shape), lengths, grid)
    searched = [each for each in format.factors if each.name != "tensor_scale"]
    plain = [start["scales"], start.get("tensor_scale", np.ones(1)), *(start[each.name] for each in searched[1:])]
    given = [] if format.block else [np.broadcast_to(each.astype(np.float32), grid).reshape(-1) for each in plain]

    @np.errstate(all="ignore")
    def search(own: slice) -> list[Numbers]:
        piece = Blocks(rows[own].T.copy(), None if counts is None else counts[own].T.copy(), format.values)
        if format.block:
            return _search_fixed(piece, format)
        return _search_open(piece, format, *(each[own] for each in given))

    step = max(1, _PIECE // (span * rows.shape[1])) * span
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        pieces = list(pool.map(search, (slice(first, first + step) for first in range(0, len(rows), step))))
    for factor, parts in zip(searched, zip(*pieces, strict=True), strict=True):
        entries = np.concatenate(parts).reshape(grid)[..., : count : factor.span]
        if (wrong := ~np.isfinite(entries)).any():
            raise OperandValueError(f"{factor.name}{rounding.position_of(wrong)} would be too large for {format.name}")
        start[factor.name] = entries.astype(start[factor.name].dtype)
    return start
