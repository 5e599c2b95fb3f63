"""Looks up two 4-bit codes at once, in a table in shared memory. A shuffle takes as long, and finds only one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from coopmat import lang as cm
from coopmat.dtypes import DType, int32, uint8, uint32
from coopmat.lang import Value, View
from coopmat.quant.decoding import Field, shuffled
from coopmat.quant.formats import Format
from coopmat.targets import Target
from coopmat.tiles.flow import repeated

_BITS, _CODES, _LANES = 4, 16, 32
_PAIR_BYTES, _STORE_BYTES = 4, 16
# Each lane has a copy of every entry in its own bank, so no two ever conflict.
_ENTRY_BYTES = _LANES * _PAIR_BYTES
# Shuffles keep up with a memory that brings each processor fewer bytes a clock than this.
_SHUFFLED_RATE = 8


@dataclass(frozen=True)
class PairTable:
    """For each byte, the values of its two codes, in a float of 16 bits."""

    values: tuple[float, ...]
    dtype: DType

    nbytes: ClassVar[int] = _CODES * _CODES * _ENTRY_BYTES

    @staticmethod
    def of(format: Format, dtype: DType, target: Target) -> PairTable | None:
        """None unless it would make a product with a few vectors quicker."""
        is_listed = len(format.values.table) == _CODES and not format.having("zero_point")
        pays = target._dots_bytes and target._rates.memory > _SHUFFLED_RATE
        return PairTable(format.values.table, dtype) if is_listed and pays else None

    def fill(self, entries: View, subgroups: int) -> None:
        """For the workgroup's first so many subgroups, which must then meet at a barrier. `entries` are bytes."""
        lane, sharing = cm.lane_id(), _ENTRY_BYTES // _STORE_BYTES
        lows = [self._bits(first + lane // sharing) for first in range(0, _CODES, _LANES // sharing)]
        with repeated(cm.subgroup_id(), _CODES, subgroups) as high:
            first, upper = high * _CODES * _ENTRY_BYTES, self._bits(high) << self.dtype.bits
            for number, low in enumerate(lows):
                copies = cm.vector([low | upper] * (_STORE_BYTES // _PAIR_BYTES))
                entries.store(first + (number * _LANES + lane) * _STORE_BYTES, cm.bitcast(copies, uint8))

    def _bits(self, code: Value) -> Value:
        return shuffled([self.dtype.encode(each) for each in self.values], Field(code.astype(uint32), 0, _BITS))

    def pair(self, entries: View, low: Field, high: Field) -> Value:
        """As `decoding.pair`. If the two codes are one byte, one instruction makes their address."""
        is_byte = low.word._node is high.word._node and (low.start % 8, high.start - low.start) == (0, _BITS)
        word, bit = (low.word, low.start) if is_byte else (low.at(0) | high.at(_BITS), 0)
        own = (cm.lane_id() * _PAIR_BYTES).astype(uint32)
        place = cm.packed_dot(word, cm.cast(_ENTRY_BYTES << bit, uint32), own, factors=(uint8, uint8))
        return cm.bitcast(entries.load(place.astype(int32), _PAIR_BYTES, checked=False), self.dtype)
