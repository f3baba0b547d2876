"""Jiang et al.'s Table 6: the six settings. `:closed` or `:oracle` runs one kind of book."""

from typing import Any

from ml_collections import ConfigDict

from mhr.configs import base, qa

CONTEXTS = {"": ("none", "pseudo_gold"), "closed": ("none",), "oracle": ("pseudo_gold",)}


def get_config(book: str = "") -> ConfigDict:
    base.choose(book, "closed", "oracle")
    return qa.get_config()


def get_sweep(book: str = "") -> dict[str, Any]:
    axes = {"data.context": CONTEXTS[book], "qa.setting": list(base.PAPER_SETTINGS)}
    return {"train": base.grid(axes)}
