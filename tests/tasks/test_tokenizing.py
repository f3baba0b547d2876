import pytest

from mhr.models.pretrained import Pretrained
from mhr.models.tokenizer import Tokenizer
from mhr.tasks.examples import Example, Segment, Target
from mhr.tasks.tokenizing import Tokenizing


@pytest.fixture(params=["t5", "bart"])
def tokenizing(request, tiny):
    model = Pretrained(tiny[request.param]).description
    return Tokenizing(Tokenizer(model.tokenizer), model.architecture, 64, 12)


def test_a_long_input_is_dealt_over_windows_and_loses_nothing(tokenizing, world):
    context = (*(s for r in world[:5] for p in r.paragraphs for s in p.sentences), "long " * 90)
    (windows,) = tokenizing.windows([Segment("who?", context, "end")])
    texts = tokenizing.tokenizer.decode([tokens for tokens, _ in windows])
    assert len(windows) > 2
    assert max(len(tokens) for tokens, _ in windows) <= 64
    assert all(text.startswith("who?") and text.endswith("end") for text in texts)
    assert "".join("".join(text[4:-3] for text in texts).split()) == "".join(context).replace(
        " ", ""
    )


def test_a_question_longer_than_a_window_is_kept(tokenizing):
    (windows,) = tokenizing.windows([Segment("why " * 80, ("because",))])
    texts = tokenizing.tokenizer.decode([tokens for tokens, _ in windows])
    assert "".join("".join(texts).split()) == "why" * 80 + "because"


def test_split_inputs_and_cut_targets_are_counted(tokenizing):
    long = Example("", "", (Segment("q", ("a b " * 60,)),), (Target("gen", "x y " * 20),))
    short = Example("", "", (Segment("q"),), (Target("gen", "x"),))
    counted = [(e.split_inputs, e.cut_targets) for e in tokenizing.examples([long, short])]
    assert counted == [(1, 1), (0, 0)]
