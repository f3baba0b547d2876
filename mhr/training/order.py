"""Which examples make each update: a pure function of the seed and the step."""

import functools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from mhr.models.architecture import Architecture
from mhr.tasks.task import Task
from mhr.tasks.tokenizing import TokenExample, Tokenizing

WINDOW_EXAMPLES = 512


class Order:
    """Each epoch is a new permutation of the items, and the epochs run on without a gap.

    A window of updates then shares out its examples so that every update costs about the same:
    one fixed shape fits them all with little padding, and every update mixes long and short.
    """

    def __init__(
        self,
        task: Task,
        items: Sequence[Any],
        tokenizing: Tokenizing,
        arch: Architecture,
        batch_size: int,
        seed: int,
    ) -> None:
        self._task, self._items, self._tokenizing, self._arch = task, items, tokenizing, arch
        self._batch_size, self._seed = batch_size, seed
        self._permutation = functools.lru_cache(2)(self._permute)
        self._window = functools.lru_cache(2)(self._deal)

    def __getitem__(self, step: int) -> list[TokenExample]:
        """The examples of the update that follows `step` finished ones."""
        size, count = self._batch_size, len(self._items)
        epoch = step * size // count
        first, end = -(-epoch * count // size), (epoch + 1) * count // size
        if step >= end:  # It straddles two epochs; windows never do.
            return self._window(step, step + 1)[0]
        span = max(WINDOW_EXAMPLES // size, 4)
        start = step - (step - first) % span
        return self._window(start, min(start + span, end))[step - start]

    def _permute(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._items))

    def _deal(self, start: int, end: int) -> list[list[TokenExample]]:
        examples = []
        for index in range(start * self._batch_size, end * self._batch_size):
            epoch, place = divmod(index, len(self._items))
            item = self._items[self._permutation(epoch)[place]]
            examples.append(self._task.example(item, random.Random(f"{self._seed} {index}")))
        tokenized = self._tokenizing.examples(examples)
        costs = np.array([example.flops(self._arch) for example in tokenized])
        updates: list[list[TokenExample]] = [[] for _ in range(start, end)]
        totals = np.zeros(len(updates))
        for hand in np.argsort(-costs, kind="stable").reshape(self._batch_size, -1).tolist():
            for update, index in zip(np.argsort(totals, kind="stable"), hand, strict=True):
                updates[update].append(tokenized[index])
                totals[update] += costs[index]
        random.Random(f"{self._seed} window {start}").shuffle(updates)
        return updates
