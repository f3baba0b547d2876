"""Finds the runs and evaluations in some folders, and names each by how it differs."""

import collections
import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from etils import epath

from mhr.config import flatten
from mhr.data import files
from mhr.data.contexts import gold_context
from mhr.errors import UserError
from mhr.storage.run_folder import RunFolder

T = TypeVar("T")

SEEDS = ("seed", "trained.seed")
_GENERATED = " (generated data)"
_LOSS = (
    *("nene.order_loss", "nene.order_share", "nene.alpha"),
    *("nene.beta", "nene.margin", "nene.centred"),
)
_TRAINING = ("train.", "data.train", "data.valid", "model.dropout", "qa.setting", *_LOSS)
STAND_IN_KEYS = {"qa.verbalizer": "sparql_nl", "qa.synthesized": "synthesized"}
STAND_IN_KEYS |= {"qa.graph": "sparql_swap", "qa.swaps": "sparql_swap"}
"""Keys that only one `qa.setting` reads. They are dropped from the settings of any other."""
_NO_BEARING = (
    *("checkpoint.", "log.", "mesh."),
    *("train.log_every", "train.eval_first", "decode.batch_size"),
)
_OF_BOTH = ("data.context", "nene.distractors", "seed")  # An evaluation may set these anew.


@dataclass(eq=False)
class Named:
    run: RunFolder
    settings: dict[str, Any]
    labels: dict[str, str] = field(default_factory=dict, kw_only=True)
    """The words of its name, by setting."""

    @property
    def task(self) -> str:
        return self.settings["task"]

    def name(self, without: str = "") -> str:
        words = [label for key, label in self.labels.items() if key != without]
        return ", ".join(words) or self.settings["model.name"].rstrip("/").rsplit("/", 1)[-1]

    def apart_from(self, *keys: str) -> str:
        """Equal for two that differ in nothing else."""
        return json.dumps({k: v for k, v in self.settings.items() if k not in keys}, sort_keys=True)


@dataclass(eq=False)
class Training(Named):
    log: list[dict[str, Any]]

    def name(self, without: str = "") -> str:
        return super().name(without) + _GENERATED * (self.settings["data.train"] == "world")


@dataclass(eq=False)
class Evaluation(Named):
    folder: epath.Path
    scores: dict[str, Any]
    validation: float  # The run's validation score at this step.

    @property
    def step(self) -> int:
        """0 for the untuned model."""
        return self.scores["step"] or 0

    @property
    def kind(self) -> str:
        """Whose scores these are, "qa" or "qg". Empty for a task with scores of its own."""
        summarized = {"by_type", "signature"} <= self.scores.keys()
        return ("qa" if "buckets" in self.scores else "qg") if summarized else ""

    def name(self, without: str = "") -> str:
        given = gold_context(self.settings["data.context"])
        notes = f" (given {given})" * bool(given) + _GENERATED * bool(self.scores.get("generated"))
        return super().name(without) + notes

    def rows(self) -> list[dict[str, Any]]:
        path = self.folder / "predictions.jsonl"
        rows = [row for _, row in files.read_rows(path)]
        if len(rows) != self.scores["count"]:
            raise UserError(f"{path} has {len(rows)} rows, but {self.scores['count']} were scored")
        return rows


def load(workdirs: Sequence[str]) -> tuple[list[Training], list[Evaluation]]:
    trainings, evaluations = [], []
    for run in {str(run): run for path in workdirs for run in _find(path)}.values():
        config = flatten(run.read().config) if run.exists() else {}
        config = {key: value for key, value in config.items() if not key.startswith(_NO_BEARING)}
        config = _without_unread(config)
        log = run.log()
        if config and log:
            trainings.append(Training(run, config, log))
        own = [_evaluation(run, path, config, log) for path in _results(run)]
        evaluations += sorted(own, key=lambda e: (e.settings["nene.distractors"], e.step))
    if not trainings and not evaluations:
        raise UserError(f"nothing to report: no step or score yet in {', '.join(workdirs)}")
    # Each run of a sweep may have scored the same untuned model.
    untuned = {(e.apart_from(), e.scores.get("count")): e for e in evaluations if not e.step}
    evaluations = [*untuned.values(), *(e for e in evaluations if e.step)]
    for same_task in group(trainings, lambda t: t.task) + group(evaluations, lambda e: e.task):
        _label(same_task)
    return trainings, evaluations


def best_steps(evaluations: Iterable[Evaluation]) -> list[Evaluation]:
    """Of a run's steps that were scored alike, the one that validation chooses."""
    steps = group(evaluations, lambda e: (str(e.run), e.apart_from()))
    return [max(same, key=lambda e: (e.validation, e.step)) for same in steps]


def group(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _find(path: str) -> Iterator[RunFolder]:
    top = RunFolder(path)
    sweep = top.path / "runs"
    if not (top.exists() or top.evaluations.is_dir() or sweep.is_dir()):
        raise UserError(f"{path} is not the folder of a run, a sweep or an evaluation")
    yield top
    if sweep.is_dir():
        yield from (RunFolder(child) for child in sorted(sweep.iterdir()) if child.is_dir())


def _without_unread(config: dict[str, Any]) -> dict[str, Any]:
    setting = config.get("qa.setting")
    return {k: v for k, v in config.items() if STAND_IN_KEYS.get(k, setting) == setting}


def _results(run: RunFolder) -> list[epath.Path]:
    folders = sorted(run.evaluations.iterdir()) if run.evaluations.is_dir() else []
    return [f / "metrics.json" for f in folders if f.is_dir() and (f / "metrics.json").exists()]


def _evaluation(
    run: RunFolder, path: epath.Path, config: dict[str, Any], log: list[dict[str, Any]]
) -> Evaluation:
    scores = next((row for _, row in files.read_rows(path)), {})
    if not {"settings", "step"} <= scores.keys():
        raise UserError(f"{path} is not from `mhr eval`: it lacks `settings` or `step`")
    settings = {k: v for k, v in scores["settings"].items() if k not in STAND_IN_KEYS}
    if scores["step"]:
        own = (*_TRAINING, *STAND_IN_KEYS)
        settings |= {key: value for key, value in config.items() if key.startswith(own)}
        settings |= {f"trained.{key}": config[key] for key in _OF_BOTH if key in config}
    else:
        settings = {key: value for key, value in settings.items() if not key.startswith(_TRAINING)}
    validated = {row["step"]: row["valid_score"] for row in log if "valid_score" in row}
    return Evaluation(run, settings, path.parent, scores, validated.get(scores["step"], -1.0))


def _label(items: Sequence[Named]) -> None:
    for key in sorted({key for item in items for key in item.settings}):
        values = _shorten({str(item.settings[key]) for item in items if key in item.settings})
        for item in (item for item in items if key in item.settings and len(values) > 1):
            value, plain = item.settings[key], key.removeprefix("trained.")
            if key == plain or value not in ("", item.settings[plain]):
                item.labels[key] = f"{key}={values[str(value)]}"
    for item in items:
        if isinstance(item, Evaluation) and not item.step:
            item.labels = {"step": "untuned"} | item.labels
    for twins in group(items, Named.name):
        runs = _shorten({str(item.run) for item in twins})
        for steps in group(twins, lambda item: str(item.run)):
            for item in steps:
                if len(runs) > 1:
                    item.labels["run"] = runs[str(item.run)]
                if len(steps) > 1 and isinstance(item, Evaluation):
                    item.labels["step"] = f"step {item.step}"


def _shorten(values: set[str]) -> dict[str, str]:
    """Each path's last parts: as few as keep all apart."""
    parts = {value: value.split("/") if os.path.isabs(value) else [value] for value in values}
    kept = 1
    while len({"/".join(own[-kept:]) for own in parts.values()}) < len(values):
        kept += 1
    return {value: "/".join(own[-kept:]) for value, own in parts.items()}
