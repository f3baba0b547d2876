"""Token sequences of any lengths, side by side in rows of one length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Arrays of one shape, whose last axis runs along a row."""

    tokens: Any
    segments: Any  # Equal within a sequence, different between those of a row, 0 for padding.
    positions: Any  # Counted from the start of the sequence.

    @classmethod
    def empty(cls, *shape: int) -> "Rows":
        return cls(*np.zeros((3, *shape), np.int32))

    def put(self, row: tuple[int, ...], start: int, tokens: Sequence[int] | np.ndarray) -> tuple:
        """Writes a sequence, and returns the index of the place that it took."""
        place = (*row, slice(start, start + len(tokens)))
        self.tokens[place] = tokens
        self.segments[place] = start + 1
        self.positions[place] = np.arange(len(tokens))
        return place


def fit(lengths: Sequence[int], capacity: int) -> tuple[list[tuple[int, int]], int]:
    """Each sequence's row and start by first fit, longest first, and the number of rows."""
    used: list[int] = []
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        room = capacity - lengths[index]
        row = next((row for row, count in enumerate(used) if count <= room), len(used))
        if row == len(used):
            used.append(0)
        places[index] = (row, used[row])
        used[row] += lengths[index]
    return places, len(used)


def round_up(number: float, multiple: int) -> int:
    return int(-(-number // multiple) * multiple)


def standard_size(size: int, least: int = 32) -> int:
    """The next of 32, 48, 64, 96, 128, 192, ...: few shapes, and at most a third of padding.
    Past 1,024, where attention makes padding dear, the steps are half as far apart."""
    size = max(size, least)
    power = 1 << (size - 1).bit_length()
    return round_up(size, max(power // (8 if power > 1024 else 4), 1))
