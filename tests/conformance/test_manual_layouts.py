"""Fragments whose lane layout a kernel may see, and the instructions that move them."""

import numpy as np
import pytest
from conformance.configurations import distinct, in_hardware, layout_of, ptx_coordinates, stored
from conformance.harness import check, given, output, product, random, refused_without, small

import coopmat as cm

ROLES = ("a", "b", "acc")


def gathered(type, view):
    return type.from_elements([view[type.coordinates(element)] for element in cm.unroll(type.length)])


@cm.kernel
def multiply_by_hand(a: cm.View, b: cm.View, c: cm.View, out: cm.View, places: cm.View, mma: cm.MmaConfig):
    left, right, acc = gathered(mma.a, a), gathered(mma.b, b), gathered(mma.acc, c)
    # One operand by hand and the other by `load`, so that a wrong order of k cannot cancel.
    by_hand = cm.mul_add(left, mma.b.load(b, checked=False), mma.acc.load(c, checked=False))
    for element, value in enumerate(by_hand.elements):
        out[0][mma.acc.coordinates(element)] = value
    cm.mul_add(mma.a.load(a, checked=False), right, acc).store(out[1], checked=False)
    for number, type in enumerate((mma.a, mma.b, mma.acc)):
        for element in cm.unroll(type.length):
            places.store((number, cm.lane_id(), element, 0), cm.vector(type.coordinates(element), cm.int32))


def test_manual_layouts_are_the_hardwares(device):
    configurations = distinct(in_hardware(device, "mma"), lambda each: tuple(layout_of(each, role) for role in ROLES))
    if not configurations:
        with pytest.raises(cm.UnavailableError):
            device.target.find_mma(cm.float16, kind="mma")
    for mma in configurations:
        arrays = [small(mma._dtype_of(role), mma._shape_of(role), seed) for seed, role in enumerate(ROLES)]
        lanes = device.target.subgroup_size
        out, places = (
            output(device, (2, mma.m, mma.n), stored(mma.acc_dtype)),
            output(device, (3, lanes, 32, 2), cm.int32),
        )
        multiply_by_hand.launch(*(given(device, each) for each in arrays), out.array, places.array, mma, grid=1)
        check(out.result(), product(*arrays), mma)
        for role, found in zip(ROLES, places.result(), strict=True):
            layout = getattr(mma, role).layout
            lane, element = np.indices((lanes, layout.length))
            found = np.moveaxis(found[:, : layout.length], -1, 0)
            check(found, np.broadcast_arrays(*layout.coordinates(lane, element)), f"{role} of {mma}")
            if device.target.language == "cuda":
                check(found, ptx_coordinates(mma, role, lane, element), f"{role} of {mma}")


def block_rows(lane, width):
    """Where each lane's row of 16 bytes starts in a matrix of 16 rows by 64 bytes: nowhere regular."""
    return (lane * 5 + 3) % 16, (lane // 16 * 2 + lane % 2) * width


def moved_by_lane(count, width, transpose):
    """For each lane, block and element of its register, the place in that matrix."""
    lane, block, element = np.indices((32, count, width // 4))
    row, column = lane // 4, lane % 4 * (width // 4) + element
    row, column = (column, row) if transpose else (row, column)
    start = block_rows(8 * block + row, width)
    return start[0], start[1] + column


def variants(dtype):
    return [(count, transpose) for count in (1, 2, 4) for transpose in (False, True)[: 1 + (dtype.bits == 16)]]


@cm.kernel
def load_blocks(source: cm.View, out: cm.View, swizzle: cm.Const[int]):
    tile, width = (
        cm.shared((16, 64 // source.dtype.itemsize), source.dtype, swizzle=swizzle),
        16 // source.dtype.itemsize,
    )
    for row in range(cm.lane_id(), 16, cm.subgroup_size()):
        for column in range(tile.shape[1]):
            tile[row, column] = source[row, column]
    cm.barrier()
    for number, (count, transpose) in enumerate(variants(source.dtype)):
        for block, register in enumerate(
            cm.ldmatrix(tile, block_rows(cm.lane_id(), width), count, transpose=transpose)
        ):
            out.store((number, cm.lane_id(), block, 0), register)


@cm.kernel
def store_blocks(registers: cm.View, out: cm.View, swizzle: cm.Const[int]):
    tile, width = cm.shared((16, 64 // out.dtype.itemsize), out.dtype, swizzle=swizzle), 16 // out.dtype.itemsize
    for number, (count, transpose) in enumerate(variants(out.dtype)):
        for row in range(cm.lane_id(), 16, cm.subgroup_size()):
            for column in range(tile.shape[1]):
                tile[row, column] = 0
        cm.barrier()
        own = [registers.load((cm.lane_id(), block, 0), width // 4) for block in cm.unroll(count)]
        cm.stmatrix(tile, block_rows(cm.lane_id(), width), own, transpose=transpose)
        cm.barrier()
        for row in range(cm.lane_id(), 16, cm.subgroup_size()):
            for column in range(tile.shape[1]):
                out[number, row, column] = tile[row, column]


BLOCK_TYPES = [(cm.float16, 0), (cm.bfloat16, 64), (cm.int8, 32), (cm.float32, 0)]


@pytest.mark.parametrize(("dtype", "swizzle"), BLOCK_TYPES, ids=str)
def test_ldmatrix(device, dtype, swizzle):
    width = 16 // dtype.itemsize
    data, out = random(dtype, (16, 4 * width)), output(device, (6, 32, 4, width // 4), dtype)
    with refused_without(device, cm.Feature.LDMATRIX):
        load_blocks.launch(given(device, data), out.array, swizzle, grid=1)
        for found, (count, transpose) in zip(out.result(), variants(dtype), strict=False):
            check(found[:, :count], data[moved_by_lane(count, width, transpose)], f"{count=}, {transpose=}")


@pytest.mark.parametrize(("dtype", "swizzle"), BLOCK_TYPES, ids=str)
def test_stmatrix(device, dtype, swizzle):
    width = 16 // dtype.itemsize
    data, out = random(dtype, (32, 4, width // 4)), output(device, (6, 16, 4 * width), dtype)
    with refused_without(device, cm.Feature.STMATRIX):
        store_blocks.launch(given(device, data), out.array, swizzle, grid=1)
        for found, (count, transpose) in zip(out.result(), variants(dtype), strict=False):
            expected = np.zeros_like(found)
            expected[moved_by_lane(count, width, transpose)] = data[:, :count]
            check(found, expected, f"{count=}, {transpose=}")
