"""`mhr predict`: one line of output for each line of input, from any model."""

import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from mhr import runtime
from mhr.commands.outputs import check_output
from mhr.config import flatten, load_config, override
from mhr.data import files
from mhr.data.contexts import apply_context
from mhr.data.sources import load_records
from mhr.errors import UserError
from mhr.evaluation.engine import Engine
from mhr.tasks.catalog import make_task
from mhr.tasks.examples import Prompt, Segment
from mhr.tasks.task import Task
from mhr.training.saved import open_model, trained_config

TASKS = {
    "qa": ("qa", ["question"]),
    "qg": ("nene", ["answers", "paragraphs"]),
    "text": ("base", []),
}
"""Each `--task`'s config, and what it needs of a record."""

_KEPT = ("task", "model.max_input_length", "qa.", "nene.", "decode.")


def predict(
    task: str,
    model: epath.PathLike,
    input: epath.PathLike,
    output: epath.PathLike,
    step: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A model that mhr trained is prompted as it was trained. Gold labels are never read."""
    check_output(output, inputs=[input])
    name, needed = TASKS[task]
    config = load_config(name, overrides)
    saved = open_model(model, step)
    if (trained := trained_config(saved)) and trained.task == name:
        kept = {key: value for key, value in flatten(trained).items() if key.startswith(_KEPT)}
        config = override(config, kept | dict(overrides or {}))
    config = override(config, {"data.context": "all"})
    engine = Engine(config, saved.description, stock=task == "text")

    if task == "text":
        ids, prompts = _read_texts(input)
        generate = engine.generate(saved.load(engine.abstract), Task.max_new_tokens)
        texts = generate(prompts, "generating")
        rows = [{"id": id, "prediction": text} for id, text in zip(ids, texts, strict=True)]
    else:
        records = load_records(input, config, "eval", required=needed)
        if config.retrieval.corpus or config.retrieval.results:
            records = apply_context(records, "retrieved", config)
        own: Any = make_task(config)
        rows = own.predict(
            records, engine.generate(saved.load(engine.abstract), own.max_new_tokens)
        )
    runtime.on_leader(lambda: files.write_jsonl(output, rows))
    return {"count": len(rows), "output": os.fspath(output)}


def _read_texts(path: epath.PathLike) -> tuple[list[Any], list[Prompt]]:
    ids, prompts = [], []
    for index, (position, row) in enumerate(files.read_rows(path), 1):
        if not isinstance(row.get("input"), str):
            raise UserError(f"{path}, {position}: the field 'input' should be text")
        ids.append(row.get("id", str(index)))
        prompts.append(Prompt((Segment("", (row["input"],)),)))
    if not prompts:
        raise UserError(f"{path} is empty")
    return ids, prompts
