"""Question generation scores, and those of NENE's ranker. See docs/scores.md."""

from collections.abc import Sequence
from typing import Any

from mhr.metrics import overlap, statistics
from mhr.metrics.meteor import meteor_scores
from mhr.metrics.overlap import Pair, split_words
from mhr.metrics.statistics import Row, Statistic, mean

_PREFIXES = ("", "oracle_", "random_", "empty_", "shuffled_")


def summarize(rows: Sequence[Row], tokenized: bool = False, meteor: bool = True) -> dict[str, Any]:
    """Every score that the rows allow, overall and by type. Both METEORs take seconds to load."""
    scores = measure(rows, tokenized, meteor)
    signature = f"case:lower|tok:{'none' if tokenized else 'words'}|smooth:none|rouge_beta:1.2"
    return {
        **statistics.summarize(scores, rows),
        "by_type": statistics.by_type(scores, rows),
        "signature": signature
        + ("|meteor:1.5-norm" if "meteor" in scores else "")
        + ("|meteor_nltk:wordnet-3.0" if "meteor_nltk" in scores else ""),
    }


def measure(
    rows: Sequence[Row], tokenized: bool = False, meteor: bool = True
) -> dict[str, Statistic]:
    """The per-row counts behind each top-level score."""
    references = [split_words(row["reference"], tokenized) for row in rows]
    systems: dict[str, list[Pair | None]] = {}
    for prefix in _PREFIXES:
        texts = [row.get(f"{prefix}prediction") for row in rows]
        if any(text is not None for text in texts):
            systems[prefix] = [
                None if text is None else (split_words(text, tokenized), reference)
                for text, reference in zip(texts, references, strict=True)
            ]
    scores: dict[str, Statistic] = {}
    for prefix, pairs in systems.items():
        scores |= {prefix + key: bleu for key, bleu in overlap.bleu(pairs).items()}
        scores[f"{prefix}rouge_l"] = mean(pair and overlap.rouge_l(*pair) for pair in pairs)
    if meteor and systems:
        scores |= meteor_scores(systems)
    ranker = [_ranker_f1(row) for row in rows]
    return scores | {
        "ranker_f1": mean(ranker),
        "ranker_em": mean(None if f1 is None else f1 == 1 for f1 in ranker),
        "shuffle_changed_questions": mean(map(_question_changed, rows)),
        "shuffle_changed_selections": mean(map(_selection_changed, rows)),
    }


def _sentences(row: Row, key: str) -> set[tuple[str, int]] | None:
    return None if row.get(key) is None else {(title, index) for title, index in row[key]}


def _ranker_f1(row: Row) -> float | None:
    """HotpotQA's supporting-fact F1."""
    selected, supporting = _sentences(row, "selected"), _sentences(row, "supporting")
    if selected is None or not supporting:
        return None
    return 2 * len(selected & supporting) / (len(selected) + len(supporting))


def _question_changed(row: Row) -> bool | None:
    shuffled = row.get("shuffled_prediction")
    return None if shuffled is None else shuffled != row["prediction"]


def _selection_changed(row: Row) -> bool | None:
    shuffled = _sentences(row, "shuffled_selected")
    return None if shuffled is None else shuffled != _sentences(row, "selected")
