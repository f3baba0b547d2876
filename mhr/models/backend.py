"""Matrix products, and every choice in them that depends on the backend, with its reason."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from mhr.models.sharding import is_sharded

MASKED = -1e30  # An attention logit. It is finite, so that a row of padding gives no NaN.

_pretending = contextvars.ContextVar("pretending", default=False)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu" and not _pretending.get()


def on_one_cpu() -> bool:
    """Whether the code being traced will run on one CPU device, where layouts can be fixed."""
    return on_cpu() and not is_sharded()


def on_recent_nvidia() -> bool:
    """Whether the GPU multiplies bfloat16, as the A100 and all later ones do."""
    device = jax.devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


@contextlib.contextmanager
def as_on_accelerator() -> Iterator[None]:
    """Traces the code that an accelerator would run, to lower it on a machine without one."""
    jax.clear_caches()
    token = _pretending.set(True)
    try:
        yield
    finally:
        _pretending.reset(token)
        jax.clear_caches()


def matmul(
    a: Array, b: Array, dtype: str, *, transposed: bool = False, logits: bool = False
) -> Array:
    """`a @ b`, or `a @ b.mT`, in float32 from operands rounded to `dtype`.

    `b` has the leading axes of `a`, or none. An accelerator rounds the result too, which halves
    its memory traffic, unless it is `logits` for a softmax.
    """
    if dtype == "float32":  # Accelerators would otherwise round the operands.
        return _einsum(a, b, transposed, "float32", precision="highest")
    if not (logits or on_cpu()):
        return _einsum(a.astype(dtype), b.astype(dtype), transposed, dtype).astype(jnp.float32)
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    return _wide_matmul(rows, b, transposed).reshape(*a.shape[:-1], -1)


def _einsum(
    a: Array, b: Array, transposed: bool, result: str, precision: str | None = None
) -> Array:
    spec = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    return jnp.einsum(spec, a, b, preferred_element_type=result, precision=precision)


def dot(a: Array, b: Array, transposed: bool = False) -> Array:
    """Bfloat16 operands and a float32 result: the only form that XLA's fast CPU kernel takes."""
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if on_cpu() and (min(b.shape[-2:]) < 8 or is_sharded()):
        # The kernel turns down thin products, and fixing its layouts would gather sharded arrays.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    elif on_cpu() and a.shape[-2] == 1:  # One row is over ten times slower than two.
        return dot(jnp.concatenate([a, jnp.zeros_like(a)], -2), b, transposed)[..., :1, :]
    elif on_cpu() and a.ndim > 3:  # Heads that were just transposed: see `outer`.
        a = pinned(a)
    return _einsum(a, b, transposed, "float32")


def outer(a: Array, b: Array) -> Array:
    """`a.mT @ b`. On a CPU, XLA would fold the transpose into the product and fall back to float32
    at half the rate, so whichever side is cheaper to move is laid out anew."""
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if not on_one_cpu():
        return dot(a.mT, b)
    if a.size <= b.size + 2 * a.size // a.shape[-2] * b.shape[-1]:
        return dot(pinned(a.mT), b)
    return pinned(dot(pinned(b.mT), a)).mT


def update(write: Callable[[Array, Array], Array], old: Array, new: Array) -> Array:
    """`write(old, new)`, which only moves values. On a CPU, XLA would widen all of a bfloat16
    array to float32 and back for that, so it is shown integers."""
    new = new.astype(old.dtype)
    if on_cpu() and old.dtype == jnp.bfloat16:
        return write(old.view(jnp.uint16), new.view(jnp.uint16)).view(jnp.bfloat16)
    return write(old, new)


def put_rows(old: Array, places: Array, new: Array) -> Array:
    """`old.at[places].set(new)`, where places that are out of range come last and are skipped.
    For a scatter of bfloat16, a CPU would copy all of `old` twice."""
    if not on_one_cpu() or old.dtype != jnp.bfloat16:
        return old.at[places].set(new.astype(old.dtype), mode="drop")

    def put(row: Array, old: Array) -> Array:
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=places[row], axis=0)
        return update(write, old, new[row])

    return jax.lax.fori_loop(0, (places < len(old)).sum(), put, old)


def take(table: Array, index: Array) -> Array:
    """`table[index]` in float32. As in `update`, a CPU is shown integers."""
    if on_cpu() and table.dtype == jnp.bfloat16:
        return table.view(jnp.uint16)[index].view(jnp.bfloat16).astype(jnp.float32)
    return table[index].astype(jnp.float32)


def pinned(x: Array) -> Array:
    """`x`, written out row by row, whatever XLA would rather fuse it into."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _wide_matmul(a: Array, b: Array, transposed: bool) -> Array:
    """JAX's own gradient of `dot` would multiply in float32."""
    return dot(a, b, transposed)


def _forward(a: Array, b: Array, transposed: bool) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return dot(a, b, transposed), (a, b)


def _backward(transposed: bool, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    a, b = saved
    return dot(g, b, not transposed), outer(g, a) if transposed else outer(a, g)


_wide_matmul.defvjp(_forward, _backward)
