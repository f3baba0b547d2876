"""Every key and its default. Other configs start from this one; docs/configuration.md explains."""

import itertools
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from ml_collections import ConfigDict

from mhr.errors import UserError

RETRIEVING = ("pseudo_gold", "retrieved")
CONTEXTS = ("none", "sentences", "paragraphs", "all", *RETRIEVING)

_COMBO = ("single", "concat", "single_sparql", "multi_sparql")
PAPER_SETTINGS = {
    "default": (),
    "s_nl": ("single",),
    "concat": ("single", "concat"),
    "sm_sparql": ("single_sparql", "multi_sparql"),
    "combo": _COMBO,
    "sm_nl": ("single", "multi"),
}
STAND_IN_SETTINGS = {
    "sparql_nl": ("single", "verbalized"),
    "sparql_swap": (*_COMBO, "swapped"),
    "synthesized": ("single", "synthesized"),
}
SETTINGS = PAPER_SETTINGS | STAND_IN_SETTINGS
"""The kinds of question that each `qa.setting` trains on."""

CHOICES = {
    "model.dtype": ("auto", "bfloat16", "float32", "int8"),  # T5 overflows in float16.
    "model.attention": ("auto", "fused", "reference"),
    "train.remat_policy": ("full", "save_qkv", "save_products"),
    "data.context": ("", *CONTEXTS),
    "data.answers": ("", "all", "any"),
    "train.schedule": ("constant", "linear", "cosine", "cosine_restarts"),
    "log.tracker": ("", "wandb", "mlflow"),
    "qa.setting": tuple(SETTINGS),
    "qa.format": ("plain", "unifiedqa", "rag"),
    "qa.encoder": ("joint", "set"),
    "nene.encoder": ("joint", "set"),
    "nene.ranker": ("generate", "head"),
    "nene.order_loss": ("none", "positive", "easy", "hard"),
    "nene.shuffle": ("paragraphs", "sentences"),
}

RANGES = {
    "model.dropout": (0, 1),
    "model.max_target_length": (2, inf),
    "data.rules": (1, 3),
    "retrieval.hops": (1, 9),
    "train.batch_size": (1, inf),
    "train.cycles": (1, inf),
    "train.label_smoothing": (0, 1),
    "train.workers": (-1, 257),
    "lora.alpha": (0.001, inf),
    "mesh.fsdp": (-1, inf),
    "mesh.tensor": (1, inf),
    "decode.beams": (1, 65),
    "decode.max_new_tokens": (0, 16385),
    "decode.length_penalty": (-10, 10),
    "decode.no_repeat": (0, 33),
    "decode.temperature": (0.01, inf),
    "qa.swaps": (1, 1001),
    "nene.order_share": (0.01, 1.001),
    "nene.distractors": (-1, inf),
    "nene.rules": (1, 3),
}
"""The least value, and the first that is too large. Any other number is at least 0."""


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "task": "qa",
            "seed": 0,
            "model": {
                "name": "google/flan-t5-small",
                "dtype": "auto",
                "attention": "auto",
                "dropout": 0.1,
                "max_input_length": 0,
                "max_target_length": 512,
            },
            "data": {
                "train": "world",
                "valid": "",
                "eval": "world",
                "valid_fraction": 0.04,
                "train_limit": 0,
                "eval_limit": 0,
                "types": "",
                "context": "",
                "columns": "",
                "answers": "",
                "encoding": "utf-8",
                "language": "",
                "rules": 2,
            },
            "world": {"seed": 0, "entities": 2000, "train": 2000, "eval": 300},
            "cwq": {"webqsp": "", "names": ""},
            "retrieval": {
                "corpus": "",
                "index": "",
                "encoder": "",
                "results": "",
                "depth": 100,
                "passages": 4,
                "hops": 2,
            },
            "train": {
                "epochs": 2.0,
                "steps": 0,
                "batch_size": 16,
                "optimizer": "adamw",
                "optimizer_args": "",
                "learning_rate": 5e-4,
                "schedule": "cosine",
                "warmup": 0.05,
                "cycles": 1,
                "weight_decay": 0.01,
                "clip": 1.0,
                "label_smoothing": 0.0,
                "micro_tokens": 0,
                "remat": False,
                "remat_policy": "full",
                "workers": -1,
                "freeze": "",
                "log_every": 10,
                "eval_every": 0,
                "eval_first": False,
                "patience": 0,
            },
            "lora": {"rank": 0, "alpha": 16.0, "targets": ""},
            "checkpoint": {"every": 200, "keep": 2},
            "log": {"tracker": ""},
            "mesh": {"fsdp": 1, "tensor": 1},
            "decode": {
                "beams": 1,
                "max_new_tokens": 0,
                "length_penalty": 1.0,
                "no_repeat": 0,
                "break_loops": False,
                "batch_size": 0,
                "samples": 0,
                "temperature": 0.8,
            },
            "qa": {
                "setting": "sm_nl",
                "format": "plain",
                "encoder": "joint",
                "prompts": False,
                "evidence": False,
                "verbalizer": "",
                "graph": "",
                "swaps": 2,
                "synthesized": "",
            },
            "nene": {
                "encoder": "joint",
                "ranker": "generate",
                "alpha": 1.0,
                "beta": 0.1,
                "margin": 1.0,
                "centred": False,
                "order_loss": "hard",
                "order_share": 1.0,
                "documents": True,
                "shuffle": "paragraphs",
                "cues": False,
                "constrained": True,
                "controls": False,
                "distractors": -1,
                "rules": 2,
            },
        }
    ).lock()


def choose(variant: str, *known: str) -> str:
    """Checks the argument after a config's name."""
    if variant and variant not in known:
        raise UserError(f"this config has no variant {variant!r}; it has {', '.join(known)}")
    return variant


def grid(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the keys' values, as the cells of a sweep."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
