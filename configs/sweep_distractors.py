"""Evaluates a NENE run among more and more distractors, and under a shuffle."""

from typing import Any

from mhr.configs.nene import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep(variant: str = "") -> dict[str, Any]:
    fixed = {"data.context": "all", "nene.controls": True}
    return {"eval": [fixed | {"nene.distractors": count} for count in (0, 2, 4, 8, 16)]}
