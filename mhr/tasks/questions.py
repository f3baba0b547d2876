"""The kinds of question that one record gives, and which of them each `qa.setting` trains on."""

from collections.abc import Iterator
from dataclasses import dataclass

from mhr.data.records import Answer, Paragraph, Record

SETTINGS = {
    "default": (),
    "s_nl": ("single",),
    "concat": ("single", "concat"),
    "sm_sparql": ("single_sparql", "multi_sparql"),
    "combo": ("single", "concat", "single_sparql", "multi_sparql"),
    "sm_nl": ("single", "multi"),
}


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    kind: str
    text: str
    answers: tuple[Answer, ...]
    paragraphs: tuple[Paragraph, ...]


def whole(record: Record) -> Question:
    kind = "single" if record.single_hop else "multi"
    return Question(record.id, kind, record.question, record.answers, record.paragraphs)


def hops(record: Record, context: str) -> list[Question]:
    """Each hop with its gold bridge spelt out. It reads its own evidence, unless the context is
    one that must not depend on labels."""
    questions = []
    for index, hop in enumerate(record.hops):
        own = tuple(record.paragraphs[p] for p in hop.evidence if context != "all")
        name, text = f"{record.id}/hop{index + 1}", record.hop_question(index)
        questions.append(Question(name, "single", text, hop.answers, own or record.paragraphs))
    return questions


def every_kind(record: Record, context: str) -> Iterator[Question]:
    asked = [(whole(record), record.sparql)]
    if not record.single_hop:
        asked += zip(hops(record, context), (hop.sparql for hop in record.hops), strict=True)
    for q, sparql in asked:
        yield q
        if sparql:
            yield Question(f"{q.id}/sparql", f"{q.kind}_sparql", sparql, q.answers, q.paragraphs)
    if len(record.hops) > 1:
        text = " ".join(hop.with_placeholders for hop in record.hops)
        yield Question(f"{record.id}/concat", "concat", text, record.answers, record.paragraphs)
