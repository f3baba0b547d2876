"""The forms in which predictions come to `mhr score`, and HotpotQA's, in which they may leave."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mhr.data import fields, files, paths, tables
from mhr.data.fields import Row
from mhr.errors import UserError
from mhr.metrics.answers import join_answers
from mhr.storage.files import write_json
from mhr.storage.paths import PathLike

Facts = list[tuple[str, int]]
"""Sentences as HotpotQA names them: pairs of a title and an index."""

_IDS = ("id", "_id")
_TEXTS = ("prediction", "prediction_text")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Prediction:
    """A question or a line of answers, and perhaps the sentences that were selected for it."""

    text: str
    selected: Facts | None = None
    paragraphs: list[int] | None = None  # For each selected sentence, its paragraph's index,
    sentences: list[str] | None = None  # and its text.


def text_lines(source: PathLike, encoding: str) -> list[str] | None:
    """A text file's lines, or None if the source holds rows, which are never scored as prose."""
    shards = paths.shards(source) if paths.is_path(os.fspath(source)) else []
    if len(shards) != 1 or paths.file_format(shards[0]) in paths.FORMATS:
        return None
    lines = [line.strip() for line in files.read_lines(shards[0], encoding)]
    return None if _JSON.match("\n".join(lines)) or _is_table(shards[0], encoding) else lines


def read_predictions(path: PathLike, task: str, encoding: str) -> dict[str, Prediction]:
    """Predictions by their ids, from rows, from `{id: answer}` or from HotpotQA's official form."""
    in_table = any(_is_table(shard, encoding) for shard in paths.shards(path))
    parse = fields.text if task == "qg" else _answer_cell if in_table else _answer_line
    predictions: dict[str, Prediction] = {}
    for position, values in files.read_rows(path, encoding, _TEXTS):
        rows: Iterable[Row]
        if in_table or {key.strip().lower() for key in values} & {*_IDS, *_TEXTS}:
            rows = [Row(f"{path}, {position}", values)]
        else:
            rows = _keyed_rows(values, path, position)
        for row in rows:
            name = row.get(row.pick(*_IDS), fields.name)
            if not name or row.pick(*_TEXTS) not in row:
                raise UserError(
                    f"{row.where}: needs 'id' and 'prediction', but has {list(row)!s:.200}"
                )
            if name in predictions:
                raise row.error("id", f"{name!r} is repeated")
            predictions[name] = _prediction(row, parse)
    if any(prediction.selected is not None for prediction in predictions.values()):
        # To select nothing is to be wrong, not to go unscored.
        return {name: replace(p, selected=p.selected or []) for name, p in predictions.items()}
    return predictions


def write_submission(path: PathLike, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes the rows of `mhr predict --task=qa` in HotpotQA's official form."""
    answers, facts = {}, {}
    for row in rows:
        answers[row["id"]], facts[row["id"]] = row["prediction"], row.get("selected", [])
    write_json(path, {"answer": answers, "sp": facts})


def parse_facts(value: Any) -> Facts:
    """A list of [title, sentence index], in any of the shapes of HotpotQA's supporting facts."""
    pairs = (fields.parts(item, ("title",), ("sent_id",)) for item in fields.items(value))
    return [(fields.text(title), fields.index(index)) for title, index in pairs]


def _is_table(path: PathLike, encoding: str) -> bool:
    """By its name, or by a header with tabs, which is how Excel saves a sheet as .txt."""
    if paths.file_format(path) in paths.FORMATS:
        return files.is_table(path)
    cells = next(files.stream_lines(path, encoding), "").lower().split("\t")
    return len(cells) > 1 and not set(map(str.strip, cells)).isdisjoint(tables.HEADER_NAMES)


def _keyed_rows(values: Mapping[str, Any], path: PathLike, position: str) -> Iterator[Row]:
    """The rows in `{id: answer}`, or in `{"answer": {id: answer}, "sp": {id: facts}}`."""
    answers, selections = values, values.get("sp") or {}
    if isinstance(values.get("answer"), dict):
        answers = values["answer"]
    elif "answer" in values or "question" in values:  # One row, not answers by their ids.
        yield Row(f"{path}, {position}", values)
        return
    if not isinstance(selections, dict):
        raise UserError(f"{path}: 'sp' should map each id to its [title, sentence index] pairs")
    for name in dict.fromkeys(itertools.chain(answers, selections)):
        if name not in answers:
            raise UserError(f"{path}: the id {name!r} is under 'sp', but has no answer")
        selected = {"selected": selections[name]} if name in selections else {}
        yield Row(f"{path}, id {name!r}", {"id": name, "prediction": answers[name]} | selected)


def _prediction(row: Row, parse: Callable[[Any], str]) -> Prediction:
    text = row.get(row.pick(*_TEXTS), parse)
    if "selected" not in row:
        return Prediction(text)
    selected = row.get("selected", parse_facts)

    def for_each_selected(name: str, parse_item: Callable[[Any], Any]) -> list[Any] | None:
        items = row.get(name, lambda value: list(map(parse_item, fields.items(value))))
        if items and len(items) != len(selected):
            raise row.error(name, f"has {len(items)} items, but 'selected' has {len(selected)}")
        return items or None

    paragraphs = for_each_selected("selected_paragraphs", fields.index)
    return Prediction(text, selected, paragraphs, for_each_selected("sentences", fields.text))


def _answer_line(value: Any) -> str:
    return join_answers(map(fields.text, value)) if isinstance(value, list) else fields.text(value)


def _answer_cell(cell: str) -> str:
    """A table's cell may spell a list. A model may write anything, so what is not one is text."""
    with contextlib.suppress(fields.Malformed):
        return _answer_line(fields.nested(cell))
    return fields.text(cell)
