"""`mhr compare`: whether two systems differ on the same questions."""

import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from mhr.commands.score import rows_to_score
from mhr.data import files
from mhr.data.contexts import gold_context
from mhr.errors import UserError
from mhr.metrics.compare import paired
from mhr.storage.files import read_json
from mhr.storage.paths import PathLike, absolute
from mhr.storage.run_folder import RunFolder

_PREDICTIONS, _SCORES = "predictions.jsonl", "metrics.json"  # An evaluation's files.
_FIELDS: dict[str, dict[str, type]] = {
    "qa": {"id": str, "answers": list, "gold": list},
    "qg": {"id": str, "prediction": str, "reference": str},
}
"""What every row of an evaluation has, by its task."""


def compare(
    a: PathLike,
    b: PathLike,
    references: PathLike | None = None,
    task: str | None = None,
    meteor: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Each score of `a` and of `b`, and a's minus b's with its 95% interval and a two-sided p.

    Each is a run, one of its evaluations, or a file of predictions. Those that mhr did not evaluate
    need `references` and `task`, which are read with `overrides` as by `mhr score`.
    """
    paths = [_find_predictions(a), _find_predictions(b)]
    if references is None:
        if overrides:
            raise UserError("--config.data.* says how to read --references, which is not given")
        sides = [[row for _, row in files.read_rows(path)] for path in paths]
        tasks = [_task_of(rows, path) for rows, path in zip(sides, paths, strict=True)]
        task = task or tasks[0]
        for path, found in zip(paths, tasks, strict=True):
            if found != task:
                raise UserError(f"{path} has predictions for {found}, not for {task}")
    elif task is None:
        raise UserError("--references needs --task=qa or --task=qg")
    else:
        sides = [rows_to_score(task, path, references, overrides)[0] for path in paths]

    rows_a, rows_b = sides
    result = {"a": os.fspath(paths[0]), "b": os.fspath(paths[1]), "count": len(rows_a)}
    for side, scores in zip("ab", map(_kept_scores, paths), strict=True):
        if scores.get("generated"):
            result["generated"] = True
        if given := gold_context(scores.get("settings", {}).get("data.context", "")):
            result[f"{side}_given"] = given
    return result | {"scores": paired(task, rows_a, rows_b, meteor, with_scores=True)}


def _find_predictions(given: PathLike) -> epath.Path:
    path = absolute(given)
    if not path.is_dir():
        return path
    if (path / _PREDICTIONS).exists():
        return path / _PREDICTIONS
    run = RunFolder(path)
    if run.exists() or run.evaluations.is_dir():
        return _only_evaluation(run) / _PREDICTIONS
    return path


def _only_evaluation(run: RunFolder) -> epath.Path:
    """That of a run's best step, or of the pretrained model that `mhr eval` scored there."""
    step = run.find_steps("best")[0] if run.exists() else None
    folders = sorted(run.evaluations.iterdir()) if run.evaluations.is_dir() else []
    scored = [folder for folder in folders if folder.is_dir() and (folder / _SCORES).exists()]
    found = [folder for folder in scored if read_json(folder / _SCORES).get("step") == step]
    if not found:
        raise UserError(f"{run} has no evaluation of its best step; `mhr eval` makes one")
    if len(found) > 1:
        listed = "".join(f"\n  {folder}" for folder in found)
        raise UserError(f"{run} has several evaluations; give one of these in its place:{listed}")
    return found[0]


def _task_of(rows: list[dict[str, Any]], path: epath.Path) -> str:
    for task, fields in _FIELDS.items():
        typed = (isinstance(row.get(key), kind) for row in rows for key, kind in fields.items())
        if rows and all(typed):
            return task
    raise UserError(
        f"{path} is not an evaluation of QA or of question generation, whose rows hold their "
        "references. For any other predictions, give --references and --task"
    )


def _kept_scores(predictions: epath.Path) -> dict[str, Any]:
    """The metrics.json beside an evaluation's predictions. Any other file has none."""
    scores = predictions.parent / _SCORES
    return read_json(scores) if predictions.name == _PREDICTIONS and scores.exists() else {}
