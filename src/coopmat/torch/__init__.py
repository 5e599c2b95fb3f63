"""PyTorch operators and layers whose products are coopmat's. Importing this imports PyTorch."""

import importlib.util
from typing import Any

import torch

from coopmat.torch import integrations, pretrained
from coopmat.torch.attending import attention
from coopmat.torch.conversion import convert
from coopmat.torch.embedding import Embedding
from coopmat.torch.experts import Experts
from coopmat.torch.linear import Linear
from coopmat.torch.operators import matmul
from coopmat.torch.pretrained import from_pretrained
from coopmat.torch.summaries import summary
from coopmat.torch.warming import warm_up

__all__ = ["Embedding", "Experts", "Linear", "attention", "convert", "from_pretrained", "matmul", "summary", "warm_up"]

if torch.distributed.is_available():
    from coopmat.torch import sharding_rules  # noqa: F401
    from coopmat.torch.parallel import ColwiseParallel, RowwiseParallel

    __all__ += ["ColwiseParallel", "RowwiseParallel"]

if importlib.util.find_spec("transformers") is not None:
    __all__ += ["CoopmatConfig"]

integrations.install()


def __getattr__(name: str) -> Any:
    """Transformers is slow to import, so the class that derives from one of its own waits until it is asked for."""
    if name != "CoopmatConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    pretrained.require_transformers()
    return importlib.import_module("coopmat.torch.integrations.quantizer").CoopmatConfig
