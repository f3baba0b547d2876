"""Plans which example goes where in an update's micro-batches, from their lengths alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhr.kernels.tuning import Tuning
from mhr.models.packing import first_fit, round_up, standard_size
from mhr.tasks.examples import TokenExample


class Lengths(NamedTuple):
    """The sizes of some examples. The arrays are [examples]."""

    windows: list[list[int]]
    source: np.ndarray
    longest_window: np.ndarray
    target: np.ndarray
    views: np.ndarray

    @classmethod
    def of(cls, examples: Sequence[TokenExample]) -> "Lengths":
        """Measures tokenized examples."""
        windows = [example.window_lengths for example in examples]
        columns = [
            (len(e.source), max(e.window_lengths), e.target_length, e.views.shape[1])
            for e in examples
        ]
        return cls(windows, *np.array(columns, int).reshape(-1, 4).T)


class BatchShape(NamedTuple):
    """The shape of one batch shard's part of a micro-batch. `Batch` explains groups."""

    groups: int
    rows: int  # This and the rest are of one group.
    length: int
    target: int
    examples: int
    views: int = 0  # Of each example; a multiple of 8.

    @property
    def tokens(self) -> int:
        """Source and target tokens, with padding."""
        return self.groups * (self.rows * self.length + self.target)

    def holds(self, lengths: Lengths, index: int) -> bool:
        """Whether a group has room for that one example."""
        return bool(
            lengths.longest_window[index] <= self.length
            and lengths.target[index] <= self.target
            and lengths.views[index] <= self.views
            and lengths.source[index] <= self.rows * self.length
            and len(first_fit(lengths.windows[index], self.length)[1]) <= self.rows
        )

    def grown_for(self, lengths: Lengths, index: int, tuning: Tuning) -> "BatchShape":
        """A shape for a rare long example. Its sides double, so that there are few such shapes,
        but where compiling is quick, long rows and many rows grow by less."""
        longest = int(lengths.longest_window[index])
        length = _doubled(self.length, longest)
        if tuning.compiles_quickly and longest > max(self.length, 512):
            length = standard_size(longest)
        needed = len(first_fit(lengths.windows[index], length)[1])
        rows = _doubled(max(self.rows * self.length // length, 1), needed)
        if tuning.compiles_quickly and needed > max(self.rows, 8):
            rows = standard_size(needed, 1)
        target = _doubled(self.target, lengths.target[index])
        views = _doubled(self.views or 8, lengths.views[index]) if lengths.views[index] else 0
        views = max(views, self.views)
        # A loss holds something for each view of each example, whether it is there or not.
        examples = max(self.examples * max(self.views, 8) // max(views, 8), 1)
        return BatchShape(1, rows, length, target, examples, views)

    def for_leftovers(self) -> "BatchShape":
        """About a third of the size, so that a few examples too many do not cost a whole one."""
        if self.groups > 1:
            return self._replace(groups=round_up(self.groups / 3, 1))
        return self._replace(rows=round_up(self.rows / 3, 1))

    def loads(self, lengths: Lengths) -> np.ndarray:
        """The share of a group's source, targets and examples that each takes: [examples, 3]."""
        count = np.ones(len(lengths.source))
        used = np.stack([lengths.source, lengths.target, count], axis=1)
        return used / (self.rows * self.length, self.target, self.examples)


class MicroBatch(NamedTuple):
    """A shape, and the indexes of the examples in each group of each of the host's shards."""

    shape: BatchShape
    groups: list[list[int]]


def plan(lengths: Lengths, shape: BatchShape, shards: int, tuning: Tuning) -> Iterator[MicroBatch]:
    """Puts every example in one micro-batch of `shards` shards.

    Most are of the given shape. An example that it cannot hold gets a larger one, and a few that
    are left over get a smaller one.
    """
    loads = shape.loads(lengths)
    outliers: dict[BatchShape, list[int]] = {}
    usual = []
    for index in np.argsort(-loads[:, :2].max(1), kind="stable").tolist():
        if shape.holds(lengths, index):
            usual.append(index)
        else:
            outliers.setdefault(shape.grown_for(lengths, index, tuning), []).append(index)
    for grown, waiting in outliers.items():
        while waiting:
            groups = _Groups(lengths, grown, shards, 1)
            waiting, usual = groups.take(waiting), groups.take(usual)  # There is room for others.
            yield from groups.micro_batches()
    small = shape.for_leftovers()
    while usual:
        few = small.loads(lengths)[usual].sum(0).max() <= small.groups * shards
        if few and all(small.holds(lengths, index) for index in usual):
            groups = _Groups(lengths, small, shards, 1)
        else:
            full = int(loads[usual].sum(0).max() / (shape.groups * shards))
            groups = _Groups(lengths, shape, shards, max(full, 1))
        usual = groups.take(usual)
        yield from groups.micro_batches()


class _Groups:
    """The groups of some micro-batches of one shape, as they fill."""

    def __init__(self, lengths: Lengths, shape: BatchShape, shards: int, count: int) -> None:
        self._lengths, self._shape, self._loads = lengths, shape, shape.loads(lengths)
        self._per_batch = shape.groups * shards
        self._members: list[list[int]] = [[] for _ in range(count * self._per_batch)]
        self._filled = np.zeros((len(self._members), 3))

    def take(self, indexes: list[int]) -> list[int]:
        """Adds each example to the emptiest group that can hold it, and returns the rest."""
        return [index for index in indexes if not self._place(index)]

    def micro_batches(self) -> Iterator[MicroBatch]:
        for start in range(0, len(self._members), self._per_batch):
            yield MicroBatch(self._shape, self._members[start : start + self._per_batch])

    def _place(self, index: int) -> bool:
        lengths, shape = self._lengths, self._shape
        if lengths.longest_window[index] > shape.length or lengths.views[index] > shape.views:
            return False
        after = (self._filled + self._loads[index]).max(1)
        for group in after.argsort(kind="stable").tolist():
            if after[group] > 1 + 1e-9:
                break
            members = [*self._members[group], index]
            windows = [length for member in members for length in lengths.windows[member]]
            if len(first_fit(windows, shape.length)[1]) <= shape.rows:
                self._members[group] = members
                self._filled[group] += self._loads[index]
                return True
        return False


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size
