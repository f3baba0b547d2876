"""Index folders on disk: where they go, how they are built safely, and the passages in them."""

import functools
import hashlib
import json
import logging
import mmap
import os
import re
import shutil
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from filelock import FileLock

from mhr.data import fields
from mhr.data.records import Paragraph
from mhr.errors import RunError, UserError
from mhr.storage.paths import PathLike, cache_folder, in_bucket

FORMAT = 1  # Raise this when the files or the terms change, and old indexes are built anew.
SHARD_SIZE = 1 << 16  # Passages indexed or scored at a time, which bounds the memory for both.
TEXT_NAMES = ("text", "contents", "paragraph_text")  # DPR's, FlashRAG's and IRCoT's.

_log = logging.getLogger(__name__)


def digest(*parts: Any) -> str:
    """A short name for these JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def version(path: PathLike) -> tuple[int, int]:
    """What tells that a file has changed, without reading gigabytes: its size and its time."""
    if in_bucket(path):
        remote = epath.Path(path).stat()
        return remote.length, remote.mtime
    local = os.stat(path)
    return local.st_size, local.st_mtime_ns


def index_folder(source: str, shards: Sequence[PathLike], root: str, *causes: str) -> Path:
    """The local folder for what is derived from these files, and from any other `causes`. Older
    versions are removed."""
    if in_bucket(root):
        raise UserError(f"retrieval.index is {root}; an index is mapped into memory, so is local.")
    base = Path(root).expanduser() if root else cache_folder("retrieval")
    place = source if in_bucket(source) else os.path.realpath(os.path.expanduser(source))
    name = re.sub(r"[*?[\]]", "_", epath.Path(source).name)
    home = base / f"{name}-{digest(place)}"
    folder = home / f"version-{digest(FORMAT, *map(version, shards), *causes)}"
    if not folder.is_dir():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot keep an index in {base}: {error.strerror}. "
                "Set retrieval.index to a folder that can be written."
            ) from error
        for old in set(home.glob("version-*")) - {folder}:
            shutil.rmtree(old, ignore_errors=True)
    return folder


def build_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """Has `write` fill a folder, unless it exists.

    The folder appears whole or not at all. Of two processes, one builds while the other waits; the
    system frees the lock of one that is killed, and the next builder starts that folder again.
    """
    if folder.is_dir():
        return folder
    partial = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    write(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise RunError(
            f"Cannot build {folder}: {error}. retrieval.index chooses another folder."
        ) from error
    return folder


def build_shards(
    folder: Path, passages: "Passages", encode: Callable[[list[Paragraph]], dict[str, np.ndarray]]
) -> list[Path]:
    """One folder of arrays per `SHARD_SIZE` passages. A build that was killed resumes."""

    def write(start: int, shard: Path) -> None:
        end = min(start + SHARD_SIZE, len(passages))
        _log.info("Indexing passages %d to %d of %d in %s", start + 1, end, len(passages), folder)
        save_arrays(shard, encode([passages[i] for i in range(start, end)]))

    starts = range(0, len(passages), SHARD_SIZE)
    return [build_once(folder / str(start), functools.partial(write, start)) for start in starts]


def save_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)


def load_array(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


def title_and_text(values: Any, where: str) -> tuple[str, str]:
    """A passage as a corpus or a result lists it. The title is optional."""
    row = fields.Row(where, values if isinstance(values, dict) else {})
    name = row.pick(*TEXT_NAMES)
    if name not in row:
        raise UserError(f"{where}: a passage's field 'text' is missing from {values!r:.100}")
    title, text = row.get("title", fields.text), row.get(name, fields.text)
    if name == "contents" and "\n" in text:  # A title, which may be in quotes, and then the text.
        line, rest = (part.strip() for part in text.split("\n", 1))
        heading = line[1:-1] if line.startswith('"') and line.endswith('"') else line
        if title in ("", heading):
            return heading, rest
    return title, text


class Passages:
    """Passages by number, read from a memory-mapped file as they are needed."""

    def __init__(self, folder: Path):
        with open(folder / "passages.bin", "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offsets = load_array(folder, "offsets")

    @staticmethod
    def write(folder: Path, passages: Iterable[tuple[str, str]]) -> None:
        """Stores (title, text) pairs."""
        offsets = array("q", [0])
        with open(folder / "passages.bin", "wb") as file:
            for passage in passages:
                for field in passage:
                    offsets.append(offsets[-1] + file.write(field.encode(errors="replace")))
            file.write(b"\n")  # An empty file cannot be mapped.
        save_arrays(folder, {"offsets": np.frombuffer(offsets, np.int64)})

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def __getitem__(self, number: int) -> Paragraph:
        start, middle, end = self._offsets[2 * number : 2 * number + 3].tolist()
        return Paragraph(self._bytes[start:middle].decode(), (self._bytes[middle:end].decode(),))


class Ranking(NamedTuple):
    passages: Passages
    numbers: Mapping[str, Iterable[int]]  # Each question's passages, best first.
    folder: Path  # Where to keep what is worked out from this ranking.
    sources: Callable[[], Passages] | None = None  # Their titles say where each passage is.
