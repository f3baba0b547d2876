"""How QA predicts: a question and its paragraphs become a prompt, and the output its answers.
With `qa.evidence` the sentence head reads first, and the prompt has only the paragraphs it chose.

An export's standalone.py holds this code too, so it must run without JAX.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ml_collections import ConfigDict

from mhr.data.records import Paragraph, Record, SentenceId
from mhr.inference.model import LoadedModel
from mhr.metrics.answers import split_answers
from mhr.metrics.evidence import evidence_fields
from mhr.models.tokenizer import Verbatim
from mhr.tasks import questions
from mhr.tasks.chunks import in_chunks
from mhr.tasks.examples import Prompt, Segment
from mhr.tasks.head.candidates import PREDICTING, Candidates, check_sizes, one_segment_each
from mhr.tasks.head.selection import Selection, select_evidence
from mhr.tasks.questions import Question
from mhr.tasks.task import Row


def _plain(question: str, paragraphs: Sequence[Paragraph], cue: str) -> Segment:
    context = [part for p in paragraphs for part in (p.title and f"{p.title}:", *p.sentences)]
    return Segment(f"question: {question}" + " context:" * bool(context), tuple(context), cue)


def _unifiedqa(question: str, paragraphs: Sequence[Paragraph], cue: str) -> Segment:
    context = [part for p in paragraphs for part in (p.title and f"({p.title})", *p.sentences)]
    return Segment(question.lower(), (Verbatim("\\n"), *map(str.lower, context)), cue.lower())


def _rag(question: str, paragraphs: Sequence[Paragraph], cue: str) -> Segment:
    context = [part for p in paragraphs for part in (f"{p.title} /".strip(), *p.sentences)]
    return Segment("", tuple(context), f"// {question} {cue}".strip())


FORMATS = {"plain": _plain, "unifiedqa": _unifiedqa, "rag": _rag}
SUFFIXES = {"multi": "Answer:", "intermediate": "Intermediate answer:"}


class Reply(NamedTuple):
    """What the model says to a question."""

    text: str
    evidence: Row  # The fields that show it. There are none without `qa.evidence`.


class Answerer:
    """The part of the QA task that needs no labels."""

    required = ("question",)  # The parts of a record that `predict` needs.

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    def _segments(self, question: Question) -> tuple[Segment, ...]:
        """One input, or as in Fusion-in-Decoder one for each paragraph."""
        qa, paragraphs = self.config.qa, question.paragraphs
        groups = [(p,) for p in paragraphs] if qa.encoder == "set" and paragraphs else [paragraphs]
        cue = SUFFIXES.get(question.kind, "") if qa.prompts else ""
        return tuple(FORMATS[qa.format](question.text, group, cue) for group in groups)

    def predict(self, records: Sequence[Record], model: LoadedModel) -> list[Row]:
        """Each record's answers. It reads no labels."""
        replies = self._ask(list(map(questions.whole, records)), model, "answering")
        return [answer_row(r.id, reply) for r, reply in zip(records, replies, strict=True)]

    def _ask(self, asked: Sequence[Question], model: LoadedModel, title: str) -> list[Reply]:
        if self.config.qa.evidence:
            chunks = in_chunks(asked)
            return [reply for chunk in chunks for reply in self._with_evidence(chunk, model, title)]
        texts = model.generate([Prompt(self._segments(question)) for question in asked], title)
        return [Reply(text, {}) for text in texts]

    def _with_evidence(
        self, asked: Sequence[Question], model: LoadedModel, title: str
    ) -> list[Reply]:
        """Selects sentences, and then answers from their paragraphs alone."""
        selections = select_for(asked, model)
        read = (narrowed(q, each.sentences) for q, each in zip(asked, selections, strict=True))
        inputs = model.encode(list(map(self._segments, read)), "reading")
        prompts = [Prompt((), encoded=encoded) for encoded in inputs]
        texts = model.generate(prompts, title)
        log_probabilities = model.score(prompts, texts)
        return list(map(_reply, asked, selections, texts, log_probabilities))


def candidates_of(question: Question) -> Candidates:
    """What the sentence head reads for a question: each paragraph by itself."""
    head = f"select evidence: question: {question.text} context:"
    return one_segment_each(head, enumerate(question.paragraphs))


def select_for(asked: Sequence[Question], model: LoadedModel) -> list[Selection]:
    """Each question's evidence. A question without a context has none."""
    check_sizes(asked, PREDICTING)
    inputs = {n: each for n, each in enumerate(map(candidates_of, asked)) if each.segments}
    encoded = model.encode([each.segments for each in inputs.values()], "selecting")
    found = dict(zip(inputs, select_evidence(model, list(inputs.values()), encoded), strict=True))
    return [found.get(n, Selection({}, 1.0)) for n in range(len(asked))]


def narrowed(question: Question, sentences: Iterable[SentenceId]) -> Question:
    """The question with only the paragraphs of these sentences."""
    kept = dict.fromkeys(p for p, _ in _in_order(question, sentences))
    return replace(question, paragraphs=tuple(question.paragraphs[p] for p in kept), supporting=())


def _in_order(question: Question, sentences: Iterable[SentenceId]) -> list[SentenceId]:
    """An order that depends on the paragraphs' texts, and not on their places."""

    def key(sentence: SentenceId) -> tuple[object, ...]:
        paragraph = question.paragraphs[sentence[0]]
        return paragraph.title, paragraph.sentences, sentence

    return sorted(sentences, key=key)


def _reply(question: Question, selection: Selection, text: str, log_probability: float) -> Reply:
    paragraphs, chosen = question.paragraphs, _in_order(question, selection.sentences)
    evidence: Row = {"score": round(selection.pair_probability * math.exp(log_probability), 4)}
    evidence |= evidence_fields(paragraphs, chosen, selection.probabilities(chosen))
    evidence["sources"] = [paragraphs[p].source or paragraphs[p].title for p, _ in chosen]
    return Reply(text, evidence)


def answer_row(name: str, reply: Reply) -> Row:
    """The row of the question with the id `name`."""
    row = {"id": name, "prediction": reply.text, "answers": split_answers(reply.text)}
    return row | reply.evidence
