"""Evaluates each checkpoint of any run greedily and with four beams."""

from typing import Any

from mhr.configs.base import get_config, grid

__all__ = ["get_config", "get_sweep"]


def get_sweep() -> dict[str, Any]:
    return {"eval": grid({"decode.beams": [1, 4]})}
