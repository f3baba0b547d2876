"""Whether a command may go on with an existing run, and with which config."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr.config import PATH_KEYS, flatten, load_config, override, shipped, with_absolute_paths
from mhr.data.paths import absolute_source, source_paths
from mhr.errors import UserError
from mhr.storage.formats import FORMAT_1_VALUES
from mhr.storage.paths import in_bucket
from mhr.storage.retries import read_with_retries
from mhr.storage.run_folder import Manifest, RunFolder
from mhr.training.saved import open_model, read_description

_LENGTH_KEYS = ("train.steps", "train.epochs", "train.patience")

FREE = (
    *(*_LENGTH_KEYS, "train.log_every", "train.eval_", "checkpoint.", "log."),
    *("train.micro_tokens", "train.remat", "train.workers", "model.attention", "mesh."),
    *("decode.", "nene.controls", "nene.constrained", "data.types"),
)
"""Keys, by their beginnings, that may change on a resume."""

SOURCES = (
    *("data.train", "data.valid", "data.eval", "data.columns", "data.encoding"),
    *("world.", "cwq.", "retrieval.", "qa.graph", "qa.synthesized"),
)
"""Keys that say where records come from. They may change if the records do not."""

FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "base": {"model.dtype": "bfloat16"},
    "nene": {"decode.max_new_tokens": 64, "decode.no_repeat": 4, "train.learning_rate": 1e-3}
    | {"nene.documents": True, "nene.order_loss": "hard"},
}
"""What shipped configs set in format 1, for keys whose default has changed since."""

_SOURCE_KEYS = (
    *("data.train", "data.valid", "data.eval", "qa.synthesized"),
    *("retrieval.corpus", "retrieval.index"),
)
"""Their values are paths even where no file has that very name, as a mixture or a glob."""

_log = logging.getLogger(__name__)


def saved_run(run: RunFolder) -> Manifest | None:
    """The manifest of the run to go on with, or None if no checkpoint was ever saved there.

    A run that has saved, and shows no checkpoint now, is an `Outage`: it never starts again.
    """

    def find_checkpoint() -> None:
        if not run.steps():
            raise FileNotFoundError(
                "this run has saved before, and has no checkpoint now. Nothing was changed. Put "
                "them back, or start again in another --workdir"
            )

    if not (run.exists() and run.has_saved()):
        return None
    read_with_retries(run.checkpoints, find_checkpoint)
    return run.read()


def portable(config: ConfigDict) -> ConfigDict:
    """The config with its paths absolute, so that a run can be used from any working directory."""
    flat = flatten(config)
    return override(
        with_absolute_paths(config), {k: absolute_source(flat[k], k) for k in _SOURCE_KEYS}
    )


def resumed_config(
    config: ConfigDict, run: RunFolder, saved: ConfigDict, explicit: Collection[str] = ()
) -> ConfigDict:
    """What a command's `config` means for a run that has begun with the config `saved`.

    The command that began a run goes on meaning that run when mhr's defaults have changed, when it
    is given in another working directory, and when the first model has gone. `explicit` are the
    keys that the user set by name, which are never taken for defaults.
    """
    given, before = flatten(config), flatten(saved)
    kept = {key: before[key] for key in _changed_defaults(given, before) if key not in explicit}
    if kept:
        _log.info("the run keeps the defaults that it began with: %s", kept)
    for key, value in given.items():
        if key.startswith(PATH_KEYS) and _is_same_path_unreached(value, before.get(key)):
            kept[key] = before[key]
    config = portable(override(config, kept))

    name = saved.model.name
    if config.model.name != name and (
        given["model.name"] == name  # A hub id that happens to name a folder here.
        or (is_gone(name) and _has_same_model(config, run))
    ):
        config = override(config, {"model.name": name})
    return config


def _has_same_model(config: ConfigDict, run: RunFolder) -> bool:
    """Whether `model.name` has the run's config and tokenizer."""
    named = open_model(config.model.name).description
    return read_description(run).began_as(named, config.data.language)


def is_gone(model_name: str) -> bool:
    """Whether this name from a run's config is a folder that has been moved or deleted."""
    is_folder = os.path.isabs(model_name) or in_bucket(model_name)
    return is_folder and not epath.Path(model_name).exists()


def reconcile(old: Manifest, new: Manifest, run: RunFolder) -> Manifest:
    """The manifest to go on with. Refuses a `new` one that would alter the run that `old` began."""
    before, after = flatten(old.config), flatten(new.config)
    changes = [
        f"the {split} records of {after[f'data.{split}'] or after['data.train']}: "
        f"{fingerprint} -> {new.data[split]}"
        for split, fingerprint in old.data.items()
        if new.data[split] != fingerprint
    ]
    free = FREE if changes else FREE + SOURCES
    changes += [
        f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not key.startswith(free)
    ]
    reached, last = run.steps()[-1], new.last_step
    if last < reached:
        changes.append(f"the last step: {old.last_step} -> {last} (the run is already past that)")
    if changes:
        raise UserError(
            f"this folder holds a run at step {reached}, and the command would alter it. "
            "Use another --workdir, or undo:\n  " + "\n  ".join(changes)
        )
    manifest = replace(old, config=new.config)
    if run.weights_only.exists():
        if last != old.last_step and any(before[key] != after[key] for key in _LENGTH_KEYS):
            raise UserError(
                f"a sweep kept only the weights of {run}, so it cannot be extended or shortened; "
                "a new run can start from them with model.name"
            )
        return manifest
    if last > old.ends[-1]:
        manifest = replace(manifest, ends=[*old.ends, last])
    return manifest.ending_at(last)


def finishing_config(config: ConfigDict, run: RunFolder, saved: Manifest | None) -> ConfigDict:
    """The config that ends a stopped run at the step that it reached."""
    if not saved:
        raise UserError(f"--finish ends a run that has a checkpoint, and {run} has none")
    reached = saved.last_step if run.is_finished() else run.steps()[-1]
    return override(config, {"train.steps": reached})


def _changed_defaults(given: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """The keys that hold today's default in `given`, and another, former one in `saved`."""
    name = saved["task"] if saved["task"] in shipped() else "base"
    today = flatten(load_config(name))
    former = FORMAT_1_VALUES | FORMER_DEFAULTS["base"] | FORMER_DEFAULTS.get(name, {})
    return [key for key, value in former.items() if saved[key] == value != today[key] == given[key]]


def _is_same_path_unreached(given: Any, saved: Any) -> bool:
    """Whether `given` leads nowhere from here, and is `saved` as written in some other folder."""
    if given == saved or not (isinstance(given, str) and isinstance(saved, str)):
        return False
    # Each part of a mixture has lost the folders in front, but not a prefix such as "py:".
    tails = [re.sub(r"^(\w+:)?(\.\.?/)*", "", part.strip()) for part in given.split(",")]
    pattern = ",".join(rf"(\w+:|[^,]*/)?{re.escape(os.path.normpath(tail))}" for tail in tails)
    if not re.fullmatch(pattern, saved):
        return False
    source = f"py:{given}" if re.fullmatch(r"(?!py:).*\.py:\w+", given) else given  # A task.
    paths = source_paths(source)
    return not paths or not all(epath.Path(path).exists() for path in paths)
