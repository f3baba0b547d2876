"""Multi-answer generative QA, with Jiang et al.'s training settings and probes."""

import collections
import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from mhr.configs.base import SETTINGS
from mhr.data.contexts import RETRIEVING, covered, with_more_passages
from mhr.data.records import Record
from mhr.errors import UserError
from mhr.inference.model import LoadedModel
from mhr.metrics.answers import join_answers, split_answers
from mhr.metrics.evidence import selection_fields
from mhr.models.seq2seq import Weights
from mhr.models.spec import ModelSpec
from mhr.tasks import questions
from mhr.tasks.answerer import Answerer, Reply, answer_row, candidates_of, narrowed, select_for
from mhr.tasks.chunks import in_chunks
from mhr.tasks.examples import Example, Target, TokenExample
from mhr.tasks.head import training as head_training
from mhr.tasks.head.candidates import TRAINING, Candidates, check_sizes
from mhr.tasks.head.network import initial_head
from mhr.tasks.losses import Batch
from mhr.tasks.questions import Question
from mhr.tasks.task import Row, Task, text_size

_OPTIONAL = {"sm_nl": {"single", "multi"}, "synthesized": {"single"}}
"""The kinds that a setting takes if there are any. It needs each of its others."""


class QA(Task, Answerer):
    """Learns to write all of a question's answers, from the kinds that `qa.setting` names."""

    headline = ("em", "f1")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        if config.qa.evidence:
            self.terms["rank"] = 1.0
            self.view_fields = (*self.view_fields, *head_training.FIELDS)

    def items(self, records: Sequence[Record]) -> list[Question]:
        setting = self.config.qa.setting
        found = self._trained_kinds(records)
        present = {question.kind for question in found}
        if missing := set(SETTINGS[setting]) - _OPTIONAL.get(setting, set()) - present:
            raise UserError(
                f"qa.setting={setting} trains on {', '.join(sorted(missing))} questions, and these "
                "records give none: they lack decompositions or SPARQL"
            )
        if self.config.qa.prompts and "intermediate" not in present:
            raise UserError("qa.prompts needs qa.setting=sm_nl and records with decompositions")
        if self.config.qa.evidence:
            check_sizes(records, TRAINING)
        if self.config.qa.evidence and found and not any(q.supporting for q in found):
            raise UserError(
                "qa.evidence learns from supporting facts, and with "
                f"data.context={self.config.data.context} these records have none"
            )
        return found

    def valid_items(self, records: Sequence[Record]) -> list[Question]:
        """Only the kinds of question that are trained, so zero-shot settings stay zero-shot."""
        return self._trained_kinds(records)

    def _trained_kinds(self, records: Sequence[Record]) -> list[Question]:
        kinds, context = SETTINGS[self.config.qa.setting], self.config.data.context
        found = [q for r in records for q in questions.every_kind(r, context) if q.kind in kinds]
        if self.config.qa.prompts and "multi" in kinds:
            found += [_intermediate(record) for record in records if len(record.hops) > 1]
        return found

    def item_size(self, item: Question | Record) -> int:
        if isinstance(item, Record):
            return super().item_size(item)
        return text_size(item.text, item.answers, item.paragraphs)

    def example(self, item: Question, rng: random.Random | None = None) -> Example:
        evidence = item.supporting if self.config.qa.evidence else ()
        candidates = candidates_of(item) if evidence else Candidates((), ())
        read = self._segments(narrowed(item, evidence) if evidence else item)
        segments = candidates.segments + read
        answers = join_answers(answer.text for answer in item.answers)
        target = Target("gen", answers, tuple(range(len(candidates.segments), len(segments))))
        example = Example(item.id, item.kind, segments, (target,))
        if not self.config.qa.evidence:
            return example
        return head_training.with_labels(example, candidates, set(evidence))

    def new_weights(self, spec: ModelSpec, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return initial_head(spec.width, rng) if self.config.qa.evidence else {}

    def counts(self, example: TokenExample) -> collections.Counter[str]:
        counts = super().counts(example)
        if self.config.qa.evidence:
            counts["rank"] = int(head_training.is_labelled(example))
        return counts

    def encoder_sums(self, weights: Weights, batch: Batch, states: Array) -> dict[str, Array]:
        if not self.config.qa.evidence:
            return {}
        return {"rank": head_training.loss_sum(weights, batch, states)}

    def eval_examples(self, records: Sequence[Record]) -> list[Example]:
        context = self.config.data.context
        asked = (q for r in records for q in (questions.whole(r), *questions.hops(r, context)))
        return list(map(self.example, asked))

    def predict(self, records: Sequence[Record], model: LoadedModel) -> list[Row]:
        return super().predict(self._with_later_hops(records, model), model)

    def _with_later_hops(self, records: Sequence[Record], model: LoadedModel) -> Sequence[Record]:
        """Searches the corpus again, from the evidence that the head selects so far."""
        if not (self.config.qa.evidence and self.config.retrieval.corpus):
            return records
        for _ in range(self.config.retrieval.hops - 1):
            chunks = in_chunks(list(map(questions.whole, records)))
            selections = [each for chunk in chunks for each in select_for(chunk, model)]
            evidence = [selection.sentences.keys() for selection in selections]
            records = with_more_passages(records, evidence, self.config)
        return records

    def evaluate(self, records: Sequence[Record], model: LoadedModel) -> list[Row]:
        context = self.config.data.context
        if context == "retrieved":
            records = self._with_later_hops(records, model)
        hops = [questions.hops(record, context) for record in records]
        probes = list(map(self._probes, records))
        asked = [*map(questions.whole, records), *itertools.chain(*hops)]
        asked += [question for own in probes for question in own.values()]
        said = dict(zip(asked, self._ask(asked, model, "answering"), strict=True))
        chains = self._chains(records, hops, said, model)
        rows = []
        for record, own, probe, chain in zip(records, hops, probes, chains, strict=True):
            question = questions.whole(record)
            row = _row(question, said[question]) | {"group": record.group, "type": record.type}
            row |= {name: split_answers(said[q].text) for name, q in probe.items()}
            if len(own) > 1:
                row |= {"hops": [_row(hop, said[hop]) for hop in own], "chain": chain[-1]}
            if context in RETRIEVING:
                row["covered"] = covered(record)
            rows.append(row)
        return rows

    def _probes(self, record: Record) -> dict[str, Question]:
        """The multi-hop question without the first hop's evidence, and asking for the bridge."""
        probes = {}
        if len(record.hops) > 1 and (first := record.hops[0].evidence):
            hidden = {record.paragraphs[index] for index in first}
            rest = tuple(p for p in record.paragraphs if p not in hidden)
            probes["withheld"] = replace(questions.whole(record), paragraphs=rest)
        if len(record.hops) > 1 and self.config.qa.prompts:
            probes["intermediate"] = _intermediate(record)
        return probes

    def _chains(
        self,
        records: Sequence[Record],
        hops: list[list[Question]],
        said: dict[Question, Reply],
        model: LoadedModel,
    ) -> list[list[list[str]]]:
        """Each hop's answers when it is given the model's own earlier answers, not the gold."""
        chains: list[list[list[str]]] = [[] for _ in records]
        for depth in range(max(map(len, hops), default=0)):
            asked = [
                (chain, replace(own[depth], text=record.hops[depth].fill(chain)))
                for record, own, chain in zip(records, hops, chains, strict=True)
                if depth < len(own)
            ]
            new = [question for _, question in asked if question not in said]
            said |= zip(new, self._ask(new, model, f"chaining hop {depth + 1}"), strict=True)
            for chain, question in asked:
                chain.append(split_answers(said[question].text))
        return chains

    def score(self, rows: Sequence[Row]) -> dict[str, Any]:
        from mhr.metrics import qa

        return qa.summarize(rows)

    def validation_rows(self, items: Sequence[Question], model: LoadedModel) -> list[Row]:
        rows = map(_row, items, self._ask(items, model, "validating"))
        return [row | {"group": row["id"], "type": ""} for row in rows]


def _intermediate(record: Record) -> Question:
    name, bridge = f"{record.id}/intermediate", record.hops[0].answers
    return replace(questions.whole(record), id=name, kind="intermediate", answers=bridge)


def _row(question: Question, reply: Reply) -> Row:
    gold = [[answer.text, *answer.aliases] for answer in question.answers]
    row = answer_row(question.id, reply) | {"question": question.text, "gold": gold}
    if reply.evidence and question.supporting:
        row |= selection_fields("supporting", question.paragraphs, question.supporting)
    return row
