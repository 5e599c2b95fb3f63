"""A linear layer with its bias and ReLU. It runs on any device; COOPMAT_DEVICE chooses one."""

import numpy as np

import coopmat as cm


@cm.kernel
def linear(x: cm.View, w: cm.View, bias: cm.View, out: cm.View, block: cm.Const[tuple]) -> None:
    """`w` is [N, K], in any order and alignment, or a QuantArray."""
    bm, bn, bk = block
    for m, n in cm.blocks(out.shape, (bm, bn)):  # this workgroup's share of the result
        # A block only names a region. The pipeline copies each step's blocks to shared memory, some steps ahead.
        fetch = lambda k: (x.block((m, k), (bm, bk)), w.block((n, k), (bn, bk)))
        acc = cm.Tile.full((bm, bn), 0.0)
        for _, a, b in cm.pipeline(range(0, x.shape[1], bk), fetch):
            acc = cm.dot(a, b.mT, acc)
        out.block((m, n), (bm, bn)).write(cm.relu(acc + bias.block(n, bn).read()))


# No size is a multiple of the block: what lies past an edge reads as zero, and is never written.
m, n, k = 100, 37, 88
random, device = np.random.default_rng(0), cm.device()
x, w, bias = (random.standard_normal(shape).astype(np.float16) for shape in [(m, k), (n, k), n])
out = np.empty((m, n), np.float32)

# This block fits every device. Large products want a larger one, such as (128, 256, 64) on an H100; `tune` finds it.
block = 64, 32, 32
linear.launch(x, w, bias, out, block, grid="resident", device=device)

np.testing.assert_allclose(out, np.maximum(x.astype(np.float64) @ w.T + bias, 0), atol=1e-4)
print(f"{m}×{n}×{k} is right on {device}")
print(linear.compile(x, w, bias, out, block, target=device.target).report)
