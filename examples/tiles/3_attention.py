"""Causal attention with an online softmax: the scores never reach global memory. It runs on any device."""

import math

import numpy as np

import coopmat as cm


@cm.kernel(fast_math=True)
def flash(q: cm.View, k: cm.View, v: cm.View, out: cm.View, block: cm.Const[tuple]) -> None:
    """For as many keys as queries. Several heads of `q` may share one of `k` and `v`."""
    (bm, bn, d), head = block, cm.workgroup_id(1)
    m, group = cm.workgroup_id(0) * bm, head // (q.shape[0] // k.shape[0])
    queries = q[head].block((m, 0), (bm, d))  # named outside the loop, so it is loaded once
    # For each query: the weighted values so far, its greatest score, and the sum of its weights.
    acc, top, total = cm.Tile.full((bm, d), 0.0), cm.Tile.full((bm, 1), -1e30), cm.Tile.full((bm, 1), 0.0)
    fetch = lambda j: (k[group].block((j, 0), (bn, d)), v[group].block((j, 0), (bn, d)))
    for j, keys, values in cm.pipeline(range(0, min(m + bm, k.shape[1]), bn), fetch):
        s = queries @ keys.mT * (math.log2(math.e) / d**0.5)
        if j + bn > m:  # only the blocks on the diagonal pay for the mask
            rows, columns = s.indices()
            s = cm.where(j + columns <= m + rows, s, -1e30)
        old, top = top, cm.maximum(top, s.max(1))
        p, decay = cm.exp2(s - top), cm.exp2(old - top)
        total, acc = total * decay + p.sum(1), cm.dot(p.astype(values.dtype), values, acc * decay)
    out[head].block((m, 0), (bm, d)).write(acc / total)


heads, length, width = 2, 70, 32
random, device = np.random.default_rng(0), cm.device()
q, k, v = (random.standard_normal((count, length, width)).astype(np.float16) for count in (heads, 1, 1))
out = np.empty_like(q)

rows = 64 if device.target.hardware_mma else 32  # on an H100, long sequences want (128, 128, width)
flash.launch(q, k, v, out, (rows, 32, width), grid=(cm.cdiv(length, rows), heads), device=device)

weights = np.exp(q.astype(np.float64) @ k[0].T / width**0.5) * np.tri(length)
np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v[0], atol=3e-3)
print(f"Attention is right on {device}")
