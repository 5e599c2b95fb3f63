"""What the writer emits, also for hardware that is not here. Every module passes spirv-val."""

import re
import subprocess

import pytest
from conformance.test_atomics import histogram, last_one_adds_up
from support import require_program

import coopmat as cm
from coopmat.codegen import spirv
from coopmat.ir.passes import without_checks
from coopmat.targets import vulkan

GENERIC = cm.target("vulkan")
CONFIGURATIONS = (
    cm.MmaConfig("cmma", 16, 16, 16, cm.bfloat16, cm.bfloat16, cm.float32),
    cm.MmaConfig("cmma", 16, 8, 8, cm.float16, cm.float16, cm.float16),
    cm.MmaConfig("cmma", 16, 8, 32, cm.uint8, cm.uint8, cm.uint32),
    cm.MmaConfig("cmma", 16, 16, 16, cm.uint8, cm.int8, cm.int32),
    cm.MmaConfig("cmma", 16, 16, 16, cm.int8, cm.int8, cm.int32, saturating=True),
)
DESKTOP = vulkan.with_features(
    GENERIC.replace(max_shared_bytes=49152, registers=255, hardware_mma=GENERIC.hardware_mma + CONFIGURATIONS),
    GENERIC.extensions
    | {"shaderBFloat16Type", "shaderBFloat16CooperativeMatrix", "workgroupMemoryExplicitLayout"}
    | {"workgroupMemoryExplicitLayout8BitAccess", "workgroupMemoryExplicitLayout16BitAccess"}
    | {"shaderSubgroupUniformControlFlow", "shaderDenormPreserveFloat16"},
)


def listing(binary):
    """The module as text, once it is known to be valid."""
    checked = subprocess.run(
        [require_program("spirv-val"), "--target-env", "vulkan1.3", "-"], input=binary, capture_output=True
    )
    assert checked.returncode == 0, checked.stderr.decode()
    return subprocess.check_output([require_program("spirv-dis"), "-"], input=binary).decode()


def test_the_validator_rejects_a_damaged_module():
    binary = copy_rows.compile(*[cm.Spec((8, 64), cm.float16)] * 2, target=GENERIC).binary
    with pytest.raises(AssertionError, match="OpFunctionEnd"):
        listing(binary[:-4])


@cm.kernel
def multiply(a, b, out, scale, mma):
    left = mma.a.load(a, 0, 0, checked=False) * scale.astype(mma.a_dtype)
    acc = cm.mul_add(left, mma.b.load(b, 0, 0, checked=False), mma.acc.fill(scale))
    cm.mul_add(mma.a.fill(scale), mma.b.fill(2), acc).store(out, 0, 0, checked=False)


@pytest.mark.parametrize("mma", CONFIGURATIONS, ids=str)
def test_a_product_states_its_signs_and_saturation(mma):
    specs = [cm.Spec((32, 32), dtype) for dtype in (mma.a_dtype, mma.b_dtype, mma.acc_dtype)]
    compiled = multiply.compile(*specs, 3, mma, target=DESKTOP)
    text, details = listing(compiled.binary), compiled.metadata["details"]
    expected = {
        "MatrixASigned": mma.a_dtype.is_signed,
        "MatrixBSigned": mma.b_dtype.is_signed,
        "MatrixCSigned": mma.acc_dtype.is_signed,
        "MatrixResultSigned": mma.acc_dtype.is_signed,
        "SaturatingAccumulation": mma.saturating,
    }
    products = re.findall("OpCooperativeMatrixMulAddKHR.*", text)
    assert [{flag: flag in product for flag in expected} for product in products] == [expected] * 2
    assert "OpCooperativeMatrixLengthKHR" in text
    assert details["required_subgroup_size"] == 32
    assert "VK_KHR_cooperative_matrix" in details["vulkan_extensions"]
    assert ("VK_KHR_shader_bfloat16" in details["vulkan_extensions"]) == (mma.a_dtype is cm.bfloat16)


@cm.kernel
def copy_rows(source, destination):
    lanes, thread = 16 // source.dtype.itemsize, cm.local_id(0)
    tile = cm.shared((32, 2 * lanes), source.dtype)
    held = source.load((0, thread * lanes), lanes, checked=False)
    for row in range(source.shape[0]):
        tile.store((thread, 0), held)
        held = source.load((row, thread * lanes), lanes, checked=False)
        cm.barrier()
    destination.store((0, thread * lanes), tile.load((31 - thread, 0), lanes), checked=False)


@pytest.mark.parametrize("dtype", [cm.float8_e4m3, cm.bfloat16, cm.float16, cm.float32], ids=str)
def test_sixteen_bytes_move_in_one_access_and_are_not_unpacked(dtype):
    compiled = copy_rows.compile(*[cm.Spec((8, 512), dtype)] * 2, target=DESKTOP)
    text = listing(compiled.binary)
    pointers = re.findall(r"OpAccessChain %_ptr_(?:StorageBuffer|Workgroup)_(\w+)", text)
    assert pointers == ["v4float" if dtype is cm.float32 else "v4uint"] * 5
    assert not re.search("OpBitFieldInsert|OpShiftRightLogical|OpUConvert|OpFConvert", text)
    assert not {"shaderInt8", "shaderInt16", "shaderFloat16"} & {*compiled.metadata["details"]["vulkan_features"]}


@pytest.mark.parametrize("dtype", [cm.float16, cm.bfloat16], ids=str)
def test_the_librarys_kernel_keeps_its_stages_as_uvec4_and_its_loads_in_flight(dtype):
    plan = cm.plan(*[cm.Spec((4096, 4096), dtype)] * 2, target=DESKTOP)
    kernel = without_checks(plan._sequence.specializations[0].trace(DESKTOP))
    text = listing(spirv.generate(kernel, overlapping=()).binary)
    pointers = dict(re.findall(r"(%\d+) = OpAccessChain %_ptr_(\w+)", text))
    loaded = {pointers[each] for each in re.findall(r"OpCooperativeMatrixLoadKHR \S+ (%\d+)", text)}
    assert loaded == {"Workgroup_v4uint"}
    assert "DontUnroll" in text
    shared_only = 0x108
    assert set(re.findall(r"OpControlBarrier %uint_2 %uint_2 %uint_(\d+)", text)) == {str(shared_only)}


@cm.kernel
def reverse_twice(data, out):
    thread = cm.local_id(0)
    cm.barrier()
    data[thread] = thread
    cm.barrier()
    out[thread] = data[31 - thread]
    cm.barrier()


def test_only_a_barrier_between_global_accesses_orders_them():
    text = listing(reverse_twice.compile(*[cm.Spec((32,), cm.int32)] * 2, target=GENERIC).binary)
    uniform_memory = 0x40
    semantics = [int(each) for each in re.findall(r"OpControlBarrier \S+ \S+ %uint_(\d+)", text)]
    assert [bool(each & uniform_memory) for each in semantics] == [False, True, False]
    assert text.count("NonPrivatePointer") == 3
    assert text.count("Aliased") == 2, "exported code must allow for arguments that overlap"


@cm.kernel
def total(data):
    data[0] = cm.subgroup_sum(data[cm.lane_id()])


def test_a_missing_feature_is_named_with_the_line_that_needs_it():
    target = vulkan.with_features(GENERIC, GENERIC.extensions - {"subgroupArithmetic"})
    with pytest.raises(cm.UnavailableError, match=r"(?s)subgroupArithmetic.*cm\.subgroup_sum"):
        total.compile(cm.Spec((32,), cm.int32), target=target)


@pytest.mark.parametrize("target", [GENERIC, DESKTOP], ids=["generic", "desktop"])
def test_atomics_on_halves_and_with_an_order_are_valid(target):
    halves, counts = cm.Spec((2, 8), "bf16"), cm.Spec((4, 64), "i32")
    for in_shared in (False, True):
        listing(histogram.compile(cm.Spec(8, "bf16"), halves, cm.Spec(8, "bf16"), in_shared, target=target).binary)
    text = listing(last_one_adds_up.compile(counts, counts, *[cm.Spec(64, "i32")] * 2, target=target).binary)
    assert text.count("OpMemoryBarrier %uint_5") == 2 and "MakePointerVisible|NonPrivatePointer %uint_5" in text
