"""An array's description, without its data."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from coopmat.api.array import as_shape
from coopmat.api.creation import as_array_dtype
from coopmat.dtypes import DType
from coopmat.errors import OperandValueError
from coopmat.quant.encoding import Encoding
from coopmat.quant.scheme import QuantScheme, as_scheme, blocks_of, format_of, names_scheme, scheme_of
from coopmat.quant.tensor import Encoded, encoding_of
from coopmat.runtime import Memory, Tensor
from coopmat.runtime.tensor import dense_strides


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
