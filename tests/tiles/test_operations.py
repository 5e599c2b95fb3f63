"""Each operation on tiles and blocks, and tiles in each kind of Python statement."""

import math

import numpy as np
import pytest
from tiles.kit import assert_equal, everywhere, exact, run, whole

import coopmat as cm

X = whole((19, 37), "f32")


@cm.kernel
def _apply(function, x, out, shape: cm.Const[tuple]):
    result = function(x.block((0,) * x.ndim, shape).read())
    out.block((0,) * out.ndim, result.shape).write(result)


def check(device, function, expected, x=X, dtype="f32"):
    assert_equal(run(_apply, device, function, x, out=(expected.shape, dtype), shape=x.shape), expected)


def keeping(function, x, axis):
    return function(x, axis, keepdims=True)


@everywhere
def test_operators_broadcast(device):
    def formula(x, row, column):
        return (x // 2 + abs(-x) % 3) * row - (2 - column) / 4 + ((x > row) & ~(x == 1)) * x**2

    check(device, lambda x: formula(x, x[3:4], x[:, 5:6]), formula(X, X[3:4], X[:, 5:6]))


@everywhere
def test_reductions(device):
    expected = X - keeping(np.max, X, 0) * keeping(np.sum, X, 1) + keeping(np.min, X, 1) + X.sum()
    check(device, lambda x: x - x.max(0) * x.sum(-1) + x.min(1) + x.sum(0).sum(1), expected)


@everywhere
def test_slices_and_transposes(device):
    check(
        device,
        lambda x: x[1:18, -17:].mT * 8 + x[:17, 3:20][:, :] + x.mT[5:6, :17],
        X[1:18, -17:].T * 8 + X[:17, 3:20] + X.T[5:6, :17],
    )


@everywhere
def test_vectors(device):
    v = whole((301,), "f32")
    check(
        device, lambda x: x[1:] * x[:-1] + x.sum(0) + x[1:].indices()[0], v[1:] * v[:-1] + v.sum() + np.arange(300), v
    )
    check(device, lambda x: x[:9, None] * x[None, 20:31] + x[:11], v[:9, None] * v[None, 20:31] + v[:11], v)


@everywhere
def test_indices_and_map(device):
    def halved(x, row, column):
        if row > column:
            return x
        while abs(x) > 1:
            x /= 2
        return x + column

    rows, columns = np.indices(X.shape)
    expected = np.vectorize(halved)(X, rows, columns) + 100 * rows
    check(device, lambda x: x.map(halved) + 100 * x.indices()[0], expected)


@everywhere
@pytest.mark.parametrize("dtype", ["i8", "u16", "u32", "i64", "e5m2", "bf16", "f64"])
def test_each_type(device, dtype):
    x = whole((5, 21), dtype)
    if not device.target.holds(cm.Spec(1, dtype).dtype):
        with pytest.raises(cm.UnavailableError):
            check(device, lambda x: x, x, x, dtype)
        return
    check(
        device,
        lambda x: cm.maximum(x.mT.mT, x.min(0)[:, 1:2] + 2) + x.max(1),
        (np.maximum(exact(x), exact(x)[:, 1].min() + 2) + keeping(np.max, exact(x), 1)),
        x,
        dtype,
    )


@everywhere
def test_bools_and_sums_of_narrow_integers(device):
    x = np.full((3, 50), 100, "i1") - whole((3, 50), "i8")
    check(
        device,
        lambda x: x.sum(1) + (x > 99).sum(1) + (x > 102).max(1),
        keeping(np.sum, x, 1) + keeping(np.sum, x > 99, 1) + 1,
        x,
        "i32",
    )


@everywhere
def test_random_bits_and_bitcast_of_a_tile(device):
    @cm.kernel
    def by_threads(out):
        out[cm.local_id(0)] = cm.random_bits(7, cm.local_id(0)) ^ cm.bitcast(cm.cast(cm.local_id(0), "f32"), "u32")

    def by_tile(x):
        (numbers,) = x.indices()
        return cm.random_bits(7, numbers) ^ cm.bitcast(numbers.astype("f32"), "u32")

    check(device, by_tile, run(by_threads, "sim:sm_80", out=((32,), "u32")), np.zeros(32, "f4"), "u32")


@everywhere
def test_a_block_that_overhangs_every_edge(device):
    @cm.kernel
    def padded(x, row, out):
        out.block((-1, -2), (25, 45)).write(x[1:, 2:30].block((row, -5), (25, 45)).read(fill=9))

    assert_equal(
        run(padded, device, X, -3, out=((23, 40), "f32")), np.pad(X[1:, 2:30], ((2, 3), (3, 9)), constant_values=9)
    )


@everywhere
def test_a_number_or_a_row_is_written_to_a_whole_block(device):
    @cm.kernel
    def fill(x, value, out):
        out.block((0, 0), (4, 37)).write(value)
        out[4:].block((0, 0), (3, 37)).write(x[2].block(0, 37).read())
        out[7:].block((0, 0), (19, 37)).write(x[:, 1][:, None].block((0, 0), (19, 1)).read())

    expected = np.vstack([np.full((4, 37), 2.5), np.tile(X[2], (3, 1)), np.tile(X[:, 1:2], 37)])
    assert_equal(run(fill, device, X, 2.5, out=((26, 37), "f32")), expected)


@everywhere
@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_atomic_add_sums_the_splits_of_a_product(device, dtype):
    @cm.kernel
    def split(a, b, out):
        k = cm.workgroup_id(0) * 32
        total = a.block((0, k), (32, 32)) @ b.block((k, 0), (32, 16))
        cm.atomic_add(out.block((0, 0), (32, 16)), total)
        cm.atomic_add(out.block((0, 0), (32, 1)), total.sum(1))

    a, b = (whole(shape, "f16" if dtype == "f32" else "i8") for shape in ((20, 70), (70, 11)))
    expected = exact(a) @ exact(b)
    expected[:, 0] += expected.sum(1)
    assert_equal(run(split, device, a, b, out=np.ones((20, 11), f"{dtype[0]}4"), grid=3), expected + 1)


@pytest.mark.parametrize("target", ["sm_90a", "avx2"])
def test_print_shows_a_tile_once(target, capfd):
    def shown(x):
        x[:2, :3].astype("i32").print("corner", cm.workgroup_id(0))
        return x

    check(f"sim:{target}", shown, X)
    lines = capfd.readouterr().out.splitlines()
    assert lines == ["corner 0", *(str(row) for row in X[:2, :3].astype(int).tolist())]


@everywhere
def test_elements_lead_down_to_threads(device):
    @cm.kernel
    def scatter(a, b, out):
        total = a.block((0, 0), (20, 16)) @ b.block((0, 0), (16, 24))
        for tile, factor in ((total, 1), (total.sum(1), 1000), (a.block((0, 0), (3, 5)).read(), 10**6)):
            for element, row, column in tile.elements():
                cm.atomic_add(out, (row, column), element.astype("i32") * factor)

    a, b = whole((20, 16)), whole((16, 24))
    expected = exact(a) @ b
    expected[:, 0] += 1000 * expected.sum(1)
    expected[:3, :5] += 10**6 * exact(a[:3, :5])
    assert_equal(run(scatter, device, a, b, out=np.zeros((20, 24), "i4")), expected)


@everywhere
def test_a_list_of_tiles_is_carried_round_a_pipeline(device):
    @cm.kernel
    def heads(a, b, out):
        sums, state = (
            [cm.Tile.full((64, 16), 0.0) for _ in cm.unroll(2)],
            {"count": 0, "last": cm.Tile.full((64, 16), 0.0)},
        )
        for _, left, right in cm.pipeline(
            range(0, a.shape[1], 16), lambda k: (a.block((0, k), (64, 16)), b.block((k, 0), (16, 32)))
        ):
            state["last"], state["count"] = sums[0], state["count"] + 1
            for each in cm.unroll(2):
                sums[each] = cm.dot(left, right[:, 16 * each : 16 * each + 16], sums[each])
            sums.reverse()
        out.block((0, 0), (64, 16)).write(sums[0] - 2 * sums[1] + state["last"] * state["count"])

    a, b, sums = whole((64, 48)), whole((48, 32)), [0, 0]
    for k in (0, 16, 32):
        last, part = sums[0], exact(a[:, k : k + 16]) @ b[k : k + 16]
        sums = [sums[1] + part[:, 16:], sums[0] + part[:, :16]]
    assert_equal(run(heads, device, a, b, out=((64, 16), "f32")), sums[0] - 2 * sums[1] + last * 3)


def sum_until(a, b, stop):
    acc = cm.Tile.full((64, 16), 0.0)
    if stop < 0:
        return acc - 1
    for k, left, right in cm.pipeline(
        range(0, a.shape[1], 16), lambda k: (a.block((0, k), (64, 16)), b.block((k, 0), (16, 16)))
    ):
        if k == 16:
            continue
        acc = cm.dot(left, right, acc)
        if k >= stop:
            return acc * 2
    return acc


@everywhere
def test_a_helper_returns_early_from_a_pipeline(device):
    @cm.kernel
    def early(a, b, out):
        for number in range(3):
            out[number].block((0, 0), (64, 16)).write(sum_until(a, b, number * number * 32 - 1))

    a, b = whole((64, 80)), whole((80, 16))
    parts = [exact(a[:, k : k + 16]) @ b[k : k + 16] for k in (0, 32, 48, 64)]
    assert_equal(
        run(early, device, a, b, out=((3, 64, 16), "f32")), [np.full((64, 16), -1), 2 * sum(parts[:2]), sum(parts)]
    )


@everywhere
def test_nested_and_consecutive_pipelines(device):
    @cm.kernel
    def chained(x, first, second, out):
        acc = cm.Tile.full((64, 16), 0.0)
        for n, down in cm.pipeline(range(0, first.shape[1], 16), lambda n: second.block((n, 0), (16, 16))):
            hidden = cm.Tile.full((64, 16), 0.0)
            fetch = lambda k: (x.block((0, k), (64, 32)), first.block((k, n), (32, 16)))  # noqa: B023, E731
            for _, a, b in cm.pipeline(range(0, x.shape[1], 32), fetch):
                hidden = cm.dot(a, b, hidden)
            acc = cm.dot(cm.relu(hidden).astype("f16"), down, acc)
        for k, a in cm.pipeline(range(x.shape[1] - 16, -1, -16), lambda k: x.block((0, k), (64, 16))):
            acc = acc * 2 + a.read() * k
        out.block((0, 0), (64, 16)).write(acc)

    x, first, second = whole((64, 64)), whole((64, 40)), whole((40, 16))
    expected = np.maximum(exact(x) @ first, 0) @ second
    for k in (48, 32, 16, 0):
        expected = expected * 2 + exact(x[:, k : k + 16]) * k
    assert_equal(run(chained, device, x, first, second, out=((64, 16), "f32")), expected)


@everywhere
def test_threads_and_tiles_share_an_array(device):
    @cm.kernel
    def mixed(a, out):
        table, thread = cm.shared((16, 16), cm.float16), cm.local_id(0)
        for i in range(thread, 256, cm.workgroup_size()):
            table[i // 16, i % 16] = i % 5 - i // 64
        cm.barrier()
        acc = cm.Tile.full((64, 16), 0.0)
        for _, stage in cm.pipeline(range(0, a.shape[1], 16), lambda k: a.block((0, k), (64, 16))):
            acc = cm.dot(stage, table, acc) + stage[3, 2]
        sums = cm.shared(64, cm.float32)
        sums.block(0, 64).write(acc.sum(1))
        cm.barrier()
        for i in range(thread, 64, cm.workgroup_size()):
            out[i] = sums[63 - i]

    a, table = whole((64, 48)), (np.arange(256) % 5 - np.arange(256) // 64).reshape(16, 16)
    expected = (exact(a) @ np.tile(table, (3, 1)) + exact(a)[3, 2::16].sum()).sum(1)[::-1]
    assert_equal(run(mixed, device, a, out=((64,), "f32")), expected)


@everywhere
def test_a_kernel_works_in_place(device):
    @cm.kernel
    def in_place(steps, x):
        block = x.block((0, 0), (32, 32))
        before = block.read()
        for _ in range(steps):
            block.write(block.mT.read() + block.read().max(1))
        block.write(block @ block % 7 + before)

    x = whole((32, 32), "f16")
    expected = exact(x)
    for _ in range(2):
        expected = expected.T + keeping(np.max, expected, 1)
    assert_equal(run(in_place, device, 2, out=x), expected @ expected % 7 + x)


@everywhere
def test_a_tile_keeps_its_value_after_a_product_adds_to_it(device):
    @cm.kernel
    def history(a, b, out):
        acc = before = cm.Tile.full((64, 16), 1.0)
        for k, left, right in cm.pipeline(
            range(0, 48, 16), lambda k: (a.block((0, k), (64, 16)), b.block((k, 0), (16, 16)))
        ):
            after = cm.dot(left, right, acc)
            acc, before = (after, acc) if k != 16 else (before, after)
        out.block((0, 0), (64, 16)).write(acc * 3 + before)

    a, b = whole((64, 48)), whole((48, 16))
    last = exact(a[:, 32:]) @ b[32:]
    assert_equal(run(history, device, a, b, out=((64, 16), "f32")), 3 * (1 + last) + 1)


@everywhere
def test_blocks_takes_each_corner_once_for_any_grid(device):
    @cm.kernel
    def count(out):
        for batch, row, column in cm.blocks(out.shape, (1, 2, 8)):
            cm.atomic_add(out[batch].block((row, column), (2, 8)), 1)
        for column in cm.blocks(out.shape[2], 4):
            cm.atomic_add(out[0, 0].block(column, 4), cm.Tile.full(4, 10))

    expected = np.ones((2, 35, 9))
    expected[0, 0] = 11
    for grid in (1, (2, 3, 2), "resident"):
        assert_equal(run(count, device, out=np.zeros((2, 35, 9), "i4"), grid=grid), expected)


@everywhere
def test_a_fill_of_minus_infinity_loses_to_every_number(device):
    @cm.kernel
    def greatest(x, out):
        out.block((0, 0), (19, 1)).write(x.block((0, 0), (19, 64)).read(fill=-math.inf).max(1))

    x = (X - 60000).astype("f2")
    assert_equal(run(greatest, device, x, out=((19, 1), "f32")), keeping(np.max, x, 1))


A, B = whole((64, 48)), whole((48, 32))


def along_k(a, b):
    return cm.pipeline(range(0, a.shape[1], 16), lambda k: (a.block((0, k), (64, 16)), b.block((k, 0), (16, 32))))


def check_product(device, function, expected):
    @cm.kernel
    def written(a, b, out):
        out.block((0, 0), (64, 32)).write(function(a, b))

    assert_equal(run(written, device, A, B, out=((64, 32), "f32")), expected)


@everywhere
def test_a_sum_may_start_from_a_number_and_go_back_to_one(device):
    def restarted(a, b):
        acc = 5
        for k, left, right in along_k(a, b):
            acc = cm.dot(left, right, acc)
            if k == 16:
                last, acc = acc, 1
                for _ in range(2):
                    last = 2.5
                acc += last
        other = 7
        for _, left, right in along_k(a, b):
            other += left @ right
        return acc * 2 + other

    check_product(device, restarted, (3.5 + exact(A[:, 32:]) @ B[32:]) * 2 + 7 + exact(A) @ B)


@everywhere
def test_a_tile_leaves_a_while_loop(device):
    def repeated(a, b):
        acc, turn = cm.Tile.full((64, 32), 0.0), 0
        while turn < 3:
            if turn != 1:
                for _, left, right in along_k(a, b):
                    acc = cm.dot(left, right, acc)
            turn += 1
        while True:
            block = a.block((0, turn), (64, 16))
            turn += 5
            if turn > 10:
                break
        return acc + block @ b.block((0, 0), (16, 32))

    check_product(device, repeated, 2 * exact(A) @ B + exact(A[:, 8:24]) @ B[:16])


@everywhere
def test_a_block_that_a_loop_replaces_is_loaded_on_each_turn(device):
    def swapped(a, b):
        first, second, acc = a.block((0, 0), (64, 16)), a.block((0, 16), (64, 16)), 0.0
        for _, right in cm.pipeline(range(0, 48, 16), lambda k: b.block((k, 0), (16, 32))):
            acc, first, second = cm.dot(first, right, acc), second, first
        return acc

    check_product(device, swapped, exact(np.hstack([A[:, :32], A[:, :16]])) @ B)


@pytest.mark.parametrize("target", ["vulkan", pytest.param("avx2", marks=pytest.mark.slow)])
def test_a_stage_is_a_view_on_every_target_and_steps_may_be_unsigned(target):
    def as_views(a, b):
        acc, steps = 0.0, range(cm.cast(0, "u32"), cm.cast(a.shape[1], "u32"), 16)
        for _, left, right in cm.pipeline(steps, lambda k: (a.block((0, k), (64, 16)), b.block((k, 0), (16, 32)))):
            acc += left.take(lambda row: 63 - row, 64).block((0, 0), (64, 16)) @ right.swapaxes(0, 1).mT * left.ndim
        return acc

    check_product(f"sim:{target}", as_views, 2 * exact(A[::-1]) @ B)


@pytest.mark.parametrize("target", ["sm_80", "avx2"])
def test_map_sees_no_padding(target):
    @cm.kernel
    def looked_up(ids, table, out):
        out.block(0, 37).write((ids.block(0, 37).read() - 1).map(lambda id, _: table[id]))

    ids, table = np.int32(np.arange(37) % 9 + 1), whole((9,), "f32")
    assert_equal(run(looked_up, f"sim:{target}", ids, table, out=((37,), "f32")), table[ids - 1])
