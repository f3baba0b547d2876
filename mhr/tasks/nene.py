"""NENE: one model ranks sentences, writes questions, and learns an order-agnostic encoding."""

import collections
import random
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from mhr.data.records import Record, SentenceId
from mhr.errors import UserError
from mhr.inference.model import LoadedModel
from mhr.metrics.evidence import selection_fields
from mhr.models.seq2seq import Weights
from mhr.models.spec import ModelSpec
from mhr.tasks import losses
from mhr.tasks.examples import Example, Segment, Target, TokenExample
from mhr.tasks.head import training as head_training
from mhr.tasks.head.candidates import TRAINING, check_sizes
from mhr.tasks.head.network import initial_head
from mhr.tasks.losses import Batch
from mhr.tasks.question_writer import QuestionWriter
from mhr.tasks.task import Row, Task

NEGATIVES = {"none": 0, "positive": 0, "easy": 1, "hard": 2}
"""How many negatives each row of the paper's Table 3 uses."""

ORDER_VIEWS = 4
"""The anchor, the positive and both negatives. The sentence head's views come after them."""


class Nene(Task, QuestionWriter):
    """Learns to select a record's supporting sentences, and to write its question from them."""

    headline = ("rouge_l", "ranker_f1")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.terms = {"gen": 1.0, "rank": config.nene.alpha, "order": config.nene.beta}
        self._orders = config.nene.order_loss != "none"
        self._first_head_view = ORDER_VIEWS if self._orders else 0
        if self.has_head:
            self.view_fields = (*self.view_fields, *head_training.FIELDS)

    def items(self, records: Sequence[Record]) -> Sequence[Record]:
        if self.has_head:
            check_sizes(records, TRAINING)
        for record in records:
            if not any(paragraph.text for paragraph in record.paragraphs):
                self.layout(record)
        if not any(record.supporting for record in records):
            raise UserError("NENE learns from supporting facts, and these records have none")
        return records

    def example(self, item: Record, rng: random.Random | None) -> Example:
        layout, essential = self.layout(item, rng), list(item.supporting)
        lessons = [("gen", layout.generator(essential), item.question)]
        if essential and not self.has_head:
            lessons.append(("rank", layout.ranker, layout.selection_text(essential)))
        segments: list[Segment] = list(
            layout.ranker.segments if essential and self.has_head else ()
        )
        attended = dict.fromkeys(s for _, prompt, _ in lessons for s in prompt.segments)
        segments += [segment for segment in attended if segment not in segments]
        targets = [
            Target(term, text, tuple(map(segments.index, prompt.segments)), prompt.prefix)
            for term, prompt, text in lessons
        ]
        views = []
        if rng and essential and self._orders and rng.random() < self.config.nene.order_share:
            count = NEGATIVES[self.config.nene.order_loss]
            negatives = draw_negatives(essential, list(layout.labels), rng)[:count]
            if any(negatives) or not count:
                views = layout.views(segments, essential, negatives)
        example = Example(item.id, "nene", tuple(segments), tuple(targets), tuple(views))
        if not self.has_head:
            return example
        return head_training.with_labels(
            example, layout.candidates, set(essential), self._first_head_view
        )

    def eval_examples(self, records: Sequence[Record]) -> list[Example]:
        return [self.example(record, None) for record in records]

    def new_weights(self, spec: ModelSpec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return initial_head(spec.width, rng) if self.has_head else {}

    def counts(self, example: TokenExample) -> collections.Counter[str]:
        counts = super().counts(example)
        counts["order"] = int(self._orders and example.views[:, :1].any())  # It has an anchor.
        if self.has_head:
            counts["rank"] = int(head_training.is_labelled(example))
        return counts

    def encoder_sums(self, weights: Weights, batch: Batch, states: Array) -> dict[str, Array]:
        sums = {"order": self._order_sum(batch, states)} if self._orders else {}
        if self.has_head:
            sums["rank"] = head_training.loss_sum(weights, batch, states, self._first_head_view)
        return sums

    def _order_sum(self, batch: Batch, states: Array) -> Array:
        negatives = NEGATIVES[self.config.nene.order_loss]
        pooled, present = losses.pool(batch, states, 2 + negatives)
        if negatives and self.config.nene.centred:
            pooled = losses.centred(pooled, present)
        anchor, positive = pooled[:, :, 0], pooled[:, :, 1]
        if negatives:
            margin = self.config.nene.margin
            each = losses.triplet_loss(anchor, positive, pooled[:, :, 2:], present[..., 2:], margin)
        else:
            each = losses.cosine_distance(anchor, positive)
        return jnp.where(present[..., 0], each, 0).sum()

    def evaluate(self, records: Sequence[Record], model: LoadedModel) -> list[Row]:
        controls = ("random", "empty", "shuffled") if self.config.nene.controls else ()
        return self._labelled_rows(records, model, ("oracle", *controls))

    def validation_rows(self, items: Sequence[Record], model: LoadedModel) -> list[Row]:
        return self._labelled_rows(items, model, ())

    def validation_scores(self, rows: Sequence[Row]) -> dict[str, Any]:
        return self.score(rows, meteor=False)

    def score(self, rows: Sequence[Row], meteor: bool = True) -> dict[str, Any]:
        from mhr.metrics import qg

        return qg.summarize(rows, meteor=meteor)

    def _labelled_rows(
        self, records: Sequence[Record], model: LoadedModel, variants: Sequence[str]
    ) -> list[Row]:
        rows = self._rows(records, model, variants)
        for record, row in zip(records, rows, strict=True):
            row |= {"group": record.group, "type": record.type, "reference": record.question}
            row["context"] = [[p.title, list(p.sentences)] for p in record.paragraphs]
            if record.supporting:
                row |= selection_fields("supporting", record.paragraphs, record.supporting)
        return rows


def draw_negatives(
    essential: list[SentenceId], sentences: list[SentenceId], rng: random.Random
) -> list[list[SentenceId]]:
    """The easy negative has no essential sentence, and the hard one has some but not all. Either
    may be empty. They are as long as the anchor where they can be, so that length tells nothing."""
    others, size = [s for s in sentences if s not in essential], len(essential)
    easy = rng.sample(others, min(size, len(others)))
    if size == 1:
        return [easy, []]
    kept = rng.sample(essential, rng.randrange(1, size))
    return [easy, kept + rng.sample(others, min(size - len(kept), len(others)))]
