"""PyTorch operators and layers whose products are coopmat's. Importing this imports PyTorch."""

import torch

from coopmat.torch.conversion import convert
from coopmat.torch.linear import Linear
from coopmat.torch.operators import matmul

__all__ = ["Linear", "convert", "matmul"]

if torch.distributed.is_available():
    from coopmat.torch import sharding_rules  # noqa: F401
    from coopmat.torch.parallel import ColwiseParallel, RowwiseParallel

    __all__ += ["ColwiseParallel", "RowwiseParallel"]
