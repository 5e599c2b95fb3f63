"""A Llama-style MLP on 4-bit weights, with gate, up and activation in one kernel. It runs on any device."""

import numpy as np

import coopmat as cm


@cm.kernel
def gate_and_up(x: cm.View, gate: cm.View, up: cm.View, hidden: cm.View, block: cm.Const[tuple]) -> None:
    """Nothing here knows the scheme: `dot` decodes a quantized block, and a dense one would do as well."""
    bm, bn, bk = block
    for m, n in cm.blocks(hidden.shape, (bm, bn)):
        # A pipeline brings any number of blocks. Both products read the one copy of `x`.
        fetch = lambda k: (x.block((m, k), (bm, bk)), gate.block((n, k), (bn, bk)), up.block((n, k), (bn, bk)))
        gates = ups = cm.Tile.full((bm, bn), 0.0)
        for _, inputs, g, u in cm.pipeline(range(0, x.shape[1], bk), fetch):
            gates, ups = cm.dot(inputs, g.mT, gates), cm.dot(inputs, u.mT, ups)
        hidden.block((m, n), (bm, bn)).write(cm.silu(gates) * ups)


tokens, width, inner = 5, 96, 44
random, device = np.random.default_rng(0), cm.device()
x = cm.asarray(random.standard_normal((tokens, width)).astype(np.float16), device=device)
gate, up, down = (
    cm.quantize(random.standard_normal(shape) / np.sqrt(shape[1]), "q4s,block=32,scale=f16", device=device)
    for shape in [(inner, width), (inner, width), (width, inner)]
)

hidden = cm.empty((tokens, inner), cm.float16, device=device)
gate_and_up.launch(x, gate, up, hidden, (16, 32, 32), grid="resident")
out = cm.matmul(hidden, down.mT)

gates, ups = (x.numpy().astype(np.float64) @ each.numpy().T for each in (gate, up))
np.testing.assert_allclose(out.numpy(), gates / (1 + np.exp(-gates)) * ups @ down.numpy().T, atol=4e-3)
print(f"The MLP is right on {device}, with {gate.scheme} weights")
