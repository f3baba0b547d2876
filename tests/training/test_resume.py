import contextlib
import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
from etils import epath

from mhr.commands.train import train
from mhr.config import load_config
from mhr.errors import RunError, UserError
from mhr.main import main
from mhr.storage.run_folder import RunFolder
from mhr.training import lease
from tests.kit import finish, flags, losses_of, read_jsonl, snapshot, start_hosts, weights_of


@pytest.fixture
def config(small):
    return lambda more=None: load_config("qa", small | {"checkpoint.keep": 0} | (more or {}))


def test_a_finished_run_is_left_as_it_is(run, config):
    before = snapshot(run)
    assert train(config(), run)["count"] == 13
    assert snapshot(run) == before


def test_an_extension_keeps_the_past(run, trained, config):
    train(config({"train.steps": 9}), run)
    rows = read_jsonl(run / "metrics.jsonl")
    assert rows[:6] == read_jsonl(trained / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 10))
    assert RunFolder(run).read().ends == [6, 9]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"train.learning_rate": 0.1}, r"train.learning_rate: 0.0005 -> 0.1"),
        ({"world.seed": 5}, r"(?s)the train records of world: .*world.seed: 0 -> 5"),
        ({"train.steps": 4}, "6 -> 4"),
    ],
)
def test_a_change_is_refused_and_shown(run, config, change, shown):
    before = snapshot(run)
    with pytest.raises(UserError, match=shown):
        train(config(change), run)
    assert snapshot(run) == before


@pytest.mark.parametrize("item", ["weights/**/*", "optimizer/**/*", "progress/metadata", "_CHECK*"])
def test_a_truncated_checkpoint_is_set_aside(run, trained, config, caplog, item):
    files = [file for file in (run / "checkpoints/6").glob(item) if file.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    train(config(), run)
    assert "is damaged" in caplog.text
    assert "Step 6 is set aside" in caplog.text
    assert losses_of(run) == losses_of(trained)
    np.testing.assert_equal(weights_of(run), weights_of(trained))


def test_a_full_disk_stops_the_run_and_it_goes_on_later(run, trained, config, monkeypatch):
    shutil.rmtree(run / "checkpoints/6")
    room = iter([shutil.disk_usage(run)])  # Enough at the start, and none at the save.
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(run)._replace(free=10)
        patch.setattr(shutil, "disk_usage", lambda _: next(room, full))
        with pytest.raises(RunError, match=r"the disk is full.*goes on from step 4"):
            train(config(), run)
    train(config(), run)
    assert losses_of(run) == losses_of(trained)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_log_that_cannot_be_written_stops_the_run(run, small, monkeypatch, capsys):
    shutil.rmtree(run / "checkpoints/6")
    monkeypatch.setattr("tensorboardX.record_writer.open_file", lambda _: open("/dev/full", "wb"))  # noqa: SIM115
    assert main(["train", "--config=qa", f"--workdir={run}", *flags(small)]) == 1
    assert "No space left on device. Free some room" in capsys.readouterr().err
    assert RunFolder(run).steps() == [2, 4]


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, config):
    wild = {"train.learning_rate": 1e30, "checkpoint.every": 1, "train.warmup": 0.0}
    with pytest.raises(RunError, match="not finite at step"):
        train(config(wild), tmp_path)
    assert all(np.isfinite(x).all() for x in weights_of(tmp_path).values())
    assert np.isfinite(losses_of(tmp_path)).all()


def test_the_latest_and_the_best_are_kept(tmp_path, config, monkeypatch):
    scores = iter([0.0, 1.0, 9.0, 2.0, 3.0, 4.0, 5.0])
    monkeypatch.setattr(
        "mhr.training.job.TrainingJob._validate", lambda *_: {"score": next(scores)}
    )
    result = train(config({"checkpoint.keep": 2, "train.eval_every": 1}), tmp_path)
    assert RunFolder(tmp_path).steps() == [2, 5, 6]
    assert result["step"] == 2


def test_a_new_run_starts_from_anothers_weights_and_freezes_some(trained, tmp_path, config):
    keys = {"model.name": str(trained), "train.freeze": "^encoder", "train.optimizer": "adafactor"}
    train(config(keys | {"train.steps": 2, "data.eval": ""}), tmp_path)
    old, new = weights_of(trained, "best"), weights_of(tmp_path)
    same = {name for name in old if np.array_equal(old[name], new[name])}
    assert same == {name for name in old if name.startswith("encoder")}


def test_a_folder_of_other_things_is_not_overwritten(tmp_path, config):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not a run folder"):
        train(config(), tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "config.json": b"{}"}


def test_another_hosts_lease_holds_only_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0.5)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        (far := lease.Lease(epath.Path(tmp_path))).acquire()
    with pytest.raises(UserError, match="on elsewhere is training"):
        lease.Lease(epath.Path(tmp_path)).acquire()
    left_behind = (tmp_path / "lease.json").read_bytes()
    far.release()
    (tmp_path / "lease.json").write_bytes(left_behind)
    (near := lease.Lease(epath.Path(tmp_path))).acquire()
    near.release()


@pytest.fixture
def project(tmp_path, small, monkeypatch):
    """A run that was begun in its project's folder, with relative paths. Returns its overrides."""
    shutil.copytree(small["model.name"], tmp_path / "project/models/tiny")
    for name in ("a", "b", "dev"):
        rows = [{"question": f"Who built {name} {n}?", "answer": f"Ann {n}"} for n in range(8)]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / f"project/{name}.jsonl").write_text(lines)
    keys = {"model.name": "./models/tiny/", "train.steps": 2, "train.eval_first": True}
    keys = small | keys | {"data.train": "a.jsonl,b.jsonl*2", "data.eval": "dev.jsonl"}
    monkeypatch.chdir(tmp_path / "project")
    train(load_config("qa", keys), tmp_path / "run")
    return keys


def test_a_run_resumes_from_anywhere_and_without_its_first_model(project, tmp_path, tiny):
    def extend(steps, more=None):
        keys = project | {"train.steps": steps} | (more or {})
        assert train(load_config("qa", keys), tmp_path / "run")["count"] == 8
        assert RunFolder(tmp_path / "run").steps()[-1] == steps

    with contextlib.chdir(tmp_path):
        extend(3)
    with pytest.raises(UserError, match=r"model\.name"):  # The first is still there.
        extend(4, {"model.name": tiny["t5"]})
    os.rename("models", "moved")
    extend(4, {"model.name": "moved/tiny"})
    with pytest.raises(UserError, match=r"model\.name"):
        extend(5, {"model.name": tiny["bart"]})
    shutil.rmtree("moved")
    extend(5)
    with contextlib.chdir(tmp_path):
        assert main(["train", "--workdir=run", "--config.train.steps=6"]) == 0
    assert RunFolder(tmp_path / "run").read().ends == [2, 3, 4, 5, 6]


def test_a_workdir_is_no_input_and_no_part_of_a_run(run, config, small, tmp_path):
    model = shutil.copytree(small["model.name"], tmp_path / "tiny")
    (tmp_path / "let").mkdir()
    (tmp_path / "let/lease.json").write_text('{"rent": 900}')
    before = snapshot(tmp_path)
    for workdir, message in [
        (model, "overwrite the input"),
        (model / "tuned", "overwrite the input"),
        (run / "inner", "is a run folder"),
        (tmp_path / "let", "which is not mhr's"),
    ]:
        with pytest.raises(UserError, match=message):
            train(config({"model.name": str(model)}), workdir)
    assert snapshot(tmp_path) == before


def test_the_engines_choices_outlast_a_resume(run, config):
    folder = RunFolder(run)
    folder.write(dataclasses.replace(folder.read(), choices={"shapes": [[4, 128]]}))
    train(config({"train.steps": 7}), run)
    assert folder.read().choices.items() >= {"shapes": [[4, 128]]}.items()
    assert json.loads((run / "config.json").read_text())["format"] == 2


READER = """
import os
from mhr.data.records import Answer, Record

def read(config, split):
    answers = lambda n: () if split == "eval" and n == 3 else (Answer(f"Ann {n}"),)
    records = [Record(f"{split}{n}", f"Who built {split} {n}?", answers(n)) for n in range(9)]
    return records[::-1] if os.environ.get("MHR_PROCESS_ID") == "1" else records
"""


def test_eval_records_without_answers_are_refused_before_training(tmp_path, config):
    (tmp_path / "reader.py").write_text(READER)
    with pytest.raises(UserError, match="answer"):
        train(config({"data.eval": f"py:{tmp_path}/reader.py:read"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_hosts_that_hold_different_records_are_refused(tmp_path, small):
    (tmp_path / "reader.py").write_text(READER)
    keys = flags(small | {"data.train": f"py:{tmp_path}/reader.py:read"})
    for process in start_hosts(2, "train", "--config=qa", *keys, f"--workdir={tmp_path / 'run'}"):
        assert "do not agree on the train records" in finish(process, 2)
    assert not (tmp_path / "run").exists()
