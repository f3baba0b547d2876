"""The `mhr` command: parses the flags, calls the verb's function and prints its result."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from mhr import display, flags
from mhr.config import load_config
from mhr.errors import RunError, UserError
from mhr.runs import evaluation_config

FUNCTIONS = {"eval": "eval_run"}  # Any other verb's function has its name.


def call(arguments: Sequence[str]) -> dict[str, Any]:
    """The config is checked before the verb's module is imported, as JAX takes a second."""
    verb, options, overrides = flags.parse(arguments)
    if verb == "eval":
        options["config"] = evaluation_config(options["workdir"], options["config"], overrides)
    elif "config" in options:
        options["config"] = load_config(options["config"], overrides)
    elif verb in flags.CONFIGURED:
        load_config("base", overrides)
        options["overrides"] = overrides
    elif verb == "launch":
        flags.parse(options.setdefault("command", []))
    module = importlib.import_module(f"mhr.commands.{verb}")
    return getattr(module, FUNCTIONS.get(verb, verb))(**options)


def main(arguments: Sequence[str]) -> int:
    """Returns the exit code."""
    try:
        result = call(arguments)
    except (UserError, RunError, OSError) as error:
        print(f"mhr: {error}", file=sys.stderr)
        return getattr(error, "exit_code", RunError.exit_code)
    except KeyboardInterrupt:
        return 130
    if "mhr.runtime" not in sys.modules or sys.modules["mhr.runtime"].is_leader():
        display.show(result)
    return 0


class _Stderr(logging.StreamHandler):
    """Looks the stream up each time, so that a line goes above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def run() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", handlers=[_Stderr()])
    logging.getLogger("mhr").setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates every save.
    sys.exit(main(sys.argv[1:]))
