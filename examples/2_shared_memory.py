"""Four subgroups share their tiles, so that each element is read from global memory half as often."""

import numpy as np

import coopmat as cm


def stage(tile: cm.View, matrix: cm.View, row, column) -> None:
    """A helper is an ordinary function. The workgroup fills `tile`, eight neighbours at a time."""
    rows, columns = tile.shape
    for i in range(cm.local_id(0) * 8, rows * columns, cm.workgroup_size() * 8):
        down, across = divmod(i, columns)
        tile.store((down, across), matrix.load((row + down, column + across), 8))


@cm.kernel
def matmul(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig, depth: cm.Const[int], epilogue) -> None:
    a_tile, b_tile = cm.shared((2 * mma.m, depth), a.dtype), cm.shared((depth, 2 * mma.n), b.dtype)
    row, column = cm.workgroup_id(0) * 2 * mma.m, cm.workgroup_id(1) * 2 * mma.n
    down, across = cm.subgroup_id() // 2 * mma.m, cm.subgroup_id() % 2 * mma.n
    acc = mma.acc.fill(0)
    for start in range(0, a.shape[1], depth):
        stage(a_tile, a, row, start)
        stage(b_tile, b, start, column)
        cm.barrier()
        for k in cm.unroll(0, depth, mma.k):
            acc = cm.mul_add(mma.a.load(a_tile, down, k), mma.b.load(b_tile, k, across), acc)
        cm.barrier()
    epilogue(acc).store(out, row + down, column + across)


m, n, k = 50, 40, 72
random = np.random.default_rng(0)
a, b = random.standard_normal((m, k)).astype(np.float16), random.standard_normal((k, n)).astype(np.float16)
out = np.empty((m, n), np.float32)

device = cm.device()
mma = device.target.find_mma(cm.float16, acc=cm.float32)
grid = cm.cdiv(m, 2 * mma.m), cm.cdiv(n, 2 * mma.n)
matmul.launch(a, b, out, mma, 2 * mma.k, lambda x: cm.relu(x - 1), grid=grid, subgroups=4, device=device)

np.testing.assert_allclose(out, np.maximum(a.astype(np.float64) @ b - 1, 0), atol=1e-4)
print(f"relu(a @ b - 1) is right on {device}")
