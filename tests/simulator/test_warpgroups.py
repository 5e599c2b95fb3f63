"""wgmma and register reallocation."""

import numpy as np
import pytest
from simulator.planted import caught, numbers, run

import coopmat as cm

Bug = cm.Const[object]
MMA = cm.target("sm_90a").find_mma(cm.float16, acc=cm.float32, kind="wgmma", shape=(64, 8, 16))


def staged(x):
    """The rows of `x`, in shared memory."""
    tile = cm.shared((64, 16), x.dtype, swizzle=32)
    tile.store((cm.local_id() // 2, cm.local_id() % 2 * 8), x.load((cm.local_id() // 2, cm.local_id() % 2 * 8), 8))
    return tile


@pytest.mark.parametrize(
    ("bug", "lines", "says"),
    [
        ("no proxy fence", ["product"], "missing proxy fence"),
        ("no barrier", ["product"], "race"),
        ("no fence", ["product"], "missing wgmma fence.*first wgmma"),
        ("stale fence", ["product", "read"], "missing wgmma fence.*used its accumulator"),
        ("no commit", ["read", "product"], "missing wait.*may still be updating"),
        ("short wait", ["read", "product"], "missing wait.*may still be updating"),
        ("undefined sum", ["product", "declared"], "uninitialized memory.*accumulate=False"),
        ("undefined read", ["early", "declared"], "uninitialized memory.*reads the accumulator"),
        ("other tiles", ["product"], "divergent control.*other tiles"),
    ],
)
def test_a_product_is_fenced_before_and_waited_for_after(bug, lines, says):
    @cm.kernel
    def kernel(bug: Bug, x, out):
        tile = staged(x)
        if bug != "no proxy fence":
            cm.proxy_fence()
        if bug != "no barrier":
            cm.barrier()
        acc = cm.Accumulator(MMA.acc)  # declared
        if bug == "undefined read":
            acc.value.store(out)  # early
        for step in range(2):
            if bug != "no fence" and (bug != "stale fence" or step == 0):
                cm.wgmma_fence()
            b = tile.window((cm.subgroup_id() * 8 * (bug == "other tiles"), 0), (8, 16)).mT
            acc.mul_add(tile, b, accumulate=step > 0 or bug == "undefined sum")  # product
            if bug != "no commit":
                cm.wgmma_commit()
            cm.wgmma_wait(int(bug == "short wait"))
            acc.value.store(out)  # read

    x, out = numbers((64, 16), np.float16), numbers((64, 8))
    caught(kernel, x, out, bug=bug, workgroup=128, at=lines, says=says)
    np.testing.assert_array_equal(out, 2 * (x @ x[:8].T))


@pytest.mark.parametrize(
    ("bug", "lines", "says"),
    [
        ("overwrites", ["write", "product"], "missing wait.*may still be read by the wgmma that warpgroup 0"),
        ("ends", ["product"], "early exit.*wgmma may be running"),
    ],
)
def test_one_threads_wait_frees_the_tiles_of_its_whole_warpgroup(bug, lines, says):
    @cm.kernel
    def kernel(bug: Bug, x):
        tile, acc = staged(x), cm.Accumulator(MMA.acc)
        cm.proxy_fence()
        cm.barrier()
        cm.wgmma_fence()
        acc.mul_add(tile, tile[:8].mT, accumulate=False)  # product
        cm.wgmma_commit()
        cm.wgmma_wait(int(bool(bug)))
        if cm.local_id() == 0 and bug != "ends":
            tile[63, 0] = 0  # write

    caught(kernel, numbers((64, 16), np.float16), bug=bug, workgroup=128, at=lines, says=says)


@pytest.mark.parametrize(
    ("bug", "says"),
    [("early fence", "missing wgmma fence.*wrote its A fragment"), ("short wait", "missing wait.*has rewritten")],
)
def test_an_operand_in_registers_is_fenced_and_left_alone(bug, says):
    @cm.kernel
    def kernel(bug: Bug, x):
        tile, acc = staged(x), cm.Accumulator(MMA.acc.fill(0))
        cm.proxy_fence()
        cm.barrier()
        for _ in range(2):
            if bug == "early fence":
                cm.wgmma_fence()
            a = MMA.a.load(tile)  # other
            if bug != "early fence":
                cm.wgmma_fence()
            acc.mul_add(a, tile[:8].mT)  # bug
            cm.wgmma_commit()
            cm.wgmma_wait(int(bug == "short wait"))

    caught(kernel, numbers((64, 16), np.float16), bug=bug, workgroup=128, at=["bug", "other"], says=says)


@pytest.mark.parametrize(
    ("bug", "line", "says"),
    [
        ("fence", "fence", "divergent control: subgroups 0-2 .* without subgroup 3"),
        ("commit", "wait", "deadlock.*for subgroup 3 to reach the `wgmma_commit"),
    ],
)
def test_the_whole_warpgroup_takes_part(bug, line, says):
    @cm.kernel
    def kernel(bug: Bug):
        if cm.subgroup_id() < 3 or not bug:
            cm.wgmma_fence()  # fence
            if bug != "fence":
                cm.wgmma_commit()
                cm.wgmma_wait()  # wait

    caught(kernel, bug=bug, workgroup=128, at=[line], says=says)


def test_asking_for_more_registers_than_were_released_hangs():
    @cm.kernel
    def kernel(bug: Bug):
        if cm.subgroup_id() < 4:
            cm.reallocate_registers(40)
        else:
            cm.reallocate_registers(240 if bug else 232)  # bug

    caught(kernel, workgroup=384, says="deadlock.*from 168 registers a thread to 240")


def test_an_increase_cannot_lower_the_count_of_registers():
    @cm.kernel
    def kernel(bug: Bug):
        if cm.subgroup_id() < 8:
            cm.reallocate_registers(40)
        else:
            cm.reallocate_registers(232)
            cm.reallocate_registers(200 if bug else 240)  # bug

    caught(kernel, workgroup=384, says="wrong register count.*from 232 registers to 200")


def test_a_sum_of_fp8_products_keeps_only_13_bits():
    mma = cm.target("sm_90a").find_mma(cm.float8_e4m3, kind="wgmma", shape=(64, 8, 32))

    @cm.kernel
    def kernel(start, out):
        tile = cm.shared((8, 32), cm.float8_e4m3, swizzle=32)
        for row in range(cm.subgroup_id(), 8, 4):
            tile[row, cm.lane_id()] = cm.lane_id() < row
        cm.proxy_fence()
        cm.barrier()
        cm.mul_add(mma.a.fill(1), tile.mT, mma.acc.fill(start)).store(out)

    out = numbers((64, 8))
    run(kernel, 2.0**15, out, workgroup=128)
    assert (out - 2**15 == [0, 0, 0, 0, 4, 4, 4, 4]).all()
