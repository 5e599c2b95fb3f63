import subprocess
import sys

import pytest
from tensors import Q4, assert_near, cmt, nn, quantized_layer, torch, trainable

import coopmat as cm

ops = torch.ops.coopmat


def leaves(*shapes, **options):
    return [None if shape is None else torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def arguments_of(layer):
    weight = layer.weight
    return weight._planes(), weight._layout.columns, weight._layout.packing


def test_importing_coopmat_leaves_pytorch_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, coopmat, coopmat.cli; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 7), (7, 3), (3,)],
        [(2, 5, 7), (7, 3), (5, 1)],
        [(7,), (7, 3), None],
        [(2, 5, 7), (7,), ()],
        [(7,), (7,), None],
        [(7,), (2, 7, 3), None],
        [(2, 1, 5, 7), (4, 7, 3), None],
        [(0, 7), (7, 3), (3,)],
        [(5, 0), (0, 3), (3,)],
    ],
    ids=str,
)
def test_a_product_and_its_gradients_are_pytorchs(shapes, where):
    a, b, c = given = leaves(*shapes, device=where)
    given = [each for each in given if each is not None]
    result, exact = cmt.matmul(a, b, c), a.double() @ b.double() + (0 if c is None else c)
    assert_near(result, exact)
    seed = torch.randn_like(result)
    for ours, theirs in zip(*(torch.autograd.grad(each, given, seed) for each in (result, exact)), strict=True):
        assert_near(ours, theirs)


def test_matmul_says_where_other_arrays_go():
    x = torch.ones(2, 32)
    for other in (cm.quantize(x, "q8_0").mT, x.numpy().T):
        with pytest.raises(cm.CoopmatError, match="takes only tensors"):
            cmt.matmul(x, other)


def test_matmul_compiles_to_one_graph():
    a, b = leaves((2, 3), (3, 4), device="cpu")
    assert torch.equal(torch.compile(cmt.matmul, fullgraph=True, backend="eager")(a, b), cmt.matmul(a, b))


def test_a_parameter_can_be_prepared_as_it_can_be_quantized():
    weight = nn.Linear(3, 2).weight
    assert cm.prepare(weight, device="cpu").numpy().tolist() == weight.tolist()


def test_gradients_have_gradients(where):
    x, weight, bias = leaves((3, 4), (2, 4), (2,), device=where, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x, weight, bias: cmt.matmul(x, weight.mT, bias), (x, weight, bias))


def test_the_dense_operators_pass_opcheck(where):
    torch.library.opcheck(ops.matmul.default, leaves((2, 5, 7), (7, 3), (3,), device=where))
    torch.library.opcheck(ops.outer_sum.default, leaves((2, 5, 7), (2, 5, 3), device=where))


@pytest.mark.usefixtures("in_hoppers_order")
def test_the_quantized_operator_passes_opcheck(where):
    planes, *settings = arguments_of(quantized_layer(where=where)[0])
    x, bias = leaves((3, 256), (24,), device=where)
    torch.library.opcheck(ops.quantized_linear.default, (x, planes, bias, *settings, False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_reach_the_input_and_bias_of_a_quantized_layer(dtype, where):
    layer, weights = quantized_layer(shape=(24, 200), where=where, dtype=dtype)
    (x,), seed = leaves((2, 3, 200), device=where, dtype=dtype), torch.randn(2, 3, 24).to(where, dtype)
    layer(x).backward(seed)
    assert_near(x.grad, seed.double().cpu() @ weights)
    assert_near(layer.bias.grad, seed.double().sum((0, 1)))


def test_no_product_is_pytorchs(where):
    model = nn.Sequential(cmt.Linear(7, 256, device=where), quantized_layer(where=where)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(*leaves((3, 7), device=where)).square().sum().backward()
    names = [event.name for event in profile.events()]
    assert [names.count(f"coopmat::{name}") > 0 for name in ("matmul", "outer_sum", "quantized_linear")] == [True] * 3
    assert not {f"aten::{name}" for name in ("mm", "bmm", "addmm", "mv", "dot", "matmul", "linear")} & set(names)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_chooses_the_type(dtype, where):
    dense, (quantized, weights) = cmt.Linear(256, 24, device=where), quantized_layer(where=where)
    (x,) = leaves((3, 256), device=where)
    for layer, matrix in ((dense, dense.weight.to(dtype).double()), (quantized, weights.to(where))):
        with torch.autocast(where, dtype):
            result = layer(x)
        assert result.dtype == dtype
        assert_near(result, x.to(dtype).double() @ matrix.T + layer.bias.to(dtype), 256)


def test_autocast_leaves_f64_alone_and_gives_gradients_in_the_leaves_type(where):
    a, b = leaves((5, 7), (7, 3), device=where)
    with torch.autocast(where, torch.bfloat16):
        assert cmt.matmul(a.double(), b.double()).dtype == torch.float64
        result = cmt.matmul(a, b)
    result.backward(seed := torch.randn_like(result))
    assert a.grad.dtype == torch.float32
    assert_near(a.grad.bfloat16(), seed.double() @ b.bfloat16().double().T)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("in_hoppers_order")
def test_a_model_compiles_to_one_graph_for_every_batch(backend, where):
    torch.compiler.reset()
    model = nn.Sequential(cmt.Linear(7, 256, device=where), nn.ReLU(), quantized_layer(where=where)[0])
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for number, batch in enumerate((2, 3, 5)):
        (x,) = leaves((batch, 7), device=where)
        given = [x, *trainable(model)]
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            result, expected = compiled(x), model(x)
        assert torch.equal(result, expected)
        seed = torch.randn_like(result)
        for ours, theirs in zip(*(torch.autograd.grad(each, given, seed) for each in (result, expected)), strict=True):
            assert_near(ours, theirs)
    with torch.no_grad(), torch.autocast(where, torch.bfloat16):
        result = compiled(x)
        assert result.dtype == torch.bfloat16
        assert torch.equal(result, model(x))


@pytest.mark.usefixtures("in_hoppers_order")
def test_an_exported_program_survives_saving(where, tmp_path):
    layer, x = quantized_layer(where=where)[0], torch.randn(3, 256, device=where)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x))


def test_forward_mode_is_refused_rather_than_zero():
    a, b = torch.randn(5, 7), torch.randn(7, 3)
    with pytest.raises(cm.UnavailableError, match="forward-mode"):
        torch.func.jvp(lambda a: cmt.matmul(a, b), (a,), (a,))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_real_and_fake_kernels_refuse_the_same_operands(device):
    a, b = torch.ones(5, 7, device=device), torch.ones(7, 3, device=device)
    for operands, message in [
        ((a, a), "do not fit"),
        ((a, b, b), "does not broadcast"),
        ((a, b.half()), "float32 and torch.float16"),
        ((a.int(), b.int()), "floats of 16 bits"),
        ((torch.ones(5, 7), b.to("meta")), "cpu and meta"),
    ]:
        with pytest.raises(cm.CoopmatError, match=message):
            cmt.matmul(*operands)


def test_planes_that_do_not_match_their_description_are_refused():
    layer, x = quantized_layer()[0], torch.ones(3, 256)
    (codes, scales), columns, packing = arguments_of(layer)
    for arguments, message in [
        ((x, [], columns, packing), "takes planes"),
        ((x, [codes], columns, packing), "takes planes"),
        ((x, [codes[0], scales[0]], columns, packing), "takes planes"),
        ((x, [codes, scales[:, :5]], columns, packing), "scales of 24×256 .* must have shape"),
        ((x, [codes[..., :64], scales], columns, packing), "codes of 24×256 .* must have shape"),
        ((x, [codes, scales.view(torch.int8)], columns, packing), "must be bytes"),
        ((x, [codes, scales.to("meta")], columns, packing), "on meta"),
        ((x.repeat(1, 2), [codes, scales], 512, packing), "must have shape"),
        ((x, [codes, scales], columns, "q8s,block=128"), "must have shape"),
        ((x, [codes, scales], columns, f"{Q4} in order 1023456"), "must have shape"),
        ((x, [codes, scales], columns, f"{Q4} in order 0099"), "describe no"),
        ((x, [codes, scales], -256, packing), "describe no"),
        ((x[:, :250], [codes, scales], columns, packing), "do not fit"),
    ]:
        with pytest.raises(cm.CoopmatError, match=message):
            ops.quantized_linear(*arguments[:2], None, *arguments[2:], False)


def test_planes_may_lie_anywhere_and_come_in_pieces(where):
    (first, left), (second, right) = (quantized_layer(shape=(24, 200), where=where, seed=seed) for seed in (1, 2))
    planes = [torch.cat(pair) for pair in zip(first.weight._planes(), second.weight._planes(), strict=True)]
    planes = [torch.cat([each[..., :1], each], -1)[..., 1:] for each in planes]
    x, bias = leaves((3, 400), (24,), device=where)
    weights, seed = torch.cat([left, right], 1).to(where), torch.randn(3, 24, device=where)
    result = ops.quantized_linear(x, planes, bias, *arguments_of(first)[1:], False)
    assert_near(result, x.double() @ weights.T + bias, 400)
    assert_near(torch.autograd.grad(result, x, seed)[0], seed.double() @ weights)


def test_f32_follows_pytorchs_tf32_setting(cuda, monkeypatch):
    a, b = torch.randn(2, 512, 512, device=cuda)
    exact = a.double() @ b.double()
    assert_near(cmt.matmul(a, b), exact, 512)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-3 < (cmt.matmul(a, b) - exact).abs().max() < 0.2
