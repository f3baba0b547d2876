import collections

import numpy as np
import pytest

from mhr.models.architecture import read_architecture
from mhr.models.untrained import SIZES
from mhr.training.batches import Shape, arrange
from mhr.training.order import Order
from mhr.training.shapes import choose_shape
from tests.kit import Bench


@pytest.fixture(scope="module")
def bench(tiny):
    return Bench(tiny["t5"], "nene", {"nene.encoder": "joint"})


def order(bench, records, size, seed=0):
    return Order(bench.task, records, bench.engine.tokenizing, bench.arch, size, seed)


def keys(update):
    return [tuple(example.windows[0]) for example in update]


@pytest.mark.parametrize(("count", "size"), [(21, 6), (3, 6), (24, 4)])
def test_every_item_comes_once_an_epoch(bench, world, count, size):
    own = order(bench, world[:count], size)
    updates = [own[step] for step in range(2 * count // size)]
    assert {len(update) for update in updates} == {size}
    seen = collections.Counter(tuple(e.targets[0].tokens) for update in updates for e in update)
    assert list(seen.values()) == [2] * count


def test_an_update_depends_only_on_the_seed_and_its_step(bench, world):
    in_turn = order(bench, world, 8)
    expected = [keys(in_turn[step]) for step in range(20)]
    assert keys(order(bench, world, 8)[17]) == expected[17]
    assert keys(order(bench, world, 8, seed=1)[17]) != expected[17]


@pytest.mark.parametrize("shape", [(2, 3, 256, 128, 2), (2, 1, 32, 16, 1), (4, 2, 160, 64, 4)])
def test_every_example_is_packed_once_whatever_the_shape(bench, world, shape):
    update = order(bench, world, 24)[0]
    arranged = list(arrange(update, Shape(*shape), 2))
    placed = [id(example) for _, groups in arranged for group in groups for example in group]
    assert sorted(placed) == sorted(map(id, update))
    assert all(own.holds(group) for own, groups in arranged for group in groups if group)


def test_the_chosen_shape_is_mostly_real_tokens(bench, world):
    updates = [order(bench, world, 40)[step] for step in range(3)]
    # A real model's costs: in the tiny one, attention outweighs any padding.
    shape = choose_shape(updates, read_architecture(SIZES["flan-t5-small"], True), 2, 4800, 16)
    used = [own for update in updates for own, _ in arrange(update, shape, 2)]
    computed = sum(s.groups * (s.rows * s.length + s.target) for s in used)
    assert shape.groups % 2 == 0
    assert np.sum([e.source_length + e.target_length for u in updates for e in u]) > 0.75 * computed


def test_a_few_examples_too_many_take_a_small_micro_batch(bench, world):
    example = order(bench, world, 4)[0][0]
    shape = Shape(6, len(example.windows), max(map(len, example.windows)), 512, 1)
    for count, groups in {6: [6], 7: [6, 2], 9: [6, 6], 14: [6, 6, 2]}.items():
        assert [own.groups for own, _ in arrange([example] * count, shape, 2)] == groups
