"""Tiny Transformers models. Importing this skips a test if Transformers or PyTorch is missing."""

import copy

import pytest
from tensors import cmt, nn, torch

transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

TOKENS = torch.tensor([[3, 17, 42, 8, 60, 21]])
# Widths are alike where they can be, so that few kernels are compiled.
_USUAL = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, **_GROUPED}
KINDS = {
    "llama": {"tie_word_embeddings": True, **_GROUPED},
    "gpt2": {"n_positions": 64},
    "falcon": {},
    "gpt_neox": {},
    "gemma3_text": _GROUPED,
    "phi3": {},
    "mamba": {"time_step_rank": 32},
    "mixtral": _MIXTURE,
    "qwen3_moe": {"moe_intermediate_size": 64, **_MIXTURE},
    "gpt_oss": _MIXTURE,
    "llama4_text": {"intermediate_size_mlp": 128, **_MIXTURE},
    "t5": {"d_ff": 128, "d_kv": 16, "decoder_start_token_id": 0},
    "bert": {},
}


def tiny(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(_USUAL | KINDS[kind] | changes))
    task = {"t5": "Seq2SeqLM", "bert": "MaskedLM"}.get(kind, "CausalLM")
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


@torch.no_grad()
def logits(model):
    tokens = TOKENS.to(next((each.device for each in model.parameters() if not each.is_meta), "cpu"))
    return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits.cpu()


def assert_same_logits(first, second, tolerance=2e-4):
    first, second = (each if torch.is_tensor(each) else logits(each) for each in (first, second))
    assert second.std() > 100 * tolerance
    torch.testing.assert_close(first, second, atol=tolerance, rtol=tolerance)


def with_weights_of(converted, dense):
    """A copy of the dense model, with the weights that the converted one stands for."""
    copied = copy.deepcopy(dense)
    for name, weight in copied.named_parameters():
        weight.data = converted.get_parameter(name).detach() + 0
    assert not any(isinstance(each, cmt.Linear) for each in copied.modules() if isinstance(each, nn.Linear))
    return copied


def schemes(model):
    return {row.name: row.scheme for row in cmt.summary(model) if row.scheme}
