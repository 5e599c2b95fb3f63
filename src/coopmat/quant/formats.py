"""What a quantized array is made of. Packing, the reference decoder and the kernels' reader all follow this.

    weight = (value - zero point) × scale + offset

Each of the last three is a product of *factors*: arrays with one entry for each block of weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from coopmat.dtypes import DType, bfloat16, float8_e4m3, float8_e5m2, float16, float32, int8, uint8, uint32
from coopmat.targets.codes import e2m1, ue4m3, ue8m0

Role = Literal["scale", "zero_point", "offset"]


class Values(NamedTuple):
    """The numbers that a code stands for: integers in two's complement, unless there is a `float` format."""

    bits: int
    low: int
    high: int
    float: DType | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        """A code that does not divide a byte is kept as its low four bits, and the rest apart."""
        return (self.bits,) if 8 % self.bits == 0 else (4, self.bits - 4)

    @property
    def planes(self) -> dict[str, int]:
        """Those widths, by the name of the array that holds each."""
        return dict(zip(("codes", "high_bits"), self.widths, strict=False))

    @property
    def sign_bit(self) -> int:
        return 1 << self.bits - 1 if self.low < 0 else 0

    @property
    def stored_dtype(self) -> DType:
        """Whole bytes keep their own type, so that a matrix unit can take them as they lie."""
        return (self.float or int8) if self.bits == 8 else uint8


class Factor(NamedTuple):
    name: str
    role: Role
    format: DType
    # How many blocks in a row one entry covers; 0 for the whole array.
    span: int = 1

    @property
    def stored_dtype(self) -> DType:
        return uint8 if self.format in (ue8m0, ue4m3) else self.format

    def extents(self, blocks: tuple[int, ...]) -> tuple[int, ...]:
        """How many weights one entry covers along each axis; 0 for all."""
        return tuple(extent * self.span if extent > 1 else extent * bool(self.span) for extent in blocks)


@dataclass(frozen=True)
class Format:
    name: str
    values: Values
    factors: tuple[Factor, ...]
    # "u32" or "native". In memory the two are the same bytes.
    store: str

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def word(self) -> DType:
        """The type in which packed codes are handed in and out."""
        return uint32 if self.store == "u32" else uint8

    def having(self, role: Role) -> tuple[Factor, ...]:
        return tuple(factor for factor in self.factors if factor.role == role)


def _full(bits: int) -> Values:
    return Values(bits, -(1 << bits - 1), (1 << bits - 1) - 1)


def _unsigned(bits: int) -> Values:
    return Values(bits, 0, (1 << bits) - 1)


VALUES = {
    **{f"q{bits}f": _full(bits) for bits in (8, 4, 2)},
    **{f"q{bits}s": _full(bits)._replace(low=-_full(bits).high) for bits in (8, 4, 2)},
    "e4m3": Values(8, -448, 448, float8_e4m3),
    "e5m2": Values(8, -57344, 57344, float8_e5m2),
    "e2m1": Values(4, -6, 6, e2m1),
}
SCALES = {each.short_name: each for each in (float32, float16, bfloat16, ue8m0, ue4m3)}
ZERO_POINTS = Factor("zero_points", "zero_point", int8)
TENSOR_SCALE = Factor("tensor_scale", "scale", float32, span=0)

_HALF_SCALES = (Factor("scales", "scale", float16),)
_AFFINE = (*_HALF_SCALES, Factor("offsets", "offset", float16))
_NESTED = (
    Factor("scales", "scale", uint8),
    Factor("outer_scales", "scale", float16, span=8),
    Factor("offsets", "offset", uint8),
    Factor("outer_offsets", "offset", float16, span=8),
)
# The types of GGUF that no choice of options describes.
FIXED = {
    name: Format(name, values, factors, "u32")
    for name, values, factors in [
        ("q4_1", _unsigned(4), _AFFINE),
        ("q5_0", _full(5), _HALF_SCALES),
        ("q5_1", _unsigned(5), _AFFINE),
        ("q4_k", _unsigned(4), _NESTED),
        ("q5_k", _unsigned(5), _NESTED),
        ("q6_k", _full(6), (Factor("scales", "scale", int8), Factor("outer_scales", "scale", float16, span=16))),
    ]
}
