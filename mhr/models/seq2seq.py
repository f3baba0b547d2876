"""The encoder-decoder, over packed rows for training and one token at a time for decoding."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mhr.models.architecture import BART_POSITION_OFFSET, Architecture
from mhr.models.attention import relative_buckets, spread_bias
from mhr.models.backend import matmul, take
from mhr.models.dropout import NO_DROPOUT, Dropout
from mhr.models.layers import Block, Context, Get, KeyValues, Norm
from mhr.models.names import NAMES, OUTPUT, OUTPUT_BIAS
from mhr.models.packing import Rows
from mhr.models.sharding import shard_batch

Weights = dict[str, Array]
"""Arrays by their published names."""


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str, ...]


class Stack(nnx.Module):
    """The encoder or the decoder, from embedded tokens to final states."""

    def __init__(self, arch: Architecture, get: Get, stack: str, layers: int) -> None:
        names = NAMES[arch.family]
        axes = ("buckets", "heads") if arch.is_t5 else ("positions", "width")
        self.arch, self.causal = arch, stack == "decoder"
        self.positions = nnx.Param(get(names.positions.format(stack=stack), *axes))
        self.norm = Norm(arch, get, names.stack_norm.format(stack=stack))
        self.blocks = nnx.List([Block(arch, get, stack, index) for index in range(layers)])

    def enter(self, x: Array, positions: Array, dropout: Dropout) -> Array:
        if not self.arch.is_t5:
            x = self.norm(x + self.positions[...][positions + BART_POSITION_OFFSET])
        return shard_batch(dropout.fork(0)(x))

    def leave(self, x: Array, dropout: Dropout) -> Array:
        return dropout.fork(1)(self.norm(x)) if self.arch.is_t5 else x

    def bias_at(self, offsets: np.ndarray) -> Array:
        """T5's bias [heads, offsets] for keys so far after their query."""
        buckets = relative_buckets(offsets, self.arch.buckets, self.arch.max_distance, self.causal)
        return self.positions[...][buckets].T

    def __call__(
        self,
        x: Array,
        rows: Rows,
        dropout: Dropout,
        memory: Array | None = None,
        memory_mask: Array | None = None,
    ) -> Array:
        length = x.shape[1]
        mask = rows.segments[:, :, None] == rows.segments[:, None, :]
        if self.causal:
            mask &= jnp.tri(length, dtype=bool)
        # A segment is contiguous, so one bias serves every row however it is packed.
        bias = None
        if self.arch.is_t5:
            bias = spread_bias(self.bias_at(np.arange(-length, length)), self.arch.dtype)
        run = _run_block_again if self.arch.remat else _run_block
        x = self.enter(x, rows.positions, dropout)
        for index, block in enumerate(self.blocks):
            x = run(block, x, Context(mask, bias, memory_mask), dropout.fork(2 + index), memory)
        return self.leave(x, dropout)


@jax.jit  # Blocks differ only in their weights, so each stack is traced once, not once a block.
def _run_block(
    block: Block, x: Array, context: Context, dropout: Dropout, states: Array | None
) -> Array:
    memory = None if block.cross is None or states is None else block.cross.key_values(states)
    return block(x, context, dropout, memory)[0]


_run_block_again = jax.checkpoint(_run_block)
_step_block = jax.jit(Block.__call__)


class Seq2Seq(nnx.Module):
    """T5 or BART. `bind` makes one from weights."""

    def __init__(self, arch: Architecture, get: Get) -> None:
        self.arch = arch
        self.embedding = nnx.Param(get(NAMES[arch.family].embedding, "vocabulary", "width"))
        self.encoder = Stack(arch, get, "encoder", arch.encoder_layers)
        self.decoder = Stack(arch, get, "decoder", arch.decoder_layers)
        self.output = None if arch.tied else nnx.Param(get(OUTPUT, "vocabulary", "width"))
        self.output_bias = None if arch.is_t5 else nnx.Param(get(OUTPUT_BIAS, "one", "vocabulary"))

    def _embed(self, tokens: Array) -> Array:
        return take(self.embedding[...], tokens) * self.arch.input_scale

    def _logits(self, x: Array) -> Array:
        table = self.embedding if self.output is None else self.output
        x *= self.arch.output_scale
        logits = matmul(x, table[...], self.arch.dtype, transposed=True, logits=True)
        if self.output_bias is not None:  # A constant in the published model.
            logits += jax.lax.stop_gradient(self.output_bias[...])
        return logits

    @jax.named_scope("encode")
    def encode(self, source: Rows, dropout: Dropout = NO_DROPOUT) -> Array:
        """States [..., length, width]. Each segment is encoded as if it were alone."""
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), source)
        states = self.encoder(self._embed(rows.tokens), rows, dropout.fork(0))
        return states.reshape(*source.tokens.shape, -1)

    @jax.named_scope("decode")
    def decode(
        self, target: Rows, states: Array, visible: Array, dropout: Dropout = NO_DROPOUT
    ) -> Array:
        """Logits [batch, T, vocabulary] for inputs [batch, T] that attend to those of the
        encoder's states [batch, S, width] which are `visible` [batch, T, S] to them."""
        x = self.decoder(self._embed(target.tokens), target, dropout.fork(1), states, visible)
        return self._logits(x)

    def remember(self, states: Array) -> list[KeyValues]:
        """Each decoder block's keys and values for the encoder's states [slots, S, width]."""
        memory = [block.cross.key_values(states) for block in self.decoder.blocks if block.cross]
        return jax.tree.map(lambda x: x.astype(self.arch.dtype), memory)

    def blank(self, slots: int, length: int) -> list[KeyValues]:
        """Zeros in the shape of a cache, or of what `remember` returns."""
        shape = (slots, self.arch.heads, length, self.arch.head_width)
        zeros = functools.partial(jnp.zeros, shape, self.arch.dtype)
        return [KeyValues(zeros(), zeros()) for _ in self.decoder.blocks]

    @jax.named_scope("step")
    def step(
        self,
        tokens: Array,  # [slots, beams]
        positions: Array,  # [slots]
        cursor: Array,
        cache: list[KeyValues],
        mask: Array,  # [slots, beams, capacity * beams]
        memory: list[KeyValues],
        memory_mask: Array,  # [slots, S]
    ) -> tuple[Array, list[KeyValues]]:
        """The next logits [slots, beams, vocabulary], and the cache with this step in it.

        The cache is a ring of `capacity` steps, in which every slot writes at `cursor`, whatever
        its own position. A slot's beams share one cache and one memory, and differ in `mask`.
        """
        beams = tokens.shape[1]
        bias = None
        if self.arch.is_t5:
            by_age = self.decoder.bias_at(np.arange(1 - mask.shape[-1] // beams, 1))
            bias = jnp.roll(by_age, cursor + 1, axis=1).repeat(beams, axis=1)[:, None]
        context = Context(mask, bias, memory_mask[:, None], write_at=cursor * beams)
        x = self.decoder.enter(self._embed(tokens), positions[:, None], NO_DROPOUT)
        written = []
        for block, remembered, cached in zip(self.decoder.blocks, memory, cache, strict=True):
            x, cached = _step_block(block, x, context, NO_DROPOUT, remembered, cached)
            written.append(cached)
        return self._logits(self.decoder.leave(x, NO_DROPOUT)), written


def bind(arch: Architecture, weights: Mapping[str, Array]) -> Seq2Seq:
    return Seq2Seq(arch, lambda name, *axes: weights[name])


@functools.cache
def weight_specs(arch: Architecture) -> dict[str, WeightSpec]:
    """Every weight that the model asks for."""
    specs = {}

    def record(name: str, *axes: str) -> jax.ShapeDtypeStruct:
        specs[name] = WeightSpec(tuple(arch.axis_sizes[axis] for axis in axes), axes)
        return jax.ShapeDtypeStruct(specs[name].shape, jnp.float32)

    Seq2Seq(arch, record)  # type: ignore[arg-type]
    return specs
