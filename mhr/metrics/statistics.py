"""Scores as functions of per-row counts, and their bootstrap intervals.

Text is compared once. A subset or a resample is then a weighted sum of counts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Row = Mapping[str, Any]
"""One line of predictions.jsonl."""

RESAMPLES = 2000
_BLOCK = 100  # Resamples drawn at once, so that memory stays a small multiple of the counts.


@dataclass(frozen=True)
class Statistic:
    """A score of any set of rows: `score` of the sum of their `counts`."""

    counts: np.ndarray  # [rows, k]; all zeros in a row that the score does not apply to.
    score: Callable[[np.ndarray], np.ndarray]  # [..., k] -> [...]; NaN for all zeros.


def mean(values: Iterable[float | None]) -> Statistic:
    """The mean, times 100, of the values that are not None."""
    column = np.array(list(values), dtype=float)
    counts = np.stack([np.nan_to_num(column), ~np.isnan(column)], axis=-1)
    return Statistic(counts, lambda total: 100 * ratio(total[..., 0], total[..., 1], np.nan))


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    """top / bottom, and `otherwise` where bottom is zero."""
    return np.divide(top, bottom, out=np.full(np.shape(top), otherwise), where=bottom != 0)


def summarize(
    statistics: Mapping[str, Statistic], rows: Sequence[Row], keep: Sequence[bool] | None = None
) -> dict[str, Any]:
    """`count`, each score that applies to a kept row, and their `intervals`."""
    kept = [i for i in range(len(rows)) if keep is None or keep[i]]
    groups = group_numbers([rows[i] for i in kept])
    totals = {key: group_totals(s.counts[kept], groups) for key, s in statistics.items()}
    totals = {key: total for key, total in totals.items() if total.any()}
    resampled = weighted_sums(
        {key: total for key, total in totals.items() if can_resample(total)}, bootstrap_weights
    )
    return {
        "count": len(kept),
        **{key: float(statistics[key].score(total.sum(0))) for key, total in totals.items()},
        "intervals": {key: interval(statistics[key].score(s)) for key, s in resampled.items()},
    }


def by_type(statistics: Mapping[str, Statistic], rows: Sequence[Row]) -> dict[str, Any]:
    """A summary for each named type of question."""
    types = [row.get("type") or "" for row in rows]
    return {
        name: summarize(statistics, rows, [kind == name for kind in types])
        for name in sorted(set(types) - {""})
    }


def group_numbers(rows: Sequence[Row]) -> np.ndarray:
    """Each row's group, numbered by name so that the order of the rows changes no interval."""
    names = [str(row.get("group") or row["id"]) for row in rows]
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], dtype=int)


def group_totals(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[rows, k] -> [groups, k]."""
    return np.stack([np.bincount(groups, column) for column in counts.T], axis=-1)


def can_resample(totals: np.ndarray) -> bool:
    """One group alone says nothing about the spread between groups."""
    return int(totals.any(-1).sum()) > 1


def bootstrap_weights(rng: np.random.Generator, groups: int) -> np.ndarray:
    """How often each group is drawn, with replacement."""
    return np.bincount(rng.integers(groups, size=groups), minlength=groups)


def weighted_sums(
    totals: Mapping[str, np.ndarray], draw: Callable[[np.random.Generator, int], np.ndarray]
) -> dict[str, np.ndarray]:
    """[groups, k] -> [RESAMPLES, k], under weights from `draw` that are the same on every call."""
    if not totals:
        return {}
    table = np.concatenate(list(totals.values()), axis=1)
    sums = np.concatenate([weights @ table for weights in _blocks(draw, len(table))])
    edges = np.cumsum([total.shape[1] for total in totals.values()])
    return dict(zip(totals, np.split(sums, edges[:-1], axis=1), strict=True))


def interval(scores: np.ndarray) -> list[float]:
    """The middle 95% of the resamples in which the score is defined."""
    return np.nanpercentile(scores, [2.5, 97.5]).tolist()


def _blocks(
    draw: Callable[[np.random.Generator, int], np.ndarray], groups: int
) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES // _BLOCK):
        yield np.array([draw(rng, groups) for _ in range(_BLOCK)], dtype=float)
