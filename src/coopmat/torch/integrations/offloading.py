"""Importing this tells accelerate that a quantized weight is one parameter, but several entries of a state."""

from __future__ import annotations

import functools
from typing import Any

import torch
from accelerate.utils import modeling, offload
from torch import Tensor, nn

from coopmat.files.states import LABEL, Label
from coopmat.torch import states
from coopmat.torch.tensors import QuantizedTensor

_set_tensor, _look_up = modeling.set_module_tensor_to_device, offload.PrefixedDataset.__getitem__


@functools.wraps(_set_tensor)
def _set_tensor_or_part(
    module: nn.Module, tensor_name: str, device: Any, value: Tensor | None = None, *args: Any, **kwargs: Any
) -> None:
    key, _, kind = tensor_name.rpartition(".")
    path, dot, name = key.rpartition(".")
    holder = functools.reduce(getattr, path.split(".") if path else (), module)
    if not isinstance(holder, nn.Module) or not isinstance(holder._parameters.get(name), QuantizedTensor):
        _set_tensor(module, tensor_name, device, value, *args, **kwargs)
    elif value is None:
        _set_tensor(module, key, device)  # the type that is asked for is the part's
    elif (weight := states.receive(holder, name, {kind: value}, path + dot)) is not None:
        _set_tensor(module, key, device, weight, *args, **kwargs)


def _look_up_whole(weights: Any, key: str) -> Any:
    """An offloaded weight, put together from its parts."""
    try:
        return _look_up(weights, key)
    except KeyError as missing:
        try:
            text = _look_up(weights, f"{key}.{LABEL}")
        except KeyError:
            raise missing from None
    label = Label.parse(bytes(text.to(torch.uint8).tolist()))
    parts = {kind: _look_up(weights, f"{key}.{kind}") for kind in (label.planes() if label else ())}
    return states.assemble(weights.prefix + key, {LABEL: text, **parts})


modeling.set_module_tensor_to_device = _set_tensor_or_part
offload.PrefixedDataset.__getitem__ = _look_up_whole
