"""Turns a model's linear layers into ours."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from coopmat.errors import CoopmatError, InvalidConfigError, OperandTypeError
from coopmat.quant.scheme import QuantScheme, as_scheme
from coopmat.torch.linear import Linear, quantized
from coopmat.torch.operators import FLOATS
from coopmat.torch.weights import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, scheme: QuantScheme | str | None = None, *, keep_dense: Iterable[str] = ()) -> Model:
    """Makes each `torch.nn.Linear` in the model a `Linear`, in place, and returns the model. Subclasses are left alone.

    With a `scheme` their weights are quantized, except those that are tied to something that stays dense, and those
    of the layers that `keep_dense` names ("lm_head", "*.gate"). If that fails, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise OperandTypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    named = {name: each for name, each in model.named_modules(remove_duplicate=False) if _is_convertible(each)}
    patterns = keep_dense if isinstance(keep_dense, Iterable) and not isinstance(keep_dense, str) else [keep_dense]
    kept = _matching(named, patterns)
    names = {layer: name for name, layer in reversed(named.items())}
    replacements: list[tuple[list[nn.Linear], QuantizedWeight]] = []
    if scheme is not None:
        scheme = as_scheme(scheme)
        for group in _tied_groups(model, set(names) - kept):
            try:
                replacements.append((group, quantized(group[0].weight, scheme)))
            except CoopmatError as error:
                raise type(error)(f"{names[group[0]] or 'the layer'}: {error}") from None
    for layer in names:
        # The object stays, and with it its hooks, its parameters and every reference to it.
        layer.__class__ = Linear
    for group, weight in replacements:
        weight.to(group[0].weight.device).train(group[0].training)
        for layer in group:
            layer._take(weight)
    return model


def _is_convertible(module: nn.Module) -> bool:
    """A subclass may compute something else, and our operators take no complex or 8-bit weights."""
    return type(module) in (nn.Linear, Linear) and module.weight.dtype in FLOATS


def _matching(layers: dict[str, nn.Linear], patterns: Iterable[str]) -> set[nn.Linear]:
    """The layers that have one of these names, or are inside a module that has."""
    found = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise OperandTypeError(f'keep_dense takes names, such as ["lm_head"], not {type(pattern).__name__}')
        own = [each for name, each in layers.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not own:
            raise InvalidConfigError(
                f"keep_dense: {pattern!r} matches no linear layer; they are named like {next(iter(layers), None)!r}"
            )
        found.update(own)
    return found


def _memory(tensor: Tensor) -> Hashable:
    """The same for tied tensors, even where one is a separate parameter, or the other's transpose."""
    address = type(tensor.data) is Tensor and not tensor.is_sparse and tensor.data_ptr()
    return (tensor.device, address) if address else id(tensor)


def _tied_groups(model: nn.Module, layers: set[nn.Linear]) -> list[list[nn.Linear]]:
    """For each dense weight that only these layers hold, and all in the same way, the layers that hold it."""
    holders: dict[Hashable, list[tuple[nn.Module, str, Tensor]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                holders[_memory(tensor)].append((module, name, tensor))
    return [
        [module for module, _, _ in group]
        for group in holders.values()
        if all(module in layers and name == "weight" for module, name, _ in group)
        and len({(tensor.shape, tensor.stride(), tensor.dtype) for _, _, tensor in group}) == 1
    ]
