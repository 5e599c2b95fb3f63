"""Element types, and how a Python number rounds into each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from coopmat.errors import OperandTypeError

Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so they compare by identity."""

    name: str
    short_name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int
    exponent_bits: int = 0
    mantissa_bits: int = 0

    def __repr__(self) -> str:
        return f"coopmat.{self.name}"

    def __str__(self) -> str:
        return self.short_name

    def __post_init__(self) -> None:
        _DEFINED.setdefault(self.name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype if self in ALL else _defined, (self.name,)

    @cached_property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @cached_property
    def is_narrow(self) -> bool:
        """Whether arithmetic on it is done in a 32-bit type and rounded back."""
        return self is tfloat32 or (self.bits < 32 and self is not bool_)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that stores it."""
        if self in _EXTENSION_NAMES:
            import ml_dtypes  # slow to import, and most programs never need it

            extension: type[np.generic] = getattr(ml_dtypes, _EXTENSION_NAMES[self])
            return np.dtype(extension)
        return np.dtype({tfloat32: "float32", bool_: "bool"}.get(self, self.name))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest finite value."""
        if self.is_float:
            return -int(self.largest), int(self.largest)
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is bool_ else (1 << self.bits) - 1

    @property
    def bias(self) -> int:
        """What is added to a float's exponent before it is stored."""
        return (1 << self.exponent_bits - 1) - 1 if self.is_float else 0

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value."""
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def largest(self) -> float:
        """The greatest finite value."""
        if not self.is_float:
            return self.bounds[1]
        if self is float8_e4m3:  # it has no infinity, and spends only one code on NaN
            return 448.0
        return math.ldexp(2 - self.epsilon, self.bias)

    def round(self, value: Number) -> Number:
        """The value that a kernel's cast gives: integers wrap, floats round to even, fp8 saturates."""
        if self is bool_:
            return bool(value)
        if self.is_integer:
            low, high = self.bounds
            if isinstance(value, float):
                return 0 if math.isnan(value) else int(min(max(value, low), high))
            return (value - low) % (1 << self.bits) + low
        if isinstance(value, int) and (spare := abs(value).bit_length() - self.mantissa_bits - 3) > 0:
            # A sticky bit stands for the digits that cannot matter, so that `float` does not round first.
            value = (value >> spare | bool(value % (1 << spare))) << spare
        try:
            value = float(value)
        except OverflowError:
            value = math.inf if value > 0 else -math.inf
        if self is float64 or math.isnan(value):
            return value
        magnitude = min(abs(value), 2 * self.largest)
        quantum = math.ldexp(self.epsilon, max(math.frexp(magnitude)[1] - 1, 1 - self.bias))
        steps = magnitude / quantum
        # tf32 rounds ties away from zero, as the instruction that makes it does.
        magnitude = (math.floor(steps + 0.5) if self is tfloat32 else round(steps)) * quantum
        if magnitude > self.largest:
            magnitude = self.largest if self.bits == 8 else math.inf
        return math.copysign(magnitude, value)

    def encode(self, value: Number) -> int:
        """The bits of `self.round(value)`."""
        value = self.round(value)
        if not self.is_float:
            return int(value) % (1 << self.bits)
        if self is tfloat32:
            return float32.encode(value)
        if math.isnan(value):
            return (1 << self.bits - 1) - 1
        sign = (math.copysign(1, value) < 0) << self.bits - 1
        if math.isinf(value):
            return sign | ((1 << self.exponent_bits) - 1) << self.mantissa_bits
        exponent = max(math.frexp(value)[1] - 1, 1 - self.bias) if value else 1 - self.bias
        significand = int(math.ldexp(abs(value), self.mantissa_bits - exponent))
        return sign | (exponent + self.bias - 1 << self.mantissa_bits) + significand


# With the types of a block-scaled product's operands and scales, which no array has and `as_dtype` refuses.
_DEFINED: dict[str, DType] = {}


def _defined(name: str) -> DType:
    return _DEFINED[name]


bool_ = DType("bool_", "bool", "bool", 8)
int8 = DType("int8", "i8", "signed", 8)
int16 = DType("int16", "i16", "signed", 16)
int32 = DType("int32", "i32", "signed", 32)
int64 = DType("int64", "i64", "signed", 64)
uint8 = DType("uint8", "u8", "unsigned", 8)
uint16 = DType("uint16", "u16", "unsigned", 16)
uint32 = DType("uint32", "u32", "unsigned", 32)
uint64 = DType("uint64", "u64", "unsigned", 64)
float8_e4m3 = DType("float8_e4m3", "e4m3", "float", 8, 4, 3)
float8_e5m2 = DType("float8_e5m2", "e5m2", "float", 8, 5, 2)
float16 = DType("float16", "f16", "float", 16, 5, 10)
bfloat16 = DType("bfloat16", "bf16", "float", 16, 8, 7)
tfloat32 = DType("tfloat32", "tf32", "float", 32, 8, 10)
float32 = DType("float32", "f32", "float", 32, 8, 23)
float64 = DType("float64", "f64", "float", 64, 11, 52)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATS = (float8_e4m3, float8_e5m2, float16, bfloat16, tfloat32, float32, float64)
ALL = (bool_, *INTEGERS, *FLOATS)

_EXTENSION_NAMES = {bfloat16: "bfloat16", float8_e4m3: "float8_e4m3fn", float8_e5m2: "float8_e5m2"}
_BY_NAME = {
    **{name: dtype for dtype in ALL for name in (dtype.name, dtype.short_name)},
    **{name: dtype for dtype, name in _EXTENSION_NAMES.items()},
}


def integer(bits: int, *, signed: bool) -> DType:
    return _BY_NAME[f"{'i' if signed else 'u'}{bits}"]


def as_dtype(value: object) -> DType:
    """Our type for a name such as "bf16", or for a NumPy, JAX or PyTorch type."""
    if isinstance(value, DType):
        return value
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else str(value).removeprefix("torch.")
    if name not in _BY_NAME:
        raise OperandTypeError(f"element type {name} is not supported; use one of {', '.join(map(str, ALL))}")
    return _BY_NAME[name]
