"""The paragraphs of a folder of documents."""

import itertools
from collections.abc import Iterable, Iterator

from etils import epath

from mhr.data import files
from mhr.data.records import Paragraph
from mhr.data.sentences import split_sentences

TEXT_SUFFIXES = (".txt", ".md")

MAX_CHARACTERS = 2_000
"""A longer paragraph is cut between its sentences."""


def document_files(folder: epath.Path) -> Iterator[epath.Path]:
    """Those in the folder and below it, in the order of their names. Hidden ones are left out."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from document_files(path)
        elif path.suffix.lower() in TEXT_SUFFIXES:
            yield path


def read_documents(folder: epath.Path, encoding: str, language: str) -> Iterator[Paragraph]:
    """Each paragraph with its `source`. A file's name is its title, and a blank line ends one."""
    for path in document_files(folder):
        name, title = "/".join(path.parts[len(folder.parts) :]), path.stem.replace("_", " ")
        lines = enumerate(files.read_lines(path, encoding), 1)
        for has_text, block in itertools.groupby(lines, lambda line: bool(line[1].strip())):
            if has_text:
                numbers, texts = zip(*block, strict=True)
                yield split_paragraph(
                    title, " ".join(texts), f"{name}, line {numbers[0]}", language
                )


def split_paragraph(title: str, text: str, source: str, language: str) -> Paragraph:
    """A paragraph of running text, split into sentences."""
    return Paragraph(
        title.strip(), tuple(split_sentences(" ".join(text.split()), language)), source
    )


def short_runs(sentences: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """The sentences in runs of at most `MAX_CHARACTERS`. A longer sentence is a run of its own."""
    run: list[str] = []
    for sentence in sentences:
        if run and sum(map(len, run)) + len(sentence) > MAX_CHARACTERS:
            yield tuple(run)
            run = []
        run.append(sentence)
    if run:
        yield tuple(run)
