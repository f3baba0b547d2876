"""Kernels for XLA's CPU backend. Each detour avoids a slow path, and says which."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from mhr.kernels import cpu_attention
from mhr.kernels.dropout import Dropout
from mhr.kernels.pattern import AttentionPattern
from mhr.kernels.reference import DenseAttention, Kernels, einsum
from mhr.kernels.tuning import CPU, Tuning

T = TypeVar("T")

FEW_QUERIES = 16  # For so few, a loop over the heads does not pay.


@dataclass(frozen=True)
class ShardedCpuKernels(Kernels):
    """For a model that is split over CPU devices: the reference, with float32 activations.

    Fixing a layout would gather a split array, and XLA can deadlock on a collective in a loop.
    """

    tuning: Tuning = CPU

    @property
    def activation_dtype(self) -> str:
        """A CPU has no bfloat16 arithmetic outside its matrix products."""
        return "float32"

    def dot(self, a: Array, b: Array, transposed: bool = False) -> Array:
        a, b = (x.astype(self.dtype).astype(jnp.float32) for x in (a, b))
        return einsum(a, b, transposed, "float32")

    def project(self, x: Array, weights: Sequence[Array]) -> list[Array]:
        return [self.matmul(x, weight, transposed=True) for weight in weights]

    def take(self, table: Array, index: Array) -> Array:
        return self.move(lambda values: values[index], table)

    def move(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """XLA would widen all of a bfloat16 array to float32 and back, so it is shown integers."""
        if arrays[0].dtype != jnp.bfloat16:
            return function(*arrays)
        return function(*(x.view(jnp.uint16) for x in arrays)).view(jnp.bfloat16)

    @property
    def remat_options(self) -> dict[str, Any]:
        """This pass drops every barrier before the work is scheduled, so that XLA could recompute
        all the blocks at once."""
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}

    def gradients_together(self, arrays: T) -> T:
        """XLA leaves the weights' gradients to the end, and keeps every block's states for them."""
        return jax.lax.optimization_barrier(arrays)

    def recompute(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return jax.checkpoint(function)


@dataclass(frozen=True)
class CpuKernels(ShardedCpuKernels):
    """For a model that one CPU device holds whole."""

    attention_name: ClassVar[str] = "banded"
    keeps_attention_weights: ClassVar[bool] = False

    def attention_scratch_bytes(self, heads: float, rows: int, queries: int, keys: int) -> float:
        """The mask, a few copies of one band's logits, and each head's bias with its gradient."""
        band = min(queries, cpu_attention.BAND) * keys
        return 4 * (rows * queries * keys + band * (3 * min(rows, cpu_attention.ROWS) + 4 * heads))

    def dot(self, a: Array, b: Array, transposed: bool = False) -> Array:
        """Bfloat16 operands with a float32 result are the only form that the fast kernel takes."""
        if min(b.shape[-2:]) < 8:  # That kernel turns down thin products.
            return super().dot(a, b, transposed)
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        if a.shape[-2] == 1:  # One row is over ten times slower than two.
            return self.dot(jnp.concatenate([a, jnp.zeros_like(a)], -2), b, transposed)[..., :1, :]
        if a.ndim > 3:  # Heads that were just transposed: see `outer`.
            a = self.materialize(a)
        return einsum(a, b, transposed, "float32")

    def outer(self, a: Array, b: Array) -> Array:
        """XLA would fold the transpose into the product and fall back to a slower kernel, so
        whichever side is cheaper to move is laid out anew."""
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        result_size = a.size // a.shape[-2] * b.shape[-1]
        if a.size <= b.size + 2 * result_size:
            return self.dot(self.materialize(a.mT), b)
        return self.materialize(self.dot(self.materialize(b.mT), a)).mT

    def prepare_attention(self, pattern: AttentionPattern) -> Any:
        if pattern.query_segments.shape[1] <= FEW_QUERIES:
            return super().prepare_attention(pattern)
        return cpu_attention.prepare(pattern)

    def attend(self, q: Array, k: Array, v: Array, prepared: Any, dropout: Dropout) -> Array:
        if isinstance(prepared, DenseAttention):
            return super().attend(q, k, v, prepared, dropout)
        return cpu_attention.attend(self, q, k, v, prepared, dropout)

    def put_rows(self, old: Array, places: Array, new: Array) -> Array:
        """For a scatter of bfloat16, XLA would copy all of `old` twice."""
        if old.dtype != jnp.bfloat16:
            return super().put_rows(old, places, new)

        def put(row: Array, old: Array) -> Array:
            write = functools.partial(
                jax.lax.dynamic_update_index_in_dim, index=places[row], axis=0
            )
            return self.move(write, old, new[row].astype(old.dtype))

        return jax.lax.fori_loop(0, (places < len(old)).sum(), put, old)

    def materialize(self, x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
