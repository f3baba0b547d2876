import ast
import re
from pathlib import Path

import pytest

from mhr.config import flatten, load_config

ROOT = Path(__file__).parent.parent
LAYERS = ["data", "metrics", "models", "decoding", "tasks", "training", "evaluation", "commands"]
KEYS = flatten(load_config("base"))


def imports(folder):
    for file in (ROOT / "mhr" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{prefix}{alias.name}." for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    banned = [f"mhr.{name}." for name in (*LAYERS[LAYERS.index(layer) + 1 :], "main", "flags")]
    banned += ["jax."] * (layer in ("data", "metrics"))
    banned += ["mhr.tasks.qa.", "mhr.tasks.nene."] * (layer == "training")
    banned += ["mhr.training.step."] * (layer == "evaluation")
    assert [name for name in imports(layer) if name.startswith(tuple(banned))] == []


def test_every_key_is_read_and_documented():
    source = "\n".join(file.read_text() for file in (ROOT / "mhr").rglob("*.py"))
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in KEYS if not re.search(rf"[.\"]{key.split('.')[-1]}\b", source)] == []
    assert [key for key in KEYS if f"`{key}`" not in manual] == []
