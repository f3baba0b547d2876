"""The encoder-decoder, over packed rows for training and one token at a time for decoding."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mhr.kernels.cross_entropy import chunked_cross_entropy
from mhr.kernels.dropout import NO_DROPOUT, Dropout
from mhr.kernels.partitioning import lookup_table, shard_batch
from mhr.kernels.pattern import AttentionPattern
from mhr.kernels.reference import DenseAttention, Kernels
from mhr.models.layers import Block, Builder, KeyValues, Norm
from mhr.models.packing import PackedRows
from mhr.models.positions import relative_buckets
from mhr.models.spec import OUTPUT, OUTPUT_BIAS, LearnedPositions, ModelSpec, RelativePositions

T = TypeVar("T")

Weights = dict[str, Array]
"""Arrays by their published names."""

REMAT_POLICIES = {
    "full": (),
    "save_qkv": ("qkv",),
    "save_products": ("qkv", "attention_output", "mlp_hidden"),
}
"""The activations within a block that each `train.remat_policy` keeps for the backward pass."""


class WeightSpec(NamedTuple):
    """A weight's shape, and the logical name of each axis."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]


class Stack(nnx.Module):
    """The encoder or the decoder, from embedded tokens to final states."""

    def __init__(self, builder: Builder, stack: str, layers: int, remat: str | None) -> None:
        self.spec, self.kernels, self.remat = builder.spec, builder.kernels, remat
        self.causal, names = stack == "decoder", builder.spec.names
        positions = self.spec.positions
        learned = isinstance(positions, LearnedPositions)
        axes = ("positions", "width") if learned else ("buckets", "heads")
        self.bias_per_layer = isinstance(positions, RelativePositions) and positions.per_layer
        self.position_tables = nnx.List(
            nnx.Param(builder.get(names.positions.format(stack=stack, index=index), *axes))
            for index in range(layers if self.bias_per_layer else 1)
        )
        self.embedding_norm, self.final_norm = (
            Norm(builder, name.format(stack=stack)) if name else None
            for name in (names.embedding_norm, names.final_norm)
        )
        self.blocks = nnx.List(Block(builder, stack, index) for index in range(layers))

    def __call__(
        self,
        embedded: Array,
        rows: PackedRows,
        dropout: Dropout,
        source: Array | None = None,
        across: AttentionPattern | None = None,
    ) -> Array:
        """States [batch, length, width]. The decoder attends to `source`, as `across` says."""
        # A sequence is contiguous, so one bias serves every row however it is packed.
        length = embedded.shape[1]
        pattern = AttentionPattern(rows.segments, rows.segments, causal=self.causal)

        def self_attention(bias: Array | None) -> Any:
            biased = dataclasses.replace(pattern, bias=bias)
            return biased if self.bias_per_layer else self.kernels.prepare_attention(biased)

        by_block = self.map_biases(self_attention, np.arange(-length, length))
        run = _block_runner(_prepare_and_run if self.bias_per_layer else Block.__call__, self.remat)
        prepared = None if across is None else self.kernels.prepare_attention(across)
        x = self.before_blocks(embedded, rows.positions, dropout)
        for index, (block, within) in enumerate(zip(self.blocks, by_block, strict=True)):
            if self.remat:
                block, x, source = self.kernels.gradients_together((block, x, source))
            x = run(block, x, within, source, prepared, dropout.fork(index))
        return self.after_blocks(x, dropout)

    def before_blocks(self, x: Array, positions: Array, dropout: Dropout = NO_DROPOUT) -> Array:
        """The first block's input, from token embeddings and their positions."""
        if isinstance(self.spec.positions, LearnedPositions):
            x += lookup_table(self.position_tables[0][...])[positions + self.spec.positions.offset]
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        return shard_batch(dropout.fork("embedding")(x).astype(self.kernels.activation_dtype))

    def after_blocks(self, x: Array, dropout: Dropout = NO_DROPOUT) -> Array:
        """The stack's output, from the last block's."""
        return x if self.final_norm is None else dropout.fork("final")(self.final_norm(x))

    def map_biases(self, function: Callable[[Array | None], T], offsets: np.ndarray) -> list[T]:
        """`function(bias)` for each block. Blocks that share a bias share one call.

        The bias [heads, offsets] is for keys so far after their query, or None if there is none.
        """
        if isinstance(self.spec.positions, LearnedPositions):
            return [function(None)] * len(self.blocks)
        buckets = relative_buckets(offsets, self.spec.positions, self.causal)
        results = [function(table[...][buckets].T) for table in self.position_tables]
        return results if self.bias_per_layer else results * len(self.blocks)


def _prepare_and_run(block: Block, x: Array, pattern: AttentionPattern, *others: Any) -> Array:
    """A block with a bias of its own. That is spread over the pairs of tokens in here, so that
    rematerialization keeps only its diagonals."""
    return block(x, block.attention.kernels.prepare_attention(pattern), *others)


@functools.cache
def _block_runner(run_block: Callable[..., Array], remat: str | None) -> Callable[..., Array]:
    """Blocks differ only in their weights, so under `jit` a stack is traced once, not per block."""
    run = jax.jit(run_block)
    if remat is None:
        return run
    policy = jax.checkpoint_policies.save_only_these_names(*REMAT_POLICIES[remat])
    return jax.checkpoint(run, policy=policy)


_step_block = jax.jit(Block.step)


class Seq2Seq(nnx.Module):
    """A model of any family. `bind` makes one from weights."""

    def __init__(self, builder: Builder, remat: str | None = None) -> None:
        spec, get = builder.spec, builder.get
        self.spec, self.kernels = spec, builder.kernels
        self.embedding = nnx.Param(get(spec.names.embedding, "vocabulary", "width"))
        self.encoder = Stack(builder, "encoder", spec.encoder_layers, remat)
        self.decoder = Stack(builder, "decoder", spec.decoder_layers, remat)
        self.output = None if spec.tied else nnx.Param(get(OUTPUT, "vocabulary", "width"))
        self.output_bias = nnx.Param(get(OUTPUT_BIAS, "one", "vocabulary")) if spec.biases else None

    @jax.named_scope("encode")
    def encode(self, source: PackedRows, dropout: Dropout = NO_DROPOUT) -> Array:
        """States [..., length, width] for rows [..., length]. Each sequence is encoded as if it
        were alone."""
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), source)
        states = self.encoder(self._embed(rows.tokens), rows, dropout.fork("encoder"))
        return states.reshape(*source.tokens.shape, -1)

    @jax.named_scope("decode")
    def decode(
        self,
        target: PackedRows,
        source: Array,
        across: AttentionPattern,
        dropout: Dropout = NO_DROPOUT,
    ) -> Array:
        """The decoder's states [batch, T, width] for its inputs [batch, T]. `across` says which of
        the encoder's states `source` [batch, S, width] each input sees."""
        embedded = self._embed(target.tokens)
        return self.decoder(embedded, target, dropout.fork("decoder"), source, across)

    def logits(self, states: Array) -> Array:
        """Float32 [..., vocabulary], from the decoder's states [..., width]."""
        table = self.embedding if self.output is None else self.output
        logits = self.kernels.matmul(states * self.spec.output_scale, table[...], transposed=True)
        if self.output_bias is not None:  # A constant in the published models.
            logits += jax.lax.stop_gradient(self.output_bias[...])
        return logits

    @jax.named_scope("loss")
    def token_losses(self, states: Array, labels: Array, smoothing: float = 0.0) -> Array:
        """The cross-entropy [batch, T] of each label, from the decoder's states."""
        tokens_at_once = max(self.kernels.tuning.logits_at_once // self.spec.vocabulary, 1)
        return chunked_cross_entropy(self.logits, states, labels, smoothing, tokens_at_once)

    def cross_attention_kv(self, source: Array) -> list[KeyValues]:
        """Each decoder block's keys and values for the encoder's states [slots, S, width]."""
        return [block.cross.key_values(source) for block in self.decoder.blocks]

    def init_cache(self, slots: int, length: int) -> list[KeyValues]:
        """Zeros in the shape of a cache, or of what `cross_attention_kv` returns."""
        shape = (slots, self.spec.heads, length, self.spec.head_width)
        zeros = functools.partial(jnp.zeros, shape, self.kernels.dtype)
        return [KeyValues(zeros(), zeros()) for _ in self.decoder.blocks]

    @jax.named_scope("step")
    def step(
        self,
        tokens: Array,  # [slots, beams]
        positions: Array,  # [slots]
        cursor: Array,
        cache: list[KeyValues],
        cache_mask: Array,  # [slots, beams, capacity * beams]
        cross_kv: list[KeyValues],
        source_mask: Array,  # [slots, S]
    ) -> tuple[Array, list[KeyValues]]:
        """The next logits [slots, beams, vocabulary], and the cache with this step in it.

        The cache is a ring of `capacity` steps, in which every slot writes at `cursor`, whatever
        its position. A slot's beams share its cache, and differ in `cache_mask`.
        """
        beams = tokens.shape[1]

        def self_attention(bias: Array | None) -> DenseAttention:
            if bias is not None:  # From the oldest step to this one, and then in the ring's order.
                bias = jnp.roll(bias, cursor + 1, axis=1).repeat(beams, axis=1)[:, None]
            return DenseAttention(cache_mask, bias)

        offsets = np.arange(1 - cache_mask.shape[-1] // beams, 1)
        by_block = self.decoder.map_biases(self_attention, offsets)
        across = DenseAttention(source_mask[:, None], None)
        x = self.decoder.before_blocks(self._embed(tokens), positions[:, None])
        new_cache = []
        layers = zip(self.decoder.blocks, by_block, cache, cross_kv, strict=True)
        for block, within, cached, source_kv in layers:
            x, cached = _step_block(block, x, cached, cursor * beams, within, source_kv, across)
            new_cache.append(cached)
        return self.logits(self.decoder.after_blocks(x)), new_cache

    def _embed(self, tokens: Array) -> Array:
        rows = shard_batch(self.kernels.take(lookup_table(self.embedding[...]), tokens))
        return rows.astype(self.kernels.wide_dtype) * self.spec.input_scale


def bind(
    spec: ModelSpec, kernels: Kernels, weights: Mapping[str, Array], remat: str | None = None
) -> Seq2Seq:
    """The model with these weights. `remat` is one of `REMAT_POLICIES`, or None to keep all."""
    return Seq2Seq(Builder(spec, kernels, lambda name, *axes: weights[name], weights.get), remat)


@functools.cache
def weight_specs(spec: ModelSpec) -> dict[str, WeightSpec]:
    """Every weight that the model asks for, by name."""
    found = {}

    def record(name: str, *axes: str) -> Any:
        found[name] = WeightSpec(tuple(spec.axis_sizes[axis] for axis in axes), axes)
        return jax.ShapeDtypeStruct(found[name].shape, jnp.float32)

    Seq2Seq(Builder(spec, Kernels(), record))
    return found
