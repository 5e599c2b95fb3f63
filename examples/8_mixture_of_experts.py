"""A mixture-of-experts layer on quantized weights. It runs on any device.

Only the device learns how many tokens each expert gets. Every grid and array is sized for the worst case, so the
host queues the whole layer without waiting for any of it.
"""

import numpy as np

import coopmat as cm

TOP, THREADS = 2, 64


@cm.kernel
def clear(counts: cm.View) -> None:
    counts.store(cm.global_id(0), 0)


@cm.kernel
def route(scores: cm.View, counts: cm.View, choices: cm.View, ranks: cm.View, shares: cm.View) -> None:
    """A thread takes a token's best experts, and a place in the queue for each."""
    token, picks = cm.global_id(0), []
    if token >= scores.shape[0]:
        return
    for pick in cm.unroll(TOP):
        best, greatest = 0, -3e38
        for expert in range(scores.shape[1]):
            taken = sum(expert == earlier for earlier, _ in picks)
            if taken == 0 and scores[token, expert] > greatest:
                best, greatest = expert, scores[token, expert]
        picks.append((best, greatest))
        choices[token, pick], ranks[token, pick] = best, cm.atomic_add(counts, best, 1)
    weights = [cm.exp(score - picks[0][1]) for _, score in picks]
    for pick, weight in enumerate(weights):
        shares[token, pick] = weight / sum(weights)


@cm.kernel
def group(x: cm.View, counts: cm.View, choices: cm.View, ranks: cm.View, rows: cm.View, grouped: cm.View) -> None:
    """A workgroup copies a token to its row for one expert. Each expert's rows follow those of the one before."""
    token, pick = cm.workgroup_id(0), cm.workgroup_id(1)
    row = ranks[token, pick]
    for expert in range(choices[token, pick]):
        row += counts[expert]
    if cm.local_id(0) == 0:
        rows[token, pick] = row
    for column in range(cm.local_id(0), x.shape[1], THREADS):
        grouped[row, column] = x[token, column]


@cm.kernel
def multiply(x: cm.View, weights: cm.View, counts: cm.View, out: cm.View, mma: cm.MmaConfig, activation) -> None:
    """Tiles are numbered through all the experts' rows, and none spans two experts."""
    expert, start, row, column = 0, 0, cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    while expert < counts.shape[0] and row >= counts[expert]:
        row -= cm.cdiv(counts[expert], mma.m) * mma.m
        start += counts[expert]
        expert += 1
    if expert < counts.shape[0]:
        # The slices end with the expert's rows, so a last tile neither reads nor writes the next one's.
        stop, acc = start + counts[expert], mma.acc.fill(0)
        for k in range(0, x.shape[1], mma.k):
            acc = cm.mul_add(mma.a.load(x[start:stop], row, k), mma.b.load(weights[expert].mT, k, column), acc)
        activation(acc).store(out[start:stop], row, column)


@cm.kernel
def combine(results: cm.View, rows: cm.View, shares: cm.View, out: cm.View) -> None:
    """Each token gathers its results, so the order in which the queues filled changes no bit."""
    token = cm.workgroup_id(0)
    for column in range(cm.local_id(0), out.shape[1], THREADS):
        out[token, column] = sum(shares[token, pick] * results[rows[token, pick], column] for pick in cm.unroll(TOP))


def layer(x: cm.Array, router: cm.Array, up: cm.QuantArray, down: cm.QuantArray) -> cm.Array:
    (tokens, width), experts, device = x.shape, len(router), x.device
    counts, shares = cm.empty(experts, cm.int32, device=device), cm.empty((tokens, TOP), device=device)
    choices, ranks, rows = (cm.empty((tokens, TOP), cm.int32, device=device) for _ in range(3))
    grouped, out = (cm.empty((count, width), x.dtype, device=device) for count in (tokens * TOP, tokens))
    mma = device.target.find_mma(x.dtype, acc=cm.float32)

    clear.launch(counts, grid=cm.cdiv(experts, THREADS), workgroup=THREADS)
    scores = cm.matmul(x, router.mT, out_dtype=cm.float32)
    route.launch(scores, counts, choices, ranks, shares, grid=cm.cdiv(tokens, THREADS), workgroup=THREADS)
    group.launch(x, counts, choices, ranks, rows, grouped, grid=(tokens, TOP), workgroup=THREADS)
    tiles = tokens * TOP // mma.m + experts  # each expert may end in a partial one
    for weights, activation in [(up, cm.silu), (down, lambda acc: acc)]:
        inputs, grouped = grouped, cm.empty((tokens * TOP, weights.shape[1]), x.dtype, device=device)
        multiply.launch(
            inputs, weights, counts, grouped, mma, activation, grid=(tiles, cm.cdiv(weights.shape[1], mma.n))
        )
    combine.launch(grouped, rows, shares, out, grid=tokens, workgroup=THREADS)
    return out


tokens, width, inner, experts = 23, 24, 20, 4
random, device = np.random.default_rng(0), cm.device()
x, router = (random.standard_normal((count, width)).astype(np.float16) for count in (tokens, experts))
x[:, 0], router[:, 0] = 4, [0, -9, 1, 0]  # one expert gets no token, and one gets more than a tile
up, down = (
    cm.quantize(random.standard_normal(shape) / np.sqrt(shape[2]), "q8_0", device=device)
    for shape in [(experts, inner, width), (experts, width, inner)]
)
out = layer(cm.asarray(x, device=device), cm.asarray(router, device=device), up, down)

scores, hidden = x.astype(np.float64) @ router.T, x.astype(np.float64) @ up.numpy().mT
shares = np.exp(scores) * (scores >= np.sort(scores)[:, [-TOP]])
results = hidden / (1 + np.exp(-hidden)) @ down.numpy().mT
np.testing.assert_allclose(out.numpy(), np.einsum("te,etw->tw", shares, results) / shares.sum(1)[:, None], atol=6e-3)
print(f"The layer is right on {device}; its experts got {np.count_nonzero(shares, axis=0).tolist()} tokens")
