"""The one update for every task: gradients of each micro-batch, their sum, and the optimizer.

Under data parallelism each replica of the model adds up its own micro-batches' gradients, and the
replicas' sums are reduced once, in the optimizer's program. The host only queues the work.
"""

import collections
import functools
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mhr.input.batches import Update, empty_batch
from mhr.input.planning import BatchShape
from mhr.kernels.dropout import Dropout
from mhr.kernels.lanes import map_in_order
from mhr.kernels.partitioning import map_over_replicas
from mhr.models.lora import configured_layers, with_scales_applied
from mhr.models.mesh import batch_shards
from mhr.models.seq2seq import Weights, bind
from mhr.models.sharding import BATCH
from mhr.tasks.losses import Batch
from mhr.tasks.task import Task
from mhr.training.memory import MemoryBudget
from mhr.training.optimizers import make_optimizer
from mhr.training.state import TrainState, shardings, trained_part


class Gradients(NamedTuple):
    """With several data-parallel replicas, each array has a leading axis with a part for each."""

    weights: Weights
    terms: Array  # [terms] Each loss term's share: its sum here, over its count in the update.


class TrainStep:
    """The compiled programs of an update, and the gradient buffers that they pass around."""

    def __init__(self, task: Task, budget: MemoryBudget, mesh: Mesh, state: TrainState) -> None:
        """`state` gives each array's shape and sharding. `budget` has the model and the kernels."""
        self._task, self._config, self.budget, self._mesh = task, task.config, budget, mesh
        self._state, self._replicas = state, mesh.shape["data"]
        self._adapted = configured_layers(task.config.lora, budget.spec)
        self._trained_names = list(trained_part(state.weights, task.config.train.freeze))
        replicated = NamedSharding(mesh, P())
        terms = jax.ShapeDtypeStruct((len(task.terms),), jnp.float32, sharding=replicated)
        whole = Gradients(self._trained(state.weights), terms)  # type: ignore[arg-type]
        self.abstract_gradients = jax.tree.map(self._by_replica, whole)
        placed = shardings(self.abstract_gradients)

        # A result is written over a buffer that an earlier program is done with. So memory stays at
        # a buffer for the sum and one for each lane, however far ahead of the devices the host is.
        self._spare: collections.deque[Gradients] = collections.deque()
        self._new_buffer = jax.jit(self._zero_gradients, out_shardings=placed)
        compile_gradients = functools.partial(
            jax.jit,
            self._gradients,
            static_argnums=0,
            donate_argnums=1,
            keep_unused=True,
            out_shardings=placed,
        )
        self._keeping = compile_gradients()
        self._recomputing = compile_gradients(compiler_options=budget.kernels.remat_options)
        self.add = jax.jit(_add_gradients, donate_argnums=(0, 1), out_shardings=(placed, placed))
        updated = shardings(_without_base(state))
        self.apply = jax.jit(
            self._apply, donate_argnums=(0, 1), out_shardings=(updated, replicated, placed)
        )

    def __call__(
        self,
        state: TrainState,
        update: Update,
        step: int,
        learning_rate: float,
    ) -> tuple[TrainState, Array]:
        """The new state, and each loss term followed by the gradient's norm."""
        total = self.accumulate(state.all_weights, update, step)
        with jax.set_mesh(self._mesh):
            new, measured, used = self.apply(_without_base(state), total, np.float32(learning_rate))
        self._spare.append(used)
        return new._replace(base=state.base), measured

    @property
    def steps_ahead(self) -> int:
        """How many steps the host leaves unread, so that the devices never wait for it.

        Lanes make a call wait for its own work. A step that was read after the next call would
        then be timed with most of that one.
        """
        return 0 if self.budget.kernels.tuning.lanes > 1 else 1

    def accumulate(self, weights: Weights, update: Update, step: int) -> Gradients:
        """The sum of the micro-batches' gradients."""
        batches, counts = update.batches, update.counts.astype(np.float32)

        def of_micro_batch(index: int) -> Gradients:
            shape, batch = batches[index]
            key = np.uint32(zlib.crc32(f"{self._config.seed} {step} {index}".encode()))
            with jax.set_mesh(self._mesh):
                remat = self.budget.remat_for(shape)
                program = self._recomputing if remat else self._keeping
                return program(remat, self._buffer(), weights, batch, counts, key)

        lanes = min(self.budget.lanes_for(shape) for shape, _ in batches)
        parts = map_in_order(of_micro_batch, range(len(batches)), lanes)
        total = next(parts)
        for part in parts:
            with jax.set_mesh(self._mesh):
                total, used = self.add(total, part)
            self._spare.append(used)
        return total

    def trace(self, shape: BatchShape) -> dict[str, Any]:
        """The two large programs, traced from shapes alone, to lower or to measure."""
        mesh, sums, scalar = self._mesh, self.abstract_gradients, np.float32(0)
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, BATCH)),
            empty_batch(self._task, shape, batch_shards(mesh)),
        )
        counts = np.ones(len(self._task.terms), np.float32)
        arguments = sums, self._state.all_weights, batch, counts
        program = self._recomputing if self.budget.remat else self._keeping
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return {
                "gradients": program.trace(self.budget.remat, *arguments, np.uint32(0)),
                "optimizer_update": self.apply.trace(_without_base(self._state), sums, scalar),
            }

    def free_buffers(self) -> None:
        """Leaves their memory to other work, such as validation, until the next update."""
        self._spare.clear()

    def _buffer(self) -> Gradients:
        try:
            return self._spare.popleft()
        except IndexError:
            return self._new_buffer()

    def _zero_gradients(self) -> Gradients:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.abstract_gradients)

    def _trained(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self._trained_names}

    def _by_replica(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if self._replicas == 1:
            return x
        sharding = NamedSharding(self._mesh, P("data", *x.sharding.spec))
        return jax.ShapeDtypeStruct((self._replicas, *x.shape), x.dtype, sharding=sharding)

    def _gradients(
        self,
        remat: str | None,
        _: Gradients,
        weights: Weights,
        batch: Batch,
        counts: Array,
        key: Array,
    ) -> Gradients:
        """The unused argument is the buffer that the result takes."""
        differentiate = functools.partial(self._differentiate, remat)
        dropout, replicas = Dropout(self._config.model.dropout, key), self._replicas
        if replicas == 1:
            return differentiate(weights, counts, batch, dropout)
        by_replica = (
            jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]), batch),
            dropout.fork(jnp.arange(replicas)),
        )
        return map_over_replicas(differentiate, (weights, counts), by_replica)

    def _differentiate(
        self, remat: str | None, weights: Weights, counts: Array, batch: Batch, dropout: Dropout
    ) -> Gradients:
        task = self._task

        def loss(trained: Weights) -> tuple[Array, Array]:
            current = with_scales_applied(self._adapted, weights | trained)
            model = bind(self.budget.spec, self.budget.kernels, current, remat)
            sums = task.loss_sums(model, current, batch, dropout)
            terms = jnp.stack([sums[term] for term in task.terms]) / jnp.maximum(counts, 1)
            return (terms * jnp.array(list(task.terms.values()))).sum(), terms

        return Gradients(*jax.grad(loss, has_aux=True)(self._trained(weights)))

    def _apply(
        self, state: TrainState, by_replica: Gradients, learning_rate: Array
    ) -> tuple[TrainState, Array, Gradients]:
        total = jax.tree.map(lambda x: x.sum(0), by_replica) if self._replicas > 1 else by_replica
        trained = self._trained(state.weights)
        optimizer = make_optimizer(self._config.train, learning_rate)
        changes, moments = optimizer.update(total.weights, state.optimizer, trained)
        new = TrainState(state.weights | optax.apply_updates(trained, changes), moments)
        return new, jnp.append(total.terms, optax.tree.norm(total.weights)), by_replica


def _without_base(state: TrainState) -> TrainState:
    """What the optimizer's program takes and replaces."""
    return state._replace(base=None)


def _add_gradients(total: Gradients, part: Gradients) -> tuple[Gradients, Gradients]:
    """The sum, and the part's buffer."""
    return jax.tree.map(jnp.add, total, part), part
