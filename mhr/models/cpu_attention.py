"""Attention for one CPU device in bfloat16, one head and a band of queries at a time.

All the weights at once overflow the cache, and every pass over them then waits for memory.
As in FlashAttention, the backward pass computes them again instead of keeping them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mhr.models.backend import MASKED, dot, outer, pinned
from mhr.models.dropout import Dropout

ROWS = 8  # With 32 at once, each takes twice as long.
BAND = 448  # With 1,536 queries at once, each takes half as long again.


class Head(NamedTuple):
    q: Array  # [bands, batch, band, d]
    k: Array  # [batch, K, d]
    v: Array
    bias: Array | None  # [band, K + Q - band] Each band's bias is a run of its columns.
    streams: Array  # [bands] Of dropout.


def band_height(queries: int) -> int:
    return queries // math.gcd(queries, 1 << ((queries - 1) // BAND).bit_length())


def _first_column(head: Head, band: Array) -> Array:
    return (len(head.q) - 1 - band) * head.q.shape[2]


def _logits(head: Head, mask: Array, band: Array) -> Array:
    logits, height = dot(head.q[band], head.k, transposed=True), head.q.shape[2]
    if head.bias is not None:
        logits += lax.dynamic_slice_in_dim(head.bias, _first_column(head, band), mask.shape[2], 1)
    return jnp.where(lax.dynamic_slice_in_dim(mask, band * height, height, 1), logits, MASKED)


def _kept(weights: Array, dropout: Dropout) -> Array:
    return jnp.where(dropout.keep(weights.shape), weights, 0) if dropout.rate else weights


def _banded(x: Array) -> Array:  # [batch, heads, Q, d] -> [heads, bands, batch, band, d]
    return x.reshape(*x.shape[:2], -1, band_height(x.shape[2]), x.shape[3]).transpose(1, 2, 0, 3, 4)


def _joined(x: Array) -> Array:
    return jnp.moveaxis(x, 2, 0).reshape(x.shape[2], len(x), -1, x.shape[4])


def _forward(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> tuple[Array, Any]:
    def attend(head: Head) -> tuple[Array, Array]:
        def one(band: Array) -> tuple[Array, Array]:
            logits = _logits(head, mask, band)
            top = logits.max(-1, keepdims=True)
            weights = jnp.exp(logits - top)
            total = weights.sum(-1, keepdims=True)
            out = dot(_kept(weights, dropout.fork(head.streams[band])), head.v)
            return out / (total * (1 - dropout.rate)), top + jnp.log(total)

        return lax.map(one, jnp.arange(len(head.q)))

    q, k, v = (x.astype(jnp.bfloat16) for x in (_banded(q), k.swapaxes(0, 1), v.swapaxes(0, 1)))
    heads = Head(q, k, v, bias, jnp.arange(math.prod(q.shape[:2])).reshape(q.shape[:2]))
    out, log_total = lax.map(attend, heads)
    return _joined(out), (heads, out, log_total, mask, dropout)


def _backward(saved: Any, g: Array) -> tuple[Any, ...]:
    heads, out, log_total, mask, dropout = saved

    def pull_back(inputs: Any) -> tuple[Any, ...]:
        head, g, mean, log_total = inputs

        def add(sums: Any, band: Array) -> tuple[Any, Array]:
            (d_k, d_v, d_bias), stream = sums, dropout.fork(head.streams[band])
            weights = jnp.exp(_logits(head, mask, band) - log_total[band])
            d = weights * (_kept(dot(g[band], head.v, transposed=True), stream) - mean[band])
            d = pinned(d.astype(jnp.bfloat16))
            if d_bias is not None:
                # A few additions fuse into one pass, where a reduction over the rows does not.
                own = pinned(functools.reduce(jnp.add, d.astype(jnp.float32)))
                at = _first_column(head, band)
                own += lax.dynamic_slice_in_dim(d_bias, at, d.shape[2], 1)
                d_bias = lax.dynamic_update_slice_in_dim(d_bias, own, at, 1)
            d_k += outer(d, head.q[band]).mT
            d_v += outer(_kept(weights, stream), g[band]).mT
            return (d_k, d_v, d_bias), dot(d, head.k)

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), (head.k.mT, head.v.mT, head.bias))
        (d_k, d_v, d_bias), d_q = lax.scan(add, zeros, jnp.arange(len(head.q)))
        return d_q, d_k.mT, d_v.mT, d_bias

    g = _banded(g)
    scaled = (g / (1 - dropout.rate)).astype(jnp.bfloat16)
    mean = pinned(g * out).sum(-1, keepdims=True)
    d_q, d_k, d_v, d_bias = lax.map(pull_back, (heads, scaled, mean, log_total))
    return _joined(d_q), d_k.swapaxes(0, 1), d_v.swapaxes(0, 1), None, d_bias, None


def attend_by_head(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> Array:
    """`attention.attend` gives the shapes. Many rows are taken a few at a time."""
    mask = jnp.broadcast_to(mask, (len(q), q.shape[2], k.shape[2]))
    if len(q) <= 2 * ROWS:
        return _attend(q, k, v, mask, bias, dropout)

    def part(inputs: Any) -> Array:
        q, k, v, mask, index = inputs
        return _attend(q, k, v, mask, bias, dropout.fork(index))

    rows = max(count for count in range(1, ROWS + 1) if len(q) % count == 0)
    parts = [x.reshape(-1, rows, *x.shape[1:]) for x in (q, k, v, mask)]
    return lax.map(part, (*parts, jnp.arange(len(q) // rows))).reshape(q.shape)


@jax.custom_vjp
def _attend(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> Array:
    return _forward(q, k, v, mask, bias, dropout)[0]


_attend.defvjp(_forward, _backward)
