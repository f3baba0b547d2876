"""A run folder: its record of how it was made, and where each of its parts is."""

import json
import logging
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr.config import flatten, load_config, override, with_defaults
from mhr.errors import UserError
from mhr.storage.files import read_json, write_json
from mhr.storage.formats import saved_config
from mhr.storage.paths import absolute, in_bucket
from mhr.storage.retries import read_with_retries

FORMAT = 2
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.
_EVALUATION = ("data.eval", "data.types", "data.context", "decode.", "cwq.", "retrieval.", "mesh.")
_LIBRARIES = ("mhr", "jax", "flax", "optax", "orbax-checkpoint", "tokenizers")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    """config.json: the resolved config, and under "run" these facts."""

    config: ConfigDict
    id: str
    data: dict[str, str]  # A fingerprint of the train records, and of the valid ones.
    ends: list[int]  # Where the schedule ends, and before that where it did until an extension.
    escape: str | None  # How text is spelt that the vocabulary lacks.
    own_weights: list[str]  # The names of those that the task added.
    # What the engine chose for this run, as JSON values, for a resume to read back.
    choices: dict[str, Any] = field(default_factory=dict)
    early_end: int | None = None  # The last step, if that is before the end of the schedule.

    @property
    def last_step(self) -> int:
        """The step at which the run is finished."""
        return self.early_end or self.ends[-1]

    def ending_at(self, step: int) -> "Manifest":
        """A copy with that last step, and the same schedule."""
        return replace(self, early_end=step if step < self.ends[-1] else None)


class RunFolder:
    """The paths in a run folder, and what can be learnt from it without reading an array.

    Reads are retried, and end in `Outage` or `Corruption` (see `mhr.storage.retries`).
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = absolute(path)
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.evaluations = self.path / "eval"
        self.answers = self.path / "answers.json"
        self.seeds = self.path / "seeds.json"
        self.start_scores = self.path / "start_scores.json"
        self.verbalized = self.path / "verbalized.json"
        self.weights_only = self.path / "weights_only.json"
        self.saved_marker = self.path / "saved.json"
        self._manifest = self.path / "config.json"
        self.training_paths = (  # What training writes, replaces or deletes.
            *(self._manifest, self.checkpoints, self.model, self.metrics, self.answers),
            *(self.seeds, self.verbalized, self.weights_only, self.saved_marker),
            self.start_scores,
        )
        # Rows that are logged, and not yet in metrics.jsonl. A checkpoint keeps them meanwhile.
        self.unwritten_rows: list[dict[str, Any]] = []

    def __str__(self) -> str:
        return os.fspath(self.path)

    def exists(self) -> bool:
        """Whether this is a run. A model's folder has a config.json too, but no "run" in it."""
        return "run" in self._read_manifest()

    def read(self) -> Manifest:
        """The run's record. Config keys newer than the run have the values of its old behaviour."""
        values = self._read_manifest()
        if "run" not in values:
            raise UserError(f"{self} is not a run folder: it has no config.json from `mhr train`")
        check_format(values.pop("format"), self.path)
        facts = values.pop("run")
        del values["versions"]
        return Manifest(saved_config(values), **facts)

    def write(self, manifest: Manifest) -> None:
        """Replaces config.json, in today's format."""
        facts = {key: value for key, value in vars(manifest).items() if key != "config"}
        versions = {name: _version(name) for name in _LIBRARIES}
        record = {"format": FORMAT, "versions": versions, "run": facts}
        write_json(self._manifest, manifest.config.to_dict() | record)

    def log(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl. A kill can leave half a last line, which is left out."""

        def read() -> list[dict[str, Any]]:
            text = self.metrics.read_text() if self.metrics.exists() else ""
            return list(map(json.loads, text.split("\n")[:-1]))

        return read_with_retries(self.metrics, read)

    def steps(self) -> list[int]:
        """The steps with a finished checkpoint, in order.

        Orbax renames a finished folder into place, or in a bucket adds a file to it.
        """

        def read() -> list[int]:
            found = self.checkpoints.iterdir() if self.checkpoints.exists() else ()
            local = not in_bucket(self.path)
            return sorted(
                int(folder.name)
                for folder in found
                if folder.name.isdigit() and (local or (folder / _COMMIT_FILE).exists())
            )

        return read_with_retries(self.checkpoints, read)

    def mark_saved(self) -> None:
        """Records, outside `checkpoints/`, that the run has had a checkpoint."""
        write_json(self.saved_marker, {"saved": True})

    def has_saved(self) -> bool:
        """Whether the run has ever had a checkpoint, even if none can be seen now.

        Format 1 kept no marker, so there any run counts that began its first step.
        """
        signs = [self.saved_marker, self.weights_only]
        if self._read_manifest().get("format") == 1:
            signs.append(self.metrics)
        marked = read_with_retries(self.path, lambda: any(sign.exists() for sign in signs))
        return marked or bool(self.steps())

    def set_aside(self, step: int) -> epath.Path:
        """Renames a checkpoint, so that it is no longer one of `steps`. Returns its new place."""
        aside = self.checkpoints / f"damaged-{step}-{uuid.uuid4().hex[:6]}"
        self._withdraw(step).rename(aside)
        if in_bucket(aside):  # Or Orbax would clear it away as unfinished.
            (aside / _COMMIT_FILE).write_bytes(b"")
        return aside

    def is_finished(self) -> bool:
        """Whether the run has reached its last step."""
        return self.weights_only.exists() or (
            self.exists() and self.read().last_step in self.steps()
        )

    def keep_weights_only(self, which: str) -> None:
        """Frees a finished run's optimizer states, and its checkpoints but `which` and the best."""
        kept = {*self.find_steps(which), *self.find_steps("best")}
        write_json(self.weights_only, sorted(kept))
        for step in self.steps():
            optimizer = self.checkpoints / str(step) / "optimizer"
            (optimizer if step in kept else self._withdraw(step)).rmtree(missing_ok=True)

    def progress(self, step: int) -> dict[str, Any]:
        """What a checkpoint holds beside its arrays."""
        file = self._progress_file(step)
        return read_with_retries(file, lambda: read_json(file))

    def start_score(self) -> float | None:
        """The validation score of the model that the run began from. Format 1 kept none."""
        file = self.start_scores
        return read_with_retries(file, lambda: read_json(file)["score"] if file.exists() else None)

    def shortfall(self, step: int) -> str:
        """A sentence which says that this step did not beat the starting model, or else ""."""
        start, score = self.start_score(), self.progress(step)["score"]
        if start is None or score is None or score > start:
            return ""
        return (
            f"Training did not beat the starting model: on the validation records, step {step} "
            f"scores {score:.2f}, and the model that the run began from scores {start:.2f}."
        )

    def amend_progress(self, progress: Mapping[str, Any]) -> None:
        """Replaces a checkpoint's progress, and leaves its arrays alone."""
        step, score = progress["step"], progress["score"]
        # Orbax reads this one to keep the best checkpoint.
        write_json(self.checkpoints / f"{step}/metrics/metrics", {"step": step, "score": score})
        write_json(self._progress_file(step), progress)

    def find_steps(self, which: str | int) -> list[int]:
        """The steps that `which` names: best, latest, all or a number."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self} has no checkpoint yet")
        if which == "best":
            return [self._best(steps)]
        if which in ("latest", "all"):
            return steps if which == "all" else steps[-1:]
        if str(which) not in map(str, steps):
            raise UserError(f"--step={which}: give best, latest, all or one of {self}'s {steps}")
        return [int(which)]

    def _best(self, steps: list[int]) -> int:
        # Orbax deletes an old checkpoint file by file, and a kill can leave some. It never deletes
        # the best or the latest.
        partial = [step for step in steps[:-1] if not self._progress_file(step).exists()]
        if partial:
            _log.warning("%s: steps %s are partly deleted, and cannot be the best", self, partial)
        whole = (step for step in steps if step not in partial)
        return max(whole, key=lambda step: checkpoint_rank(self.progress(step)))

    def _progress_file(self, step: int) -> epath.Path:
        return self.checkpoints / str(step) / "progress" / "metadata"

    def _read_manifest(self) -> dict[str, Any]:
        file = self._manifest
        return read_with_retries(file, lambda: read_json(file) if file.exists() else {})

    def _withdraw(self, step: int) -> epath.Path:
        """A checkpoint's folder, made safe to move or delete.

        A bucket does either object by object. Without its commit file, what a kill leaves is an
        unfinished checkpoint, which is ignored, and which Orbax clears away.
        """
        folder = self.checkpoints / str(step)
        if in_bucket(folder):
            (folder / _COMMIT_FILE).unlink()
        return folder


def check_format(number: int, folder: epath.PathLike) -> None:
    """Refuses a run or an export of a format that this mhr does not know."""
    if number > FORMAT:
        raise UserError(f"{folder} was written by a newer mhr; this one reads format {FORMAT}")


def evaluation_config(
    workdir: epath.PathLike | None, spec: str | None, overrides: Mapping[str, Any]
) -> ConfigDict:
    """A run's own config, then what the config `spec` sets about evaluation, then `overrides`.
    Without a run it is all of `spec`."""
    run = RunFolder(workdir) if workdir else None
    if not (run and run.exists() and run.steps()):
        if spec:
            return load_config(spec, overrides)
        raise UserError(
            f"{run or '--workdir'} has no checkpoint; to score a pretrained model, give --config"
        )
    config, defaults = run.read().config, flatten(with_defaults({}))
    named = flatten(load_config(spec)) if spec else {}
    chosen = {k: v for k, v in named.items() if k.startswith(_EVALUATION) and v != defaults.get(k)}
    # The machine that evaluates is seldom the one that trained.
    return override(config, {"mesh.fsdp": 1, "mesh.tensor": 1} | chosen | dict(overrides))


def checkpoint_rank(progress: Mapping[str, Any]) -> tuple[bool, float, int]:
    """The best checkpoint has the highest validation score; of equals, it is the latest."""
    return progress["score"] is not None, progress["score"] or 0.0, progress["step"]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # A checkout that was not installed.
        return None
