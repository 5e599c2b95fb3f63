"""Hopper's warpgroup products."""

import numpy as np
import pytest
from conformance.configurations import converted, operands, ptx_coordinates
from conformance.harness import (
    Surrounded,
    check,
    given,
    output,
    product,
    product_tolerance,
    refused_without,
    small,
    wide,
)

import coopmat as cm

F16, BF16, TF32, F32 = cm.float16, cm.bfloat16, cm.tfloat32, cm.float32
E4M3, E5M2, I8, U8, I32, U32 = cm.float8_e4m3, cm.float8_e5m2, cm.int8, cm.uint8, cm.int32, cm.uint32

# Types, N, then for A and for B the axis that is contiguous in shared memory and the swizzle.
PRODUCTS = [
    ((F16, F16, F32), 8, ("k", 32), ("k", 32)),
    ((F16, F16, F32), 256, ("k", 128), ("n", 128)),
    ((F16, F16, F32), 48, ("m", 32), ("n", 32)),
    ((F16, F16, F16), 96, ("m", 64), ("n", 64)),
    ((F16, F16, F16), 24, None, ("k", 64)),
    ((BF16, BF16, F32), 136, ("m", 128), ("k", 128)),
    ((BF16, BF16, F32), 72, None, ("n", 128)),
    ((TF32, TF32, F32), 40, ("k", 64), ("k", 128)),
    ((TF32, TF32, F32), 16, None, ("k", 32)),
    ((E4M3, E4M3, F32), 64, ("k", 128), ("k", 64)),
    ((E4M3, E5M2, F32), 8, None, ("k", 128)),
    ((E5M2, E4M3, F32), 16, ("k", 32), ("k", 32)),
    ((E5M2, E5M2, F32), 8, ("k", 64), ("k", 64)),
    ((I8, I8, I32), 48, None, ("k", 128)),
    ((I8, U8, I32), 24, ("k", 128), ("k", 32)),
    ((U8, I8, I32), 8, ("k", 64), ("k", 64)),
    ((U8, U8, I32), 16, ("k", 32), ("k", 128)),
    ((U8, U8, U32), 32, None, ("k", 64)),
]
STEPS = 4


def find(device, types, n):
    a, b, acc = types
    return device.target.find_mma(a, b, acc=acc, shape=(64, n, 256 // a.bits), kind="wgmma")


def staged(matrix, rows, columns, transposed, swizzle):
    """The matrix in swizzled shared memory, written by plain indexing."""
    width = swizzle // matrix.dtype.itemsize
    height, length = (columns, rows) if transposed else (rows, columns)
    tile = cm.shared((height, cm.cdiv(length, width) * width), matrix.dtype, swizzle=swizzle)
    source = matrix.mT if transposed else matrix
    for i in range(cm.local_id(0) * 4, height * tile.shape[1], cm.workgroup_size() * 4):
        place = divmod(i, tile.shape[1])
        tile.store(place, source.load(place, 4))
    return tile.mT if transposed else tile


@cm.kernel
def multiply(a: cm.View, b: cm.View, c: cm.View, mma: cm.MmaConfig, a_form, b_form):
    row, depth = cm.subgroup_id() // 4 * 64, STEPS * mma.k
    left = a_form and staged(a, 128, depth, a_form[0] == "m", a_form[1])
    right = staged(b, depth, mma.n, b_form[0] == "k", b_form[1])
    cm.proxy_fence()
    cm.barrier()
    acc = cm.Accumulator(mma.acc.load(c, row, 0, checked=False))
    starts = cm.unroll(0, depth, mma.k)
    tiles = [left.window((row, k), mma.a.shape) if a_form else mma.a.load(a, row, k, checked=False) for k in starts]
    cm.wgmma_fence()
    for k, tile in zip(starts, tiles, strict=True):
        acc.mul_add(tile, right[k:])
    cm.wgmma_commit()
    cm.wgmma_wait()
    acc.value.store(c, row, 0, checked=False)


@pytest.mark.parametrize(("types", "n", "a_form", "b_form"), PRODUCTS, ids=str)
def test_each_type_order_and_swizzle_multiplies(device, types, n, a_form, b_form):
    with refused_without(device, cm.Feature.WGMMA):
        mma = find(device, types, n)
        for inexact, (a, b, c) in enumerate(operands(mma, 128, n, STEPS * mma.k)):
            out = Surrounded(device, c)
            multiply.launch(given(device, a), given(device, b), out.array, mma, a_form, b_form, grid=1, subgroups=8)
            check(out.result(), product(a, b, c), mma, inexact * product_tolerance(mma, a, b, c))


@cm.kernel
def pipeline(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig):
    """TMA fills a ring, and one group of products stays in flight while the next is issued."""
    left, right = cm.shared((2, 64, 64), a.dtype, swizzle=128), cm.shared((2, 64, mma.n), b.dtype, swizzle=128)
    full, steps, acc = cm.mbarriers(2, 1), cm.cdiv(a.shape[1], 64), cm.Accumulator(mma.acc)

    def load(step):
        if cm.local_id(0) == 0 and step < steps:
            full[step % 2].arrive(expect_bytes=2 * 64 * (64 + mma.n))
            cm.tma_load(left[step % 2], a, (0, step * 64), full[step % 2])
            cm.tma_load(right[step % 2], b, (step * 64, 0), full[step % 2])

    load(0)
    for step in range(steps):
        full[step % 2].wait(step // 2)
        cm.wgmma_fence()
        for k in cm.unroll(0, 64, mma.k):
            acc.mul_add(left[step % 2, :, k:], right[step % 2, k:], accumulate=step + k > 0)
        cm.wgmma_commit()
        cm.wgmma_wait(1)
        cm.barrier()
        load(step + 1)
    cm.wgmma_wait()
    acc.value.store(out)


def test_tma_feeds_products_that_stay_in_flight(device):
    a, b, out = small(BF16, (61, 300), 1), small(BF16, (300, 123), 2), output(device, (61, 123), F32)
    with refused_without(device, cm.Feature.WGMMA):
        mma = find(device, (BF16, BF16, F32), 128)
        pipeline.launch(given(device, a), given(device, b), out.array, mma, grid=1, subgroups=4)
        check(out.result(), wide(a) @ wide(b))


@cm.kernel
def chain(a: cm.View, b: cm.View, out: cm.View, places: cm.View, mma: cm.MmaConfig):
    right, own = staged(b, mma.k, mma.n, True, 64), cm.subgroup_id() // 4
    cm.proxy_fence()
    cm.barrier()
    first = cm.mul_add(mma.a.load(a[own]), right, mma.acc.fill(1))
    second = cm.mul_add(mma.a.cast(first - first.max(1), column=16), right, mma.acc.fill(0))
    (second + first.sum(0)).map(lambda element, row, column: element + 1000 * row - column).store(out[own])
    for number, type in enumerate((mma.a, mma.acc)):
        for element in cm.unroll(type.length):
            places.store((number, cm.local_id(0), element, 0), cm.vector(type.coordinates(element), cm.int32))


def test_warpgroup_fragments_reduce_change_role_and_tell_their_layout(device):
    a, b = small(F16, (2, 64, 16), 1), small(F16, (16, 32), 2)
    out, places = output(device, (2, 64, 32), F32), output(device, (2, 256, 16, 2), I32)
    with refused_without(device, cm.Feature.WGMMA):
        mma = find(device, (F16, F16, F32), 32)
        chain.launch(given(device, a), given(device, b), out.array, places.array, mma, grid=1, subgroups=8)
        first = wide(a) @ wide(b) + 1
        second = wide(converted(first - first.max(2, keepdims=True), F16))[..., 16:] @ wide(b)
        row, column = np.indices((64, 32))
        check(out.result(), second + first.sum(1, keepdims=True) + 1000 * row - column)
        for found, role, length in zip(places.result(), ("a", "acc"), (8, 16), strict=True):
            thread, element = np.indices((256, length))
            check(np.moveaxis(found[:, :length], -1, 0), ptx_coordinates(mma, role, thread % 128, element), role)
