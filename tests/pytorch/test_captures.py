"""Epilogues that read PyTorch's objects."""

import gc
import weakref

import numpy as np
import pytest
from tensors import torch

import coopmat as cm
from coopmat.lang.trace.fingerprint import fingerprint

ONE = np.ones((1, 1), "f4")


def apply(epilogue):
    return cm.matmul(ONE, ONE, epilogue=epilogue, strategy="naive", device="sim:sm_80")[0, 0]


def fused_step(parameter):
    parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam([parameter], lr=0.5, fused=True).step()


def write_in_inference(parameter):
    with torch.inference_mode():
        parameter.data.add_(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.data.mul_(2),
        lambda p: torch.from_dlpack(p.detach().__dlpack__()).fill_(7),
        fused_step,
        write_in_inference,
    ],
)
def test_a_write_that_no_version_counts_is_seen(change, where):
    parameter = torch.nn.Parameter(torch.tensor(3.0, device=where))
    for _ in range(2):
        assert apply(lambda y: y * parameter.item()) == parameter.item()
        change(parameter)


def test_a_graph_is_captured_with_the_value_that_was_last_read(cuda):
    def multiply():
        cm.matmul(x, x, out=out, epilogue=lambda y: y * scale.item(), strategy="naive")

    x, out, scale = torch.ones(2, 2, device=cuda), torch.zeros(2, 2, device=cuda), torch.tensor(3.0, device=cuda)
    multiply()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()
    out.zero_()
    graph.replay()
    assert (out == 6).all()


def test_an_inference_tensor_may_change():
    with torch.inference_mode():
        scale = torch.tensor([3.0], dtype=torch.bfloat16)
        for expected in (3, 6):
            assert apply(lambda y: y * float(scale[0])) == expected
            scale.mul_(2)


def test_a_module_is_keyed_on_what_is_read_and_not_kept_alive():
    def reading(model):
        return lambda y: y * model.scale * model.layers[0].in_features * model.gain.item()

    model = torch.nn.Module()
    model.scale, model.layers = 0.5, torch.nn.ModuleList([torch.nn.Linear(8, 8)])
    model.register_buffer("gain", torch.tensor(3.0))
    key = fingerprint(reading(model))
    model.layers[0].weight.data += 1
    assert fingerprint(reading(model)) == key and apply(reading(model)) == 12
    model.gain = torch.tensor(1.0)
    assert apply(reading(model)) == 4
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_module_that_is_read_whole_has_only_its_named_weights_read():
    layers = [torch.nn.Linear(64, 64)]
    readers = lambda: layers[:][0].in_features, lambda: layers[:][0].weight.sum(), lambda: [*layers[0].parameters()]
    keys = list(map(fingerprint, readers))
    layers[0].weight.data.add_(1)
    assert [fingerprint(each) == key for each, key in zip(readers, keys, strict=True)] == [True, False, False]


def test_a_transformers_config_can_be_read():
    def eps_of(configs):
        return max(configs, key=id).rms_norm_eps

    config = pytest.importorskip("transformers").LlamaConfig()
    for config.rms_norm_eps in (0.5, 0.25):
        assert apply(lambda y: y * config.rms_norm_eps) == apply(lambda y: y * eps_of([config])) == config.rms_norm_eps


@pytest.mark.parametrize(
    ("epilogue", "ours"),
    [
        (torch.tanh, "tanh"),
        (torch.nn.functional.silu, "silu"),
        (torch.nn.functional.gelu, "gelu"),
        (torch.nn.ReLU(), "relu"),
    ],
)
def test_pytorchs_functions_point_to_ours(epilogue, ours):
    with pytest.raises(cm.CompileError, match=f"Use `coopmat.{ours}`") as caught:
        apply(epilogue)
    assert caught.value.location.file == __file__
