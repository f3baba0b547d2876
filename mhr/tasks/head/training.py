"""The sentence head's labels and its loss."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mhr.data.records import SentenceId
from mhr.models.seq2seq import Weights
from mhr.tasks.examples import Example, TokenExample, View
from mhr.tasks.head import network
from mhr.tasks.head.candidates import Candidates, Structure
from mhr.tasks.losses import Batch

FIELDS = ("head_paragraph", "head_position", "head_cues", "head_label")
"""The head's `Task.view_fields`. Each piece is a view, with its `Structure` and its label."""

VIEWS_PER_PARAGRAPH = 8
"""An example is padded to at least so many, so that a batch's views bound its paragraphs."""


def with_labels(
    example: Example, candidates: Candidates, evidence: Collection[SentenceId], first_view: int = 0
) -> Example:
    """The example with a labelled view of each title and sentence.

    The candidates' segments must be its first ones. The new views start at `first_view`, after any
    of its own. An example without evidence teaches the head nothing, and only gets blank fields.
    """
    if not evidence:
        blank = dict.fromkeys(FIELDS, (0,) * len(example.views))
        return replace(example, fields={**example.fields, **blank})
    pieces = candidates.pieces
    views: list[View] = [((piece.segment, piece.place),) for piece in pieces]
    labels = [(piece.paragraph, piece.sentence) in evidence for piece in pieces]

    before = first_view
    after = max(VIEWS_PER_PARAGRAPH * len(candidates.paragraphs) - before - len(pieces), 0)
    columns: tuple[Sequence[float], ...] = (*(x.tolist() for x in candidates.structure()), labels)
    fields = {n: (*[0] * before, *x, *[0] * after) for n, x in zip(FIELDS, columns, strict=True)}
    all_views = (*example.views, *[()] * (before - len(example.views)), *views, *[()] * after)
    return replace(example, views=all_views, fields={**example.fields, **fields})


def as_text(example: Example) -> tuple[str, str] | None:
    """The segments that the head reads and the sentences that it is to select, one to a line, or
    None if the example teaches no head."""
    numbers, *_, labels = (np.asarray(example.fields.get(name, ())) for name in FIELDS)
    if not labels.any():
        return None
    read, evidence = {}, []
    for view in np.flatnonzero(numbers):
        ((index, place),) = example.views[view]
        read[index] = example.segments[index]
        if labels[view] and place is not None:
            evidence.append(read[index].context[place])
    return "\n".join(segment.text for segment in read.values()), "\n".join(evidence)


def is_labelled(example: TokenExample) -> bool:
    """Whether the example counts in the head's loss."""
    return bool(np.any(example.fields["head_label"]))


def loss_sum(weights: Weights, batch: Batch, states: Array, first_view: int = 0) -> Array:
    """The sum over the examples of -log P(a gold pair) - log P(the gold sentences | that pair)."""
    head = network.head_weights(weights)
    *columns, labels = (batch.fields[name] for name in FIELDS)
    structure = Structure(*(column.astype(jnp.int32) for column in columns))
    pooled = _pooled(head, batch, states, structure, first_view)
    # With an axis of length 1, as the groups' often is, XLA's reductions on a CPU are slow.
    by_example = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (pooled, structure, labels))
    return jax.vmap(functools.partial(_example_loss, head))(*by_example).sum()


def _pooled(
    head: network.Head, batch: Batch, states: Array, structure: Structure, first_view: int
) -> network.Pooled:
    """Each array starts with [groups, examples], as those of `structure` do."""
    (groups, examples, views), (_, tokens, width) = structure.paragraph.shape, states.shape
    in_view = jnp.unpackbits(batch.source_views.reshape(groups, tokens, -1), axis=-1)
    in_view = in_view[..., first_view:]
    # A token is in one piece at most. One that is in none gets an index that is out of range.
    example = jnp.maximum(batch.source_example.reshape(groups, tokens) - 1, 0)
    piece = jnp.where(in_view.any(-1), example * views + first_view + in_view.argmax(-1), -1)

    def by_piece(reduce: Callable[..., Array], x: Array) -> Array:
        """From [groups, tokens, ...] to [groups, examples, views, ...]."""
        reduced = jax.vmap(functools.partial(reduce, num_segments=examples * views))(x, piece)
        return reduced.reshape(groups, examples, views, *x.shape[2:])

    gates, values = network.factors(head, states.reshape(-1, width).astype(head["gate"].dtype))
    products = (gates[:, :, None] * values[:, None]).reshape(groups, tokens, 2, -1)
    sums = by_piece(jax.ops.segment_sum, products)
    means = _take(network.mean_state(sums), example).reshape(-1, width)
    directions = network.unit_vectors(values[:, 1:] - means).reshape(states.shape)

    # A title's tokens are a run. For each paragraph, these are the places of its first few.
    numbers = 1 + jnp.arange(views // VIEWS_PER_PARAGRAPH)[:, None]
    is_title = (structure.paragraph[:, :, None] == numbers) & (structure.position[:, :, None] == 0)
    firsts = by_piece(jax.ops.segment_min, jnp.broadcast_to(jnp.arange(tokens), piece.shape))
    starts, lengths = ((is_title * x[:, :, None]).sum(-1) for x in (firsts, sums[..., 0, 0]))
    offsets = jnp.arange(network.TITLE_TOKENS)
    places = jnp.clip(starts[..., None] + offsets, 0, tokens - 1)  # [groups, examples, P, T]

    titles = _take(directions, places.reshape(groups, -1))
    cosines = (directions @ titles.mT).reshape(groups, tokens, examples, -1)
    own = jnp.take_along_axis(cosines, example[:, :, None, None], axis=2)[:, :, 0]
    best = jnp.maximum(by_piece(jax.ops.segment_max, own), -1)  # It is -inf with no tokens.
    in_title = (offsets < lengths[..., None]).astype(sums.dtype)
    return network.Pooled(sums, best.reshape(*best.shape[:3], *places.shape[2:]), in_title)


def _take(rows: Array, indexes: Array) -> Array:
    """`rows[indexes]` in each group."""
    return jax.vmap(operator.getitem)(rows, indexes)


def _example_loss(
    head: network.Head, pooled: network.Pooled, structure: Structure, label: Array
) -> Array:
    context, count = network.read_context(head, pooled, structure), len(pooled.in_title)

    # Of three or more gold paragraphs any two are right, and the sentences follow the likeliest.
    is_gold = context.membership @ label > 0
    is_right = is_gold[:, None] & is_gold & (jnp.eye(count, dtype=bool) == (is_gold.sum() == 1))
    right_logits = jnp.where(is_right, context.pair_logits, network.RULED_OUT)
    pair_loss = jax.nn.logsumexp(context.pair_logits) - jax.nn.logsumexp(right_logits)
    # With no wrong paragraph to compare, the loss would only teach that any pair is a good one.
    pair_loss = jnp.where((context.membership.any(1) & ~is_gold).any(), pair_loss, 0)

    logits, log_some = network.sentence_odds(head, context, right_logits.argmax())
    sentence_loss = optax.sigmoid_binary_cross_entropy(logits, label).sum() + log_some.sum()
    return jnp.where(is_gold.any(), pair_loss + sentence_loss, 0)
