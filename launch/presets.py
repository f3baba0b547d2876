"""Hardware and layouts, from one chip to a pod that trains T5-11B. The config picks the model."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    options: dict[str, Any]  # Of `mhr launch`.
    config: dict[str, Any]


PRESETS = {
    "chip": Preset({"tpu": "v6e-1", "nodes": 1, "gpus": 1}, {}),
    "host": Preset({"tpu": "v6e-8", "nodes": 1, "gpus": 8}, {"mesh.fsdp": -1}),
    "t5-3b": Preset(
        {"tpu": "v6e-16", "nodes": 2, "gpus": 8}, {"mesh.fsdp": -1, "train.remat": True}
    ),
    "t5-11b": Preset(
        {"tpu": "v6e-64", "nodes": 8, "gpus": 8},
        {"mesh.fsdp": -1, "mesh.tensor": 4, "train.remat": True},
    ),
}

CONFIGURED_VERBS = ("train", "eval", "predict", "sweep", "plan", "synthesize")


def with_layout(command: list[str], preset: Preset) -> list[str]:
    """Puts the preset's overrides just before the user's, so that the user's win."""
    if command[0] not in CONFIGURED_VERBS:
        return command
    flags = [f"--config.{key}={value}" for key, value in preset.config.items()]
    at = next((i for i, word in enumerate(command) if word.startswith("--config.")), len(command))
    return [*command[:at], *flags, *command[at:]]
