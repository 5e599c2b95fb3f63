"""Products whose left operand is quantized on the way, and the integer products that they lead to."""

import functools
import json

import numpy as np
import pytest
from export import host, platforms
from numpy.testing import assert_array_equal
from products import assert_product, poison, random
from quantized import random_quantized
from support import DEVICES, open_device

import coopmat as cm
from coopmat.api import products
from coopmat.bench import tile_kernels
from coopmat.runtime.cpu import CpuDevice
from coopmat.targets.cpu import runnable

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BY_ROWS = "q8s,block=1xall"
STAGED_LOOPS = [each for each in cm.strategies() if each.endswith(("/mma", "/wgmma")) and "matvec" not in each]


def check(device, activations, scheme, m, n, k, *, prepared=False, order="C", strategy="auto", epsilon=0.0):
    """The last row has a NaN. Gives the plan's text."""
    x, (weights, values) = random((m, k), "f32"), random_quantized((n, k), scheme, device)
    x *= np.linspace(0.5, 4, k, dtype=np.float32)
    x[-1, k // 2] = 0
    rounded = cm.quantize(x, activations).numpy()
    x[-1, k // 2] = np.nan
    weights = cm.prepare(weights, device=device) if prepared else weights
    out = np.zeros((m, n), np.float32, order)
    plan = cm.plan(x, weights.mT, out=out, activations=activations, strategy=strategy, device=device)
    plan(x, weights.mT, out=out)
    assert np.isnan(out[-1]).all()
    assert_product(out[:-1], rounded[:-1], values.T, factor_epsilon=epsilon or cm.float32.epsilon)
    return str(plan)


@pytest.mark.parametrize("where", [each if each in ("sim:sm_90a", "cuda") else slow(each) for each in DEVICES])
@pytest.mark.parametrize(
    ("activations", "scheme"),
    [("q8s,block=32", "q8_0"), (BY_ROWS, BY_ROWS), ("e4m3", "e4m3,block=128x128"), slow("mxfp4", "mxfp4")],
)
def test_a_product_is_that_of_the_quantized_operand_and_a_nan_stays_in_its_row(where, activations, scheme):
    # Hopper sums fp8 in 14 bits until it promotes.
    check(open_device(where), activations, scheme, 37, 45, 300, epsilon=2**-11 if activations == "e4m3" else 0)


@pytest.mark.parametrize(
    ("where", "strategy"),
    [
        ("sim:sm_80", "auto"),
        ("cuda", "auto"),
        ("cuda", "specialized/tma/mma"),
        ("cuda", "double_buffering/cyclic/mma"),
        slow("sim:sm_90a", "specialized/tma/mma"),
        slow("sim:sm_75", "auto"),
        slow("sim:gfx942", "auto"),
    ],
)
@pytest.mark.parametrize(
    ("activations", "scheme", "prepared", "order"),
    [("q8_0", "q4_0", False, "C"), (BY_ROWS, "q4f,block=128,zero_point", True, "F")],
)
def test_four_bit_weights_reach_the_int8_unit(where, strategy, activations, scheme, prepared, order):
    text = check(
        open_device(where), activations, scheme, 40, 72, 400, prepared=prepared, order=order, strategy=strategy
    )
    assert "i8 × i8 -> i32" in text
    assert "widened in registers" in text


@pytest.mark.parametrize("where", [slow("sim:sm_90a"), "cuda"])
def test_a_users_kernel_widens_four_bit_codes_too(where):
    @cm.kernel
    def product(a, b, out):
        acc = cm.Tile.full((64, 64), 0.0)
        fetch = lambda k: (a.block((0, k), (64, 128)), b.block((0, k), (64, 128)))  # noqa: E731
        for _, left, right in cm.pipeline(range(0, a.shape[1], 128), fetch):
            acc = cm.dot(left, right.mT, acc)
        out.block((0, 0), (64, 64)).write(acc)

    device, out = open_device(where), poison((40, 60), "f32")
    (a, left), (b, right) = random_quantized((40, 300), "q8_0", device), random_quantized((60, 300), "q4_0", device)
    product.launch(a, b, out, grid=1, device=device)
    assert_product(out, left, right.T, factor_epsilon=cm.float32.epsilon)
    assert "widened in registers" in str(product.compile(a, b, out, target=device.target).report)


PAIRS = [
    ("q8_0", "q4_0"), ("q8s,block=256", "q4_k"), ("q8_0", "q6_k"), ("q8_0", "q8_0"), (BY_ROWS, BY_ROWS),
    ("q8s", "q4f,block=128,zero_point"), ("q8s,block=64", "q5_1"), ("q8s,block=96", "q2f,block=16x32"),
]  # fmt: skip
# The best that this processor has takes every pair, and each of the others two.
ON_CPUS = [
    (name, *pair) if number == 0 and at == 0 else slow(name, *pair)
    for number, name in enumerate(runnable())
    for at, pair in enumerate(PAIRS)
    if name != "neon" and (number == 0 or (at + number) % 4 == 0)
]


@pytest.mark.parametrize(("name", "activations", "scheme"), ON_CPUS)
@pytest.mark.parametrize(("strategy", "m"), [("streamed", 3), ("packed", 23)])
def test_a_cpu_multiplies_codes_as_integers(name, activations, scheme, strategy, m):
    device = CpuDevice(cm.target(name).replace(processors=3))
    text = check(device, activations, scheme, m, 75, 1300, strategy=strategy)
    assert "multiply-adds" not in text
    assert "products of" in text or "tiles of" in text


@pytest.mark.parametrize(
    ("target", "scheme", "instruction"),
    [
        slow("amx", BY_ROWS, "tdpbssd"),
        slow("neon_i8mm", BY_ROWS, "smmla"),
        slow("neon_dot", "q4_0", "sdot"),
        slow("avx2_vnni", "q4_k", "vpdpbusd"),
        slow("avx2", "q8_0", "vpmaddwd"),
    ],
)
def test_each_instruction_set_has_its_own_instruction(tmp_path, target, scheme, instruction):
    a, b = cm.Spec((64, 512), "f32"), cm.Spec((256, 512), cm.QuantScheme(scheme))
    plan = cm.plan(a, b.mT, activations=BY_ROWS, target=target)
    code = plan._sequence.specializations[-1].compile(cm.target(target))
    assert instruction in cm.codegen.assembly(code)


@pytest.mark.parametrize(
    ("activations", "shape", "weights"),
    [("q8s", (2, 3, 64), (8, 64)), ("q8s,block=2x32", (2, 3, 64), (8, 64)), ("q8_0", (3, 64), (2, 8, 64))],
)
def test_blocks_are_those_of_the_operand_as_it_was_given(activations, shape, weights):
    x, w = random(shape, "f16") * np.float16(np.arange(1, 4))[:, None], random(weights, "f16")
    got = cm.matmul(x, w.mT, activations=activations, out_dtype="f32", strategy="naive", device="sim:sm_80")
    assert_product(got, cm.quantize(x, activations).numpy(), w.mT, factor_epsilon=cm.float32.epsilon)


def test_the_result_has_the_type_that_it_would_have_without():
    w = cm.quantize(random((8, 64), "f32"), "q8_0", device="sim:sm_80")
    for dtype, shape in [("bf16", (3, 64)), ("f16", (64,)), ("f32", (0, 64))]:
        plain, quantized = (cm.matmul(random(shape, dtype), w.mT, activations=each) for each in (None, "q8_0"))
        assert (quantized.dtype, quantized.shape) == (plain.dtype, plain.shape)
    empty = np.ones((3, 0), np.float32), np.ones((0, 2), np.float32)
    assert_array_equal(cm.matmul(*empty, 2.0, activations="q8s", device="sim:sm_80"), np.full((3, 2), 2))


@pytest.mark.parametrize("where", ["sim:sm_80", "cuda"])
def test_a_repeated_call_is_not_planned_again_and_scales_do_not_linger(where, monkeypatch):
    device = open_device(where)
    w, values = random_quantized((16, 64), "q8_0", device)
    for scale in (100, 1):
        x = random((20, 64), "f32") * np.float32(scale)
        got = cm.matmul(cm.asarray(x, device=device), w.mT, activations="q8s").numpy()
        assert_product(got, cm.quantize(x, "q8s").numpy(), values.T, factor_epsilon=cm.float32.epsilon)
        monkeypatch.setattr(products, "Call", None)


@pytest.mark.parametrize("activations", ["q8_0", "e4m3"])
def test_a_graph_quantizes_what_is_there_when_it_is_replayed(activations):
    device, torch = open_device("cuda"), pytest.importorskip("torch")
    w, x = cm.quantize(random((256, 512), "f32"), activations, device=device), torch.ones(64, 512, device="cuda")
    cm.matmul(x, w.mT, activations=activations), cm.quantize(x, activations)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, quantized = cm.matmul(x, w.mT, activations=activations), cm.quantize(x, activations)
    x.copy_(torch.from_numpy(fresh := random((64, 512), "f32")))
    graph.replay()
    torch.cuda.synchronize()
    wanted = cm.quantize(fresh, activations).numpy()
    assert_array_equal(quantized.numpy(), wanted)
    assert_product(y.cpu().numpy(), wanted, w.numpy().T, factor_epsilon=2**-11)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["q8_0", "q8s,block=4x32,tensor_scale"])
def test_an_export_quantizes_at_other_sizes(tmp_path, activations):
    weights = cm.Spec((256, 512), cm.QuantScheme("q4_0"))
    cm.plan(cm.Spec((64, 512), "f32"), weights.mT, activations=activations, target="cpu").export(tmp_path)
    (encoded,) = json.loads((tmp_path / "manifest.json").read_text())["encoded"]
    x, (w, values) = random((9, 301), "f32"), random_quantized((37, 301), "q4_0")
    arrays = {name: w.mT.planes()[kind] for kind, name in encoded["planes"].items()}
    arrays |= {"a": x, "out": poison((9, 37), "f32")}
    load = functools.partial(platforms.on_cpu, tmp_path)
    got = host.run(tmp_path, {"m": 9, "n": 37, "k": 301}, arrays, {"alpha": 1}, load)["out"]
    assert_product(got, cm.quantize(x, activations).numpy(), values.T, factor_epsilon=cm.float32.epsilon)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["q8_0", "q4s"])
def test_tuning_takes_activations(activations):
    check(cm.device("cpu"), activations, "q8_0", 60, 50, 128, strategy="tuned")


@pytest.mark.parametrize("where", [each if each in ("sim:sm_90a", "cuda") else slow(each) for each in DEVICES])
@pytest.mark.parametrize(
    ("activations", "scheme", "gathers"), [slow(BY_ROWS, "q8s,block=128", False), ("q8_0", "q4_0", True)]
)
def test_experts_take_activations(where, activations, scheme, gathers):
    device, x, ends = open_device(where), random((30, 200), "f16"), np.array([7, 7, 30], np.int32)
    (w, values), picks = random_quantized((3, 40, 200), scheme, device), np.arange(30, dtype=np.int32) * 7 % 30
    rows = cm.quantize(x, activations).numpy()[picks if gathers else slice(None)]
    got = cm.grouped_matmul(x, w.mT, ends, gather=picks if gathers else None, activations=activations, out_dtype="f32")
    for group, own in ((0, slice(7)), (2, slice(7, 30))):
        assert_product(got[own], rows[own], values[group].T, factor_epsilon=cm.float16.epsilon)
    assert (
        abs(got[:7] - x[picks[:7] if gathers else slice(7)] @ values[0].T).max()
        > 4 * abs(got[:7] - rows[:7] @ values[0].T).max()
    )


@pytest.mark.slow
def test_a_recording_quantizes_what_is_there_when_it_is_replayed():
    device = open_device("vulkan")
    x, fresh = cm.asarray(random((4, 64), "f32"), device=device), random((4, 64), "f32", seed=1)
    with cm.record(device) as step:
        quantized = cm.quantize(x, "q8_0")
    x[...] = fresh
    step.replay()
    assert_array_equal(quantized.numpy(), cm.quantize(fresh, "q8_0").numpy())


ONES = np.ones((2, 4, 32), np.float32)


@pytest.mark.parametrize(
    ("a", "activations", "message"),
    [
        (ONES.astype(np.int8), "q8s", "f16, bf16 or f32, not i8"),
        (ONES.astype(np.float64), "q8s", "not f64"),
        (cm.quantize(ONES, "q8s"), "q8s", "already"),
        (ONES, "q4_k", "cannot make q4_k"),
        (ONES, "q8s,block=2x2x2", "within one matrix"),
        (ONES, "int8", "choose from"),
        (ONES, True, "starts with a name"),
    ],
)
def test_what_cannot_be_quantized_is_refused(a, activations, message):
    with pytest.raises(cm.CoopmatError, match=message):
        cm.matmul(a, ONES.mT, activations=activations)


@pytest.mark.parametrize("name", ["sim:sm_80", "sim:sm_90a", "cuda"])
def test_fp8_with_square_blocks_of_scales_uses_a_matrix_unit(name):
    device, generator = open_device(name), np.random.default_rng(0)
    x = generator.normal(0.2, 1, (70, 384)) * np.exp(generator.normal(0, 2, (70, 3))).repeat(128, 1)
    w = generator.normal(0.2, 1, (200, 384)) * np.kron([[1, 30, 0.1], [7, 0.5, 2]], np.ones((128, 128)))[:200]
    x, w = cm.quantize(x, "e4m3,block=128", device=device), cm.quantize(w, "e4m3,block=128x128", device=device)
    plan = cm.plan(x, w.mT, strategy="specialized/tma/wgmma" if device.target.has(cm.Feature.WGMMA) else "auto")
    assert "mma" in plan.strategy.tile
    a, b = x.numpy().astype(np.float64), w.numpy().astype(np.float64).T
    # Hopper's fp8 sums keep 14 bits.
    assert np.all(abs(plan(x, w.mT).numpy() - a @ b) <= 2**-11 * (abs(a) @ abs(b)))


@pytest.mark.parametrize(
    "name",
    [each if "prefetching" in each else slow(each) for each in STAGED_LOOPS],
)
@pytest.mark.parametrize("where", ["sim:sm_90a", "cuda"])
def test_every_loop_gives_each_step_its_own_scales(where, name):
    """The block is whole and K is not, so a loop may take the last steps apart from the others."""
    device = open_device(where)
    if name.endswith("wgmma") and not device.target.has(cm.Feature.WGMMA):
        pytest.skip("needs a real GPU with wgmma")
    (x, a), (w, b) = (random_quantized((64, 420), f"q8s,block={each}", device) for each in (64, 128))
    result = cm.matmul(x, w.mT, strategy=cm.Strategy(name, block=(64, 64, 64)), out_dtype="f32")
    assert_product(result, a, b.T, factor_epsilon=cm.float32.epsilon)


@pytest.mark.parametrize("strategy", ["double_buffering/cyclic/mma", "prefetching/strided/mma", None])
@pytest.mark.parametrize("left", ["e4m3,block=128", "e4m3"])
def test_fp8_may_reach_its_stage_widened_where_no_unit_takes_it(left, strategy):
    """With no strategy, it is a user's kernel."""
    device, out = open_device("sim:sm_80"), poison((40, 70), "f32")
    x, a = random_quantized((40, 300), left, device) if "block" in left else (random((40, 300), left),) * 2
    w, b = random_quantized((70, 300), "e4m3,block=128x128", device)
    if strategy:
        cm.matmul(x, w.mT, out=out, strategy=strategy)
    else:
        tile_kernels.linear.launch(x, w, np.zeros(70, "f4"), out, (64, 64, 128), grid=1, device=device)
    finish = (lambda sums: sums) if strategy else functools.partial(np.maximum, 0)
    assert_product(out, a, b.T, factor_epsilon=cm.float32.epsilon, finish=finish)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_fp8_code_is_widened_exactly_where_no_unit_takes_them(format):
    device, dtype = open_device("sim:sm_80"), cm.dtypes.as_dtype(format).numpy
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    rows = np.zeros((256, 128), np.float32)
    rows[np.arange(256), np.arange(256) % 128] = values
    ones = cm.quantize(np.ones((16, 128), np.float32), f"{format},block=128,scale=ue8m0", device=device)
    got = cm.matmul(
        rows.astype(dtype), ones.mT, out_dtype="f32", device=device, strategy="multistage/async_strided/mma"
    )
    np.testing.assert_array_equal(got, values[:, None].repeat(16, 1))


@pytest.mark.parametrize(
    ("target", "scheme", "chosen"),
    [("cpu", "q4_0", "q8_0"), ("cpu", "q6_k", "q8s,block=256"), ("cpu", "mxfp4", None), ("sm_90a", "q4_0", None)],
)
def test_auto_rounds_only_where_that_gains(target, scheme, chosen):
    a, b = cm.Spec((3, 256), "f32"), random_quantized((8, 256), scheme)[0].mT
    assert str(cm.plan(a, b, activations="auto", target=target)) == str(
        cm.plan(a, b, activations=chosen, target=target)
    )
    assert "quantize" not in str(cm.plan(a, cm.Spec((256, 8), "f32"), activations="auto", target=target))
