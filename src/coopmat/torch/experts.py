"""A mixture's experts, whose weights are stacks of matrices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from coopmat.api.grouped import grouped_matmul
from coopmat.torch import dispatch, operators, states
from coopmat.torch.tensors import QuantizedTensor

# What Transformers' `use_experts_implementation` gives a module, to say what it computes.
_PROTOCOL = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")


@torch.compiler.disable
def grouped_linear(input: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """Each run of rows, up to its end, times the transpose of its matrix of [groups, N, K]. Later rows give zeros."""
    wants_gradient = torch.is_grad_enabled() and any(
        each.requires_grad for each in (input, weight, bias) if each is not None
    )
    if wants_gradient or torch.is_autocast_enabled(input.device.type):
        return _one_by_one(input, weight, bias, ends)
    if not isinstance(weight, QuantizedTensor):
        return grouped_matmul(input, weight.detach().mT, ends, c=bias)
    return grouped_matmul(input, weight._array().mT, ends, c=bias, activations=weight._layout.activations)


def _one_by_one(input: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """By the operators, which have gradients and follow autocast. It reads the groups' sizes on the host."""
    bounds, products = [0, *ends.tolist()], []
    for group, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if stop > start:
            rows, own = input[start:stop], None if bias is None else bias[group]
            if isinstance(weight, QuantizedTensor):
                products.append(dispatch.linear(rows, weight, own, group))
            else:
                products.append(operators.MATMUL(rows, weight[group].mT, own))
    return torch.cat([*products, input.new_zeros(len(input) - bounds[-1], weight.shape[1])])


class Experts(states.Holder):
    """What `convert` makes of Transformers' experts. Their class stays as a base, and serves while they are dense."""

    # While it is calibrated: for a weight, what is shown its inputs and their groups' ends.
    _observers: Mapping[str, Callable[[Tensor, list[int]], None]] = MappingProxyType({})

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        first = "gate_up_proj" if self.has_gate else "up_proj"
        if not self._observers and not any(
            isinstance(getattr(self, name), QuantizedTensor) for name in (first, "down_proj")
        ):
            return super().forward(*args, **kwargs)
        hidden, choices, shares = _routing(*args, **kwargs)
        # A choice past the last expert is another rank's. It sorts last, and adds nothing.
        experts, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.down_proj), device=experts.device), right=True)
        rows = self._project(first, hidden[order // choices.shape[-1]], ends)
        rows = self._project("down_proj", self._apply_gate(rows) if self.has_gate else self.act_fn(rows), ends)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts.clamp(max=len(ends) - 1))
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices.shape)
        return (rows * shares[..., None]).sum(-2).to(hidden.dtype)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        if name in self._observers:
            self._observers[name](rows, ends.tolist())
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias") if self.has_bias else None
        return grouped_linear(rows, weight.mT if self.is_transposed else weight, bias, ends)

    def _warm_up(self, name: str) -> None:
        """Blocks grow in powers of two with a group's mean size, up to 128 rows. Empty groups cost no time."""
        weight = getattr(self, name)
        groups, depth = len(weight), weight.shape[1 if self.is_transposed else 2]
        ends = torch.zeros(groups, dtype=torch.int64, device=weight.device)
        for power in range((128 * groups).bit_length()):
            self._project(name, torch.zeros(1 << power, depth, dtype=weight.dtype, device=weight.device), ends)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


def _routing(hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> list[Tensor]:
    """Models name the choices and their shares in several ways, but only the choices are integers."""
    return [hidden_states, *sorted([*args, *kwargs.values()], key=Tensor.is_floating_point)]


@functools.cache
def _class_for(original: type) -> type:
    """Of the same name, by which tools look for it."""
    return type(original.__name__, (Experts, original), {"__module__": __name__})


def _blank(original: type) -> Any:
    """Pickles name this."""
    return object.__new__(_class_for(original))


def adopt(module: nn.Module) -> None:
    """Makes it ours, if it says what it computes."""
    if not isinstance(module, Experts) and all(hasattr(module, name) for name in _PROTOCOL):
        original: Any = type(module)
        module.__class__ = _class_for(original)
