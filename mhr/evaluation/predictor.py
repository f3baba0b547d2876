"""Any saved model, set up to answer questions, to write them, or to continue text."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mhr.config import flatten, load_config, override
from mhr.data.records import Record
from mhr.errors import UserError
from mhr.evaluation import causes
from mhr.evaluation.loading import ModelRunner, open_on_all_hosts
from mhr.inference.model import LoadedModel
from mhr.models.pretrained import Pretrained
from mhr.storage.paths import PathLike
from mhr.tasks.catalog import BUILT_IN, built_in_base, config_for_model, make_task
from mhr.tasks.examples import Prompt, Segment
from mhr.tasks.task import Row
from mhr.training.saved import Model, trained_config

CONFIGS = {"qa": "qa", "qg": "nene", "text": "base"}
"""Each `--task`'s config, for a model that mhr did not train for it."""

TEXT_TOKENS = 128  # The default limit of `--task=text`.

_SET_ANEW = ("data.", "cwq.", "retrieval.", "world.", "mesh.", "seed", "model.name", "model.dtype")
"""Keys about the training data and the machine. A model keeps all others from its training."""

KEPT_DATA_KEYS = ("data.answers", "data.language", "data.rules")
"""These are kept too, since they decide how answers and sentences are put in a prompt."""

_NO_BEARING = (*_SET_ANEW, "train.", "checkpoint.", "log.", "decode.batch_size")
_BEARING = ("seed", "model.dtype", "data.language")


class Predictor:
    """A model at one of `CONFIGS`' tasks. One that mhr trained for it keeps its class and settings.

    Attributes:
        config: the settings that it predicts with.
        saved: the model, whose weights are read at the first prediction.
        trained_task: the built-in task that it was trained with, or with a subclass of, if any.
    """

    def __init__(
        self, task: str, model: PathLike, step: str | int, overrides: Mapping[str, Any]
    ) -> None:
        self.saved = open_on_all_hosts(model, step)
        self.trained_task: str | None = None
        stock = load_config(CONFIGS[task])
        if task == "text":
            stock.decode.max_new_tokens = TEXT_TOKENS
        config, trained = stock, None if task == "text" else trained_config(self.saved)
        if trained:
            self.trained_task = _trained_task(self.saved, trained, overrides)
            if self.trained_task in (CONFIGS[task], None):
                anew = {k: v for k, v in flatten(stock).items() if _is_set_anew(k)}
                config = override(trained, anew)
        config = override(config, {**overrides, "data.context": "all"})
        self.config = config_for_model(config, self.saved.task_weight_names)
        if config.qa.evidence and not self.config.qa.evidence:
            raise UserError(
                f"{model} has no sentence head, so it can give no evidence. "
                "`mhr train --config=qa:evidence` trains one"
            )
        self._task: Any = None if task == "text" else make_task(self.config)
        if self._task and not hasattr(self._task, "predict"):
            raise UserError(
                f"{self.config.task} has no method `predict(records, model)`. Add one, or give "
                f"--config.task={CONFIGS[task]} for mhr's own prompts"
            )

    def __call__(self, records: Sequence[Record]) -> list[Row]:
        """One row for each record. With `--task=text`, a record's `question` is the whole input."""
        return self._runner(self._task.predict if self._task else _continue_texts, records)

    def causes(self, flag: str) -> dict[str, Any]:
        """All that its predictions depend on, by names such as "decode.beams of --model"."""
        found = {
            key: value
            for key, value in flatten(self.config).items()
            if key in _BEARING or not key.startswith(_NO_BEARING)
        }
        found["the tokenizer"] = causes.tokenizer_and_config(self.saved)
        found["the task's code"] = causes.task_source(self.config.task)
        named = {f"{name} of {flag}": value for name, value in found.items()}
        return {flag: self.saved.identity} | named

    @functools.cached_property
    def _runner(self) -> ModelRunner:
        return ModelRunner(self.config, self.saved, self._task)


def _continue_texts(records: Sequence[Record], model: LoadedModel) -> list[Row]:
    texts = model.generate([Prompt((Segment("", (r.question,)),)) for r in records], "writing")
    return [{"id": r.id, "prediction": text} for r, text in zip(records, texts, strict=True)]


def _is_set_anew(key: str) -> bool:
    return key.startswith(_SET_ANEW) and key not in KEPT_DATA_KEYS


def _trained_task(model: Model, trained: ConfigDict, overrides: Mapping[str, Any]) -> str | None:
    """An export may come from a stranger, so code that it names runs only if the user says so."""
    if trained.task in BUILT_IN:
        return trained.task
    if "task" in overrides:
        return built_in_base(overrides["task"])
    if isinstance(model, Pretrained):
        file, _, name = trained.task.rpartition(":")
        copy = os.path.join(model.name, os.path.basename(file))
        has_copy = file.endswith(".py") and (model.folder / os.path.basename(file)).exists()
        raise UserError(
            f"{model.name} was trained with its author's own task, and mhr runs no code that an "
            "export names unless you ask. If you trust it, give "
            f"--config.task={f'{copy}:{name}' if has_copy else trained.task}"
        )
    try:
        return built_in_base(trained.task)
    except UserError as error:
        raise UserError(f"the run's task: {error}. --config.task says where it is now") from error
