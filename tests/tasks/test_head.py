"""The sentence head, through NENE. tests/commands/test_evidence.py has it for QA."""

import dataclasses
import functools
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from mhr.config import load_config
from mhr.data.records import Answer, Paragraph, Record
from mhr.errors import UserError
from mhr.tasks.head import network, selection
from mhr.tasks.nene import Nene
from tests.kit import Bench


@pytest.fixture(scope="module")
def bench_for(tiny):
    @functools.cache
    def make(family="t5", encoder="set", window=0, order_loss="none"):
        keys = {"nene.encoder": encoder, "model.max_input_length": window}
        bench = Bench(tiny[family], "nene", keys | {"nene.order_loss": order_loss})
        return bench, bench.generate(4)

    return make


@pytest.fixture(scope="module")
def records(world):
    """With one, two and three gold paragraphs, each among others; and one with no labels."""
    mixed = [
        replace(r, paragraphs=r.paragraphs[:2] + world[9 + n].paragraphs[:2])
        for n, r in enumerate(world[:4])
    ]
    labels = [((1, 0),), ((0, 0), (2, 0), (2, 1)), ((0, 1), (1, 0), (3, 0)), ()]
    return [replace(r, supporting=each, hops=()) for r, each in zip(mixed, labels, strict=True)]


def logits_of(bench, model, record):
    """Each pair's logit, and each sentence's given that pair, by the record's own indexes."""
    candidates = bench.task.layout(record).candidates
    (encoded,) = model.encode([candidates.segments])
    head = network.head_weights({name: np.asarray(x) for name, x in model.weights.items()})
    structure, count = candidates.structure(), len(candidates.paragraphs)
    pooled = selection.pool_pieces(head, candidates, structure, encoded)
    context = network.read_context(head, pooled, structure)
    found = {}
    for a, b in zip(*np.triu_indices(count), strict=True):
        logits, _ = network.sentence_odds(head, context, a * count + b)
        pairs = zip(candidates.pieces, logits, strict=True)
        sentences = {(p, s): logit for (p, s, *_), logit in pairs if s is not None}
        pair = frozenset(candidates.paragraphs[n] for n in (a, b))
        found[pair] = context.pair_logits[a, b], sentences
    return found


def likelihoods(sentences, pair):
    """The probability of each set of sentences that has some from both paragraphs of the pair."""
    every = (c for n in range(len(sentences) + 1) for c in itertools.combinations(sentences, n))
    sets = [frozenset(each) for each in every if pair <= {p for p, _ in each}]
    return dict(
        zip(sets, softmax([sum(float(sentences[s]) for s in each) for each in sets]), strict=True)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "bart", "window": 48},  # Paragraphs and sentences span windows.
        {"encoder": "joint", "order_loss": "hard"},  # The triplet's views come first.
    ],
)
def test_the_packed_loss_is_the_log_probability_that_prediction_gives(bench_for, records, settings):
    bench, model = bench_for(**settings)
    expected = []
    for record in filter(lambda record: record.supporting, records):
        found, gold = logits_of(bench, model, record), set(record.gold)
        right = [pair for pair in found if pair <= gold and len(pair) == min(len(gold), 2)]
        of_pair = logsumexp([found[p][0] for p in right]) - logsumexp(
            [x for x, _ in found.values()]
        )
        pair = max(right, key=lambda pair: found[pair][0])
        of_sentences = likelihoods(found[pair][1], pair)[frozenset(record.supporting)]
        expected.append(-of_pair - np.log(of_sentences))

    class InOrder(random.Random):
        def shuffle(self, x):
            pass

    examples = [bench.task.example(record, InOrder(0)) for record in records]
    gradients, terms = bench.gradients(examples, (2, 24, 512, 160, 3))
    assert dict(zip(bench.task.terms, terms, strict=True))["rank"] == pytest.approx(
        np.mean(expected), 1e-4
    )
    of_head = {k: x for k, x in gradients.items() if k.startswith(network.HEAD_PREFIX)}
    assert len(of_head) > 10
    assert [name for name, x in of_head.items() if not (np.isfinite(x).all() and x.any())] == []


@pytest.mark.parametrize("settings", [{}, {"family": "bart", "window": 48}])
def test_no_order_of_the_paragraphs_changes_a_logit(bench_for, records, settings):
    bench, model = bench_for(**settings)
    for seed, record in enumerate(records * 2):
        order = random.Random(seed).sample(range(4), 4)
        shuffled = replace(record, paragraphs=tuple(record.paragraphs[p] for p in order))
        expected = logits_of(bench, model, record)
        for pair, (logit, sentences) in logits_of(bench, model, shuffled).items():
            of_pair, of_sentences = expected[frozenset(order[p] for p in pair)]
            assert logit == pytest.approx(of_pair, abs=1e-5)
            assert {(order[p], s): x for (p, s), x in sentences.items()} == pytest.approx(
                of_sentences, abs=1e-5
            )
        rows = bench.task.predict([record, shuffled], model)
        assert len({(row["prediction"], *row["sentences"]) for row in rows}) == 1


def test_a_pair_is_scored_in_the_light_of_a_third_paragraph(bench_for, records):
    bench, model = bench_for()
    record, pair = records[0], frozenset({0, 1})
    changed = replace(record, paragraphs=(*record.paragraphs[:3], Paragraph("Z", ("It rains.",))))
    assert bench.task.layout(record).paragraphs[:2] == bench.task.layout(changed).paragraphs[:2]
    before, after = (logits_of(bench, model, each)[pair][0] for each in (record, changed))
    assert abs(before - after) > 1e-3


def test_gold_paragraphs_alone_leave_the_first_rule_to_choose_among_others(bench_for, records):
    bench, model = bench_for()
    gold_only = replace(
        records[1], paragraphs=records[1].paragraphs[:2], supporting=((0, 0), (1, 1))
    )
    gradients, _ = bench.gradients(bench.examples([gold_only]), (2, 24, 512, 160, 3))
    untouched = {name for name, x in gradients.items() if not x.any()}
    assert {f"{network.HEAD_PREFIX}pair.{name}" for name in ("logit", "rule")} <= untouched

    paragraphs = (
        Paragraph("Rain", ("It falls.", "It is wet.")),
        Paragraph("Ann Lee", ("She was born in Oslo.",)),
        Paragraph("Snow", ("It is white.",)),
        Paragraph("Tides", ("It is by Ann Lee.",)),
    )
    (row,) = bench.task.predict([Record("r", "", (Answer("Oslo"),), paragraphs)], model)
    assert sorted(row["selected"]) == [["Ann Lee", 0], ["Tides", 0]]


def test_the_selection_follows_from_the_logits(bench_for, records):
    bench, model = bench_for()
    for record, row in zip(records, bench.task.predict(records, model), strict=True):
        found = logits_of(bench, model, record)
        pair = max(found, key=lambda pair: found[pair][0])
        logit, sentences = found[pair]
        best = {max((s for s in sentences if s[0] == p), key=sentences.get) for p in pair}
        selected = [
            (p, s) for p, (_, s) in zip(row["selected_paragraphs"], row["selected"], strict=True)
        ]
        by_set = likelihoods(sentences, pair)
        chances = {s: sum(x for each, x in by_set.items() if s in each) for s in sentences}
        assert set(selected) == best | {s for s, chance in chances.items() if chance > 0.5}
        of_pair = np.exp(logit - logsumexp([x for x, _ in found.values()]))
        expected = [of_pair * chances[s] for s in selected]
        assert row["probabilities"] == pytest.approx(expected, abs=1e-4)


def test_the_sentence_of_a_given_answer_is_always_selected(bench_for, records):
    bench, model = bench_for()
    places = [(p, s) for p in range(4) for s in range(2)]
    rows = bench.task.predict([replace(records[0], answer_place=(*s, 0)) for s in places], model)
    for (p, s), row in zip(places, rows, strict=True):
        assert records[0].paragraphs[p].sentences[s] in row["sentences"]


@pytest.mark.parametrize(
    "paragraphs",
    [
        [Paragraph("", ("Alone.",))],
        [Paragraph("Twin", ("", "The same."))] * 2,
        [Paragraph("Empty", ("",)), Paragraph("", ("One.", "", "Two."))],
    ],
)
def test_odd_contexts_give_real_sentences_with_probabilities(bench_for, records, paragraphs):
    bench, model = bench_for()
    (row,) = bench.task.predict([replace(records[3], paragraphs=tuple(paragraphs))], model)
    assert row["sentences"]
    assert all(row["sentences"])
    assert all(0 < probability <= 1 for probability in row["probabilities"])


def test_supporting_facts_and_the_question_do_not_reach_the_head(bench_for, records):
    bench, model = bench_for()
    other = dataclasses.replace(records[1], supporting=((3, 0),), question="Other?")
    first, second = bench.task.predict([records[1], other], model)
    assert first == second


@pytest.mark.parametrize(
    ("training", "paragraphs", "sentences"),
    [(False, 1001, 1), (False, 1, 20_001), (True, 251, 1), (True, 1, 1001)],
)
def test_too_large_a_record_is_refused_before_any_is_encoded(
    records, training, paragraphs, sentences
):
    many = tuple(Paragraph(f"T{n}", ("One.",) * sentences) for n in range(paragraphs))
    task, record = Nene(load_config("nene")), replace(records[1], id="big", paragraphs=many)
    with pytest.raises(UserError, match=f"record big has {paragraphs:,} paragraphs"):
        task.items([record]) if training else task.predict([record], None)
