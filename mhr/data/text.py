"""Words and answers: when two answers are the same, and when a text holds one."""

import functools
import re
import string
import unicodedata
from collections.abc import Sequence

import regex

from mhr.data.records import Answer, Paragraph

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
# Scripts written without spaces show no word boundary, so each of their letters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUN = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+"
_TOKEN = regex.compile(rf"{_RUN}|\S", regex.V1)
_WORD = regex.compile(rf"{_RUN}|[{_UNSPACED}]", regex.V1)


def normalize_answer(answer: str) -> str:
    """SQuAD's normal form: lower case, without punctuation, articles or extra spaces.

    Where that would leave nothing, as of the bands "The The" and "!!!", only case and spaces go.
    Such an answer therefore equals neither another one nor the empty prediction.
    """
    lower = answer.lower()
    return " ".join(_ARTICLE.sub(" ", lower.translate(_NO_PUNCTUATION)).split() or lower.split())


def holds_answer(text: str, answers: Sequence[Answer]) -> bool:
    """Whether any answer or alias occurs in the text as whole words, in any letter case."""
    folded = _fold(text)
    names = (_tokens(name) for answer in answers for name in (answer.text, *answer.aliases))
    # Most texts fail the substring test, which is far cheaper than splitting them into tokens.
    likely = [name for name in names if name and all(token in folded for token in name)]
    if not likely:
        return False
    spaced = f" {' '.join(_TOKEN.findall(folded))} "
    return any(f" {' '.join(name)} " in spaced for name in likely)


def paragraph_holds(paragraph: Paragraph, answers: Sequence[Answer]) -> bool:
    """Whether the text or the title holds an answer, since a model reads both."""
    return holds_answer(f"{paragraph.title} | {paragraph.text}", answers)


def words(text: str) -> list[str]:
    """The text's words in lower case, without punctuation."""
    return _WORD.findall(_fold(text))


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


@functools.lru_cache(maxsize=4096)
def _tokens(name: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(_fold(name)))
