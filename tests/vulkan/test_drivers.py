"""Targets for GPUs that are not here, from what their drivers report."""

import json
import re
import subprocess

import numpy as np
import pytest
from products import assert_product, random
from support import require_program

import coopmat as cm
from coopmat.runtime.vulkan import adapter
from coopmat.runtime.vulkan import structures as vk
from coopmat.targets import families

F16, F32, I8, I32, U8, U32 = 0, 1, 3, 5, 7, 9
FEATURES = {"cooperativeMatrix", "shaderFloat16", "shaderInt8", "shaderInt16", "vulkanMemoryModel"}
DESKTOP = {
    "deviceType": 2, "deviceID": 0, "deviceName": b"A GPU\0", "supportedOperations": 0xFF, "subgroupSize": 32,
    "minSubgroupSize": 32, "maxSubgroupSize": 32, "requiredSubgroupSizeStages": 0x20,
    "maxComputeWorkgroupSubgroups": 64, "maxComputeWorkGroupInvocations": 1024, "maxComputeWorkGroupSize": (1024,) * 3,
    "maxComputeWorkGroupCount": (65535,) * 3, "maxComputeSharedMemorySize": 32768, "maxPushConstantsSize": 256,
    "maxStorageBufferRange": 2**32 - 1, "maxMemoryAllocationSize": 2**32, "denormBehaviorIndependence": 1,
    "roundingModeIndependence": 1, "SignedZeroInfNanPreserve": (1, 1, 1), "DenormPreserve": (1, 1, 1),
    "RoundingModeRTE": (1, 1, 1), "integerDotProduct4x8BitPackedMixedSignednessAccelerated": 0,
}  # fmt: skip
RADV = DESKTOP | {"vendorID": families.AMD, "driverID": 3, "subgroupSize": 64, "maxSubgroupSize": 64}
ARC = DESKTOP | {"vendorID": families.INTEL, "driverID": 6, "deviceID": 0xE20B, "minSubgroupSize": 16}
MOLTENVK = DESKTOP | {
    "vendorID": families.APPLE, "driverID": 14, "deviceType": 1, "deviceName": b"Apple M2 Max\0",
    "roundingModeIndependence": 2, "RoundingModeRTE": (1, 1, 0), "DenormPreserve": (0, 0, 0),
    "SignedZeroInfNanPreserve": (1, 1, 0),
}  # fmt: skip


def matrices(*types, rows=16):
    return [
        vk.CooperativeMatrixProperties(MSize=rows, NSize=16, KSize=16, AType=a, BType=b, CType=c, ResultType=c, scope=3)
        for a, b, c in types
    ]


def test_signed_bytes_get_a_signed_sum_whichever_the_driver_lists_first():
    listed = [(a, b, c) for a in (U8, I8) for b in (U8, I8) for c in (U32, I32)]
    target = adapter.describe("vulkan:0", RADV, FEATURES, matrices(*listed))
    for types in [("i8", "i8"), ("u8", "i8"), ("i8", "u8")]:
        assert (target.find_mma(*types).acc_dtype, target.find_mma(*types).emulated) == (cm.int32, False)
    assert target.find_mma("u8").acc_dtype is target.find_mma("i8", acc="u32").acc_dtype is cm.uint32
    with pytest.warns(UserWarning, match="plain arithmetic"):
        found = adapter.describe("vulkan:0", RADV, FEATURES, matrices((I8, I8, U32))).find_mma("i8")
    assert found.acc_dtype is cm.int32


def test_amds_own_driver_is_believed_only_about_gpus_with_a_matrix_unit():
    own = RADV | {"driverID": 1}
    assert not adapter.has_matrix_unit(own, ())
    assert adapter.has_matrix_unit(own | {"integerDotProduct4x8BitPackedMixedSignednessAccelerated": 1}, ())
    assert adapter.has_matrix_unit(own, {"VK_EXT_shader_float8"}) and adapter.has_matrix_unit(RADV, ())


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (RADV | {"activeComputeUnitCount": 96}, (64, 256, 96)),
        (ARC, (16, 128, 20)),
        (ARC | {"deviceID": 0x56A0, "minSubgroupSize": 8}, (8, 128, 32)),
        (ARC | {"deviceID": 1, "deviceType": 1, "requiredSubgroupSizeStages": 0}, (32, 64, 8)),
        (MOLTENVK, (32, 128, 24)),
    ],
)
def test_subgroups_registers_and_processors(properties, expected):
    target = adapter.describe("vulkan:0", properties, FEATURES, [])
    assert (target.subgroup_size, target.registers, target.processors) == expected


@pytest.fixture(params=["arc", "gfx1100"])
def short_of_registers(request):
    """Simulators of GPUs for which the planner shrinks its blocks."""
    features = FEATURES | {"storageBuffer16BitAccess"}
    arc = adapter.describe("arc", ARC, features, matrices((F16, F16, F32), rows=8))
    return cm.simulator(arc.replace(processors=1) if request.param == "arc" else request.param)


@pytest.mark.slow
def test_plans_for_few_registers_are_right(short_of_registers):
    device, weights = short_of_registers, cm.quantize(random((150, 192), "f32"), "q4_0", device="cpu")
    for rows in (2, 8, 70):
        x, dense = random((rows, 192), "f16"), random((191, 149), "f16")
        for b in (weights, cm.prepare(weights, device=device)):
            result = cm.matmul(x, b.mT, out_dtype="f32", device=device)
            assert_product(result, x, weights.numpy().T, factor_epsilon=cm.float16.epsilon)
        assert_product(cm.matmul(x[:, 1:], dense, device=device), x[:, 1:], dense)
    for queries, width in [(1, 128), (70, 128), (70, 64)]:
        q, k, v = (random((1, 1, count, width), "f16", seed) for seed, count in enumerate((queries, 75, 75)))
        scores = np.exp(q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / np.sqrt(width))
        expected = scores / scores.sum(3, keepdims=True) @ v.astype("f8")
        np.testing.assert_allclose(cm.attention(q, k, v, device=device), expected, atol=4 * cm.float16.epsilon)


def test_auto_passes_over_a_block_that_would_spill_and_a_named_one_is_kept():
    arc, a = adapter.describe("arc", ARC, FEATURES, matrices((F16, F16, F32), rows=8)), cm.Spec((4096, 4096), "f16")
    assert np.prod(cm.plan(a, a.mT, target=arc).strategy.subgroup_tile) <= 512
    named = cm.Strategy("prefetching/strided/cmma", subgroup_tile=(32, 32))
    assert cm.plan(a, a.mT, target=arc, strategy=named).strategy.subgroup_tile == (32, 32)


def test_moltenvk_converts_f16_natively_though_it_has_no_f64():
    assert cm.float16 in adapter.describe("vulkan:0", MOLTENVK, FEATURES, []).conversions


def unoptimized_calls(tmp_path, rows, b, target):
    """In what SPIRV-Cross makes of a product, as MoltenVK would have it do."""
    manifest = cm.plan(cm.Spec((rows, 1024), "f16"), b, target=target).export(tmp_path)
    calls = 0
    for launch in json.loads(manifest.read_bytes())["launches"]:
        command = [require_program("spirv-cross"), "--msl", "--msl-version", "30000", tmp_path / launch["binary"]]
        text = subprocess.check_output(command, text=True)
        for name in re.findall(r"\[\[clang::optnone\]\] \S+ (\w+)", text):
            calls += text.partition("kernel void")[2].count(f"{name}(")
    return calls


def test_moltenvk_is_given_no_operation_that_it_would_leave_unoptimized(tmp_path):
    features = FEATURES - {"cooperativeMatrix"} | {"storageBuffer16BitAccess"}
    apple, other = (adapter.describe("vulkan:0", each, features, []) for each in (MOLTENVK, ARC))
    quantized = cm.quantize(np.ones((512, 1024), np.float32), "q4_0", device="cpu").mT
    for rows, b in [(1, quantized), (512, quantized), (1, cm.Spec((512, 1024), "f16").mT)]:
        assert unoptimized_calls(tmp_path, rows, b, apple) == 0
    assert unoptimized_calls(tmp_path, 1, quantized, other) > 0
