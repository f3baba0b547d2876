import collections
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from mhr.config import load_config
from mhr.input.feed import Feed, ShareMaker
from mhr.input.order import Order, balance
from mhr.input.planning import BatchShape, Lengths, plan
from mhr.input.shapes import ShapeSearch
from mhr.input.shares import HostShare
from mhr.input.tokenizing import ExampleTokenizer
from mhr.kernels.tuning import ACCELERATOR, CPU
from mhr.models.families import read_spec
from mhr.models.packing import first_fit
from mhr.models.pretrained import Pretrained
from mhr.models.untrained import SIZES
from mhr.tasks import losses
from mhr.tasks.examples import Example, Segment, Target
from mhr.tasks.nene import Nene

SHAPE = BatchShape(1, 4, 256, 128, 4, 8)
FLAN = read_spec(SIZES["flan-t5-small"])  # In the tiny models, attention outweighs any padding.


def alone(value):
    return [value]


def make_feed(folder, records, share=None, gather=alone, workers=0, kind=Nene, size=8):
    config, model = load_config("nene", {"train.batch_size": size}), Pretrained(folder).description
    share = share or HostShare((0,), 1)
    tokenizer = ExampleTokenizer(model, config.model)
    maker = ShareMaker(kind(config), tokenizer, model.spec, CPU, len(share.shards))
    return Feed(maker, records, share, gather, workers)


def on_hosts(count, work):
    """`work(host, gather)` in a thread for each host."""
    barrier, values = threading.Barrier(count, timeout=120), [None] * count

    def run(host):
        def gather(value):
            values[host] = value
            barrier.wait()
            everyones = list(values)
            barrier.wait()
            return everyones

        return work(host, gather)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def targets_of(updates):
    """Each target's labels, in any order."""
    found = collections.Counter()
    for _, batch in (pair for update in updates for pair in update.batches):
        for labels, segments in zip(batch.labels, batch.target.segments, strict=True):
            found.update(tuple(labels[segments == s]) for s in set(segments) - {0})
    return found


def random_lengths(rng, count, longest=300):
    windows = [rng.integers(20, longest, rng.integers(1, 5)).tolist() for _ in range(count)]
    columns = [(sum(w), max(w), rng.integers(5, 60), rng.integers(0, 12)) for w in windows]
    return Lengths(windows, *np.array(columns).T)


@pytest.mark.parametrize(("count", "size"), [(21, 6), (3, 6), (24, 4), (2400, 600)])
def test_every_item_comes_once_an_epoch(count, size):
    order = Order(np.random.default_rng(0).integers(1, 99, count), size, seed=0)
    updates = [order.draws(step, 2) for step in range(2 * count // size)]
    assert {update.items.shape for update in updates} == {(2, size // 2)}
    assert np.bincount(np.ravel([update.items for update in updates])).tolist() == [2] * count
    assert sorted(np.ravel([update.numbers for update in updates])) == list(range(2 * count))


def test_an_update_depends_only_on_the_seed_and_its_step():
    sizes = np.random.default_rng(0).integers(1, 99, 100)

    def drawn(order, step, shards=1):
        return sorted(zip(*(x.ravel() for x in order.draws(step, shards)), strict=True))

    in_turn = Order(sizes, 8, seed=0)
    expected = [drawn(in_turn, step) for step in range(20)]
    assert all(drawn(Order(sizes, 8, seed=0), 17, shards) == expected[17] for shards in (1, 2, 8))
    assert drawn(Order(sizes, 8, seed=1), 17) != expected[17]


def test_balanced_bins_have_nearly_equal_sums():
    sizes = np.random.default_rng(0).lognormal(7, 0.4, 4096).astype(int)
    sums = sizes[balance(sizes, 256)].sum(1)
    assert sums.max() < 1.05 * sums.mean()


@pytest.mark.parametrize("tuning", [CPU, ACCELERATOR])
def test_every_example_is_planned_once_whatever_the_shape(tuning):
    rng = np.random.default_rng(0)
    for _ in range(40):
        lengths, shards = random_lengths(rng, rng.integers(1, 40), 900), rng.integers(1, 4)
        sides = rng.integers(1, 4, 2).tolist() + (16 * rng.integers(1, 30, 2)).tolist()
        placed = []
        for shape, groups in plan(
            lengths, BatchShape(*sides, rng.integers(1, 6), 8), shards, tuning
        ):
            assert len(groups) == shape.groups * shards
            for group in filter(None, groups):
                rows = first_fit([n for i in group for n in lengths.windows[i]], shape.length)[1]
                assert len(rows) <= shape.rows and max(rows) <= shape.length
                assert len(group) <= shape.examples and lengths.target[group].sum() <= shape.target
                assert lengths.views[group].max() <= shape.views
                placed += group
        assert sorted(placed) == list(range(len(lengths.source)))


def test_a_few_examples_too_many_take_a_small_micro_batch():
    for count, groups in {6: [3], 7: [3, 1], 9: [3, 3], 14: [3, 3, 1]}.items():
        lengths = Lengths([[100]] * count, *np.tile([[100], [100], [10], [0]], count))
        planned = plan(lengths, BatchShape(3, 1, 100, 16, 1), 2, CPU)
        assert [batch.shape.groups for batch in planned] == groups


def test_the_chosen_shape_is_mostly_real_tokens_and_one_long_example_does_not_set_it():
    rng = np.random.default_rng(0)
    updates = [random_lengths(rng, 40) for _ in range(4)]

    def choose():
        return ShapeSearch(updates, 2, FLAN, CPU, alone).cheapest(lambda s: s.tokens <= 4800)

    shape = choose()
    computed = sum(2 * batch.shape.tokens for u in updates for batch in plan(u, shape, 2, CPU))
    assert shape.tokens <= 4800
    assert sum(update.source.sum() + update.target.sum() for update in updates) > 0.75 * computed
    first = updates[0]
    first.windows[0], first.source[0], first.longest_window[0] = [4096] * 3, 3 * 4096, 4096
    assert choose().length < 1024


def test_hosts_make_their_own_shares_of_the_same_update(tiny, world):
    made = collections.Counter()

    class Counting(Nene):
        def example(self, item, rng):
            made[threading.current_thread()] += 1
            return super().example(item, rng)

    def work(host, gather):
        feed = make_feed(tiny["t5"], world, HostShare((host,), 4), gather, kind=Counting)
        return list(feed.updates(0, 3, SHAPE._replace(rows=2))), feed.choose_shape(lambda s: True)

    whole = list(make_feed(tiny["t5"], world).updates(0, 3, SHAPE))
    by_host, shapes = zip(*on_hosts(4, work), strict=True)
    assert len(set(shapes)) == 1
    assert list(made.values()) == [2 * (3 + 32)] * 4  # Those updates, and the sample.
    for expected, *parts in zip(whole, *by_host, strict=True):
        assert targets_of(parts) == targets_of([expected])
        assert len({tuple(shape for shape, _ in part.batches) for part in parts}) == 1
        assert all(part.counts.tolist() == expected.counts.tolist() for part in parts)
        assert all(part.sizes["tokens"] == expected.sizes["tokens"] for part in parts)


def test_hosts_that_split_a_shard_both_make_it_and_count_it_once(tiny, world):
    holders = np.array([0, 1, 0, 1, 2, 3, 2, 3]).reshape(4, 1, 2)
    devices = np.vectorize(lambda process: SimpleNamespace(process_index=process))(holders)
    mesh = SimpleNamespace(devices=devices, shape={"tensor": 2})
    shares = [HostShare.of(mesh, process) for process in range(4)]
    assert [share.shards for share in shares] == [(0, 1), (0, 1), (2, 3), (2, 3)]

    def work(host, gather):
        return next(make_feed(tiny["t5"], world, shares[host], gather).updates(0, 1, SHAPE))

    assert [update.sizes["examples"] for update in on_hosts(4, work)] == [8] * 4


def test_worker_processes_make_the_same_arrays(tiny, world):
    class Local(Nene):
        """Plain pickle cannot send this class."""

    records = [dataclasses.replace(r, question=f"{r.question} </s> {{ñ}}") for r in world[:16]]
    feeds = [make_feed(tiny["t5"], records, workers=count, kind=Local) for count in (0, 2)]
    expected, found = ([u.batches for u in feed.updates(0, 3, SHAPE)] for feed in feeds)
    feeds[1].close()
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_tasks_labels_and_any_number_of_views_reach_the_batch(tiny, world):
    class Labelled(Nene):
        example_fields, view_fields = ("weight",), ("gold",)
        has_head = False

        def example(self, item, rng):
            words = tuple(f"w{n}" for n in range(41))
            views = tuple(((0, n),) for n in range(41))
            fields = {"weight": 0.5, "gold": [n % 3 == 0 for n in range(41)]}
            return Example(
                item.id, "", (Segment("q", words),), (Target("gen", "a"),), views, fields
            )

    (update,) = make_feed(tiny["t5"], world, kind=Labelled, size=1).updates(0, 1, SHAPE)
    ((_, batch),) = update.batches
    assert batch.fields["weight"][0].tolist() == [0.5]  # More views leave room for fewer examples.
    assert np.flatnonzero(batch.fields["gold"][0, 0]).tolist() == list(range(0, 41, 3))
    means, present = losses.pool(batch, np.float32(batch.source.positions).reshape(1, -1, 1))
    assert np.flatnonzero(present[0, 0]).tolist() == list(range(41))
    assert (np.diff(means[0, 0, :41, 0]) > 0).all()
