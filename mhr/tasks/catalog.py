"""Finds the task that a config names."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from mhr.config import override
from mhr.errors import UserError
from mhr.plugins import load_object
from mhr.tasks.head.network import HEAD_PREFIX
from mhr.tasks.task import Task

BUILT_IN = {
    "qa": "mhr.tasks.qa:QA",
    "nene": "mhr.tasks.nene:Nene",
    "verbalizer": "mhr.tasks.verbalizer:Verbalizer",
}


def make_task(config: ConfigDict) -> Task:
    """An instance of the class that `config.task` names."""
    return _task_class(config.task)(config)


def config_for_model(config: ConfigDict, task_weight_names: Iterable[str]) -> ConfigDict:
    """The config with which a model that has these weights of a task can predict as it is.

    A sentence head that was never trained would select at random. So without one, NENE ranks by
    generating, and QA reads all of its context.
    """
    if any(name.startswith(HEAD_PREFIX) for name in task_weight_names):
        return config
    return override(config, {"nene.ranker": "generate", "qa.evidence": False})


def built_in_base(task: str) -> str | None:
    """The name of the built-in task that `task` is, or derives from most directly."""
    names = {_task_class(name): name for name in BUILT_IN}
    return next((names[base] for base in _task_class(task).__mro__ if base in names), None)


def _task_class(task: str) -> type[Task]:
    if task not in BUILT_IN and ":" not in task:
        known = ", ".join(BUILT_IN)
        raise UserError(f"task is {task!r}; use {known} or path/to/file.py:YourTask")
    kind = load_object(BUILT_IN.get(task, task))
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"task: {task} is not a subclass of mhr.tasks.task.Task")
    return kind
