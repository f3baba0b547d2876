"""NENE's Table 3: no order loss, then the positive, the easy negative and the hard negative."""

from typing import Any

from mhr.configs import base
from mhr.configs.nene import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep(variant: str = "") -> dict[str, Any]:
    return {"train": base.grid({"nene.order_loss": base.CHOICES["nene.order_loss"]})}
