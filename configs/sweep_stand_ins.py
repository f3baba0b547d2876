"""The settings that generate multi-hop questions beside four of the paper's, at equal updates.

An argument such as `:sparql_nl,synthesized` names those that the data allows.
"""

from typing import Any

from ml_collections import ConfigDict

from mhr.configs import base, qa


def get_config(chosen: str = "") -> ConfigDict:
    config = qa.get_config()
    config.train.update(steps=2000, eval_every=500)
    return config


def get_sweep(chosen: str = "") -> dict[str, Any]:
    known = list(base.STAND_IN_SETTINGS)
    named = [base.choose(name, *known) for name in chosen.split(",") if name]
    settings = ["s_nl", "concat", "combo", "sm_nl", *(named or known)]
    return {"train": base.grid({"qa.setting": settings})}
