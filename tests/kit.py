"""Short ways for tests to reach a model, a step and PyTorch's copy of the model."""

import dataclasses
import os
import random

import jax
import numpy as np
import pytest

from mhr.config import load_config
from mhr.evaluation.engine import Engine
from mhr.tasks.catalog import make_task
from mhr.training.batches import Shape
from mhr.training.feed import make_update
from mhr.training.saved import open_model
from mhr.training.step import Step

FULL = bool(os.environ.get("MHR_TEST_FULL"))
"""Runs the long forms of tests, whose figures are in the docs."""

EXACT = {"model.dtype": "float32", "model.dropout": 0.0, "data.context": "paragraphs"}


class Bench:
    """A model and a task in float32 without dropout, unless `overrides` say otherwise."""

    def __init__(self, name, config="qa", overrides=None, stock=False):
        self.config = load_config(config, EXACT | {"model.name": name} | (overrides or {}))
        self.model = open_model(name)
        self.engine = Engine(self.config, self.model.description, stock)
        self.task = make_task(self.config)
        self.weights = self.model.load(self.engine.abstract)
        self.arch = dataclasses.replace(self.engine.arch, remat=self.config.train.remat)
        self.step = Step(self.task, self.arch, self.engine.mesh, self.engine.abstract)

    def examples(self, records):
        rng = random.Random(0)
        return [self.task.example(item, rng) for item in self.task.items(records)]

    def update(self, examples, shape, shards=1):
        tokenized = self.engine.tokenizing.examples(examples)
        return make_update(tokenized, self.task, self.arch, Shape(*shape), shards)

    def gradients(self, examples, shape, shards=1):
        """The gradients and each loss term."""
        with jax.set_mesh(self.engine.mesh):
            update = self.update(examples, shape, shards)
            return jax.device_get(self.step.accumulate(self.weights, update, 0))

    def generate(self, limit):
        return self.engine.generate(self.weights, limit)


def reference(name):
    """The model and its tokenizer in `transformers`, without the checkpoint's decoding habits."""
    torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = ("decoder_start", "eos", "pad", "forced_bos", "forced_eos")
    old = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        **{f"{key}_token_id": getattr(old, f"{key}_token_id", None) for key in ids}
    )
    return model, transformers.AutoTokenizer.from_pretrained(name)


def reference_texts(name, prompts, batch=8, **options):
    model, tokenizer = reference(name)
    texts = []
    for start in range(0, len(prompts), batch):
        inputs = tokenizer(prompts[start : start + batch], padding=True, return_tensors="pt")
        texts += tokenizer.batch_decode(
            model.generate(**inputs, **options), skip_special_tokens=True
        )
    return texts


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def worst_error(actual, expected):
    """Over all weights. A key's bias has no true gradient, so only its rounding noise is there."""
    names = [n for n in expected if not n.endswith(("k_proj.bias", "final_logits_bias"))]
    return max(relative_error(actual[name], expected[name]) for name in names)
