"""The kinds of question that one record gives. `configs/base.py` says which are trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mhr.data.records import Answer, Paragraph, Record, SentenceId
from mhr.data.stand_ins import StandIn


@dataclass(frozen=True, slots=True)
class Question:
    """One thing to ask a model, with the answers and the context that go with it."""

    id: str
    kind: str
    text: str
    answers: tuple[Answer, ...]
    paragraphs: tuple[Paragraph, ...]
    supporting: tuple[SentenceId, ...] = ()  # Among those paragraphs.


def whole(record: Record) -> Question:
    """The record's own question."""
    kind = "single" if record.single_hop else "multi"
    context = record.paragraphs, record.supporting
    return Question(record.id, kind, record.question, record.answers, *context)


def hops(record: Record, context: str) -> list[Question]:
    """Each hop with its gold bridge spelt out. It reads its own evidence, unless the context is
    one that must not depend on labels."""
    questions = []
    for index, hop in enumerate(record.hops):
        shown = hop.evidence if hop.evidence and context != "all" else range(len(record.paragraphs))
        paragraphs = tuple(record.paragraphs[p] for p in shown)
        supporting = tuple((shown.index(p), s) for p, s in record.supporting if p in hop.evidence)
        name, text = f"{record.id}/hop{index + 1}", record.hop_question(index)
        questions.append(Question(name, "single", text, hop.answers, paragraphs, supporting))
    return questions


def with_queries(record: Record, context: str) -> list[tuple[Question, str | None]]:
    """The whole question and each hop, with their SPARQL."""
    asked = [(whole(record), record.sparql)]
    if not record.single_hop:
        asked += zip(hops(record, context), (hop.sparql for hop in record.hops), strict=True)
    return asked


def every_kind(record: Record, context: str) -> Iterator[Question]:
    """All the questions that a record gives, for a setting to choose from."""
    return _stand_ins(record, context) if isinstance(record, StandIn) else _own(record, context)


def _stand_ins(record: StandIn, context: str) -> Iterator[Question]:
    for q, sparql in with_queries(record, context):
        if text := sparql if record.kind == "swapped" else q.text:
            yield replace(q, kind=record.kind, text=text)


def _own(record: Record, context: str) -> Iterator[Question]:
    for q, sparql in with_queries(record, context):
        yield q
        if sparql:
            yield replace(q, id=f"{q.id}/sparql", kind=f"{q.kind}_sparql", text=sparql)
    if len(record.hops) > 1:
        text = " ".join(hop.with_placeholders for hop in record.hops)
        yield replace(whole(record), id=f"{record.id}/concat", kind="concat", text=text)
