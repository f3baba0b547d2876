"""Tables across evaluations: all their scores, paired differences, and the spread over seeds."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence

from mhr.evaluation.report.inputs import SEEDS, Evaluation, group
from mhr.evaluation.report.papers import ORDER_LOSSES, SETTINGS
from mhr.evaluation.report.table import Cell, Number, Table, numbers
from mhr.metrics import compare

HEADLINE = {
    "qa": {"EM": "em", "F1": "f1", "Hop1": "hop1_em", "Hop2": "hop2_em"},
    "qg": {"BLEU-4": "bleu4", "ROUGE-L": "rouge_l", "Ranker F1": "ranker_f1"},
}
SHUFFLE = {
    "Questions changed": "shuffle_changed_questions",
    "Selections changed": "shuffle_changed_selections",
}
_MORE = {
    "qa": {"Chain": "chain_em", "Withheld": "withheld_em", "Gap": "compositionality_gap"},
    "qg": {"Ranker EM": "ranker_em", "METEOR 1.5": "meteor", "NLTK's METEOR": "meteor_nltk"},
}
_CONTROLS = {"Ranker's": "bleu4", "Gold": "oracle_bleu4", "Random": "random_bleu4"}
_CONTROLS |= {"None": "empty_bleu4", "Shuffled": "shuffled_bleu4"}
_SHARED = ("model.name", "data.train", "data.eval", "data.context", "decode.beams", "seed")


def overview(slug: str, evaluations: Sequence[Evaluation]) -> Table:
    """Of one task's evaluations."""
    first = evaluations[0]
    own = {k: k for e in evaluations for k, value in e.scores.items() if isinstance(value, float)}
    columns = HEADLINE[first.kind] | _MORE[first.kind] if first.kind else own
    values = {k: {e.settings[k] for e in evaluations if k in e.settings} for k in _SHARED}
    shared = ", ".join(f"{key}={min(found)}" for key, found in values.items() if len(found) == 1)
    signatures = ", ".join(sorted({e.scores.get("signature", "none") for e in evaluations}))
    return Table(
        f"{slug}-evaluations",
        "All evaluations",
        f"Brackets hold 95% intervals. Shared: {shared or 'nothing'}. Signature: {signatures}.",
        [
            {"Model": e.name(), "Step": e.step, "Count": e.scores.get("count")}
            | numbers(e.scores, columns)
            for e in evaluations
        ],
    )


def comparisons(slug: str, evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    """Of one task's evaluations, at their best steps."""
    alike = group(evaluations, _questions)
    yield Table(
        f"{slug}-paired",
        "Paired differences",
        "The model minus its baseline on the same questions, with a 95% interval and a two-sided p "
        "that is not corrected for the number of comparisons. Neither covers the training seed.",
        [_difference(*pair) for same in alike for pair in _pairs(same)],
    )
    repeats = [runs for same in alike for runs in group(same, lambda e: e.apart_from(*SEEDS))]
    yield Table(
        f"{slug}-seeds",
        "Over training seeds",
        "The mean and the sample standard deviation of runs that differ only in their seed.",
        [_spread(runs) for runs in map(_one_a_seed, repeats) if len(runs) > 1],
    )
    yield Table(
        f"{slug}-controls",
        "Controls",
        "BLEU-4 by the sentences that the generator is given, and with the context shuffled; then "
        "the percentage of questions and of selections that the shuffle changes.",
        [
            {"Model": e.name()} | numbers(e.scores, _CONTROLS | SHUFFLE)
            for e in evaluations
            if "shuffled_bleu4" in e.scores
        ],
    )


def _questions(evaluation: Evaluation) -> str:
    """Equal for evaluations of the same records."""
    truths = (json.dumps([r["id"], r.get("reference"), r.get("gold")]) for r in evaluation.rows())
    return hashlib.sha256("".join(sorted(truths)).encode()).hexdigest()


def _pairs(evaluations: Sequence[Evaluation]) -> Iterator[tuple[Evaluation, Evaluation]]:
    """Each with its baseline: of those before it in the papers' order, the most alike."""
    ladder = sorted(evaluations, key=_rung)
    for place, e in enumerate(ladder):
        if others := [b for b in ladder[:place] if b.name("seed") != e.name("seed")]:
            yield e, min(others, key=functools.partial(_distance, e))


def _rung(e: Evaluation) -> tuple[int, int, bool]:
    setting = list(SETTINGS).index(e.settings.get("qa.setting", "default"))
    order_loss = list(ORDER_LOSSES).index(e.settings.get("nene.order_loss", "none"))
    return setting, order_loss, e.settings["nene.documents"]


def _distance(a: Evaluation, b: Evaluation) -> float:
    """To be untuned counts for more than one other setting, and for less than two."""
    shared = a.settings.keys() & b.settings.keys() - {"trained.seed"}
    differing = sum(a.settings[key] != b.settings[key] for key in shared)
    return differing + 1.5 * (bool(a.step) != bool(b.step))


def _difference(evaluation: Evaluation, baseline: Evaluation) -> dict[str, Cell]:
    found = compare.paired(evaluation.kind, evaluation.rows(), baseline.rows())
    row: dict[str, Cell] = {"Model": evaluation.name(), "Baseline": baseline.name()}
    for title, key in HEADLINE[evaluation.kind].items():
        if test := found.get(key):
            low, high = test["interval"] or (None, None)
            row[title] = Number(test["difference"], low, high, test["p"])
    return row


def _one_a_seed(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Neither a copy of a run, nor a run scored again under another seed, is a new sample."""
    return list({e.settings["trained.seed"]: e for e in evaluations if e.step}.values())


def _spread(runs: Sequence[Evaluation]) -> dict[str, Cell]:
    found = compare.over_seeds([e.scores for e in runs])
    row: dict[str, Cell] = {"Model": runs[0].name(without="seed"), "Seeds": len(runs)}
    columns = {title: key for title, key in HEADLINE[runs[0].kind].items() if key in found}
    return row | {t: Number(found[k]["mean"], std=found[k]["std"]) for t, k in columns.items()}
