"""The tables of Jiang et al. (2022) and of NENE (Kim et al.), with their figures among ours."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mhr.evaluation.report.cases import qa_lines
from mhr.evaluation.report.inputs import SEEDS, Evaluation, group
from mhr.evaluation.report.published import PUBLISHED
from mhr.evaluation.report.table import Cell, Table, numbers

Entry = tuple[str, Evaluation, str | None, Mapping[str, Any]]
"""A row's place in the table, its evaluation, which questions it is over, and their scores."""

SETTINGS = {"default": "Default", "s_nl": "S-NL", "concat": "S-NL+Concat"}
SETTINGS |= {"sm_sparql": "SM-SPARQL", "combo": "Combo"}
SETTINGS |= {"sparql_nl": "S-NL+Verbalized (generated)", "sparql_swap": "Combo+Swapped (generated)"}
SETTINGS |= {"synthesized": "Synthesized (generated)", "sm_nl": "SM-NL"}
ORDER_LOSSES = {"none": "Anchor", "positive": "with positive"}
ORDER_LOSSES |= {"easy": "and easy negative", "hard": "and hard negative"}

_HOPS = {"Hop1": "hop1_em", "Hop2": "hop2_em", "Multi-hop": "em"}
_HOPS |= {"Hop3": "hop3_em", "Hop4": "hop4_em"}
_METEORS = {"METEOR as published": "", "METEOR 1.5": "meteor", "NLTK's METEOR": "meteor_nltk"}
_CASE_CHARACTERS = 300
_CAVEAT = (
    "Published figures come from the paper's own models and split. They are not comparable with "
    "results at another scale, on another split or on generated data."
)


def jiang(evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    main = featured(evaluations)
    yield _table(
        "jiang-table2",
        "Jiang et al., Table 2: exact match by type",
        "UnifiedQA is closed-book and RAG oracle-book, on ComplexWebQuestions.",
        ("Type", _HOPS),
        _by_type(main),
    )
    yield _table(
        "jiang-table3",
        "Jiang et al., Table 3: transfer to another dataset",
        "Exact match.",
        ("Transfer", _HOPS),
        [(_transfer(e), e, None, e.scores) for e in evaluations if _transfer(e)],
    )
    yield Table(
        "jiang-table4",
        "Jiang et al., Table 4: example cases",
        "The first case of each bucket, right and wrong. Hops 01 is a wrong first hop and a right "
        f"second one. Text is cut at {_CASE_CHARACTERS} characters.",
        [row for e, *_ in group(main, lambda e: e.apart_from(*SEEDS)) for row in _cases(e)],
    )
    chain = {"Chain Hop1": "hop1_em", "Chain Hop2": "chain_em"}
    chain |= {"Prompt Hop1": "intermediate_em", "Prompt Hop2": "em"}
    chain |= {"Consistent Hop1": "intermediate_consistency", "Consistent Hop2": "chain_consistency"}
    yield _table(
        "jiang-table5",
        "Jiang et al., Table 5: the chain of hops against the multi-hop prompts",
        "Exact match and consistency. Prompt Hop1 needs a model trained with qa.prompts.",
        ("Type", chain),
        _by_type([e for e in evaluations if "intermediate_em" in e.scores] or main),
    )
    yield _table(
        "jiang-table6",
        "Jiang et al., Table 6: the settings",
        "Exact match. Covered questions have all their pseudo-gold passages, and unseen ones a set "
        "of answers that is not in training. RAG's figures seem to be of covered questions. "
        "The settings marked as generated are not the paper's: programs wrote their multi-hop "
        "training questions.",
        ("Setting", _HOPS | {"Coverage": "coverage"}),
        [
            (SETTINGS[e.settings.get("qa.setting", "default")], e, subset, scores)
            for e in evaluations
            for subset, scores in {"all": e.scores, **e.scores["subsets"]}.items()
        ],
    )
    shares = {
        "Right in bucket": "conditional",
        "Right, of all": "correct",
        "Wrong, of all": "wrong",
    }
    yield _table(
        "jiang-buckets",
        "Jiang et al., Figure 2 in numbers: multi-hop answers by which hops were right",
        "P(s = 1 | s1 s2), P(s = 1, s1 s2) and P(s = 0, s1 s2), in percent.",
        ("Bucket", shares),
        [(f"hops {code}", e, None, b) for e in main for code, b in e.scores["buckets"].items()],
        order=sorted,
    )


def nene(evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    bleu = {f"BLEU-{n}": f"bleu{n}" for n in range(1, 5)}
    rest = {"ROUGE-L": "rouge_l"} | _METEORS
    subsets = [
        (e, subset, scores)
        for e in evaluations
        for subset, scores in [("all", e.scores), ("bridge", e.scores["by_type"].get("bridge"))]
        if scores
    ]
    yield _table(
        "nene-table1",
        "NENE, Table 1: question generation",
        "The generator is given the gold sentences, or the ranker's choice from the full context. "
        "MulQG was scored on bridge questions only. The paper does not say which METEOR it uses.",
        ("Sentences", bleu | rest),
        [("gold", e, name, _oracle(s)) for e, name, s in subsets if "oracle_bleu4" in s]
        + [("full context", *subset) for subset in subsets],
    )
    tuned = [e for e in evaluations if e.step]
    yield _table(
        "nene-table2",
        "NENE, Table 2: ablation of the generator",
        "The rows add nene.documents, then the order loss. The paper prints its BLEU-4, 19.01, as "
        "the last METEOR; this is the one in its Table 1.",
        ("Input", {"BLEU-1": "bleu1"} | rest),
        [(_generator_input(e.settings), e, None, e.scores) for e in tuned],
    )
    yield _table(
        "nene-table3",
        "NENE, Table 3: ablation of the ranker",
        "The rows are nene.order_loss: none, positive, easy and hard.",
        ("Order loss", {"F1": "ranker_f1", "EM": "ranker_em"}),
        [(ORDER_LOSSES[e.settings["nene.order_loss"]], e, None, e.scores) for e in tuned],
    )


def featured(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The paper probes SM-NL on its own dataset. Without such a model, any with hops will do."""
    probed = [e for e in evaluations if e.scores["buckets"]]
    normal = [e for e in probed if e.settings.get("qa.setting") == "sm_nl" and not _transfer(e)]
    return normal or probed


def _table(
    slug: str,
    title: str,
    note: str,
    columns: tuple[str, dict[str, str]],
    entries: Iterable[Entry],
    order: Callable[[Iterable[str]], list[str]] = list,
) -> Table:
    """`columns` names the place, then the scores, which begin in the order of `PUBLISHED`."""
    heading, keys = columns
    rows: list[dict[str, Cell]] = [
        {heading: place, "Model": e.name(), "Questions": subset, "Count": scores["count"]}
        | numbers(scores, keys)
        for place, e, subset, scores in entries
    ]
    places = order([place for place, *_ in PUBLISHED[slug]] + [str(row[heading]) for row in rows])
    for place, model, *values in PUBLISHED[slug] if rows else ():
        figures = numbers(dict(zip(keys.values(), values, strict=False)), keys)
        own = {heading: place, "Model": f"Published: {model}"}
        rows.append(dict.fromkeys(rows[0]) | own | figures)
    rows.sort(key=lambda row: places.index(str(row[heading])))
    return Table(slug, title, f"{note} {_CAVEAT}", rows)


def _by_type(evaluations: Iterable[Evaluation]) -> Iterator[Entry]:
    for e in evaluations:
        for kind, scores in [("overall", e.scores), *e.scores["by_type"].items()]:
            yield kind, e, None, scores


def _transfer(evaluation: Evaluation) -> str:
    """Names the two datasets, if they differ in more than the name of a split."""
    specs = [evaluation.settings.get(key) for key in ("data.train", "data.eval")]
    split = r"(?i)[^a-z0-9/]*(?<![a-z])(train|dev|valid|test|eval)[^/]*"
    if not specs[0] or len({re.sub(split, "", str(spec)) for spec in specs}) == 1:
        return ""
    return " to ".join("/".join(str(spec).split("/")[-2:]) for spec in specs)


def _cases(evaluation: Evaluation) -> Iterator[dict[str, Cell]]:
    rows = {row["id"]: row for row in evaluation.rows()}
    for code, bucket in evaluation.scores["buckets"].items():
        for row in (rows[ids[0]] for ids in bucket["examples"].values() if ids):
            case = {"Model": evaluation.name(), "Bucket": f"hops {code}", "Type": row["type"]}
            for line in qa_lines(row):
                cut = {k: v[:_CASE_CHARACTERS] for k, v in line.items()}
                yield case | cut
                case = dict.fromkeys(case, "")


def _oracle(scores: Mapping[str, Any]) -> dict[str, Any]:
    def own(values: Mapping[str, Any]) -> dict[str, Any]:
        return {k.removeprefix("oracle_"): v for k, v in values.items() if k.startswith("oracle_")}

    return own(scores) | {"count": scores["count"], "intervals": own(scores["intervals"])}


def _generator_input(settings: Mapping[str, Any]) -> str:
    ordered = settings["nene.order_loss"] != "none"
    if settings["nene.documents"]:
        return "and order-agnostic" if ordered else "with non-essential"
    return "Ranker, order-agnostic" if ordered else "Ranker"
