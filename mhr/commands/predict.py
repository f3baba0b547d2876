"""`mhr predict`: one line of output for each line of input. The same call resumes."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from mhr import runtime
from mhr.commands.outputs import protected_paths
from mhr.commands.parts import Parts
from mhr.commands.prediction_files import write_submission
from mhr.config import override
from mhr.data import fields, files
from mhr.data.contexts import apply_context
from mhr.data.records import Record
from mhr.data.sources import load_records
from mhr.errors import UserError
from mhr.evaluation.causes import agreed_fingerprint
from mhr.evaluation.predictor import Predictor
from mhr.models.coverage import warn_of_missing_characters
from mhr.stopping import failing_together
from mhr.storage.outputs import OutputFile
from mhr.storage.paths import PathLike
from mhr.tasks.answerer import Answerer
from mhr.tasks.question_writer import QuestionWriter
from mhr.training.saved import Checkpointed, adapter_of

REQUIRED = {"qa": Answerer.required, "qg": QuestionWriter.required}
"""What each `--task` needs of a record."""

WRITERS = {"jsonl": files.write_jsonl, "hotpotqa": write_submission}
"""How each `--format` is written."""

CPU_CHUNK, ACCELERATOR_CHUNK = 1024, 2048
"""Records for each device between two saves. A device decodes some hundreds at once, and idles
while a chunk's last ones finish; but a stop loses the chunk, and a laptop is slow."""

_log = logging.getLogger(__name__)


def predict(
    task: str,
    model: PathLike,
    input: PathLike,
    output: PathLike,
    step: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    chunk: int = 0,
    overwrite: bool = False,
    format: str = "jsonl",
) -> dict[str, Any]:
    """Writes a JSON line for each record of `input`, in order. Gold labels are never read.

    Rows are saved in `OUTPUT.parts` every `chunk` records, until all are there. With
    `format="hotpotqa"` they then become the file that HotpotQA's official scorer takes.
    """
    if format not in WRITERS or (format == "hotpotqa" and task != "qa"):
        raise UserError(f"--format={format}: give jsonl, or hotpotqa with --task=qa")
    with failing_together("opening the task"):
        predictor = Predictor(task, model, step, overrides or {})
        inputs = protected_paths(predictor.config, output, input) + model_paths(predictor, output)
        file = OutputFile("predict", output, inputs, overwrite)
    runtime.on_leader(file.check)
    if format == "hotpotqa" and not predictor.config.qa.evidence:
        _log.warning("%s was not trained with qa.evidence, so it names no supporting facts", model)
    with failing_together("reading the input"):
        closed_book = (overrides or {}).get("data.context") == "none"
        records = _read_input(task, input, predictor.config, closed_book)
        warn_of_missing_characters(predictor.saved.description.tokenizer, records)
        causes = predictor.causes("--model")
    parts = Parts(output, {"--task": task, "--input": agreed_fingerprint(records)} | causes)

    # A part's number is how many records are done with it, so another machine can take over.
    done = max(runtime.on_leader(lambda: parts.resume(inputs, overwrite)), default=0)
    if done:
        _log.info("%d of %d records were done before", done, len(records))
    chunk = chunk or _default_chunk()
    while done < len(records):
        rows = predictor(records[done : done + chunk])
        done = min(done + chunk, len(records))
        runtime.on_leader(functools.partial(parts.write, done, rows))
        if done < len(records):
            _log.info(
                "%d of %d records are done, and saved in %s", done, len(records), parts.folder
            )
    runtime.on_leader(lambda: _join(parts, file, len(records), format))
    return {"count": len(records), "output": os.fspath(output)}


def model_paths(predictor: Predictor, output: PathLike) -> list[str]:
    """The model's folder, an adapter's base, and all that a run needs to resume or be scored."""
    saved = predictor.saved
    base = [adapter.base.name] if (adapter := adapter_of(saved)) else []
    if isinstance(saved, Checkpointed):
        return protected_paths(saved.manifest.config, output) + base
    return [os.fspath(saved.folder), saved.name, *base]


def _default_chunk() -> int:
    each = CPU_CHUNK if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK
    return each * jax.device_count()


def _join(parts: Parts, file: OutputFile, count: int, format: str) -> None:
    if (found := sum(1 for _ in parts)) != count:
        raise UserError(f"{parts.folder} holds {found} rows for {count} records: delete it")
    with file.staging() as staged:
        WRITERS[format](staged, parts)
    parts.delete()


def _read_input(task: str, source: PathLike, config: ConfigDict, closed_book: bool) -> list[Record]:
    if task == "text":
        return _read_texts(source, config.data.encoding)
    if config.retrieval.corpus or config.retrieval.results:
        config = override(config, {"data.context": "retrieved"})
    elif closed_book:
        config = override(config, {"data.context": "none"})
    records = load_records(source, config, "eval", required=REQUIRED[task])
    context = config.data.context
    return records if context == "all" else apply_context(records, context, config)


def _read_texts(path: PathLike, encoding: str) -> list[Record]:
    """Each row's `input`, as the question of a record."""
    records = []
    for index, (position, values) in enumerate(files.read_rows(path, encoding, ["input"]), 1):
        row = fields.Row(f"{path}, {position}", values, {})
        if "input" not in row:
            raise row.error("input", f"missing. The fields are {list(values)!s:.200}")
        name = row.get(row.pick("id", "_id"), fields.name) or str(index)
        records.append(Record(id=name, question=row.get("input", _verbatim), answers=()))
    if not records:
        raise UserError(f"{path} is empty")
    return records


def _verbatim(value: Any) -> str:
    """Checked like any field, but text keeps its spaces, which BART's tokens include."""
    checked = fields.name(value)
    return value if isinstance(value, str) else checked
