"""Runs that end before their schedule does."""

import json
import shutil

import numpy as np
import pytest

from mhr.commands.train import train
from mhr.config import load_config
from mhr.errors import Interrupted, UserError
from mhr.main import call
from mhr.storage.run_folder import RunFolder
from mhr.training.ending import out_of_patience
from tests.fixtures.format_1 import unpack
from tests.kit import FULL, losses_of, snapshot, weights_of


@pytest.fixture
def config(small):
    return lambda more: load_config("qa", small | {"data.eval": ""} | more)


def script_scores(monkeypatch, by_step):
    def validate(job, weights, step, task=None):
        return {"score": by_step[step] if step else 0.0}

    monkeypatch.setattr("mhr.training.job.TrainingJob._validate", validate)


def train_until_stopped(config, run, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("mhr.training.loop.stop_requested", lambda reached: reached == step)
        train(config, run)


@pytest.mark.parametrize("patience", [1, 2, 3])
def test_patience_runs_out_when_that_of_transformers_does(patience):
    pytest.importorskip("torch", reason="transformers' callback is the oracle")
    from types import SimpleNamespace

    from transformers.trainer_callback import EarlyStoppingCallback

    for scores in np.random.default_rng(0).integers(5, size=(50, 8)).tolist():
        theirs, state = EarlyStoppingCallback(patience), SimpleNamespace(best_metric=None)
        for count, score in enumerate(scores, 1):
            theirs.check_metric_value(SimpleNamespace(greater_is_better=True), state, None, score)
            state.best_metric = max(scores[:count])
            stops = theirs.early_stopping_patience_counter >= patience
            assert out_of_patience(scores[:count], patience) == stops
            assert not out_of_patience(scores[:count], 0)


def test_patience_is_counted_across_a_stop_and_can_be_raised(
    config, trained, tmp_path, monkeypatch
):
    script_scores(monkeypatch, {1: 1.0, 2: 5.0, 3: 4.0, 4: 5.0, 5: 9.0, 6: 0.0})
    keys, run = {"train.eval_every": 1, "train.patience": 2}, RunFolder(tmp_path)
    train_until_stopped(config(keys), tmp_path, 3)
    assert not run.is_finished()
    train(config(keys), tmp_path)
    assert run.is_finished()
    assert losses_of(tmp_path) == losses_of(trained)[:4]

    before = snapshot(tmp_path)
    train(config(keys), tmp_path)
    assert snapshot(tmp_path) == before
    run.write(run.read().ending_at(6))  # As after a kill between the last save and config.json.
    train(config(keys), tmp_path)
    assert snapshot(tmp_path) == before

    assert train(config(keys | {"train.patience": 3}), tmp_path)["step"] == 5
    assert losses_of(tmp_path) == losses_of(trained)


def test_a_pruned_run_that_ended_early_stays_finished(run, config):
    folder = RunFolder(run)
    shutil.rmtree(run / "checkpoints/6")
    call(["train", f"--workdir={run}", "--finish", "--config.data.eval="])
    folder.keep_weights_only("best")
    assert call(["train", f"--workdir={run}"])["step"] == 4
    with pytest.raises(UserError, match="cannot be extended"):
        train(config({}), run)
    assert folder.read().last_step == 4


@pytest.mark.parametrize("log_every", [1, 2] if FULL else [2])
def test_a_stopped_run_finishes_where_it_is_and_can_still_go_on(
    config, trained, tmp_path, monkeypatch, log_every
):
    """The step has a row in the log already, or it has none."""
    script_scores(monkeypatch, {2: 1.0, 3: 7.0, 4: 2.0, 6: 3.0})
    first = config({"train.eval_every": 2, "train.log_every": log_every, "checkpoint.keep": 1})
    run = RunFolder(tmp_path)
    train_until_stopped(first, tmp_path, 3)
    assert run.find_steps("best") == [2]
    weights = weights_of(tmp_path)

    result = call(["train", f"--workdir={tmp_path}", "--finish"])
    assert (result["step"], result["valid_score"], run.is_finished()) == (3, 7.0, True)
    np.testing.assert_equal(weights_of(tmp_path), weights)
    assert [row["step"] for row in run.log()] == [1, 2, 3][log_every - 1 :]
    last, unbroken = run.log()[-1], RunFolder(trained).log()[2]
    assert last["valid_score"] == 7.0
    assert (last["loss"], last["learning_rate"]) == (unbroken["loss"], unbroken["learning_rate"])
    before = snapshot(tmp_path)
    assert call(["train", f"--workdir={tmp_path}"]) == result
    assert train(first, tmp_path, finish=True) == result
    assert snapshot(tmp_path) == before

    assert train(first, tmp_path)["step"] == 3
    assert run.steps() == [3, 6]  # Orbax has kept the best, by the score that it got later.
    np.testing.assert_equal(weights_of(tmp_path), weights_of(trained))


def test_fewer_steps_keep_the_schedule_and_drop_a_killed_runs_later_rows(run, trained, small):
    for step in (4, 6):
        shutil.rmtree(run / f"checkpoints/{step}")
    result = train(load_config("qa", small | {"train.steps": 2}), run)
    assert (result["step"], result["count"]) == (2, 13)
    assert losses_of(run) == losses_of(trained)[:2]
    assert RunFolder(run).log()[-1]["valid_score"] == RunFolder(run).progress(2)["score"]
    assert json.loads((run / "config.json").read_text())["run"]["early_end"] == 2

    train(load_config("qa", small | {"train.steps": 5, "data.eval": ""}), run)
    assert losses_of(run) == losses_of(trained)[:5]
    assert RunFolder(run).is_finished()


@pytest.mark.skipif(not FULL, reason="a long form: set MHR_TEST_FULL=1")
def test_a_run_of_format_1_can_be_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, run = unpack(tmp_path)["qa_unfinished"]["command"], RunFolder("qa_unfinished")
    losses = losses_of(run.path)
    call([*command, "--finish"])
    assert run.is_finished()
    assert losses_of(run.path) == losses
    assert run.log()[-1]["valid_score"] == run.progress(8)["score"]


def test_there_is_nothing_to_finish_in_a_new_folder(config, tmp_path):
    with pytest.raises(UserError, match="--finish ends a run that has a checkpoint"):
        train(config({}), tmp_path / "run", finish=True)
    assert not (tmp_path / "run").exists()
