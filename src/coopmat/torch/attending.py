"""`attention`, as a PyTorch operator."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from coopmat import lang as cm
from coopmat.api import attention as api
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.torch import operators

ATTENTION = operators.define(
    "attention",
    "Tensor q, Tensor k, Tensor v, bool causal, int? window, float? scale, float? softcap, Tensor? mask, "
    "Tensor? sinks, Tensor? lengths, Tensor? query_lengths, Tensor? pages",
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    pages: Tensor | None = None,
) -> Tensor:
    """`coopmat.attention`, but it compiles and follows autocast. It has no gradient.

    An operator cannot take a function, so in place of `score` there is `softcap * tanh(s / softcap)`.
    """
    if not all(isinstance(each, Tensor) for each in (q, k, v)):
        raise OperandTypeError("`coopmat.torch.attention` takes only tensors; `coopmat.attention` takes other arrays")
    if softcap is not None and not softcap > 0:
        raise OperandValueError(f"softcap must be positive, not {softcap}")
    return ATTENTION(q, k, v, causal, window, scale, softcap, mask, sinks, lengths, query_lengths, pages)


def _capped(s: Any, batch: Any, head: Any, position: Any, key: Any, cap: Any) -> Any:
    return cap * cm.tanh(s / cap)


def _empty(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
    """With each query's heads together, since that is how the next layer reads them."""
    if not q.ndim == k.ndim == v.ndim == 4:
        raise OperandValueError(f"q, k and v need four axes, not {q.ndim}, {k.ndim} and {v.ndim}")
    batch, heads, queries, _ = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3])).transpose(1, 2)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: Any, scale: Any, softcap: Any, *arrays: Tensor | None
) -> Tensor:
    given: dict[str, Any] = dict(zip(("mask", "sinks", "lengths", "query_lengths", "pages"), arrays, strict=True))
    if softcap is not None:
        given |= {"score": _capped, "score_args": (softcap,)}
    with torch.no_grad():
        return api.attention(q, k, v, causal=causal, window=window, scale=scale, out=_empty(q, k, v), **given)


def _no_gradient(ctx: Any, gradient: Tensor) -> NoReturn:
    raise OperandValueError(
        "coopmat's attention has no gradient; to train, use `scaled_dot_product_attention`, or "
        'attn_implementation="sdpa" in Transformers'
    )


operators.register(ATTENTION, _attention, _empty, lambda ctx, inputs, output: None, _no_gradient)
