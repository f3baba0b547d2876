"""Splits work whose encoder states are held from one stage to the next."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from mhr.data.records import Record
from mhr.tasks.questions import Question

CHUNK_CHARACTERS = 2_000_000
"""The states of so much text are held at a time."""

Item = TypeVar("Item", bound="Record | Question")


def in_chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Runs of the items, each with about `CHUNK_CHARACTERS` of context."""
    start = size = 0
    for end, item in enumerate(items, 1):
        size += sum(len(paragraph.text) for paragraph in item.paragraphs)
        if size > CHUNK_CHARACTERS or end == len(items):
            yield items[start:end]
            start, size = end, 0
