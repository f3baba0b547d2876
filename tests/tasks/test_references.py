"""References are the dataset's text. The tokenizer's copy of them would score too well."""

from dataclasses import replace

import pytest

from mhr.data.records import Answer
from tests.kit import Bench


@pytest.mark.parametrize("config", ["qa", "nene:generate"])
def test_references_do_not_pass_through_the_tokenizer(tiny, world, config):
    text = "Which  {東京} ship?"
    bench = Bench(tiny["t5"], config, stock=True)
    tokenizer = bench.tokenize.tokenizer
    (copy,) = tokenizer.decode(tokenizer.encode([text]))
    assert "東京" not in copy

    record = replace(world[0], question=text, answers=(Answer(text),), hops=())
    (row,) = bench.task.evaluate([record], bench.generate(4))
    if config == "qa":
        assert row["gold"] == [[text]]
        assert bench.task.score([row | {"answers": [copy]}])["em"] == 0
    else:
        assert row["reference"] == text
        assert bench.task.score([row | {"prediction": copy}], meteor=False)["rouge_l"] < 100
