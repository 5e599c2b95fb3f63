"""The first release held a quantized weight in a submodule, whose class its pickles name."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from coopmat.quant.scheme import QuantScheme
from coopmat.torch.tensors import Layout, QuantizedTensor


class QuantizedWeight(nn.Module):
    """An unpickled layer exchanges it for its `tensor`. Its buffers are the packed planes."""

    requires_grad = False
    scheme: QuantScheme
    shape: torch.Size
    dtype: torch.dtype
    _columns: int
    _packing: str

    @functools.cached_property
    def tensor(self) -> QuantizedTensor:
        planes: list[Any] = list(self._buffers.values())
        layout = Layout(str(self.scheme), tuple(self.shape), False, self._columns, self._packing, len(planes))
        tensor = QuantizedTensor._over(planes, layout, self.dtype)
        return tensor._settle()._moved(tensor.device)

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    def dequantize(self) -> Tensor:
        return self.tensor.dequantize()
