"""Fused causal attention with an online softmax: the scores never reach memory. It runs on any device."""

import math

import numpy as np

import coopmat as cm


@cm.kernel
def attention(q: cm.View, k: cm.View, v: cm.View, out: cm.View, mma: cm.MmaConfig, width: cm.Const[int]) -> None:
    head, first = cm.workgroup_id(1), cm.workgroup_id(0) * mma.m
    queries = [mma.a.load(q[head], first, start) for start in cm.unroll(0, width, mma.k)]
    results = [mma.acc.fill(0) for _ in cm.unroll(0, width, mma.n)]
    # One number for each row. They broadcast against whole fragments.
    greatest, total = mma.acc.reduced(1).fill(-1e30), mma.acc.reduced(1).fill(0)

    def scores_from(key):
        acc = mma.acc.fill(0)
        for step, query in enumerate(queries):
            acc = cm.mul_add(query, mma.b.load(k[head].mT, step * mma.k, key), acc)
        return acc.map(lambda x, row, column: x / math.sqrt(width) if key + column <= first + row else -1e30)

    for key in range(0, first + mma.m, mma.k):
        scores = [scores_from(key + offset) for offset in cm.unroll(0, mma.k, mma.n)]
        previous, greatest = greatest, max(greatest, *(each.max(1) for each in scores))
        weights, decay = [cm.exp(each - greatest) for each in scores], cm.exp(previous - greatest)
        total = total * decay + sum(each.sum(1) for each in weights)
        left = mma.a.cast(*weights)  # accumulators become the next product's A
        for tile, result in enumerate(results):
            results[tile] = cm.mul_add(left, mma.b.load(v[head], key, tile * mma.n), result * decay)

    for tile, result in enumerate(results):
        (result / total).store(out[head], first, tile * mma.n)


heads, length, width = 2, 45, 16
q, k, v = np.random.default_rng(0).standard_normal((3, heads, length, width)).astype(np.float16)
out = np.empty((heads, length, width), np.float32)

device = cm.device()
mma = device.target.find_mma(cm.float16, acc=cm.float32)
attention.launch(q, k, v, out, mma, width, grid=(cm.cdiv(length, mma.m), heads), device=device)

weights = np.tril(np.exp(q.astype(np.float64) @ k.mT / math.sqrt(width)))
np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=2e-3)
print(f"Attention is right on {device}, with {mma}")
