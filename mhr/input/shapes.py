"""Chooses the shape of micro-batches, by planning a few real updates in each candidate."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mhr.input.order import balance
from mhr.input.planning import BatchShape, Lengths, plan
from mhr.kernels.tuning import Tuning
from mhr.models.packing import first_fit, round_up
from mhr.models.spec import ModelSpec, TokenPairs

Gather = Callable[[Any], list[Any]]
"""Takes this host's value, and returns every host's."""

CANDIDATES = 32
STARTS = 6  # The best candidates, from each of which the search goes on.


def union(shape_counts: Iterable[collections.Counter[BatchShape]]) -> list[BatchShape]:
    """The micro-batches that all hosts run, given how many of each shape each host needs."""
    return sorted(functools.reduce(operator.or_, shape_counts).elements(), reverse=True)


class ShapeSearch:
    """Every host runs it on its own share of the same updates, and all reach the same shape."""

    def __init__(
        self,
        updates: Sequence[Lengths],
        shards: int,
        spec: ModelSpec,
        tuning: Tuning,
        gather: Gather,
    ) -> None:
        """`shards` is the number of batch shards that this host's examples are for."""
        self._updates, self._shards, self._gather = updates, shards, gather
        self._spec, self._tuning = spec, tuning
        self._totals: dict[BatchShape, float] = {}

    def cheapest(self, suits: Callable[[BatchShape], bool]) -> BatchShape:
        """`suits` says whether a device can hold a shape. One example is held whatever it says."""
        guesses = sorted(set(self._candidates(suits)), key=lambda g: (g[1] * self._cost(g[0]), g))
        promising = list(dict.fromkeys(shape for shape, _ in guesses))[:CANDIDATES]
        proposals = self._gather(promising)
        views = max(shapes[0].views for shapes in proposals)
        ranked = self._ranked([shape._replace(views=views) for shape in proposals[0]])
        return self._ranked([self._downhill(shape, suits) for shape in ranked[:STARTS]])[0]

    def _downhill(self, best: BatchShape, suits: Callable[[BatchShape], bool]) -> BatchShape:
        """Goes to a cheaper neighbour for as long as there is one."""
        least_room = best.tokens
        while True:
            near = [s for s in self._neighbours(best) if s.tokens <= least_room or suits(s)]
            better = self._ranked([best, *near])[0]
            if self._totals[better] > 0.998 * self._totals[best]:
                return best
            best = better

    def _ranked(self, shapes: list[BatchShape]) -> list[BatchShape]:
        """From the cheapest, by what all the hosts would run."""
        new = [shape for shape in dict.fromkeys(shapes) if shape not in self._totals]
        by_host = self._gather([self._needs(shape) for shape in new])
        for shape, *needs in zip(new, *by_host, strict=True):
            used = [each for update in zip(*needs, strict=True) for each in union(update)]
            # Each shape that is used is charged one more call, for its compilation.
            self._totals[shape] = sum(map(self._cost, [*used, *sorted(set(used))]))
        return sorted(shapes, key=self._totals.__getitem__)

    def _needs(self, shape: BatchShape) -> list[collections.Counter[BatchShape]]:
        """For each update, this host's micro-batches of each shape."""
        planned = (plan(update, shape, self._shards, self._tuning) for update in self._updates)
        return [collections.Counter(batch.shape for batch in batches) for batches in planned]

    def _cost(self, shape: BatchShape) -> float:
        """A micro-batch's time on one device, in FLOPs."""
        source, weight = shape.rows * shape.length, self._tuning.attention_cost
        pairs = TokenPairs(
            encoder=weight * source * shape.length,
            decoder=weight * shape.target**2,
            cross=weight * source * shape.target,
        )
        overhead = self._spec.flops(self._tuning.overhead_tokens, self._tuning.overhead_tokens)
        return shape.groups * self._spec.flops(source, shape.target, pairs) + overhead

    def _neighbours(self, shape: BatchShape) -> Iterator[BatchShape]:
        multiple = self._tuning.length_multiple
        for sign in (-1, 1):
            rows = shape.rows + sign
            same_area = round_up(shape.rows * shape.length / max(rows, 1), multiple)
            near = [
                shape._replace(groups=shape.groups + sign),
                shape._replace(rows=rows),
                shape._replace(length=shape.length + sign * multiple),
                shape._replace(rows=rows, length=same_area),
                shape._replace(length=shape.length + sign * round_up(shape.length / 32, multiple)),
                shape._replace(target=shape.target + sign * multiple),
            ]
            yield from (s for s in near if min(s.groups, s.rows, s.length, s.target) > 0)
        if shape.groups % 2 == 0:  # Groups that are joined in pairs share their spare room.
            groups, rows, length, target, examples, views = shape
            for joined_target in range(2 * target, target, -multiple)[:3]:
                yield BatchShape(groups // 2, 2 * rows, length, joined_target, 2 * examples, views)

    def _candidates(
        self, suits: Callable[[BatchShape], bool]
    ) -> Iterator[tuple[BatchShape, float]]:
        """Shapes, each with a guess at how many micro-batches an update takes."""
        multiple, updates = self._tuning.length_multiple, self._updates
        longest = np.concatenate([update.longest_window for update in updates])
        usual = np.quantile(longest, 0.99, method="lower")
        lengths = {round_up(usual * factor, multiple) for factor in (1, 1.15, 1.5, 2)}
        lengths.add(round_up(min(longest.max(), 2 * usual), multiple))
        # Spare views cost little, and an example with too many would cost a compilation.
        views = round_up(np.quantile([update.views.max() for update in updates], 0.9) * 1.5, 8)
        size = len(updates[0].source) // self._shards  # A shard's examples.
        counts = {
            *range(1, min(size, 8)),
            *(math.ceil(size / 2**n) for n in range(size.bit_length())),
        }
        for count in sorted(counts):  # A shard's groups in one update.
            groups = [(u, members) for u in updates for members in self._even_groups(u, count)]
            targets = [update.target[members].sum() for update, members in groups]
            windows = [
                [n for m in members for n in update.windows[m]] for update, members in groups
            ]
            for length in lengths:
                needed = [len(first_fit([min(n, length) for n in w], length)[1]) for w in windows]
                for share in (0.5, 0.9, 0.99):  # Of the groups, that the shape holds.
                    rows = max(int(np.quantile(needed, share, method="nearest")), 1)
                    target = round_up(max(np.quantile(targets, max(share, 0.95)), 1), multiple)
                    examples = min(4 * math.ceil(size / count), size * self._shards)
                    group = BatchShape(1, rows, length, target, examples, views)
                    fitting = (n for n in range(count, 0, -1) if suits(group._replace(groups=n)))
                    if at_once := next(fitting, int(count == size)):
                        passes = math.ceil(count / at_once)
                        yield group._replace(groups=math.ceil(count / passes)), passes + 1 - share

    def _even_groups(self, update: Lengths, per_shard: int) -> list[np.ndarray]:
        """The examples' indexes, in groups of about equal size."""
        count, sizes = per_shard * self._shards, update.source + update.target
        padded = np.pad(sizes, (0, -len(sizes) % count))
        return [members[members < len(sizes)] for members in balance(padded, count)]
