"""Where NENE finds the answer, how it names sentences, and what it keeps for format 1."""

import itertools
import logging
from dataclasses import replace

import pytest

from mhr.config import load_config
from mhr.data.records import Answer, Paragraph, Record
from mhr.models.pretrained import Pretrained
from mhr.models.tokenizer import Tokenizer
from mhr.storage.formats import saved_config
from mhr.tasks.cues import find_cues
from mhr.tasks.layouts import LAYOUTS
from mhr.tasks.nene import Nene
from tests.kit import Scripted

TWICE = Record(
    "twice",
    "When did it burn?",
    (Answer("1907"),),
    (Paragraph("Hall", ("It opened in 1907.", "It has a dome.", "Its wing burnt in 1907.")),),
)
NAMESAKES = Record(
    "namesakes",
    "Who dug the canal that Velm lies on?",
    (Answer("Ida Roe"),),
    (
        Paragraph("Velm", ("Velm lies on Long Canal.",)),
        Paragraph("Long Canal", ("It freezes often.", "It passes Tarn.")),
        Paragraph("Long Canal", ("Ida Roe dug it.",)),
        Paragraph("Tarn", ("Tarn is a lake.",)),
    ),
    supporting=((0, 0), (2, 0)),
)


def answer_cues(record, rules=2):
    return sorted(s for s, cues in find_cues(record, rules).items() if "answer" in cues)


def writing(text):
    """In place of a model."""
    return Scripted(lambda prompts, *_, **__: [text] * len(prompts))


@pytest.mark.parametrize("answer", ["no", "Yes."])
def test_yes_and_no_are_not_looked_for(answer):
    paragraph = Paragraph("Song", ("It is a song.", "It reached No. 3, yes."))
    record = Record("r", answers=(Answer(answer),), paragraphs=(paragraph,))
    assert find_cues(record) == {(0, 0): ["opening"]}
    assert (
        "answer_absent" not in Nene(load_config("nene:generate")).predict([record], writing(""))[0]
    )
    assert answer_cues(replace(record, answers=(Answer("No. 3"),))) == [(0, 1)]


def test_a_paragraph_takes_no_cue_from_another_of_its_title():
    expected = {
        "Velm lies on Long Canal.": ["link", "opening"],
        "It freezes often.": ["opening"],
        "Ida Roe dug it.": ["answer", "target"],
        "Tarn is a lake.": ["opening"],
    }
    for order in itertools.permutations(NAMESAKES.paragraphs):
        cues = find_cues(replace(NAMESAKES, paragraphs=order))
        assert {order[p].sentences[s]: kinds for (p, s), kinds in cues.items()} == expected


def test_the_ranker_gets_no_credit_for_another_paragraph_of_the_title():
    task = Nene(load_config("nene:generate", {"nene.encoder": "joint", "nene.controls": True}))
    (right,), (wrong,) = (task.evaluate([NAMESAKES], writing(text)) for text in ("1; 4;", "1; 2;"))
    assert (
        sorted(right["selected"]) == sorted(wrong["selected"]) == [["Long Canal", 0], ["Velm", 0]]
    )
    assert (right["selected_paragraphs"], wrong["selected_paragraphs"]) == ([0, 2], [1, 0])
    assert [task.score([row], meteor=False)["ranker_f1"] for row in (right, wrong)] == [100, 50]


@pytest.mark.parametrize("config", ["nene:generate", "nene:paper"])
def test_the_given_occurrence_of_the_answer_counts(config):
    records = [replace(TWICE, answer_place=place) for place in [(0, 0, 13), (0, 2, 18), None]]
    assert list(map(answer_cues, records)) == [[(0, 0)], [(0, 2)], [(0, 0), (0, 2)]]
    rows = Nene(load_config(config)).predict(records, writing(""))
    assert [row["selected"] for row in rows] == [[["Hall", 0]], [["Hall", 2]], []]


def test_absent_answers_are_counted(caplog):
    task, records = (
        Nene(load_config("nene:generate")),
        [TWICE, replace(TWICE, answers=(Answer("190"),))],
    )
    with caplog.at_level(logging.WARNING):
        rows = task.predict(records, writing(""))
    assert [row.get("answer_absent") for row in rows] == [None, True]
    assert "1 of 2 records" in caplog.text
    assert task.validation_scores(task.validation_rows(records, writing("")))["absent_answers"] == 1


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("title", ["Annals of the parish", "ệ{|}~", "𠀀東京"])
def test_the_ranker_has_room_to_name_every_sentence(tiny, family, title):
    paragraphs = tuple(Paragraph(f"{title * 3} {n}", ("One.", "Two.", "Three.")) for n in range(12))
    record, limits = replace(TWICE, paragraphs=paragraphs), []
    layout = LAYOUTS["set"](record, load_config("nene:generate"), None)
    tokenizer = Tokenizer(Pretrained(tiny[family]).description.tokenizer)
    (tokens,) = tokenizer.encode([" " + layout.selection_text(layout.labels)])

    def generate(prompts, title, limit=0, **_):
        limits.append(limit)
        return tokenizer.decode([tokens[:limit]])

    (row,) = Nene(load_config("nene:generate")).predict([record], Scripted(generate))
    assert 256 < len(tokens) + 2 <= limits[0]
    assert len(row["selected"]) == 36


def test_a_model_of_format_1_is_prompted_as_it_was_trained():
    saved = load_config("nene:generate").to_dict()
    del saved["nene"]["rules"]
    config = saved_config(saved)
    placed = LAYOUTS["set"](replace(TWICE, answer_place=(0, 2, 18)), config, None)
    assert placed.ranker == LAYOUTS["set"](TWICE, config, None).ranker
    assert (placed.parse(""), placed.ranker_limit) == ([], 256)

    refusal = Record("r", answers=(Answer("no"),), paragraphs=(Paragraph("", ("It is No. 3.",)),))
    assert answer_cues(refusal, rules=1) == [(0, 0)]
    cues = find_cues(NAMESAKES, rules=1)
    assert [cues[1, 0], cues[1, 1], cues[3, 0]] == [["target"], ["link"], ["target"]]
