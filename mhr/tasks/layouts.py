"""The two ways in which NENE shows a record to the model: `joint`, as published, and `set`."""

import abc
import collections
import itertools
import random
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from ml_collections import ConfigDict

from mhr.data.records import Record, SentenceId
from mhr.data.text import holds_answer
from mhr.metrics.answers import join_answers
from mhr.tasks.cues import CUES, find_cues, given_sentence, quoted_answers
from mhr.tasks.examples import Prompt, Segment, View
from mhr.tasks.head.candidates import Candidates, Piece, one_segment_each

RANK = "select relevant document indexes:"
GENERATE = "generate question:"

_FORMAT_1_RANKER_TOKENS = 256
_TOKENS_PER_BYTE = 6
"""The most that a tokenizer's escape spends on a byte of a character that it lacks."""


class Layout(abc.ABC):
    """One record in one order. It never looks at the supporting facts or at the question."""

    ranker: Prompt
    pieces: tuple[Piece, ...]  # Where each title and sentence is in the ranker's segments.
    labels: dict[SentenceId, str]  # What a ranker that generates writes to name each sentence.

    def __init__(self, record: Record, config: ConfigDict, rng: random.Random | None) -> None:
        """With `rng`, the documents are shuffled."""
        self.record, self.config = record, config
        self.answer = join_answers(answer.text for answer in record.answers)
        self.sentences = [
            [(p, s) for s, text in enumerate(paragraph.sentences) if text]
            for p, paragraph in enumerate(record.paragraphs)
        ]
        self.sentences = list(filter(None, self.sentences))
        if rng:
            rng.shuffle(self.sentences)
        rules = config.nene.rules
        self.given, answers = given_sentence(record, rules), quoted_answers(record, rules)
        self._places = []
        for p, paragraph in enumerate(record.paragraphs):
            holds = p == self.given[0] if self.given else holds_answer(paragraph.text, answers)
            self._places.append((holds, paragraph.title, paragraph.sentences))
        self._cues = find_cues(record, rules) if config.nene.cues else {}

    @property
    def candidates(self) -> Candidates:
        """What the sentence head chooses among."""
        return Candidates(self.ranker.segments, self.pieces, self._cues)

    @property
    def ranker_limit(self) -> int:
        """A number of tokens in which the ranker can name every sentence, with any tokenizer."""
        if self.config.nene.rules == 1:
            return _FORMAT_1_RANKER_TOKENS
        text = f"<s> {' '.join(self.labels.values())} </s>"
        plain = len(re.findall(r"[\w ;:\[\]]", text, re.ASCII))  # At most a token each.
        return plain + _TOKENS_PER_BYTE * (len(text.encode()) - plain)

    @abc.abstractmethod
    def generator(self, selected: Collection[SentenceId]) -> Prompt:
        """The input from which a question is written, given the selected sentences."""

    @abc.abstractmethod
    def selection_text(self, selected: Collection[SentenceId]) -> str:
        """The ranker's target."""

    @abc.abstractmethod
    def views(
        self, segments: list[Segment], anchor: list[SentenceId], negatives: list[list[SentenceId]]
    ) -> list[View]:
        """Anchor, positive and negatives. Adds to `segments` any that they need."""

    def parse(self, text: str) -> list[SentenceId]:
        """The sentences that the ranker named, without what is malformed, repeated or unknown.

        If the record says in which sentence its answer is, that one is always among them.
        """
        by_key = {_key(label): sentence for sentence, label in self.labels.items()}
        named = {by_key[key] for key in self._keys(text) if key in by_key}
        return self.canonical(named | {self.given} if self.given else named)

    def _keys(self, text: str) -> Iterable[str]:
        return map(_key, text.split(";"))

    def canonical(self, selected: Collection[SentenceId]) -> list[SentenceId]:
        """An order that depends on the texts alone, with the answer's paragraph last."""
        return sorted(selected, key=lambda sentence: (self._places[sentence[0]], sentence))

    def _text(self, sentence: SentenceId) -> str:
        return self.record.paragraphs[sentence[0]].sentences[sentence[1]]

    def _with_number(self, sentence: SentenceId, number: int) -> str:
        """A sentence as the ranker reads it."""
        cues = " ".join(self._cues.get(sentence, ()))
        return f"[{number}] " + f"({cues}) " * bool(cues) + self._text(sentence)

    def _with_titles(self, sentences: Iterable[SentenceId]) -> list[tuple[int, int | None]]:
        """The sentences, and wherever the paragraph changes its title, whose sentence is None."""
        titled = self.config.nene.shuffle == "paragraphs"
        listed: list[tuple[int, int | None]] = []
        for p, run in itertools.groupby(sentences, lambda sentence: sentence[0]):
            if titled and self.record.paragraphs[p].title:
                listed.append((p, None))
            listed += run
        return listed

    def _listed(self, sentences: Sequence[SentenceId], numbered: bool = False) -> tuple[str, ...]:
        """The text of each of `_with_titles`."""
        texts, numbers = [], itertools.count(1)
        for p, s in self._with_titles(sentences):
            if s is None:
                texts.append(f"{self.record.paragraphs[p].title}:")
            elif numbered:
                texts.append(self._with_number((p, s), next(numbers)))
            else:
                texts.append(self._text((p, s)))
        return tuple(texts)

    def _head(self, task: str) -> str:
        return f"{task} answer: {self.answer}, context:"

    def _ranker(self, segments: Iterable[Segment], prefix: str = "") -> Prompt:
        labels = tuple(self.labels.values()) if self.config.nene.constrained else None
        return Prompt(tuple(segments), prefix, labels)


class Joint(Layout):
    """All documents in one input, named by their positions. Each view is encoded anew."""

    def __init__(self, record: Record, config: ConfigDict, rng: random.Random | None) -> None:
        super().__init__(record, config, rng)
        self.order = list(itertools.chain(*self.sentences))
        if config.nene.shuffle == "sentences":
            (rng or random.Random(record.id)).shuffle(self.order)
        self.labels = {sentence: f"{n};" for n, sentence in enumerate(self.order, 1)}
        self.ranker = self._ranker([self._numbered(self.order)], prefix="indexes:")
        listed = enumerate(self._with_titles(self.order))
        pieces = (Piece(p, s, 0, place) for place, (p, s) in listed)
        self.pieces = tuple(
            sorted(pieces, key=lambda x: (x.paragraph, x.sentence is not None, x.sentence))
        )

    def _numbered(self, sentences: Collection[SentenceId]) -> Segment:
        listed = self._listed([s for s in self.order if s in sentences], numbered=True)
        return Segment(self._head(RANK), listed)

    def generator(self, selected: Collection[SentenceId]) -> Prompt:
        rest = ("documents:", *self._listed(self.order)) if self.config.nene.documents else ()
        return Prompt(
            (Segment(self._head(GENERATE), self._listed(self.canonical(selected)) + rest),)
        )

    def selection_text(self, selected: Collection[SentenceId]) -> str:
        return " ".join(self.labels[sentence] for sentence in self.order if sentence in selected)

    def _keys(self, text: str) -> Iterable[str]:
        return re.findall("[0-9]+", text)

    def views(
        self, segments: list[Segment], anchor: list[SentenceId], negatives: list[list[SentenceId]]
    ) -> list[View]:
        # The ranker's input is the essential sentences among all the others: it is the positive.
        views: list[View] = []
        for sentences in (anchor, self.labels, *negatives):
            if sentences and (segment := self._numbered(sentences)) not in segments:
                segments.append(segment)
            views.append(((segments.index(segment), None),) if sentences else ())
        return views


class Set(Layout):
    """Each paragraph encoded once and by itself, its sentences named by title and number, so that
    no order of the paragraphs can change a result. The views pool the same states."""

    def __init__(self, record: Record, config: ConfigDict, rng: random.Random | None) -> None:
        super().__init__(record, config, rng)
        titles = [paragraph.title.replace(";", ",") for paragraph in record.paragraphs]
        counts = collections.Counter[str]()  # Paragraphs of one title share a run of numbers.
        numbers = {}
        for sentence in self.canonical(list(itertools.chain(*self.sentences))):
            counts[key := _key(titles[sentence[0]])] += 1
            numbers[sentence] = counts[key]
        self.labels = {s: f"{titles[s[0]]} [{n}];".lstrip() for s, n in numbers.items()}
        if config.nene.cues:  # The ranker first says what kind of sentence it wants, then which.
            for sentence, label in self.labels.items():
                self.labels[sentence] = f"{' '.join(self._cues.get(sentence, ['other']))}: {label}"
        order = [sentences[0][0] for sentences in self.sentences]
        if config.nene.ranker == "head":  # It is told the numbers and the cues apart from the text.
            head = f"answer: {self.answer}, context:"
            shown = ((p, record.paragraphs[p]) for p in order)
            self.paragraphs, self.pieces, _ = one_segment_each(head, shown)
        else:
            self.paragraphs = tuple(
                Segment(
                    f"answer: {self.answer}, title: {titles[p]}, context:",
                    tuple(self._with_number(sentence, numbers[sentence]) for sentence in sentences),
                )
                for p, sentences in zip(order, self.sentences, strict=True)
            )
            self.pieces = tuple(
                Piece(*sentence, segment, place)
                for segment, sentences in enumerate(self.sentences)
                for place, sentence in enumerate(sentences)
            )
        self.ranker = self._ranker(self.paragraphs, prefix="select:")

    def _chosen(self, selected: Collection[SentenceId]) -> Segment:
        return Segment(self._head(GENERATE), self._listed(self.canonical(selected)))

    def generator(self, selected: Collection[SentenceId]) -> Prompt:
        rest = self.paragraphs if self.config.nene.documents else ()
        return Prompt((self._chosen(selected), *rest))

    def selection_text(self, selected: Collection[SentenceId]) -> str:
        # What is easier to find comes first, and leads to the rest: by cue, then by paragraph.
        runs = itertools.groupby(self.canonical(selected), lambda sentence: sentence[0])
        ordered = [s for run in reversed([list(r) for _, r in runs]) for s in run]
        ordered.sort(key=lambda s: [cue not in self._cues.get(s, ()) for cue in CUES])
        return " ".join(self.labels[sentence] for sentence in ordered)

    def views(
        self, segments: list[Segment], anchor: list[SentenceId], negatives: list[list[SentenceId]]
    ) -> list[View]:
        indexes = [segments.index(paragraph) for paragraph in self.paragraphs]
        places = {(p, s): (indexes[n], place) for p, s, n, place in self.pieces if s is not None}
        pooled = [tuple(places[s] for s in sentences) for sentences in (places, *negatives)]
        return [((segments.index(self._chosen(anchor)), None),), *pooled]


def _key(label: str) -> str:
    """What is left of a label after any tokenizer's round trip."""
    return "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(";")


LAYOUTS: dict[str, type[Joint | Set]] = {"joint": Joint, "set": Set}
