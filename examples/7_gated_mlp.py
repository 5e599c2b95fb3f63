"""A Llama-style MLP on 4-bit weights, with gate, up and activation in one kernel. It runs on any device."""

import numpy as np

import coopmat as cm


@cm.kernel
def gate_and_up(x: cm.View, gate: cm.View, up: cm.View, hidden: cm.View, mma: cm.MmaConfig) -> None:
    """Nothing here knows the scheme: a quantized view decodes as it is read, and a dense one would do as well."""
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    gates, ups = mma.acc.fill(0), mma.acc.fill(0)
    for k in range(0, x.shape[1], mma.k):
        inputs = mma.a.load(x, row, k)  # loaded once for both products
        gates = cm.mul_add(inputs, mma.b.load(gate.mT, k, column), gates)
        ups = cm.mul_add(inputs, mma.b.load(up.mT, k, column), ups)
    (cm.silu(gates) * ups).store(hidden, row, column)


tokens, width, inner = 5, 72, 44
random, device = np.random.default_rng(0), cm.device()
x = cm.asarray(random.standard_normal((tokens, width)).astype(np.float16), device=device)
gate, up, down = (
    cm.quantize(random.standard_normal(shape) / np.sqrt(shape[1]), "q4s,block=32,scale=f16", device=device)
    for shape in [(inner, width), (inner, width), (width, inner)]
)

mma = device.target.find_mma(cm.float16, acc=cm.float32)
hidden = cm.empty((tokens, inner), cm.float16, device=device)
gate_and_up.launch(x, gate, up, hidden, mma, grid=(cm.cdiv(tokens, mma.m), cm.cdiv(inner, mma.n)))
out = cm.matmul(hidden, down.mT)

gates, ups = (x.numpy().astype(np.float64) @ each.numpy().T for each in (gate, up))
np.testing.assert_allclose(out.numpy(), gates / (1 + np.exp(-gates)) * ups @ down.numpy().T, atol=4e-3)
print(f"The MLP is right on {device}, with {gate.scheme} weights")
