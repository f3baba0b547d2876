"""The vectors that NENE's order loss compares, for looking at."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from mhr.config import override
from mhr.data.records import Record
from mhr.errors import UserError
from mhr.evaluation.loading import ModelRunner
from mhr.inference.model import LoadedModel
from mhr.tasks import losses
from mhr.tasks.examples import Example, View
from mhr.tasks.nene import Nene
from mhr.training.saved import Model

VIEWS = ("anchor", "positive", "easy negative", "hard negative")
_EXAMPLES_AT_ONCE = 256


class Embeddings(NamedTuple):
    """Each record's four views."""

    ids: list[str]
    texts: list[dict[str, str]]  # What each of a record's views pools.
    vectors: np.ndarray  # [records, views, width]

    def distances(self) -> dict[str, np.ndarray]:
        """Each other view's cosine distance from its record's anchor."""
        vectors = jnp.asarray(self.vectors)
        found = np.asarray(losses.cosine_distance(vectors[:, :1], vectors[:, 1:]))
        return dict(zip(VIEWS[1:], found.T, strict=True))


def embed_views(config: ConfigDict, model: Model, records: Sequence[Record]) -> Embeddings:
    """The mean encoder states of the records that have all four views, as training pools them.

    A record's id seeds its shuffle and its negatives, so that every model is shown the same.
    """
    task = Nene(override(config, {"nene.order_loss": "hard", "nene.order_share": 1.0}))
    drawn = (task.example(record, random.Random(record.id)) for record in records)
    trimmed = (replace(example, views=example.views[: len(VIEWS)]) for example in drawn)
    examples = [example for example in trimmed if example.views and all(example.views)]
    if not examples:
        raise UserError("the views need a record with two supporting facts and another sentence")
    return Embeddings(
        ids=[example.id for example in examples],
        texts=[{n: _text(e, v) for n, v in zip(VIEWS, e.views, strict=True)} for e in examples],
        vectors=np.stack(ModelRunner(config, model, task)(_pooled, examples)),
    )


def _pooled(examples: Sequence[Example], model: LoadedModel) -> list[np.ndarray]:
    vectors = []
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        chunk = examples[start : start + _EXAMPLES_AT_ONCE]
        encoded = model.encode([example.segments for example in chunk])
        vectors += [states.pool(e.views) for states, e in zip(encoded, chunk, strict=True)]
    return vectors


def _text(example: Example, view: View) -> str:
    pieces = ((example.segments[index], piece) for index, piece in view)
    return " ".join(s.text if piece is None else s.context[piece] for s, piece in pieces)
