"""The compiled decoding loop: a fixed number of slots, each refilled when its request is done."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from mhr.decoding import choices
from mhr.decoding.choices import NONE, Choosing
from mhr.decoding.search import (
    IMPOSSIBLE,
    Hypotheses,
    Strategy,
    ban_repeats,
    beam_step,
    pick,
    single_step,
)
from mhr.models.architecture import Architecture
from mhr.models.backend import put_rows


class Model(Protocol):
    """What decoding asks of a model. `Seq2Seq` documents each method."""

    arch: Architecture

    def remember(self, states: Array) -> Any: ...

    def blank(self, slots: int, length: int) -> Any: ...

    def step(
        self,
        tokens: Array,
        positions: Array,
        cursor: Array,
        cache: Any,
        mask: Array,
        memory: Any,
        memory_mask: Array,
    ) -> tuple[Array, Any]: ...


class Orders(NamedTuple):
    """What each slot is asked for."""

    visible: Any  # [slots, source] Which encoder states are real.
    forced: Any  # [slots, capacity] The token that each position must take, or NONE.
    limit: Any  # [slots] The most tokens to write; 0 for an empty slot.
    seeds: Any  # [slots]
    labels: Any  # [slots, labels, width], or None for free text.


class Progress(NamedTuple):
    position: Array  # [slots] Tokens written so far.
    done: Array  # [slots]
    tokens: Array  # [slots, beams] The next inputs.
    writers: Array  # [slots, beams, capacity] The beam that wrote each step of this one's past.
    live: Hypotheses
    finished: Hypotheses
    choosing: Choosing | None


class State(NamedTuple):
    orders: Orders
    progress: Progress
    memory: Any
    cache: Any
    cursor: Array


def _begin(orders: Orders, beams: int, start_id: int) -> Progress:
    slots, capacity = orders.forced.shape
    empty = Hypotheses.empty(slots, beams, capacity)
    return Progress(
        position=jnp.zeros(slots, jnp.int32),
        done=orders.limit == 0,
        tokens=jnp.full((slots, beams), start_id, jnp.int32),
        writers=jnp.zeros((slots, beams, capacity), jnp.int32),
        live=empty._replace(scores=empty.scores.at[:, 0].set(0)),
        finished=empty,
        choosing=None if orders.labels is None else choices.start_choosing(orders.labels, beams),
    )


def create(model: Model, beams: int, orders: Orders) -> State:
    """Slots with no request yet, in the shape of `orders`."""
    slots, capacity = orders.forced.shape
    progress = _begin(orders, beams, model.arch.start_id)
    memory, cache = model.blank(*orders.visible.shape), model.blank(slots, capacity * beams)
    return State(orders, progress, memory, cache, jnp.int32(0))


def fill(model: Model, state: State, slots: Array, orders: Orders, states: Array) -> State:
    """Starts new requests, from their encoder states. A slot number out of range is skipped."""
    progress = _begin(orders, state.progress.tokens.shape[1], model.arch.start_id)
    new = (orders, progress, model.remember(states))
    filled = jax.tree.map(lambda old, x: put_rows(old, slots, x), state[:3], new)
    return state._replace(orders=filled[0], progress=filled[1], memory=filled[2])


def run(model: Model, strategy: Strategy, state: State, until_done: Array) -> State:
    """Decodes until so many slots are done."""
    return jax.lax.while_loop(
        lambda state: state.progress.done.sum() < until_done,
        lambda state: _step(model, strategy, state),
        state,
    )


def _step(model: Model, strategy: Strategy, state: State) -> State:
    orders, old, arch = state.orders, state.progress, model.arch
    slots, beams, capacity = old.writers.shape

    # Beams never copy the cache: each sees the entries that its ancestors wrote.
    age = (state.cursor - jnp.arange(capacity)) % capacity
    writers = jnp.where(age == 0, jnp.arange(beams)[:, None], old.writers)
    own = (age <= old.position[:, None])[:, None, :, None]
    mask = (own & (writers[..., None] == jnp.arange(beams))).reshape(slots, beams, -1)
    logits, cache = model.step(
        old.tokens, old.position, state.cursor, state.cache, mask, state.memory, orders.visible
    )

    scores = jax.nn.log_softmax(logits) if beams > 1 else logits
    if strategy.no_repeat:
        scores = ban_repeats(scores, old.live.tokens, old.position, strategy.no_repeat)
    if old.choosing is not None:
        allowed = choices.allowed_tokens(old.choosing, orders.labels, arch.vocabulary, arch.end_id)
        scores = jnp.where(allowed, scores, IMPOSSIBLE)
    forced = jnp.take_along_axis(orders.forced, old.position[:, None], 1, mode="clip")[..., None]
    only = jnp.where(jnp.arange(arch.vocabulary) == forced, 0.0, IMPOSSIBLE)
    scores = jnp.where(forced == NONE, scores, only)

    last = old.position + 1 >= jnp.minimum(orders.limit, capacity)
    if beams > 1:
        step = beam_step(
            scores, old.live, old.finished, old.position, last, strategy.length_penalty, arch.end_id
        )
    else:
        step = single_step(
            scores, old.live, old.position, last, orders.seeds, strategy.temperature, arch.end_id
        )

    writers, choosing = jax.tree.map(lambda x: pick(x, step.parents), (writers, old.choosing))
    if choosing is not None:
        advanced = choices.advance(choosing, orders.labels, step.tokens)
        choosing = _where(forced[:, 0, 0] == NONE, advanced, choosing)
    new = Progress(
        old.position + 1, step.done, step.tokens, writers, step.live, step.finished, choosing
    )
    cursor = (state.cursor + 1) % capacity
    return state._replace(progress=_where(old.done, old, new), cache=cache, cursor=cursor)


def _where(by_slot: Array, yes: Any, no: Any) -> Any:
    def select(a: Array, b: Array) -> Array:
        return jnp.where(by_slot.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(select, yes, no)
