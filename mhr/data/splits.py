"""The train, valid and eval records of a run, with nothing of the last two left in the first."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr.data import sources
from mhr.data.records import Record
from mhr.errors import UserError

MAX_VALID_RECORDS = 300
MAX_WEIGHT = 1_000

_log = logging.getLogger(__name__)


@dataclass
class Splits:
    """A split that was not asked for is empty.

    `report[split]` holds `records`, and counts by reason under `left_out` and `repairs`.
    `report["overlap"]` counts the eval records whose question is also in train, or in valid.
    """

    train: list[Record] = field(default_factory=list)
    valid: list[Record] = field(default_factory=list)
    eval: list[Record] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)


def load_splits(
    config: ConfigDict,
    needed: Collection[str] = ("train", "valid", "eval"),
    required: Collection[str] = sources.LABELLED,
) -> Splits:
    """The needed splits. Each is the same whichever others are needed, and whatever the seed."""
    data = config.data
    for key in ("train_limit", "eval_limit"):
        if data[key] < 0:
            raise UserError(f"data.{key} is {data[key]}; it should be a count, or 0 for all")
    notes = {
        s: {"left_out": Counter[str](), "repairs": Counter[str]()}
        for s in ("train", "valid", "eval")
    }

    def load(source: str, split: str) -> list[Record]:
        if not source:
            raise UserError(f"data.{split} names no source")
        loaded = sources.load_source(source, config, split, required)
        notes[split]["left_out"].update(reason for _, reason in loaded.left_out)
        notes[split]["repairs"].update(loaded.repairs)
        return _not_empty(loaded.records, f"data.{split} ({source})", notes[split]["left_out"])

    def without_seeds(records: list[Record], held: Iterable[Record], split: str) -> list[Record]:
        seeds = {record.seed for record in held if record.seed}
        kept = [record for record in records if record.seed not in seeds]
        notes["train"]["left_out"] += Counter({f"seed is in {split}": len(records) - len(kept)})
        return kept

    train: list[Record] = []
    valid = load(data.valid, "valid") if data.valid and set(needed) != {"eval"} else []
    reads_train = "train" in needed or ("valid" in needed and not data.valid)
    mixture = [(load(s, "train"), w) for s, w in parse_mixture(data.train)] if reads_train else []
    # Training needs the eval records too, in order to leave their seeds out.
    held_out = load(data.eval, "eval") if "eval" in needed or (reads_train and data.eval) else []

    if reads_train:
        # One file named as both train and eval is a test of fitting: it is reported, not emptied.
        parts = [
            records if records == held_out else without_seeds(records, held_out, "eval")
            for records, _ in mixture
        ]
        if data.valid:
            parts = [without_seeds(records, valid, "valid") for records in parts]
        else:
            pool = [record for records in parts for record in records]
            groups = _valid_groups(pool, data.valid_fraction, data.train_limit)
            valid = [record for record in pool if record.group in groups]
            parts = [[r for r in records if r.group not in groups] for records in parts]
        for records, (_, weight) in zip(parts, mixture, strict=True):
            train += _resample(records, math.ceil(len(records) * weight - 1e-9))
        if not train and valid and not data.valid:
            raise UserError(
                f"data.train ({data.train}) has too few questions to spare one for validation. "
                "Add more, or set data.valid"
            )
        _not_empty(train, f"data.train ({data.train})", notes["train"]["left_out"])
        train = _resample(train, min(len(train), data.train_limit or len(train)))

    found = {"train": train, "valid": valid}
    if "eval" in needed:
        found["eval"] = _of_types(held_out, data.types)[: data.eval_limit or None]
    report: dict[str, Any] = {
        split: {"records": len(found[split]), **{k: dict(v) for k, v in notes[split].items()}}
        for split in needed
    }
    for split in needed:
        for reason, count in (notes[split]["left_out"] + notes[split]["repairs"]).items():
            _log.info("data.%s: %s (%d)", split, reason, count)
    if "eval" in needed:
        report["overlap"] = {s: _overlap(found[s], found["eval"], s) for s in needed if s != "eval"}
    return Splits(**{split: found[split] for split in needed}, report=report)


def parse_mixture(mixture: str) -> list[tuple[str, float]]:
    """Parses "a.json,b.json*2". A path that exists stays whole, whatever it contains."""
    pieces, parsed = mixture.split(","), []
    while pieces:
        # The longest run of pieces that names a file, or else one piece.
        runs = [_weighted(",".join(pieces[:n])) for n in range(1, len(pieces) + 1)]
        length = max((n for n, (s, _) in enumerate(runs, 1) if n > 1 and _exists(s)), default=1)
        parsed.append(runs[length - 1])
        del pieces[:length]
    for source, weight in parsed:
        if not 0 < weight <= MAX_WEIGHT:
            raise UserError(
                f"data.train: {source} has the weight {weight:g}; "
                f"it should be above 0 and at most {MAX_WEIGHT:,}"
            )
    return parsed


def _weighted(part: str) -> tuple[str, float]:
    source, star, weight = part.rpartition("*")
    if star and not _exists(part):
        try:
            return source.strip(), float(weight)
        except ValueError:
            pass  # Not a weight, so part of a name.
    return part.strip(), 1.0


def _exists(path: str) -> bool:
    try:
        return epath.Path(path).exists()
    except OSError:  # Such as a name too long to be a file's.
        return False


def _not_empty(records: list[Record], what: str, left_out: Counter[str]) -> list[Record]:
    if not records:
        why = f"; left out: {dict(left_out)}" if left_out else ""
        raise UserError(f"{what} is empty: it has no usable records{why}")
    return records


def _valid_groups(records: Sequence[Record], fraction: float, limit: int) -> set[str]:
    """Whole groups, in the order of their hashes, until they hold the fraction of the records."""
    if not 0 < fraction < 1:
        raise UserError(f"data.valid_fraction is {fraction}; it should be between 0 and 1")
    # The world's single facts all stay in training: a closed book has no other way to learn them.
    sizes = Counter(r.group for r in records if not (r.generated and r.single_hop))
    sizes = sizes or Counter(r.group for r in records)
    wanted = min(fraction * min(sizes.total(), limit or math.inf), MAX_VALID_RECORDS)
    groups: set[str] = set()
    for group in sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if groups and (wanted <= 0 or len(groups) == len(sizes) - 1):
            break
        groups.add(group)
        wanted -= sizes[group]
    return groups


def _resample(records: Sequence[Record], count: int) -> list[Record]:
    """So many records, spread evenly: some are skipped, or each is repeated."""
    return [records[i * len(records) // count] for i in range(count)]


def _of_types(records: list[Record], types: str) -> list[Record]:
    wanted = {name.strip() for name in types.split(",")} - {""}
    present = {record.type for record in records} - {""}
    if unknown := wanted - present:
        raise UserError(
            f"data.types: data.eval has no question of type {', '.join(sorted(unknown))}; "
            f"its types are: {', '.join(sorted(present)) or 'none'}"
        )
    return [record for record in records if not wanted or record.type in wanted]


def _overlap(seen: Iterable[Record], held_out: Sequence[Record], split: str) -> int:
    """How many eval questions are also in `seen`, apart from case, spacing and punctuation."""

    def key(record: Record) -> str:
        return "".join(filter(str.isalnum, record.question.casefold()))

    questions = set(map(key, seen))
    count = sum(key(record) in questions for record in held_out)
    if count:
        _log.warning(
            "overlap: %d of the %d eval questions are also in %s", count, len(held_out), split
        )
    return count
