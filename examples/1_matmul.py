"""A tensor-core matmul in ten lines. It runs on any device; COOPMAT_DEVICE chooses one."""

import numpy as np

import coopmat as cm


@cm.kernel
def matmul(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig) -> None:
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    acc = mma.acc.fill(0)
    for k in range(0, a.shape[1], mma.k):
        acc = cm.mul_add(mma.a.load(a, row, k), mma.b.load(b, k, column), acc)
    acc.store(out, row, column)


# No size is a multiple of the tile: loads past an edge read zero, and stores there are dropped.
m, n, k = 50, 37, 45
random = np.random.default_rng(0)
a, b = random.standard_normal((m, k)).astype(np.float16), random.standard_normal((k, n)).astype(np.float16)
out = np.empty((m, n), np.float32)

device = cm.device()
mma = device.target.find_mma(cm.float16, acc=cm.float32)
matmul.launch(a, b, out, mma, grid=(cm.cdiv(m, mma.m), cm.cdiv(n, mma.n)), device=device)

np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-4)
print(f"{m}×{n}×{k} is right on {device}, with {mma}")
