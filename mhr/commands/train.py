"""`mhr train`: trains, validates, checkpoints and evaluates. The same call again resumes."""

import itertools
import logging
from collections.abc import Collection
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr import runtime
from mhr.commands.inputs import configured_splits, input_paths, load_inputs
from mhr.commands.stand_ins import load_stand_ins, verbalizations
from mhr.data import files
from mhr.data.contexts import gold_context
from mhr.data.records import Record
from mhr.data.sources import fingerprint
from mhr.data.splits import Splits
from mhr.errors import UserError
from mhr.evaluation.evaluate import answer_keys, evaluate
from mhr.storage.files import write_json
from mhr.storage.run_folder import RunFolder
from mhr.tasks.catalog import make_task
from mhr.training.job import TrainingJob
from mhr.training.resume import finishing_config, is_gone, portable, resumed_config, saved_run
from mhr.training.saved import Checkpointed, open_model
from mhr.training.tracker import Tracker, check_installed

SHOWN_PREDICTIONS = 4

_log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: epath.PathLike,
    profile: bool = False,
    explicit: Collection[str] = (),
    finish: bool = False,
) -> dict[str, Any]:
    """Trains or resumes the run in `workdir`, and returns its best step's scores on `data.eval`.

    `explicit` are the keys that the user set by name (see `resumed_config`). With `finish`, a
    stopped run trains no further, and ends at the step that it reached.
    """
    run = RunFolder(workdir)
    with Tracker(run) as tracker:
        splits, configs = fit(config, run, tracker, profile, explicit, finish)
        result = _score_best_step(config, run, splits, configs)
        scores = {key: value for key, value in result.items() if isinstance(value, float)}
        evaluated = {f"eval_{key}": scores[key] for key in scores if config.data.eval}
        tracker.summarize({"best_step": result["step"]} | evaluated)
    return result | runtime.on_leader(lambda: _gain(run, result["step"]))


def _gain(run: RunFolder, step: int) -> dict[str, Any]:
    """The validation scores of the starting model and of a step, and whether the step is ahead."""
    if (start := run.start_score()) is None:
        return {}
    if shortfall := run.shortfall(step):
        _log.warning("%s Try a lower train.learning_rate, or more data.", shortfall)
    scores = {"start_valid_score": start, "valid_score": run.progress(step)["score"]}
    return scores | {"beat_start": not shortfall}


def _score_best_step(
    config: ConfigDict, run: RunFolder, splits: Splits, configs: dict[str, ConfigDict]
) -> dict[str, Any]:
    best = Checkpointed(run, *run.find_steps("best"))
    if not config.data.eval:
        _log.info("data.eval is not set, so there are only validation scores")
        score = run.progress(best.step)["score"]
        given = gold_context(configs["valid"].data.context)
        result = {"step": best.step, "valid_score": score, "data": splits.report}
        return result | ({"given": given} if given else {})

    result = evaluate(configs["eval"], best, splits.eval, run.evaluations)
    rows = files.read_rows(epath.Path(result["folder"]) / "predictions.jsonl")
    result["examples"] = [
        {key: row[key] for key in ("question", "answer", "prediction") if key in row}
        for _, row in itertools.islice(rows, SHOWN_PREDICTIONS)
    ]
    first = configs["eval"].model.name
    if config.train.eval_first and is_gone(first):
        _log.warning("%s is gone, so train.eval_first has no untuned model to score", first)
    elif config.train.eval_first:
        untuned = open_model(first)
        result["before"] = evaluate(configs["eval"], untuned, splits.eval, run.evaluations)
    return result | {"data": splits.report}


def fit(
    config: ConfigDict,
    run: RunFolder,
    tracker: Tracker,
    profile: bool = False,
    explicit: Collection[str] = (),
    finish: bool = False,
) -> tuple[Splits, dict[str, ConfigDict]]:
    """Brings the run to its last step, and returns what `load_inputs` did."""
    runtime.start()  # Before any reading or download, as the hosts wait only so long to meet.
    if saved := runtime.on_leader(lambda: saved_run(run)):
        config = resumed_config(config, run, saved.config, explicit)
    else:
        config = portable(config)
        runtime.on_leader(lambda: check_installed(config.log.tracker))
    if finish:
        config = runtime.on_leader(lambda: finishing_config(config, run, saved))
    splits, configs = load_inputs(config, configured_splits(config))
    if unanswered := [record.id for record in splits.eval if not record.answers]:
        raise UserError(
            f"data.eval ({config.data.eval}) cannot be scored: {len(unanswered)} of its records "
            f"have no answer, such as {unanswered[0]}. `mhr predict` takes such records"
        )
    runtime.check_same_on_all_hosts(fingerprint(splits.eval), "the eval records")
    more = load_stand_ins(configs, splits, run)
    train, valid = splits.train + more.train, splits.valid + more.valid
    job = TrainingJob(config, run, saved, make_task(configs["train"]), train, valid)
    job.finish(
        input_paths(config), lambda: _write_data_summary(run, train, valid), tracker, profile
    )
    return splits, configs


def _write_data_summary(run: RunFolder, train: list[Record], valid: list[Record]) -> None:
    """What a run keeps of its data."""
    write_json(run.answers, sorted(set(answer_keys(train))))
    write_json(run.seeds, {"seeds": sorted({record.seed for record in train} - {""})})
    if verbalized := verbalizations([*train, *valid]):
        write_json(run.verbalized, verbalized)
