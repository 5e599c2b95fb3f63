"""A workgroup holds a whole row as a tile, so each element is read once and written once. It runs on any device."""

import math

import numpy as np

import coopmat as cm


@cm.kernel
def softmax(x: cm.View, out: cm.View, width: cm.Const[int]) -> None:
    """`width` is the tile's, and a row may be shorter. The fill keeps the rest out of the maximum and the sum."""
    row = x[cm.workgroup_id(0)].block(0, width).read(fill=-math.inf).astype(cm.float32)
    e = cm.exp(row - row.max(0))  # a reduction keeps its axis, so it broadcasts
    out[cm.workgroup_id(0)].block(0, width).write(e / e.sum(0))


@cm.kernel
def layer_norm(x: cm.View, weight: cm.View, bias: cm.View, out: cm.View, width: cm.Const[int]) -> None:
    row, count = x[cm.workgroup_id(0)].block(0, width).read().astype(cm.float32), x.shape[1]
    # The zeros past the row's end would not stay zeros once the mean is taken away, so they are masked.
    (columns,) = row.indices()
    centred = cm.where(columns < count, row - row.sum(0) / count, 0)
    normal = centred * cm.rsqrt((centred * centred).sum(0) / count + 1e-5)
    out[cm.workgroup_id(0)].block(0, width).write(normal * weight.block(0, width).read() + bias.block(0, width).read())


rows, columns = 5, 300
random, device = np.random.default_rng(0), cm.device()
x, weight, bias = (random.normal(2, 1, shape).astype(np.float32) for shape in [(rows, columns), columns, columns])
out, exact = np.empty_like(x), x.astype(np.float64)

softmax.launch(x, out, 320, grid=rows, device=device)
np.testing.assert_allclose(out, np.exp(exact) / np.exp(exact).sum(1, keepdims=True), rtol=1e-5)

layer_norm.launch(x, weight, bias, out, 320, grid=rows, device=device)
normal = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
np.testing.assert_allclose(out, normal * weight + bias, atol=1e-5)
print(f"Softmax and layer norm are right on {device}")
