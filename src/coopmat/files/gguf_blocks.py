"""GGUF's blocks, laid out again as the parts of a quantized array. Bits move, and no weight changes.

A block mixes scales with codes, and keeps in one byte the codes of weights that lie far apart. Each function here
takes blocks as rows of bytes, and gives the parts in the order of `Packing.parts`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]


def _cut(blocks: Bytes, *lengths: int) -> list[Bytes]:
    """Fields of these lengths, and then the rest."""
    return np.split(blocks, np.cumsum(lengths), axis=1)


def _in_order(field: Bytes, bits: int, run: int) -> Bytes:
    """Packs neighbours together, given runs of bytes whose lowest `bits` hold `run` weights, and so on up."""
    count = 8 // bits
    # A word holds as many bytes as a byte holds codes, so it is a square of codes to transpose.
    words = np.ascontiguousarray(field).view(f"u{count}").reshape(-1, run // count)
    mask = int.from_bytes(bytes([(1 << bits) - 1] * count))
    packed = np.empty((len(words), count, run // count), np.uint8)
    for number in range(count):
        codes = words >> number * bits & mask
        for doubling in range(count.bit_length() - 1):
            codes |= codes >> (8 - bits << doubling)
        packed[:, number] = codes
    return packed


# GGUF stores a signed code plus half its range, which is two's complement with the top bit flipped.


def _q8_0(blocks: Bytes) -> list[Bytes]:
    scales, codes = _cut(blocks, 2)
    return [codes, scales]


def _q4_0(blocks: Bytes) -> list[Bytes]:
    scales, codes = _cut(blocks, 2)
    return [_in_order(codes, 4, 16) ^ 0x88, scales]


def _q4_1(blocks: Bytes) -> list[Bytes]:
    scales, offsets, codes = _cut(blocks, 2, 2)
    return [_in_order(codes, 4, 16), scales, offsets]


def _q5_0(blocks: Bytes) -> list[Bytes]:
    scales, high_bits, codes = _cut(blocks, 2, 4)
    return [_in_order(codes, 4, 16), ~high_bits, scales]


def _q5_1(blocks: Bytes) -> list[Bytes]:
    scales, offsets, high_bits, codes = _cut(blocks, 2, 2, 4)
    return [_in_order(codes, 4, 16), high_bits, scales, offsets]


def _nested_factors(head: Bytes) -> list[Bytes]:
    """Eight scales and eight minima of 6 bits. The last four of each lend their top bits to the first four's bytes."""
    outer_scales, outer_minima, scales, minima, later = _cut(head, 2, 2, 4, 4)
    scales, minima = (
        np.hstack([first & 63, low | first >> 6 << 4]) for first, low in ((scales, later & 15), (minima, later >> 4))
    )
    # A minimum is subtracted and an offset added, so the f16 changes its sign.
    return [scales, outer_scales, minima, outer_minima ^ np.array([0, 0x80], np.uint8)]


def _q4_k(blocks: Bytes) -> list[Bytes]:
    head, codes = _cut(blocks, 16)
    return [_in_order(codes, 4, 32), *_nested_factors(head)]


def _q5_k(blocks: Bytes) -> list[Bytes]:
    head, high_bits, codes = _cut(blocks, 16, 32)
    return [_in_order(codes, 4, 32), _in_order(high_bits, 1, 32), *_nested_factors(head)]


def _q6_k(blocks: Bytes) -> list[Bytes]:
    codes, high_bits, scales, outer_scales = _cut(blocks, 128, 64, 16)
    return [_in_order(codes, 4, 64), _in_order(high_bits, 2, 32) ^ 0xAA, scales, outer_scales]


def _mxfp4(blocks: Bytes) -> list[Bytes]:
    scales, codes = _cut(blocks, 1)
    # GGUF reads the code of -0 as +0. Adding 7 to a magnitude carries into the sign's place unless it is 0.
    return [_in_order(codes & ((codes & 0x77) + 0x77 | 0x77), 4, 16), scales]


# In lower case, each name is also that of the scheme.
LAYOUTS: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1,
    "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k, "MXFP4": _mxfp4,
}  # fmt: skip
