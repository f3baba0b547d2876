"""One run in its folder: claims it, restores or begins it, and trains it to its last step."""

import contextlib
import dataclasses
import functools
import logging
import math
import uuid
from collections.abc import Callable, Iterable, Sequence

from ml_collections import ConfigDict

from mhr import runtime
from mhr.config import override
from mhr.data.contexts import gold_context
from mhr.data.records import Record
from mhr.data.sources import fingerprint
from mhr.errors import UserError
from mhr.inference.job import InferenceJob
from mhr.models.coverage import warn_of_missing_characters
from mhr.models.seq2seq import Weights
from mhr.stopping import deferring_stop
from mhr.storage.files import write_json
from mhr.storage.run_folder import Manifest, RunFolder
from mhr.tasks.catalog import config_for_model, make_task
from mhr.tasks.task import Task
from mhr.training.checkpoints import Checkpoints
from mhr.training.claim import Claim
from mhr.training.ending import add_validation, out_of_patience
from mhr.training.loop import Trainer
from mhr.training.metric_writer import MetricWriter, rows_until
from mhr.training.restore import Restored, restore_latest
from mhr.training.saved import Model, open_base, open_model, read_description, record_base
from mhr.training.setup import TrainingSetup
from mhr.training.state import TrainState
from mhr.training.tracker import Tracker

LEAST_STEPS_BETWEEN_VALIDATIONS = 100

_log = logging.getLogger(__name__)


class TrainingJob:
    """Its constructor finds every mistake that it can before the run folder is touched."""

    def __init__(
        self,
        config: ConfigDict,
        run: RunFolder,
        saved: Manifest | None,
        task: Task,
        records: Sequence[Record],
        valid: Sequence[Record],
    ) -> None:
        """`saved` is the manifest of the run to resume, if it has begun."""
        self._config, self._run, self._task = config, run, task
        self._claim = Claim(run)
        data = {"train": fingerprint(records), "valid": fingerprint(valid)}
        for split, digest in data.items():
            runtime.check_same_on_all_hosts(digest, f"the {split} records")
        items, self._valid_items = task.items(records), task.valid_items(valid)
        if items and not self._valid_items:
            raise UserError(
                "the validation records have nothing of the kinds that this run trains on, so no "
                "best step could be chosen. Give data.valid records like those of data.train"
            )
        if saved:
            description = runtime.on_leader(lambda: read_description(run))
        else:
            description = self._first_model.description
        self._description = description.for_tasks(config.data.language)
        warn_of_missing_characters(self._description.tokenizer, records)
        self._setup = TrainingSetup(task, self._description, items, saved.choices if saved else {})
        if not saved:
            self._setup.check_first_model(self._first_model)
        self._epoch_steps = len(items) / config.train.batch_size
        last = config.train.steps or math.ceil(config.train.epochs * self._epoch_steps)
        self._wanted = Manifest(
            config=config,
            id=uuid.uuid4().hex,
            data=data,
            ends=[last if items else 0],
            escape=self._setup.tokenizer.tokenizer.escape,
            own_weights=list(self._setup.task_weights),
        )

    def finish(
        self, inputs: Iterable[str], on_begin: Callable[[], None], tracker: Tracker, profile: bool
    ) -> None:
        """Trains from the latest sound checkpoint, or from the first model, to the last step.

        `inputs` are the paths that the run reads. The leader calls `on_begin` if the run is new.
        """
        run, setup, claim = self._run, self._setup, self._claim
        checkpoints = Checkpoints(run, self._config.checkpoint.keep)
        abstract = setup.abstract.checkpoint_items
        with contextlib.ExitStack() as stack:
            stack.enter_context(deferring_stop())
            stack.callback(claim.release)
            stack.callback(setup.close)
            manifest, steps = runtime.on_leader(lambda: claim.acquire(self._wanted, inputs))
            if runtime.on_leader(run.weights_only.exists):
                runtime.on_leader(lambda: claim.record(manifest))
                return runtime.on_leader(lambda: tracker.start(manifest, run.log()))
            stack.callback(checkpoints.wait)
            restored = restore_latest(run, steps, abstract) if steps else None
            reached = restored.progress if restored else {"step": 0, "score": None, "sums": {}}
            start = reached["step"]
            if out_of_patience(reached.get("validations", []), self._config.train.patience):
                manifest = manifest.ending_at(start)
            end = manifest.last_step
            if restored and start == end:
                if end and reached["score"] is None:
                    self._validate_checkpoint(manifest, restored)
                self._record_end(manifest)
                return runtime.on_leader(lambda: tracker.start(manifest, run.log()))
            state = self._state_of(restored) if restored else None
            del restored
            if start < end:
                _log.info("Training on %s", setup.describe())
                manifest = dataclasses.replace(manifest, choices=setup.choices.record)

            # A resume has changed nothing so far.
            runtime.on_leader(lambda: claim.record(manifest))
            checkpoints.check_room(abstract)
            if state is None:
                state = self._begin(on_begin)
            if not end:
                return checkpoints.save(state.checkpoint_items, reached)

            runtime.on_leader(lambda: tracker.start(manifest, rows_until(run, start)))
            if not start:
                self._validate_first_model(state)
            _log.info(
                "Steps %d to %d, of %d examples each; an epoch is %.1f steps",
                *(start + 1, end, self._config.train.batch_size, self._epoch_steps),
            )
            ended = Trainer(
                config=self._config,
                run=run,
                checkpoints=checkpoints,
                tracker=tracker,
                train_step=setup.train_step,
                terms=self._task.terms,
                ends=manifest.ends,
                last_step=end,
                validate_every=self._config.train.eval_every or self._whole_epochs_of_steps(),
                validate=self._validate,
                profile=profile,
            ).train(state, reached, setup.updates(start, end))
            checkpoints.wait()
            return self._record_end(manifest.ending_at(ended))

    def _begin(self, on_begin: Callable[[], None]) -> TrainState:
        """Writes a new run's files, and returns its first state."""
        runtime.on_leader(lambda: self._description.write(self._run.model))
        runtime.on_leader(on_begin)
        state = self._setup.first_state(self._first_model)
        if base := self._setup.base:
            runtime.on_leader(lambda: record_base(self._run, base))
        return state

    def _state_of(self, restored: Restored) -> TrainState:
        return self._setup.restored_state(restored.items, lambda: open_base(self._run))

    def _validate_checkpoint(self, manifest: Manifest, restored: Restored) -> None:
        """A run's last step is always validated, even if it was not to be the last when saved."""
        progress, terms = restored.progress, self._task.terms
        scores = self._validate(self._state_of(restored).all_weights, progress["step"])
        runtime.on_leader(lambda: add_validation(self._run, manifest, terms, progress, scores))

    def _record_end(self, manifest: Manifest) -> None:
        """Makes config.json and the log agree with the run's last checkpoint."""
        run, step = self._run, manifest.last_step
        runtime.on_leader(lambda: self._claim.record(manifest))
        if runtime.on_leader(lambda: run.log() != rows_until(run, step)):
            MetricWriter(run, step).close()
        if step < self._wanted.last_step:
            patience = self._config.train.patience
            _log.info("The run ends at step %d, as train.patience=%d has run out", step, patience)
        elif manifest.early_end:
            _log.info("The run ends at step %d of its schedule of %d", step, manifest.ends[-1])

    @functools.cached_property
    def _first_model(self) -> Model:
        return open_model(self._config.model.name)

    def _whole_epochs_of_steps(self) -> int:
        epochs = math.ceil(LEAST_STEPS_BETWEEN_VALIDATIONS / self._epoch_steps)
        return math.ceil(epochs * self._epoch_steps)

    def _validate_first_model(self, state: TrainState) -> None:
        """As `mhr eval` would score it, which is without any head that the run has just added."""
        task = make_task(config_for_model(self._task.config, self._first_model.task_weight_names))
        scores = self._validate(state.all_weights, 0, task)
        runtime.on_leader(lambda: write_json(self._run.start_scores, scores))

    def _validate(self, weights: Weights, step: int, task: Task | None = None) -> dict[str, float]:
        """The task's headline scores by greedy decoding, and their mean as "score"."""
        task = task or self._task
        config = override(self._config, {"model.dtype": self._setup.choices.dtype})
        job = InferenceJob(config, self._description, self._setup.task_weights)
        model = job.use(weights, greedy=True)
        rows = job.split_by_host(
            lambda items: task.validation_rows(items, model), self._valid_items, task.item_size
        )
        scores = runtime.on_leader(lambda: task.validation_scores(rows))
        headline = {key: scores[key] for key in task.headline if key in scores}
        headline["score"] = sum(headline.values()) / len(headline)
        shown = ", ".join(f"{key} {value:.2f}" for key, value in headline.items())
        given = gold_context(task.config.data.context)
        _log.info("step %d, validation%s: %s", step, given and f" given {given}", shown)
        return headline
