import itertools
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mhr.commands.predict import predict
from mhr.commands.train import train
from mhr.config import load_config
from mhr.data.files import write_jsonl
from mhr.data.records import Answer, Paragraph, Record
from mhr.kernels.dropout import NO_DROPOUT
from mhr.models.seq2seq import bind
from mhr.tasks import losses
from mhr.tasks.cues import find_cues
from mhr.tasks.layouts import LAYOUTS
from mhr.tasks.nene import Nene, draw_negatives
from tests.kit import Bench, Scripted, read_jsonl

RECORD = Record(
    id="r",
    question="Q?",
    answers=(Answer("Oslo"),),
    paragraphs=(
        Paragraph("Ann", ("Ann writes.", "", "Born in Oslo.")),
        Paragraph("A; B", ("By Ann.", "Long.")),
        Paragraph("ann", ("Another.",)),
    ),
    supporting=((0, 2), (1, 0)),
)
ENCODERS = pytest.mark.parametrize("encoder", ["joint", "set"])


def layout(encoder, record=RECORD, rng=None):
    return LAYOUTS[encoder](record, load_config("nene:generate"), rng)


def test_the_published_prompts():
    task = Nene(load_config("nene:generate", {"nene.encoder": "joint", "nene.cues": False}))
    example = task.example(replace(RECORD, paragraphs=RECORD.paragraphs[:2]), None)
    assert [segment.text for segment in example.segments] == [
        "generate question: answer: Oslo, context: A; B: By Ann. Ann: Born in Oslo. "
        "documents: Ann: Ann writes. Born in Oslo. A; B: By Ann. Long.",
        "select relevant document indexes: answer: Oslo, context: "
        "Ann: [1] Ann writes. [2] Born in Oslo. A; B: [3] By Ann. [4] Long.",
    ]
    assert [target.text for target in example.targets] == ["Q?", "2; 3;"]


def test_cues_tie_paragraphs_to_the_answer_in_any_order():
    paragraphs = [
        Paragraph("Ann Lee", ("", "Ann Lee writes.", "She was born in Oslo.")),
        Paragraph("Tides (novel)", ("Tides is a novel.", "It is by Ann Lee.")),
        Paragraph("Bo Ray", ("Bo Ray reads Tides.",)),  # Neither of these two holds the answer.
        Paragraph("Osloites", ("They sail.",)),
    ]
    expected = {
        ("Ann Lee", 1): ["target"],
        ("Ann Lee", 2): ["answer"],
        ("Tides (novel)", 0): ["opening"],
        ("Tides (novel)", 1): ["link"],
        ("Bo Ray", 0): ["opening"],
        ("Osloites", 0): ["opening"],
    }
    for order in itertools.permutations(paragraphs):
        cues = find_cues(replace(RECORD, paragraphs=order))
        assert {(order[p].title, s): own for (p, s), own in cues.items()} == expected

    own = layout("set", replace(RECORD, paragraphs=tuple(paragraphs)))
    assert own.selection_text([(0, 1), (0, 2), (1, 1)]) == (
        "answer: Ann Lee [2]; link: Tides (novel) [2]; target: Ann Lee [1];"
    )
    assert own.paragraphs[1].context[1] == "[2] (link) It is by Ann Lee."


@ENCODERS
def test_any_selection_is_read_back_in_any_order(encoder):
    for seed in range(30):
        own = layout(encoder, rng=(rng := random.Random(seed)))
        selected = rng.sample(sorted(own.labels), rng.randint(1, 5))
        assert sorted(own.parse(own.selection_text(selected))) == sorted(selected)


def test_malformed_repeated_and_unknown_indexes_are_dropped():
    assert sorted(layout("joint").parse("2; 2, x 99 0 3 " + "9" * 5000)) == [(0, 2), (1, 0)]


@ENCODERS
@settings(max_examples=100, derandomize=True, deadline=None)
@given(text=st.text() | st.text("Ann [12];"))
def test_any_ranker_output_gives_real_sentences(encoder, text):
    own = layout(encoder)
    selected = own.parse(text)
    assert len(set(selected)) == len(selected)
    assert set(selected) <= own.labels.keys()


def test_negatives():
    sentences = [(0, n) for n in range(6)]
    for seed in range(30):
        easy, hard = draw_negatives(sentences[:3], sentences, random.Random(seed))
        assert sorted(easy) == sentences[3:]
        assert len(hard) == 3
        assert 0 < len(set(hard) & set(sentences[:3])) < 3
    assert draw_negatives(sentences[:1], sentences[:1], random.Random(0)) == [[], []]


def test_documents_are_shuffled_afresh():
    task = Nene(load_config("nene:paper"))
    assert len({task.example(RECORD, random.Random(n)).segments[1] for n in range(10)}) > 5


@ENCODERS
def test_supporting_facts_reach_only_the_oracle(encoder):
    def prompts(record):
        seen = []
        task = Nene(load_config("nene:generate", {"nene.encoder": encoder}))
        model = Scripted(lambda asked, *_, **__: seen.extend(asked) or ["1; opening: Ann [1];"])
        task.validation_rows([record], model)
        return [
            replace(prompt, encoded=prompt.encoded and prompt.encoded.segments) for prompt in seen
        ]

    assert len(prompts(RECORD)) == 2
    assert prompts(RECORD) == prompts(replace(RECORD, supporting=((2, 0),), question="Other?"))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_no_order_of_paragraphs_changes_the_set_encoders_logits(tiny, world, family):
    bench = Bench(tiny[family], "nene:generate", {"nene.encoder": "set", "nene.order_loss": "none"})

    @jax.jit
    def logits(batch):
        model = bind(bench.spec, bench.kernels, bench.weights)
        source = losses.encode(model, batch, NO_DROPOUT)
        return model.logits(losses.decode(model, batch, source, NO_DROPOUT))

    for record, other in zip(world[:3], world[3:], strict=False):
        record = replace(record, paragraphs=record.paragraphs + other.paragraphs)
        examples = [bench.task.example(record, random.Random(seed)) for seed in range(4)]
        batches = [
            bench.update([example], (1, 4, 256, 128, 1)).batches[0][1] for example in examples
        ]
        assert len({example.segments for example in examples}) > 1
        first, *others = (logits(batch)[batch.term > 0] for batch in batches)
        for shuffled in others:
            np.testing.assert_allclose(shuffled, first, atol=1e-4)


def test_default_decoding_writes_long_targets_that_repeat_themselves(small, tmp_path):
    """Escaped letters repeat runs of tokens, and the last target is over 64 tokens."""
    questions = ["Is Dvořák Dvořák, or Dvořák?", "Кто написал Кто виноват? Кто?"]
    rows = [
        {
            "question": question,
            "answer": answer,
            "context": [["T", [f"It is {answer}."]]],
            "supporting_facts": [["T", 0]],
        }
        for question, answer in zip(questions, ("a river", "1846"), strict=True)
    ]
    write_jsonl(file := tmp_path / "rows.jsonl", rows)
    keys = {f"data.{split}": str(file) for split in ("train", "valid", "eval")}
    keys |= {"model.name": small["model.name"], "model.dropout": 0.0, "train.steps": 700}
    keys |= {
        "train.batch_size": 2,
        "train.learning_rate": 1e-2,
        "train.eval_every": 700,
        "checkpoint.every": 0,
    }
    train(load_config("nene", keys), tmp_path / "run")
    predict("qg", tmp_path / "run", file, tmp_path / "out.jsonl")
    assert [row["prediction"] for row in read_jsonl(tmp_path / "out.jsonl")] == questions
