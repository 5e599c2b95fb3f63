import pytest

torch = pytest.importorskip("torch")

import coopmat.torch as cmt  # noqa: E402

PLACES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def operands(place):
    torch.manual_seed(0)
    return torch.randn(2, 9, 4, 16, device=place).transpose(1, 2), *torch.randn(2, 2, 2, 9, 16, device=place)


@pytest.mark.parametrize("place", PLACES)
def test_it_is_a_sound_operator_that_agrees_with_pytorch(place):
    q, k, v = operands(place)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(cmt.attention(q, k, v, causal=True), exact.float())
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.coopmat.attention, (q, k, v, True, *[None] * 8), test_utils=checks)


def test_a_gradient_is_refused_when_it_is_asked_for():
    q, k, v = operands("cpu")
    result = cmt.attention(q.requires_grad_(), k, v, causal=True)
    with pytest.raises(ValueError, match="attention has no gradient"):
        result.sum().backward()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        pytest.param("Gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5}, marks=pytest.mark.slow),
        pytest.param(
            "GptOss", {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_transformers_can_select_it(place, family, settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    tokens = torch.randint(1, 50, (2, 9), device=place)
    padded = (torch.arange(9, device=place) >= torch.tensor([[0], [3]], device=place)).long()
    logits = {}
    for name in ("eager", "coopmat"):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(**sizes, **heads, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name).to(place).eval()
        with torch.no_grad():
            first = model(tokens[:, :-1], use_cache=True)
            step = model(tokens[:, -1:], past_key_values=first.past_key_values)
            logits[name] = first.logits, step.logits, model(tokens, attention_mask=padded).logits[padded.bool()]
    torch.testing.assert_close(logits["coopmat"], logits["eager"], rtol=1e-3, atol=1e-3)
