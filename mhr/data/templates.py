"""A record's two-hop query as a template, whose entities, relations and values can be replaced.

It is read as the model sees it, so a term is a whole IRI, a prefixed name, or as in
ComplexWebQuestions a bare name that may hold spaces.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from mhr.data.records import Record

_QUERY = re.compile(
    r"(?P<head>[^{}]*SELECT (?:DISTINCT )?(?P<answer>\?\w+) WHERE) \{(?P<body>[^{}]*?)"
    r"(?: FILTER ?\((?P<compared>\?\w+|xsd:\w+ ?\(\?\w+\)) (?P<sign>[<>]=?) (?P<bound>[^()]+)\))?"
    r"(?: \.)? \}(?P<order> ORDER BY (?P<key>[\w:?() ]+) LIMIT 1)?"
)
_TRIPLE = re.compile(r"(\?\w+) (\S+) (\?\w+|[^?]+)|([^?]+) (\S+) (\?\w+)")
_VARIABLE = re.compile(r"\?\w+")


class Triple(NamedTuple):
    subject: str
    relation: str
    object: str


@dataclass(frozen=True, slots=True)
class Template:
    head: str
    answer: str  # A variable, as is the bridge. They are one where the second hop is a condition.
    bridge: str
    first: tuple[Triple, ...]
    second: tuple[Triple, ...]
    value: str  # The variable that is compared or sorted by, if any.
    comparison: str  # Such as "?n <", which `bound` follows.
    bound: str
    order: str

    def query(self, triples: list[Triple], *filters: str, order: str = "") -> str:
        body = " . ".join(map(" ".join, triples)) + "".join(f" FILTER ({f})" for f in filters)
        return f"{self.head} {{ {body} }}{order}"


def is_variable(term: str) -> bool:
    return term.startswith("?")


def read_template(record: Record) -> Template | None:
    """None unless the query is triples with at most one comparison or superlative, and the first
    hop is some of those triples."""
    if len(record.hops) != 2:
        return None
    whole, hop = (_QUERY.fullmatch(q or "") for q in (record.sparql, record.hops[0].sparql))
    if not (whole and hop) or hop["sign"] or hop["order"]:
        return None
    triples, wanted = _triples(whole["body"]), _triples(hop["body"])
    values = set(_VARIABLE.findall(f"{whole['compared']} {whole['key']}"))
    for bridge in dict.fromkeys(_VARIABLE.findall(whole["body"])):
        first = tuple(renamed(triple, hop["answer"], bridge) for triple in wanted)
        second = tuple(triple for triple in triples if triple not in first)
        before, after = ({t for triple in part for t in triple[::2]} for part in (first, second))
        if (
            set(first) < set(triples)
            and set(filter(is_variable, before & after)) == {bridge}
            and not all(map(is_variable, before))
            and {whole["answer"], *values} <= after
            and len(values) < 2
        ):
            return Template(
                *(whole["head"], whole["answer"], bridge, first, second),
                value="".join(values),
                comparison=f"{whole['compared']} {whole['sign']}" if whole["sign"] else "",
                bound=whole["bound"] or "",
                order=whole["order"] or "",
            )
    return None


def renamed(triple: Triple, old: str, new: str) -> Triple:
    return Triple(*(new if term == old else term for term in triple))


def _triples(body: str) -> list[Triple]:
    """Empty if any clause is something else."""
    matches = [_TRIPLE.fullmatch(c.strip()) for c in body.removesuffix(" .").split(" . ")]
    triples = [Triple(*filter(None, match.groups())) for match in matches if match]
    return triples if len(triples) == len(matches) and "FILTER" not in body else []
