"""Attention in float64, straight from its definition, and operands with NaN past every edge."""

import numpy as np

import coopmat as cm


def fenced(generator, shape, dtype, spread=1.0):
    """Random values, inside a larger array of NaN."""
    whole = np.full((*shape[:-2], shape[-2] + 3, shape[-1] + 8), np.nan, dtype.numpy)
    inside = whole[..., : shape[-2], : shape[-1]]
    inside[...] = generator.normal(0.2, spread, shape)
    return inside


def exact(array):
    return (array.numpy() if isinstance(array, cm.QuantArray) else array).astype(np.float64)


def reference(q, k, v, *, causal=False, window=None, scale=None, mask=None, score=None, sinks=None, **counts):
    """The result, the size that its rounding errors go by, and the log-sum-exps. `score` takes NumPy's arrays."""
    q, k, v = map(exact, (q, k, v))
    batch, heads, queries, width = q.shape
    result, sizes = np.zeros((2, batch, heads, queries, v.shape[-1]))
    logits = np.full((batch, heads, queries), -np.inf)
    for b, h in np.ndindex(batch, heads):
        keys, values = (each[b, h // (heads // k.shape[1])] for each in (k, v))
        n, m = (
            int(np.clip(counts[name][b], 0, most)) if name in counts else most
            for name, most in (("lengths", len(keys)), ("query_lengths", queries))
        )
        position, key = np.arange(m)[:, None] + n - m, np.arange(n)[None]
        s = q[b, h, :m] @ keys[:n].T * (width**-0.5 if scale is None else scale)
        s = score(s, b, h, position, key) if score else s
        if mask is not None:
            own = np.broadcast_to(mask, (batch, heads, queries, len(keys)))[b, h, :m, :n]
            s = np.where(own, s, -np.inf) if own.dtype == bool else s + own.astype(np.float64)
        s = np.where((causal & (key > position)) | (abs(key - position) >= (window or np.inf)), -np.inf, s)
        s = np.hstack([s, np.full((m, 1), -np.inf if sinks is None else float(sinks[h]))])
        logits[b, h, :m] = total = np.logaddexp.reduce(s, axis=1)
        weights = np.exp(s[:, :n] - np.where(np.isneginf(total), 0, total)[:, None])
        result[b, h, :m], sizes[b, h, :m] = weights @ values[:n], weights @ abs(values[:n])
    return result, sizes, logits


def check(result, logits, expected, dtype, *, quantized=False):
    """Weights and results are each rounded once. A logit's f32 error, of some tens of ulps, moves its weight."""
    exact_result, sizes, exact_logits = expected
    finite = abs(exact_logits[np.isfinite(exact_logits)])
    drift = 16 * cm.float32.epsilon * (4 + finite.max(initial=0))
    drift += quantized * dtype.epsilon  # a decoded key or value may be rounded too
    assert result.dtype == dtype.numpy
    assert result.shape == exact_result.shape
    assert np.all(abs(result.astype(np.float64) - exact_result) <= (1.5 * dtype.epsilon + drift) * sizes)
    if logits is not None:
        np.testing.assert_allclose(logits, exact_logits, atol=drift, rtol=0)
