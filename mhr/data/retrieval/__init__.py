"""Passages for questions: from a corpus by BM25 or a dense encoder, or from ready-made results.

`settings` is the config's `retrieval` section throughout, and `encoding` is `data.encoding`.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from mhr.data import files, paths
from mhr.data.records import Answer, Paragraph, Record
from mhr.data.retrieval import corpus, results, store
from mhr.data.text import paragraph_holds, words
from mhr.errors import UserError

Query = tuple[str, tuple[Answer, ...]]
"""A question and its answers."""


def best_passages(
    questions: Iterable[str],
    settings: ConfigDict,
    encoding: str = "utf-8",
    extra: int = 0,
    with_sources: bool = False,
) -> dict[str, list[Paragraph]]:
    """Each question's top `retrieval.passages` and so many `extra`, best first."""
    ranking = rank(questions, "passages", settings, encoding, extra)
    sources = ranking.sources() if with_sources and ranking.sources else None

    def passage(number: int) -> Paragraph:
        found = ranking.passages[number]
        return replace(found, source=sources[number].title) if sources else found

    return {question: list(map(passage, numbers)) for question, numbers in ranking.numbers.items()}


def passage_pairs(
    queries: Iterable[Query], settings: ConfigDict, encoding: str = "utf-8"
) -> dict[Query, list[Paragraph]]:
    """Of each query's top `retrieval.depth`, the first with an answer and the first without.

    The choice is kept on disk, since making it reads up to `depth` scattered passages a query.
    """
    distinct = sorted(set(queries), key=ascii)
    ranking = rank((question for question, _ in distinct), "depth", settings, encoding)

    def write(out: Path) -> None:
        pairs = [_pair(ranking, *query) for query in distinct]
        (out / "pairs.json").write_text(json.dumps(pairs))

    name = f"pairs-{store.digest(ascii(distinct), settings.depth)}"
    pairs = json.loads((store.build_once(ranking.folder / name, write) / "pairs.json").read_bytes())
    return {q: [ranking.passages[n] for n in pair] for q, pair in zip(distinct, pairs, strict=True)}


def hop_queries(record: Record) -> list[Query]:
    """Each hop's query, with gold bridges spelt out. A record without hops has one query."""
    queries = [(record.hop_question(i), hop.answers) for i, hop in enumerate(record.hops)]
    return queries or [(record.question, record.answers)]


def next_hop_query(question: str, evidence: Paragraph, settings: ConfigDict) -> str:
    """What to search for, once a question's first hop has found this evidence.

    For BM25 it is the question's words that the evidence lacks, and the names that the evidence
    adds. Words that both have would find the first hop's topic again.
    """
    if settings.encoder:
        return f"{question} {evidence.text}"
    asked, found = words(question), set(words(f"{evidence.title} {evidence.text}"))
    names = words(" ".join(word for word in evidence.text.split() if not word.islower()))
    added = (word for word in dict.fromkeys(names) if word not in asked)
    return " ".join([*(word for word in asked if word not in found), *added]) or question


def export_queries(records: Iterable[Record], path: files.PathLike) -> int:
    """Writes each question and hop question once, for DPR's `JsonlQASrc`. Returns how many."""
    accepted: dict[str, dict[str, None]] = {}
    for record in records:
        for question, answers in [(record.question, record.answers), *hop_queries(record)]:
            names = (name for answer in answers for name in (answer.text, *answer.aliases))
            accepted.setdefault(question, {}).update(dict.fromkeys(names))
    files.write_jsonl(path, ({"question": q, "answers": list(a)} for q, a in accepted.items()))
    return len(accepted)


def rank(
    questions: Iterable[str],
    count_key: str,
    settings: ConfigDict,
    encoding: str = "utf-8",
    extra: int = 0,
) -> store.Ranking:
    """Each question's best passages: as many as `retrieval.<count_key>` says, and `extra`."""
    count = settings[count_key]
    if count < 1:
        raise UserError(f"retrieval.{count_key} must be at least 1, not {count}.")
    if settings.results and (settings.corpus or settings.encoder):
        raise UserError(
            "retrieval.results takes the place of retrieval.corpus and retrieval.encoder. "
            "Set one or the other."
        )
    distinct, count = sorted(set(questions)), count + extra
    try:
        if settings.results:
            shards = paths.data_files(settings.results)
            folder = store.index_folder(settings.results, shards, settings.index)
        else:
            passages = corpus.Corpus(settings.corpus, settings.index, encoding)
    except UserError as error:
        raise UserError(
            f"retrieval.{'results' if settings.results else 'corpus'}: {error}"
        ) from None
    if settings.results:
        return results.look_up(distinct, count, settings.results, folder)
    return corpus.search(distinct, count, passages, settings.encoder)


def _pair(ranking: store.Ranking, question: str, answers: Sequence[Answer]) -> list[int]:
    """If all passages are of one kind, the first two: a context's length must not betray that."""
    seen: dict[bool, list[int]] = {True: [], False: []}
    for number in map(int, ranking.numbers[question]):
        seen[paragraph_holds(ranking.passages[number], answers)].append(number)
        if seen[True] and seen[False]:
            return [seen[True][0], seen[False][0]]
    return (seen[True] or seen[False])[:2]
