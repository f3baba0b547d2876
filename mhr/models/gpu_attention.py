"""Fused attention for an NVIDIA GPU in bfloat16, as two Pallas kernels.

cuDNN's kernel cannot take a dropout mask that depends only on the step, and it computes the pairs
of tokens that packing has masked out. These follow FlashAttention 2, with the plain path's mask,
bias and dropout, and skip the blocks that lie outside a block's own sequences.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import PartitionSpec as P

from mhr.models.backend import MASKED, dot
from mhr.models.dropout import Dropout
from mhr.models.sharding import BATCH, is_sharded

BLOCK = 64  # On an H100, 32 is about as fast, and 128 half as fast.

# Every JAX that setup.py allows has it, and the backend that replaces it has no A100.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


class Inputs(NamedTuple):
    """Arrays, or in a kernel the references to one head's part of them."""

    q: Any  # [batch, Q, heads, d], as the projections leave it.
    k: Any
    v: Any
    bias: Any  # [heads, Q, K], or None.
    mask: Any  # [batch, Q, K]
    streams: Any  # [batch, heads, 2] Dropout's key, and the place of this head's first weight.


def takes(q: Array, k: Array, mask: Array, bias: Array | None) -> bool:
    """Whether blocks tile these shapes, and each query has a row of the mask and of the bias."""
    queries, (keys, width) = q.shape[2], k.shape[2:]
    tiled = queries % 16 == keys % 16 == 0 and width in (16, 32, 64, 128)
    return tiled and all(x is None or x.shape[1] == queries for x in (mask, bias))


def attend_fused(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout
) -> Array:
    """`attention.attend` gives the shapes."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    places = np.arange(batch * heads).reshape(batch, heads) * queries * keys
    key = jnp.full(places.shape, 0 if dropout.key is None else dropout.key, jnp.uint32)
    q, k, v = (x.astype(jnp.bfloat16).swapaxes(1, 2) for x in (q, k, v))
    inputs = Inputs(q, k, v, bias, mask, jnp.stack([key, places.astype(np.uint32)], -1))
    run: Callable[[Inputs], Array] = functools.partial(_attend, dropout.rate)
    if is_sharded():  # XLA cannot split a kernel by itself.
        by_head = P(BATCH[0], None, "tensor")
        specs = Inputs(by_head, by_head, by_head, P("tensor"), BATCH, P(BATCH[0], "tensor"))
        run = jax.shard_map(run, in_specs=(specs,), out_specs=by_head, check_vma=False)
    return run(inputs).swapaxes(1, 2).astype(jnp.float32)


def _blocks(mask: Any) -> tuple[int, int]:
    return math.gcd(mask.shape[-2], BLOCK), math.gcd(mask.shape[-1], BLOCK)


def _product(a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _tile(rate: float, refs: Inputs, q: Array, k: Array, rows: Any, columns: Any) -> tuple:
    """A block's logits, and a function that zeroes the places in it that are dropped."""
    logits = _product(q, k.T)
    if refs.bias is not None:
        logits += refs.bias[rows, columns]
    logits = jnp.where(refs.mask[rows, columns] != 0, logits, MASKED)
    if not rate:
        return logits, lambda x: x
    row, column = (jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis) for axis in (0, 1))
    places = (rows.start + row) * refs.mask.shape[1] + columns.start + column
    keep = Dropout(rate, refs.streams[0]).keep_at(refs.streams[1] + places.astype(jnp.uint32))
    return logits, lambda x: jnp.where(keep, x, 0)


def _forward_kernel(rate: float, refs: Inputs, spans: Any, out: Any, log_total: Any) -> None:
    """One block of queries, over its blocks of keys, with a running softmax."""
    (height, width), own = _blocks(refs.mask), pl.program_id(0)
    rows = pl.ds(own * height, height)
    q = refs.q[rows, :]

    def add(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, (mixed, total, old_top) = pl.ds(block * width, width), sums
        logits, kept = _tile(rate, refs, q, refs.k[columns, :], rows, columns)
        top = jnp.maximum(old_top, logits.max(-1))
        weights, shrink = jnp.exp(logits - top[:, None]), jnp.exp(old_top - top)
        mixed = mixed * shrink[:, None] + _product(kept(weights), refs.v[columns, :])
        return mixed, total * shrink + weights.sum(-1), top

    empty = (jnp.zeros(q.shape), jnp.zeros(height), jnp.full(height, MASKED, jnp.float32))
    mixed, total, top = jax.lax.fori_loop(spans[own, 0], spans[own, 1], add, empty)
    out[rows, :] = (mixed / (total[:, None] * (1 - rate))).astype(out.dtype)
    log_total[rows] = top + jnp.log(total)


def _backward_kernel(rate: float, refs: Inputs, spans: Any, *more: Any) -> None:
    """One block of keys, over its blocks of queries. No two programs add to the same place, so
    the result is the same every time."""
    gradient, log_total, mean, _, d_k, d_v, d_logits = more
    (height, width), own = _blocks(refs.mask), pl.program_id(0)
    columns = pl.ds(own * width, width)
    k, v = refs.k[columns, :], refs.v[columns, :]

    def add(block: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = pl.ds(block * height, height)
        q, g = refs.q[rows, :], gradient[rows, :]
        logits, kept = _tile(rate, refs, q, k, rows, columns)
        weights = jnp.exp(logits - log_total[rows][:, None])
        d_weights = kept(_product(g, v.T)) * (1 / (1 - rate))
        d = (weights * (d_weights - mean[rows][:, None])).astype(jnp.bfloat16)
        d_logits[rows, columns] = d
        weights = kept(weights).astype(jnp.bfloat16)
        return sums[0] + _product(d.T, q), sums[1] + _product(weights.T, g)

    sums = jax.lax.fori_loop(spans[own, 0], spans[own, 1], add, (jnp.zeros(k.shape),) * 2)
    d_k[columns, :] = sums[0].astype(d_k.dtype)
    d_v[columns, :] = (sums[1] * (1 / (1 - rate))).astype(d_v.dtype)


def _spans(mask: Array) -> Array:
    """[batch, blocks of rows, 2]: the first block of columns that they see, and past the last."""
    height, width = _blocks(mask)
    seen = mask.reshape(len(mask), -1, height, mask.shape[2] // width, width).any((2, 4))
    return jnp.stack([seen.argmax(-1), seen.shape[-1] - seen[..., ::-1].argmax(-1)], -1)


def _part(x: Any, axes: str) -> pl.BlockSpec | None:
    """All of `x` for one program's `b` and `h`, which `axes` places among its others."""
    if x is None:
        return None
    shape = [None if axis in "bh" else size for axis, size in zip(axes, x.shape, strict=True)]
    return pl.BlockSpec(shape, lambda _, h, b: [{"b": b, "h": h}.get(axis, 0) for axis in axes])


def _launch(
    kernel: Callable[..., None], inputs: Inputs, spans: Array, more: Any, outs: Any, **options: Any
) -> Any:
    """`more` and `outs` are pairs of arrays and their axes."""
    axes = ("b.h.", "b.h.", "b.h.", "h..", "b..", "bh.")
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outs],
        grid=(spans.shape[1], inputs.q.shape[2], len(inputs.q)),
        in_specs=[
            Inputs(*map(_part, inputs, axes)),
            _part(spans, "b.."),
            *(_part(*pair) for pair in more),
        ],
        out_specs=[_part(*pair) for pair in outs],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=jax.default_backend() == "cpu",
        **options,
    )(inputs._replace(mask=inputs.mask.astype(jnp.int8)), spans, *(x for x, _ in more))


def _forward(rate: float, inputs: Inputs) -> tuple[Array, Any]:
    batch, queries, heads, _ = inputs.q.shape
    outs = [(inputs.q, "b.h."), (jax.ShapeDtypeStruct((batch, heads, queries), "float32"), "bh.")]
    kernel = functools.partial(_forward_kernel, rate)
    out, log_total = _launch(kernel, inputs, _spans(inputs.mask), [], outs)
    return out, (inputs, out, log_total)


def _backward(rate: float, saved: Any, g: Array) -> tuple[Inputs]:
    inputs, out, log_total = saved
    mean = (g.astype(jnp.float32) * out).sum(-1).swapaxes(1, 2)
    skipped = (jnp.zeros((*mean.shape, inputs.k.shape[1]), jnp.bfloat16), "bh..")
    d_k, d_v, d_logits = _launch(
        functools.partial(_backward_kernel, rate),
        inputs,
        _spans(inputs.mask.mT),
        [(g, "b.h."), (log_total, "bh."), (mean, "bh."), skipped],
        [(inputs.k, "b.h."), (inputs.v, "b.h."), skipped],
        input_output_aliases={len(jax.tree.leaves(inputs)) + 4: 2},
    )
    d_q = dot(d_logits, inputs.k.swapaxes(1, 2)).swapaxes(1, 2).astype(g.dtype)
    d_bias = None if inputs.bias is None else d_logits.sum(0, jnp.float32)
    return (Inputs(d_q, d_k, d_v, d_bias, None, None),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rate: float, inputs: Inputs) -> Array:
    return _forward(rate, inputs)[0]


_attend.defvjp(_forward, _backward)
