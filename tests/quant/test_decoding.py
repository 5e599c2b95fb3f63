"""The kernels' reader, the reference decoder and the tests' own arithmetic agree, bit for bit."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from products import assert_product, random
from quantized import FLOATS, SCHEMES, on_devices, random_quantized
from support import open_device

import coopmat as cm


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_decodes_exactly(device, scheme):
    weights, wanted = random_quantized((19, 291), scheme, device)
    assert_array_equal(weights.numpy(), wanted)
    assert_array_equal(cm.dequantize(weights).numpy(), wanted)


@pytest.mark.parametrize("value", FLOATS)
def test_every_finite_float_code_decodes(device, value):
    codes = np.arange(16 if value == "e2m1" else 256, dtype=np.uint8).view(FLOATS[value])
    codes = codes[np.isfinite(codes)]
    decoded = cm.dequantize(cm.QuantArray.from_parts(codes, 1.0, value, device=device)).numpy()
    assert_array_equal(decoded, codes.astype(np.float32))


def test_every_power_of_two_scale_decodes():
    exponents = np.arange(255, dtype=np.uint8)
    weights = cm.QuantArray.from_parts(np.ones(255, np.int8), exponents, "q4s,block=1,scale=ue8m0")
    assert_array_equal(cm.dequantize(weights).numpy(), np.ldexp(1.0, np.arange(255) - 127))


@pytest.mark.parametrize("scheme", ["q4s,block=32", "q2f,block=16x32,scale=f16", "q5_k", "q8f,block=8x1"])
def test_transposing_moves_nothing_and_contiguous_repacks(device, scheme):
    weights, wanted = random_quantized((2, 37, 270), scheme, device)
    assert weights.mT._tensor.memory is weights._tensor.memory
    assert_array_equal(cm.dequantize(weights.mT).numpy(), wanted.mT)
    repacked = cm.contiguous(weights.mT)
    assert (repacked.scheme, repacked._tensor.encoding.axis) == (weights.mT.scheme, 2)
    assert_array_equal(repacked.numpy(), wanted.mT)
    assert cm.contiguous(repacked) is repacked


@pytest.mark.parametrize(
    ("where", "scheme"), on_devices(["q4s,block=128", "q2s,block=32", "q6_k", "q5_1", "mxfp4", "q4f,block=32x1"])
)
def test_a_prepared_array_has_the_same_weights_everywhere(where, scheme):
    device = open_device(where)
    weights, wanted = random_quantized((35, 300), scheme)
    prepared = cm.prepare(weights, device="sim:sm_90a")
    assert prepared._tensor.encoding.order
    moved = cm.asarray(prepared, device=device)
    assert_array_equal(cm.dequantize(moved).numpy(), wanted)
    assert_array_equal(moved.parts().codes, weights.parts().codes)


@pytest.mark.parametrize(("block", "axis"), [("32", 1), ("32x1", 0), ("allx1", 0), ("256x128", 1), ("allx16", 1)])
def test_prepare_packs_another_axis_only_if_blocks_are_short_along_this_one(block, axis):
    weights, _ = random_quantized((4, 8), f"q4s,block={block}")
    assert cm.prepare(weights)._tensor.encoding.axis == axis


@pytest.mark.parametrize(
    "key",
    [
        (1,), (slice(None), slice(4, 8)), (..., slice(32, 96)), (..., slice(64, None)), (slice(0, 3, 2), slice(8, 9)),
        (None, 2, slice(0, 4)), (slice(0, 0),), (..., slice(0, 0)), (-1, -1),
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("where", ["cpu", "sim:sm_90a"])
def test_slices_between_blocks_work(key, where):
    weights, wanted = random_quantized((3, 9, 100), "q4f,block=4x32,zero_point")
    taken = cm.prepare(weights, device=where)[key]
    assert_array_equal(taken.numpy(), wanted[key])
    assert_array_equal(cm.dequantize(cm.asarray(taken, device="cpu")).numpy(), wanted[key])


def test_one_scale_lets_any_column_be_taken():
    weights, wanted = random_quantized((5, 11), "q2f")
    for key in [(..., 3), (slice(1, 4), slice(3, 10))]:
        assert_array_equal(cm.dequantize(weights[key]).numpy(), wanted[key])


@pytest.mark.parametrize(
    "key", [(slice(1, 4),), (2,), (..., slice(0, 33)), (..., slice(0, 64, 2)), (slice(None, None, -1),)]
)
def test_a_cut_through_a_block_raises(key):
    with pytest.raises(ValueError, match=r"cut through a block|a step"):
        random_quantized((8, 64), "q4s,block=4x32")[0][key]


def test_a_gguf_type_keeps_the_axis_of_its_blocks():
    weights, wanted = random_quantized((5, 33), "q4_1")
    assert_array_equal(weights[:, 32:].numpy(), wanted[:, 32:])
    with pytest.raises(ValueError, match="cut through a block"):
        weights[:, 32]


def test_a_slice_takes_only_its_own_weights_to_a_device(device):
    weights, wanted = random_quantized((64, 256), "q4s,block=32")
    moved = cm.asarray(weights[8:24:2], device=device)
    assert_array_equal(cm.dequantize(moved).numpy(), wanted[8:24:2])
    assert moved._tensor.memory is weights._tensor.memory or moved._tensor.memory.nbytes == 8 * 128


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("packed", [False, True])
def test_parts_is_the_inverse_of_from_parts(scheme, packed):
    weights, wanted = random_quantized((5, 77), scheme)
    for array, values in ((weights, wanted), (weights.mT, wanted.T)):
        again = cm.QuantArray.from_parts(*array.parts(packed=packed), shape=array.shape if packed else None)
        assert again.scheme == array.scheme
        assert_array_equal(again.numpy(), values)


def test_copies_and_pickles_keep_the_weights():
    weights, wanted = random_quantized((5, 77), "nvfp4")
    restored = pickle.loads(pickle.dumps(weights.mT))
    assert_array_equal(restored.numpy(), wanted.T)
    assert restored._tensor.encoding == weights.mT._tensor.encoding  # so it is still packed along K
    assert_array_equal(copy.deepcopy(weights).numpy(), wanted)


@cm.kernel
def gemm(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig):
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    acc = mma.acc.fill(0)
    for k in range(0, a.shape[1], mma.k):
        acc = cm.mul_add(mma.a.load(a, row, k), mma.b.load(b, k, column), acc)
    acc.store(out, row, column)


def test_a_users_kernel_reads_quantized_weights_as_it_reads_any(device):
    weights, wanted = random_quantized((20, 70), "q4f,block=32,scale=f16,zero_point")
    a, out, mma = random((18, 70), "f16"), np.empty((18, 20), np.float32), device.target.find_mma("f16")
    gemm.launch(a, weights.mT, out, mma, grid=(cm.cdiv(18, mma.m), cm.cdiv(20, mma.n)), device=device)
    assert_product(out, a, wanted.T.astype(np.float16))


def test_slices_and_vector_loads_in_a_kernel_decode(device):
    @cm.kernel
    def read(weights: cm.View, out: cm.View, start: int):
        row = weights[1, 2:]
        for number, at in enumerate([(0, 0), (1, 32), (1, start), (2, 64)]):
            out.store((number, 0), row.load(at, 8))
        out.store((4, 0), row.load((0, 5), 8, axis=0))

    weights, wanted = random_quantized((2, 5, 69), "q4s,block=2x4,scale=bf16")
    out, padded = np.empty((5, 8), np.float32), np.pad(wanted[1, 2:], 8)[8:, 8:]
    read.launch(weights, out, 3, grid=1, workgroup=1, device=device)
    assert_array_equal(out, [padded[0, :8], padded[1, 32:40], padded[1, 3:11], padded[2, 64:72], padded[:8, 5]])


def test_a_kernel_cannot_write_quantized_weights():
    @cm.kernel
    def write(weights: cm.View):
        weights[0, 0] = 1

    with pytest.raises(cm.CompileError, match=r"cannot be written\n.*weights\[0, 0\] = 1"):
        write.launch(random_quantized((2, 8), "q4s")[0], grid=1)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.uint8])
def test_blocks_of_four_by_four_hold_the_same_elements(device, dtype):
    matrix = random((2, 10, 23), dtype)
    for source in (matrix, matrix.mT):
        blocked = cm.prepare(source, device=device, layout="block4x4")
        assert_array_equal(blocked.numpy(), source)
        assert_array_equal(blocked.mT.numpy(), source.mT)


def test_blocks_of_four_by_four_lie_one_after_another():
    blocked = cm.prepare(np.arange(32, dtype=np.int32).reshape(4, 8), device="cpu", layout="block4x4")
    stored = cm.Array(blocked._tensor.planes[0], blocked.device).numpy()
    assert stored[0, :18].tolist() == [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27, 4, 5]
    with pytest.raises(cm.CoopmatError, match="cannot be indexed"):
        blocked[0]


@pytest.mark.parametrize("layout", [None, "block4x4"])
def test_prepare_keeps_a_matrix_by_rows_or_by_columns(layout):
    matrix = random((5, 7), "f16")
    for source, axis in ((matrix, 1), (matrix.T, 0)):
        prepared = cm.prepare(source, device="cpu", layout=layout)
        assert prepared._tensor.view_type(cm.target("sm_80")).unit_axis == axis
        assert_array_equal(prepared.numpy(), source)


def test_a_prepared_dense_array_is_a_copy_that_cannot_change():
    matrix = random((5, 7), "f16")
    prepared, wanted = cm.prepare(matrix, device="cpu"), matrix.copy()
    matrix[...] = 0
    assert_array_equal(prepared.numpy(), wanted)
    with pytest.raises(ValueError, match="read-only"):
        prepared[0] = 1
