"""Random bits that depend only on a seed and a counter: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coopmat.dtypes import int32, uint32
from coopmat.errors import CompileError
from coopmat.lang.terms import Term
from coopmat.lang.values import Value, as_node, cast_to, describe, elementwise, literal

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
# What each round adds to the key: the fractions of the golden ratio and of √3.
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


@elementwise
def random_bits(seed: Any, counter: Any) -> Any:
    """32 random bits, as a u32, for each counter. Both are integers of up to 64 bits, and only their values count."""
    zero = cast_to(0, uint32)
    return philox([*_words(counter, "counter"), zero, zero], _words(seed, "seed"))[0]


def philox(counter: Sequence[Value], key: Sequence[Value]) -> Sequence[Value]:
    """Four u32 words, from four of a counter and two of a key."""
    for _ in range(_ROUNDS):
        (high_0, low_0), (high_1, low_1) = map(_multiply_wide, counter[::2], _MULTIPLIERS)
        counter = high_1 ^ counter[1] ^ key[0], low_1, high_0 ^ counter[3] ^ key[1], low_0
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _words(number: Any, name: str) -> list[Value]:
    """The low and high halves of its 64 bits."""
    if isinstance(number, Value) and number.dtype.is_integer:
        if number.dtype.bits == 64:
            return [number.astype(uint32), (number >> 32).astype(uint32)]
        extension = number.astype(int32) >> 31 if number.dtype.is_signed else 0
        return [number.astype(uint32), cast_to(extension, uint32)]
    if isinstance(number, Value) or type(constant := literal(number)) is not int or not -(2**63) <= constant < 2**64:
        raise CompileError(f"the {name} must be an integer of up to 64 bits, not this {describe(number)}")
    return [cast_to(constant >> shift & 0xFFFFFFFF, uint32) for shift in (0, 32)]


def _multiply_wide(x: Value, factor: int) -> list[Value]:
    return [Value(word.node) for word in Term(as_node(x)).multiply_wide(factor)]
