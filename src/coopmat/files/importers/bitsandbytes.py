"""bitsandbytes' NF4 and FP4, whose blocks run along the flattened matrix; and its 8-bit rows."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from coopmat.errors import FileError
from coopmat.files.entries import Contents, bytes_of
from coopmat.files.importers.tensors import Tensors, by_rows, pack_codes
from coopmat.quant.formats import VALUES
from coopmat.quant.scheme import QuantScheme


def read(tensors: Tensors, config: Mapping[str, Any]) -> None:
    for kind in ("nf4", "fp4"):
        for name in tensors.stems(suffix := f".quant_state.bitsandbytes__{kind}"):
            _four_bits(tensors, name, kind, name + suffix)
    for layer in tensors.stems(".SCB"):
        _eight_bits(tensors, layer)


def _four_bits(tensors: Tensors, name: str, kind: str, settings: str) -> None:
    names = [f"{name}.{each}" for each in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")]
    scales, table, outer_scales, scale_table = names
    state = json.loads(tensors.array(settings).tobytes())
    shape, length = tuple(state["shape"]), state["blocksize"]
    count, block = math.prod(shape), math.gcd(length, shape[-1])  # where blocks straddle rows, they are cut up
    if not np.allclose(tensors.array(table), VALUES[kind].table, rtol=1e-6, atol=0):
        raise FileError(f"tensor {table!r} is not the table of {kind}")
    tensors.form(scales, "U8" if outer_scales in tensors else "F32", shape=[-(-count // length)])
    if tensors.form(name).nbytes != -(-count // 2):
        raise FileError(f"tensor {name!r} is {tensors.form(name)}, which is not {list(shape)} in 4 bits")
    scheme = QuantScheme(kind, block, scale="f32")

    def fetch() -> Contents:
        pairs, largest = bytes_of(tensors.array(name)), tensors.array(scales)
        codes = np.stack([pairs >> 4, pairs & 15], -1).reshape(-1)[:count].reshape(shape)
        if outer_scales in tensors:  # the scales are codes themselves, and are kept decoded
            outer = np.repeat(tensors.array(outer_scales), state["nested_blocksize"])[: len(largest)]
            largest = tensors.array(scale_table)[largest] * outer + np.float32(state["nested_offset"])
        return [*pack_codes(codes, scheme), np.repeat(largest, length // block)[: count // block]]

    tensors.replace(name, [name, settings, *names], by_rows(scheme, shape), fetch)


def _eight_bits(tensors: Tensors, layer: str) -> None:
    names = name, largest, layout = [f"{layer}.{kind}" for kind in ("weight", "SCB", "weight_format")]
    shape, scheme = tensors.form(name, "I8").shape, QuantScheme("q8f", (1, None))
    tensors.form(largest, "F32", shape=shape[:1])
    if layout in tensors and tensors.array(layout).any():
        raise FileError(f"tensor {name!r} is in a GPU's tiled order; save it again with a newer bitsandbytes")

    def fetch() -> Contents:
        return [*pack_codes(tensors.array(name), scheme), tensors.array(largest) / np.float32(127)]

    tensors.replace(name, names, by_rows(scheme, shape), fetch)
