"""A trained language model, and the examples that are too slow for the plain example test."""

import copy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from tensors import cmt, nn, on_loopback, torch

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 4, 513
FOUR_BITS = "q4f,block=32,scale=f16,zero_point"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def original(transformers):
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def tokens(transformers):
    """The start of "The standard type hierarchy", from the language reference that comes with Python."""
    text = " ".join(topics["types"].split())
    numbers = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return numbers[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW)


def test_dense_logits_are_pytorchs(original, tokens):
    model = cmt.convert(copy.deepcopy(original))
    assert {type(each) for each in model.modules() if isinstance(each, nn.Linear)} == {cmt.Linear}
    for text in (tokens[:2, :64], tokens[:1, :1]):
        torch.testing.assert_close(model(text).logits, original(text).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("scheme", "method", "limit"), [("q8_0", None, 0.002), ("iq4_xs", "search", 0.15)])
def test_divergence(scheme, method, limit, original, tokens):
    model = cmt.convert(copy.deepcopy(original), scheme, method=method)
    assert [row.name for row in cmt.summary(model) if len(row.shape) > 1 and not row.scheme] == [
        "model.embed_tokens.weight"
    ]
    pairs = ([each(text[None]).logits.log_softmax(-1) for each in (original, model)] for text in tokens)
    assert 0 < sum((exact.exp() * (exact - ours)).sum(-1).mean() for exact, ours in pairs) / WINDOWS < limit


def test_gpt2_is_quantized_as_it_loads_and_survives_saving(transformers, tmp_path):
    model = cmt.from_pretrained("openai-community/gpt2", "q8_0")
    dense = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    assert sum(bool(row.scheme) for row in cmt.summary(model)) == 48
    model.save_pretrained(tmp_path)
    text = torch.tensor([[464, 3139, 286, 4881, 318]])
    with torch.no_grad():
        exact, ours, loaded = (
            each(text).logits.log_softmax(-1) for each in (dense, model, cmt.from_pretrained(tmp_path))
        )
    assert torch.equal(ours, loaded) and 0 < (exact.exp() * (exact - ours)).sum(-1).mean() < 0.01


def test_quantized_logits_are_pytorchs_for_the_same_rounded_weights(original, tokens):
    model, rounded = cmt.convert(copy.deepcopy(original), FOUR_BITS), copy.deepcopy(original)
    for name, layer in model.model.named_modules():
        if isinstance(layer, cmt.Linear):
            rounded.model.get_submodule(name).weight.copy_(layer.weight.dequantize())
    for text in (tokens[:2, :64], tokens[:1, :1]):
        torch.testing.assert_close(model(text).logits, rounded(text).logits, atol=1e-3, rtol=0)


def run(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.usefixtures("transformers")
def test_the_chat_example_answers():
    assert "Paris" in run(EXAMPLES / "chat.py")


def test_the_torchrun_example():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    assert run(*torchrun, EXAMPLES / "tensor_parallel.py", env=on_loopback()).count("matches one process") == 2
