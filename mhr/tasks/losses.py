"""A packed micro-batch, and the sums that loss terms are made of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mhr.models.dropout import Dropout
from mhr.models.packing import Rows
from mhr.models.seq2seq import Seq2Seq
from mhr.tasks.tokenizing import FIRST_VIEW_BIT


class Batch(NamedTuple):
    """Groups of whole examples. A group's targets share one decoder row, which looks across all of
    the group's encoder rows. Examples are numbered from 1 within their group."""

    source: Rows  # [groups, rows, length]
    source_example: Any
    source_role: Any
    target: Rows  # [groups, target_length], the decoder's inputs.
    target_example: Any
    target_role: Any
    labels: Any
    term: Any  # Which of the task's loss terms a label counts towards, from 1; 0 for none.
    has_views: Any  # [groups, examples]


def encode(model: Seq2Seq, batch: Batch, dropout: Dropout) -> Array:
    """States [groups, rows * length, width]."""
    states = model.encode(batch.source, dropout)
    return states.reshape(len(states), -1, states.shape[-1])


def decode(model: Seq2Seq, batch: Batch, states: Array, dropout: Dropout) -> Array:
    """Logits [groups, target_length, vocabulary]."""
    example, role = (x.reshape(len(x), 1, -1) for x in (batch.source_example, batch.source_role))
    own = example == batch.target_example[..., None]
    visible = own & (role & batch.target_role[..., None] != 0)
    return model.decode(batch.target, states, visible, dropout)


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Per token: -(1 - s) log p(label) - s mean(log p), which is PyTorch's label smoothing."""
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * logits.mean(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def pool(batch: Batch, states: Array, views: int) -> tuple[Array, Array]:
    """Each view's mean state [groups, examples, views, width], and whether it has any tokens."""
    example, role = (x.reshape(len(x), 1, 1, -1) for x in (batch.source_example, batch.source_role))
    numbers = 1 + jnp.arange(batch.has_views.shape[1])[:, None, None]
    bits = FIRST_VIEW_BIT + jnp.arange(views)[:, None]
    member = ((example == numbers) & (role >> bits & 1 == 1)).astype(jnp.float32)
    sums, counts = jnp.einsum("gevs,gsd->gevd", member, states, precision="highest"), member.sum(-1)
    return sums / jnp.maximum(counts, 1)[..., None], counts > 0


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
