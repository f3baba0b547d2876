"""The layers that T5 and BART share.

A layer is built from `get`, which returns the weight of a published name, so the same code binds
real weights, traced ones and bare shapes. Weights keep the published [out, in] layout.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mhr.models.architecture import Architecture
from mhr.models.attention import attend
from mhr.models.backend import matmul, on_cpu, update
from mhr.models.dropout import Dropout
from mhr.models.names import NAMES
from mhr.models.sharding import shard_batch

Get = Callable[..., Array]
"""Takes a weight's name, then the logical name of each of its axes."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
}


class KeyValues(NamedTuple):
    keys: Array  # [batch, heads, length, head_width]
    values: Array


class Dense(nnx.Module):
    def __init__(self, arch: Architecture, get: Get, name: str, out: str, into: str) -> None:
        self.dtype = arch.dtype
        self.weight = nnx.Param(get(f"{name}.weight", out, into))
        self.bias = None if arch.is_t5 else nnx.Param(get(f"{name}.bias", out))

    def __call__(self, x: Array) -> Array:
        y = matmul(x, self.weight[...], self.dtype, transposed=True)
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """T5's RMS norm or BART's layer norm, in float32 like the whole residual stream."""

    def __init__(self, arch: Architecture, get: Get, name: str) -> None:
        self.epsilon = arch.epsilon
        self.weight = nnx.Param(get(f"{name}.weight", "width"))
        self.bias = None if arch.is_t5 else nnx.Param(get(f"{name}.bias", "width"))

    def __call__(self, x: Array) -> Array:
        y = x.reshape(-1, x.shape[-1])  # On a CPU, an axis of length 1 makes it ten times slower.
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y *= self.weight[...]
        return (y if self.bias is None else y + self.bias[...]).reshape(x.shape)


class Attention(nnx.Module):
    def __init__(self, arch: Architecture, get: Get, name: str) -> None:
        self.arch = arch
        q, k, v, out = (f"{name}.{part}" for part in NAMES[arch.family].projections)
        self.query = Dense(arch, get, q, "joined_heads", "width")
        self.key = Dense(arch, get, k, "joined_heads", "width")
        self.value = Dense(arch, get, v, "joined_heads", "width")
        self.out = Dense(arch, get, out, "width", "joined_heads")

    def _split(self, x: Array) -> Array:  # [batch, length, joined] -> [batch, heads, length, d]
        return x.reshape(*x.shape[:2], self.arch.heads, -1).swapaxes(1, 2)

    def key_values(self, x: Array) -> KeyValues:
        return KeyValues(self._split(self.key(x)), self._split(self.value(x)))

    def __call__(
        self, x: Array, seen: KeyValues, mask: Array, bias: Array | None, dropout: Dropout
    ) -> Array:
        q = self._split(self.query(x))
        if not self.arch.is_t5:
            q *= self.arch.head_width**-0.5
        y = attend(q, *seen, mask, bias, dropout, self.arch.dtype)
        return self.out(y.swapaxes(1, 2).reshape(*x.shape[:2], -1))


class Mlp(nnx.Module):
    def __init__(self, arch: Architecture, get: Get, name: str) -> None:
        up, down = (f"{name}.{part}" for part in NAMES[arch.family].mlp_parts)
        self.activation = arch.activation
        self.up = Dense(arch, get, f"{up}_0" if arch.gated else up, "mlp", "width")
        self.gate = Dense(arch, get, f"{up}_1", "mlp", "width") if arch.gated else None
        self.down = Dense(arch, get, down, "width", "mlp")

    def __call__(self, x: Array, dropout: Dropout) -> Array:
        @functools.partial(jax.checkpoint, prevent_cse=on_cpu())  # Cheaper to redo than to keep.
        def activate(up: Array, gate: Array | None) -> Array:
            hidden = ACTIVATIONS[self.activation](up)
            return dropout(hidden if gate is None else hidden * gate)

        return self.down(activate(self.up(x), None if self.gate is None else self.gate(x)))


class Context(NamedTuple):
    """What all the blocks of a stack share in one call."""

    mask: Array
    bias: Array | None
    memory_mask: Array | None = None
    write_at: Array | int = 0  # Where new keys go in the cache.


class Block(nnx.Module):
    """Self-attention, cross-attention in a decoder, and an MLP. T5 normalises before each of
    them, and BART after."""

    def __init__(self, arch: Architecture, get: Get, stack: str, index: int) -> None:
        names = NAMES[arch.family].sublayers(stack, index)
        self.norm_first = arch.is_t5
        self.norms = nnx.List([Norm(arch, get, norm) for _, norm in names])
        self.attention = Attention(arch, get, names[0][0])
        self.cross = Attention(arch, get, names[1][0]) if stack == "decoder" else None
        self.mlp = Mlp(arch, get, names[-1][0])

    def __call__(
        self,
        x: Array,
        context: Context,
        dropout: Dropout,
        memory: KeyValues | None = None,
        cache: KeyValues | None = None,
    ) -> tuple[Array, KeyValues]:
        """Returns the new states, and the keys and values that self-attention saw."""
        h = self._enter(0, x)
        seen = self.attention.key_values(h)
        if cache is not None:
            at = (0, 0, context.write_at, 0)
            write = functools.partial(jax.lax.dynamic_update_slice, start_indices=at)
            seen = jax.tree.map(functools.partial(update, write), cache, seen)
        h = self.attention(h, seen, context.mask, context.bias, dropout.fork(0))
        x = self._leave(0, x, dropout.fork(1)(h))
        if self.cross is not None:
            assert memory is not None and context.memory_mask is not None
            h = self.cross(self._enter(1, x), memory, context.memory_mask, None, dropout.fork(2))
            x = self._leave(1, x, dropout.fork(3)(h))
        h = self.mlp(self._enter(-1, x), dropout.fork(4))
        return self._leave(-1, x, dropout.fork(5)(h)), seen

    def _enter(self, index: int, x: Array) -> Array:
        return self.norms[index % len(self.norms)](x) if self.norm_first else x

    def _leave(self, index: int, x: Array, change: Array) -> Array:
        x = shard_batch(x + change)
        return x if self.norm_first else self.norms[index % len(self.norms)](x)
