import collections
import json
import sys
from unittest import mock

import jax
import pytest

from mhr import display, runtime
from mhr.data.files import write_jsonl
from mhr.input.feed import Feed
from mhr.kernels import choose
from mhr.storage.run_folder import RunFolder
from mhr.training.step import TrainStep
from tests.kit import flags, read_jsonl, reference_texts

TASK = """
import jax.numpy as jnp
import numpy as np
from mhr.configs import base
from mhr.tasks.qa import QA

class Probed(QA):
    def __init__(self, config):
        super().__init__(config)
        self.terms = {"gen": 1.0, "probe": 0.5}

    def new_weights(self, arch, rng):
        return {"probe": np.ones(arch.width)}

    def encoder_sums(self, weights, batch, states):
        return {"probe": jnp.square(weights["probe"]).sum()}

def read(config, split):
    return [{"question": f"{split} {n}?", "answer": str(n)} for n in range(9)]

def get_config():
    config = base.get_config()
    config.task = f"{__file__}:Probed"
    config.data.train = config.data.eval = f"py:{__file__}:read"
    return config
"""


def test_the_run_folder(trained):
    config = json.loads((trained / "config.json").read_text())
    assert (config["format"], config["train"]["batch_size"]) == (2, 4)
    assert config["versions"]["jax"]
    rows = read_jsonl(trained / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "loss_gen", "examples_per_second", "valid_em"} <= rows[-1].keys()
    assert list(trained.glob("tensorboard/events.*"))
    (folder,) = (trained / "eval").iterdir()
    assert {"em", "f1", "hop1_em"} <= json.loads((folder / "metrics.json").read_text()).keys()
    assert len({row["id"] for row in read_jsonl(folder / "predictions.jsonl")}) == 13


def test_eval(mhr, run, small):
    assert mhr("eval", f"--workdir={run}")["step"] == 6
    every = mhr("eval", f"--workdir={run}", "--step=all", "--config.data.eval_limit=5")
    assert [(row["step"], row["count"]) for row in every["steps"]] == [(2, 5), (4, 5), (6, 5)]
    assert "[2, 4, 6]" in mhr("eval", f"--workdir={run}", "--step=3", code=2)
    assert mhr("eval", "--config=qa", *flags(small))["step"] is None


def test_nene_from_training_to_questions_about_plain_documents(mhr, small, tmp_path):
    keys = small | {"nene.encoder": "set", "nene.controls": True, "nene.order_loss": "hard"}
    keys |= {"train.steps": 2, "decode.beams": 1}
    result = mhr("train", "--config=nene", f"--workdir={tmp_path / 'w'}", *flags(keys))
    assert {"bleu4", "oracle_bleu4", "random_bleu4", "ranker_f1"} <= result.keys()
    assert result["shuffle_changed_selections"] == 0
    row = read_jsonl(tmp_path / "w/metrics.jsonl")[0]
    assert row["loss"] == pytest.approx(row["loss_gen"] + row["loss_rank"] + row["loss_order"] / 10)

    context = [{"title": "Peña", "text": "Peña is a town. It lies on the Tor."}]
    write_jsonl(tmp_path / "in.jsonl", [{"id": "x", "answer": "Tor", "context": context}])
    files = [f"--input={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.jsonl'}"]
    mhr("predict", "--task=qg", f"--model={tmp_path / 'w'}", "--samples=2", *files)
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    assert row["id"] == "x"
    assert {tuple(pair) for pair in row["selected"]} <= {("Peña", 0), ("Peña", 1)}
    assert row["selected"]
    assert len(set(row["samples"])) == 2


def test_predict_keeps_the_order_and_reads_no_label(mhr, trained, tmp_path):
    rows = [
        {"id": f"q{n}", "question": "Who wrote " + "it " * n, "context": "A."} for n in (9, 1, 5)
    ]
    outputs = []
    for extra in ({}, {"answer": "x", "supporting_facts": 7}):
        write_jsonl(file := tmp_path / "in.jsonl", [row | extra for row in rows])
        arguments = ["predict", "--task=qa", f"--model={trained}", f"--input={file}"]
        mhr(*arguments, f"--output={tmp_path / 'out.jsonl'}")
        outputs.append(read_jsonl(tmp_path / "out.jsonl"))
    assert outputs[0] == outputs[1]
    assert [row["id"] for row in outputs[0]] == ["q9", "q1", "q5"]
    assert "overwrite the input" in mhr(*arguments, f"--output={file}", code=2)


def test_prepare(mhr, small, tmp_path):
    keys = small | {"qa.setting": "combo"}
    report = mhr("prepare", "--config=qa", f"--output={tmp_path}", *flags(keys))
    rows = read_jsonl(tmp_path / "train.jsonl")
    assert len(rows) == report["train"]["examples"]
    assert report["train"]["kinds"].keys() == {"single", "concat", "single_sparql", "multi_sparql"}
    assert rows[0].keys() == {"id", "kind", "input", "target"}


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_transformers_generates_the_same_text_from_an_export(
    mhr, tiny, small, world, tmp_path, family
):
    keys = small | {"model.name": tiny[family], "data.eval": ""}
    mhr("train", "--config=qa", f"--workdir={tmp_path / 'w'}", *flags(keys))
    result = mhr("export", f"--workdir={tmp_path / 'w'}", f"--output={tmp_path / 'hf'}")
    assert "question: QUESTION context:" in result["needs"][0]
    assert "neither empty" in mhr(
        "export", f"--workdir={tmp_path / 'w'}", f"--output={tmp_path}", code=2
    )

    prompts = [record.question for record in world[:6]]
    write_jsonl(tmp_path / "in.jsonl", [{"input": text} for text in prompts])
    options = ["--beams=2", "--max_new_tokens=9", "--dtype=float32", f"--model={tmp_path / 'w'}"]
    files = [f"--input={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.jsonl'}"]
    mhr("predict", "--task=text", *options, *files)
    texts = [row["prediction"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert any(texts)
    assert texts == reference_texts(str(tmp_path / "hf"), prompts, num_beams=2, max_new_tokens=9)


def test_a_dataset_and_a_task_with_weights_from_one_outside_file(mhr, small, tmp_path):
    (file := tmp_path / "mine.py").write_text(TASK)
    result = mhr("train", f"--config={file}", f"--workdir={tmp_path / 'w'}", *flags(small))
    probe = [row["loss_probe"] for row in read_jsonl(tmp_path / "w/metrics.jsonl")]
    assert result["count"] == 9
    assert probe[-1] < probe[0] == 32


def test_a_terminal_gets_a_table_in_which_text_stays_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    examples = [{"answer": "[masked]", "prediction": "[/bold]"}]
    display.show({"em": 50.0, "before": {"em": 12.5}, "examples": examples})
    out = capsys.readouterr().out
    assert all(text in out for text in ("12.50", "50.00", "[masked]", "[/bold]"))


def test_bench_times_steps_and_predictions_and_writes_nothing(mhr, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = mhr("bench", "--config=qa", "--steps=3", "--records=2", *flags(small))
    assert result["examples_per_second"] * result["step_seconds"] == pytest.approx(4)
    assert 0 < result["real_tokens_percent"] <= 100
    assert 0 <= result["data_wait_percent"] < 100
    assert result["predictions"] >= 2 and result["predictions_per_second"] > 0
    assert list(tmp_path.iterdir()) == []


def test_a_resume_keeps_its_type_and_its_shape_until_the_memory_changes(mhr, run, monkeypatch):
    def resume(steps):
        mhr("train", f"--workdir={run}", f"--config.train.steps={steps}", "--config.data.eval=")
        return RunFolder(run).read().choices

    first, searches, search = RunFolder(run).read().choices, [], Feed.choose_shape
    monkeypatch.setattr(choose, "multiplies_bfloat16", lambda _: first["dtype"] != "bfloat16")
    monkeypatch.setattr(Feed, "choose_shape", lambda *args: searches.append(1) or search(*args))
    assert (resume(7), searches) == (first, [])
    monkeypatch.setattr("mhr.training.setup.device_bytes", lambda: 2**31)
    assert (resume(8)["shape"]["chosen_for"]["device_gb"], searches) == (2, [1])


def test_training_compiles_once_for_each_shape(mhr, small, tmp_path):
    keys = small | {
        "train.steps": 40,
        "checkpoint.every": 0,
        "data.eval": "",
        "model.dropout": 0.25,
    }
    jax.clear_caches()
    before, shapes, call = len(runtime.compilations), set(), TrainStep.__call__

    def recorded(step, state, update, *more):
        shapes.update(shape for shape, _ in update.batches)
        return call(step, state, update, *more)

    with (
        mock.patch.object(TrainStep, "__call__", recorded),
        mock.patch.object(choose, "CPU_LANES", 1),
    ):
        mhr("train", "--config=qa", f"--workdir={tmp_path}", *flags(keys))
    compiled = collections.Counter(runtime.compilations[before:])
    assert compiled["jit(_gradients)"] == len(shapes) <= 4
    assert compiled["jit(_apply)"] == 1
    assert compiled["jit(_add_gradients)"] <= 1
