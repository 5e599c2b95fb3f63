"""`mma` fragments tell which lane holds what, so 4-bit weights can be decoded straight into registers.

`coopmat layout sm_80` draws the layouts.
"""

import numpy as np

import coopmat as cm


@cm.kernel
def multiply_packed(x: cm.View, words: cm.View, out: cm.View, mma: cm.MmaConfig) -> None:
    """`words[k // 8, n]` holds eight weights along K, each with an offset of 8."""
    column = cm.workgroup_id(0) * mma.n
    acc = mma.acc.fill(0)
    for start in range(0, x.shape[1], mma.k):
        weights = []
        for element in cm.unroll(mma.b.length):
            k, n = mma.b.coordinates(element)
            weights.append((words[(start + k) // 8, column + n] >> k % 8 * 4 & 15) - 8)
        acc = cm.mul_add(mma.a.load(x, 0, start), mma.b.from_elements(weights), acc)
    acc.store(out, 0, column)


m, n, k = 5, 24, 64
random = np.random.default_rng(0)
x, weights = random.standard_normal((m, k)).astype(np.float16), random.integers(-8, 8, (k, n))
words = sum((weights[i::8] + 8) << 4 * i for i in range(8)).astype(np.int32)
out = np.empty((m, n), np.float32)

device = cm.device()
if not any(each.kind == "mma" and each.shape == (16, 8, 16) for each in device.target.mma):
    device = cm.device("sim:sm_80")
mma = device.target.find_mma(cm.float16, acc=cm.float32, shape=(16, 8, 16), kind="mma")
multiply_packed.launch(x, words, out, mma, grid=n // mma.n, device=device)

np.testing.assert_allclose(out, x.astype(np.float64) @ weights, atol=1e-3)
print(f"Right on {device}. Lane 5 holds B's", [mma.b.layout.coordinates(5, i) for i in range(mma.b.length)])
