"""Rows to records. Datasets are told apart by their fields, and share the fields they share."""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mhr.data import fields, hops
from mhr.data.fields import Row
from mhr.data.records import Answer, Paragraph, Record, SentenceId
from mhr.errors import UserError

T = TypeVar("T")

FIELD_NAMES = {
    "id": ("id", "_id"),
    "question": ("question",),
    "answers": ("answers", "answer"),
    "paragraphs": ("context", "paragraphs"),
    "supporting": ("supporting_facts",),
    "hops": ("question_decomposition",),
}
"""The names that a record's parts go by in a row."""

OTHER_FIELDS = ("title", "answer_aliases", "type", "sparql", "seed_id", "single_hop", "generated")


@dataclass
class Loaded:
    """What a source held."""

    records: list[Record] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)  # (id, reason)
    repairs: Counter[str] = field(default_factory=Counter)  # How often each was made.


class Reader:
    """Collects records from rows.

    `required` names the parts of a `Record` that a row must have. With both "question" and
    "answers" among them the rows are labelled data, and anything malformed is an error. Otherwise
    they are input for prediction: each row gives one record, and a malformed label is passed over.
    """

    def __init__(self, required: Collection[str]):
        self.required = required
        self.labelled = "question" in required and "answers" in required
        self.loaded = Loaded()

    def add(self, row: Row) -> None:
        number = str(len(self.loaded.records) + len(self.loaded.left_out) + 1)
        if "questionid" in row and "parses" in row:
            record = self._webqsp(row)
            unusable = "no answer" if "answers" in self.required and not record.answers else ""
        else:
            record = self._record(row, number)
            unusable = self._check(row, record)
        if unusable:
            self.loaded.left_out.append((record.id, unusable))
        else:
            self.loaded.records.append(record)

    def _record(self, row: Row, default_id: str) -> Record:
        """Plain records, and HotpotQA, 2Wiki and MuSiQue, which add fields to them."""
        name = {part: row.pick(*names) for part, names in FIELD_NAMES.items()}
        title = row.get("title", fields.name)
        context = row.get(name["paragraphs"], functools.partial(fields.paragraphs, title=title))
        label = functools.partial(self._label, row)

        # Only the plural may spell a list in a cell: under "answer", "[1]" is an answer.
        unpack = fields.nested if name["answers"] == "answers" else lambda value: value
        answers: tuple[Answer, ...] = label(
            "answers", name["answers"], lambda v: fields.answers(unpack(v)), ()
        )
        aliases: tuple[str, ...] = label("", "answer_aliases", fields.texts, ())
        if aliases and len(answers) == 1:
            answers = (Answer(answers[0].text, answers[0].aliases + aliases),)
        record = Record(
            id=row.get(name["id"], fields.name) or default_id,
            question=label("question", "question", fields.text, ""),
            answers=answers,
            paragraphs=context,
            supporting=label(
                "supporting", "supporting_facts", lambda v: self._facts(v, context), ()
            ),
            sparql=label("", "sparql", fields.text, "") or None,
            type=label("", "type", fields.text, ""),
            seed=label("", "seed_id", fields.text, ""),
            single_hop=label("", "single_hop", fields.flag, False),
            generated=label("", "generated", fields.flag, False),
        )
        for key, add in (
            ("question_decomposition", hops.with_decomposition),
            ("evidences", hops.with_triples),
        ):
            if key in row:
                record = label("hops", key, functools.partial(add, record), record)
        return record

    def _label(self, row: Row, part: str, name: str, parse: Callable[[Any], T], default: T) -> T:
        try:
            return row.get(name, parse)
        except UserError:
            if self.labelled or part in self.required:
                raise
            self.loaded.repairs[f"malformed {name} passed over"] += 1
            return default

    def _check(self, row: Row, record: Record) -> str:
        """Raises if a required part is missing; gives the reason if a sound row is of no use."""
        if self.labelled and row.get("answerable", fields.text).lower() in ("no", "false"):
            return "marked unanswerable"
        # A misspelt column must not pass for an absent context. The published datasets that may
        # share a run with a user's file are exempt from its mapping.
        if self.labelled and not (self.loaded.records or record.supporting or record.hops):
            for mapped in row.columns:
                names = next((names for names in FIELD_NAMES.values() if mapped in names), [mapped])
                if not any(name in row for name in names):
                    raise row.missing(mapped)
        for part in self.required:
            if not getattr(record, part):
                name = row.pick(*FIELD_NAMES.get(part, (part,)))
                if part == "supporting" and self.labelled and name in row:
                    return "no supporting fact names a sentence"
                raise row.missing(name)
        return ""

    def _facts(self, value: Any, context: tuple[Paragraph, ...]) -> tuple[SentenceId, ...]:
        """HotpotQA's [title, sentence index] pairs, a few of which name no sentence."""
        titled: dict[str, list[int]] = {}
        for p, paragraph in enumerate(context):
            titled.setdefault(fields.text(paragraph.title), []).append(p)
        facts = set()
        for fact in fields.items(value):
            title, cited = fields.parts(fact, ("title",), ("sent_id",))
            s = fields.index(cited)
            for p in titled.get(fields.text(title), ()):
                if s >= 0 and any(context[p].sentences[s : s + 1]):
                    facts.add((p, s))
                    break
            else:
                self.loaded.repairs["supporting fact that names no sentence dropped"] += 1
        return tuple(sorted(facts))

    def _webqsp(self, row: Row) -> Record:
        """A WebQSP question, which is its own seed, with its first parse that has answers."""
        name = row.get("questionid", fields.text)
        question = row.get("rawquestion", fields.text)
        if not name or not question:
            raise row.missing("rawquestion" if name else "questionid")
        record = Record(name, question, seed=name, single_hop=True)
        return self._label(row, "answers", "parses", functools.partial(_parsed, record), record)


def _parsed(record: Record, parses: Any) -> Record:
    for parse in fields.items(parses):
        # An entity has a name; a date or a number has only its value.
        names = [
            fields.member(answer, "entityname") or fields.member(answer, "answerargument")
            for answer in fields.items(fields.member(parse, "answers"))
        ]
        if answers := fields.answers(names):
            return replace(record, answers=answers)
    return record
