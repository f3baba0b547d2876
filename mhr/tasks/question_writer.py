"""How NENE predicts: it ranks a record's sentences, then writes a question from the chosen ones.

An export's standalone.py holds this code too, so it must run without JAX.
"""

import functools
import logging
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ml_collections import ConfigDict

from mhr.data.records import Record, SentenceId
from mhr.errors import UserError
from mhr.inference.model import LoadedModel
from mhr.inference.prompts import Encoded
from mhr.metrics.evidence import evidence_fields, selection_fields
from mhr.tasks.chunks import in_chunks
from mhr.tasks.cues import answer_is_absent
from mhr.tasks.examples import Prompt
from mhr.tasks.head.candidates import PREDICTING, check_sizes
from mhr.tasks.head.selection import select_evidence
from mhr.tasks.layouts import LAYOUTS, Layout
from mhr.tasks.task import Row

_log = logging.getLogger(__name__)

_Choice = tuple[list[SentenceId], list[float]]
"""The sentences that a ranker chose, and their probabilities if it has any."""


class _Ranked(NamedTuple):
    """A record after the ranker has read it."""

    layout: Layout
    chosen: list[SentenceId]
    probabilities: list[float]
    ask: Callable[[Collection[SentenceId]], Prompt]  # The generator's prompt for any selection.


class QuestionWriter:
    """The part of the NENE task that needs no labels."""

    required = ("answers", "paragraphs")  # The parts of a record that `predict` needs.

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    @property
    def has_head(self) -> bool:
        """Whether the sentence head ranks, and not the decoder."""
        return self.config.nene.ranker == "head"

    def layout(self, record: Record, rng: random.Random | None = None) -> Layout:
        """The record's prompts. With `rng`, its documents are shuffled."""
        layout = LAYOUTS[self.config.nene.encoder](record, self.config, rng)
        if not layout.labels:
            raise UserError(f"NENE needs a context, and record {record.id} has no sentence")
        return layout

    def predict(self, records: Sequence[Record], model: LoadedModel) -> list[Row]:
        """For each record a question, and the sentences that it was written from."""
        rows = self._rows(records, model, ())
        if absent := [row["id"] for row in rows if row.get("answer_absent")]:
            _log.warning(
                "The answer is absent from its context in %d of %d records, such as %r. "
                "Their rows have answer_absent.",
                *(len(absent), len(rows), absent[0]),
            )
        return rows

    def _rows(
        self, records: Sequence[Record], model: LoadedModel, variants: Sequence[str]
    ) -> list[Row]:
        if self.has_head:
            check_sizes(records, PREDICTING)
        chunks = in_chunks(records)
        return [row for chunk in chunks for row in self._chunk_rows(chunk, model, variants)]

    def _chunk_rows(
        self, records: Sequence[Record], model: LoadedModel, variants: Sequence[str]
    ) -> list[Row]:
        """Ranks, then asks. A variant asks again with another S, or in another order."""
        layouts = [self.layout(record) for record in records]
        rows, jobs = [], []
        for layout, chosen, probabilities, ask in self._ranked(layouts, model):
            record = layout.record
            row: Row = {"id": record.id, "prediction": "", "answer": layout.answer}
            row |= evidence_fields(record.paragraphs, chosen, probabilities)
            if answer_is_absent(record):
                row["answer_absent"] = True
            rows.append(row)
            jobs.append((row, "prediction", ask(chosen)))
            for variant, other in _other_selections(record, layout, len(chosen), variants):
                jobs.append((row, f"{variant}_prediction", ask(other)))
        if "shuffled" in variants:
            layouts = [self.layout(r, random.Random(f"shuffled {r.id}")) for r in records]
            for row, (layout, chosen, _, ask) in zip(
                rows, self._ranked(layouts, model), strict=True
            ):
                row |= selection_fields("shuffled_selected", layout.record.paragraphs, chosen)
                jobs.append((row, "shuffled_prediction", ask(chosen)))

        texts = model.generate([prompt for _, _, prompt in jobs], "asking")
        for (row, key, _), text in zip(jobs, texts, strict=True):
            row[key] = text
        if count := self.config.decode.samples:
            prompts = [prompt for _, key, prompt in jobs if key == "prediction"]
            drawn = model.sample(prompts, count, self.config.seed)
            rows = [row | {"samples": samples} for row, samples in zip(rows, drawn, strict=True)]
        return rows

    def _ranked(self, layouts: list[Layout], model: LoadedModel) -> Iterator[_Ranked]:
        """The ranker's input is encoded once, and a generator that reads it takes those states."""
        rank = _rank_by_head if self.has_head else _rank_by_decoder
        inputs = model.encode([layout.ranker.segments for layout in layouts], "reading")
        choices = rank(layouts, inputs, model)
        for layout, encoded, choice in zip(layouts, inputs, choices, strict=True):
            yield _Ranked(layout, *choice, functools.partial(_generator_prompt, layout, encoded))


def _rank_by_head(
    layouts: list[Layout], inputs: list[Encoded], model: LoadedModel
) -> Iterator[_Choice]:
    candidates = [layout.candidates for layout in layouts]
    selections = select_evidence(model, candidates, inputs, [layout.given for layout in layouts])
    for layout, selection in zip(layouts, selections, strict=True):
        chosen = layout.canonical(selection.sentences)
        yield chosen, selection.probabilities(chosen)


def _rank_by_decoder(
    layouts: list[Layout], inputs: list[Encoded], model: LoadedModel
) -> Iterator[_Choice]:
    prompts = list(map(_reusing, inputs, (layout.ranker for layout in layouts)))
    limit = max(layout.ranker_limit for layout in layouts)
    texts = model.generate(prompts, "ranking", limit=limit, greedy=True)
    for layout, text in zip(layouts, texts, strict=True):
        yield layout.parse(text), []


def _generator_prompt(layout: Layout, encoded: Encoded, selected: Collection[SentenceId]) -> Prompt:
    return _reusing(encoded, layout.generator(selected))


def _reusing(encoded: Encoded, prompt: Prompt) -> Prompt:
    """The prompt, with `encoded` in place of its last segments if those are what it holds."""
    count = len(encoded.segments)
    if prompt.segments[-count:] != encoded.segments:
        return prompt
    return replace(prompt, segments=prompt.segments[:-count], encoded=encoded)


def _other_selections(
    record: Record, layout: Layout, size: int, variants: Sequence[str]
) -> Iterator[tuple[str, Sequence[SentenceId]]]:
    if "oracle" in variants and record.supporting:
        yield "oracle", record.supporting
    if "random" in variants:
        yield "random", random.Random(record.id).sample(sorted(layout.labels), size)
    if "empty" in variants:
        yield "empty", ()
