import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from mhr.configs.base import get_config
from mhr.data import sources
from mhr.data.splits import load_splits
from mhr.data.world import build_world
from mhr.errors import UserError


def configured(context="", **world):
    config = get_config()
    config.data.context = context
    config.world.update({"entities": 400, "train": 400, "eval": 100} | world)
    return config


def names(answers):
    return sorted(answer.text for answer in answers)


@pytest.mark.parametrize(("seed", "context"), [(0, ""), (1, "none")])
def test_a_sparql_engine_returns_the_answers_of_every_question_and_hop(seed, context):
    splits = load_splits(configured(context, seed=seed))
    world = build_world(seed, 400)
    for record in splits.train + splits.valid + splits.eval:
        assert record.generated and record.answers
        for part in (record, *record.hops):
            assert sorted(world.run(part.sparql)) == names(part.answers)


def test_the_supporting_sentences_hold_both_hops_and_the_question_hides_the_bridge():
    records = sources.load_records("world", configured(), "eval")
    assert Counter(record.type for record in records) == dict.fromkeys(
        ("composition", "conjunction", "superlative", "comparative"), 25
    )
    assert any(len(record.answers) > 1 for record in records)
    for record in records:
        stated = {p: record.paragraphs[p].sentences[s] for p, s in record.supporting}
        first, second = record.hops
        assert sorted(first.evidence + second.evidence) == list(stated)
        assert len(record.paragraphs) == len(stated) + 4
        for hop in record.hops:
            evidence = " ".join(stated[p] for p in hop.evidence)
            assert all(answer in evidence for answer in names(hop.answers))
        for bridge in names(first.answers):
            assert bridge not in record.question and bridge in record.hop_question(1)
        if record.type != "composition":
            assert set(second.answers) < set(first.answers)


def test_with_context_the_splits_share_no_entity():
    world = build_world(0, 400)
    entities = {
        str(part) for s, _, o in world.triples() for part in (s, o) if isinstance(part, str)
    }
    train, valid, held_out = (
        entities.intersection(
            re.findall(r"\w+", str(sources.load_records("world", configured(), s)))
        )
        for s in ("train", "valid", "eval")
    )
    assert train and valid and held_out
    assert not (train & held_out or train & valid or valid & held_out)


def test_closed_book_teaches_every_fact_and_asks_new_combinations():
    splits = load_splits(configured("none"))
    taught = {record.sparql: names(record.answers) for record in splits.train if record.single_hop}
    assert sum(map(len, taught.values())) == len(build_world(0, 400).store)
    assert not any(record.single_hop for record in splits.valid + splits.eval)
    first_hops = {record.hops[0].sparql for record in splits.train + splits.valid if record.hops}
    assert not first_hops & {record.hops[0].sparql for record in splits.eval}


def test_the_world_depends_on_its_seed_alone():
    code = (
        "from mhr.configs.base import get_config; from mhr.data import sources;"
        "print(sources.fingerprint(sources.load_records('world', get_config(), 'eval')))"
    )
    env = os.environ | {"PYTHONHASHSEED": "7"}
    elsewhere = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
    config = get_config()
    config.seed = 5
    assert sources.fingerprint(sources.load_records("world", config, "eval")) == elsewhere
    config.world.seed = 1
    assert sources.fingerprint(sources.load_records("world", config, "eval")) != elsewhere


@pytest.mark.parametrize("world", [{"entities": 0}, {"train": 0}, {"train": 100_000}])
def test_a_world_too_small_says_which_key_to_change(world):
    with pytest.raises(UserError, match=rf"world\.{next(iter(world))}"):
        load_splits(configured(**world))
