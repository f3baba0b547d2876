"""Finds the task that a config names."""

from ml_collections import ConfigDict

from mhr.errors import UserError
from mhr.plugins import load_object
from mhr.tasks.task import Task

BUILT_IN = {
    "qa": "mhr.tasks.qa:QA",
    "nene": "mhr.tasks.nene:Nene",
    "verbalizer": "mhr.tasks.verbalizer:Verbalizer",
}


def make_task(config: ConfigDict) -> Task:
    if config.task not in BUILT_IN and ":" not in config.task:
        known = ", ".join(BUILT_IN)
        raise UserError(f"task is {config.task!r}; use {known} or path/to/file.py:YourTask")
    kind = load_object(BUILT_IN.get(config.task, config.task))
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"task: {config.task} is not a subclass of mhr.tasks.task.Task")
    return kind(config)
