import pytest

from mhr.data.records import Answer, Paragraph
from mhr.data.text import holds_answer, normalize_answer, paragraph_holds, words


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The Beatles", "beatles"),
        (" an  Apple, a day. ", "apple day"),
        ("U.S.A.", "usa"),
        ("Theatre", "theatre"),
        ("3,500", "3500"),
        ("Beyoncé’s", "beyoncé’s"),
    ],
)
def test_normal_form_is_squads(answer, expected):
    assert normalize_answer(answer) == expected


def test_answers_of_only_articles_or_punctuation_stay_apart():
    answers = ["The The", "A", "!!!", "?", "the", ""]
    assert len({normalize_answer(answer) for answer in answers}) == len(answers)
    assert normalize_answer(" THE  the") == normalize_answer("The The")


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It flows through MALI, then Niger.", Answer("Mali"), True),
        ("Somalia and Malibu", Answer("Mali"), False),
        ("Lincoln’s hat", Answer("Lincoln's"), True),
        ("in the U.S. today", Answer("United States", ("U.S.",)), True),
        ("New\nYork", Answer("New York"), True),
        ("New Jersey and York", Answer("New York"), False),
        ("in 19901", Answer("1990"), False),
        ("written in C", Answer("C++"), False),
        ("Jose\u0301 came", Answer("José"), True),
        ("首都是东京。", Answer("东京"), True),
        ("रामायण", Answer("राम"), False),
        ("the band !!! played", Answer("!!!"), True),
        ("anything", Answer(" "), False),
    ],
)
def test_holds_whole_words(text, answer, expected):
    assert holds_answer(text, [Answer("absent"), answer]) is expected


def test_a_title_counts_but_does_not_run_into_the_text():
    paragraph = Paragraph("New", ("York is old.",))
    assert paragraph_holds(paragraph, [Answer("new")])
    assert not paragraph_holds(paragraph, [Answer("New York")])


def test_words():
    assert words("Who's STRASSE, 东京 2x?") == ["who", "s", "strasse", "东", "京", "2x"]
