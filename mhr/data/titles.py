"""Where a paragraph mentions the title of another, by rules of English capitals."""

import html
from collections.abc import Iterable, Iterator, Sequence

import regex

from mhr.data.english import FUNCTION_WORDS
from mhr.data.records import Paragraph
from mhr.data.text import words

MAX_TITLE_WORDS = 16
MAX_NAMESAKES = 32

_WORD = regex.compile(r"\w+")
_QUALIFIED = regex.compile(r"(.+?)(?: \(([^()]*)\))?", regex.DOTALL)


def split_title(title: str) -> tuple[str, str]:
    """
    >>> split_title("Heat (1995 film)")
    ('Heat', '1995 film')
    """
    found = _QUALIFIED.fullmatch(html.unescape(title))
    return (found[1], found[2] or "") if found else ("", "")


class Titles:
    """Finds titles in text. Each word starts a walk of at most `MAX_TITLE_WORDS` look-ups."""

    def __init__(self, titles: Iterable[str]) -> None:
        self._named: dict[str, list[str]] = {}
        self._beginnings: set[str] = set()
        for title in titles:
            name = _WORD.findall(split_title(title)[0].casefold())
            # "It" and "1999" are titles, and nearly never mean them.
            if len(name) > MAX_TITLE_WORDS or all(w in FUNCTION_WORDS or w.isdigit() for w in name):
                continue
            namesakes = self._named.setdefault(" ".join(name), [])
            if len(namesakes) < MAX_NAMESAKES:
                namesakes.append(title)
            self._beginnings.update(" ".join(name[:n]) for n in range(1, len(name)))

    def mentioned(self, paragraph: Paragraph) -> dict[str, int]:
        """The other titles that a paragraph mentions, each with the first sentence that does."""
        found: dict[str, int] = {}
        for index, sentence in enumerate(paragraph.sentences):
            for namesakes in self._mentions(sentence):
                if paragraph.title not in namesakes and (title := _meant(namesakes, paragraph)):
                    found.setdefault(title, index)
        return found

    def _mentions(self, sentence: str) -> Iterator[list[str]]:
        """From left to right, the longest name first."""
        tokens = list(_WORD.finditer(sentence))
        folded = [token[0].casefold() for token in tokens]
        start = 0
        while start < len(tokens):
            key, end, longest = folded[start], start + 1, None
            while True:
                if key in self._named and _is_name(tokens, start, end, self._named[key][0]):
                    longest = end, self._named[key]
                if end == len(tokens) or key not in self._beginnings:
                    break
                key, end = f"{key} {folded[end]}", end + 1
            if longest:
                yield longest[1]
            start = longest[0] if longest else start + 1


def _is_name(tokens: Sequence[regex.Match[str]], start: int, end: int, title: str) -> bool:
    """Whether the words keep the title's capitals, and are not a part of a longer name."""

    def joined(left: int, neighbour: int) -> bool:
        if not 0 <= left < len(tokens) - 1:
            return False
        gap = tokens[left].string[tokens[left].end() : tokens[left + 1].start()]
        word = tokens[neighbour][0]
        return gap in (" ", "-") and word[0].isupper() and word.lower() not in FUNCTION_WORDS

    for token, word in zip(tokens[start:end], _WORD.findall(html.unescape(title)), strict=False):
        if word[0].isupper() and token[0].islower() and token[0] not in FUNCTION_WORDS:
            return False
    # A role often comes before a full name: "President Abraham Lincoln".
    return not (joined(end - 1, end) or (end - start == 1 and joined(start - 1, start - 1)))


def _meant(namesakes: Sequence[str], paragraph: Paragraph) -> str | None:
    """Of "Heat (film)" and "Heat (band)", the one whose qualifier the paragraph has."""
    if len(namesakes) == 1:
        return namesakes[0]
    known = set(words(paragraph.text))

    def fit(title: str) -> float:
        qualifier = set(words(split_title(title)[1]))
        return len(qualifier) * (qualifier <= known) if qualifier else 0.5

    best, second, *_ = sorted(namesakes, key=fit, reverse=True)
    return best if fit(best) > fit(second) else None
