"""`mhr synthesize`: multi-hop questions from paragraphs with no labels. The same call resumes."""

import functools
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mhr import runtime
from mhr.commands.outputs import check_output
from mhr.commands.parts import Parts
from mhr.commands.predict import PROMPTING, Predictor
from mhr.config import flatten
from mhr.data import files
from mhr.data.synthesis.candidates import Candidates
from mhr.data.synthesis.documents import Documents, Excluded
from mhr.errors import UserError
from mhr.evaluation.grid import parse_shard
from mhr.models.pretrained import Pretrained
from mhr.tasks.synthesis import FILTERS, UNWRITTEN, without_repeats, write_questions
from mhr.tasks.task import Row

READER = "google/flan-t5-small"
CHUNK = 1024

_FOR_THE_READER = ("qa.", "mesh.", "model.dtype", "decode.batch_size")
_ANSWER_TOKENS = 32

_log = logging.getLogger(__name__)


def synthesize(
    model: epath.PathLike,
    input: epath.PathLike,
    output: epath.PathLike,
    reader: epath.PathLike = READER,
    rejected: epath.PathLike | None = None,
    exclude: Sequence[epath.PathLike] = (),
    limit: int = 0,
    chunk: int = CHUNK,
    shard: str = "0/1",
    step: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Does this shard's chunks. The job that finds them all done writes the output."""
    mine, shards = parse_shard(shard)
    check_output(output, inputs=[input, *exclude])
    if rejected:
        check_output(rejected, inputs=[input, *exclude, output])
    asker, answerer = _open_models(model, reader, step, dict(overrides or {}))
    config = asker.config

    excluded = Excluded(exclude, config)
    documents = Documents(input, config, excluded)
    candidates = Candidates(documents, config.seed, limit)
    found = {"paragraphs": len(documents), "links": len(candidates.links)}
    found["candidates"] = len(candidates)
    _log.info(", ".join(f"{count} {name}" for name, count in found.items()))
    if not len(candidates):
        raise UserError(
            f"{input} gives nothing to ask about: its {len(documents)} paragraphs have "
            f"{len(candidates.links)} links. One must mention the title of another, which holds "
            "a name, a date or a number"
        )

    inputs = {"--input or --exclude": documents.fingerprint, "candidates": candidates.fingerprint}
    inputs |= _identity("--model", asker) | _identity("--reader", answerer)
    count = math.ceil(len(candidates) / chunk)
    parts = Parts(output, count, inputs | {"--limit": limit, "--chunk": chunk})
    for number in [n for n in runtime.on_leader(parts.missing) if n % shards == mine]:
        numbers = range(len(candidates))[number * chunk : (number + 1) * chunk]
        written = write_questions([candidates[n] for n in numbers], asker, answerer)
        rows = [
            row | {"sources": candidates.origins(n)}
            for n, own in zip(numbers, written, strict=True)
            for row in own
        ]
        runtime.on_leader(functools.partial(parts.write, number, rows))
        passed = sum("rejected" not in row for row in rows)
        _log.info("chunk %d of %d: %d of %d questions pass", number + 1, count, passed, len(rows))

    result = found | {"left_out": dict(documents.left_out)}
    if missing := runtime.on_leader(parts.missing):
        _log.info("other shards have chunks to do; the last to end writes %s", output)
        return result | {"chunks_left": len(missing)}
    return result | runtime.on_leader(lambda: _join(parts, excluded, output, rejected))


def _open_models(
    model: epath.PathLike, reader: epath.PathLike, step: str | int, overrides: dict[str, Any]
) -> tuple[Predictor, Predictor]:
    asker = Predictor("qg", model, step, overrides)
    if asker.trained_task == "qa":
        raise UserError(f"--model={model} answers questions; give a run of --config=nene")
    shared = {key: value for key, value in overrides.items() if key.startswith(_FOR_THE_READER)}
    answerer = Predictor("qa", reader, "best", shared | {"decode.max_new_tokens": _ANSWER_TOKENS})
    if answerer.trained_task == "nene":
        raise UserError(f"--reader={reader} writes questions; give a model that answers them")
    return asker, answerer


def _identity(flag: str, predictor: Predictor) -> dict[str, Any]:
    """The weights, and the keys that change what they write."""
    saved = predictor.saved
    # Each machine has its own copy of a hub model, in a folder that is named for the commit.
    if isinstance(saved, Pretrained) and saved.folder.parent.name == "snapshots":
        weights = saved.folder.name
    else:
        weights = saved.identity
    return {flag: weights} | {
        f"{key} of {flag}": value
        for key, value in flatten(predictor.config).items()
        if key.startswith((*PROMPTING, "seed", "model.dtype")) and key != "decode.batch_size"
    }


def _join(
    parts: Parts, excluded: Excluded, output: epath.PathLike, rejected: epath.PathLike | None
) -> dict[str, Any]:
    """Repeats are found here, in the chunks' order, so no split into jobs can change them."""
    counts = Counter[str]()

    def kept() -> Iterator[Row]:
        for row in without_repeats(parts, excluded.records):
            counts[row.get("rejected", "")] += 1
            if "rejected" not in row:
                yield row

    files.write_jsonl(output, kept())
    if rejected:
        rows = without_repeats(parts, excluded.records)
        files.write_jsonl(
            rejected, (r for r in rows if r.get("rejected", "empty") not in UNWRITTEN)
        )
    if not counts[""]:
        _log.warning("no question passed the filters; --rejected=FILE shows those that failed")
    removed = {name: counts[name] for name in FILTERS}
    result = {"questions": counts.total(), "removed": removed, "count": counts[""]}
    return result | {"output": os.fspath(output)}
