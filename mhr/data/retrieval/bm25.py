"""Lucene's BM25 over memory-mapped shards.

A shard stores raw counts, and the corpus's statistics are summed over shards at search time, so
scores equal those of one large index. Terms are 64-bit hashes, so no vocabulary is held in memory.
The tests compare scores with bm25s, which is not used here: it has no shards, and importing it
starts JAX's backend, which must not happen before the hosts of a job have connected.
"""

import collections
import functools
import hashlib
import itertools
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import Stemmer

from mhr.data import text
from mhr.data.records import Paragraph
from mhr.data.retrieval import store

K1, B = 0.9, 0.4  # Anserini's defaults.
STOP_WORDS = frozenset(  # Lucene's, and what is left of a possessive.
    "a an and are as at be but by for if in into is it no not of on or s such that the their then "  # noqa: SIM905
    "there these they this to was will with".split()
)
_ACCENT = re.compile("[\u0300-\u036f]")


def scores(
    questions: Sequence[str], passages: store.Passages, folder: Path
) -> Iterator[Iterator[np.ndarray]]:
    """For each shard, and then each question, the scores of the shard's passages."""
    shards = store.build_shards(folder, passages, _postings)
    terms, term_of, question_of = _analyze(questions)
    bounds = np.searchsorted(question_of, np.arange(len(questions) + 1))
    asked = [term_of[start:end].tolist() for start, end in itertools.pairwise(bounds)]

    frequency, total_length = np.zeros(len(terms), np.int64), 0
    for shard in shards:
        starts, ends = _find(shard, terms)
        frequency += ends - starts
        total_length += int(store.load_array(shard, "lengths").sum())
    idf = np.log1p((len(passages) - frequency + 0.5) / (frequency + 0.5))
    for shard in shards:
        yield _shard_scores(shard, asked, terms, idf, max(total_length, 1) / len(passages))


def _shard_scores(
    shard: Path, asked: list[list[int]], terms: np.ndarray, idf: np.ndarray, mean_length: float
) -> Iterator[np.ndarray]:
    starts, ends = _find(shard, terms)
    numbers, counts, lengths = (
        store.load_array(shard, n) for n in ("numbers", "counts", "lengths")
    )
    damping = K1 * (1 - B + B * lengths / mean_length)

    @functools.cache
    def weigh(term: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(starts[term], ends[term])
        holders, count = numbers[span].astype(np.intp), counts[span]
        return holders, (idf[term] * count / (count + damping[holders])).astype(np.float32)

    for question in asked:
        row = np.zeros(len(lengths), np.float32)
        for term in question:
            np.add.at(row, *weigh(term))
        yield row


def _find(shard: Path, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each term's postings start and end; a term that the shard lacks has none."""
    known, offsets = store.load_array(shard, "terms"), store.load_array(shard, "offsets")
    return offsets[known.searchsorted(terms, "left")], offsets[known.searchsorted(terms, "right")]


def _postings(passages: list[Paragraph]) -> dict[str, np.ndarray]:
    """An inverted index: term by term, the passages that hold it and how often."""
    terms, term_of, passage_of = _analyze(f"{p.title} {p.text}" for p in passages)
    pairs, counts = np.unique(term_of * len(passages) + passage_of, return_counts=True)
    return {
        "terms": terms,
        "offsets": pairs.searchsorted(np.arange(len(terms) + 1) * len(passages)),
        "numbers": _narrow(pairs % len(passages)),
        "counts": _narrow(counts),
        "lengths": _narrow(np.bincount(passage_of, minlength=len(passages))),
    }


def _analyze(texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct terms, sorted; and for each word but stop words, its term's and text's index."""
    vocabulary: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    word_of, lengths = array("i"), []
    for item in texts:
        kept = [vocabulary[word] for word in text.words(item) if word not in STOP_WORDS]
        word_of.extend(kept)
        lengths.append(len(kept))
    plain = [_ACCENT.sub("", unicodedata.normalize("NFD", word)) for word in vocabulary]
    stems = Stemmer.Stemmer("english", 0).stemWords(plain)
    hashes = b"".join(hashlib.blake2b(stem.encode(), digest_size=8).digest() for stem in stems)
    terms, term_of_word = np.unique(np.frombuffer(hashes, "<u8"), return_inverse=True)
    text_of = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return terms, term_of_word[np.frombuffer(word_of, np.intc)], text_of


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
