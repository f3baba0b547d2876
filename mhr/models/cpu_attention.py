"""Attention for one CPU device in bfloat16, one head at a time.

All heads' weights at once overflow the cache, and every pass over them then waits for memory.
As in FlashAttention, the backward pass computes them again instead of keeping them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mhr.models.backend import MASKED, dot, outer
from mhr.models.dropout import Dropout

ROWS = 8  # With 32 at once, each takes twice as long.


def _logits(q: Array, k: Array, mask: Array, bias: Array | None) -> Array:
    logits = dot(q, k, transposed=True)
    return jnp.where(mask, logits if bias is None else logits + bias, MASKED)


def _kept(weights: Array, dropout: Dropout) -> Array:
    return jnp.where(dropout.keep(weights.shape), weights, 0) if dropout.rate else weights


def _forward(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> tuple[Array, Any]:
    def head(inputs: Any) -> tuple[Array, Array]:
        q, k, v, bias, index = inputs
        logits = _logits(q, k, mask, bias)
        top = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - top)
        total = weights.sum(-1, keepdims=True)
        out = dot(_kept(weights, dropout.fork(index)), v) / (total * (1 - dropout.rate))
        return out, top + jnp.log(total)

    heads = (*(x.astype(jnp.bfloat16).swapaxes(0, 1) for x in (q, k, v)), bias)
    inputs = (*heads, jnp.arange(q.shape[1]))
    out, log_total = jax.lax.map(head, inputs)
    return out.swapaxes(0, 1), (inputs, out, log_total, mask, dropout)


def _backward(saved: Any, g: Array) -> tuple[Any, ...]:
    *by_head, mask, dropout = saved

    def head(inputs: Any) -> tuple[Array, Array, Array, Array | None]:
        (q, k, v, bias, index), out, log_total, g = inputs
        weights = jnp.exp(_logits(q, k, mask, bias) - log_total)
        kept = _kept(weights, dropout.fork(index))
        mean = (g * out).sum(-1, keepdims=True)
        g /= 1 - dropout.rate
        d_logits = weights * (_kept(dot(g, v, transposed=True), dropout.fork(index)) - mean)
        # A few additions fuse into one pass, where a reduction over the first axis does not.
        d_bias = None if bias is None else sum(d_logits[1:], d_logits[0])
        return dot(d_logits, k), outer(d_logits, q), outer(kept, g), d_bias

    *d_inputs, d_bias = jax.lax.map(head, (*by_head, g.swapaxes(0, 1)))
    return *(x.swapaxes(0, 1) for x in d_inputs), None, d_bias, None


def attend_by_head(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> Array:
    """`attention.attend` gives the shapes. Many rows are taken a few at a time."""
    if len(q) <= 2 * ROWS:
        return _attend(q, k, v, mask, bias, dropout)

    def part(inputs: Any) -> Array:
        q, k, v, mask, index = inputs
        return _attend(q, k, v, mask, bias, dropout.fork(index))

    rows = max(count for count in range(1, ROWS + 1) if len(q) % count == 0)
    parts = [x.reshape(-1, rows, *x.shape[1:]) for x in (q, k, v, mask)]
    return jax.lax.map(part, (*parts, jnp.arange(len(q) // rows))).reshape(q.shape)


@jax.custom_vjp
def _attend(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> Array:
    return _forward(q, k, v, mask, bias, dropout)[0]


_attend.defvjp(_forward, _backward)
