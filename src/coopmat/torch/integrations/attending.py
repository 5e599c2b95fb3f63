"""`attn_implementation="coopmat"`."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from coopmat.errors import OperandValueError
from coopmat.torch.attending import attention


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Masks are those of "sdpa": they hold any window, and are left out only where plain causality says it all."""
    if dropout or others.get("output_attentions"):
        wanted = "drop out weights; call `model.eval()`" if dropout else 'give its weights; use "eager"'
        raise OperandValueError(f"coopmat's attention cannot {wanted}")
    queries, mask = query.shape[2], attention_mask
    causal = (
        mask is None and queries > 1 and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    keys = queries if causal else key.shape[2]  # the rest of a static cache is still empty
    if position_bias is not None and mask is not None:
        mask = position_bias + mask if mask.is_floating_point() else position_bias.where(mask, -math.inf)
    elif position_bias is not None:
        mask = position_bias[..., :keys]
    key, value = key[:, :, :keys], value[:, :, :keys]
    result = attention(query, key, value, causal=causal, scale=scaling, softcap=softcap, mask=mask, sinks=s_aux)
    return result.transpose(1, 2), None


AttentionInterface.register("coopmat", _forward)
AttentionMaskInterface.register("coopmat", sdpa_mask)
