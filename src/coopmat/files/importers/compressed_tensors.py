"""compressed-tensors, which llm-compressor writes. Layers may differ, so each is known by its own tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coopmat.errors import FileError
from coopmat.files.entries import Contents
from coopmat.files.importers.floats import fp8_layer
from coopmat.files.importers.tensors import (
    FLOAT8,
    Tensors,
    act_order,
    by_rows,
    centred,
    infer_block,
    pack_codes,
    unpack_stream,
)
from coopmat.quant.packing import Numbers
from coopmat.quant.scheme import QuantScheme

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


def read(tensors: Tensors, config: Mapping[str, Any]) -> None:
    groups = [each for each in (config.get("config_groups") or {}).values() if isinstance(each, dict)]
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    formats = [each["format"] for each in (config, *groups) if each.get("format")]
    for format in formats if sparsity == "dense" else [sparsity]:
        if format not in _FORMATS and (format != "dense" or tensors.stems(".weight_scale")):
            raise FileError(
                f"compressed-tensors' format {format!r} is not supported; coopmat reads {', '.join(_FORMATS)}"
            )
    if config.get("transform_config"):
        raise FileError("its transform_config rotates activations, which is not supported")
    options = [each.get("weights") or {} for each in groups]
    lengths = [length for each in options for length in each.get("block_structure") or [each.get("group_size") or 0]]
    for layer in tensors.stems(".weight_scale"):
        name = f"{layer}.weight"
        dtype = tensors.form(
            f"{name}_packed" if f"{name}_packed" in tensors else name, "I32", "I8", "U8", *FLOAT8
        ).dtype
        if f"{name}_zero_point" in tensors and dtype not in ("I32", "I8") and tensors.array(f"{name}_zero_point").any():
            raise FileError(f"tensor {name!r}: floats with zero points are not supported")
        if dtype in FLOAT8:
            fp8_layer(tensors, name, f"{name}_scale", lengths)
        elif dtype == "U8":
            _fp4_layer(tensors, name)
        else:
            _integer_layer(tensors, name, lengths, [each.get("num_bits") for each in options])


def _fp4_layer(tensors: Tensors, name: str) -> None:
    names = codes, scales, divisor = [f"{name}_{kind}" for kind in ("packed", "scale", "global_scale")]
    *rows, count = tensors.form(codes, "U8").shape
    scheme = QuantScheme("nvfp4" if divisor in tensors else "mxfp4")
    if tensors.scale_type(scales) != scheme.scale:
        raise FileError(f"tensor {scales!r} is {tensors.form(scales)}, and {scheme} has {scheme.scale} scales")

    def fetch() -> Contents:
        with np.errstate(divide="ignore"):
            outer = [1 / tensors.array(divisor).astype(np.float32)] if divisor in tensors else []
        return [tensors.array(codes), tensors.array(scales), *outer]

    tensors.replace(name, names, by_rows(scheme, (*rows, 2 * count)), fetch)


def _integer_layer(tensors: Tensors, name: str, lengths: Sequence[int], widths: Sequence[int | None]) -> None:
    names = [f"{name}_{kind}" for kind in ("packed", "shape", "scale", "zero_point", "g_idx")]
    codes, sizes, scales, zeros, groups = names
    packed = codes in tensors
    shape, bits = tuple(tensors.array(sizes).tolist()) if packed else tensors.form(name).shape, 8
    if packed:
        fitting = (
            each for each in widths if each and (*shape[:-1], -(-shape[-1] * each // 32)) == tensors.form(codes).shape
        )
        if (bits := next(fitting, 0)) not in (2, 3, 4, 8):
            raise FileError(
                f"tensor {codes!r} is {tensors.form(codes)}, which is not {list(shape)} in 2, 3, 4 or 8 bits"
            )
    grid = tensors.form(scales).shape
    block = infer_block(scales, shape, grid, lengths)
    order = act_order(tensors, groups, shape[-1], block[-1] if block else None)
    scheme = QuantScheme(
        f"q{bits}f", block, scale=tensors.scale_type(scales), zero_point=zeros in tensors, act_order=bool(order)
    )

    def zero_points() -> Numbers:
        if tensors.form(zeros, "I8", "I32").dtype == "I8":
            return tensors.array(zeros)
        return centred(unpack_stream(tensors.array(zeros).mT, bits, grid[-2]).mT, bits)  # packed along the rows

    def fetch() -> Contents:
        values = centred(unpack_stream(tensors.array(codes), bits, shape[-1]), bits) if packed else tensors.array(name)
        return [
            *pack_codes(values, scheme),
            tensors.array(scales),
            *([zero_points()] if zeros in tensors else []),
            *order,
        ]

    tensors.replace(name, [name, *names], by_rows(scheme, shape), fetch)
