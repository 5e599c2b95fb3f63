"""Checkpoints that other tools quantized. Their codes and scales are laid out again, and never rounded again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from coopmat.errors import FileError
from coopmat.files.entries import Entry
from coopmat.files.importers import bitsandbytes, compressed_tensors, floats, gptq
from coopmat.files.importers.tensors import Tensors

# By `quant_method`.
_IMPORTERS: dict[str, Callable[[Tensors, Mapping[str, Any]], None]] = {
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "fp8": floats.read_fp8,
    "fbgemm_fp8": floats.read_fp8,
    "mxfp4": floats.read_mxfp4,
    "bitsandbytes": bitsandbytes.read,
}
# These store every layer as [N, K], even one whose dense weight is [K, N].
STORE_AS_LINEAR = ("gptq", "awq", "bitsandbytes")


def method_of(quantization: Mapping[str, Any]) -> str:
    """It raises for one that cannot be read."""
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    method = str(quantization.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None)).lower()
    if method not in _IMPORTERS:
        raise FileError(f"its quantization method {method!r} is not supported; coopmat reads {', '.join(_IMPORTERS)}")
    return method


def translate(entries: Mapping[str, Entry], quantization: Mapping[str, Any]) -> dict[str, Entry]:
    """With each layer's codes and scales as one quantized entry, under the name that its dense weight would have."""
    method, tensors = method_of(quantization), Tensors(entries)
    try:
        _IMPORTERS[method](tensors, quantization)
    except (TypeError, AttributeError, KeyError, IndexError, ZeroDivisionError) as error:
        raise FileError(f"its tensors or its quantization_config are not those of {method} ({error!r})") from None
    return tensors.translated()
