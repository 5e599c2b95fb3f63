"""One decode step of Llama's layers, in plain PyTorch, with random weights."""

from __future__ import annotations

import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from coopmat.torch import convert

SCHEME, _GROUP = "q4s,block=128,scale=bf16", 128
_HEAD_SIZE = 128


class Shape(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    hidden: int
    # How many tokens each sequence has, with the new one.
    context: int

    @property
    def width(self) -> int:
        return self.heads * _HEAD_SIZE


class Projections(nn.ModuleList):
    """Linear layers that have one input. Fused, as inference servers have them, they are one layer."""

    def __init__(self, width: int, sizes: list[int], fused: bool) -> None:
        super().__init__(nn.Linear(width, size, bias=False) for size in ([sum(sizes)] if fused else sizes))
        self.sizes = sizes

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(self[0](x).split(self.sizes, -1)) if len(self) == 1 else [layer(x) for layer in self]


class Layer(nn.Module):
    def __init__(self, shape: Shape, fused: bool) -> None:
        super().__init__()
        width = shape.width
        self.qkv = Projections(width, [width, *[shape.key_heads * _HEAD_SIZE] * 2], fused)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = Projections(width, [shape.hidden] * 2, fused)
        self.down = nn.Linear(shape.hidden, width, bias=False)

    def forward(self, x: Tensor, cache: Tensor, angles: Tensor, gain: Tensor) -> Tensor:
        """`x` is [batch, width]. The new key and value go in the last place of `cache`."""
        normalized = functools.partial(functional.rms_norm, normalized_shape=gain.shape, weight=gain, eps=1e-5)
        query, key, value = (each.unflatten(-1, (-1, _HEAD_SIZE)) for each in self.qkv(normalized(x)))
        cache[0, :, :, -1], cache[1, :, :, -1] = _rotated(key, angles), value
        attended = functional.scaled_dot_product_attention(
            _rotated(query, angles)[:, :, None], cache[0], cache[1], enable_gqa=True
        )
        x = x + self.out(attended.flatten(1))
        gate, up = self.gate_up(normalized(x))
        return x + self.down(functional.silu(gate) * up)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """`angles` are cosines, and then sines whose first half is negated."""
    return torch.addcmul(x * angles[0], x.roll(_HEAD_SIZE // 2, -1), angles[1])


class Step:
    """Everything that a step reads but the linear layers."""

    def __init__(self, shape: Shape, batch: int, device: str) -> None:
        options = {"device": device, "dtype": torch.bfloat16}
        self._x, self._gain = torch.randn(batch, shape.width, **options), torch.ones(shape.width, **options)
        self._caches = torch.randn(shape.layers, 2, batch, shape.key_heads, shape.context, _HEAD_SIZE, **options)
        turns = (shape.context - 1) * 500_000 ** -(torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
        self._angles = torch.stack([turns.cos().repeat(2), torch.cat([-turns.sin(), turns.sin()])]).to(**options)

    def __call__(self, stack: nn.ModuleList) -> Tensor:
        x = self._x
        for layer, cache in zip(stack, self._caches, strict=True):
            x = layer(x, cache, self._angles, self._gain)
        return x


def linear_layers(stack: nn.Module) -> list[nn.Linear]:
    return [each for each in stack.modules() if isinstance(each, nn.Linear)]


def random_stacks(shape: Shape, fused: bool, device: str) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Ours in 4 bits, and PyTorch's with the same weights in bf16. Codes are drawn on the device, which is quick."""
    with torch.device("meta"):
        theirs = nn.ModuleList(Layer(shape, fused) for _ in range(shape.layers)).bfloat16()
    ours = convert(copy.deepcopy(theirs), SCHEME)
    for own, peer in zip(linear_layers(ours), linear_layers(theirs), strict=True):
        rows, columns = peer.weight.shape
        values = torch.randint(-7, 8, (rows, columns), dtype=torch.int8, device=device)
        codes = values[:, ::2] & 15 | values[:, 1::2] << 4
        # The values have a deviation of 4.3, so a layer keeps the size of its input.
        scales = ((torch.rand(rows, columns // _GROUP, device=device) + 0.5) / (4.3 * columns**0.5)).bfloat16()
        planes = {"weight.codes": codes.view(torch.uint8), "weight.scales": scales.view(torch.uint8)}
        own.load_state_dict(own.state_dict() | planes, assign=True)
        peer.weight = nn.Parameter((values.view(rows, -1, _GROUP) * scales[..., None]).flatten(1))
    return ours, theirs


def inputs_of(stack: nn.ModuleList, step: Step) -> list[Tensor]:
    """What each linear layer is given during a step."""
    inputs: list[Tensor] = []
    hooks = [each.register_forward_pre_hook(lambda _, given: inputs.extend(given)) for each in linear_layers(stack)]
    step(stack)
    for hook in hooks:
        hook.remove()
    return inputs
