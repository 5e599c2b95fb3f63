"""Threads take turns on one core, so all that a thread holds must survive a barrier."""

import numpy as np
import pytest

import coopmat as cm


def rotate(tile, value):
    """The next thread's value."""
    tile[cm.local_id()] = value
    cm.barrier()
    result = tile[(cm.local_id() + 1) % cm.workgroup_size()]
    cm.barrier()
    return result


def numbers(workgroups, threads):
    return np.random.default_rng(0).integers(-1000, 1000, (workgroups, threads), dtype=np.int32)


@pytest.mark.parametrize("threads", [2, 37, 1024])
def test_a_scan_with_barriers_in_a_while_loop(cpu, threads):
    @cm.kernel
    def scan(x: cm.View):
        me, tile = cm.local_id(), cm.shared(cm.workgroup_size(), cm.int32)
        total, distance = x[cm.workgroup_id(), me], 1
        while distance < cm.workgroup_size():
            tile[me] = total
            cm.barrier()
            if me >= distance:
                total += tile[me - distance]
            cm.barrier()
            distance *= 2
        x[cm.workgroup_id(), me] = total

    x = numbers(7, threads)
    expected = x.cumsum(1)
    scan.launch(x, grid=7, workgroup=threads, device=cpu)
    np.testing.assert_array_equal(x, expected)


def test_barriers_under_branches_with_break_and_continue(cpu):
    @cm.kernel
    def kernel(x: cm.View, script: cm.View):
        tile, value = cm.shared(cm.workgroup_size(), cm.int32), x[cm.workgroup_id(), cm.local_id()]
        for step in range(script.shape[1]):
            command = script[cm.workgroup_id(), step]
            before = value * 3 + cm.local_id()
            if command == 0:
                continue
            if command == 1:
                value = rotate(tile, value) + step
            elif command == 9:
                value = rotate(tile, value)
                break
            else:
                for inner in range(command):
                    value = rotate(tile, value) - inner
            value ^= before
        x[cm.workgroup_id(), cm.local_id()] = value

    x, script = numbers(12, 10), np.random.default_rng(1).choice(np.int32([0, 0, 1, 1, 2, 3, 9]), (12, 6))
    expected = x.copy()
    for value, commands in zip(expected, script, strict=True):
        for step, command in enumerate(commands):
            before = value * 3 + np.arange(10)
            if command == 9:
                value[:] = np.roll(value, -1)
                break
            if command:
                value[:] = (np.roll(value, -command) + (step if command == 1 else -sum(range(command)))) ^ before
    kernel.launch(x, script, grid=12, workgroup=10, device=cpu)
    np.testing.assert_array_equal(x, expected)


def test_a_variable_that_only_some_threads_change_is_not_shared(cpu):
    @cm.kernel
    def kernel(out: cm.View):
        flag, turns, last = 0, 0, -1
        if cm.local_id() % 3 == 0:
            flag = 1
        for step in range(8):
            if step > cm.local_id():
                break
            turns += 1
        for step in range(cm.local_id()):
            last = step
        cm.barrier()
        out[cm.local_id(), 0], out[cm.local_id(), 1], out[cm.local_id(), 2] = flag, turns, last

    out = np.zeros((11, 3), np.int32)
    kernel.launch(out, grid=1, workgroup=11, device=cpu)
    assert out.tolist() == [[me % 3 == 0, min(me + 1, 8), me - 1] for me in range(11)]


def test_threads_may_skip_the_rest_of_a_pass_after_its_barriers(cpu):
    @cm.kernel
    def kernel(x: cm.View):
        tile, value = cm.shared(cm.workgroup_size(), cm.int32), x[cm.workgroup_id(), cm.local_id()]
        for step in range(5):
            value = rotate(tile, value)
            if value % 2 == 0:
                continue
            value = value * 3 + step
        x[cm.workgroup_id(), cm.local_id()] = value

    x = numbers(5, 9)
    expected = x.copy()
    for step in range(5):
        expected = np.roll(expected, -1, 1)
        expected = np.where(expected % 2, expected * 3 + step, expected)
    kernel.launch(x, grid=5, workgroup=9, device=cpu)
    np.testing.assert_array_equal(x, expected)


def test_a_thread_that_has_returned_stays_out(cpu):
    """No target promises this, but a CPU must not resume such a thread with whatever its slots held."""

    @cm.kernel
    def kernel(x: cm.View, count):
        if cm.local_id() >= count:
            return
        tile = cm.shared(cm.workgroup_size(), cm.int32)
        tile[cm.local_id()] = x[cm.local_id()]
        cm.barrier()
        x[cm.local_id()] = tile[count - 1 - cm.local_id()]

    x = np.arange(16, dtype=np.int32)
    kernel.launch(x, 5, grid=1, workgroup=16, device=cpu)
    assert x.tolist() == [4, 3, 2, 1, 0, *range(5, 16)]


def test_private_arrays_and_every_kind_of_value_survive(cpu):
    @cm.kernel
    def kernel(x: cm.View, out: cm.View):
        me, counts = cm.local_id(), cm.private(5, cm.int32)
        row = x.load((me, 0), 4)
        held = [row.astype(dtype) for dtype in (cm.int8, cm.float16, cm.bfloat16, cm.float64, cm.int64)]
        large, first = row > 9, row[0] > 9
        for lane in row:
            counts[lane.astype(cm.int32) % 5] += 1
            cm.barrier()
        total = sum(each.astype(cm.float32) for each in held) + large + first
        out.store((me, 0), total + 1000 * counts[me % 5])

    x, out = np.random.default_rng(2).integers(0, 20, (13, 4)).astype(np.float32), np.zeros((13, 4), np.float32)
    kernel.launch(x, out, grid=1, workgroup=13, device=cpu)
    counts = (x % 5 == np.arange(13)[:, None] % 5).sum(1, keepdims=True)
    np.testing.assert_array_equal(out, 5 * x + (x > 9) + (x[:, :1] > 9) + 1000 * counts)


def test_a_thread_reads_what_it_has_just_written(cpu):
    """Vectorizing across threads tempts the compiler to merge these accesses, and so to move the read."""

    @cm.kernel
    def kernel(pairs: cm.View, other: cm.View, out: cm.View):
        me = cm.local_id()
        pairs[2 * me] = me + 1
        other[me] = 5
        out[me] = pairs[2 * me]
        pairs[2 * me + 1] = me + 7

    pairs, other, out = (np.zeros(size, np.int32) for size in (512, 256, 256))
    kernel.launch(pairs, other, out, grid=1, workgroup=256, device=cpu)
    np.testing.assert_array_equal(out, np.arange(256) + 1)
