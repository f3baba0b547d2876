"""Masked attention with an additive bias, and T5's relative bias."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mhr.models.backend import MASKED, matmul, on_one_cpu, on_recent_nvidia
from mhr.models.cpu_attention import attend_by_head, band_height
from mhr.models.dropout import Dropout

FEW_QUERIES = 16  # As in a decoding step, where a loop over the heads would not pay.


def attend(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None, dropout: Dropout, dtype: str
) -> Array:
    """Shapes: q [batch, heads, Q, d]; k, v [batch, heads, K, d]; mask [batch, Q or 1, K];
    bias [heads, 1, K], or as `spread_bias` makes it. The softmax is in float32, since T5's logits
    are not scaled."""
    if _by_head(q.shape[2], dtype):
        return attend_by_head(q, k, v, mask, bias, dropout)
    if dtype == "bfloat16" and q.shape[2] > FEW_QUERIES and on_recent_nvidia():
        from mhr.models import gpu_attention

        if gpu_attention.takes(q, k, mask, bias):
            return gpu_attention.attend_fused(q, k, v, mask, bias, dropout)
    logits = matmul(q, k, dtype, transposed=True, logits=True)
    if bias is not None:
        logits += bias
    weights = jax.nn.softmax(jnp.where(mask[:, None], logits, MASKED))
    return matmul(dropout(weights), v, dtype)


def _by_head(queries: int, dtype: str) -> bool:
    """Not on several devices: XLA can deadlock on a collective in a loop."""
    return dtype == "bfloat16" and queries > FEW_QUERIES and on_one_cpu()


def relative_buckets(offsets: np.ndarray, buckets: int, reach: int, causal: bool) -> np.ndarray:
    """T5's bucket for each key position minus query position: exact when near, then by log."""
    if causal:
        first, distance = np.zeros_like(offsets), np.maximum(-offsets, 0)
    else:
        buckets //= 2
        first, distance = (offsets > 0) * buckets, np.abs(offsets)
    exact = buckets // 2
    share = np.log(np.maximum(distance, exact) / exact) / np.log(reach / exact)
    far = np.minimum(exact + (share * (buckets - exact) + 1e-6).astype(int), buckets - 1)
    return first + np.where(distance < exact, distance, far)


def spread_bias(diagonals: Array, dtype: str) -> Array:
    """What `attend` takes, from the bias [heads, 2n] at offsets -n to n - 1."""
    n = diagonals.shape[1] // 2
    return toeplitz(diagonals, band_height(n) if _by_head(n, dtype) else n)


def toeplitz(diagonals: Array, rows: int) -> Array:
    """With n rows, the [heads, n, n] matrix of key minus query. With fewer, its last rows, drawn on
    to the right until they hold every other run of so many: [heads, rows, 2n - rows].

    Tiling and reshaping has a sum for its gradient, where indexing would have a slow scatter.
    """
    heads, n = diagonals.shape[0], diagonals.shape[1] // 2
    tiled = jnp.tile(diagonals, rows)[:, rows : rows + rows * (2 * n - 1)]
    return tiled.reshape(heads, rows, 2 * n - 1)[:, :, : 2 * n - rows]
