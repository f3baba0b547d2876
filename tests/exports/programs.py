"""Runs an export's Python, and `mhr predict` to compare it with."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mhr.commands.predict import predict
from mhr.data.files import write_jsonl
from tests.kit import read_jsonl

_BLOCK_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys(["mhr", "jax", "flax", "optax", "ml_collections", "etils"]))
"""
"""Python raises `ImportError` for a module whose entry is None."""


def program_in(markdown):
    """The one block of Python in a card or a page."""
    (code,) = re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
    return code


def card_of(folder):
    return (Path(folder) / "README.md").read_text("utf-8")


def run_without_mhr(code, folder, given=None):
    """The lines that the code prints, in a process of its own that has `given` as JSON on stdin."""
    command = [sys.executable, "-I", "-B", "-c", _BLOCK_IMPORTS + code]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # A tiny model is slower on several.
    done = subprocess.run(
        command, cwd=folder, env=one_thread, input=json.dumps(given), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.split("\n")[:-1]


def import_standalone(folder, monkeypatch):
    """An export's file as a module of this process, which saves importing PyTorch again."""
    spec = importlib.util.spec_from_file_location("standalone", Path(folder) / "standalone.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "standalone", module)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec.loader.exec_module(module)
    return module


def approximately(rows):
    """Equal to rows with the same texts and selections, whose probabilities may round otherwise."""
    inexact = ("probabilities", "score")
    return [row | {k: pytest.approx(row[k], abs=2e-4) for k in inexact if k in row} for row in rows]


def mhr_rows(task, model, records, folder, overrides=None):
    """What `mhr predict --dtype=float32` writes."""
    write_jsonl(folder / "in.jsonl", records)
    overrides = {"model.dtype": "float32"} | (overrides or {})
    predict(task, model, folder / "in.jsonl", folder / "out.jsonl", overrides=overrides)
    return read_jsonl(folder / "out.jsonl")
