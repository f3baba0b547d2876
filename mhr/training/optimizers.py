"""The optimizers and the learning-rate schedules."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from mhr.models.seq2seq import Weights


def make_optimizer(train: ConfigDict, rate: Array | float) -> optax.GradientTransformation:
    """The rate is an argument of the step, so that no schedule is compiled into it."""
    if train.optimizer == "adamw":
        inner = optax.adamw(rate, weight_decay=train.weight_decay, mask=_decayed)
    else:
        decay = train.weight_decay * rate
        inner = optax.adafactor(rate, weight_decay_rate=decay, weight_decay_mask=_decayed)
    return optax.chain(optax.stateless(functools.partial(_clipped, train.clip or math.inf)), inner)


def _clipped(limit: float, gradients: Any, _: Any) -> Any:
    """Optax's own divides, for which XLA makes a pass of its own over the gradients."""
    return optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(gradients)), gradients)


def _decayed(weights: Weights) -> dict[str, bool]:
    return {name: x.ndim > 1 and "bias" not in name for name, x in weights.items()}


def learning_rate(train: ConfigDict, ends: Sequence[int], step: int) -> float:
    """The rate of the update that follows `step` finished ones.

    `ends` has the step at which the run was first to end, then each one that it was extended to.
    An extension is a schedule of its own, so the past stays as it was.
    """
    leg = bisect.bisect_right(ends, step)
    start = ends[leg - 1] if leg else 0
    step, length = step - start, ends[leg] - start
    warmup = int(train.warmup) if train.warmup >= 1 else round(train.warmup * length)
    if step < warmup and not (leg and train.schedule == "constant"):
        return train.learning_rate * (step + 1) / warmup
    done = (step - warmup) / max(length - warmup, 1)
    factor = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "cosine_restarts": (1 + math.cos(math.pi * (done * train.cycles % 1))) / 2,
    }
    return train.learning_rate * factor[train.schedule]
