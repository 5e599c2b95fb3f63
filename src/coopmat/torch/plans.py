"""The products that `warm_up` has compiled: for each kind of layer, one plan for each range of row counts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from coopmat.api import products
from coopmat.ir.types import BUFFER_ALIGNMENT

# A plan is made for each of these, and serves the counts down to the one before. The last serves all above it too.
ROW_COUNTS = tuple(1 << power for power in range(13))

_plans: dict[Hashable, Sequence[products.Plan]] = {}


def kind_of(a: Tensor, b: Any, c: Tensor | None, precision: str, activations: str | None = None) -> Hashable:
    """All but the number of rows that chooses the kernels of a layer's product."""
    weights = (b.stride(), b.data_ptr() % BUFFER_ALIGNMENT) if isinstance(b, Tensor) else b._tensor.encoding
    bias = None if c is None else (c.shape, c.stride(), c.data_ptr() % BUFFER_ALIGNMENT)
    return b.shape, weights, bias, a.dtype, a.get_device(), precision, activations


def remember(kind: Hashable, plans: Sequence[products.Plan]) -> None:
    _plans[kind] = plans


def multiply(a: Tensor, b: Any, c: Tensor | None, precision: str, activations: str | None = None) -> Tensor:
    """`a @ b + c`. A single row has only one choice of kernels, so decoding takes the shortest way."""
    has_rows = _plans and a.ndim > 1 and a.numel() > a.shape[-1]
    if has_rows and (plans := _plans.get(kind_of(a, b, c, precision, activations))):
        rows = a.flatten(0, -2).contiguous()
        rows = rows.clone() if rows.data_ptr() % BUFFER_ALIGNMENT else rows
        return plans[min((len(rows) - 1).bit_length(), len(plans) - 1)](rows, b, c).view(*a.shape[:-1], b.shape[1])
    return products.matmul(a, b, c, precision=precision, activations=activations)
