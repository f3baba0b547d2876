"""Exact search of a corpus, one shard at a time."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from etils import epath

from mhr.data import documents, files, paths
from mhr.data.records import Paragraph
from mhr.data.retrieval import bm25, dense, store
from mhr.errors import UserError

_ABOUT_A_FOLDER = ("README", "LICENSE")

_log = logging.getLogger(__name__)


class Corpus:
    """A file, a glob or a folder of passages, or a folder of documents."""

    def __init__(self, path: str, index: str, encoding: str) -> None:
        """`index` is `retrieval.index`, and `encoding` is that of documents."""
        self._path, self._encoding = path, encoding
        place = epath.Path(path).expanduser()
        found = list(documents.document_files(place)) if place.is_dir() else []
        self._documents = place if found and not paths.shards(path) else None
        if self._documents:
            self.folder = store.index_folder(path, found, index, encoding, *map(os.fspath, found))
        else:
            self.folder = store.index_folder(path, paths.data_files(path), index)
            if unread := [file for file in found if file.stem.upper() not in _ABOUT_A_FOLDER]:
                _log.warning(
                    "%s holds files of passages, so its %d documents, such as %s, are not searched",
                    *(path, len(unread), unread[0].name),
                )

    def passages(self) -> store.Passages:
        """The titles and the texts."""
        return self._stored("passages", lambda passage: (passage.title, passage.text))

    def sources(self) -> store.Passages:
        """Where each passage is, as its title. Few jobs need these, so they are stored apart."""
        return self._stored("sources", lambda passage: (passage.source, ""))

    def _stored(self, name: str, parts: Callable[[Paragraph], tuple[str, str]]) -> store.Passages:
        def write(out: Path) -> None:
            store.Passages.write(out, map(parts, self._read()))
            if not store.Passages(out):
                raise UserError(f"retrieval.corpus: {self._path} holds no passages.")

        return store.Passages(store.build_once(self.folder / name, write))

    def _read(self) -> Iterator[Paragraph]:
        if self._documents:
            for paragraph in documents.read_documents(self._documents, self._encoding, ""):
                for run in documents.short_runs(paragraph.sentences):
                    yield replace(paragraph, sentences=run)
            return
        for shard in paths.data_files(self._path):
            for position, row in files.read_rows(shard, columns=store.TEXT_NAMES):
                title, text = store.title_and_text(row, f"{shard}, {position}")
                if text:
                    yield Paragraph(title, (text,), f"{shard.name}, {position}")


def search(questions: Sequence[str], count: int, corpus: Corpus, encoder: str) -> store.Ranking:
    """Each question's best passages. The index and the result are kept in the corpus's folder."""
    passages, folder = corpus.passages(), corpus.folder
    index = folder / (f"dense-{dense.fingerprint(encoder)}" if encoder else "bm25")

    def write(out: Path) -> None:
        if encoder:
            shards = dense.scores(questions, passages, index, encoder)
        else:
            shards = bm25.scores(questions, passages, index)
        numbers, _ = top_k(shards, len(questions), min(count, len(passages)))
        store.save_arrays(out, {"numbers": numbers})

    done = store.build_once(index / f"search-{store.digest(questions, count)}", write)
    numbers = store.load_array(done, "numbers")
    return store.Ranking(
        passages, dict(zip(questions, numbers, strict=True)), index, corpus.sources
    )


def top_k(
    shards: Iterable[Iterable[np.ndarray]], questions: int, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Passage numbers and scores, [questions, k], from each shard's scores for each question.

    The earlier passage wins a tie, so the result does not depend on where shards end.
    """
    numbers = np.zeros((questions, k), np.uint32)
    best = np.full((questions, k), -np.inf, np.float32)
    for start, rows in zip(itertools.count(0, store.SHARD_SIZE), shards):
        for i, scores in enumerate(rows):
            floor = best[i, -1]
            if floor == -np.inf and len(scores) > k:
                floor = np.nextafter(np.partition(scores, -k)[-k], floor)
            better = np.flatnonzero(scores > floor)
            merged = np.concatenate([best[i], scores[better]])
            order = np.argsort(-merged, kind="stable")[:k]
            best[i], numbers[i] = merged[order], np.concatenate([numbers[i], start + better])[order]
    return numbers, best
