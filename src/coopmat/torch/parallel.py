"""Styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from __future__ import annotations

import math
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

from coopmat.errors import OperandValueError
from coopmat.torch.planes import Packing
from coopmat.torch.shards import COLUMNS, ROWS, Shards
from coopmat.torch.weights import QuantizedWeight


def _sharded(weight: QuantizedWeight, mesh: Any, cut: int, source: int | None) -> QuantizedWeight:
    """No weight is rounded again, so the shards must be whole blocks."""
    steps, size, count = Packing.plain(weight.scheme, weight.shape[1]).steps(), weight.shape[cut], mesh.size()
    multiple = math.lcm(*(step[cut] or 1 for step in steps))
    if count > 1 and (cut == COLUMNS or multiple > 1) and size % (count * multiple):
        raise OperandValueError(
            f"{size} {('output', 'input')[cut]} features in {weight.scheme} do not make {count} equal shards "
            f"that are multiples of {multiple}; quantize this layer in smaller blocks"
        )
    shards = Shards(mesh, (cut,))
    stored = [shards.split(plane, step, source) for plane, step in zip(weight._stored(), steps, strict=True)]
    return QuantizedWeight(stored, weight.scheme, weight.shape[1], weight.dtype)


class _QuantizedToo(parallel.ParallelStyle):
    _cut: int

    def _partition_linear_fn(self, name: str, module: nn.Module, mesh: Any) -> None:
        if isinstance(getattr(module, "weight", None), QuantizedWeight):
            module.weight = _sharded(module.weight, mesh, self._cut, self.src_data_rank)
            if module.bias is not None:
                placement = Shard(0) if self._cut == ROWS else Replicate()
                bias = distribute_tensor(module.bias, mesh, [placement], src_data_rank=self.src_data_rank)
                module.bias = nn.Parameter(bias, module.bias.requires_grad)
        elif not isinstance(module, QuantizedWeight):
            super()._partition_linear_fn(name, module, mesh)


class ColwiseParallel(_QuantizedToo, parallel.ColwiseParallel):
    """PyTorch's style of this name, for quantized layers too: each rank has some of the output features."""

    _cut = ROWS


class RowwiseParallel(_QuantizedToo, parallel.RowwiseParallel):
    """PyTorch's style of this name, for quantized layers too: each rank has some of the input features."""

    _cut = COLUMNS
