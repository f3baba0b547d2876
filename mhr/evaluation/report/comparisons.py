"""Tables across evaluations: all their scores, paired differences, and the spread over seeds."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from mhr.configs.base import STAND_IN_SETTINGS
from mhr.evaluation.report.inputs import SEEDS, STAND_IN_KEYS, Evaluation, group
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
    rivals = [
        runs
        for same in alike
        for runs in group(same, lambda e: e.apart_from("qa.setting", *STAND_IN_KEYS))
        if runs[0].kind == "qa"
        and any(e.settings.get("qa.setting") in STAND_IN_SETTINGS for e in runs)
    ]
    yield Table(
        f"{slug}-stand-ins",
        "Generated multi-hop questions against the paper's settings",
        "Runs that differ only in qa.setting. The baseline is the paper's zero-shot setting with "
        "the best exact match on these questions. Differences are paired, with a 95% interval and "
        "an uncorrected p. The share of the gap from the baseline to SM-NL is given where that "
        "gap's interval is above 0.",
        [row for runs in rivals for row in _stand_ins(runs)],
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
            row[title] = _tested(test)
    return row


def _tested(test: dict[str, Any]) -> Number:
    low, high = test["interval"] or (None, None)
    return Number(test["difference"], low, high, test["p"])


def _stand_ins(runs: Sequence[Evaluation]) -> Iterator[dict[str, Cell]]:
    setting = {e: e.settings["qa.setting"] for e in runs}
    zero_shot = [e for e in runs if setting[e] not in ("sm_nl", *STAND_IN_SETTINGS)]
    baseline = max(zero_shot, key=lambda e: e.scores["em"], default=None)
    supervised = next((e for e in runs if setting[e] == "sm_nl"), None)

    def minus(e: Evaluation, name: str, other: Evaluation | None) -> dict[str, Number]:
        found = compare.paired("qa", e.rows(), other.rows()) if other and other is not e else {}
        return {f"{k.upper()} minus {name}": _tested(found[k]) for k in ("em", "f1") if found}

    ahead = {e: minus(e, "baseline", baseline) for e in runs}
    gap = ahead[supervised].get("EM minus baseline") if supervised else None
    for e in sorted(runs, key=_rung):
        row: dict[str, Cell] = {"Setting": SETTINGS[setting[e]] + " (baseline)" * (e is baseline)}
        row |= {"Model": e.name(), "Updates": e.settings["train.steps"] or None}
        row |= numbers(e.scores, {"EM": "em", "F1": "f1"})
        row |= ahead[e] | minus(e, "SM-NL", supervised)
        if setting[e] in STAND_IN_SETTINGS and gap and (gap.low or 0) > 0:
            row["Gap closed, %"] = Number(100 * ahead[e]["EM minus baseline"].value / gap.value)
        yield row


def _one_a_seed(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Neither a copy of a run, nor a run scored again under another seed, is a new sample."""
    return list({e.settings["trained.seed"]: e for e in evaluations if e.step}.values())


def _spread(runs: Sequence[Evaluation]) -> dict[str, Cell]:
    found = compare.over_seeds([e.scores for e in runs])
    row: dict[str, Cell] = {"Model": runs[0].name(without="seed"), "Seeds": len(runs)}
    columns = {title: key for title, key in HEADLINE[runs[0].kind].items() if key in found}
    return row | {t: Number(found[k]["mean"], std=found[k]["std"]) for t, k in columns.items()}
