"""NENE's Table 2: the generator given S alone, then with D, then with the order loss."""

from typing import Any

from mhr.configs.nene import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep(variant: str = "") -> dict[str, Any]:
    rows = [(False, "none"), (True, "none"), (True, "hard")]
    return {"train": [{"nene.documents": d, "nene.order_loss": loss} for d, loss in rows]}
