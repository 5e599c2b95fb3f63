"""Quantized weights that reach a stage as codes, with their other planes, on the units that decode many rows."""

import itertools

import numpy as np
import pytest
from products import assert_product, random
from quant.test_products import HOPPER, WGMMA, check, open_hopper
from quantized import SCHEMES, random_quantized
from support import open_device

import coopmat as cm
from coopmat.bench import tile_kernels
from coopmat.bench.weights import RandomWeights
from coopmat.ir import ops

AMPERE, RING = ["sim:sm_80", "cuda"], "multistage/async_strided/mma"
# One plane of scales; zero points too; two levels of factors; high bits; a constant scale; one scale for many rows.
STAGED = ["q4s,block=128,scale=bf16", "q4f,block=64,scale=f16,zero_point", "q4_k", "q6_k", "mxfp4", SCHEMES[6]]


@pytest.mark.parametrize("scheme", STAGED)
@pytest.mark.parametrize("where", AMPERE)
def test_mma_decodes_behind_background_copies(where, scheme):
    device, number = open_device(where), STAGED.index(scheme)
    (weights, values), x = random_quantized((70, 600), scheme, device), random((50, 600), ("bf16", "f16")[number % 2])
    strategy = cm.Strategy(RING, block=(64, 48, 128), subgroup_tile=(32, 48), stages=2 + number // 2 % 2)
    weights = cm.prepare(weights) if number % 3 else weights
    check(device, x, weights.mT, x, values.T.astype(x.dtype), strategy=strategy)


@pytest.mark.parametrize("scheme", ["q4f,block=128,scale=f16,zero_point", "q4_k"])
@pytest.mark.parametrize("where", HOPPER)
def test_scales_that_serve_several_steps_stay_in_their_stage(where, scheme):
    """Splits begin within a run of scales, and the rows of the last block of vectors come in pieces."""
    device = open_hopper(where)
    (weights, values), x = random_quantized((70, 4608), scheme, device), random((120, 4608), "bf16")
    strategy = cm.Strategy(WGMMA, block=(64, 96, 128), splits=3, stages=2)
    check(device, x, cm.prepare(weights).mT, x, values.T.astype(x.dtype), strategy=strategy)


@cm.kernel
def _by_steps(x, w, out, steps: cm.Const[range], place: cm.Const):
    for top in range(0, w.shape[0], 64):
        acc = cm.Tile.full((64, 16), 0.0)
        fetch = lambda k, top=top: (w.block((top, place(k)), (64, 128)), x.block((0, place(k)), (16, 128)))  # noqa: E731
        for _, a, b in cm.pipeline(steps, fetch, stages=2):
            acc = cm.dot(a, b.mT, acc)
        out.block((top, 0), (64, 16)).write(acc)


@pytest.mark.parametrize(
    ("steps", "place"),
    [
        (range(896, 3200, 128), lambda k: k),
        (range(128, 3200, 384), lambda k: k),
        (range(25), lambda k: k * 7 % 25 * 128),
    ],
)
@pytest.mark.parametrize("where", HOPPER)
def test_a_users_steps_find_their_scales_in_any_order(where, steps, place):
    device = open_hopper(where)
    (weights, values), x = random_quantized((128, 3200), STAGED[0], device), random((16, 3200), "bf16")
    out, columns = np.zeros((128, 16), "f4"), [place(k) + each for k in steps for each in range(128)]
    assert "as codes" in str(_by_steps.compile(x, weights, out, steps, place, target=device.target).report.notes)
    _by_steps.launch(x, weights, out, steps, place, grid=1, device=device)
    assert_product(out, values[:, columns].astype(x.dtype), x[:, columns].T)


def test_a_few_vectors_leave_no_subgroup_to_only_load():
    weights, x = random_quantized((70, 600), "q4_0")[0], random((16, 600), "bf16")
    with pytest.raises(cm.InvalidConfigError, match="all its threads multiply"):
        cm.plan(x, weights.mT, target="sm_80", strategy=cm.Strategy(RING, loaders=2))


@pytest.mark.parametrize(
    ("where", "scheme", "m", "dtype", "prepared", "strategy"),
    [
        (where, *each)
        for where in HOPPER
        for each in [
            ("nf4", 1, "bf16", True, "matvec/mma"),
            ("nf4", 3, "f16", False, "matvec/mma"),
            ("iq4_xs", 2, "bf16", True, "matvec/mma"),
            ("iq4_nl", 13, "f16", True, "specialized/tma/mma"),
            ("nf4", 13, "bf16", False, RING),
        ]
    ],
)
def test_listed_codes_are_looked_up_in_pairs(where, scheme, m, dtype, prepared, strategy):
    device, weights, x = open_hopper(where), RandomWeights(scheme, 37, 768).array, random((m, 768), dtype)
    values, weights = weights.numpy(), cm.asarray(weights, device=device)
    weights = cm.prepare(weights) if prepared else weights
    assert "looked up in pairs" in str(cm.plan(x, weights.mT, strategy=strategy))
    check(device, x, weights.mT, x, values.T, rounded=dtype if scheme == "nf4" else None, strategy=strategy)


@pytest.mark.parametrize(("m", "prepared"), [(13, True), (40, True), (13, False)])
def test_only_prepared_weights_are_loaded_before_the_previous_launch_has_ended(m, prepared):
    weights = random_quantized((256, 1024), STAGED[0], open_device("sim:sm_90a"))[0]
    plan = cm.plan(random((m, 1024), "bf16"), (cm.prepare(weights) if prepared else weights).mT)
    operations = plan._sequence.specializations[0].trace(cm.target("sm_90a")).operations
    steps = [each for each in operations if isinstance(each, ops.TensorLoad | ops.LaunchOrder)]
    early = list(itertools.takewhile(lambda each: isinstance(each, ops.TensorLoad), steps))
    assert {each.map.buffer.settled for each in early} == ({True} if prepared else set())


@pytest.mark.parametrize("scheme", STAGED[:4])
@pytest.mark.parametrize("where", HOPPER)
def test_wgmma_takes_weights_that_are_packed_across_k(where, scheme):
    """As in a layer's backward pass. They need no dense copy."""
    device = open_hopper(where)
    (weights, values), gradient = random_quantized((200, 256), scheme, device), random((24, 200), "bf16")
    weights = cm.prepare(weights) if STAGED.index(scheme) % 2 else weights
    assert "copy" not in str(cm.plan(gradient, weights, strategy=WGMMA))
    check(device, gradient, weights, gradient, values.astype(gradient.dtype), strategy=WGMMA)


@pytest.mark.parametrize("where", ["sim:sm_80", *HOPPER])
def test_a_users_kernel_stages_codes_and_scales(where):
    device = open_device(where)
    (weights, values), x = random_quantized((100, 512), "q4_0", device), random((20, 512), "f16")
    out, bias, block = np.zeros((20, 100), "f4"), np.zeros(100, "f4"), (32, 128, 128)
    notes = "\n".join(tile_kernels.linear.compile(x, weights, bias, out, block, target=device.target).report.notes)
    assert "as codes" in notes
    tile_kernels.linear.launch(x, weights, bias, out, block, grid=1, device=device)
    assert_product(out, x, values.T.astype("f2"), finish=lambda sums: np.maximum(sums, 0))


@pytest.mark.parametrize("scheme", ["q4f,block=64,scale=f16,zero_point", "q6_k"])
@pytest.mark.parametrize("where", HOPPER)
def test_a_dense_copy_has_each_weight_rounded_once(where, scheme):
    device = open_device(where)
    weights, values = random_quantized((2, 19, 600), scheme, device)
    for source, expected in (weights, values), (cm.prepare(weights).mT, values.mT):
        np.testing.assert_array_equal(np.asarray(cm.dequantize(source, "f16")), expected.astype("f2"))


def open_without_bf16_casts(where):
    if where == "simulated":
        return cm.simulator(cm.target("sm_80").replace(conversions=frozenset([cm.float16]), _narrow_fma=frozenset()))
    device = open_device(where)
    if not any(each.a_dtype is cm.bfloat16 for each in device.target.hardware_mma):
        pytest.skip("needs a real GPU whose matrix unit takes bf16")
    return device


def staged_in_bf16(device, weights):
    """Its product with the identity. The block is whole and K is not, so both of the loops take part."""
    strategy = cm.Strategy("prefetching/strided/cmma", block=(32, 32, 32))
    identity = np.eye(weights.shape[1], dtype=cm.bfloat16.numpy)
    return np.asarray(cm.matmul(identity, weights.mT, strategy=strategy, out_dtype="f32", device=device)).T


@pytest.mark.parametrize("scheme", STAGED)
@pytest.mark.parametrize("where", ["simulated", "vulkan"])
def test_weights_are_rounded_once_where_no_instruction_casts_to_bf16(where, scheme):
    device = open_without_bf16_casts(where)
    weights, values = random_quantized((32, 170), scheme, device)
    np.testing.assert_array_equal(staged_in_bf16(device, weights), values.astype(cm.bfloat16.numpy).astype("f4"))


@pytest.mark.parametrize("where", ["simulated", "vulkan"])
def test_huge_weights_and_a_scale_of_nan_survive_that_rounding(where):
    device, dense = open_without_bf16_casts(where), random((32, 170), "f32")
    dense[1] *= 2.0**124
    expected = cm.quantize(dense, "q4s,block=32").numpy().astype(cm.bfloat16.numpy).astype("f4")
    dense[2, 40] = expected[2] = np.nan
    resident = cm.asarray(dense, device=device)
    with cm.record(device) as recording:  # under which a block that has a NaN gets it as its scale
        weights = cm.quantize(resident, "q4s,block=32")
    recording.replay()
    np.testing.assert_array_equal(staged_in_bf16(device, weights), expected)
