"""A run says whether it beat the model that it began from, and what its scores were given."""

import json
import logging

import pytest

from mhr.commands.compare import compare
from mhr.commands.eval import eval_run
from mhr.commands.export import export
from mhr.commands.train import train
from mhr.config import load_config, override
from mhr.storage.run_folder import RunFolder
from mhr.tasks.qa import QA
from tests.exports.programs import card_of

SHORTFALL = "Training did not beat the starting model"


@pytest.mark.parametrize(
    ("scores", "beat"), [((30, 20), False), ((20, 20), False), ((20, 30), True)]
)
def test_the_best_step_is_held_against_the_start(
    small, tmp_path, monkeypatch, caplog, scores, beat
):
    in_turn = iter(scores)
    monkeypatch.setattr(QA, "validation_scores", lambda self, rows: {"em": float(next(in_turn))})
    config, run = load_config("qa", small | {"train.steps": 2}), tmp_path / "run"
    with caplog.at_level(logging.INFO):
        result = train(config, run)
    assert (result["start_valid_score"], result["valid_score"]) == scores
    assert (result["beat_start"], SHORTFALL in caplog.text) == (beat, not beat)
    assert "step 0, validation given gold paragraphs" in caplog.text

    for use in (lambda: train(config, run), lambda: eval_run(config, run)):
        caplog.clear()
        use()
        assert (SHORTFALL in caplog.text) != beat
    export(run, tmp_path / "export")
    assert (SHORTFALL in card_of(tmp_path / "export")) != beat


def test_the_start_is_scored_as_the_earlier_run_scored_it(small, tmp_path):
    config = load_config(
        "nene", small | {"train.steps": 2, "data.eval": "", "model.dtype": "float32"}
    )
    first = train(config, tmp_path / "first")
    second = train(override(config, {"model.name": str(tmp_path / "first")}), tmp_path / "second")
    assert second["start_valid_score"] == pytest.approx(first["valid_score"])
    assert first["valid_score"] > 0
    assert first["given"] == "gold paragraphs"


def test_a_result_says_what_it_was_given_of_the_labels(run):
    config, folders = RunFolder(run).read().config, []
    expected = {"sentences": "gold sentences", "paragraphs": "gold paragraphs", "all": None}
    for context, given in expected.items():
        result = eval_run(override(config, {"data.context": context}), run)
        folders.append(result["folder"])
        with open(f"{result['folder']}/metrics.json") as file:
            assert result.get("given") == json.load(file).get("given") == given
    compared = compare(folders[1], folders[2])
    assert (compared["a_given"], "b_given" in compared) == ("gold paragraphs", False)
