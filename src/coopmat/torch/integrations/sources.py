"""A checkpoint as Transformers' loader takes one: tensors that are read when indexed, and may be quantized."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coopmat import runtime
from coopmat.files import folders
from coopmat.files.disk import blame
from coopmat.files.entries import Entry, Packing, bytes_of
from coopmat.torch import states
from coopmat.torch.tensors import QuantizedTensor


class Lazy(NamedTuple):
    """Stands for a safetensors slice. Files are read and not mapped, so what has been quantized leaves memory."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    is_quantized: bool = False

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, key: Any) -> Tensor:
        whole = self.read()
        if key is Ellipsis:
            return whole
        shard = whole[key]
        return shard if isinstance(shard, QuantizedTensor) else shard.clone()  # or it would keep the whole alive


def read_entry(path: Path, name: str, entry: Entry, dtype: torch.dtype) -> Tensor:
    with blame(path, name):
        if isinstance(entry.form, Packing):
            return states.as_tensor(entry.array(runtime.device("cpu")), dtype)
        return states.as_tensor(entry.form.typed(bytes_of(*entry.fetch())))


def lazily(path: Path, name: str, entry: Entry, dtype: torch.dtype) -> Lazy:
    return Lazy(
        entry.form.shape, functools.partial(read_entry, path, name, entry, dtype), isinstance(entry.form, Packing)
    )


def of_safetensors(files: Sequence[str], quantization: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Lazy]:
    paths = [Path(each) for each in files]
    entries, _ = folders.read_shards(paths, quantization)
    return {name: lazily(paths[0].parent, name, entry, dtype) for name, entry in entries.items()}
