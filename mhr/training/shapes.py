"""Chooses the micro-batch shape by packing a few real updates into each candidate."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mhr.models.architecture import Architecture
from mhr.models.packing import fit, round_up
from mhr.training.batches import Group, Shape, arrange, window_lengths

ATTENTION_WEIGHT = 3
"""A query and key pair costs about so many times its FLOPs: the softmax is bound by memory."""
OVERHEAD_TOKENS = 150
"""A micro-batch reads the weights and adds their gradients, which costs as much as so many
source and target tokens."""


def choose_shape(
    updates: Sequence[Group], arch: Architecture, shards: int, budget: int, multiple: int
) -> Shape:
    """The cheapest shape that puts about `budget` tokens or fewer on a device at once.

    Lengths are multiples of `multiple`.
    """

    @functools.cache
    def total(shape: Shape) -> float:
        """Each shape that is used is charged one more call, for its compilation."""
        used = [own for update in updates for own, _ in arrange(update, shape, shards)]
        return sum(_cost(own, arch, shards) for own in [*used, *sorted(set(used))])

    candidates = sorted(set(_candidates(updates, shards, budget, multiple)))
    promising = sorted(candidates, key=lambda pair: pair[1] * _cost(pair[0], arch, shards))
    best = min(dict.fromkeys(shape for shape, _ in promising[:24]), key=total)
    room = max(budget, _tokens(best, shards))
    while True:  # Then downhill, a step at a time.
        near = [s for s in _neighbours(best, shards, multiple) if _tokens(s, shards) <= room]
        if total(better := min(near, key=total, default=best)) > 0.998 * total(best):
            return best
        best = better


def _tokens(shape: Shape, shards: int) -> int:
    return shape.groups // shards * (shape.rows * shape.length + shape.target)


def _neighbours(shape: Shape, shards: int, multiple: int) -> Iterator[Shape]:
    for sign in (-1, 1):
        rows = shape.rows + sign
        same_area = round_up(shape.rows * shape.length / max(rows, 1), multiple)
        near = [
            shape._replace(groups=shape.groups + sign * shards),
            shape._replace(rows=rows),
            shape._replace(rows=rows, length=same_area),
            shape._replace(length=shape.length + sign * round_up(shape.length / 32, multiple)),
            shape._replace(target=shape.target + sign * multiple),
        ]
        yield from (own for own in near if min(own) > 0)


def _cost(shape: Shape, arch: Architecture, shards: int) -> float:
    source = shape.rows * shape.length
    pairs = (source * shape.length, shape.target**2, source * shape.target)
    weighted = [ATTENTION_WEIGHT * count for count in pairs]
    overhead = arch.flops(OVERHEAD_TOKENS, OVERHEAD_TOKENS, (0, 0, 0))
    return shape.groups // shards * arch.flops(source, shape.target, weighted) + overhead


def _candidates(
    updates: Sequence[Group], shards: int, budget: int, multiple: int
) -> Iterator[tuple[Shape, float]]:
    """Shapes, each with a guess at how many micro-batches an update takes."""
    longest = [max(map(len, example.windows)) for update in updates for example in update]
    top = np.quantile(longest, 0.99)
    lengths = {round_up(x, multiple) for x in (top, max(longest), 1.15 * top, 1.5 * top, 2 * top)}
    size = len(updates[0])
    counts = {*range(1, min(size, 8)), *(size / 2**n for n in range(size.bit_length()))}
    for count in sorted({round_up(count, shards) for count in counts}):
        groups = [group for update in updates for group in _even_groups(update, count)]
        targets = [sum(example.target_length for example in group) for group in groups]
        for length in lengths:
            rows = [fit([min(n, length) for n in window_lengths(g)], length)[1] for g in groups]
            for share in (0.5, 0.9, 1.0):
                own_rows = max(math.ceil(np.quantile(rows, share)), 1)
                target = round_up(np.quantile(targets, max(share, 0.95)), multiple)
                per_device = budget // (own_rows * length + target)
                if per_device or count >= size:
                    passes = math.ceil(count / shards / max(per_device, 1))
                    together = round_up(count / passes, shards)
                    examples = min(4 * math.ceil(size / count), size)
                    shape = Shape(together, own_rows, length, target, examples)
                    yield shape, passes + 1 - share


def _even_groups(update: Group, count: int) -> list[Group]:
    groups: list[Group] = [[] for _ in range(count)]
    totals = np.zeros(count)
    for example in sorted(update, key=lambda e: -e.source_length - e.target_length):
        groups[lightest := int(totals.argmin())].append(example)
        totals[lightest] += example.source_length + example.target_length
    return groups
