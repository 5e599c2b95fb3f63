"""Measures what quantizing costs a language model, and how fast each scheme multiplies. It needs Transformers.

python examples/pytorch/divergence.py q4_0 iq4_xs --methods search calibrated
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import transformers

import coopmat as cm
import coopmat.torch as cmt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("schemes", nargs="+")
parser.add_argument("--methods", nargs="*", choices=["nearest", "search", "calibrated"], default=["search"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_grad_enabled(False)


def windows(names, length):
    """Of the language reference that comes with Python."""
    tokens = tokenizer(" ".join(" ".join(topics[name] for name in names).split()), return_tensors="pt").input_ids[0]
    return tokens[: len(tokens) // length * length].view(-1, 1, length).to(device)


def log_probabilities(model):
    return torch.cat([model(each).logits.log_softmax(-1) for each in text])


def microseconds(scheme):
    """For one row of bf16 times a matrix of 4096 by 4096, which repeats 64 rows so that it is quick to make."""
    codes, scales, own, others = cm.quantize(torch.randn(64, 4096), scheme, method="search").parts()

    def taller(part):
        return (
            tuple(map(taller, part))
            if isinstance(part, tuple)
            else part
            if part is None or len(part) == 1
            else part.repeat(64, 0)
        )

    weights = cm.prepare(cm.QuantArray.from_parts(taller(codes), taller(scales), own, taller(others)), device=device)
    x = torch.randn(1, 4096, dtype=torch.bfloat16, device=device)
    return 8 * weights.nbytes / 4096**2, 1e6 * min(
        cm.time(lambda: cm.matmul(x, weights.mT), device=device) for _ in range(5)
    )


if arguments.methods:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    dense = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    text = windows(["types"], 513)[:4]
    # Calibration takes none of the data model's topics, of which the text is one.
    others = windows(
        sorted(
            each
            for each in topics
            if not each.startswith(("types", "specialnames", "objects", "attribute-access", "customization"))
        ),
        512,
    )
    options = {"calibrated": {"calibration": others[:: len(others) // 16][:16]}}
    exact = log_probabilities(dense)

for scheme in arguments.schemes:
    results = ["{:.2f} bits, {:.1f} µs".format(*microseconds(scheme))]
    for method in arguments.methods:
        model = cmt.convert(copy.deepcopy(dense), scheme, **options.get(method, {"method": method}))
        results.append(f"{method} {(exact.exp() * (exact - log_probabilities(model))).sum(-1).mean():.4f}")
    print(f"{scheme}: {', '.join(results)}", flush=True)
