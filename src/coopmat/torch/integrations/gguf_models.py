"""A GGUF file's tensors under a Transformers model's names, and in its layouts."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as legacy
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

from coopmat.files.checkpoints import load
from coopmat.torch.integrations.sources import Lazy, lazily
from coopmat.torch.tensors import QuantizedTensor

_EXPERTS = re.compile(r"(.*\.ffn_)(gate|up|down)_exps\.weight")
_UNREAD_SIZES = {
    "gpt2.context_length": "n_positions",
    "qwen2moe.expert_feed_forward_length": "moe_intermediate_size",
    "qwen2moe.expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "qwen3moe.expert_feed_forward_length": "moe_intermediate_size",
}


def sizes(path: Path) -> dict[str, int]:
    """The fields of a model's configuration that Transformers leaves at their defaults. This also checks the file."""
    metadata = load(path).metadata
    return {field: int(metadata[key]) for key, field in _UNREAD_SIZES.items() if key in metadata}


def conversions(path: Path, config: Any) -> list[Any] | None:
    """For the architectures whose GGUF names Transformers converts as it does any checkpoint's."""
    make = GGUF_ARCHS.get(load(path).metadata.get("general.architecture"))
    return None if make is None else list(make(config))


def _rearranged(source: Lazy, process: Callable[[Any], Any]) -> Tensor:
    """Transformers undoes llama.cpp's changes, such as the order of q's and k's rows, in functions of NumPy arrays.

    For a quantized matrix they are run on its weights' coordinates, to see which rows they take.
    """
    tensor = source.read()
    if isinstance(tensor, QuantizedTensor) and tensor.ndim == 2:
        given = np.broadcast_arrays(*np.indices(tensor.shape, np.int32, sparse=True))
        rows, columns = map(process, given)
        if rows is given[0]:
            return tensor
        if np.array_equal(rows, given[0].T) and np.array_equal(columns, given[1].T):
            return tensor.mT
        if np.array_equal(columns, given[1]) and (rows == rows[:, :1]).all():
            return tensor[torch.tensor(rows[:, 0], dtype=torch.int64)]
    return torch.tensor(process(tensor.float().numpy()))


def _joined(*sources: Lazy) -> Tensor:
    return torch.cat([each.read() for each in sources], 1)


def of_gguf(path: Path, model: Any, dtype: torch.dtype) -> dict[str, Lazy]:
    file = load(path)
    sources = {name: lazily(path, name, file._entry(name), dtype) for name in file}
    if (architecture := file.metadata.get("general.architecture")) in GGUF_ARCHS:
        return sources
    config = model.config.to_dict()
    processor = legacy.TENSOR_PROCESSORS.get(architecture, legacy.TensorProcessor)(config=config)
    names, shapes = (
        legacy.get_gguf_hf_weights_map(model, processor),
        {name: each.shape for name, each in model.state_dict().items()},
    )

    def process(name: str, weights: Any) -> Any:
        return weights if name == "output.weight" else processor.process(weights=weights, name=name).weights

    found, unused = {}, []
    for name, source in sources.items():
        experts = _EXPERTS.fullmatch(name)
        target = names.get(name) or names.get(name.removesuffix(".weight"))
        if target is None:
            unused.append(name)
        elif experts is None or experts[2] == "down":
            read = source.read if experts else functools.partial(_rearranged, source, functools.partial(process, name))
            found[target] = source._replace(shape=tuple(shapes.get(target, source.shape)), read=read)
        else:
            halves = [sources[f"{experts[1]}{half}_exps.weight"] for half in ("gate", "up")]
            found[target] = source._replace(shape=tuple(shapes[target]), read=functools.partial(_joined, *halves))
    if unused:
        warnings.warn(f"{path}: Transformers' {type(model).__name__} has no use for {', '.join(unused)}", stacklevel=2)
    return found
