"""Unlabelled paragraphs from any source, without those that an evaluation rests on."""

import hashlib
import html
import itertools
import json
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from etils import epath
from ml_collections import ConfigDict

from mhr.data import fields, files
from mhr.data.documents import (
    MAX_CHARACTERS,
    TEXT_SUFFIXES,
    read_documents,
    short_runs,
    split_paragraph,
)
from mhr.data.paths import is_path
from mhr.data.readers.columns import FIELD_NAMES
from mhr.data.readers.layouts import PLAIN, layout_of
from mhr.data.records import Paragraph, Record
from mhr.data.retrieval import store
from mhr.data.sources import load_records
from mhr.data.text import words
from mhr.errors import UserError

Found = Iterator[tuple[str, Paragraph]]
"""Each paragraph with where it is, such as "wiki.tsv, line 3"."""

_log = logging.getLogger(__name__)


class Excluded:
    """The records of evaluation sets, and their gold paragraphs by title and by text."""

    def __init__(self, sources: Iterable[files.PathLike], config: ConfigDict) -> None:
        self.records: list[Record] = []
        titles, self._texts = set(), set()
        for source in (os.fspath(source) for source in sources):
            records = load_records(source, config, "eval", required=())
            if not any(record.question or record.paragraphs for record in records):
                raise UserError(f"--exclude: {source} has no questions and no paragraphs")
            if not any(record.paragraphs for record in records):
                _log.warning("%s has no paragraphs, so only its questions are excluded", source)
            self.records += records
            for paragraph in itertools.chain.from_iterable(map(_gold, records)):
                titles.add(paragraph.title)
                self._texts.add(_digest(paragraph.text))
            if is_path(source):
                titles.update(_cited_titles(source, config.data.encoding))
        self._titles = set(map(_title_key, titles)) - {""}

    def __contains__(self, paragraph: Paragraph) -> bool:
        return _title_key(paragraph.title) in self._titles or _digest(paragraph.text) in self._texts


class Documents:
    """A source's distinct paragraphs by number. Their text stays in a memory-mapped file."""

    def __init__(self, source: files.PathLike, config: ConfigDict, excluded: Excluded) -> None:
        self.left_out = Counter[str]()
        self.by_title: dict[str, list[int]] = {}
        self._content = hashlib.sha256()
        with tempfile.TemporaryDirectory() as folder:  # The map outlives the file's name.
            found = self._usable(_read(os.fspath(source), config), excluded)
            store.Passages.write(Path(folder), self._stored(found))
            self._passages = store.Passages(Path(folder))
        if not len(self):
            why = f"; left out: {dict(self.left_out)}" if self.left_out else ""
            raise UserError(f"{source} has no usable paragraphs{why}")

    def __len__(self) -> int:
        return len(self._passages)

    def __getitem__(self, number: int) -> Paragraph:
        stored = self._passages[number]
        return Paragraph(stored.title, tuple(json.loads(stored.text)[1]))

    def origin(self, number: int) -> str:
        return json.loads(self._passages[number].text)[0]

    @property
    def fingerprint(self) -> str:
        return self._content.hexdigest()[:16]

    def _usable(self, found: Found, excluded: Excluded) -> Found:
        seen = set()
        for where, paragraph in found:
            if not paragraph.text or (key := _digest(paragraph.title + paragraph.text)) in seen:
                continue
            seen.add(key)
            if paragraph in excluded:
                self.left_out["excluded"] += 1
                continue
            for sentences in self._runs(paragraph):
                yield where, Paragraph(paragraph.title, sentences)

    def _runs(self, paragraph: Paragraph) -> Iterator[tuple[str, ...]]:
        sentences = list(filter(None, map(_one_line, paragraph.sentences)))
        if overlong := sum(len(sentence) > MAX_CHARACTERS for sentence in sentences):
            self.left_out["overlong_sentences"] += overlong
        return short_runs(sentence for sentence in sentences if len(sentence) <= MAX_CHARACTERS)

    def _stored(self, found: Found) -> Iterator[tuple[str, str]]:
        for number, (where, paragraph) in enumerate(found):
            title = paragraph.title.encode(errors="replace").decode()  # As it will be read back.
            self.by_title.setdefault(title, []).append(number)
            self._content.update(ascii((where, paragraph)).encode())
            yield title, json.dumps([where, paragraph.sentences], ensure_ascii=False)


def _read(source: str, config: ConfigDict) -> Found:
    if not is_path(source):
        return _of_dataset(source, source, config)
    path = epath.Path(source)
    if path.is_dir():
        paragraphs = read_documents(path, config.data.encoding, config.data.language)
        return ((paragraph.source, paragraph) for paragraph in paragraphs)
    if path.suffix.lower() in TEXT_SUFFIXES:
        raise UserError(f"{source} is one document, and links need several: give its folder")
    for position, values in itertools.islice(files.read_rows(source, config.data.encoding), 1):
        row = fields.Row(f"{source}, {position}", values)
        has_questions = layout_of(row) is not PLAIN or any(map(row.has, FIELD_NAMES["paragraphs"]))
        if has_questions and "text" not in row:
            return _of_dataset(source, path.name, config)
    return _of_corpus(path, config.data.encoding, config.data.language)


def _of_dataset(source: str, name: str, config: ConfigDict) -> Found:
    for number, record in enumerate(load_records(source, config, "train", required=()), 1):
        yield from ((f"{name}, record {number}", paragraph) for paragraph in record.paragraphs)


def _of_corpus(path: epath.Path, encoding: str, language: str) -> Found:
    for position, row in files.read_rows(path, encoding, store.TEXT_NAMES):
        title, text = store.title_and_text(row, f"{path}, {position}")
        paragraph = split_paragraph(title, text, f"{path.name}, {position}", language)
        yield paragraph.source, paragraph


def _gold(record: Record) -> list[Paragraph]:
    """Where the labels name fewer than two paragraphs, any of the record's may be gold."""
    gold = [record.paragraphs[p] for p in record.gold]
    return gold if len(gold) >= 2 else list(record.paragraphs)


def _cited_titles(path: str, encoding: str) -> Iterator[str]:
    """A record drops a fact whose sentence is not in its context, as in HotpotQA's full wiki."""

    def titles(facts: object) -> list[str]:
        pairs = (fields.parts(fact, ("title",), ("sent_id",)) for fact in fields.items(facts))
        return [fields.text(title) for title, _ in pairs]

    for position, values in files.read_rows(path, encoding):
        yield from fields.Row(f"{path}, {position}", values, {}).get("supporting_facts", titles)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _title_key(title: str) -> str:
    """Corpora differ in a title's case, punctuation and entities such as &amp;."""
    return " ".join(words(html.unescape(title))) or title


def _digest(text: str) -> bytes:
    return hashlib.blake2b(ascii("".join(text.split())).encode(), digest_size=12).digest()
