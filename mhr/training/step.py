"""The one update for every task: gradients of each micro-batch, their sum, and the optimizer."""

import functools
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mhr.errors import UserError
from mhr.models import lanes
from mhr.models.architecture import Architecture
from mhr.models.dropout import NO_DROPOUT, Dropout
from mhr.models.seq2seq import Weights, bind
from mhr.models.sharding import to_devices
from mhr.tasks.losses import Batch
from mhr.tasks.task import Task
from mhr.training.feed import Update
from mhr.training.memory import LANE_TOKENS
from mhr.training.optimizers import make_optimizer


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Step:
    """Call its methods under `jax.set_mesh(mesh)`."""

    def __init__(
        self, task: Task, arch: Architecture, mesh: Mesh, weights: Mapping[str, Any]
    ) -> None:
        """`weights` gives each weight's shape and sharding."""
        self._task, self._arch, self._mesh, self._config = task, arch, mesh, task.config
        self._trained = _unfrozen(weights, task.config.train.freeze)
        replicated = NamedSharding(mesh, PartitionSpec())

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            """A moment lives with its weight; counters and factored moments are small."""
            own = weights.get(getattr(path[-1], "key", ""))
            sharding = own.sharding if own is not None and own.shape == leaf.shape else replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        init = make_optimizer(task.config.train, 0.0).init
        optimizer = jax.tree.map_with_path(place, jax.eval_shape(init, self._part(weights)))
        self.abstract = State(dict(weights), optimizer)
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract)
        summed = (self._part(shardings.weights), replicated)
        self._init = jax.jit(init, out_shardings=shardings.optimizer)
        self.gradients = jax.jit(self._gradients, out_shardings=summed)
        self._add = jax.jit(_add, out_shardings=summed, donate_argnums=0)
        self.apply = jax.jit(self._apply, out_shardings=(shardings, replicated), donate_argnums=0)
        self._loss = jax.jit(functools.partial(self._terms, dropout=NO_DROPOUT))

    def begin(self, weights: Weights) -> State:
        return State(weights, self._init(self._part(weights)))

    def __call__(self, state: State, update: Update, step: int, rate: float) -> tuple[State, Array]:
        """The new state, and each loss term followed by the gradient's norm."""
        gradients, terms = self.accumulate(state.weights, update, step)
        return self.apply(state, gradients, terms, np.float32(rate))

    def accumulate(self, weights: Weights, update: Update, step: int) -> tuple[Weights, Array]:
        batches = to_devices(update.batches, self._mesh)

        def part(index: int) -> tuple[Weights, Array]:
            key = np.uint32(zlib.crc32(f"{self._config.seed} {step} {index}".encode()))
            return self.gradients(weights, batches[index], update.counts, key)

        indexes, largest = range(len(batches)), max(b.source.tokens.size for b in batches)
        alone = largest > LANE_TOKENS
        parts = map(part, indexes) if alone else lanes.in_order(part, indexes, self._mesh)
        total = next(parts)
        for _ in batches[1:]:  # Waiting keeps the live gradients at the sum and one for each lane.
            total = jax.block_until_ready(self._add(total, next(parts)))
        return total

    def loss(self, weights: Weights, update: Update) -> Array:
        """Each loss term, without dropout."""
        batches = to_devices(update.batches, self._mesh)
        return jnp.stack([self._loss(weights, batch, update.counts) for batch in batches]).sum(0)

    def _part(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        return {name: weights[name] for name in self._trained}

    def _terms(self, weights: Weights, batch: Batch, counts: Array, dropout: Dropout) -> Array:
        """Each term's share: its sum here, over its count in the whole update."""
        sums = self._task.loss_sums(bind(self._arch, weights), weights, batch, dropout)
        return jnp.stack([sums[term] for term in self._task.terms]) / jnp.maximum(counts, 1)

    def _gradients(
        self, weights: Weights, batch: Batch, counts: Array, key: Array
    ) -> tuple[Weights, Array]:
        def objective(trained: Weights) -> tuple[Array, Array]:
            dropout = Dropout(self._config.model.dropout, key)
            terms = self._terms(weights | trained, batch, counts, dropout)
            return (terms * jnp.array(list(self._task.terms.values()))).sum(), terms

        return jax.grad(objective, has_aux=True)(self._part(weights))

    def _apply(
        self, state: State, gradients: Weights, terms: Array, rate: Array
    ) -> tuple[State, Array]:
        trained, optimizer = self._part(state.weights), make_optimizer(self._config.train, rate)
        changes, moments = optimizer.update(gradients, state.optimizer, trained)
        new = State(state.weights | optax.apply_updates(trained, changes), moments)
        return new, jnp.append(terms, optax.tree.norm(gradients))


def _add(total: Any, part: Any) -> Any:
    return jax.tree.map(jnp.add, total, part)


def _unfrozen(weights: Mapping[str, Any], pattern: str) -> list[str]:
    trained = [name for name in weights if not (pattern and re.search(pattern, name))]
    if pattern and len(trained) in (0, len(weights)):
        raise UserError(
            f"train.freeze={pattern!r} matches {'no' if trained else 'every'} weight. "
            f"Their names are like {list(weights)[len(weights) // 3]}"
        )
    return trained
