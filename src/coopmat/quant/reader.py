"""Reads quantized weights in a kernel, in two steps, so that the loads can be issued long before they are used."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from coopmat import lang as cm
from coopmat.dtypes import DType, bfloat16, float16, float32, int8, int32, uint8, uint16, uint32
from coopmat.ir.types import BUFFER_ALIGNMENT
from coopmat.lang import Value, View
from coopmat.lang.trace.state import STATIC
from coopmat.lang.values import Index
from coopmat.quant import decoding
from coopmat.quant.encoding import Encoding, place_in
from coopmat.quant.formats import GROUPS, Codebook, Factor, Role
from coopmat.targets.codes import ue4m3, ue8m0

_WORD_BITS = 32
# A guard for reads that may pass the end of their row. They then read its last bytes again, with no branch.
CLAMPED = "clamped"


@dataclass(frozen=True)
class Pattern:
    """Which weights of a row one thread takes: a start, plus any number whose bits lie within `mask`.

    The start must have none of those bits set. Moving a code or finding its block is then the same sum of a
    part for the start and a constant, and neighbouring constants make wide loads.
    """

    encoding: Encoding
    mask: int

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(offset for offset in range(self.mask + 1) if offset & self.mask == offset)

    def bit(self, offset: int, bits: int) -> int:
        return int(place_in(self.encoding.order, offset)) * bits

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def words(self, bits: int) -> tuple[int, ...]:
        return tuple(sorted({self.bit(offset, bits) // _WORD_BITS for offset in self.offsets}))

    def grain(self, factor: Factor) -> int:
        """The aligned runs of this many weights each share one entry of the factor."""
        extent = factor.extents(self.encoding.blocks)[self.encoding.axis]
        if extent > 1 and self.encoding.quantized.has_groups:
            return 1
        return extent & -extent or 1 << self.mask.bit_length()

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def entries(self, factor: Factor) -> tuple[int, ...]:
        return tuple(sorted({offset // self.grain(factor) for offset in self.offsets}))


def _gather(plane: View, at: Sequence[Index], axis: int, indices: Sequence[int], unit: int, guard: Any) -> list[Value]:
    """The pieces of `unit` elements at `indices` past `at`, as few vectors. Both count pieces along `axis`."""
    width = 1
    while 2 * width * unit * plane.dtype.itemsize <= BUFFER_ALIGNMENT and width in indices:
        width *= 2
    start, loads = list(at), []
    for index in indices[::width]:
        start[axis] = (at[axis] // width * width + index) * unit
        if guard is CLAMPED:
            start[axis] = cm.minimum(start[axis], plane.shape[axis] - width * unit)
        position = plane._position(start)
        inside = plane._inside(position, width * unit, axis, True) if guard is None else guard is CLAMPED or guard
        loads.append(plane._read(position, width * unit, axis, inside))
    return loads


class Words(NamedTuple):
    """From one plane of codes. The start moves every code up within its word by `shift` bits."""

    words: tuple[Value, ...]
    shift: Index = 0


def fetch_words(pattern: Pattern, plane: View, bits: int, start: Sequence[Index], guard: Any) -> Words:
    """With no `guard`, what lies past an edge reads zero."""
    axis, at = plane.contiguous_axis or 0, list(start)
    if bits == 8 and pattern.mask & 3 == 1 and not pattern.encoding.order:  # it takes half of each word
        at[axis] = start[axis] // 2
        loads = _gather(plane, at, axis, [2 * each for each in pattern.words(bits)], 2, guard)
        return Words(tuple(cm.bitcast(load, uint16).astype(uint32) for load in loads))
    at[axis], within = divmod(place_in(pattern.encoding.order, start[axis], pattern.mask), _WORD_BITS // bits)
    loads = _gather(plane, at, axis, pattern.words(bits), _WORD_BITS // 8, guard)
    # Even a constant shift is a `Value`, so that a loop's variables can hold the words of any step.
    return Words(tuple(word for load in loads for word in cm.bitcast(load, uint32)), cm.cast(within * bits, int32))


@dataclass(frozen=True, eq=False)
class Codes:
    """Some weights' codes, as they were stored."""

    pattern: Pattern = field(metadata=STATIC)
    planes: tuple[Words, ...]

    def fields(self, offset: int) -> list[decoding.Field]:
        found = []
        for bits, (words, shift) in zip(self.pattern.encoding.quantized.values.widths, self.planes, strict=True):
            word, bit = divmod(self.pattern.bit(offset, bits), _WORD_BITS)
            found.append(decoding.Field(words[self.pattern.words(bits).index(word)] >> shift, bit, bits))
        return found


@dataclass(frozen=True, eq=False)
class LookedUp(Codes):
    """For a format with a codebook. Its two planes have a word for each run of weights: digits, and flags."""

    def fields(self, offset: int) -> list[decoding.Field]:
        codebook = self.pattern.encoding.quantized.values.codebook
        assert codebook is not None
        run, within = divmod(offset, codebook.run)
        digits, flags = (each.words[self.pattern.entries(_low_indices(codebook)).index(run)] for each in self.planes)
        return [
            decoding.Field(digits, within * 16 // codebook.run, codebook.digit_bits),
            decoding.Field(flags, within, 1),
        ]

    def by_lanes(self, count: int) -> LookedUp:
        """With each `count` weights in a lane of their own."""
        runs = len(self.planes[0].words) * count // (self.pattern.mask + 1)
        planes = [Words(tuple(cm.vector(words[run::runs]) for run in range(runs))) for words, _ in self.planes]
        return LookedUp(Pattern(self.pattern.encoding, count - 1), tuple(planes))


def _low_indices(codebook: Codebook) -> Factor:
    """The plane of codes, read as the bytes that it is."""
    return Factor("codes", "index", uint8, covers=codebook.run)


@dataclass(frozen=True, eq=False)
class Factors:
    """The entries of the blocks that some weights are in, as they were stored."""

    pattern: Pattern = field(metadata=STATIC)
    # For each factor, vectors of its entries.
    loads: tuple[tuple[Value, ...], ...]
    # Where each lane's weights start, if the codes are vectors of words.
    lanes: tuple[int, ...] = field(default=(0,), metadata=STATIC)

    def _find(self, factor: Factor, offset: int) -> tuple[Value, int]:
        loads = self.loads[self.pattern.encoding.quantized.factors.index(factor)]
        load, lane = divmod(self.pattern.entries(factor).index(offset // self.pattern.grain(factor)), len(loads[0]))
        return loads[load], lane

    def stored(self, factor: Factor, offset: int) -> Value:
        load, lane = self._find(factor, offset)
        return load[lane]

    def _entry(self, factor: Factor, offset: int) -> Value:
        if factor.format is ue4m3 and self.lanes == (0,):  # a GPU converts these in pairs
            load, lane = self._find(factor, offset)
            return decoding.factor(factor, load)[lane]
        return decoding.factor(factor, cm.vector([self.stored(factor, offset + lane) for lane in self.lanes]))

    def product(self, role: Role, offset: int, among: Sequence[Factor] | None = None) -> Any:
        """Of all the factors that have this role, or of those among some, in f32; None if there are none."""
        factors = [each for each in self.pattern.encoding.quantized.having(role) if among is None or each in among]
        is_nested = [each.format for each in factors] in ([uint8, float16], [int8, float16])
        if is_nested and cm.current_target()._dots_bytes and len((found := self._find(factors[0], offset))[0]) >= 4:
            word, byte = divmod(found[1], 4)
            return decoding.scaled_byte(
                cm.bitcast(found[0], uint32)[word], byte, factors[0].format, self._entry(factors[1], offset)
            )
        entries = [self._entry(each, offset) for each in factors]
        return functools.reduce(operator.mul, entries) if entries else None

    def are_finite(self, offset: int) -> Value:
        """If so, this weight can be NaN only by its own code."""
        products = [self.product(role, offset) for role in ("scale", "zero_point", "offset")]
        tests = [decoding.is_finite(each) for each in products if each is not None]
        return cast(Value, functools.reduce(operator.and_, tests, cm.cast(True, bool)))

    def scaled(self, value: Value, offset: int, addend: Value | None) -> Value:
        """`value` times its block's scale, plus `addend`."""
        if (scale := self.product("scale", offset)) is None:
            return value if addend is None else value + addend
        first, *others = self.pattern.encoding.quantized.having("scale")
        if first.format is ue8m0 and cm.current_target()._flushes_subnormals:
            # The least scale is a subnormal, though its products need not be. So it is taken as ½ × 2^-126.
            codes = cm.vector([self.stored(first, offset + lane) for lane in self.lanes])
            value, scale = (
                value * cm.where(codes == 0, 0.5, cm.cast(1, float32)),
                decoding.factor(first, cm.maximum(codes, 1)),
            )
            scale = scale * self.product("scale", offset, others) if others else scale
        return value * scale if addend is None else cast(Value, cm.fma(value, scale, addend))


def _fetch_entries(
    pattern: Pattern, factor: Factor, plane: View, start: Sequence[Index], guard: Any, groups: View | None = None
) -> tuple[Value, ...]:
    encoding, axis = pattern.encoding, pattern.encoding.axis
    extents, grain, entries = factor.extents(encoding.blocks), pattern.grain(factor), pattern.entries(factor)
    # Entries are found one by one if a block's length is no power of two, or if each column names its own.
    runs = [(0, entries)] if extents[axis] in (0, grain) else [(entry * grain, (0,)) for entry in entries]
    found = []
    for distance, indices in runs:
        weight = [index + distance * (each == axis) for each, index in enumerate(start)]
        at = [index // extent if extent else 0 for index, extent in zip(weight, extents, strict=True)]
        if groups is not None and max(extents) > 1:
            column = [index if extent > 1 else 0 for index, extent in zip(weight, extents, strict=True)]
            at[extents.index(max(extents))] = groups.load(tuple(column))
        found += _gather(plane, at, axis, indices, 1, guard)
    return tuple(found)


def fetch_factors(
    pattern: Pattern, planes: Sequence[View | None], start: Sequence[Index], guards: Sequence[Any]
) -> Factors:
    """Of each plane that is given, under its own guard."""
    factors = pattern.encoding.quantized.factors
    groups = planes[factors.index(GROUPS)] if GROUPS in factors else None
    loads = [
        () if plane is None else _fetch_entries(pattern, factor, plane, start, guard, groups)
        for factor, plane, guard in zip(factors, planes, guards, strict=True)
    ]
    return Factors(pattern, tuple(loads))


def look_up(factors: Factors, planes: Sequence[View], start: Sequence[Index], guard: Any) -> LookedUp:
    """`planes` are all of the array's."""
    pattern, format = factors.pattern, factors.pattern.encoding.quantized
    codebook, axis = format.values.codebook, pattern.encoding.axis
    assert codebook is not None
    named, low = {each.name: each for each in format.factors}, _low_indices(codebook)
    book, length = planes[1 + format.factors.index(named["codebook"])], named["codebook"].length
    bytes_ = [lane for load in _fetch_entries(pattern, low, planes[0], start, guard) for lane in load]
    digits, flags = [], []
    for run, byte in zip(pattern.entries(low), bytes_, strict=True):
        offset, index = run * codebook.run, byte.astype(uint32)
        column = cm.cast(start[axis] + offset, uint32)
        if codebook.high_bits:
            high = named["high_indices"]
            place = column % pattern.grain(high) // codebook.run * codebook.high_bits
            index |= factors.stored(high, offset).astype(uint32) >> place << 8
        if "signs" in named:
            flags.append(factors.stored(named["signs"], offset).astype(uint32) >> column % 8)
        else:
            flags.append((index >> 7 + codebook.high_bits & 1) * 255)
        at = [(index & length - 1).astype(int32) if each == axis else 0 for each in range(len(start))]
        entry = book.load(tuple(at), checked=False).astype(uint32)
        digits.append(entry >> column % codebook.run * (16 // codebook.run))
    return LookedUp(pattern, (Words(tuple(digits)), Words(tuple(flags))))


@dataclass(frozen=True, eq=False)
class Weights:
    """Each method takes a weight's distance from the start. A whole subgroup calls `values`, `weights` and `dot`."""

    codes: Codes
    factors: Factors

    def completed(self, staged: Mapping[int, tuple[View, Sequence[Index]]]) -> Weights:
        """With the planes that were left out, from copies in shared memory: by number, each and the start in it."""
        pattern, format = self.codes.pattern, self.codes.pattern.encoding.quantized
        if isinstance(self.codes, LookedUp):  # which could not wait for the copy
            return self
        codes, loads = list(self.codes.planes), list(self.factors.loads)
        for number, (stage, (row, column)) in staged.items():
            if number < len(codes):
                codes[number] = fetch_words(pattern, stage, format.values.widths[number], (row, column), True)
            else:
                factor = format.factors[number - len(codes)]
                at = row, column // pattern.grain(factor)
                loads[number - len(codes)] = tuple(_gather(stage, at, 1, pattern.entries(factor), 1, True))
        return Weights(Codes(pattern, tuple(codes)), replace(self.factors, loads=tuple(loads)))

    def value(self, offset: int, *, together: bool = False) -> Value:
        """Less its zero point and not yet scaled, in f32."""
        values = self.codes.pattern.encoding.quantized.values
        return decoding.single(
            values, self.codes.fields(offset), self.factors.product("zero_point", offset), together=together
        )

    def values(self, offset: int, dtype: DType) -> Value:
        """The same for two neighbours in one block, in a float of 16 bits. See `Format.holds_values`."""
        format, zero = self.codes.pattern.encoding.quantized, self.factors.product("zero_point", offset)
        if zero is not None and not format.holds_values(dtype):
            return cm.vector([self.value(offset), self.value(offset + 1)]).astype(dtype)
        return decoding.pair(format.values, self.codes.fields(offset), self.codes.fields(offset + 1), zero, dtype)

    def weight(self, offset: int) -> Value:
        """What `dequantize` gives."""
        return self.factors.scaled(self.value(offset), offset, self.factors.product("offset", offset))

    def run(self, count: int) -> Value:
        """`weight` for the first so many, as a vector."""
        encoding, offsets = self.codes.pattern.encoding, range(count)
        dtype = encoding.quantized.values.float
        if not (cm.current_target().serial and dtype and dtype.bits == 8 and count >= 4) or encoding.order:
            return cm.vector([self.weight(each) for each in offsets])
        # LLVM puts integers back into vectors, but would convert each fp8 alone.
        values = cm.bitcast(cm.vector(self.codes.planes[0].words), dtype).astype(float32)
        return cm.vector([self.factors.scaled(values[at], at, self.factors.product("offset", at)) for at in offsets])

    def rounded_run(self, count: int, dtype: DType) -> Value:
        """`run` in another type."""
        values, weights = self.codes.pattern.encoding.quantized.values, self.run(count)
        if dtype is not bfloat16 or dtype in cm.current_target().conversions or (values.float and values.bits == 8):
            return weights.astype(dtype)
        return cm.vector([decoding.in_bfloat16(each, self.factors.are_finite(at)) for at, each in enumerate(weights)])

    def dot(self, offset: int, others: Sequence[Value], total: Value) -> Value:
        """Adds the products of neighbours in one block with as many f32. The sum is scaled, not each weight."""
        # One long chain of multiply-adds would keep a CPU waiting.
        chains = 2 if cm.current_target().serial and len(others) >= 8 else 1
        parts = [self.value(offset + number, together=True) * other for number, other in enumerate(others[:chains])]
        for number, other in enumerate(others[chains:], chains):
            parts[number % chains] = cm.fma(self.value(offset + number, together=True), other, parts[number % chains])
        part = functools.reduce(operator.add, parts)
        total = self.factors.scaled(part, offset, total)
        if (addend := self.factors.product("offset", offset)) is not None:
            total = cast(Value, cm.fma(functools.reduce(operator.add, others), addend, total))
        return total

    def weights(self, offset: int, dtype: DType) -> Value:
        """`weight` for two neighbours in one block, rounded once to a float of 16 bits."""
        format = self.codes.pattern.encoding.quantized
        scale, addend = (self.factors.product(role, offset) for role in ("scale", "offset"))
        if scale is None and addend is None:
            return self.values(offset, dtype)
        if scale is not None and (terms := decoding.scale_terms(format, scale, dtype)):
            values = self.values(offset, dtype)
            weights: Value = values * terms[0] if len(terms) == 1 else cm.fma(values, terms[0], values * terms[1])
            return weights
        both = offset, offset + 1
        if format.values.stored_dtype is int8 and [each.format for each in format.factors] == [float16]:
            fields = [self.codes.fields(each)[0] for each in both]
            return cm.vector([decoding.scaled_byte(word, bit // 8, int8, scale) for word, bit, _ in fields]).astype(
                dtype
            )
        # A code that comes in two parts is put together in half the instructions as one of a pair.
        if len(format.values.widths) > 1 and dtype in cm.current_target()._native_narrow and format.holds_values(dtype):
            pair = list(self.values(offset, dtype).astype(float32))
        else:
            pair = [self.value(each, together=True) for each in both]
        return cm.vector([self.factors.scaled(each, offset, addend) for each in pair]).astype(dtype)
