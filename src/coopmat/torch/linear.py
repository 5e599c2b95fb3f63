"""The linear layer."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor, nn

from coopmat.api.quantized import QuantArray
from coopmat.api.quantizing import quantize
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.quant.scheme import QuantScheme, as_scheme
from coopmat.torch.operators import MATMUL
from coopmat.torch.planes import device_of
from coopmat.torch.weights import QuantizedWeight


def quantized(weight: Tensor, scheme: QuantScheme) -> QuantizedWeight:
    """On the host, unless the weight is on the meta device."""
    if weight.is_meta:
        return QuantizedWeight._on_meta(scheme, weight.shape, weight.dtype)
    if type(weight.data) is not Tensor:
        raise OperandTypeError(
            f"a {type(weight.data).__name__} cannot be quantized; convert a model before sharding it"
        )
    device_of(weight.device)  # which refuses one that the layer could not go back to
    return QuantizedWeight._of(quantize(weight.detach().cpu(), scheme, device="cpu"), weight.dtype)


def _as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


class Linear(nn.Linear):
    """`torch.nn.Linear`, multiplied by coopmat. With a `scheme` its weight is quantized and frozen."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: QuantScheme | str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if scheme is not None:
            self._take(quantized(self.weight, as_scheme(scheme)).to(self.weight.device))

    @classmethod
    def from_weight(cls, weight: Tensor | QuantArray, bias: Tensor | None = None) -> Self:
        """A layer that shares a dense weight, or copies a quantized one, of shape [out_features, in_features]."""
        if not isinstance(weight, Tensor | QuantArray) or not isinstance(bias, Tensor | None):
            kinds = f"{type(weight).__name__} and {type(bias).__name__}"
            raise OperandTypeError(
                f"a layer takes a tensor or a QuantArray, and a tensor or None; not {kinds}. "
                "`torch.from_dlpack` makes a tensor of a dense array"
            )
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            shapes = f"{tuple(weight.shape)} and {None if bias is None else tuple(bias.shape)}"
            raise OperandValueError(f"a layer takes a weight of [out, in] and a bias of [out], not {shapes}")
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        if isinstance(weight, QuantArray):
            own = QuantizedWeight._of(weight, torch.get_default_dtype())
            layer._take(own if bias is None else own.to(bias.device, bias.dtype))
        else:
            layer.weight = _as_parameter(weight)
        layer.bias = None if bias is None else _as_parameter(bias)
        return layer

    def _take(self, weight: QuantizedWeight) -> None:
        del self.weight
        self.weight: Tensor | QuantizedWeight = weight

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, QuantizedWeight):
            return weight._linear(input, self.bias)
        return MATMUL(input, weight.mT, self.bias)
