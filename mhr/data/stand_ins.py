"""Records that programs write, to train on in place of real multi-hop questions."""

from dataclasses import dataclass, fields, replace
from typing import Any

from mhr.data.records import Record


@dataclass(frozen=True, slots=True)
class StandIn(Record):
    """Of the kind "verbalized", "swapped" or "synthesized".

    A swapped one is asked only in SPARQL: its questions are keywords, for retrieval.
    """

    kind: str = ""


def stand_in(kind: str, record: Record, **changes: Any) -> StandIn:
    values = {field.name: getattr(record, field.name) for field in fields(Record)}
    return replace(StandIn(**values), **changes, kind=kind, generated=True)
