"""An array's description, without its data."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from coopmat.dtypes import DType, as_dtype, tfloat32
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.quant.encoding import Encoding
from coopmat.quant.scheme import QuantScheme, as_scheme, blocks_of, format_of, names_scheme, scheme_of
from coopmat.quant.tensor import Encoded, encoding_of
from coopmat.runtime import Memory, Tensor
from coopmat.runtime.tensor import dense_strides


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise OperandTypeError(f"a shape is a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise OperandValueError(f"shape {sizes} has a negative size")
    return sizes


def as_array_dtype(dtype: object) -> DType:
    if (found := as_dtype(dtype)) is tfloat32:
        raise OperandTypeError('arrays do not hold tf32; use f32, with precision="fast"')
    return found


class Spec:
    """Stands for a row-major array when planning or compiling. `spec.mT` stands for its transpose.

    With a `QuantScheme`, or its text, in place of `dtype`, it stands for what `quantize` gives.
    """

    def __init__(self, shape: int | Sequence[int], dtype: object) -> None:
        sizes = as_shape(shape)
        self._tensor: Any
        if isinstance(dtype, QuantScheme) or (isinstance(dtype, str) and names_scheme(dtype)):
            scheme = as_scheme(dtype)
            encoding = Encoding(format_of(scheme), blocks_of(scheme, sizes), len(sizes) - 1)
            self._tensor = Encoded.allocate(encoding, sizes, lambda nbytes: Memory(None, 0, nbytes))
        else:
            element = as_array_dtype(dtype)
            memory = Memory(None, 0, math.prod(sizes) * element.itemsize)
            self._tensor = Tensor(memory, 0, sizes, dense_strides(sizes), element)

    def __repr__(self) -> str:
        encoding = encoding_of(self._tensor)
        kind = f"{scheme_of(encoding.quantized, encoding.blocks)} " if encoding else self.dtype
        return f"<coopmat.Spec {kind}{list(self.shape)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._tensor.dtype
        return dtype

    @property
    def mT(self) -> Spec:
        if len(self.shape) < 2:
            raise OperandValueError(f"an array of shape {self.shape} has no two axes to exchange")
        transposed = copy.copy(self)
        transposed._tensor = self._tensor.swapaxes(-1, -2)
        return transposed
