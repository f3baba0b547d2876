"""Every choice that depends on the backend, each with its reason. docs/speed.md has the figures."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

MASKED = -1e30  # An attention logit. It is finite, so that a row of padding gives no NaN.


_pretending = contextvars.ContextVar("pretending", default=False)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu" and not _pretending.get()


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


def matmul(a: Array, b: Array, dtype: str, *, transposed: bool = False) -> Array:
    """`a @ b`, or `a @ b.mT`, with operands rounded to `dtype` and a float32 result.

    `b` has the leading axes of `a`, or none.
    """
    if dtype == "float32":  # Accelerators would otherwise round the operands.
        return _dot(a, b, transposed, precision="highest")
    if not on_cpu():
        return _dot(a.astype(dtype), b.astype(dtype), transposed)
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    return _cpu_matmul(rows, b, transposed).reshape(*a.shape[:-1], -1)


def _dot(a: Array, b: Array, transposed: bool, precision: str | None = None) -> Array:
    spec = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32, precision=precision)


def cpu_dot(a: Array, b: Array, transposed: bool = False) -> Array:
    """XLA's fast CPU kernel wants bfloat16 operands, a float32 result and more than one row: a
    single row is over ten times slower than two."""
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if min(b.shape[-2:]) < 8:  # The kernel turns down such thin products.
        return _dot(a.astype(jnp.float32), b.astype(jnp.float32), transposed)
    if a.shape[-2] == 1:
        return _dot(jnp.concatenate([a, jnp.zeros_like(a)], -2), b, transposed)[..., :1, :]
    return _dot(a, b, transposed)


def cpu_outer(a: Array, b: Array) -> Array:
    """`a.mT @ b`. XLA would fold the transpose into the product and fall back to float32 at half
    the rate, so whichever side is cheaper to move is laid out anew."""
    if a.size <= b.size + 2 * a.size // a.shape[-2] * b.shape[-1]:
        return cpu_dot(_pinned(a.astype(jnp.bfloat16).mT), b)
    return _pinned(cpu_dot(_pinned(b.astype(jnp.bfloat16).mT), a)).mT


def _pinned(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_matmul(a: Array, b: Array, transposed: bool) -> Array:
    return cpu_dot(a, b, transposed)


def _forward(a: Array, b: Array, transposed: bool) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return cpu_dot(a, b, transposed), (a, b)


def _backward(transposed: bool, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    a, b = saved
    return cpu_dot(g, b, not transposed), cpu_outer(g, a) if transposed else cpu_outer(a, g)


_cpu_matmul.defvjp(_forward, _backward)
