"""Every key and its default. Other configs start from this one; docs/configuration.md explains."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "task": "qa",
            "seed": 0,
            "model": {
                "name": "google/flan-t5-small",
                "dtype": "bfloat16",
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
            },
            "train": {
                "epochs": 2.0,
                "steps": 0,
                "batch_size": 16,
                "optimizer": "adamw",
                "learning_rate": 5e-4,
                "schedule": "cosine",
                "warmup": 0.05,
                "cycles": 1,
                "weight_decay": 0.01,
                "clip": 1.0,
                "label_smoothing": 0.0,
                "micro_tokens": 0,
                "remat": False,
                "freeze": "",
                "log_every": 10,
                "eval_every": 0,
                "eval_first": False,
            },
            "checkpoint": {"every": 200, "keep": 2},
            "mesh": {"fsdp": 1, "tensor": 1},
            "decode": {
                "beams": 1,
                "max_new_tokens": 0,
                "length_penalty": 1.0,
                "batch_size": 0,
            },
            "qa": {
                "setting": "sm_nl",
                "format": "plain",
                "encoder": "joint",
                "prompts": False,
            },
            "nene": {
                "encoder": "joint",
                "alpha": 1.0,
                "beta": 0.1,
                "margin": 1.0,
                "order_loss": "hard",
                "documents": True,
                "shuffle": "paragraphs",
                "constrained": True,
                "controls": False,
                "distractors": -1,
            },
        }
    )
