"""NENE's Table 3: no order loss, then the positive, the easy negative and the hard negative."""

from typing import Any

from ml_collections import ConfigDict

from mhr.configs import base, nene


def get_config(variant: str = "") -> ConfigDict:
    return nene.get_config(variant or "generate")


def get_sweep(variant: str = "") -> dict[str, Any]:
    return {"train": base.grid({"nene.order_loss": base.CHOICES["nene.order_loss"]})}
