"""Scores a sweep's cells. The leader takes every decision that depends on what storage holds."""

import functools
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from ml_collections import ConfigDict

from mhr import runtime
from mhr.config import with_absolute_paths, with_defaults
from mhr.data.records import Record
from mhr.errors import HostFailedAlone, HostsDisagree, Interrupted, RunError, UserError
from mhr.evaluation.evaluate import evaluate
from mhr.evaluation.grid import Cell
from mhr.stopping import failing_together, stop_if_requested
from mhr.storage.run_folder import RunFolder
from mhr.training.saved import Checkpointed

POLL_SECONDS = 2.0

ENDS_THE_SWEEP = (Interrupted, HostsDisagree, HostFailedAlone)
"""Any other error fails only its cell."""

LoadRecords = Callable[[ConfigDict], tuple[Sequence[Record], ConfigDict]]
"""A config's evaluation records, and the config with the context that they were given."""

_log = logging.getLogger(__name__)


class CellScorer:
    """Turns a checkpoint and a config into a row. Cells of one config share their records."""

    def __init__(self, load_records: LoadRecords) -> None:
        self._load_records = load_records
        self._records = functools.lru_cache(1)(self._load)

    def row(
        self, run: RunFolder, step: int, config: ConfigDict, axes: Cell, mine: bool
    ) -> Cell | None:
        """The cell's scores or its error. Another shard's has a row only once that has done it."""
        try:
            with failing_together("a cell"):
                with failing_together("reading a cell's inputs"):
                    records, resolved = self._records(with_absolute_paths(config).to_json())
                    model = Checkpointed(run, step)
                result = evaluate(resolved, model, records, run.evaluations, compute=mine)
        except ENDS_THE_SWEEP:
            raise
        except Exception as error:
            self._records.cache_clear()  # It may be filled on some hosts only.
            if step not in runtime.on_leader(run.steps):
                _log.warning("the trainer deleted step %d first; checkpoint.keep=0 keeps all", step)
                return None
            return failed_row(axes | {"step": step}, error) if mine else None
        if not result:
            return None
        scores = {key: value for key, value in result.items() if isinstance(value, float)}
        kept = {key: result.get(key) for key in ("intervals", "folder")}
        kept |= {"given": result["given"]} if "given" in result else {}
        return axes | {"step": step, "count": result.get("count")} | scores | kept

    def _load(self, config_json: str) -> tuple[Sequence[Record], ConfigDict]:
        return self._load_records(with_defaults(json.loads(config_json)))


def failed_row(axes: Cell, error: Exception) -> Cell:
    """Logs the error, with its traceback if it is a fault in code, and gives the cell's row."""
    expected = isinstance(error, UserError | RunError | OSError)
    _log.error("this cell failed: %s", error, exc_info=not expected)
    return axes | {"error": str(error)}


def watch_steps(run: RunFolder, which: str, patience: float) -> Iterator[list[int]]:
    """The steps to evaluate: at once, or as they are saved, each within `patience` seconds."""
    seen: set[int] = set()
    waited = 0.0  # Counted, not read from a clock, so that the hosts give up together.
    while True:
        finished = runtime.on_leader(run.is_finished)
        steps = runtime.on_leader(lambda: run.find_steps(which) if run.steps() else [])
        if new := [step for step in steps if step not in seen]:
            seen.update(new)
            waited = 0.0
            yield new
        elif waited > patience:
            raise RunError(f"{run} is unfinished, and saved nothing new for {patience:g} seconds")
        if finished or not patience:
            return
        stop_if_requested()
        time.sleep(POLL_SECONDS)
        waited += POLL_SECONDS
