"""Packs an update's examples into micro-batches of a fixed shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhr.models.backend import on_cpu
from mhr.models.packing import Rows, fit, round_up, standard_size
from mhr.tasks.losses import Batch
from mhr.tasks.tokenizing import TokenExample

Group = list[TokenExample]


class Shape(NamedTuple):
    groups: int
    rows: int  # This and the rest are per group.
    length: int
    target: int
    examples: int

    def holds(self, group: Group) -> bool:
        lengths = window_lengths(group)
        return (
            len(group) <= self.examples
            and sum(example.target_length for example in group) <= self.target
            and sum(lengths) <= self.rows * self.length
            and max(lengths) <= self.length
            and fit(lengths, self.length)[1] <= self.rows
        )

    def grown_for(self, example: TokenExample, shards: int) -> "Shape":
        """A shape for a rare long example. It doubles, so that there are few. On a CPU a long row
        grows by less, as its padding soon costs more than compiling."""
        shape, longest = self._replace(groups=shards, rows=1), max(map(len, example.windows))
        while longest > shape.length:
            finely = on_cpu() and longest > 512
            shape = shape._replace(length=standard_size(longest) if finely else 2 * shape.length)
        while example.target_length > shape.target:
            shape = shape._replace(target=2 * shape.target)
        shape = shape._replace(rows=max(self.rows * self.length // shape.length, 1))
        while not shape.holds([example]):
            shape = shape._replace(rows=2 * shape.rows)
        return shape

    def for_leftovers(self, shards: int) -> "Shape":
        """About a third of the size, so that a few examples too many do not cost a whole one."""
        if self.groups > shards:
            return self._replace(groups=round_up(self.groups / 3, shards))
        return self._replace(rows=round_up(self.rows / 3, 1))


def window_lengths(group: Group) -> list[int]:
    return [len(window) for example in group for window in example.windows]


def arrange(
    examples: Sequence[TokenExample], shape: Shape, shards: int
) -> Iterator[tuple[Shape, list[Group]]]:
    """Each micro-batch's shape and groups."""
    outliers: dict[Shape, Group] = {}
    usual = []
    for example in sorted(examples, key=lambda example: -_load([example], shape)):
        if shape.holds([example]):
            usual.append(example)
        else:
            outliers.setdefault(shape.grown_for(example, shards), []).append(example)
    for grown, own in outliers.items():
        while own:
            groups = _Groups(grown, 1)
            own, usual = groups.take(own), groups.take(usual)  # They have room for others too.
            yield from groups.micro_batches()
    small = shape.for_leftovers(shards)
    while usual:
        few = _load(usual, small) <= small.groups and small.holds(usual[:1])
        groups = _Groups(small if few else shape, int(_load(usual, shape) / shape.groups))
        usual = groups.take(usual)
        yield from groups.micro_batches()


def _load(group: Group, shape: Shape) -> float:
    """How many of the shape's groups these examples would fill."""
    source = sum(example.source_length for example in group) / (shape.rows * shape.length)
    target = sum(example.target_length for example in group) / shape.target
    return max(source, target, (len(group) > 1) * len(group) / shape.examples)


class _Groups:
    """The groups of so many micro-batches, or of one, as they fill."""

    def __init__(self, shape: Shape, count: int) -> None:
        self._shape = shape
        self._groups: list[Group] = [[] for _ in range(max(count, 1) * shape.groups)]
        self._loads = [0.0] * len(self._groups)

    def take(self, examples: Group) -> Group:
        """Adds each example to the emptiest group that can hold it, and returns the rest."""
        return [example for example in examples if not self._place(example)]

    def _place(self, example: TokenExample) -> bool:
        for index in sorted(range(len(self._groups)), key=self._loads.__getitem__):
            if self._shape.holds([*self._groups[index], example]):
                self._groups[index].append(example)
                self._loads[index] = _load(self._groups[index], self._shape)
                return True
        return False

    def micro_batches(self) -> Iterator[tuple[Shape, list[Group]]]:
        for start in range(0, len(self._groups), self._shape.groups):
            yield self._shape, self._groups[start : start + self._shape.groups]


def build(groups: list[Group], shape: Shape, terms: Sequence[str], start_id: int) -> Batch:
    source, target = (shape.groups, shape.rows, shape.length), (shape.groups, shape.target)
    batch = Batch(
        source=Rows.empty(*source),
        source_example=np.zeros(source, np.int32),
        source_role=np.zeros(source, np.int32),
        target=Rows.empty(*target),
        target_example=np.zeros(target, np.int32),
        target_role=np.zeros(target, np.int32),
        labels=np.zeros(target, np.int32),
        term=np.zeros(target, np.int32),
        has_views=np.zeros((shape.groups, shape.examples), bool),
    )
    for g, group in enumerate(groups):
        starts, at = iter(fit(window_lengths(group), shape.length)[0]), 0
        for number, example in enumerate(group, 1):
            batch.has_views[g, number - 1] = example.has_views
            for tokens, roles in zip(example.windows, example.roles, strict=True):
                row, start = next(starts)
                place = batch.source.put((g, row), start, tokens)
                batch.source_example[place], batch.source_role[place] = number, roles
            for bit, own in enumerate(example.targets):
                place = batch.target.put((g,), at, [start_id, *own.tokens[:-1]])
                batch.target_example[place], batch.target_role[place] = number, 1 << bit
                batch.labels[place], batch.term[place] = own.tokens, terms.index(own.term) + 1
                batch.term[place][own.unscored] = 0
                at += len(own.tokens)
    return batch
