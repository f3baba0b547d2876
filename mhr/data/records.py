"""The one record type that every reader returns and every task takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

SentenceId = tuple[int, int]
"""A paragraph's index in the record, and a sentence's index in that paragraph."""

AnswerPlace = tuple[int, int, int]
"""A paragraph's index, a sentence's index, and the offset of a character in that sentence."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Paragraph:
    """A titled passage. Sentences are stripped; blank ones stay, so that indexes hold."""

    title: str
    sentences: tuple[str, ...]
    # Where a retrieved passage is, such as "wiki.tsv, line 3". It is no part of a fingerprint.
    source: str = field(default="", repr=False, compare=False)

    @property
    def text(self) -> str:
        return " ".join(filter(None, self.sentences))


@dataclass(frozen=True, slots=True)
class Hop:
    """One single-hop question of a decomposition.

    `template` is the question in pieces: text, or the index of the earlier hop whose answers go
    there. A "#1" that is part of the question's own text is therefore never mistaken for a slot.
    """

    template: tuple[str | int, ...]
    answers: tuple[Answer, ...]
    sparql: str | None = None
    evidence: tuple[int, ...] = ()  # Indexes into the record's paragraphs.

    def fill(self, earlier: Sequence[Sequence[str]]) -> str:
        """The question, given each earlier hop's answers (gold or predicted)."""
        return "".join(p if isinstance(p, str) else ", ".join(earlier[p]) for p in self.template)

    @property
    def with_placeholders(self) -> str:
        """The question with "#1" for the first hop's answers, and so on: the paper's q2*."""
        return "".join(p if isinstance(p, str) else f"#{p + 1}" for p in self.template)


@dataclass(frozen=True, slots=True)
class Record:
    """A question with everything that its dataset knows about it. Absent parts are empty."""

    id: str
    question: str = ""
    answers: tuple[Answer, ...] = ()  # All of them together are the answer.
    paragraphs: tuple[Paragraph, ...] = ()
    supporting: tuple[SentenceId, ...] = ()  # Sorted; each names a sentence that is not blank.
    hops: tuple[Hop, ...] = ()
    sparql: str | None = None
    type: str = ""  # The dataset's own name for the kind of question, such as "bridge".
    seed: str = ""  # Shared by questions made from one source question.
    single_hop: bool = False  # Known to need one fact only, as in WebQSP.
    generated: bool = False  # Written by a program, not by people.
    answer_place: AnswerPlace | None = None  # Where the first answer starts, if the source says.

    @property
    def group(self) -> str:
        """The unit of splitting and resampling."""
        return self.seed or self.id

    @property
    def gold(self) -> list[int]:
        """The indexes of the paragraphs that hold a supporting fact or a hop's evidence."""
        return sorted({p for p, _ in self.supporting}.union(*(hop.evidence for hop in self.hops)))

    def hop_question(self, index: int) -> str:
        """A hop's question with the gold answers of earlier hops spelt out."""
        return self.hops[index].fill([[a.text for a in hop.answers] for hop in self.hops])
