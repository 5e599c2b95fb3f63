"""Formats that only block-scaled products understand. Kernels hold their codes as bytes.

From the PTX ISA, section 5.2.3. None has an infinity, and only the scales have a NaN.
"""

from __future__ import annotations

import math

from coopmat.dtypes import DType, as_dtype

e2m1 = DType("e2m1", "e2m1", "float", 4, 2, 1)
e2m3 = DType("e2m3", "e2m3", "float", 6, 2, 3)
e3m2 = DType("e3m2", "e3m2", "float", 6, 3, 2)
ue8m0 = DType("ue8m0", "ue8m0", "float", 8, 8, 0)
ue4m3 = DType("ue4m3", "ue4m3", "float", 7, 4, 3)

FORMATS = {each.name: each for each in (e2m1, e2m3, e3m2, ue8m0, ue4m3)}


def as_format(value: object) -> DType:
    """An element type, or one of these formats."""
    return FORMATS[value] if isinstance(value, str) and value in FORMATS else as_dtype(value)


def decode(format: DType, code: int) -> float:
    """The value of a code that stands in the low bits."""
    magnitude_bits = format.exponent_bits + format.mantissa_bits
    magnitude = code % (1 << magnitude_bits)
    exponent, mantissa = divmod(magnitude, 1 << format.mantissa_bits)
    if format in (ue8m0, ue4m3) and magnitude == (1 << magnitude_bits) - 1:
        return math.nan
    if format is ue8m0:
        return math.ldexp(1, exponent - format.bias)
    value = math.ldexp(mantissa * format.epsilon + (exponent > 0), max(exponent, 1) - format.bias)
    return -value if format.bits > magnitude_bits and code >> magnitude_bits & 1 else value
