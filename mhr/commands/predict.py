"""`mhr predict`: one line of output for each line of input, from any model."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mhr import runtime
from mhr.commands.outputs import check_output
from mhr.config import flatten, load_config, override
from mhr.data import fields, files
from mhr.data.contexts import apply_context
from mhr.data.records import Record
from mhr.data.sources import load_records
from mhr.errors import UserError
from mhr.evaluation.engine import Engine
from mhr.tasks.catalog import make_task
from mhr.tasks.examples import Prompt, Segment
from mhr.tasks.generation import Generate
from mhr.tasks.task import Row, Task
from mhr.training.saved import open_model, trained_config

TASKS = {
    "qa": ("qa", ["question"]),
    "qg": ("nene", ["answers", "paragraphs"]),
    "text": ("base", []),
}
"""Each `--task`'s config, and what it needs of a record."""

PROMPTING = ("task", "model.max_input_length", "qa.", "nene.", "decode.")
"""The keys that a model keeps from its training."""


class Predictor:
    """A model at one of `TASKS`. One that mhr trained for it is prompted as it was trained."""

    def __init__(
        self, task: str, model: epath.PathLike, step: str | int, overrides: Mapping[str, Any]
    ) -> None:
        name, self._stock = TASKS[task][0], task == "text"
        config = load_config(name, overrides)
        self.saved = open_model(model, step)
        trained = trained_config(self.saved)
        self.trained_task = trained.task if trained else None
        if trained and trained.task == name:
            kept = {k: value for k, value in flatten(trained).items() if k.startswith(PROMPTING)}
            config = override(config, kept | dict(overrides))
        self.config = override(config, {"data.context": "all"})
        self._engine = Engine(self.config, self.saved.description, self._stock)
        self._task: Any = Task if self._stock else make_task(self.config)

    @functools.cached_property
    def generate(self) -> Generate:
        """The weights are read at the first use."""
        weights = self.saved.load(self._engine.for_decoding)
        return self._engine.generate(weights, self._task.max_new_tokens)

    def __call__(self, records: Sequence[Record]) -> list[Row]:
        return self._task.predict(records, self.generate) if records else []


def predict(
    task: str,
    model: epath.PathLike,
    input: epath.PathLike,
    output: epath.PathLike,
    step: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Gold labels are never read."""
    check_output(output, inputs=[input])
    predictor = Predictor(task, model, step, overrides or {})
    if task == "text":
        ids, prompts = _read_texts(input)
        texts = predictor.generate(prompts, "generating")
        rows = [{"id": id, "prediction": text} for id, text in zip(ids, texts, strict=True)]
    else:
        config = predictor.config
        records = load_records(input, config, "eval", required=TASKS[task][1])
        if config.retrieval.corpus or config.retrieval.results:
            records = apply_context(records, "retrieved", config)
        rows = predictor(records)
    runtime.on_leader(lambda: files.write_jsonl(output, rows))
    return {"count": len(rows), "output": os.fspath(output)}


def _verbatim(value: Any) -> str:
    """Checked like any field, but text keeps its spaces, which BART's tokens include."""
    checked = fields.name(value)
    return value if isinstance(value, str) else checked


def _read_texts(path: epath.PathLike) -> tuple[list[str], list[Prompt]]:
    ids, prompts = [], []
    for index, (position, values) in enumerate(files.read_rows(path), 1):
        row = fields.Row(f"{path}, {position}", values, {})
        if "input" not in row:
            raise row.error("input", f"missing. The fields are {list(values)!s:.200}")
        ids.append(row.get(row.pick("id", "_id"), fields.name) or str(index))
        prompts.append(Prompt((Segment("", (row.get("input", _verbatim),)),)))
    if not prompts:
        raise UserError(f"{path} is empty")
    return ids, prompts
