"""The kernels' interface, in plain JAX. Each backend's subclass replaces what it does faster."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from mhr.kernels.dropout import NO_DROPOUT, Dropout, flat_indexes
from mhr.kernels.pattern import MASKED, AttentionPattern, toeplitz
from mhr.kernels.tuning import ACCELERATOR, Tuning

FUSE_FROM_ROWS = 2048
"""Joining the weights of several projections copies them, which pays only for so many tokens."""


T = TypeVar("T")


class DenseAttention(NamedTuple):
    """A pattern with one entry for each pair of tokens."""

    mask: Array  # [batch, queries or 1, keys]
    bias: Array | None  # [heads, queries or 1, keys]


@dataclass(frozen=True)
class Kernels:
    """The operations whose fastest form depends on the hardware.

    An instance is hashable, and is a static argument of every compiled function.
    """

    dtype: str = "float32"  # Of the operands of matrix products.
    tuning: Tuning = ACCELERATOR

    attention_name: ClassVar[str] = "reference"
    keeps_attention_weights: ClassVar[bool] = True  # For the backward pass: quadratic memory.

    def attention_scratch_bytes(self, heads: float, rows: int, queries: int, keys: int) -> float:
        """What one call of attention holds while it runs, beside any weights that it keeps."""
        return 0

    @property
    def activation_dtype(self) -> str:
        """Of the residual stream and of projections' results."""
        return self.dtype

    @property
    def wide_dtype(self) -> str:
        """Of sums, norms and softmaxes: float32, unless a check of the gradients asks for more."""
        return jnp.promote_types(self.dtype, jnp.float32).name

    # Matrix products.

    def dot(self, a: Array, b: Array, transposed: bool = False) -> Array:
        """`a @ b`, or `a @ b.mT`, in `wide_dtype` from operands that are rounded to `dtype`."""
        return einsum(a.astype(self.dtype), b.astype(self.dtype), transposed, self.wide_dtype)

    def outer(self, a: Array, b: Array) -> Array:
        """`a.mT @ b`, like `dot`: the form of a weight's gradient."""
        return self.dot(a.mT, b)

    def matmul(self, a: Array, b: Array, transposed: bool = False) -> Array:
        """`dot`, with a backward pass that rounds its operands too.

        `b` has the leading axes of `a`, or none.
        """
        rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
        return _matmul(self, transposed, rows, b).reshape(*a.shape[:-1], -1)

    def project(self, x: Array, weights: Sequence[Array]) -> list[Array]:
        """`x @ weight.T` for each weight, in `activation_dtype`: [..., in] and [out, in] give
        [..., out]. The weights have one shape, as those of queries, keys and values do."""
        x, weights = x.astype(self.dtype), [weight.astype(self.dtype) for weight in weights]
        if len(weights) == 1 or x.size < FUSE_FROM_ROWS * x.shape[-1]:
            return [einsum(x, weight, True, self.dtype) for weight in weights]
        fused = jnp.einsum("...i,noi->...no", x, jnp.stack(weights), precision=_precision(x))
        return list(jnp.unstack(fused, axis=-2))

    def project_int8(
        self, x: Array, weights: Sequence[Array], scales: Sequence[Array]
    ) -> list[Array]:
        """`project` for weights and scales from `to_int8`. Each token is rounded to int8 too."""
        rows, row_scales = to_int8(x.reshape(-1, x.shape[-1]))
        products = (
            einsum(rows, weight, True, "int32") * row_scales * scale.T
            for weight, scale in zip(weights, scales, strict=True)
        )
        return [y.astype(self.activation_dtype).reshape(*x.shape[:-1], -1) for y in products]

    # Attention.

    def prepare_attention(self, pattern: AttentionPattern) -> Any:
        """The arrays that `attend` needs. The layers of a stack share them."""
        length = pattern.query_segments.shape[1]
        bias = None if pattern.bias is None else toeplitz(pattern.bias, length)
        return DenseAttention(pattern.dense_mask(), bias)

    def attend(self, q: Array, k: Array, v: Array, prepared: Any, dropout: Dropout) -> Array:
        """dropout(softmax(q k^T + bias)) v over the visible keys. The logits are not scaled.

        `q` and the result are [batch, queries, heads, d]; `k` and `v` are [batch, keys, heads, d].
        All are in `activation_dtype`. `prepared` is from `prepare_attention`.
        """
        return self.attend_dense(q, k.swapaxes(1, 2), v.swapaxes(1, 2), prepared, dropout)

    def attend_dense(
        self, q: Array, k: Array, v: Array, pairs: DenseAttention, dropout: Dropout = NO_DROPOUT
    ) -> Array:
        """`attend` under any mask, with `k` and `v` as in a cache: [batch, heads, keys, d]."""
        logits = self.matmul(q.swapaxes(1, 2), k, transposed=True)
        if pairs.bias is not None:
            logits += pairs.bias
        weights = jax.nn.softmax(jnp.where(pairs.mask[:, None], logits, MASKED))
        if dropout.rate:
            by_head = Dropout(dropout.rate, dropout.head_keys(*logits.shape[:2])[..., None, None])
            kept = by_head.keeps(flat_indexes(logits.shape[2:]))
            weights = jnp.where(kept, weights / (1 - dropout.rate), 0)
        return self.matmul(weights, v).swapaxes(1, 2).astype(self.activation_dtype)

    # Moving values.

    def take(self, table: Array, index: Array) -> Array:
        """`table[index]`."""
        return table[index]

    def move(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """`function(*arrays)`, for arrays of one type and a function that only moves values."""
        return function(*arrays)

    def put_rows(self, old: Array, places: Array, new: Array) -> Array:
        """`old.at[places].set(new)`. Places that are out of range come last, and are skipped."""
        return old.at[places].set(new.astype(old.dtype), mode="drop")

    def materialize(self, x: Array) -> Array:
        """`x`, with a hint that it is better written out than fused into what reads it."""
        return x

    @property
    def remat_options(self) -> dict[str, Any]:
        """What XLA must be told to compile a program that rematerializes its blocks."""
        return {}

    def gradients_together(self, arrays: T) -> T:
        """`arrays`, with a hint that the backward pass should find all their gradients before it
        goes on with any."""
        return arrays

    def recompute(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """For a cheap elementwise function, whose steps the backward pass need not keep."""
        return jax.checkpoint(function, prevent_cse=False)


def to_int8(x: Array) -> tuple[Array, Array]:
    """Int8 values [rows, n] and float32 scales [rows, 1], whose product is close to `x`."""
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / 127
    return jnp.rint(x * (1 / scales)).astype(jnp.int8), scales


def einsum(a: Array, b: Array, transposed: bool, result_dtype: str) -> Array:
    """`a @ b`, or `a @ b.mT`, with no rounding of the operands."""
    spec = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    return jnp.einsum(spec, a, b, preferred_element_type=result_dtype, precision=_precision(a))


def _precision(operand: Array) -> str | None:
    """Accelerators round float32 operands, unless they are told not to."""
    return "highest" if operand.dtype == jnp.float32 else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(kernels: Kernels, transposed: bool, a: Array, b: Array) -> Array:
    """JAX's own gradient of `dot` would multiply in float32."""
    return kernels.dot(a, b, transposed)


def _matmul_forward(kernels: Kernels, transposed: bool, a: Array, b: Array) -> tuple[Array, Any]:
    zeros = jnp.zeros((), a.dtype), jnp.zeros((), b.dtype)  # They carry the gradients' types.
    a, b = a.astype(kernels.dtype), b.astype(kernels.dtype)
    return kernels.dot(a, b, transposed), (a, b, zeros)


def _matmul_backward(
    kernels: Kernels, transposed: bool, saved: Any, gradient: Array
) -> tuple[Array, Array]:
    a, b, (like_a, like_b) = saved
    d_a = kernels.dot(gradient, b, not transposed)
    d_b = kernels.outer(gradient, a) if transposed else kernels.outer(a, gradient)
    return d_a.astype(like_a.dtype), d_b.astype(like_b.dtype)


_matmul.defvjp(_matmul_forward, _matmul_backward)
