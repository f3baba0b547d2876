"""What a sentence cannot tell about itself: how it ties the answer to the other paragraphs.

A paragraph that is encoded alone does not know which others mention it. Its cues say so in a
word, and depend on the set of paragraphs but not on their order.
"""

import collections

from mhr.data.records import Answer, Record, SentenceId
from mhr.data.text import holds_answer
from mhr.data.titles import Titles

CUES = ("answer", "link", "target", "opening")
"""A sentence is an `answer` if it holds the answer. Where one of two paragraphs holds it and one
mentions the other's title, the mention is a `link`, and the other's first sentence is its `target`.
Any other first sentence is an `opening`."""


def find_cues(record: Record) -> dict[SentenceId, list[str]]:
    """The cues of the sentences that have any."""
    answers = [Answer(answer.text) for answer in record.answers]
    cues = collections.defaultdict(set)
    openings: dict[str, list[SentenceId]] = collections.defaultdict(list)
    holding = set()
    for p, paragraph in enumerate(record.paragraphs):
        sentences = [(p, s) for s, text in enumerate(paragraph.sentences) if text]
        openings[paragraph.title] += sentences[:1]
        for sentence in sentences:
            if holds_answer(paragraph.sentences[sentence[1]], answers):
                cues[sentence].add("answer")
                holding.add(paragraph.title)
    titles, linked = Titles(sorted(openings)), set()
    for p, paragraph in enumerate(record.paragraphs):
        for title, s in titles.mentioned(paragraph).items():
            if holding & {paragraph.title, title}:
                cues[p, s].add("link")
                linked.add(title)
    for title, sentences in openings.items():
        for sentence in sentences:
            cues[sentence].add("target" if title in linked else "opening")
    return {sentence: [cue for cue in CUES if cue in own] for sentence, own in cues.items()}
