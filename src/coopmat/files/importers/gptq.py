"""GPTQ and AWQ. Both store a layer as [K, N], with unsigned codes and a zero point for each group of K."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from coopmat.errors import FileError
from coopmat.files.entries import Contents
from coopmat.files.importers.tensors import Tensors, act_order, by_rows, centred, infer_block, pack_codes, unpack_stream
from coopmat.quant.packing import Numbers
from coopmat.quant.scheme import QuantScheme

_KINDS = ("qweight", "qzeros", "scales", "g_idx")
# For each of eight neighbouring outputs, which of a word's codes AWQ gives it.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(tensors: Tensors, config: Mapping[str, Any]) -> None:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if (layout := str(layout or "gptq").lower()) not in ("gptq", "gptq_v2"):
        raise FileError(f"GPTQ's checkpoint_format {layout!r} is not supported; coopmat reads gptq and gptq_v2")
    for layer in tensors.stems(".qweight"):
        _gptq_layer(tensors, layer, config, stored_less=int(layout == "gptq"))


def _gptq_layer(tensors: Tensors, layer: str, config: Mapping[str, Any], stored_less: int) -> None:
    """The first layout stores each zero point less one, which wraps."""
    codes, zeros, scales, groups = names = [f"{layer}.{kind}" for kind in _KINDS]
    words, rows = tensors.form(codes, "I32").shape
    count, zero_words = tensors.form(zeros, "I32").shape
    tensors.form(scales, shape=(count, rows))
    # A checkpoint may give some layers bits of their own.
    bits = next((each for each in (config.get("bits"), 4, 8, 3, 2) if each and -(-rows * each // 32) == zero_words), 0)
    if bits not in (2, 3, 4, 8):
        raise FileError(f"tensor {codes!r}: GPTQ's codes must have 2, 3, 4 or 8 bits")
    columns = tensors.form(groups).shape[0] if groups in tensors else words * 32 // bits
    tensors.form(codes, shape=(-(-columns * bits // 32), rows))
    block = infer_block(scales, (rows, columns), (rows, count), [config.get("group_size", 0)])
    order = act_order(tensors, groups, columns, block[-1] if block else None)

    def zero_points() -> Numbers:
        return centred(
            unpack_stream(tensors.array(zeros), bits, rows).T + np.uint8(stored_less) & (1 << bits) - 1, bits
        )

    symmetric = bool(config.get("sym", True)) and not zero_points().any()
    scheme = QuantScheme(
        f"q{bits}f", block, scale=tensors.scale_type(scales), zero_point=not symmetric, act_order=bool(order)
    )

    def fetch() -> Contents:
        values = centred(unpack_stream(tensors.array(codes).T, bits, columns), bits)
        return [*pack_codes(values, scheme), tensors.array(scales).T, *([] if symmetric else [zero_points()]), *order]

    tensors.replace(f"{layer}.weight", names, by_rows(scheme, (rows, columns)), fetch)


def read_awq(tensors: Tensors, config: Mapping[str, Any]) -> None:
    version, bits = (
        str(config.get("version") or config.get("format") or "gemm").lower(),
        config.get("bits", config.get("w_bit", 4)),
    )
    if version != "gemm" or bits != 4:
        raise FileError(f"AWQ's version {version!r} with {bits} bits is not supported; coopmat reads gemm with 4")
    for layer in tensors.stems(".qweight"):
        _awq_layer(tensors, layer, config.get("group_size", config.get("q_group_size", 0)))


def _awq_layer(tensors: Tensors, layer: str, group: int) -> None:
    codes, zeros, scales = names = [f"{layer}.{kind}" for kind in _KINDS[:3]]
    columns, words = tensors.form(codes, "I32").shape
    rows, count = 8 * words, tensors.form(scales).shape[0]
    tensors.form(scales, shape=(count, rows))
    tensors.form(zeros, "I32", shape=(count, words))
    block = infer_block(scales, (rows, columns), (rows, count), [group])
    scheme = QuantScheme("q4f", block, scale=tensors.scale_type(scales), zero_point=True)

    def unpacked(name: str) -> Numbers:
        fields = unpack_stream(tensors.array(name), 4, rows).reshape(-1, words, 8)[..., _AWQ_ORDER]
        return centred(np.ascontiguousarray(fields.reshape(-1, rows).T), 4)

    def fetch() -> Contents:
        return [*pack_codes(unpacked(codes), scheme), tensors.array(scales).T, unpacked(zeros)]

    tensors.replace(f"{layer}.weight", names, by_rows(scheme, (rows, columns)), fetch)
