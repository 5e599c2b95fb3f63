"""One warpgroup feeds a ring of tiles with TMA while another multiplies them with wgmma.

Without a Hopper GPU it runs in the simulator, which also checks every wait.
"""

import numpy as np

import coopmat as cm

STAGES, DEPTH = 3, 64


@cm.kernel
def matmul(a: cm.View, b: cm.View, out: cm.View, mma: cm.MmaConfig) -> None:
    a_tiles = cm.shared((STAGES, mma.m, DEPTH), a.dtype, swizzle=128)
    b_tiles = cm.shared((STAGES, DEPTH, mma.n), b.dtype, swizzle=128)
    full, empty = cm.mbarriers(STAGES, arrivals=1), cm.mbarriers(STAGES, arrivals=128)
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    steps = cm.cdiv(a.shape[1], DEPTH)

    if cm.subgroup_id() >= 4:
        if cm.local_id(0) == 128:
            for step in range(steps):
                lap, stage = divmod(step, STAGES)
                empty[stage].wait(lap + 1)  # passes at once on the first lap
                full[stage].arrive(expect_bytes=(mma.m + mma.n) * DEPTH * a.dtype.itemsize)
                cm.tma_load(a_tiles[stage], a, (row, step * DEPTH), full[stage])
                cm.tma_load(b_tiles[stage], b, (step * DEPTH, column), full[stage])
        return

    acc = cm.Accumulator(mma.acc.fill(0))
    for step in range(steps):
        lap, stage = divmod(step, STAGES)
        full[stage].wait(lap)
        cm.wgmma_fence()
        for k in cm.unroll(0, DEPTH, mma.k):
            acc.mul_add(a_tiles[stage, :, k:], b_tiles[stage, k:])
        cm.wgmma_commit()
        cm.wgmma_wait(1)  # this step's products stay in flight, and the previous step's tiles are free
        if step > 0:
            empty[(step - 1) % STAGES].arrive()
    cm.wgmma_wait()
    acc.value.store(out, row, column)


# TMA needs rows that start at multiples of 16 bytes. It fills what lies past an edge with zeros.
m, n, k = 100, 120, 328
random = np.random.default_rng(0)
a, b = random.standard_normal((m, k)).astype(np.float16), random.standard_normal((k, n)).astype(np.float16)
out = np.empty((m, n), np.float32)

device = cm.device()
if not device.target.has(cm.Feature.WGMMA):
    device = cm.device("sim:sm_90a")
mma = device.target.find_mma(cm.float16, acc=cm.float32, shape=(64, 128, 16), kind="wgmma")
matmul.launch(a, b, out, mma, grid=(cm.cdiv(m, mma.m), cm.cdiv(n, mma.n)), subgroups=8, device=device)

np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)
print(f"{m}×{n}×{k} is right on {device}, with {mma}")
