"""NENE's Table 2: the generator given S alone, then with D, then with the order loss."""

from typing import Any

from ml_collections import ConfigDict

from mhr.configs import nene


def get_config(variant: str = "") -> ConfigDict:
    return nene.get_config(variant or "generate")


def get_sweep(variant: str = "") -> dict[str, Any]:
    rows = [(False, "none"), (True, "none"), (True, "hard")]
    return {"train": [{"nene.documents": d, "nene.order_loss": loss} for d, loss in rows]}
