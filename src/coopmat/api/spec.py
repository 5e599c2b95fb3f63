"""An array's description, without its data."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

from coopmat.api.creation import as_array_dtype, as_shape
from coopmat.dtypes import DType
from coopmat.errors import OperandValueError
from coopmat.runtime import Memory, Tensor
from coopmat.runtime.tensor import dense_strides


class Spec:
    """Stands for a row-major array when planning or compiling. `spec.mT` stands for its transpose."""

    def __init__(self, shape: int | Sequence[int], dtype: object) -> None:
        sizes, element = as_shape(shape), as_array_dtype(dtype)
        self._tensor = Tensor(
            Memory(None, 0, math.prod(sizes) * element.itemsize), 0, sizes, dense_strides(sizes), element
        )

    def __repr__(self) -> str:
        return f"<coopmat.Spec {self.dtype}{list(self.shape)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def mT(self) -> Spec:
        if len(self.shape) < 2:
            raise OperandValueError(f"an array of shape {self.shape} has no two axes to exchange")
        transposed = copy.copy(self)
        transposed._tensor = self._tensor.swapaxes(-1, -2)
        return transposed
