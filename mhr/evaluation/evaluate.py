"""Scores one model on one set of records, once: a result is kept until its causes change."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr import runtime
from mhr.config import flatten
from mhr.data import files
from mhr.data.contexts import gold_context
from mhr.data.records import Record
from mhr.data.text import normalize_answer
from mhr.evaluation import causes
from mhr.evaluation.loading import ModelRunner
from mhr.kernels.choose import choose_dtype
from mhr.models.coverage import warn_of_missing_characters
from mhr.stopping import failing_together
from mhr.storage.files import write_json
from mhr.storage.formats import FORMAT_1_VALUES
from mhr.storage.writes import unless_read_only
from mhr.tasks.catalog import config_for_model, make_task
from mhr.tasks.task import Row, Task
from mhr.training.saved import Checkpointed, Model

NO_BEARING = (
    *("train.", "checkpoint.", "log.", "mesh."),
    *("data.train", "data.valid", "decode.batch_size"),
)
"""Keys, by their beginnings, that cannot change an evaluation of given weights."""

_log = logging.getLogger(__name__)


def evaluate(
    config: ConfigDict,
    model: Model,
    records: Sequence[Record],
    parent: epath.Path | None,
    compute: bool = True,
) -> dict[str, Any]:
    """The scores, which are also kept with the predictions in a folder under `parent`.

    `config.data.context` is the context that has been applied to `records`. Without `compute`, the
    result is empty unless that folder already holds it. The result's "folder" is None if there is
    no `parent`, or it is read-only. Every host calls this, and gets the same result.
    """
    with failing_together("opening the task and the model"):
        config = config_for_model(config, model.task_weight_names)
        task = make_task(config)
        code = causes.MHR_SOURCE, causes.task_source(config.task)
        weights = model.identity, causes.tokenizer_and_config(model)
    settings = {k: v for k, v in flatten(config).items() if not k.startswith(NO_BEARING)}
    dtype = choose_dtype(config.model.dtype)  # What "auto" means depends on the machine.
    inputs = causes.digest(settings, dtype, weights, causes.agreed_fingerprint(records), code)
    step = model.step if isinstance(model, Checkpointed) else None
    folder = parent and parent / _folder_name(settings, step)
    if folder and (kept := runtime.on_leader(functools.partial(_kept_result, folder, inputs))):
        return kept
    if not compute:
        return {}

    warn_of_missing_characters(model.description.tokenizer, records)
    rows = ModelRunner(config, model, task)(task.evaluate, records)
    generated = any(record.generated for record in records)
    facts = {"step": step, "generated": generated, "inputs": inputs, "settings": settings}
    if given := gold_context(config.data.context):
        facts["given"] = given

    def score() -> dict[str, Any]:
        if isinstance(model, Checkpointed) and model.run.answers.exists():
            seen = set(json.loads(model.run.answers.read_bytes()))
            for row, key in zip(rows, answer_keys(records), strict=True):
                row["seen"] = key in seen
        return _score_and_keep(task, rows, facts, folder)

    return runtime.on_leader(score)


def answer_keys(records: Iterable[Record]) -> list[str]:
    """A short key for each record's set of answers, to tell those that training has seen."""
    return [causes.digest(sorted({normalize_answer(a.text) for a in r.answers})) for r in records]


def _score_and_keep(
    task: Task, rows: Sequence[Row], facts: dict[str, Any], folder: epath.Path | None
) -> dict[str, Any]:
    """The predictions are written first, so that they outlive a mistake in a task's `score`."""
    kept_in = None
    if folder:
        with unless_read_only(folder):
            (folder / "metrics.json").unlink(missing_ok=True)
            files.write_jsonl(folder / "predictions.jsonl", rows)
            kept_in = folder
    result = task.score(rows) | facts | {"folder": kept_in and str(kept_in)}
    if kept_in:
        write_json(kept_in / "metrics.json", result)
    return result


def _folder_name(settings: dict[str, Any], step: int | None) -> str:
    data = re.sub(r"\W+", "_", settings["data.eval"].rsplit("/", 1)[-1].split(".")[0])[:40]
    model = "untuned" if step is None else f"step{step}"
    # So that a run of format 1 replaces its old results, and does not keep both.
    named = {k: v for k, v in settings.items() if (k, v) not in FORMAT_1_VALUES.items()}
    return f"{data}-{settings['data.context']}-{model}-{causes.digest(named)[:6]}"


def _kept_result(folder: epath.Path, inputs: str) -> dict[str, Any] | None:
    try:
        result = json.loads((folder / "metrics.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if result.get("inputs") != inputs or not (folder / "predictions.jsonl").exists():
        return None
    _log.info("%s is up to date", folder.name)
    return result | {"folder": str(folder)}
