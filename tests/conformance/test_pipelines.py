"""Background copies, the barriers that track them, clusters and overlapped launches."""

import numpy as np
import pytest
from conformance.harness import (
    Surrounded,
    check,
    given,
    output,
    poison,
    put_tile,
    random,
    refused_without,
    tile_of,
)

import coopmat as cm


def copy_tile(out, tile):
    """By plain indexing, which knows nothing of how the tile was filled."""
    rows, columns = tile.shape
    for i in range(cm.local_id(0), rows * columns, cm.workgroup_size()):
        out[i // columns, i % columns] = tile[i // columns, i % columns]


# ---- copy_async


@cm.kernel
def copy_in_groups(source: cm.View, out: cm.View, swizzle: cm.Const[int], by_mbarrier: cm.Const[bool]):
    thread, columns = cm.local_id(0), 64 // source.dtype.itemsize
    tiles = cm.shared((3, 8, columns), source.dtype, swizzle=swizzle)
    landed = cm.mbarriers(3, cm.workgroup_size()) if by_mbarrier else None
    for stage, nbytes in enumerate((4, 8, 16)):
        count = nbytes // source.dtype.itemsize
        for i in range(thread * count, 8 * columns, cm.workgroup_size() * count):
            row, column = i // columns, i % columns
            cm.copy_async(tiles, (stage, row, column), source, (row - 1, column - columns // 4), count)
        if by_mbarrier:
            landed[stage].arrive_after_copies()
        else:
            cm.copy_commit()
    for stage in cm.unroll(3):
        if by_mbarrier:
            landed[stage].wait(0)
        else:
            cm.copy_wait(2 - stage)
            cm.barrier()
        copy_tile(out[stage], tiles[stage])


@pytest.mark.parametrize(
    ("dtype", "swizzle", "by_mbarrier"), [(cm.int8, 0, False), (cm.float16, 64, True), (cm.float32, 32, False)], ids=str
)
def test_copies_of_each_size_land_with_zeros_past_the_edges(device, dtype, swizzle, by_mbarrier):
    columns = 64 // dtype.itemsize
    data, out = random(dtype, (6, columns // 4 + 3)), output(device, (3, 8, columns), dtype)
    with refused_without(device, cm.Feature.ASYNC_COPY):
        copy_in_groups.launch(given(device, data), out.array, swizzle, by_mbarrier, grid=1, workgroup=64)
        check(out.result(), tile_of(data, -1, -columns // 4, (8, columns)))


# ---- mbarriers and named barriers


@cm.kernel
def ring_of_mbarriers(source: cm.View, out: cm.View):
    stages, lane = 2, cm.lane_id()
    slots = cm.shared((stages, 32), cm.int32)
    full, empty = cm.mbarriers(stages, 32), cm.mbarriers(stages, 64)
    for step in range(source.shape[0]):
        stage, parity = step % stages, step // stages
        if cm.subgroup_id() == 0:
            empty[stage].wait(parity + 1)
            slots[stage, lane] = source[step, lane]
            full[stage].arrive()
        else:
            full[stage].wait(parity)
            out[cm.subgroup_id() - 1, step, lane] = slots[stage, 31 - lane]
            empty[stage].arrive()


@cm.kernel
def ring_of_named_barriers(source: cm.View, out: cm.View):
    stages, lane, steps = 2, cm.lane_id(), source.shape[0]
    slots = cm.shared((stages, 32), cm.int32)
    for step in range(steps):
        stage = step % stages
        if cm.subgroup_id() == 0:
            if step >= stages:
                cm.named_barrier(5 + stage, cm.workgroup_size())
            slots[stage, lane] = source[step, lane]
            cm.named_barrier(stage, cm.workgroup_size(), wait=False)
        else:
            cm.named_barrier(stage, cm.workgroup_size())
            out[cm.subgroup_id() - 1, step, lane] = slots[stage, 31 - lane]
            if step + stages < steps:
                cm.named_barrier(5 + stage, cm.workgroup_size(), wait=False)


@pytest.mark.parametrize(
    ("kernel", "feature"),
    [(ring_of_mbarriers, cm.Feature.MBARRIER), (ring_of_named_barriers, cm.Feature.NAMED_BARRIERS)],
    ids=["mbarriers", "named barriers"],
)
def test_a_producer_feeds_two_consumers_through_a_ring(device, kernel, feature):
    data, out = random(cm.int32, (7, 32)), output(device, (2, 7, 32), cm.int32)
    with refused_without(device, feature):
        kernel.launch(given(device, data), out.array, grid=1, subgroups=3)
        check(out.result(), data[:, ::-1])


# ---- TMA

TILES = [
    (cm.float16, 0, (5, 24), "rows"),
    (cm.int8, 32, (8, 64), "rows"),
    (cm.float32, 64, (16, 16), "columns"),
    (cm.bfloat16, 128, (16, 128), "rows"),
    (cm.float64, 128, (8, 16), "rows"),
]


def shared_like(array, shape, swizzle):
    tile = cm.shared(shape, array.dtype, swizzle=swizzle)
    return tile if array.contiguous_axis == array.ndim - 1 else tile.mT


def corner_in(array, corners, number):
    """TMA needs proof that a corner is aligned, so along the contiguous axis `corners` count 16 bytes."""
    across, along = corners[number, 0], corners[number, 1] * (16 // array.dtype.itemsize)
    return (across, along) if array.contiguous_axis == array.ndim - 1 else (along, across)


@cm.kernel
def load_boxes(source: cm.View, corners: cm.View, out: cm.View, shape, swizzle: cm.Const[int]):
    tile, full, batch = shared_like(source, shape, swizzle), cm.mbarriers(1, 1)[0], cm.workgroup_id(0)
    for number in range(corners.shape[0]):
        if cm.local_id(0) == 0:
            full.arrive(expect_bytes=shape[0] * shape[1] * source.dtype.itemsize)
            cm.tma_load(tile, source[batch], corner_in(source, corners, number), full)
        full.wait(number)
        copy_tile(out[batch, number], tile)
        cm.proxy_fence()
        cm.barrier()


@cm.kernel
def store_boxes(source: cm.View, corners: cm.View, out: cm.View, shape, swizzle: cm.Const[int]):
    tile = shared_like(out, shape, swizzle)
    for number in range(corners.shape[0]):
        copy_tile(tile, source[number])
        cm.proxy_fence()
        cm.barrier()
        if cm.local_id(0) == 0:
            cm.tma_store(out[number], corner_in(out, corners, number), tile)
            cm.tma_commit()
            cm.tma_wait(reads_only=True)
        cm.barrier()
    if cm.local_id(0) == 0:
        cm.tma_wait()


def oriented(data, layout):
    return data.mT if layout == "columns" else data


@pytest.mark.parametrize(("dtype", "swizzle", "shape", "layout"), TILES, ids=str)
def test_tma_loads_zeros_past_ragged_edges(device, dtype, swizzle, shape, layout):
    chunk = 16 // dtype.itemsize
    data = random(dtype, (2, shape[0] + 3, shape[1] + chunk + 1))  # its rows are no multiple of 16 bytes
    corners = [(0, 0), (3, 1), (5, 2), (-2, -1), (shape[0] + 3, 0)]
    expected = np.array([[tile_of(each, row, column * chunk, shape) for row, column in corners] for each in data])
    with refused_without(device, cm.Feature.TMA):
        out = output(device, oriented(expected, layout).shape, dtype)
        source = given(device, oriented(data, layout), layout)
        load_boxes.launch(source, given(device, np.int32(corners)), out.array, shape, swizzle, grid=2, workgroup=64)
        check(out.result(), oriented(expected, layout))


@pytest.mark.parametrize(("dtype", "swizzle", "shape", "layout"), TILES, ids=str)
def test_tma_stores_stop_at_the_edges(device, dtype, swizzle, shape, layout):
    chunk, corners = 16 // dtype.itemsize, [(0, 0), (3, 1), (5, 2), (shape[0] + 3, 0)]
    data = random(dtype, (len(corners), *shape))
    expected = poison(dtype, (len(corners), shape[0] + 3, shape[1] + chunk))
    for matrix, tile, (row, column) in zip(expected, data, corners, strict=True):
        put_tile(matrix, row, column * chunk, tile)
    with refused_without(device, cm.Feature.TMA):
        out = output(device, oriented(expected, layout).shape, dtype, layout)
        source = given(device, oriented(data, layout))
        store_boxes.launch(source, given(device, np.int32(corners)), out.array, shape, swizzle, grid=1, workgroup=64)
        check(out.result(), oriented(expected, layout))


def test_tma_refuses_to_store_rows_that_it_would_overrun(device):
    """The hardware cuts a row only at a multiple of 16 bytes."""
    source, out = given(device, random(cm.float16, (1, 5, 24))), output(device, (1, 8, 21), cm.float16)
    with pytest.raises(ValueError if device.target.has(cm.Feature.TMA) else cm.UnavailableError, match="TMA"):
        store_boxes.launch(source, given(device, np.int32([[0, 0]])), out.array, (5, 24), 0, grid=1, workgroup=64)
    check(out.result(), np.nan)


@pytest.mark.parametrize("shape", [(1, 9, 16), (3, 1, 16)], ids=["batches", "rows"])
def test_tma_loads_along_an_axis_of_stride_zero(device, shape):
    data = np.broadcast_to(random(cm.float16, shape), (3, 9, 16))
    with refused_without(device, cm.Feature.TMA):
        out = output(device, (3, 1, 8, 16), cm.float16)
        load_boxes.launch(data, np.int32([[4, 1]]), out.array, (8, 16), 32, grid=3, workgroup=64, device=device)
        check(out.result()[:, 0], [tile_of(each, 4, 8, (8, 16)) for each in data])


@cm.kernel
def shift_line(source: cm.View, out: cm.View):
    line, full = cm.shared(64, source.dtype), cm.mbarriers(1, 1)[0]
    if cm.local_id(0) == 0:
        full.arrive(expect_bytes=64 * source.dtype.itemsize)
        cm.tma_load(line, source, 8, full)
        full.wait(0)
        cm.tma_store(out, 4, line)
        cm.tma_commit()
        cm.tma_wait()


def test_tma_moves_arrays_of_one_axis(device):
    data, out = random(cm.float32, (50,)), output(device, (60,), cm.float32)
    with refused_without(device, cm.Feature.TMA):
        shift_line.launch(given(device, data), out.array, grid=1)
        check(out.result(), [*[np.nan] * 4, *data[8:], *[0] * 14])


# ---- Clusters


@cm.kernel
def share_loads(source: cm.View, out: cm.View, ranks: cm.View):
    """Each workgroup of a pair loads half a tile for both, once both have read the previous one."""
    tile, rank = cm.shared((2, 8, 64), source.dtype, swizzle=128), cm.cluster_rank()
    full, empty = cm.mbarriers(1, 1)[0], cm.mbarriers(1, 2)[0]
    for step in range(out.shape[1]):
        if cm.local_id(0) == 0:
            empty.wait(step + 1)
            full.arrive(expect_bytes=2 * 8 * 128)
            cm.tma_load(tile[rank], source, (cm.workgroup_id(0) * 8, step * 64), full, multicast=0b11)
        full.wait(step)
        for half in range(2):
            copy_tile(out[cm.workgroup_id(0), step, half], tile[half])
        cm.proxy_fence()
        cm.barrier()
        if cm.local_id(0) < 2:
            empty.arrive(rank=cm.local_id(0))
    if cm.local_id(0) == 0:
        ranks[0, cm.workgroup_id(0)] = rank
    cm.barrier("cluster")  # also keeps each workgroup alive while the other may still arrive at its barrier
    if cm.local_id(0) == 1:
        ranks[1, cm.workgroup_id(0)] = ranks[0, cm.workgroup_id(0) ^ 1]


def test_a_cluster_multicasts_arrives_remotely_and_meets(device):
    data = random(cm.float16, (32, 192))
    out, ranks = output(device, (4, 3, 2, 8, 64), cm.float16), output(device, (2, 4), cm.int32)
    with refused_without(device, cm.Feature.CLUSTERS):
        share_loads.launch(given(device, data), out.array, ranks.array, grid=4, workgroup=64, cluster=2)
        check(out.result(), data.reshape(2, 2, 8, 3, 64).transpose(0, 3, 1, 2, 4).repeat(2, axis=0))
        check(ranks.result(), [[0, 1, 0, 1], [1, 0, 1, 0]])


@cm.kernel
def pass_round(source: cm.View, out: cm.View, lanes: cm.Const[int]):
    """Each workgroup hands its row to the next of its cluster of three, with the threads in reverse."""
    tile, arrived = cm.shared(64 * lanes, source.dtype), cm.mbarriers(1, 1)[0]
    row, thread = cm.workgroup_id(), cm.local_id()
    own = source.load((row, thread * lanes), lanes)
    cm.cluster_store(tile, (63 - thread) * lanes, own, rank=(cm.cluster_rank() + 1) % 3, barrier=arrived)
    if thread == 0:
        arrived.arrive(expect_bytes=64 * lanes * 4)
    arrived.wait(0)
    out.store((row, thread * lanes), tile.load(thread * lanes, lanes))


@pytest.mark.parametrize(("dtype", "lanes"), [(cm.float32, 4), (cm.int32, 2), (cm.uint32, 1)])
def test_a_workgroup_stores_into_another_of_its_cluster(device, dtype, lanes):
    data, out = random(dtype, (6, 64 * lanes)), output(device, (6, 64 * lanes), dtype)
    with refused_without(device, cm.Feature.CLUSTERS):
        pass_round.launch(given(device, data), out.array, lanes, grid=6, workgroup=64, cluster=3)
        check(out.result(), np.roll(data.reshape(2, 3, 64, lanes), 1, axis=1)[:, :, ::-1].reshape(6, -1))


# ---- Registers and launches


@cm.kernel
def trade_registers(data: cm.View):
    thread = cm.local_id(0)
    value = data[thread]
    if thread < 128:
        cm.reallocate_registers(40)
        data[thread] = value + 1
    else:
        cm.reallocate_registers(232)
        data[thread] = value * 3


def test_values_survive_register_reallocation(device):
    data = random(cm.int32, (384,))
    out = Surrounded(device, data)
    with refused_without(device, cm.Feature.REGISTER_REALLOCATION):
        trade_registers.launch(out.array, grid=1, workgroup=384)
        check(out.result(), np.concatenate([data[:128] + 1, data[128:] * 3]))


@cm.kernel
def reverse_and_add(source: cm.View, out: cm.View):
    cm.await_previous_launch()
    cm.release_next_launch()
    i = cm.global_id(0)
    out[i] = source[source.shape[0] - 1 - i] * 3 + i


def test_overlapped_launches_see_each_others_writes(device):
    expected = random(cm.int32, (128,))
    first, second = Surrounded(device, expected), output(device, (128,), cm.int32)
    for _ in range(6):
        reverse_and_add.launch(first.array, second.array, grid=4, workgroup=32)
        first, second, expected = second, first, expected[::-1] * 3 + np.arange(128, dtype=np.int32)
    check(first.result(), expected)
