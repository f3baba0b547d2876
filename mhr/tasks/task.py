"""What the trainer and the evaluator ask of a task. docs/architecture.md shows a new one."""

import abc
import collections
import random
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from mhr.data.records import Record
from mhr.models.architecture import Architecture
from mhr.models.dropout import Dropout
from mhr.models.seq2seq import Seq2Seq, Weights
from mhr.tasks import losses
from mhr.tasks.examples import Example
from mhr.tasks.generation import Generate
from mhr.tasks.losses import Batch
from mhr.tasks.tokenizing import TokenExample

Row = dict[str, Any]


class Task(abc.ABC):
    """A subclass says how records become examples, and how to predict and score."""

    max_new_tokens: ClassVar[int] = 128
    headline: ClassVar[tuple[str, ...]]  # The mean of these scores chooses the best step.

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.terms = {"gen": 1.0}  # Each loss term's weight.

    def items(self, records: Sequence[Record]) -> Sequence[Any]:
        """What an epoch runs over, one for each example. With none, the model stays as it is."""
        return records

    def valid_items(self, records: Sequence[Record]) -> Sequence[Any]:
        """What `validate` scores. Training does not start if there is nothing."""
        return records

    @abc.abstractmethod
    def example(self, item: Any, rng: random.Random) -> Example:
        """All randomness must come from `rng`, so that a resumed run sees the same examples."""

    def eval_examples(self, records: Sequence[Record]) -> list[Example]:
        """What evaluation shows the model, with the right outputs, for `mhr prepare`."""
        return [self.example(item, random.Random(0)) for item in self.items(records)]

    def new_weights(self, arch: Architecture, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The first values of any weights of the task's own."""
        return {}

    def counts(self, example: TokenExample) -> collections.Counter[str]:
        """What an example adds to each term's denominator."""
        counts = collections.Counter[str]()
        for target in example.targets:
            counts[target.term] += len(target.tokens) - len(target.tokens[target.unscored])
        return counts

    def loss_sums(
        self, model: Seq2Seq, weights: Weights, batch: Batch, dropout: Dropout
    ) -> dict[str, Array]:
        """Each term's sum over a micro-batch. The step divides it once, by the update's count."""
        states = losses.encode(model, batch, dropout)
        logits = losses.decode(model, batch, states, dropout)
        by_token = losses.cross_entropy(logits, batch.labels, self.config.train.label_smoothing)
        numbered = enumerate(self.terms, 1)
        sums = {term: jnp.where(batch.term == n, by_token, 0).sum() for n, term in numbered}
        return sums | self.encoder_sums(weights, batch, states)

    def encoder_sums(self, weights: Weights, batch: Batch, states: Array) -> dict[str, Array]:
        """The sums of any terms that are computed from the encoder's states."""
        return {}

    @abc.abstractmethod
    def evaluate(self, records: Sequence[Record], generate: Generate) -> list[Row]:
        """One row for each record, holding all that `score` needs."""

    @abc.abstractmethod
    def score(self, rows: Sequence[Row]) -> dict[str, Any]: ...

    def validate(self, records: Sequence[Record], generate: Generate) -> dict[str, Any]:
        """Scores that include the `headline` ones."""
        return self.score(self.evaluate(records, generate))
