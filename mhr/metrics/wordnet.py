"""WordNet 3.0 for NLTK, from NLTK's own data or the system's. Nothing is downloaded."""

import contextlib
import functools
import io
import os
from typing import IO

import nltk.data
from nltk.corpus.reader import CorpusReader, WordNetCorpusReader

_SYSTEM_FOLDER = "/usr/share/wordnet"  # Debian's and Ubuntu's wordnet-base.
_LEXICOGRAPHER_FILES = 45


class _Synonyms(WordNetCorpusReader):
    """Reads synonyms without the two files that only NLTK's copy is sure to have."""

    def open(self, file: str) -> IO[str]:
        if file == "lexnames":  # Names of topics, which METEOR never reads.
            return io.StringIO("".join(f"{n} topic 0\n" for n in range(_LEXICOGRAPHER_FILES)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        """Skips the mapping of other languages' senses, which needs index.sense."""


@functools.cache
def load() -> WordNetCorpusReader | None:
    root = _find()
    return root and _Synonyms(root, omw_reader=CorpusReader(root, []))


def _find() -> nltk.data.PathPointer | None:
    for name in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
        with contextlib.suppress(LookupError):
            return nltk.data.find(name)
    if not os.path.exists(f"{_SYSTEM_FOLDER}/data.noun"):
        return None
    nltk.data.path.append(_SYSTEM_FOLDER)  # NLTK opens corpora only under these folders.
    return nltk.data.FileSystemPathPointer(_SYSTEM_FOLDER)
