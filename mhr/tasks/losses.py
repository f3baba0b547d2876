"""A packed micro-batch, and the pieces that loss terms are made of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mhr.kernels.dropout import Dropout
from mhr.kernels.pattern import AttentionPattern
from mhr.models.packing import PackedRows
from mhr.models.seq2seq import Seq2Seq


class Batch(NamedTuple):
    """Groups of whole examples. A group's targets share one decoder row, which looks across all of
    the group's encoder rows. Examples are numbered from 1 within their group; 0 is padding."""

    source: PackedRows  # [groups, rows, length]
    source_example: Any  # [groups, rows, length]
    source_role: Any  # [groups, rows, length] Bit i is set if the example's target i sees it.
    source_views: Any  # [groups, rows, length, views / 8] A bit for each view, by `np.packbits`.
    target: PackedRows  # [groups, target length] The decoder's inputs.
    target_example: Any  # [groups, target length], as are the next three.
    target_role: Any  # Bit i is set in the example's target i.
    labels: Any
    term: Any  # Which of the task's loss terms a label counts towards, from 1; 0 for none.
    has_views: Any  # [groups, examples]
    fields: dict[str, Any]  # Float32 [groups, examples] or [groups, examples, views]; 0 pads them.


def encode(model: Seq2Seq, batch: Batch, dropout: Dropout) -> Array:
    """The encoder's states [groups, rows * length, width]."""
    states = model.encode(batch.source, dropout)
    return states.reshape(len(states), -1, states.shape[-1])


def decode(model: Seq2Seq, batch: Batch, source: Array, dropout: Dropout) -> Array:
    """The decoder's states [groups, target length, width], given the encoder's."""
    across = AttentionPattern(
        query_segments=batch.target_example,
        key_segments=batch.source_example.reshape(source.shape[:2]),
        query_roles=batch.target_role,
        key_roles=batch.source_role.reshape(source.shape[:2]),
    )
    return model.decode(batch.target, source, across, dropout)


def pool(batch: Batch, states: Array, views: int | None = None) -> tuple[Array, Array]:
    """Each view's mean state [groups, examples, views, width] in float32, and whether the view has
    any tokens [groups, examples, views]. By default it gives all the views that the batch holds."""
    bits = batch.source_views.reshape(*states.shape[:2], -1)
    return _means(batch, states, jnp.unpackbits(bits, axis=-1, count=views).mT)


def pool_source(batch: Batch, states: Array, target: int) -> tuple[Array, Array]:
    """The mean state [groups, examples, width] of all that each example's target number `target`
    attends to, in float32, and whether the example has such a target [groups, examples]."""
    attended = (batch.source_role.reshape(len(states), 1, -1) >> target) & 1
    means, present = _means(batch, states, attended)
    return means[:, :, 0], present[:, :, 0]


def _means(batch: Batch, states: Array, in_view: Array) -> tuple[Array, Array]:
    """As `pool`, given which tokens each view holds [groups, views, tokens]."""
    groups, examples = batch.has_views.shape
    in_example = batch.source_example.reshape(groups, 1, -1) == 1 + jnp.arange(examples)[:, None]
    members = (in_example[:, :, None] * in_view[:, None]).astype(states.dtype)
    precision = "highest" if states.dtype == jnp.float32 else None
    sums = jnp.einsum(
        "gevs,gsd->gevd", members, states, precision=precision, preferred_element_type=jnp.float32
    )
    counts = members.sum(-1, jnp.float32)
    return sums / jnp.maximum(counts, 1)[..., None], counts > 0


def centred(vectors: Array, present: Array) -> Array:
    """Vectors [..., n, width], less the mean of those that are `present` [..., n]."""
    shares = present / jnp.maximum(present.sum(-1, keepdims=True), 1)
    return vectors - (shares[..., None] * vectors).sum(-2, keepdims=True)


def cosine_distance(a: Array, b: Array) -> Array:
    """1 - cos(a, b) along the last axis, with a finite gradient at a zero vector."""
    a, b = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-16) for x in (a, b))
    return 1 - (a * b).sum(-1)


def triplet_loss(
    anchor: Array, positive: Array, negatives: Array, present: Array, margin: float
) -> Array:
    """The mean of max(0, d(A, P) - d(A, N) + margin) over the negatives [..., n, width] that are
    `present` [..., n], or 0 where none is."""
    gap = cosine_distance(anchor, positive)[..., None]
    gap -= cosine_distance(anchor[..., None, :], negatives)
    return (jax.nn.relu(gap + margin) * present).sum(-1) / jnp.maximum(present.sum(-1), 1)
