"""Short ways for tests to reach a model, a step and PyTorch's copy of the model."""

import json
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from mhr.config import load_config, override
from mhr.evaluation.loading import ModelRunner
from mhr.inference.prompts import Encoded
from mhr.input.feed import ShareMaker
from mhr.input.planning import BatchShape
from mhr.input.shares import HostShare
from mhr.models.mesh import batch_shards, make_mesh
from mhr.models.seq2seq import weight_specs
from mhr.models.sharding import abstract_weights
from mhr.models.tokenizer import Tokenizer
from mhr.tasks.catalog import make_task
from mhr.training.saved import load_weights, open_model
from mhr.training.setup import TrainingSetup
from mhr.training.step import TrainStep

FULL = bool(os.environ.get("MHR_TEST_FULL"))
"""Runs the long forms of tests, whose figures are in the docs."""

EXACT = {"model.dtype": "float32", "model.dropout": 0.0, "data.context": "paragraphs"}


class Bench:
    """A model and a task in float32 without dropout, unless `overrides` say otherwise."""

    def __init__(self, name, config="qa", overrides=None, stock=False):
        self.config = load_config(config, EXACT | {"model.name": name} | (overrides or {}))
        self.model = open_model(name)
        self.task, self._stock = make_task(self.config), stock
        self.setup = setup = TrainingSetup(self.task, self.model.description, [], {})
        self.spec, self.mesh, self.tokenize = setup.spec, setup.mesh, setup.tokenizer
        if stock:
            published = Tokenizer(self.model.description.tokenizer, stock)
            self.tokenize.tokenizer = self.tokenize.prompts.tokenizer = published
        self.kernels = setup.choices.candidates[0]
        self.step = TrainStep(self.task, setup.budget(self.kernels), self.mesh, setup.abstract)
        if setup.adapted:
            self.state = setup.first_state(self.model)
            self.weights = self.state.all_weights
        else:
            self.weights = load_weights(self.model, setup.abstract.weights, setup.task_weights)

    def examples(self, records):
        rng = random.Random(0)
        return [self.task.example(item, rng) for item in self.task.items(records)]

    def update(self, examples, shape):
        """On the devices. `shape` is a `BatchShape` without its views."""
        shards = batch_shards(self.mesh)
        maker = ShareMaker(self.task, self.tokenize, self.spec, self.kernels.tuning, shards)
        update = maker.pack(self.tokenize(examples), BatchShape(*shape, views=48))
        return HostShare.of(self.mesh, 0).to_devices(update, self.mesh)

    def gradients(self, examples, shape):
        """The gradients and each loss term."""
        update = self.update(examples, shape)
        total = jax.device_get(self.step.accumulate(self.weights, update, 0))
        return jax.tree.map(lambda x: x.sum(0), total) if self.mesh.shape["data"] > 1 else total

    def generate(self, limit):
        """The loaded model, which writes at most so many tokens."""
        config = override(self.config, {"decode.max_new_tokens": limit})
        return ModelRunner(config, self.model, None if self._stock else self.task).model


class Scripted:
    """In place of a loaded model, whose `generate` is the given function."""

    def __init__(self, generate):
        self.generate = generate

    def encode(self, inputs, title):
        return [Encoded(tuple(segments), [], None, None) for segments in inputs]


def validation_prompts(task, records):
    """What validation on these records shows the model."""
    shown = []
    model = Scripted(lambda prompts, *_, **__: shown.extend(prompts) or [""] * len(prompts))
    task.validation_rows(task.valid_items(records), model)
    return shown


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


def collectives(compiled):
    """The kind of each exchange between devices in a compiled program."""
    pattern = r" (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\("
    return re.findall(pattern, compiled.as_text())


def relative_error(actual, expected):
    error = float(np.linalg.norm(actual - expected))
    return error and error / float(np.linalg.norm(expected))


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
    return jax.device_get(
        model.load(abstract_weights(weight_specs(model.description.spec), make_mesh()))
    )


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
