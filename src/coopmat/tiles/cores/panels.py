"""Moves blocks into and out of a core's cache, for the algorithms whose workgroup is one thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from coopmat import lang as cm
from coopmat.dtypes import DType, int32, integer, uint32
from coopmat.ir.types import VECTOR_LANES
from coopmat.lang import Value, View
from coopmat.lang.values import Index
from coopmat.targets import Target

LINE_BYTES = 64
# Shuffles are cheap only within pieces of a register that are this long.
_PIECE_BYTES = 16
# Rows that are copied side by side, so that their cache misses overlap.
_STREAMS = 4
_LOOKAHEAD = 8

# Stores a scalar, or a vector along the second axis, at a row and column.
Put = Callable[[Index, Index, Value], None]
Place = tuple[Index, Index]


def lanes_of(target: Target, dtype: DType) -> int:
    return min(target.vector_bytes // dtype.itemsize, max(VECTOR_LANES))


def vector_registers(target: Target) -> int:
    return target.registers * 4 // target.vector_bytes


def at_most(count: Index, limit: Index) -> Value:
    """A count within a block, in a form whose range the compiler knows."""
    result: Value = cm.cast(max(min(count, limit), 0), int32)
    return result


def sweep(count: Index, step: int, do: Callable[[Index, int], None]) -> None:
    """Calls `do(start, step)` while that many are left, and `do(start, 1)` for each of the rest."""
    whole = count // step * step
    for start in range(0, whole, step):
        do(start, step)
    if step > 1:
        for start in range(whole, count):
            do(start, 1)


@dataclass(frozen=True)
class Words:
    """A matrix of u32, each of which holds neighbours along one axis of `view`, converted to `factor`.

    It offers what `pack` asks of a view. Elements that would not fill a word are left to `last`.
    """

    view: View
    factor: DType
    axis: int
    dtype = uint32

    @property
    def count(self) -> int:
        return uint32.bits // self.factor.bits

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(size // self.count if axis == self.axis else size for axis, size in enumerate(self.view.shape))

    @property
    def contiguous_axis(self) -> int | None:
        return self.view.contiguous_axis

    @property
    def mT(self) -> Words:
        return Words(self.view.mT, self.factor, 1 - self.axis)

    def place(self, index: Place, element: int = 0) -> Place:
        row, column = index
        return (row, column * self.count + element) if self.axis else (row * self.count + element, column)

    def load(self, index: Place, lanes: int, *, checked: bool) -> Value:
        def elements(first: int, count: int) -> Value:
            loaded: Value = self.view.load(self.place(index, first), count, checked=checked).astype(self.factor)
            return loaded

        if self.axis:
            total = lanes * self.count
            run = min(total, max(VECTOR_LANES))
            return cm.vector([cm.bitcast(elements(first, run), uint32) for first in cm.unroll(0, total, run)])
        bits, words = self.factor.bits, cm.vector([0] * lanes, uint32)
        for number in cm.unroll(self.count):
            words |= cm.bitcast(elements(number, lanes), integer(bits, signed=False)).astype(uint32) << number * bits
        return words

    def last(self, put: Put) -> None:
        """Hands over the words that are only partly there, filled up with zeros."""
        whole = self.shape[self.axis]
        if whole * self.count < self.view.shape[self.axis]:
            for line in range(self.shape[1 - self.axis]):
                index = (line, whole) if self.axis else (whole, line)
                put(index[0], index[1], self.load(index, 1, checked=True))


def _prefetch(source: View | Words, index: Place) -> None:
    if isinstance(source, View):
        cm.prefetch(source, index)
        return
    for element in cm.unroll(1 if source.axis else source.count):
        cm.prefetch(source.view, source.place(index, element))


def _per_line(source: View | Words) -> int:
    """How many neighbours along the second axis a cache line holds."""
    if isinstance(source, View):
        return LINE_BYTES // source.dtype.itemsize
    return _per_line(source.view) // (source.count if source.axis else 1)


def pack(source: View | Words, dtype: DType, put: Put, *, cold: bool) -> None:
    """Hands all of a matrix to `put`, converted, reading it in the order in which it lies.

    A `cold` one has not been prefetched, so this does that as it goes.
    """
    lanes = lanes_of(cm.current_target(), dtype)
    if isinstance(source, Words):
        source.last(put)
    if source.contiguous_axis == 0:
        _pack_turned(source.mT, dtype, lanes, put, cold)
        return

    streams = _STREAMS // source.count if isinstance(source, Words) and not source.axis else _STREAMS

    def copy_rows(top: Index, rows: int) -> None:
        def copy(column: Index, width: int) -> None:
            for row in cm.unroll(rows):
                if cold and width > 1:
                    _prefetch(source, (top + row + _LOOKAHEAD, column))
                put(top + row, column, source.load((top + row, column), width, checked=False).astype(dtype))

        sweep(source.shape[1], lanes if source.contiguous_axis == 1 else 1, copy)

    sweep(source.shape[0], streams, copy_rows)


def _pack_turned(source: View | Words, dtype: DType, lanes: int, put: Put, cold: bool) -> None:
    """`source` is the transpose. Each step turns `lanes` of its rows, by one piece's worth of columns."""
    side = _PIECE_BYTES // dtype.itemsize

    def turn_rows(top: Index, rows: int) -> None:
        def turn(column: Index, width: int) -> None:
            pieces = [source.load((top + row, column), width, checked=False) for row in cm.unroll(rows)]
            if width == 1:
                put(column, top, cm.vector(pieces).astype(dtype))
                return
            turned = _turn([cm.vector(pieces[row::side]).astype(dtype) for row in cm.unroll(side)])
            for number, each in enumerate(turned):
                put(column + number, top, each)

        if cold and rows > 1:
            for column in range(0, source.shape[1], _per_line(source)):
                for row in range(top + rows, top + 2 * rows):
                    _prefetch(source, (row, column))
        sweep(source.shape[1], side if rows > 1 else 1, turn)

    sweep(source.shape[0], lanes, turn_rows)


def _turn(rows: list[Value]) -> list[Value]:
    """Transposes the square that these rows form in each piece, by interleaving ever wider words."""
    if len(rows) == 1:
        return rows
    dtype, bits = rows[0].dtype, 8 * _PIECE_BYTES // len(rows)
    words = [cm.bitcast(row, integer(bits, signed=False)) for row in rows]
    halves = [[_interleave(*pair, upper) for pair in zip(words[::2], words[1::2], strict=True)] for upper in (0, 1)]
    return [cm.bitcast(row, dtype) for half in halves for row in _turn(half)]


def _interleave(first: Value, second: Value, upper: int) -> Value:
    """Alternate words from the lower or upper half of each piece."""
    half = _PIECE_BYTES // first.dtype.itemsize // 2
    lanes = [lane for lane in cm.unroll(len(first)) if lane // half % 2 == upper]
    return cm.vector([each[lane] for lane in lanes for each in (first, second)])


def fill_with_zeros(view: View) -> None:
    for row in range(view.shape[0]):
        for column in range(view.shape[1]):
            view[row, column] = 0
