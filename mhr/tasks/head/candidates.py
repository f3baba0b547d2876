"""A context as the sentence head reads it: segments, and where each title and sentence is."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mhr.data.records import Paragraph, Record, SentenceId
from mhr.errors import UserError
from mhr.models.prompts import Segment
from mhr.tasks.cues import CUES
from mhr.tasks.questions import Question


class Limits(NamedTuple):
    """The most that a record may have."""

    use: str
    paragraphs: int
    sentences: int


PREDICTING, TRAINING = Limits("reads", 1000, 20_000), Limits("trains on", 250, 1000)
"""The head scores every pair of paragraphs, which at these limits takes about a gigabyte."""


class Piece(NamedTuple):
    """A title or a sentence: which one it is, and where it stands among some segments."""

    paragraph: int  # Its index in the record.
    sentence: int | None  # Its index in the paragraph, or None for the title.
    segment: int
    place: int  # Its index in the segment's context.


class Structure(NamedTuple):
    """Integers [pieces]."""

    paragraph: Any  # The number of the piece's paragraph, from 1. Padding has 0.
    position: Any  # 0 for a title, 1 for a paragraph's first sentence, and so on.
    cues: Any  # A bit for each of `CUES`.


class Candidates(NamedTuple):
    """The sentences that the head may select. Each of their paragraphs has at least one."""

    segments: tuple[Segment, ...]
    pieces: tuple[Piece, ...]  # Paragraph by paragraph: any title, then the sentences in order.
    cues: Mapping[SentenceId, Sequence[str]] = {}

    @property
    def paragraphs(self) -> list[int]:
        """The record's index of each paragraph, in the order in which the head numbers them."""
        return list(dict.fromkeys(piece.paragraph for piece in self.pieces))

    def structure(self) -> Structure:
        """What the head is told about the pieces beside their states."""
        bits = {s: sum(1 << CUES.index(cue) for cue in cues) for s, cues in self.cues.items()}
        rows = []
        by_paragraph = itertools.groupby(self.pieces, lambda piece: piece.paragraph)
        for number, (p, pieces) in enumerate(by_paragraph, 1):
            positions = itertools.count(1)
            for _, s, *_ in pieces:
                rows.append(
                    (number, 0, 0) if s is None else (number, next(positions), bits.get((p, s), 0))
                )
        return Structure(*np.array(rows, np.int32).T)


def check_sizes(records: Iterable[Record | Question], most: Limits) -> None:
    """Refuses a record with more paragraphs or sentences than the head takes."""
    for record in records:
        paragraphs = len(record.paragraphs)
        sentences = sum(len(paragraph.sentences) for paragraph in record.paragraphs)
        if paragraphs > most.paragraphs or sentences > most.sentences:
            raise UserError(
                f"record {record.id} has {paragraphs:,} paragraphs and {sentences:,} sentences, "
                f"and the sentence head {most.use} at most {most.paragraphs:,} and "
                f"{most.sentences:,}. Shorten it or leave it out"
            )


def one_segment_each(head: str, paragraphs: Iterable[tuple[int, Paragraph]]) -> Candidates:
    """Each paragraph that has a sentence as a segment of its own, after `head`. A paragraph comes
    with its index in the record."""
    segments: list[Segment] = []
    pieces = []
    for p, paragraph in paragraphs:
        if sentences := {s: text for s, text in enumerate(paragraph.sentences) if text}:
            context = ({None: f"{paragraph.title}:"} if paragraph.title else {}) | sentences
            pieces += [Piece(p, s, len(segments), place) for place, s in enumerate(context)]
            segments.append(Segment(head, tuple(context.values())))
    return Candidates(tuple(segments), tuple(pieces))
