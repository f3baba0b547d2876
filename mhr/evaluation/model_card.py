"""An export's README.md: what the model does, a program that uses it, its data and its scores."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

import jinja2

import mhr
from mhr.config import PATH_KEYS, flatten
from mhr.data.contexts import gold_context
from mhr.data.records import Answer, Paragraph, Record
from mhr.evaluation.public_text import code_span, source_names, without_folders
from mhr.storage.files import read_json
from mhr.tasks.catalog import BUILT_IN, make_task
from mhr.tasks.examples import Example, Segment, Target
from mhr.tasks.task import Task
from mhr.training.saved import Checkpointed

_PLACEHOLDERS = Record(
    id="sample",
    question="QUESTION",
    answers=(Answer("ANSWER"), Answer("ANOTHER")),
    paragraphs=tuple(Paragraph(f"TITLE{n}", (f"SENTENCE{n}A.", f"SENTENCE{n}B.")) for n in (1, 2)),
    supporting=((0, 0), (1, 1)),
    sparql="SPARQL",
)
_ANY_EXAMPLE = Example("sample", "", (Segment("PROMPT"),), (Target("gen", ""),))
_DATA_KEYS = ("data.train", "data.valid", "qa.synthesized")
_TRAINING_KEYS = (
    *("data.train_limit", "data.context", "train.batch_size", "train.optimizer"),
    *("train.learning_rate", "train.schedule", "lora.rank"),
)


class Program(NamedTuple):
    """How the export's file of Python is used."""

    module: str
    function: str | None  # The one that predicts. Without it, the model is given prompts.
    libraries: list[str]
    is_adapter: bool


class _Evaluation(NamedTuple):
    """One kept result of `mhr eval`."""

    data: str
    context: str
    given: str  # What that context gives away of the labels.
    records: int | None
    generated: bool
    changed: dict[str, Any]  # The settings that were not the run's.
    scores: dict[str, float]
    intervals: Mapping[str, list[float]]


def placeholder_example(task: Task) -> Example | None:
    """The task's example for a record whose texts are words such as QUESTION and TITLE1. None if
    a user's task makes no example with a target of it, as when it needs labels of its own."""
    try:
        return next((e for e in task.eval_examples([_PLACEHOLDERS]) if e.targets), None)
    except Exception:  # A user's code can fail in any way, and the weights must still be exported.
        if task.config.task in BUILT_IN:
            raise
        return None


def render(model: Checkpointed, needs: list[str], program: Program) -> str:
    """The card of one step of a run. It names no folder, and shows a user's text as code."""
    config = model.manifest.config
    task, settings = make_task(config), flatten(config)
    example = placeholder_example(task) or _ANY_EXAMPLE
    base = without_folders(config.model.name)
    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(code=code_span, cell=_table_cell, quoted=json.dumps, python=repr)
    template = resources.files(__package__).joinpath("model_card.md.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        version=mhr.__version__,
        base=base,
        base_is_on_hub=base == config.model.name and bool(re.fullmatch(r"\w[\w./-]*", base)),
        own_task=None if config.task in BUILT_IN else source_names(config.task),
        program=program,
        gives_evidence=config.qa.evidence,
        segments=[example.segments[index] for index in example.targets[0].attends],
        prefix=example.targets[0].prefix,
        needs=needs,
        data={key: source_names(settings[key]) for key in _DATA_KEYS if settings[key]},
        on_world=any(s.split("*")[0] == "world" for s in config.data.train.split(",")),
        training={key: without_folders(settings[key]) for key in _TRAINING_KEYS if settings[key]},
        step=model.step,
        headline=task.headline,
        valid_score=model.run.progress(model.step)["score"],
        shortfall=model.run.shortfall(model.step),
        evaluations=list(_evaluations(model, settings)),
    )


def _evaluations(model: Checkpointed, trained: Mapping[str, Any]) -> Iterator[_Evaluation]:
    """The results that the run keeps for this step. `trained` is its flat config."""
    for file in sorted(model.run.evaluations.glob(f"*-step{model.step}-*/metrics.json")):
        result = read_json(file)
        if result["step"] != model.step:
            continue
        settings = dict(result["settings"])
        data, context = settings.pop("data.eval"), settings.pop("data.context")
        changed = {
            key: source_names(value)
            if key.startswith(PATH_KEYS) and isinstance(value, str)
            else value
            for key, value in without_folders(settings).items()
            if settings[key] != trained.get(key)
        }
        yield _Evaluation(
            data=source_names(data),
            context=context,
            given=gold_context(context),
            records=result.get("count"),
            generated=result["generated"],
            changed=changed,
            scores={key: value for key, value in result.items() if isinstance(value, float)},
            intervals=result.get("intervals", {}),
        )


def _table_cell(text: object) -> str:
    return code_span(text).replace("|", "\\|")
