"""Each expert multiplies the tokens that chose it, which are gathered and scattered in the kernel, on any device.

`../8_mixture_of_experts.py` also routes the tokens on the device. The library's is `coopmat.grouped_matmul`.
"""

import numpy as np

import coopmat as cm


@cm.kernel
def experts(x: cm.View, w: cm.View, tokens: cm.View, bounds: cm.View, out: cm.View, block: cm.Const[tuple]) -> None:
    """`tokens` are sorted by expert, and expert `e` has those from `bounds[e]` up to `bounds[e + 1]`."""
    (bm, bn, bk), expert = block, cm.workgroup_id(1)
    own = tokens[bounds[expert] : bounds[expert + 1]]
    # These views end where `own` does, so a last block neither reads nor writes another expert's rows.
    inputs, results = x.take(own), out.take(own)
    # The kernel uses the grid's second axis itself, so `blocks` shares the work out along the first.
    for m, n in cm.blocks(results.shape, (bm, bn)):
        fetch = lambda k: (inputs.block((m, k), (bm, bk)), w[expert].block((n, k), (bn, bk)))
        acc = cm.Tile.full((bm, bn), 0.0)
        for _, a, b in cm.pipeline(range(0, x.shape[1], bk), fetch):
            acc = cm.dot(a, b.mT, acc)
        results.block((m, n), (bm, bn)).write(acc)


count, width, inner = 90, 64, 40
random, device = np.random.default_rng(0), cm.device()
x = random.standard_normal((count, width)).astype(np.float16)
w = cm.quantize(random.standard_normal((4, inner, width)) / np.sqrt(width), "q8_0", device=device)
choices = random.choice(4, count, p=[0.1, 0, 0.8, 0.1])  # one expert gets no token, and one more than a block
tokens, bounds = np.argsort(choices).astype(np.int32), np.searchsorted(np.sort(choices), range(5)).astype(np.int32)

out = np.empty((count, inner), np.float32)
experts.launch(x, w, tokens, bounds, out, (32, 32, 32), grid=(2, 4))

np.testing.assert_allclose(out, np.einsum("tk,tnk->tn", x.astype(np.float64), w.numpy()[choices]), atol=2e-3)
print(f"The products are right on {device}; the experts got {np.diff(bounds).tolist()} tokens")
