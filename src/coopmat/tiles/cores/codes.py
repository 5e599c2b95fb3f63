"""Quantized weights times 8-bit activations on a core, by integer dot products whose sums are scaled in f32.

A lane takes one stored word of weights, and shifts and masks cut it into the words that the instruction takes. That
leaves the weights out of order, so the activations are packed in the same order, once. The weights are taken as
unsigned, which the fastest instructions want; each sum starts from what makes up for that.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType, float32, int8, int16, int32, uint8, uint32
from coopmat.lang import Value, View, dots
from coopmat.lang.values import Index
from coopmat.quant import orders
from coopmat.quant.encoding import Encoding
from coopmat.quant.formats import Format
from coopmat.quant.reader import CLAMPED
from coopmat.quant.views import QuantizedView, planes_of_matrix
from coopmat.targets import Target
from coopmat.tiles.cores.microkernel import TURN_STEPS, Ahead, Destination, Keep, MicroKernel, Sums, micro_kernel
from coopmat.tiles.cores.multipliers import Multiplier
from coopmat.tiles.cores.panels import CACHE_LINE_BYTES, fill_with_zeros, lanes_of, transposed, vector_registers

# Of weights and activations, best first.
_FACTORS = ((uint8, int8), (int8, int8), (int16, int16))
# How many blocks ahead of the products a panel is fetched from the second-level cache.
_BLOCKS_AHEAD = 2
# How many lines of weights ahead of the one that is being packed are fetched from memory.
_LINES_AHEAD = 8
# K is cut only at multiples of this.
DEPTH_MULTIPLE = 512


def _is_integral(encoding: Encoding) -> bool:
    format = encoding.format
    if not isinstance(format, Format) or format.has_groups or encoding.order:
        return False
    return not (format.values.float or format.values.listed)


def are_signed_bytes(dtype: DType, encoding: Encoding | None) -> bool:
    """Whether an operand is i8, with nothing but scales if it is quantized."""
    if encoding is None or not _is_integral(encoding):
        return encoding is None and dtype is int8
    return encoding.quantized.values.bits == 8 and encoding.quantized.having("scale") == encoding.quantized.factors


class Line(NamedTuple):
    """Where a packed line's parts start. Its words come first, and the others have an entry for each block."""

    scales: int
    # Of weights, their offsets. Of activations, what those are multiplied by: their scaled sums.
    offsets: int
    # Of activations, what their integer sums start from.
    starts: int
    length: int

    @property
    def blocks(self) -> int:
        """How many entries each of those parts has room for."""
        return self.offsets - self.scales


@dataclass(frozen=True)
class CodeProducts:
    factors: tuple[DType, DType]
    lanes: int
    # The weights'.
    format: Format
    # So many neighbours along K have one scale in each operand.
    grain: int
    # If bytes are summed by way of i16: how many words' products one of those can hold.
    halved: int = 0

    def __str__(self) -> str:
        return "dot products of {} and {}, scaled every {} of K".format(*self.factors, self.grain)

    @property
    def per_lane(self) -> int:
        return uint32.bits // self.format.values.widths[0]

    @property
    def per_word(self) -> int:
        return uint32.bits // self.factors[0].bits

    @property
    def words(self) -> int:
        """How many of the instruction's words a stored one makes."""
        return self.per_lane // self.per_word

    @property
    def span(self) -> int:
        """How much of K a register of stored words holds."""
        return self.per_lane * self.lanes

    @property
    def stretch(self) -> int:
        """Lines are packed in whole numbers of these."""
        return max(self.span, self.grain)

    @property
    def stride(self) -> int:
        """The factors of so much of K are decoded together, a grain in each lane."""
        return min(self.lanes * self.grain, DEPTH_MULTIPLE)

    @property
    def bias(self) -> int:
        values = self.format.values
        return 0 if values.bits == 8 and self.factors[0] is int8 else values.sign_bit

    @property
    def has_offsets(self) -> bool:
        return self.format.having("scale") != self.format.factors

    def line(self, depth: int, *, by_lanes: bool = False) -> Line:
        """Each part is a whole number of registers."""
        words, blocks = depth // self.per_word, cm.cdiv(depth // self.grain, self.lanes) * self.lanes
        starts = words + blocks * (1 + self.has_offsets)
        return Line(words, words + blocks, starts, starts + (depth // self.per_lane if by_lanes else blocks))

    def dots(
        self, totals: list[Value], count: int, words: Callable[[int], Sequence[tuple[Value, Value]]]
    ) -> list[Value]:
        """Adds `count` products to each sum. `words(n)` gives the nth weights and activations for each."""
        for first in cm.unroll(0, count, self.halved or count):
            add = dots.halved_dot if self.halved else functools.partial(cm.packed_dot, factors=self.factors)
            sums = [cm.vector([0] * self.lanes, uint32)] * len(totals) if self.halved else totals
            for number in cm.unroll(first, min(first + (self.halved or count), count)):
                sums = [add(*pair, each) for pair, each in zip(words(number), sums, strict=True)]
            if self.halved:
                pairs, ones = zip(sums, totals, strict=True), cm.vector([0x10001] * self.lanes, uint32)
                sums = [cm.packed_dot(halves, ones, total, factors=(int16, int16)) for halves, total in pairs]
            totals = sums
        return totals

    def dot(self, weights: Sequence[Value], activations: Sequence[Value], total: Value) -> Value:
        return self.dots([total], len(weights), lambda number: [(weights[number], activations[number])])[0]

    def _in_each_slot(self, bits: int) -> int:
        return sum(bits << slot * self.factors[0].bits for slot in range(self.per_word))

    def block_factors(self, matrix: View, row: Index, k: Index, length: int, guard: Any) -> list[Value]:
        """For so much of K, with a grain in each lane: the scales, and any offsets. A weight is its word's part, less
        the bias, times the one and plus the other.
        """
        assert isinstance(matrix, QuantizedView)
        factors = replace(matrix.fetch_factors((row, k), length - 1, guard), lanes=tuple(range(0, length, self.grain)))
        scale, zero_point, offset = (factors.product(role, 0) for role in ("scale", "zero_point", "offset"))
        if zero_point is not None:
            offset = (0 if offset is None else offset) - zero_point * scale
        return [scale] if offset is None else [scale, offset]

    def weight_words(self, matrix: View, row: Index, k: Index, guard: Any) -> list[Value]:
        """Those of one span."""
        assert isinstance(matrix, QuantizedView)
        fetched, (low, *high) = matrix.fetch_lanes((row, k), self.lanes, guard), self.format.values.widths
        stored, *rest = (plane.words[0] for plane in fetched.codes.planes)
        # With one plane, each word's mask takes the bias along. With two, it is added to the narrower once.
        mask, bias = self._in_each_slot((1 << low) - 1), self._in_each_slot(self.bias) * (not high)
        words = [stored >> number * low & mask ^ bias for number in range(self.words)]
        for bits, upper in zip(high, rest, strict=True):
            upper ^= sum(self.bias >> low << code * bits for code in range(self.per_lane))
            mask = self._in_each_slot((1 << bits) - 1 << low)
            words = [word | moved & mask for word, moved in zip(words, self._spread(upper, low, bits), strict=True)]
        return words

    def _spread(self, upper: Value, low: int, bits: int) -> list[Value]:
        """For each word, its codes' high bits just above their low ones, with anything around them."""
        codes, group = 8 // low, 8 // low * bits
        places = [number // codes * 8 + number % codes * bits for number in range(self.words)]
        if group == 2:  # so one multiplication moves each bit to its byte, and no carry reaches one
            moved = [(upper & 0x55 << code) * (0x41041 << low - code) for code in range(codes)]
            return [moved[number % codes] >> number // codes * 8 for number in range(self.words)]
        upper = (upper | upper << 16 - 2 * group) & ((1 << 2 * group) - 1) * 0x10001
        # The two copies overlap only in bits that are masked off later.
        upper = upper << low | upper << low + 8 - group
        return [upper >> place for place in places]

    def _activations(self, matrix: View, row: Index, k: Index) -> tuple[list[Value], Value]:
        """The words that meet those of `weight_words`, and each lane's scale. They are zeros past the edge."""
        if isinstance(matrix, QuantizedView):
            fetched = matrix.fetch((row, k), self.span - 1)
            stored = list(fetched.codes.planes[0].words)
            scale = replace(fetched.factors, lanes=tuple(range(0, self.span, self.per_lane))).product("scale", 0)
        else:
            loads = [matrix.load((row, k + start), 16) for start in range(0, self.span, 16)]
            stored = [word for load in loads for word in cm.bitcast(load, uint32)]
            scale = cm.vector([1] * self.lanes, float32)
        count, bits = self.per_lane // 4, self.factors[1].bits
        fours = [cm.vector(stored[number::count]) for number in range(count)]
        if self.words == 1:
            return fours, scale

        def slot(code: int, place: int) -> Value:
            signed = cm.bitcast(fours[code // 4] << 24 - code % 4 * 8, int32) >> 24
            return (cm.bitcast(signed, uint32) & (1 << bits) - 1) << place * bits

        slots = range(self.per_word)
        return [sum(slot(word + each * self.words, each) for each in slots) for word in range(self.words)], scale  # type: ignore[misc]

    def _put_words(self, line: View, k: Index, words: Sequence[Value]) -> None:
        for number, word in enumerate(words):
            line.store(k // self.per_word + number * self.lanes, word, checked=False)

    def _put_entries(self, line: View, part: int, k: Index, entries: Value) -> None:
        line.store(part + k // self.grain, cm.bitcast(entries, uint32), checked=False)

    def _of_blocks(self, lanes: Value) -> Value:
        return lanes[:: self.grain // self.per_lane]

    def pack_activations(self, matrix: View, row: Index, line: View, parts: Line, *, by_lanes: bool = False) -> None:
        """If `by_lanes`, each stored word of weights has a sum of its own, and so a start."""
        ones = cm.vector([self._in_each_slot(1)] * self.lanes, uint32)
        for k in range(0, matrix.shape[1], self.stretch):
            sums = cm.vector([0] * self.lanes, int32)
            spans = [self._activations(matrix, row, k + start) for start in cm.unroll(0, self.stretch, self.span)]
            for number, (words, _) in enumerate(spans):
                self._put_words(line, k + number * self.span, words)
                sums = self.dot([ones] * len(words), words, sums)
            if by_lanes:
                line.store(parts.starts + k // self.per_lane, cm.bitcast(sums * -self.bias, uint32), checked=False)
            for _ in cm.unroll((self.lanes * self.grain // self.stretch).bit_length() - 1):
                sums = sums[::2] + sums[1::2]
            scales = self._of_blocks(spans[0][1])
            self._put_entries(line, parts.scales, k, scales)
            if not by_lanes:
                self._put_entries(line, parts.starts, k, sums * -self.bias)
            if self.has_offsets:
                self._put_entries(line, parts.offsets, k, sums.astype(float32) * scales)

    def pack_weights(self, matrix: View, row: Index, line: View, parts: Line) -> None:
        def put_words(k: Index, guard: Any) -> None:
            self._put_words(line, k, self.weight_words(matrix, row, k, guard))

        def put_factors(k: Index, guard: Any) -> None:
            factors = self.block_factors(matrix, row, k, length, guard)
            for part, entries in zip((parts.scales, parts.offsets), factors, strict=False):
                self._put_entries(line, part, k, entries)

        length = self.stride
        along_row(cm.cdiv(matrix.shape[1], self.stretch) * self.stretch, matrix.shape[1], self.span, put_words)
        along_row(matrix.shape[1], 0, length, put_factors)


def along_row(length: Index, inside: Index, step: int, read: Callable[[Index, Any], None]) -> None:
    """Calls `read(k, guard)` for each step. Only so much of the length is sure to lie inside the row."""
    whole = inside // step * step
    for k in range(0, whole, step):
        read(k, True)
    for k in range(whole, length, step):
        read(k, CLAMPED)


def code_products(target: Target, a: DType, left: Encoding | None, right: Encoding | None) -> CodeProducts | None:
    """For activations and weights that are both packed along K. None if they, or the core, do not suit."""
    factors = next((each for each in _FACTORS if each in target.packed_dots), None)
    if factors is None or right is None or not _is_integral(right) or not are_signed_bytes(a, left):
        return None
    grain, halved = math.gcd(*(orders.grain(each) for each in (left, right) if each)), 0
    if target._halved_dot_bytes == target.vector_bytes and (int16, int16) in target.packed_dots:
        # Each word adds two products, of a weight and an activation that may be -128.
        halved = int16.bounds[1] // (2 * 128 * ((1 << right.quantized.values.bits) - 1))
    products = CodeProducts(
        (uint8, int8) if halved else factors, lanes_of(target, int32), right.quantized, grain, halved
    )
    return products if grain >= products.per_lane else None


@dataclass(frozen=True, kw_only=True)
class BlockScaledKernel(MicroKernel):
    """Half of the registers hold a block's integer sums, and the others the scaled sums of the blocks before."""

    products: CodeProducts

    @property
    def _line(self) -> Line:
        return self.products.line(self.depth)

    @property
    def depth_multiple(self) -> int:
        return DEPTH_MULTIPLE

    def describe_lanes(self) -> str:
        return str(self.products)

    def panel_shapes(self, a: View, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        panels = cm.cdiv(columns, self.tile_columns)
        return (self.tile_rows, self._line.length), (panels, self._line.starts, self.tile_columns)

    def _pack_a(self, source: View, packed: View, steps: Index) -> bool:
        """Past an edge, here and in a panel, the last line is taken again and its sums are dropped."""
        for row in range(self.tile_rows):
            self.products.pack_activations(source, min(row, source.shape[0] - 1), packed[row], self._line)
        return False

    def _pack_b(self, source: View, panels: View, steps: Index) -> bool:
        """A register's worth of lines is decoded into the first-level cache, and turned from there."""
        weights, products, parts, lanes = source.mT, self.products, self._line, self.lanes
        assert isinstance(weights, QuantizedView)
        lines = cm.shared((lanes, parts.starts + self.padding), uint32)
        words = cm.cdiv(weights.shape[1], products.stretch) * (products.stretch // products.per_word)
        blocks = cm.cdiv(weights.shape[1], products.grain)
        if products.stride < lanes * products.grain:  # then factors may not fill a register
            fill_with_zeros(lines[:, parts.scales :])
        for left in range(0, cm.cdiv(weights.shape[0], self.tile_columns) * self.tile_columns, lanes):
            for lane in range(lanes):
                row = min(left + lane, weights.shape[0] - 1)
                weights.prefetch_planes((row + _LINES_AHEAD, 0), self.depth)
                products.pack_weights(weights, row, lines[lane], parts)
            panel, column = divmod(left, self.tile_columns)
            for start in range(0, parts.starts, lanes):
                if start < words or (start >= parts.scales and (start - parts.scales) % parts.blocks < blocks):
                    square = [lines.load((lane, start), lanes, checked=False) for lane in cm.unroll(lanes)]
                    for number, each in enumerate(transposed(square)):
                        panels.store((panel, start + number, column), each, checked=False)
        return False

    def _tile(self, a: View, b: View, steps: Index, delicate: bool | Value, keep: Keep, ahead: Ahead) -> None:
        products, parts, rows = self.products, self._line, cm.unroll(self.tile_rows)
        in_span, words = max(1, products.span // products.grain), products.grain // products.per_word
        run = words if in_span == 1 else self.lanes // in_span
        places = [first * self.lanes + each for first in cm.unroll(words // run) for each in cm.unroll(run)]

        def floats(part: int, block: Index) -> tuple[list[Value], list[Value]]:
            lefts = [cm.bitcast(a[row, part + block], float32) for row in rows]
            return lefts, [cm.bitcast(each, float32) for each in self.vectors(b, part + block)]

        def pairs(block: Index, number: int) -> list[tuple[Value, Value]]:
            for column in cm.unroll(0, self.tile_columns, CACHE_LINE_BYTES // 4):
                cm.prefetch(b, ((block + _BLOCKS_AHEAD * in_span) * words + number, column))
            place = block // in_span * (words * in_span) + block % in_span * run + places[number]
            lefts, rights = [a[row, place] for row in rows], self.vectors(b, place)
            return [(right, left) for left in lefts for right in rights]

        across = self.tile_columns // self.lanes
        totals = [[cm.vector([0] * self.lanes, float32)] * across for _ in rows]
        for block in range(cm.cdiv(steps, words)):
            if block % max(TURN_STEPS // words, 1) == 0:
                ahead.fetch(block // max(TURN_STEPS // words, 1))
            starts = [cm.bitcast(a[row, parts.starts + block], int32) if products.bias else 0 for row in rows]
            found = [cm.vector([start] * self.lanes, int32) for start in starts for _ in cm.unroll(across)]
            found = products.dots(found, len(places), functools.partial(pairs, block))
            sums = [found[row * across : (row + 1) * across] for row in rows]
            lefts, rights = floats(parts.scales, block)
            totals = [
                [cm.fma(each.astype(float32) * right, left, total) for each, right, total in zip(*line, strict=True)]
                for left, *line in zip(lefts, sums, [rights] * len(lefts), totals, strict=True)
            ]
            if products.has_offsets:
                totals = self._outer_product(totals, *floats(parts.offsets, block), cm.fma)
        keep(totals, 0)


def block_scaled_kernel(target: Target, products: CodeProducts) -> MicroKernel:
    # With more rows, LLVM would load too many of their words ahead, and spill.
    (rows, vectors), lanes = (4, 3) if vector_registers(target) >= 32 else (3, 2), products.lanes
    multiplier = Multiplier(int32, products.factors)
    return BlockScaledKernel(float32, multiplier, lanes, rows, vectors * lanes, products=products)


def _codes_of(matrix: View) -> View:
    if not isinstance(matrix, QuantizedView):
        return matrix
    corner = matrix._coordinates((0, 0))
    return planes_of_matrix(matrix)[0].window(tuple(corner[axis] for axis, _ in matrix._axes), matrix.shape)


@dataclass(frozen=True)
class _Scaled:
    """Scales integer sums on their way to a destination."""

    destination: Destination
    a: View | None
    b: View | None

    @property
    def has_all_of_k(self) -> bool:
        return self.destination.has_all_of_k

    def keeper(self, row: Index, column: Index, first: Any, last: Any) -> Keep:
        keep = self.destination.keeper(row, column, first, last)

        def scaled(tile: Sums, top: Index) -> None:
            lanes = len(tile[0][0])
            starts = cm.unroll(0, len(tile[0]) * lanes, lanes)
            lefts = [1 if self.a is None else self.a.load((row + top + down, 0)) for down in cm.unroll(len(tile))]
            rights = [1 if self.b is None else self.b.load(column + start, lanes, checked=False) for start in starts]
            rows = [zip(totals, rights, strict=True) for totals in tile]
            pairs = zip(lefts, rows, strict=True)
            keep([[total.astype(float32) * right * left for total, right in each] for left, each in pairs], top)

        return scaled

    def prefetch(self, row: Index, column: Index, first: Any, last: Any, down: Index) -> None:
        self.destination.prefetch(row, column, first, last, down)

    def finish(self, row: Index, rows: Index, columns: Index, last: Any) -> None:
        self.destination.finish(row, rows, columns, last)


@dataclass(frozen=True, kw_only=True)
class RowScaledKernel(MicroKernel):
    """For bytes whose scales are the same all along K. It is the dense kernel for i8, AMX's and Arm's included."""

    bytewise: MicroKernel

    def panel_shapes(self, a: View, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.bytewise.panel_shapes(a, columns)

    def multiply(self, a: View, b: View, packed: View, panels: View, destination: Destination) -> None:
        left, right = [each.scales(varying=False) if isinstance(each, QuantizedView) else None for each in (a, b)]
        columns = None if right is None else cm.shared(operator.index(panels.shape[0]) * self.tile_columns, float32)
        if right is not None and columns is not None:
            for column in range(cm.cdiv(b.shape[0], self.tile_columns) * self.tile_columns):
                columns[column] = right.load((column, 0))
        self.bytewise.multiply(_codes_of(a), _codes_of(b), packed, panels, _Scaled(destination, left, columns))


def row_scaled_kernel(target: Target) -> MicroKernel:
    inner = micro_kernel(target, int8, int8, int32)
    return RowScaledKernel(float32, inner.multiplier, inner.lanes, inner.tile_rows, inner.tile_columns, bytewise=inner)
