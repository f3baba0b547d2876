"""The one place where evaluation, prediction and export open a model and read its weights."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mhr import runtime
from mhr.inference.job import InferenceJob
from mhr.inference.model import LoadedModel
from mhr.models.lora import abstract_factors
from mhr.models.mesh import make_mesh
from mhr.models.seq2seq import Weights, weight_specs
from mhr.models.sharding import abstract_weights, replicated_weights, to_host
from mhr.stopping import failing_together
from mhr.storage.paths import PathLike
from mhr.storage.run_folder import RunFolder
from mhr.tasks.task import Task
from mhr.training.saved import Checkpointed, Model, load_weights, open_model

_log = logging.getLogger(__name__)


def open_on_all_hosts(name: PathLike, step: str | int = "best") -> Model:
    """As `open_model`, but the leader says which step is best or latest, since that can change."""
    run = RunFolder(name)
    runtime.start()
    if step in ("best", "latest"):
        step = runtime.on_leader(lambda: run.find_steps(step)[0] if run.exists() else step)
    with failing_together("opening a model"):
        model = open_model(name, step)
        if isinstance(model, Checkpointed) and (shortfall := run.shortfall(model.step)):
            _log.warning("%s: %s", run, shortfall)
        return model


class ModelRunner:
    """Every host makes one, and calls it with the same items. The weights are read at first use."""

    def __init__(self, config: ConfigDict, saved: Model, task: Task | None) -> None:
        """Without a task, the text is tokenized exactly as the published tokenizer does it."""
        description, rng = saved.description, np.random.default_rng(config.seed)
        self._saved, self._task = saved, task
        self._task_weights = task.new_weights(description.spec, rng) if task else {}
        self._job = InferenceJob(config, description, self._task_weights, stock=task is None)

    @functools.cached_property
    def model(self) -> LoadedModel:
        """This host's replicas."""
        return self._job.load(functools.partial(_read, self._saved, self._task_weights))

    def __call__(
        self, work: Callable[[Sequence[Any], LoadedModel], list[Any]], items: Sequence[Any]
    ) -> list[Any]:
        """`work(items, model)`, of which each host does its share."""
        if not items:
            return []
        model, size = self.model, self._task.item_size if self._task else lambda _: 1
        return self._job.split_by_host(lambda share: work(share, model), items, size)


def load_host_weights(
    model: Checkpointed, task: Task, merged: bool = True
) -> dict[str, np.ndarray]:
    """All of a checkpoint's float32 weights in the host's memory, by their published names.

    Without `merged`, a LoRA run gives its adapter's factors in place of the model's weights.
    """
    spec, mesh = model.description.spec, make_mesh(fsdp=-1)
    task_weights = task.new_weights(spec, np.random.default_rng(0))
    abstract = abstract_weights(weight_specs(spec), mesh)
    if not merged and model.adapter:
        abstract = abstract_factors(model.adapter.layers, abstract)
    abstract |= replicated_weights(task_weights, mesh)
    return to_host(_read(model, task_weights, abstract, merged))


def _read(
    model: Model,
    task_weights: Mapping[str, np.ndarray],
    abstract: Mapping[str, Any],
    merged: bool = True,
) -> Weights:
    with failing_together("reading the weights"):
        return load_weights(model, abstract, task_weights, merged)
