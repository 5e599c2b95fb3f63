import copy
import io
import itertools
import pickle

import numpy as np
import pytest
from quantized import SCHEMES, random_quantized
from tensors import Q4, assert_multiplies_by, assert_near, cmt, nn, quantized_layer, torch

import coopmat as cm

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.usefixtures("in_hoppers_order")


def is_settled(layer):
    weight = layer.weight
    (array,) = cmt.planes.arrays_of(weight._planes(), weight._layout.columns, weight._layout.packing)
    return array._tensor.encoding.settled


def assert_same_state(first, second):
    assert list(first) == list(second)
    assert all(torch.equal(first[key].cpu(), second[key].cpu()) for key in first)


def test_a_dense_layer_is_pytorchs(where):
    theirs, ours = nn.Linear(7, 3, device=where), cmt.Linear(7, 3, device=where)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 5, 7, device=where)
    for layer in (ours, theirs):
        layer(x).square().sum().backward()
    assert_near(ours(x), theirs(x))
    assert_near(ours.weight.grad, theirs.weight.grad)
    assert cmt.Linear.from_weight(theirs.weight).weight is theirs.weight


def test_a_new_layer_takes_a_scheme(where):
    layer = cmt.Linear(256, 24, device=where, scheme=Q4)
    assert (layer.weight.shape, layer.weight.scheme, layer.weight.device.type) == ((24, 256), cm.QuantScheme(Q4), where)
    assert 0.02 < layer.weight.dequantize().std() < 0.05
    assert_multiplies_by(layer, layer.weight.dequantize().double().cpu())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_goes_through_a_file_unchanged(scheme, where, tmp_path, monkeypatch):
    if where == "cpu" and scheme not in (Q4, "q6_k"):  # reordering costs a compilation
        monkeypatch.undo()
    shape = (21, 512 if scheme.endswith("_k") else 197)
    layer, weights = quantized_layer(scheme, shape, where)
    safetensors.save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    other = quantized_layer(scheme, shape, where, seed=1)[0]
    other.load_state_dict(safetensors.load_file(tmp_path / "layer.safetensors"))
    assert torch.equal(other.weight.dequantize().cpu(), weights.float())
    if where == "cuda":
        assert_multiplies_by(other, weights)


def test_codes_cannot_be_copied_into_another_devices_order(monkeypatch):
    array, layers = random_quantized((24, 200), Q4)[0], []
    for name in ("cpu", "sm_80", "sm_90a"):
        monkeypatch.setattr("coopmat.torch.planes.target_of", lambda _, name=name: cm.target(name))
        layers.append(cmt.Linear.from_weight(array))
    for first, second in itertools.permutations(layers, 2):
        assert first.weight._layout.packing != second.weight._layout.packing
        with pytest.raises(RuntimeError, match=r"size|shape"):
            first.weight._plane0.copy_(second.weight._plane0)


def test_a_state_dict_holds_the_plain_unpadded_bytes(where):
    array, _ = random_quantized((24, 200), Q4)
    layer = cmt.Linear.from_weight(array).to(where)
    assert "in order" in layer.weight._layout.packing
    state, (codes, scales, *_) = layer.state_dict(), array.parts(packed=True)
    assert list(state) == ["weight.scheme", "weight.codes", "weight.scales"]
    assert bytes(state["weight.scheme"].tolist()) == b"q4s,block=128,scale=bf16 24x200"
    np.testing.assert_array_equal(state["weight.codes"].cpu(), codes.view(np.uint8))
    np.testing.assert_array_equal(state["weight.scales"].cpu(), scales.view(np.uint8))


def test_a_layer_takes_any_view_of_a_quantized_array(device):
    array, weights = random_quantized((32, 40), "q8s,block=8x8", device=device)
    for view, expected in [(array.mT, weights.T), (array[8:], weights[8:]), (cm.prepare(array), weights)]:
        np.testing.assert_array_equal(cmt.Linear.from_weight(view).weight.dequantize().cpu(), expected)


def test_casts_spare_the_codes_and_scales(where):
    layer, weights = quantized_layer(where=where)
    before = layer.state_dict()
    for cast, dtype in [
        (nn.Module.half, torch.float16),
        (nn.Module.double, torch.float64),
        (lambda layer: layer.type(torch.bfloat16), torch.bfloat16),
        (lambda layer: layer.to(torch.float32), torch.float32),
    ]:
        assert cast(layer).weight.dtype == layer.weight.dequantize().dtype == dtype
    assert_same_state(before | {"bias": layer.bias}, layer.state_dict())
    assert_multiplies_by(layer, weights)


def through_torch_save(layer, **options):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), through_torch_save]
)
def test_a_copy_is_whole_and_apart(duplicate, where):
    layer, weights = quantized_layer(where=where)
    twin = duplicate(layer)
    layer.load_state_dict(quantized_layer(seed=1)[0].state_dict())
    assert_multiplies_by(twin, weights)
    assert is_settled(twin)


def test_inference_mode_and_shared_memory(where):
    with torch.inference_mode():
        layer, weights = quantized_layer(where=where)
        assert_multiplies_by(copy.deepcopy(layer), weights)
    assert is_settled(layer)
    layer = quantized_layer(where=where)[0].share_memory()
    assert layer.weight.is_shared() and is_settled(layer)
    assert_multiplies_by(layer, weights)


def test_loading_keeps_the_addresses_and_other_writes_end_reading_ahead(where):
    layer, (other, weights) = quantized_layer(where=where)[0], quantized_layer(seed=1)
    addresses = [each.data_ptr() for each in layer.weight._planes()]
    layer.load_state_dict(other.state_dict())
    assert [each.data_ptr() for each in layer.weight._planes()] == addresses and is_settled(layer)
    assert_multiplies_by(layer, weights)
    layer.weight._plane1.view(torch.bfloat16).mul_(2)
    assert not is_settled(layer)
    assert_multiplies_by(layer, 2 * weights)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    layer, weights = quantized_layer()
    state = quantized_layer(seed=1)[0].state_dict()
    for wrong, message in [
        (quantized_layer("q4s,block=128,scale=f16")[0].state_dict(), "saved as q4s,block=128,scale=f16 24x256"),
        (quantized_layer(shape=(24, 255))[0].state_dict(), "saved as .* 24x255"),
        (state | {"weight.scales": state["weight.scales"].half()}, "weight.scales must be torch.uint8"),
        (state | {"weight.codes": state["weight.codes"][:, 1:]}, r"shape \[24, 128\]"),
    ]:
        with pytest.raises(cm.CoopmatError, match=message):
            layer.load_state_dict(wrong, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*weight\.codes"):
        layer.load_state_dict({"weight": weights, "bias": layer.bias})
    assert_multiplies_by(layer, weights)


def test_a_weight_loads_from_shards_and_is_as_it_was_until_the_last():
    (layer, before), (other, after) = quantized_layer(), quantized_layer(seed=1)
    state = other.state_dict()
    assert layer.load_state_dict({"weight.scales": state.pop("weight.scales")}, strict=False).missing_keys
    with pytest.warns(UserWarning, match="only its scales were loaded"):
        assert_multiplies_by(layer, before)
    assert not layer.load_state_dict(state, strict=False).missing_keys
    assert_multiplies_by(layer, after)
    assert not layer._forward_pre_hooks


def test_stored_planes_cannot_stand_in_for_the_weight():
    layer = quantized_layer()[0]
    state = {key: value for key, value in layer.state_dict().items() if key != "weight.scheme"}
    with pytest.raises(TypeError, match="quantized tensor"):
        torch.func.functional_call(layer, state, torch.ones(256))


@pytest.mark.parametrize("assign", [True, False])
def test_a_layer_loads_with_no_dense_weights_ever_made(assign, where):
    source, weights = quantized_layer(where=where)
    with torch.device("meta"):
        layer = cmt.convert(nn.Linear(256, 24), Q4)
    assert layer(torch.ones(3, 256, device="meta")).shape == (3, 24)
    (layer if assign else layer.to_empty(device=where)).load_state_dict(source.state_dict(), assign=assign)
    assert_multiplies_by(layer, weights)


@pytest.mark.parametrize("shape", [(0, 128), (5, 0)], ids=str)
def test_an_empty_weight(shape, where):
    layer = cmt.Linear.from_weight(cm.quantize(np.zeros(shape, np.float32), Q4), torch.ones(shape[0])).to(where)
    layer.load_state_dict(layer.state_dict())
    assert torch.equal(layer(torch.ones(2, shape[1], device=where)).cpu(), torch.ones(2, shape[0]))


def test_bad_weights_are_refused():
    for arguments, message in [
        ((np.ones((3, 4)),), "not ndarray"),
        ((torch.ones(3),), r"\[out, in\]"),
        ((torch.ones(3, 4), torch.ones(4)), r"\(3, 4\) and \(4,\)"),
    ]:
        with pytest.raises(cm.CoopmatError, match=message):
            cmt.Linear.from_weight(*arguments)


def test_a_move_reorders_the_codes_for_the_device(cuda, monkeypatch):
    monkeypatch.undo()
    layer, weights = quantized_layer(shape=(24, 200))
    state = layer.state_dict()
    assert "in order" in layer.to(cuda).weight._layout.packing and is_settled(layer)
    assert_multiplies_by(layer, weights)
    assert_multiplies_by(mapped := through_torch_save(layer, map_location="cpu"), weights)
    assert "in order" not in mapped.cpu().weight._layout.packing
    assert_same_state(layer.state_dict(), state)
    assert "in order" not in layer.cpu().weight._layout.packing
    assert_multiplies_by(layer, weights)


@pytest.mark.parametrize("rows", [1, 16, 300])
def test_a_cuda_graph_sees_new_inputs_and_loaded_weights(rows, cuda):
    (layer, _), (other, weights) = (quantized_layer(Q4, (512, 1024), cuda, torch.bfloat16, seed) for seed in (0, 1))
    x = torch.zeros(rows, 1024, device=cuda, dtype=torch.bfloat16)
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = layer(x)
    layer.load_state_dict(other.state_dict())
    x.normal_()
    graph.replay()
    assert_near(result, x.double().cpu() @ weights.T + layer.bias.double().cpu(), 1024)
