"""Loads a user's own reader or task, named in a config, from outside the package."""

import functools
import importlib
import runpy
from pathlib import Path
from typing import Any

from mhr.errors import UserError


def load_object(spec: str) -> Any:
    """The object named by "package.module:name" or "path/to/file.py:name"."""
    where, _, name = spec.rpartition(":")
    if not name or not (where.endswith(".py") or all(map(str.isidentifier, where.split(".")))):
        raise UserError(f"{spec!r} should be package.module:name or path/to/file.py:name")
    found = members(where)
    if name not in found:
        raise UserError(f"{where} defines no {name!r}")
    return found[name]


@functools.cache  # A file runs once, as a module would.
def members(where: str) -> dict[str, Any]:
    try:
        if not where.endswith(".py"):
            return vars(importlib.import_module(where))
        if not Path(where).is_file():
            raise UserError(f"{where}: no such file")
        return runpy.run_path(where)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"cannot import {where}: {error}") from error
