"""`mhr prepare`: writes the examples as the model will see them, and measures them."""

import collections
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from mhr.commands.inputs import configured_splits, load_inputs
from mhr.commands.outputs import check_output
from mhr.commands.stand_ins import load_stand_ins
from mhr.data import files
from mhr.data.contexts import covered
from mhr.data.retrieval import export_queries
from mhr.data.splits import parse_mixture
from mhr.evaluation.engine import make_tokenizing
from mhr.tasks.catalog import make_task
from mhr.tasks.examples import Example
from mhr.tasks.tokenizing import Tokenizing
from mhr.training.saved import open_model

CHUNK = 1024


def prepare(config: ConfigDict, output: epath.PathLike) -> dict[str, Any]:
    """Writes train.jsonl and eval.jsonl, one line for each target, from one draw of shuffles."""
    folder = epath.Path(output)
    mixture = parse_mixture(config.qa.synthesized, "qa.synthesized")
    inputs = [config.data.train, config.data.eval, *(source for source, _ in mixture)]
    for split in ("train", "eval"):
        check_output(folder / f"{split}.jsonl", inputs=inputs)
    splits, configs = load_inputs(config, configured_splits(config))
    tokenizing = make_tokenizing(config, open_model(config.model.name).description)
    task, rng = make_task(configs["train"]), random.Random(config.seed)
    items = task.items(splits.train + load_stand_ins(configs, splits).train)
    examples: dict[str, Iterable[Example]] = {"train": (task.example(item, rng) for item in items)}
    if splits.eval:
        examples["eval"] = make_task(configs["eval"]).eval_examples(splits.eval)
    else:
        files.write_jsonl(folder / "eval.jsonl", [])
    for split, own in examples.items():
        tally, context = _Tally(tokenizing), configs[split].data.context
        files.write_jsonl(folder / f"{split}.jsonl", tally.rows(own))
        splits.report[split] |= {"context": context} | tally.summary()
        if context in ("pseudo_gold", "retrieved"):
            records = getattr(splits, split)
            splits.report[split]["coverage"] = 100 * sum(map(covered, records)) / len(records)
    if any(record.hops for record in splits.train + splits.eval):  # For a retriever of your own.
        export_queries(splits.train + splits.valid + splits.eval, folder / "queries.jsonl")
    return splits.report


class _Tally:
    def __init__(self, tokenizing: Tokenizing) -> None:
        self._tokenizing = tokenizing
        self._kinds = collections.Counter[str]()
        self._sizes: list[tuple[int, int, int, int]] = []

    def rows(self, examples: Iterable[Example]) -> Iterator[dict[str, Any]]:
        examples = iter(examples)
        while chunk := list(itertools.islice(examples, CHUNK)):
            self._sizes += [
                (e.source_length, e.target_length, e.split_inputs, e.cut_targets)
                for e in self._tokenizing.examples(chunk)
            ]
            for example in chunk:
                for target in example.targets:
                    kind = example.kind if len(example.targets) == 1 else target.term
                    self._kinds[kind] += 1
                    # Segments are encoded apart, and shown one to a line.
                    text = "\n".join(example.segments[index].text for index in target.attends)
                    row = {"id": example.id, "kind": kind, "input": text, "target": target.text}
                    yield row | ({"prefix": target.prefix} if target.prefix else {})

    def summary(self) -> dict[str, Any]:
        sources, targets, split, cut = np.array(self._sizes, int).reshape(-1, 4).T
        summary = {"examples": len(self._sizes), "kinds": dict(self._kinds)}
        for name, lengths in (("input_tokens", sources), ("target_tokens", targets)):
            if len(lengths):
                summary[name] = {"mean": float(lengths.mean()), "max": int(lengths.max())}
        return summary | {"split_inputs": int(split.sum()), "cut_targets": int(cut.sum())}
