"""Lists of answers: their one-line form, and how well one matches the gold answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mhr.data.text import normalize_answer

Gold = Sequence[Sequence[str]]
"""Each gold answer's names: its text, then its aliases."""

_SEPARATOR = re.compile(r"(?<!\S)#(?!\S)")
_HASHES = re.compile(r"(?<!\S)#+(?!\S)")
_ALL_OR_NOTHING = {"yes", "no", "noanswer"}  # HotpotQA's scorer gives these no partial credit.


class Match(NamedTuple):
    exact: bool
    f1: float


def join_answers(texts: Iterable[str]) -> str:
    """One line for several answers. A word made only of "#" gains one more; others stay as is.

    >>> join_answers(["C#", "Track # 2"])
    'C# # Track ## 2'
    """
    return " # ".join(_HASHES.sub(r"#\g<0>", text) for text in texts)


def split_answers(text: str) -> list[str]:
    """Undoes `join_answers`, for any text. Answers are stripped, and blank ones dropped."""
    parts = (part.strip() for part in _SEPARATOR.split(text))
    return [_HASHES.sub(lambda word: word[0][1:], part) for part in parts if part]


def match(answers: Sequence[str], gold: Gold) -> Match:
    """Pairs predicted and gold answers one to one, in the way that scores best.

    The match is exact if every pair is equal after SQuAD's normalisation and nothing is left over,
    so a repeat is an extra answer. F1 is 2 * (sum of the pairs' token F1) / (answers on both
    sides): token F1 for single answers, and set F1 when each answer is wholly right or wrong.

    >>> match(["the Niger", "Mali", "Chad"], [["Mali"], ["Republic of Niger", "Niger"]])
    Match(exact=False, f1=0.8)
    """
    if not answers or not gold:
        return Match(False, 0.0)
    predicted = [normalize_answer(answer) for answer in answers]
    names = [[normalize_answer(name) for name in answer] for answer in gold]
    if sorted(predicted) == sorted(answer[0] for answer in names):  # Common, and far cheaper.
        return Match(True, 1.0)
    overlap = _best_pairing(_token_f1(predicted, names))
    exact = len(predicted) == len(names) == overlap and len(names) == _best_pairing(
        np.array([[text in answer for answer in names] for text in predicted])
    )
    return Match(exact, 2 * overlap / (len(predicted) + len(names)))


def consistent(first: Sequence[str], second: Sequence[str], gold: Gold) -> bool:
    """Whether two predictions are the same set but for case, or are both right."""
    same = {answer.lower() for answer in first} == {answer.lower() for answer in second}
    return same or (match(first, gold).exact and match(second, gold).exact)


def _token_f1(predicted: Sequence[str], gold: Gold) -> np.ndarray:
    """[predicted, gold] token F1 against each answer's best name. Only overlaps cost time."""
    holders = defaultdict(list)
    for column, names in enumerate(gold):
        for name in set(names):
            words = _words(name)
            for word, count in words.items():
                holders[word].append(((column, name, words.total()), count))
    scores = np.zeros((len(predicted), len(gold)))
    for row, text in enumerate(predicted):
        words = _words(text)
        shared: Counter[tuple[int, str, int]] = Counter()
        for word, count in words.items():
            for holder, held in holders[word]:
                shared[holder] += min(count, held)
        for (column, _, length), count in shared.items():
            scores[row, column] = max(scores[row, column], 2 * count / (words.total() + length))
    return scores


def _words(text: str) -> Counter[str]:
    """The bag of words. A bare "yes" goes into upper case, where no longer answer can share it."""
    return Counter([text.upper()] if text in _ALL_OR_NOTHING else text.split())


def _best_pairing(scores: np.ndarray) -> float:
    """The largest sum of cells that share no row and no column."""
    if min(scores.shape) == 1:
        return float(scores.max())
    from scipy.optimize import linear_sum_assignment

    return float(scores[linear_sum_assignment(scores, maximize=True)].sum())
