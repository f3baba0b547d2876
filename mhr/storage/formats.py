"""What a config that an earlier mhr saved means today."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mhr.config import flatten, with_defaults

FORMAT_1_VALUES: dict[str, Any] = {
    "data.answers": "all",
    "data.encoding": "utf-8",
    "data.language": "en",
    "data.rules": 1,
    "nene.centred": False,
    "nene.ranker": "generate",
    "nene.rules": 1,
    "qa.evidence": False,
    "retrieval.hops": 2,
    "decode.break_loops": False,
    "log.tracker": "",
    "lora.rank": 0,
    "lora.alpha": 16.0,
    "lora.targets": "",
    "model.attention": "auto",
    "train.optimizer_args": "",
    "train.patience": 0,
    "train.remat_policy": "full",
    "train.workers": -1,
}
"""For each key that a run or an export of format 1 lacks, the value that keeps its behaviour."""


def saved_config(values: Mapping[str, Any]) -> ConfigDict:
    """The config of a run or an export, from the nested values that it saved.

    A key that it lacks takes its value from `FORMAT_1_VALUES`, and otherwise its default.
    """
    config, saved = with_defaults(values), flatten(values)
    config.update_from_flattened_dict(
        {key: value for key, value in FORMAT_1_VALUES.items() if key not in saved}
    )
    return config
