import copy

import pytest
from tensors import assert_near, cmt, nn, torch

import coopmat as cm

Q8 = "q8s,block=16"


def is_quantized(layer):
    return hasattr(layer.weight, "scheme")


def rounded_like(model, converted):
    """The original, with the weights that the converted model has."""
    for name, layer in converted.named_modules():
        if isinstance(layer, cmt.Linear) and is_quantized(layer):
            model.get_submodule(name).weight.data = layer.weight.dequantize()
    return model


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(32, 32) for name in names})


@pytest.mark.parametrize("scheme", [None, Q8])
def test_layers_keep_their_hooks_parameters_and_places(scheme, where):
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, nn.Tanh(), nn.Sequential(shared, nn.Linear(32, 5, bias=False))).to(where).eval()
    shared.register_forward_hook(lambda layer, inputs, output: output + 1)
    original, bias, x = copy.deepcopy(model), shared.bias, torch.randn(3, 32, device=where)
    assert cmt.convert(model, scheme) is model
    assert model[0] is model[2][0] and model[0].bias is bias
    assert [(type(each), is_quantized(each)) for each in model[2]] == [(cmt.Linear, bool(scheme))] * 2
    assert not any(each.training for each in model.modules())
    assert_near(model(x), rounded_like(original, model).double()(x.double()), 256)


def test_a_head_that_is_tied_to_an_embedding_stays_tied_and_dense():
    model = layers("head", "alias", "turned", "free").to(torch.float32)
    model["embedding"], model["other"] = nn.Embedding(32, 32), nn.Embedding(32, 32)
    model.head.weight = model.embedding.weight
    model.alias.weight = nn.Parameter(model.other.weight.data)
    model["mirror"] = cmt.Linear.from_weight(model.turned.weight.data.T)
    with pytest.warns(UserWarning, match="turned.weight .* different ways"):
        cmt.convert(model, Q8)
    assert model.head.weight is model.embedding.weight and type(model.head) is cmt.Linear
    assert [name for name, each in model.items() if is_quantized(each)] == ["free"]


def test_tied_layers_share_one_quantized_weight_for_good(where):
    model = layers("first", "second")
    model.second.weight = model.first.weight
    moved = copy.deepcopy(cmt.convert(model, Q8)).to(where, torch.bfloat16)
    moved.load_state_dict(model.state_dict(), assign=True)
    assert is_quantized(moved.first) and moved.first.weight is moved.second.weight is not model.first.weight


def test_keep_dense_names_layers_and_what_is_tied_to_them():
    model = nn.ModuleDict({"a": layers("gate", "up"), "b": layers("gate", "up"), "c": layers("up")})
    model.b.up.weight = model.a.gate.weight
    cmt.convert(model, Q8, keep_dense=["*.gate", "c"])
    assert [name for name, each in model.named_modules() if type(each) is cmt.Linear and is_quantized(each)] == ["a.up"]
    first = model.a.up.weight
    cmt.convert(model, "q4s")
    assert model.a.up.weight is first and model.c.up.weight.scheme == cm.QuantScheme("q4s")


@pytest.mark.parametrize("keep_dense", [None, [nn.Linear]])
def test_keep_dense_takes_only_names(keep_dense):
    with pytest.raises(cm.CoopmatError, match="keep_dense takes names"):
        cmt.convert(layers("up"), Q8, keep_dense=keep_dense)


def test_a_subclass_keeps_its_forward_and_computed_or_complex_weights_stay_dense():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    from torch.nn.utils import parametrizations, prune

    pruned = prune.random_unstructured(nn.Linear(32, 32), "weight", 0.5)
    model = nn.Sequential(Doubling(32, 32), parametrizations.weight_norm(nn.Linear(32, 32)), pruned, nn.LazyLinear(3))
    kinds, x = [type(each) for each in model], torch.randn(3, 32)
    model[0].weight.data = torch.from_numpy(cm.quantize(model[0].weight, "q8s,block=16,scale=ue8m0").numpy())
    expected = model[:3](x)
    with pytest.warns(UserWarning, match=r"stay dense: 1\.parametrizations\.weight\.original1 .*, 2\.weight_orig"):
        cmt.convert(model, "q8s,block=16,scale=ue8m0")
    assert is_quantized(model[0])
    assert [type(each) for each in model] == [*kinds[:2], cmt.Linear, kinds[3]]
    assert_near(model[:3](x), expected, 256)
    with pytest.warns(UserWarning, match="complex64"):
        assert type(cmt.convert(nn.Linear(32, 32, dtype=torch.complex64), Q8)) is nn.Linear


@pytest.mark.parametrize("scheme", [None, Q8])
def test_pytorchs_transformer_reads_its_layers_weights_and_stays_right(scheme, where):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1).to(where).eval()
    original, x = copy.deepcopy(model), torch.randn(2, 5, 32, device=where)
    block = cmt.convert(model, scheme, keep_dense=["*.self_attn"]).layers[0]
    assert is_quantized(block.linear1) == bool(scheme) and not is_quantized(block.self_attn.out_proj)
    with torch.no_grad():
        torch.testing.assert_close(model(x), rounded_like(original, model)(x), atol=2e-4, rtol=0)


def test_a_failure_names_the_layer_and_changes_nothing():
    model = layers("good", "bad")
    model.bad.weight.data[3, 4] = float("nan")
    for arguments, options, message in [
        ((Q8,), {}, r"bad: the weight at \[3, 4\] is nan"),
        (("q3",), {}, "not a kind of quantized value"),
        ((Q8,), {"keep_dense": "lm_head"}, "'lm_head' matches no linear layer"),
    ]:
        with pytest.raises(cm.CoopmatError, match=message):
            cmt.convert(model, *arguments, **options)
    assert [(type(each), is_quantized(each)) for each in model.values()] == [(nn.Linear, False)] * 2
    with pytest.raises(cm.CoopmatError, match="not dict"):
        cmt.convert({})
