"""`mhr prepare`: writes the examples as the model will see them, and measures them."""

import collections
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mhr.commands.inputs import configured_splits, load_inputs
from mhr.commands.outputs import protected_paths
from mhr.commands.stand_ins import load_stand_ins
from mhr.data import files
from mhr.data.contexts import covered
from mhr.data.retrieval import export_queries
from mhr.input.tokenizing import ExampleTokenizer
from mhr.models.coverage import warn_of_missing_characters
from mhr.storage.outputs import Outputs
from mhr.storage.paths import PathLike
from mhr.tasks.catalog import make_task
from mhr.tasks.examples import Example
from mhr.tasks.head import training as head_training
from mhr.training.saved import open_model

CHUNK = 1024


def prepare(config: ConfigDict, output: PathLike, overwrite: bool = False) -> dict[str, Any]:
    """Writes train.jsonl and eval.jsonl, one line for each target, from one draw of shuffles."""
    outputs = Outputs("prepare", output, protected_paths(config, output), overwrite)
    outputs.check(["train.jsonl", "eval.jsonl"])
    splits, configs = load_inputs(config, configured_splits(config))
    description = open_model(config.model.name).description.for_tasks(config.data.language)
    warn_of_missing_characters(description.tokenizer, splits.train + splits.eval)
    tokenize = ExampleTokenizer(description, config.model)
    task, rng = make_task(configs["train"]), random.Random(config.seed)
    items = task.items(splits.train + load_stand_ins(configs, splits).train)
    examples: dict[str, Iterable[Example]] = {"train": (task.example(item, rng) for item in items)}
    if splits.eval:
        examples["eval"] = make_task(configs["eval"]).eval_examples(splits.eval)
    with outputs.staging() as staged:
        (staged / "eval.jsonl").touch()
        for split, shown in examples.items():
            tally, context = _Tally(tokenize), configs[split].data.context
            files.write_jsonl(staged / f"{split}.jsonl", tally.rows(shown))
            splits.report[split] |= {"context": context} | tally.summary()
            if context in ("pseudo_gold", "retrieved"):
                records = getattr(splits, split)
                splits.report[split]["coverage"] = 100 * sum(map(covered, records)) / len(records)
        if any(record.hops for record in splits.train + splits.eval):  # For a user's retriever.
            export_queries(splits.train + splits.valid + splits.eval, staged / "queries.jsonl")
    return splits.report


class _Tally:
    """Counts and measures the examples whose rows pass through it."""

    def __init__(self, tokenize: ExampleTokenizer) -> None:
        self._tokenize = tokenize
        self._kinds = collections.Counter[str]()
        self._sizes: list[tuple[int, int, int, int]] = []

    def rows(self, examples: Iterable[Example]) -> Iterator[dict[str, Any]]:
        examples = iter(examples)
        while chunk := list(itertools.islice(examples, CHUNK)):
            self._sizes += [
                (len(e.source), e.target_length, e.split_inputs, e.cut_targets)
                for e in self._tokenize(chunk)
            ]
            for example in chunk:
                lesson = head_training.as_text(example)
                for target in example.targets:
                    kind = target.term if lesson or len(example.targets) > 1 else example.kind
                    self._kinds[kind] += 1
                    # Segments are encoded apart, and shown one to a line.
                    text = "\n".join(example.segments[index].text for index in target.attends)
                    row = {"id": example.id, "kind": kind, "input": text, "target": target.text}
                    yield row | ({"prefix": target.prefix} if target.prefix else {})
                if lesson:
                    self._kinds["rank"] += 1
                    yield {
                        "id": example.id,
                        "kind": "rank",
                        "input": lesson[0],
                        "target": lesson[1],
                    }

    def summary(self) -> dict[str, Any]:
        sources, targets, split, cut = np.array(self._sizes, int).reshape(-1, 4).T
        summary = {"examples": len(self._sizes), "kinds": dict(self._kinds)}
        for name, lengths in (("input_tokens", sources), ("target_tokens", targets)):
            if len(lengths):
                summary[name] = {"mean": float(lengths.mean()), "max": int(lengths.max())}
        return summary | {"split_inputs": int(split.sum()), "cut_targets": int(cut.sum())}
