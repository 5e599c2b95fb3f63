"""Views of global, shared and private memory."""

import numpy as np
import pytest
from conformance.harness import (
    FLOATS,
    INTEGERS,
    Surrounded,
    check,
    given,
    output,
    poison,
    put_tile,
    random,
    refused_without,
    tile_of,
    wide,
)

import coopmat as cm

LAYOUTS = ("rows", "columns", "misaligned", "scattered")
WIDTHS = (cm.uint8, cm.float16, cm.float32, cm.int64)


@cm.kernel
def copy_through_memory(source: cm.View, out: cm.View):
    """Neighbouring threads write neighbouring elements, however narrow."""
    column, row = cm.local_id(0), cm.local_id(1)
    tile, own = cm.shared((5, 7), source.dtype), cm.private(3, source.dtype)
    tile[row, column] = source[row, column]
    cm.barrier()
    own[column % 3] = tile[4 - row, 6 - column]
    own[(column + 1) % 3] = tile[0, 0]
    out[row, column] = own[column % 3]


@pytest.mark.parametrize("dtype", [cm.bool_, *INTEGERS, *FLOATS], ids=str)
def test_every_type_passes_through_every_memory(device, dtype):
    data, turn = random(dtype, (5, 7)), dtype.bits // 8 + dtype.is_float
    with refused_without(device, dtype):
        out = output(device, data.shape, dtype, LAYOUTS[(turn + 1) % 4])
        copy_through_memory.launch(given(device, data, LAYOUTS[turn % 4]), out.array, grid=1, workgroup=(7, 5))
        check(out.result(), data[::-1, ::-1])


@cm.kernel
def move_vectors(source: cm.View, loaded: cm.View, stored: cm.View, moves):
    thread = cm.local_id(0)
    for number, (lanes, axis, stride, first) in enumerate(moves):
        along, across = thread % 8 * stride + first, thread // 8 * 3 - 1
        place = (across, along) if axis else (along, across)
        vector = source.load(place, lanes, axis=axis)
        loaded[number].store((thread, 0), vector, checked=False)
        stored[number].store(place, vector[::-1], axis=axis)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [*((dtype, "rows") for dtype in WIDTHS), (cm.float16, "columns"), (cm.int8, "misaligned"), (cm.int32, "scattered")],
    ids=str,
)
def test_vectors_read_zero_past_an_edge_and_are_not_written_there(device, dtype, layout):
    moves = (2, 1, 2, -2), (4, 1, 5, -3), (8, 1, 8, -8), (16, 1, 16, 0), (4, 0, 4, -4), (1, 0, 2, -1)
    data = random(dtype, (7, 21))
    expected_loads, expected_stores = poison(dtype, (len(moves), 32, 16)), poison(dtype, (len(moves), *data.shape))
    for number, (lanes, axis, stride, first) in enumerate(moves):
        for thread in range(32):
            along, across = thread % 8 * stride + first, thread // 8 * 3 - 1
            place, shape = ((across, along), (1, lanes)) if axis else ((along, across), (lanes, 1))
            vector = tile_of(data, *place, shape)
            expected_loads[number, thread, :lanes] = vector.ravel()
            put_tile(expected_stores[number], *place, vector[::-1, ::-1])
    with refused_without(device, dtype):
        loaded, stored = (
            output(device, expected_loads.shape, dtype),
            output(device, expected_stores.shape, dtype, layout),
        )
        move_vectors.launch(given(device, data, layout), loaded.array, stored.array, moves, grid=1, workgroup=32)
        check(loaded.result(), expected_loads, "loads")
        check(stored.result(), expected_stores, "stores")


SELECTIONS = (
    lambda x, i: x[1],
    lambda x, i: x[-1, 2:, :-3],
    lambda x, i: x[:, i],
    lambda x, i: x[..., i + 1].mT,
    lambda x, i: x[i, i:, 1 : 2 * i + 1],
    lambda x, i: x[0, 1::2, i::3],
    lambda x, i: x[2, 1:, ::2][::2, 1:],
    lambda x, i: x.swapaxes(0, 2)[i + 3 : 100, -2],
    lambda x, i: x[1, 4:i],
    lambda x, i: x[1, 50:, -100:],
    lambda x, i: x[1, -4:-1, : 5 - i],
    lambda x, i: x[2, i + 5 :, i + 8 :: 4],
)


@cm.kernel
def read_selections(source: cm.View, out: cm.View, shapes: cm.View, i):
    row, column = cm.local_id(1), cm.local_id(0)
    for number, select in enumerate(SELECTIONS):
        view = select(source, i)
        out[number, row, column] = view.load((row, column))
        if row + column == 0:
            shapes.store((number, 0), cm.vector(view.shape, cm.int32))


@pytest.mark.parametrize("layout", ["rows", "scattered"])
def test_sub_views_select_what_numpy_does(device, layout):
    data, count = random(cm.float32, (3, 6, 9)), len(SELECTIONS)
    for i in (0, 2):
        out, shapes = output(device, (count, 9, 9), cm.float32), output(device, (count, 2), cm.int32)
        read_selections.launch(given(device, data, layout), out.array, shapes.array, i, grid=1, workgroup=(9, 9))
        check(shapes.result(), [select(data, i).shape for select in SELECTIONS], "shapes")
        check(out.result(), [tile_of(select(data, i), 0, 0, (9, 9)) for select in SELECTIONS])


@cm.kernel
def reinterpret(flat: cm.View, matrix: cm.View, scalar: cm.View, empty: cm.View, out: cm.View, pitch):
    row, column = cm.local_id(1), cm.local_id(0)
    out[0, row, column] = flat.as_strided((3, 4), (pitch, 2), offset=1)[row, column]
    out[1, row, column] = flat[5:].as_strided((3, 4), (0, -1), offset=pitch)[row, column]
    out[2, row, column] = matrix.window((1, pitch - 8), (2, 3)).load((row, column))
    out[3, row, column] = scalar[()] + empty.load((row, column)) + empty.shape[1]
    cm.prefetch(matrix, (row + 1000, -5))
    out[4].mT[column, row] = matrix[-1, -2]


def test_windows_strides_broadcasts_and_arrays_with_no_axes_or_no_elements(device):
    flat, line, out = random(cm.float16, (30,)), random(cm.float32, (6,)), output(device, (5, 3, 4), cm.float32)
    matrix = np.broadcast_to(line[::-1], (4, 6))
    arrays = given(device, flat, "misaligned"), matrix, np.array(3, np.int8), np.empty((0, 5), np.float32)
    reinterpret.launch(*arrays, out.array, 9, grid=1, workgroup=(4, 3), device=device)
    row, column = np.indices((3, 4))
    expected = flat[1 + 9 * row + 2 * column], flat[14 - column], tile_of(matrix[1:3, 1:4], 0, 0, (3, 4)), 8, line[1]
    for number, each in enumerate(expected):
        check(out.result()[number], each, f"view {number}")


@cm.kernel
def read_far(long: cm.View, out: cm.View):
    far = long[2**32 :: 2]
    out.store(0, cm.vector([far.shape[0], long.shape[0] >> 16], cm.int32))
    for row in range(long.shape[0] - 1, long.shape[0] + 1):
        out.store(2 + (row - long.shape[0] + 1) * 2, long.load((row, 1), 2))


def test_an_axis_may_be_longer_than_32_bits_count(device):
    line, out = random(cm.int32, (3,)), output(device, (6,), cm.int32)
    with refused_without(device, cm.int64):
        read_far.launch(np.broadcast_to(line, (2**32 + 5, 3)), out.array, grid=1, workgroup=1)
        check(out.result(), [3, 2**16, *line[1:], 0, 0])


@cm.kernel
def update_in_place(first: cm.View, second: cm.View):
    i = cm.local_id(0)
    first[i] += second[i]
    first[i] *= 2
    second[i] = first[i] - 1


def test_two_arguments_may_share_a_buffer(device):
    data = random(cm.int16, (2, 9))
    both = Surrounded(device, data, "misaligned")
    update_in_place.launch(both.array[0], both.array[1], grid=1, workgroup=9)
    check(both.result(), [data.sum(0, np.int16) * 2, data.sum(0, np.int16) * 2 - 1])


@cm.kernel
def through_swizzled(source: cm.View, out: cm.View, swizzle: cm.Const[int]):
    rows, columns, lanes = 16, 2 * swizzle // source.dtype.itemsize, 16 // source.dtype.itemsize
    tiles, thread = cm.shared((2, rows, columns), source.dtype, swizzle=swizzle), cm.local_id(0)
    row, matrix = thread % rows, thread // rows
    for column in range(0, columns, lanes):
        tiles[matrix].store((row, column), source[matrix].load((row, column), lanes))
    cm.barrier()
    for column in range(thread, columns, 32):
        for start in range(0, rows, 8):
            out[0].store((start, column), tiles[1].load((start, column), 8, axis=0), axis=0)
    for column in range(matrix * 4 - 1, columns, 8):
        out[1].store((row, column), tiles[0, ::1, :].load((rows - 1 - row, column), 4))


@pytest.mark.parametrize(("dtype", "swizzle"), [(cm.int8, 32), (cm.float16, 128), (cm.float32, 64)], ids=str)
def test_swizzling_does_not_change_indexing(device, dtype, swizzle):
    data = random(dtype, (2, 16, 2 * swizzle // dtype.itemsize))
    out = output(device, data.shape, dtype)
    through_swizzled.launch(given(device, data), out.array, swizzle, grid=1, workgroup=32)
    check(out.result(), [wide(data[1]), wide(data[0, ::-1])])


@cm.kernel
def histogram(digits: cm.View, out: cm.View):
    thread = cm.local_id(0)
    for turn in range(2):
        counts, large = cm.private((2, 4), cm.uint8), cm.private(300, cm.float32)
        for i in range(digits.shape[1]):
            counts[turn, digits[thread, i]] += 1
            large[digits[thread, i] * 99] += 0.5
        large.store(4, cm.vector([large[0], large[99], large[198], large[297]]))
        out[thread].store((turn, 0), counts.load((0, 0), 4) + large.load(4, 4))


def test_private_arrays_start_as_zeros_each_time_and_take_run_time_indices(device):
    digits, out = random(cm.int32, (5, 11)) % 4, output(device, (5, 2, 4), cm.float32)
    histogram.launch(given(device, digits), out.array, grid=1, workgroup=5)
    counts = np.array([np.bincount(row, minlength=4) for row in digits])
    check(out.result(), np.stack([counts * 1.5, counts * 0.5], axis=1))
