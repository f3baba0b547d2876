"""What an export holds: the model in Hugging Face's layout, its settings, its card, and a program
that predicts with it."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from etils import epath
from ml_collections import ConfigDict

import mhr
from mhr.evaluation import model_card
from mhr.evaluation.model_card import Program
from mhr.evaluation.predictor import KEPT_DATA_KEYS
from mhr.evaluation.public_text import code_span, without_folders
from mhr.evaluation.standalone.generation import generation_options
from mhr.evaluation.standalone.linker import link
from mhr.inference.settings import DecodeSettings
from mhr.models.peft_format import ADAPTER_CONFIG
from mhr.models.pretrained import EXPORTED_CONFIG, TASK_WEIGHTS, write_pretrained
from mhr.models.tokenizer import FORMAT_1_KEY
from mhr.storage.files import read_json, write_json
from mhr.storage.run_folder import FORMAT, Manifest
from mhr.tasks.catalog import BUILT_IN, built_in_base, make_task
from mhr.tasks.examples import Example
from mhr.tasks.head.network import HEAD_PREFIX
from mhr.training.saved import Checkpointed

_ABOUT_THE_DATA = ("data", "cwq", "retrieval")
_PREDICTING = {"qa": "answer_questions", "nene": "write_questions"}
"""Each built-in task's function in `standalone/predicting.py`."""

_STANDALONE_DOCSTRING = f"""Predicts with the model in this folder, using PyTorch and transformers.

README.md has a program that uses it. mhr {mhr.__version__} (Apache License 2.0) gathered this file
from its own source. Start reading at the end. Some annotations name types that only mhr has.
"""


def write_export(
    folder: Path, model: Checkpointed, weights: Mapping[str, np.ndarray], needs: list[str]
) -> None:
    """Fills an empty folder. `needs` is from `describe_needs`."""
    write_pretrained(epath.Path(folder), model.description, weights)
    complete_export(folder, model, needs)


def complete_export(folder: Path, model: Checkpointed, needs: list[str]) -> None:
    """Adds the settings, the program and the card to a folder with the weights or their adapter.

    The file of a user's task is copied in too, and is never run unasked.
    """
    config = model.manifest.config
    _write_settings(folder, model, needs)
    _add_decoding_settings(epath.Path(folder) / "generation_config.json", model)
    if (file := config.task.rpartition(":")[0]).endswith(".py"):
        shutil.copyfile(file, folder / os.path.basename(file))
    program = _write_standalone(folder, config)
    card = model_card.render(model, needs, program)
    (folder / "README.md").write_bytes(card.encode())


def describe_needs(manifest: Manifest) -> Iterator[str]:
    """What the model needs beyond plain `generate`, in sentences of Markdown."""
    config = manifest.config
    if config.task not in BUILT_IN:
        where = "THIS_FOLDER/" if ".py:" in config.task else ""
        yield (
            "It was trained with its author's own task, which mhr runs only if you ask: read the "
            f"code, then give {code_span(f'--config.task={where}{os.path.basename(config.task)}')}."
        )
    if example := model_card.placeholder_example(make_task(config)):
        yield from _describe_prompts(example)
    else:
        yield "Its prompts cannot be shown for a made-up record: see the task's code."
    if (
        built_in_base(config.task) == "nene"
        and config.nene.cues
        and config.nene.ranker == "generate"
    ):
        yield "The words in brackets, such as `(opening)`, come from the function `find_cues`."
    if manifest.escape:
        yield (
            "Characters that the vocabulary lacks, and `|`, are escaped with `|` in inputs and "
            f"outputs (scheme {manifest.escape}): see the class `Tokenizer`."
        )
    others = [name for name in manifest.own_weights if not name.startswith(HEAD_PREFIX)]
    if others != manifest.own_weights:
        yield (
            f"Sentences are selected by a head on the encoder, whose weights are in "
            f"`{TASK_WEIGHTS}`: see the function `select_evidence`."
        )
    if others:
        names = ", ".join(map(code_span, others))
        yield f"The task's own weights are in `{TASK_WEIGHTS}`: {names}."


def _describe_prompts(example: Example) -> Iterator[str]:
    for target in example.targets:
        texts = " and ".join(code_span(example.segments[index].text) for index in target.attends)
        start = (
            f", with the decoder started on {code_span(target.prefix)}," if target.prefix else ""
        )
        yield f"Prompt it as trained: {texts}{start} gives {code_span(target.text)}."
    if any(len(target.attends) > 1 for target in example.targets):
        yield (
            "Encode each of those texts by itself, join the states along the sequence, and pass "
            "them to `generate` as `encoder_outputs`."
        )


def _write_settings(folder: Path, model: Checkpointed, needs: list[str]) -> None:
    config = model.manifest.config
    settings = {k: v for k, v in config.to_dict().items() if k not in _ABOUT_THE_DATA}
    settings["data"] = {k: v for k, v in config.data.items() if f"data.{k}" in KEPT_DATA_KEYS}
    record = {"format": FORMAT, "step": model.step, "escape": model.manifest.escape, "needs": needs}
    record["format_1_tokens"] = FORMAT_1_KEY in model.description.config
    write_json(folder / EXPORTED_CONFIG, record | {"config": without_folders(settings)})


def _add_decoding_settings(file: epath.Path, model: Checkpointed) -> None:
    """So that a plain call of `generate` searches as the run does."""
    settings = DecodeSettings.of(model.manifest.config)
    limit = settings.max_new_tokens
    limit = min(limit, model.description.spec.max_length or limit)
    write_json(file, read_json(file) | generation_options(settings.strategy, limit))


def _write_standalone(folder: Path, config: ConfigDict) -> Program:
    """The one file of Python that predicts as the built-in task does, or else only generates."""
    function = _PREDICTING.get(built_in_base(config.task) or "")
    definitions = ["mhr.evaluation.standalone.model.ExportedModel"]
    if function:
        definitions.append(f"mhr.evaluation.standalone.predicting.{function}")
    else:
        definitions += ["mhr.tasks.examples.Prompt", "mhr.tasks.examples.Segment"]
    linked = link(definitions, _STANDALONE_DOCSTRING)
    # The file of a user's task keeps its name.
    module = "standalone_model" if (folder / "standalone.py").exists() else "standalone"
    (folder / f"{module}.py").write_bytes(linked.source.encode())
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    libraries = [name for name in linked.libraries if name != "peft" or is_adapter]
    return Program(module, function, libraries, is_adapter)
