"""Small floats with scales beside them: fp8 by tensor, row or block, and gpt-oss's MXFP4."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from coopmat.files.entries import Packing
from coopmat.files.importers.tensors import FLOAT8, Tensors, by_rows, infer_block
from coopmat.quant.scheme import QuantScheme


def read_fp8(tensors: Tensors, config: Mapping[str, Any]) -> None:
    # Despite its name, `scale_inv` multiplies the codes.
    for suffix in ("_scale_inv", "_scale"):
        for name in tensors.stems(suffix):
            if name in tensors:
                fp8_layer(tensors, name, name + suffix, config.get("weight_block_size") or ())


def fp8_layer(tensors: Tensors, name: str, scales: str, stated: Sequence[int]) -> None:
    dtype, shape, _ = tensors.form(name, *FLOAT8)
    block = infer_block(scales, shape, tensors.form(scales).shape, stated)
    scheme = QuantScheme(FLOAT8[dtype], block, scale=tensors.scale_type(scales), store="native")
    tensors.replace(name, [name, scales], by_rows(scheme, shape), lambda: [tensors.array(name), tensors.array(scales)])


def read_mxfp4(tensors: Tensors, config: Mapping[str, Any]) -> None:
    for name in tensors.stems("_blocks"):
        _mxfp4_experts(tensors, name)


def _mxfp4_experts(tensors: Tensors, name: str) -> None:
    """The file has [experts, N, K], and the model [experts, K, N]."""
    names = codes, scales = f"{name}_blocks", f"{name}_scales"
    *experts, rows, count = tensors.form(scales, "U8", "F8_E8M0").shape
    tensors.form(codes, "U8", shape=(*experts, rows, count, 16))
    form = Packing(QuantScheme("mxfp4", (32, 1)), (*experts, 32 * count, rows), len(experts))
    tensors.replace(name, names, form, lambda: [tensors.array(codes), tensors.array(scales)])
