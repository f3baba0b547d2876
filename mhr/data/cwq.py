"""Reads ComplexWebQuestions (CWQ), and splits each question in two as Jiang et al. (2022) do.

CWQ grew each question from a seed question of WebQuestionsSP (WebQSP), and keeps the program's
wording as `machine_question`. What that adds to the seed is the other hop.
"""

import csv
import functools
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mhr.data import fields, files, sparql
from mhr.data.records import Answer, Hop, Record
from mhr.errors import UserError

TYPES = ("composition", "conjunction", "superlative", "comparative")

_FIELDS = (
    "ID",
    "question",
    "machine_question",
    "compositionality_type",
    "sparql",
    "webqsp_ID",
    "webqsp_question",
)
_WEBQSP_FOLDERS = (".", "data", "WebQSP/data")  # The last two are where its archive unpacks.
# A word keeps its inner hyphens, stops and apostrophes, but a possessive is a word of its own.
_WORD = re.compile(r"'s\b|\w+(?:(?:[-.]|'(?!s\b))\w+)*|\S")
_RELATION = re.compile(r"ns:(\w+\.\w+\.[\w.]*\w)")


class _NotDecomposable(Exception):
    """A well-formed record that gives no two hops. The message says why."""


@dataclass(frozen=True, slots=True)
class _Parse:
    """One of WebQSP's readings of a seed question."""

    relations: frozenset[str]
    topic: str  # The id of the entity that the seed asks about: a composition's bridge.
    mention: str  # The seed's words for it.
    answers: tuple[str, ...]  # Ids or values.


@dataclass(frozen=True, slots=True)
class _WebQsp:
    parses: dict[str, list[_Parse]]
    names: dict[str, str]


def read_cwq(
    rows: Iterable[tuple[str, dict[str, Any]]], path: files.PathLike, config: ConfigDict
) -> tuple[list[Record], list[tuple[str, str]]]:
    """The records with their hops, and the id of each record left out, with the reason."""
    checked = [_check(row, f"{path}, {position}") for position, row in rows]
    found = _find_webqsp(config.cwq.webqsp, path)
    webqsp = _read_webqsp(tuple((f, f.stat().length, f.stat().mtime) for f in found))
    if checked and not any(row["webqsp_ID"] in webqsp.parses for row in checked):
        raise UserError(f"No seed question of {path} is in {' or '.join(map(str, found))}.")

    records, left_out = [], []
    for row in checked:
        try:
            records.append(_decompose(row, webqsp))
        except _NotDecomposable as reason:
            left_out.append((row["ID"], str(reason)))
        except sparql.MalformedQuery as reason:
            left_out.append((row["ID"], f"its SPARQL cannot be split: {reason}"))

    own = {key: a.text for row in checked for key, a in row["answers"] if key != a.text}
    names = own | webqsp.names
    if config.cwq.names:
        queries = (query for r in records for query in (r.sparql, r.hops[1].sparql) if query)
        wanted = {entity for query in queries for entity in sparql.entity_ids(query)}
        wanted.update(a.text for record in records for hop in record.hops for a in hop.answers)
        names |= _read_names(config.cwq.names, wanted - names.keys())
    return [_with_names(record, names) for record in records], left_out


def _check(values: dict[str, Any], where: str) -> dict[str, Any]:
    """The fields that are used, with mojibake mended and `answers` as (id, Answer) pairs."""
    row = fields.Row(where, values, {})
    checked = {field: row.get(field.lower(), _text) for field in _FIELDS}
    for field, text in checked.items():
        if not text:
            raise row.missing(field.lower())
    if checked["compositionality_type"] not in TYPES:
        raise row.error("compositionality_type", f"it should be one of {', '.join(TYPES)}")
    answers, bridge = row.get("answers", _answers), row.get("composition_answer", _text)
    return checked | {"answers": answers, "bridge": bridge}


def _answers(entries: Any) -> list[tuple[str, Answer]]:
    answers = []
    for entry in fields.items(entries):
        own = entry if isinstance(entry, dict) else {}
        key = _text(own.get("answer_id"))
        if not (text := _text(own.get("answer")) or key):  # A value has no name, and is its own id.
            raise fields.Malformed("an object with 'answer', 'answer_id' and 'aliases'", entry)
        aliases = filter(None, map(_text, fields.items(own.get("aliases"))))
        answers.append((key, Answer(text, tuple(aliases))))
    return answers


def _text(value: Any) -> str:
    return _mend(fields.name(value))


def _mend(text: str) -> str:
    """Undoes UTF-8 that was read as Latin-1, as in CWQ's "PequeÃ±a"."""
    if text.isascii():
        return text.strip()
    import ftfy

    return ftfy.fix_encoding(text).strip()


def _decompose(row: dict[str, Any], webqsp: _WebQsp) -> Record:
    """The record and its two hops, with ids where names will go."""
    if not webqsp.parses.get(row["webqsp_ID"]):
        raise _NotDecomposable(f"its seed question {row['webqsp_ID']} is not in WebQSP")
    if row["machine_question"] == row["webqsp_question"]:
        raise _NotDecomposable("its machine question adds nothing to its seed question")
    relations = set(_RELATION.findall(row["sparql"]))
    parse = min(webqsp.parses[row["webqsp_ID"]], key=lambda p: len(p.relations - relations))
    split = _composition if row["compositionality_type"] == "composition" else _condition
    first, second, whole = split(row, parse, webqsp.names)
    answers = _distinct(answer for _, answer in row["answers"])
    return Record(
        id=row["ID"],
        question=row["question"],
        answers=answers,
        hops=(first, replace(second, answers=answers)),
        sparql=whole,
        type=row["compositionality_type"],
        seed=row["webqsp_ID"],
    )


def _composition(
    row: dict[str, Any], parse: _Parse, names: Mapping[str, str]
) -> tuple[Hop, Hop, str]:
    """The first hop asks for the phrase that replaced an entity; the second is the seed."""
    if not parse.topic:
        raise _NotDecomposable("its seed question has no topic entity in WebQSP")
    seed = row["webqsp_question"]
    before, mention, after, phrase = _find_phrase(
        seed, row["machine_question"], row["bridge"] or parse.mention
    )
    bridge = Answer(mention, (names[parse.topic],) if parse.topic in names else ())
    queries = sparql.split_composition(row["sparql"], parse.topic)
    template = (_capital(before), 0, f"{after.rstrip('? ')}?")
    return (
        Hop((f"Return {phrase.removesuffix('.')}.",), (bridge,), queries.first),
        Hop(tuple(piece for piece in template if piece != ""), (), queries.second),
        queries.whole,
    )


def _find_phrase(seed: str, machine: str, mention: str) -> tuple[str, str, str, str]:
    """The seed before, at and after the words that were replaced, and the phrase put there."""
    old, new = list(_WORD.finditer(seed)), list(_WORD.finditer(machine))
    old_words, new_words = [word[0] for word in old], [word[0] for word in new]
    start = _shared(old_words, new_words)
    end = len(old) - _shared(old_words[::-1], new_words[::-1])
    # The phrase may begin or end with the words it replaced: "the who" to "the band that ...".
    # The mention then gives the true edges. Its spacing differs from the seed's: "d . c".
    letters = "".join(mention.lower().split())
    for i in range(min(start, len(old) - 1), max(end - len(letters), 0) - 1, -1):
        joined = ""
        for j in range(i, min(i + len(letters), len(old))):
            joined += old_words[j].lower()
            if joined == letters and j + 1 >= end:
                start, end = i, j + 1
    new_end = len(new) - (len(old) - end)
    if start >= min(end, new_end):
        raise _NotDecomposable("its machine question replaces no words of its seed question")
    left, right = old[start].start(), old[end - 1].end()
    phrase = machine[new[start].start() : new[new_end - 1].end()]
    return seed[:left], seed[left:right], seed[right:], phrase


def _shared(a: list[str], b: list[str]) -> int:
    """How many words two lists share at the start."""
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _condition(
    row: dict[str, Any], parse: _Parse, names: Mapping[str, str]
) -> tuple[Hop, Hop, str]:
    """The first hop is the seed; the second asks which of its answers meet the added condition."""
    seed, machine = row["webqsp_question"], row["machine_question"]
    if not machine.startswith(f"{seed} and "):
        raise _NotDecomposable("its machine question is not its seed question and a condition")
    if not parse.answers:
        raise _NotDecomposable("its seed question has no answers in WebQSP")
    condition = machine.removeprefix(f"{seed} and ").strip().removeprefix("the ")
    aliases = {key: answer.aliases for key, answer in row["answers"]}
    candidates = _distinct(Answer(names.get(c, c), aliases.get(c, ())) for c in parse.answers)
    queries = sparql.split_condition(row["sparql"], parse.answers)
    return (
        Hop((f"{_capital(seed).rstrip('? ')}?",), candidates, queries.first),
        Hop((f"Which one of the following {condition}: ", 0, "?"), (), queries.second),
        queries.whole,
    )


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _distinct(answers: Iterable[Answer]) -> tuple[Answer, ...]:
    """One answer per name, since a model cannot tell apart two entities that share one."""
    aliases: dict[str, tuple[str, ...]] = {}
    for answer in answers:
        aliases[answer.text] = aliases.get(answer.text, ()) + answer.aliases
    return tuple(Answer(text, tuple(dict.fromkeys(rest))) for text, rest in aliases.items())


def _with_names(record: Record, names: Mapping[str, str]) -> Record:
    def named(item: Any) -> Any:
        answers = _distinct(Answer(names.get(a.text, a.text), a.aliases) for a in item.answers)
        return replace(item, answers=answers, sparql=sparql.with_names(item.sparql, names))

    return replace(named(record), hops=tuple(map(named, record.hops)))


def _find_webqsp(setting: str, cwq_path: files.PathLike) -> list[epath.Path]:
    place = epath.Path(setting).expanduser() if setting else epath.Path(cwq_path).parent
    if place.exists() and not place.is_dir():
        return [place]
    for folder in _WEBQSP_FOLDERS:
        found = [f for s in ("train", "test") for f in (place / folder).glob(f"WebQSP.{s}.json*")]
        if found:
            return found
    raise UserError(
        f"{cwq_path} is ComplexWebQuestions, whose first hops come from WebQuestionsSP, but "
        f"{place} holds no WebQSP.train.json or WebQSP.test.json. Set cwq.webqsp to their folder."
    )


@functools.lru_cache(maxsize=1)  # Every split of a run needs it.
def _read_webqsp(versions: tuple[tuple[epath.Path, int, int], ...]) -> _WebQsp:
    webqsp = _WebQsp({}, {})
    for path, *_ in versions:
        for position, question in files.read_rows(path):
            try:
                parses = [_read_parse(parse, webqsp.names) for parse in question["Parses"]]
                webqsp.parses[question["QuestionId"]] = parses
            except (AttributeError, KeyError, TypeError) as error:
                raise UserError(
                    f"{path}, {position}: not a WebQSP question; missing or malformed: {error}."
                ) from error
    return webqsp


def _read_parse(parse: dict[str, Any], names: dict[str, str]) -> _Parse:
    """Also adds the parse's entities to `names`."""
    entities = [
        (parse["TopicEntityMid"], parse["TopicEntityName"]),
        *((c["Argument"], c["EntityName"]) for c in parse.get("Constraints") or ()),
        *((a["AnswerArgument"], a["EntityName"]) for a in parse["Answers"]),
    ]
    names.update((key, _mend(name)) for key, name in entities if name and sparql.is_id(key or ""))
    return _Parse(
        relations=frozenset(_RELATION.findall(parse["Sparql"] or "")),
        topic=parse["TopicEntityMid"] or "",
        mention=parse["PotentialTopicEntityMention"] or "",
        answers=tuple(answer["AnswerArgument"] for answer in parse["Answers"]),
    )


def _read_names(path: str, wanted: set[str]) -> dict[str, str]:
    """The wanted ids' names. The file is streamed, as it may name all of Freebase."""
    names: dict[str, str] = {}
    any_id = False
    try:
        with epath.Path(path).expanduser().open("rb") as raw:
            for line in io.TextIOWrapper(raw, encoding="utf-8-sig"):
                # A name may begin with a quote, but an id does only if every cell is quoted.
                cells = (
                    next(csv.reader([line], "excel-tab")) if line[0] == '"' else line.split("\t")
                )
                key, name, *_ = *cells, ""
                key = key.strip().lower().removeprefix("/").replace("/", ".")  # Or /m/0d05w3.
                any_id = any_id or (sparql.is_id(key) and bool(name.strip()))
                if key in wanted and name.strip():
                    names.setdefault(key, _mend(name))
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"Cannot read cwq.names as UTF-8 text: {path}: {error}") from error
    if not any_id:
        raise UserError(f"cwq.names: no line of {path} is a Freebase id, a tab and a name.")
    return names
