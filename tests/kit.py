"""Short ways for tests to reach a model, a step and PyTorch's copy of the model."""

import dataclasses
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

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


SMALL = {
    "world.entities": 300,
    "world.train": 60,
    "world.eval": 13,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.log_every": 1,
    "checkpoint.every": 2,
    "decode.max_new_tokens": 8,
}
"""A run of a few seconds on the generated world."""


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def start(*arguments, env=None, **options):
    """`mhr` in a process of its own."""
    command = [sys.executable, "-m", "mhr", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes | options)


def finish(process, code=0):
    """The JSON that the process printed, or its stderr if it was to fail."""
    out, err = process.communicate(timeout=900)
    assert process.returncode == code, err[-4000:]
    return err if code else json.loads(out or "null")


def start_hosts(count, *arguments):
    """One job of `count` real processes, which meet on a loopback port."""
    if count == 1:
        return [start(*arguments)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"MHR_COORDINATOR": address, "MHR_PROCESS_COUNT": str(count), "MHR_HEARTBEAT": "20"}
    return [start(*arguments, env=env | {"MHR_PROCESS_ID": str(n)}) for n in range(count)]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def losses_of(run):
    return [(row["step"], row["loss"]) for row in read_jsonl(Path(run) / "metrics.jsonl")]


def weights_of(run, step="latest"):
    model = open_model(run, step)
    return jax.device_get(model.load(Engine(load_config("base"), model.description).abstract))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
