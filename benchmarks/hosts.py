"""Plays one host of a pod, and times its side of training. docs/speed.md has the method.

The other hosts are stood in for by copies of this one's messages, so the exchange costs this host
what it would on a pod, less the network. Each pod size runs in a fresh process, with cold caches.
"""

import argparse
import dataclasses
import logging
import multiprocessing
import pickle
import random
import re
import string
import time
from concurrent.futures import ProcessPoolExecutor

from mhr.chips import TPUS
from mhr.commands.inputs import load_inputs
from mhr.config import load_config
from mhr.input.feed import Feed, ShareMaker
from mhr.input.shares import HostShare
from mhr.input.tokenizing import ExampleTokenizer
from mhr.kernels.reference import Kernels
from mhr.models.pretrained import Pretrained
from mhr.tasks.catalog import make_task
from mhr.training.memory import MemoryBudget

CHIPS_A_HOST, EXAMPLES_A_CHIP, RECORDS = 4, 16, 90_000
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{3,}")


def distinct_copies(records, count):
    """Each copy of a record respells the names inside its sentences, and adds a new word to each
    sentence. So no cache of sentences helps, and a cache of words keeps meeting new ones."""
    copies = []
    for number in range(count):
        record, rng = records[number % len(records)], random.Random(number)
        ending = "".join(rng.choices(string.ascii_lowercase, k=3))

        def changed(text, ending=ending):
            return text and _NAME.sub(rf"\g<0>{ending}", text) + f" {ending.title()}."

        paragraphs = tuple(
            dataclasses.replace(p, sentences=tuple(map(changed, p.sentences)))
            for p in record.paragraphs
        )
        question = changed(record.question)
        copies.append(
            dataclasses.replace(record, id=str(number), question=question, paragraphs=paragraphs)
        )
    return copies


def play_host(flags, chips, workers):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    keys = {"data.eval": flags.data, "data.context": "paragraphs", "model.name": flags.model}
    config = load_config("nene:generate", keys | {"train.batch_size": chips * EXAMPLES_A_CHIP})
    records = distinct_copies(load_inputs(config, ["eval"])[0].eval, RECORDS)
    description, hosts = Pretrained(flags.model).description, chips // CHIPS_A_HOST
    share = HostShare(tuple(range(CHIPS_A_HOST)), chips)

    def gather(value):
        message = pickle.dumps(value)
        values = [pickle.loads(message) for _ in range(hosts)]
        if isinstance(value, tuple) and value[0] == share.shards:  # An update's summary.
            return [(host, summary) for host, (_, summary) in enumerate(values)]
        return values

    began, task, kernels = time.perf_counter(), make_task(config), Kernels("bfloat16")
    tokenizer = ExampleTokenizer(description, config.model)
    maker = ShareMaker(task, tokenizer, description.spec, kernels.tuning, CHIPS_A_HOST)
    feed = Feed(maker, task.items(records), share, gather, workers)
    budget = MemoryBudget(description.spec, kernels, 1, None, TPUS["v6e"].memory, 1e9, 3e8)
    shape = feed.choose_shape(budget.suits)
    first = len(feed.sample())  # The sample's own words are in the cache by now.
    updates = feed.updates(first, first + 1 + flags.updates, shape)
    next(updates)
    ready, wall, cpu = time.perf_counter() - began, time.perf_counter(), time.process_time()
    sizes = [update.sizes for update in updates]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    feed.close()
    real = sum(s["tokens"] for s in sizes) / sum(s["computed_tokens"] for s in sizes)
    return {
        "chips": chips,
        "workers": workers,
        "first update, s": round(ready, 1),
        "trainer's CPU ms an update": round(1000 * cpu / flags.updates, 1),
        "host's examples/s": round(flags.updates * CHIPS_A_HOST * EXAMPLES_A_CHIP / wall),
        "real tokens": f"{real:.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a HotpotQA file")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--updates", type=int, default=200, help="how many are timed")
    flags, rows = parser.parse_args(), []
    for chips, workers in [(8, 0), (64, 0), (256, 0), (256, 1), (256, 2)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(play_host, flags, chips, workers).result())
    for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
