"""Asks a language model a question, with every linear layer run by coopmat. It needs Transformers.

python examples/pytorch/chat.py "What is the capital of France?" --scheme q4_0
"""

import argparse

import torch
from transformers import AutoTokenizer

import coopmat.torch as cmt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--scheme", default="q8_0", help='a quantization scheme, or "dense"')
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = cmt.from_pretrained(arguments.model, None if arguments.scheme == "dense" else arguments.scheme)
model.to("cuda" if torch.cuda.is_available() else "cpu")
print(f"{arguments.scheme} on {model.device}: {model.get_memory_footprint() / 1e6:.0f} MB")

chat = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
tokens = model.generate(**prompt.to(model.device), max_new_tokens=64, do_sample=False)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
