"""The records that a config names, with their context in place."""

from collections.abc import Collection

from ml_collections import ConfigDict

from mhr.config import override
from mhr.data.contexts import apply_context, resolve_context
from mhr.data.splits import Splits, load_splits


def configured_splits(config: ConfigDict) -> tuple[str, ...]:
    return ("train", "valid", "eval") if config.data.eval else ("train", "valid")


def load_inputs(
    config: ConfigDict, needed: Collection[str]
) -> tuple[Splits, dict[str, ConfigDict]]:
    """The splits, and for each a config whose `data.context` says which context it was given."""
    splits = load_splits(config, needed)
    configs = {}
    for split in needed:
        context = resolve_context(config, getattr(splits, split))
        configs[split] = override(config, {"data.context": context})
        setattr(splits, split, apply_context(getattr(splits, split), context, config))
    return splits, configs
