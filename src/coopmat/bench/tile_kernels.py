"""The tutorial's kernels, as a user writes them: on public names, and with nothing said of any device."""

from __future__ import annotations

import math
from typing import Any

from coopmat import lang as cm
from coopmat.lang import View
from coopmat.launch.kernel import Const, kernel
from coopmat.tiles import Tile, blocks, dot, pipeline


@kernel
def linear(x: View, w: View, bias: View, out: View, block: Const[Any]) -> None:
    """`w` is [N, K], in any order and alignment, or a QuantArray."""
    bm, bn, bk = block
    for m, n in blocks(out.shape, (bm, bn)):
        acc = Tile.full((bm, bn), 0.0)
        fetch = lambda k: (x.block((m, k), (bm, bk)), w.block((n, k), (bn, bk)))  # noqa: B023, E731
        for _, a, b in pipeline(range(0, x.shape[1], bk), fetch):
            acc = dot(a, b.mT, acc)
        out.block((m, n), (bm, bn)).write(cm.relu(acc + bias.block(n, bn).read()))


@kernel(fast_math=True)
def flash(q: View, k: View, v: View, out: View, block: Const[Any]) -> None:
    """Causal, for as many keys as queries."""
    (bm, bn, d), head = block, cm.workgroup_id(1)
    m, group = cm.workgroup_id(0) * bm, head // (q.shape[0] // k.shape[0])
    queries = q[head].block((m, 0), (bm, d))
    acc, top, total = Tile.full((bm, d), 0.0), Tile.full((bm, 1), -1e30), Tile.full((bm, 1), 0.0)
    fetch = lambda j: (k[group].block((j, 0), (bn, d)), v[group].block((j, 0), (bn, d)))  # noqa: E731
    for j, keys, values in pipeline(range(0, min(m + bm, k.shape[1]), bn), fetch):
        s = queries @ keys.mT * (math.log2(math.e) / d**0.5)
        if j + bn > m:
            rows, columns = s.indices()
            s = cm.where(j + columns <= m + rows, s, -1e30)
        old, top = top, cm.maximum(top, s.max(1))
        p, decay = cm.exp2(s - top), cm.exp2(old - top)
        total, acc = total * decay + p.sum(1), dot(p.astype(values.dtype), values, acc * decay)
    out[head].block((m, 0), (bm, d)).write(acc / total)


@kernel
def softmax(x: View, out: View, width: Const[int]) -> None:
    row = x[cm.workgroup_id(0)].block(0, width).read(fill=-math.inf).astype("f32")
    e = cm.exp(row - row.max(0))
    out[cm.workgroup_id(0)].block(0, width).write(e / e.sum(0))


@kernel
def layer_norm(x: View, weight: View, bias: View, out: View, width: Const[int]) -> None:
    row, count = x[cm.workgroup_id(0)].block(0, width).read().astype("f32"), x.shape[1]
    centred = cm.where(row.indices()[0] < count, row - row.sum(0) / count, 0)
    normal = centred * cm.rsqrt((centred * centred).sum(0) / count + 1e-5)
    out[cm.workgroup_id(0)].block(0, width).write(normal * weight.block(0, width).read() + bias.block(0, width).read())
