"""Which paragraphs a model may see: the choices of `data.context`.

Every shuffle here is seeded by the record's id alone, so that runs with different training seeds
are scored on the same inputs.
"""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ml_collections import ConfigDict

from mhr.configs.base import CONTEXTS, RETRIEVING
from mhr.data import retrieval
from mhr.data.documents import split_paragraph
from mhr.data.records import Paragraph, Record, SentenceId
from mhr.data.text import paragraph_holds
from mhr.errors import UserError

_FROM_LABELS = {
    "sentences": "gold sentences",
    "paragraphs": "gold paragraphs",
    "pseudo_gold": "passages chosen by the gold answers",
}

_log = logging.getLogger(__name__)


def resolve_context(config: ConfigDict, records: Sequence[Record]) -> str:
    """`data.context`, or the name of the default for these records, which never retrieves.

    By default each record gets its gold paragraphs if it marks any, and else all that it has.
    """
    if config.data.context:
        return _known(config.data.context)
    with_text = [record for record in records if record.paragraphs]
    if not with_text:
        return "none"
    if config.data.rules == 1:  # One record without supporting facts gave all of them "all".
        return "paragraphs" if all(record.supporting for record in with_text) else "all"
    return "paragraphs" if any(record.gold for record in with_text) else "all"


def apply_context(records: Sequence[Record], context: str, config: ConfigDict) -> list[Record]:
    """The records with only the paragraphs that the model may see, and indexes that follow."""
    if _known(context) == "none" or not records:
        return [_keep(record, ()) for record in records]
    if context in RETRIEVING:
        _need_passages(records, context, config.retrieval)
        retrieve = _pseudo_gold if context == "pseudo_gold" else _retrieved
        return retrieve(records, config)
    if not any(record.paragraphs for record in records):
        raise UserError(
            f"data.context={context} needs paragraphs, and these records have none. Use "
            "data.context=none, or pseudo_gold or retrieved with retrieval.corpus."
        )
    if context == "all":
        count = config.nene.distractors
        return list(records) if count < 0 else _with_distractors(records, count)
    if context == "paragraphs" and not config.data.context and any(r.gold for r in records):
        return _gold_where_marked(records)
    kept = [_keep(record, _gold(record, f"data.context={context}")) for record in records]
    return [_gold_sentences(record) for record in kept] if context == "sentences" else kept


def with_more_passages(
    records: Sequence[Record], evidence: Sequence[Iterable[SentenceId]], config: ConfigDict
) -> list[Record]:
    """The records with the passages of a further hop.

    Each paragraph that holds some of a record's `evidence` makes a query, which adds its best
    `retrieval.passages` that the record does not yet have.
    """
    pairs = zip(records, evidence, strict=True)
    asked = [list(_next_hop_queries(*pair, config.retrieval)) for pair in pairs]
    held = max((len(record.paragraphs) for record in records), default=0)
    best = _best_passages(itertools.chain.from_iterable(asked), config, extra=held)
    result = []
    for record, queries in zip(records, asked, strict=True):
        paragraphs, known = dict.fromkeys(record.paragraphs), set(record.paragraphs)
        for query in queries:
            new = (passage for passage in best[query] if passage not in known)
            paragraphs |= dict.fromkeys(itertools.islice(new, config.retrieval.passages))
        result.append(replace(record, paragraphs=tuple(paragraphs)))
    return result


def gold_context(context: str) -> str:
    """What a context gives away of the labels, in words, or "" if it gives nothing away."""
    return _FROM_LABELS.get(context, "")


def covered(record: Record) -> bool:
    """Whether each hop's evidence holds one of that hop's answers.

    A hop that names no evidence, like a record without hops, is judged on all the paragraphs.
    """
    needs = [(hop.evidence, hop.answers) for hop in record.hops] or [((), record.answers)]
    everything = range(len(record.paragraphs))
    return all(
        any(paragraph_holds(record.paragraphs[i], answers) for i in evidence or everything)
        for evidence, answers in needs
    )


def _known(context: str) -> str:
    if context not in CONTEXTS:
        raise UserError(f"data.context is {context!r}; it must be one of {', '.join(CONTEXTS)}.")
    return context


def _keep(record: Record, order: Sequence[int]) -> Record:
    """The record with just these paragraphs, in this order."""
    new = {old: index for index, old in enumerate(order)}
    place = record.answer_place
    return replace(
        record,
        paragraphs=tuple(record.paragraphs[i] for i in order),
        supporting=tuple(sorted((new[p], s) for p, s in record.supporting if p in new)),
        answer_place=(new[place[0]], *place[1:]) if place and place[0] in new else None,
        hops=tuple(
            replace(hop, evidence=tuple(new[p] for p in hop.evidence if p in new))
            for hop in record.hops
        ),
    )


def _gold(record: Record, needed_by: str) -> list[int]:
    gold = record.gold
    if record.paragraphs and not gold:
        raise UserError(
            f"{needed_by} needs supporting facts, and record {record.id} has none. "
            "data.context=all takes the paragraphs as they are."
        )
    return gold


def _gold_where_marked(records: Sequence[Record]) -> list[Record]:
    if unmarked := sum(bool(record.paragraphs) and not record.gold for record in records):
        _log.info("%d records mark no gold paragraph, and keep all of theirs", unmarked)
    return [_keep(record, gold) if (gold := record.gold) else record for record in records]


def _gold_sentences(record: Record) -> Record:
    """Blanks the other sentences. A gold paragraph with no marked sentence stays whole."""
    marked = set(record.supporting)
    paragraphs = list(record.paragraphs)
    for p in {p for p, _ in marked}:
        sentences = enumerate(paragraphs[p].sentences)
        kept = tuple(sentence if (p, s) in marked else "" for s, sentence in sentences)
        paragraphs[p] = replace(paragraphs[p], sentences=kept)
    place = record.answer_place
    if place and not paragraphs[place[0]].sentences[place[1]]:
        place = None
    return replace(record, paragraphs=tuple(paragraphs), answer_place=place)


def _with_distractors(records: Sequence[Record], count: int) -> list[Record]:
    """Gold paragraphs among exactly `count` others. A larger count only adds to a smaller one's."""
    pool = list({_topic(p): p for record in records for p in record.paragraphs}.values())
    result = []
    for record in records:
        if not record.paragraphs:
            result.append(record)
            continue
        rng = random.Random(record.id)
        gold = _gold(record, "nene.distractors")
        others = [i for i in range(len(record.paragraphs)) if i not in gold]
        rng.shuffle(others)
        order = gold + others[:count]
        borrowed = _borrow(record, _shuffled(pool, rng), count - len(others))
        if len(others) + len(borrowed) < count:
            raise UserError(
                f"nene.distractors is {count}, but these {len(records)} records can give record "
                f"{record.id} only {len(others) + len(borrowed)}. "
                "Use more records or a lower count."
            )
        order += range(len(record.paragraphs), len(record.paragraphs) + len(borrowed))
        rng.shuffle(order)
        result.append(_keep(replace(record, paragraphs=record.paragraphs + borrowed), order))
    return result


def _topic(paragraph: Paragraph) -> str:
    return paragraph.title or paragraph.text


def _borrow(record: Record, others: Iterable[Paragraph], count: int) -> tuple[Paragraph, ...]:
    """Up to `count` paragraphs on topics that the record lacks, so none repeats a gold one."""
    topics = {_topic(p) for p in record.paragraphs}
    fresh = (p for p in others if _topic(p) not in topics)
    return tuple(p for _, p in zip(range(count), fresh, strict=False))


def _shuffled(pool: Sequence[Paragraph], rng: random.Random) -> Iterator[Paragraph]:
    """A lazy Fisher-Yates shuffle: taking k items costs k steps, whatever the pool's size."""
    moved: dict[int, int] = {}
    for i in range(len(pool)):
        j = rng.randrange(i, len(pool))
        yield pool[moved.get(j, j)]
        moved[j] = moved.get(i, i)


def _need_passages(records: Sequence[Record], context: str, settings: ConfigDict) -> None:
    if not (settings.corpus or settings.results):
        advice = (
            " These records have paragraphs of their own: data.context=paragraphs or all uses them."
        )
        raise UserError(
            f"data.context={context} needs passages: set retrieval.corpus or retrieval.results."
            + (advice if any(record.paragraphs for record in records) else "")
        )
    for record in records:
        if not record.question:
            raise UserError(f"data.context={context} needs questions; record {record.id} has none.")


def _retrieved(records: Sequence[Record], config: ConfigDict) -> list[Record]:
    """The best passages for the question alone. Its hops see the same ones."""
    best = _best_passages((record.question for record in records), config)
    return [replace(_keep(r, ()), paragraphs=tuple(best[r.question])) for r in records]


def _best_passages(
    queries: Iterable[str], config: ConfigDict, extra: int = 0
) -> dict[str, list[Paragraph]]:
    """Under `qa.evidence` they are split into sentences, and have their sources."""
    data, as_evidence = config.data, config.qa.evidence
    best = retrieval.best_passages(queries, config.retrieval, data.encoding, extra, as_evidence)
    if not as_evidence:
        return best
    return {
        query: [split_paragraph(p.title, p.text, p.source, data.language) for p in passages]
        for query, passages in best.items()
    }


def _next_hop_queries(
    record: Record, evidence: Iterable[SentenceId], settings: ConfigDict
) -> Iterator[str]:
    for p, selected in itertools.groupby(sorted(evidence), lambda sentence: sentence[0]):
        paragraph = record.paragraphs[p]
        found = Paragraph(paragraph.title, tuple(paragraph.sentences[s] for _, s in selected))
        yield retrieval.next_hop_query(record.question, found, settings)


def _pseudo_gold(records: Sequence[Record], config: ConfigDict) -> list[Record]:
    """Jiang et al.'s oracle book: each hop's pair of passages in random order, hop after hop."""
    asked = [retrieval.hop_queries(record) for record in records]
    for record, queries in zip(records, asked, strict=True):
        if not all(answers for _, answers in queries):
            raise UserError(
                f"data.context=pseudo_gold chooses passages by the answers, and record {record.id} "
                "lacks some. data.context=retrieved needs none."
            )
    every_query = itertools.chain.from_iterable(asked)
    pairs = retrieval.passage_pairs(every_query, config.retrieval, config.data.encoding)
    result = []
    for record, queries in zip(records, asked, strict=True):
        rng = random.Random(record.id)
        paragraphs: list[Paragraph] = []
        evidence = []
        for query in queries:
            chosen = pairs[query]
            evidence.append(tuple(range(len(paragraphs), len(paragraphs) + len(chosen))))
            paragraphs += rng.sample(chosen, len(chosen))
        hops = tuple(replace(hop, evidence=evidence[i]) for i, hop in enumerate(record.hops))
        result.append(replace(_keep(record, ()), paragraphs=tuple(paragraphs), hops=hops))
    return result
