"""How a row names sentences, and how well the selected ones match the supporting facts.

A field such as `selected` holds pairs of a title and a sentence's index, as HotpotQA's facts do.
Paragraphs may share a title, so `selected_paragraphs` holds the index of each pair's paragraph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mhr.data import fields
from mhr.data.records import Paragraph, Record, SentenceId
from mhr.metrics.answers import Overlap
from mhr.metrics.statistics import Row


class NamedSentence(NamedTuple):
    """A sentence as a row names it."""

    paragraph: int | None  # None if only the title is known.
    title: str
    number: int  # Its index in the paragraph.


def selection_fields(
    key: str, paragraphs: Sequence[Paragraph], sentences: Sequence[SentenceId]
) -> dict[str, Any]:
    """The two fields, `key` and `key_paragraphs`, that name these sentences in a row."""
    return {
        key: [[paragraphs[p].title, s] for p, s in sentences],
        f"{key}_paragraphs": [p for p, _ in sentences],
    }


def evidence_fields(
    paragraphs: Sequence[Paragraph], selected: Sequence[SentenceId], probabilities: Sequence[float]
) -> dict[str, Any]:
    """The fields of a prediction's evidence. A ranker that generates has no probabilities."""
    row = selection_fields("selected", paragraphs, selected)
    row["sentences"] = [paragraphs[p].sentences[s] for p, s in selected]
    return row | ({"probabilities": list(probabilities)} if probabilities else {})


def sentence_sets(row: Row, *keys: str) -> list[set[NamedSentence]]:
    """The sentences under each key, in a form in which the sets can be compared.

    If any lacks its paragraphs, as in the rows of format 1, all are known by their titles alone.
    """
    by_paragraph = all(f"{key}_paragraphs" in row for key in keys if row.get(key))
    sets = []
    for key in keys:
        pairs = row.get(key) or []
        paragraphs = row[f"{key}_paragraphs"] if pairs and by_paragraph else [None] * len(pairs)
        sets.append({NamedSentence(p, *pair) for p, pair in zip(paragraphs, pairs, strict=True)})
    return sets


def selection_overlap(row: Row) -> Overlap | None:
    """HotpotQA's supporting-fact precision and recall. None if the row lacks either side."""
    if row.get("selected") is None or not row.get("supporting"):
        return None
    selected, supporting = sentence_sets(row, "selected", "supporting")
    shared = len(selected & supporting)
    return Overlap(shared and shared / len(selected), shared / len(supporting))


def find_sentences(
    record: Record,
    pairs: Sequence[tuple[str, int]],
    paragraphs: Sequence[int] | None = None,
    texts: Sequence[str] | None = None,
) -> list[list[SentenceId]]:
    """For each pair of a title and an index, the sentences of the record that it may mean.

    Among the paragraphs of one title, the sentence's text in `texts` chooses first, as it holds in
    any order of the paragraphs. The index in `paragraphs` chooses next.
    """
    by_title: dict[str, list[int]] = {}
    for p, paragraph in enumerate(record.paragraphs):
        by_title.setdefault(fields.text(paragraph.title), []).append(p)
    found = []
    for n, (title, s) in enumerate(pairs):
        titled = by_title.get(fields.text(title), ())
        fitting = [p for p in titled if s >= 0 and any(record.paragraphs[p].sentences[s : s + 1])]
        same_text = [p for p in fitting if texts and record.paragraphs[p].sentences[s] == texts[n]]
        fitting = same_text or fitting
        if paragraphs and (paragraphs[n] in fitting or not same_text):
            fitting = [p for p in fitting if p == paragraphs[n]]
        found.append([(p, s) for p in fitting])
    return found
