"""What the tests of `coopmat.torch` share. Importing it skips them if there is no PyTorch."""

import os
import sys

import pytest
from products import assert_has_teeth
from quantized import random_quantized

torch = pytest.importorskip("torch")
cmt = pytest.importorskip("coopmat.torch")
nn = torch.nn

Q4 = "q4s,block=128,scale=bf16"


def assert_near(result, exact, terms=64):
    """To a few roundings of the result's type, at the size of a typical element. A sum's error grows with `terms`."""
    assert result.shape == exact.shape
    exact = exact.detach().double().cpu()
    typical = exact.square().mean().sqrt().nan_to_num().item()
    total = torch.finfo(torch.promote_types(result.dtype, torch.float32))
    step = torch.finfo(result.dtype).eps + total.eps * terms**0.5
    assert_has_teeth(exact.numpy(), step * (4 * typical + exact.abs().numpy()))
    torch.testing.assert_close(result.detach().double().cpu(), exact, rtol=step, atol=4 * step * typical)


def quantized_layer(scheme=Q4, shape=(24, 256), where="cpu", dtype=torch.float32, seed=0):
    """A layer of random codes, and its weights in f64."""
    array, weights = random_quantized(shape, scheme, seed=seed)
    layer = cmt.Linear.from_weight(array, torch.linspace(-3, 5, shape[0])).to(where, dtype)
    return layer, torch.from_numpy(weights).double()


def assert_multiplies_by(layer, weights, rows=3):
    x = torch.randn(rows, weights.shape[1]).to(layer.bias.device, layer.bias.dtype)
    assert_near(layer(x), x.double().cpu() @ weights.T + layer.bias.double().cpu(), weights.shape[1])


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def on_loopback():
    """The environment for processes that talk by gloo."""
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
