"""An RDF graph that can be both walked and queried."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pyoxigraph as ox
from etils import epath

from mhr.data.sparql import XSD, is_id
from mhr.errors import UserError

Term = Any
"""One of pyoxigraph's nodes or literals."""

_LABEL = ox.NamedNode("http://www.w3.org/2000/01/rdf-schema#label")


class Graph:
    """Everything is kept in the order of the quads, which the engine's own order is not."""

    def __init__(self, quads: Iterable[ox.Quad]) -> None:
        self.edges: dict[Term, list[tuple[Term, Term]]] = defaultdict(list)  # By relation.
        self.objects: dict[Term, dict[Term, list[Term]]] = defaultdict(dict)  # Then by relation.
        self.subjects: dict[Term, dict[Term, list[Term]]] = defaultdict(dict)
        self._places: dict[Term, int] = {}
        self._labels: dict[Term, ox.Literal] = {}
        self._store = ox.Store()
        for subject, relation, value, _ in quads:
            if relation != _LABEL:
                self._add(subject, relation, value)
            elif isinstance(subject, ox.NamedNode) and isinstance(value, ox.Literal):
                labels = self._labels.get(subject, value), value
                self._labels[subject] = min(labels, key=_is_foreign)
        self.relations = list(self.edges)

    def _add(self, subject: Term, relation: Term, value: Term) -> None:
        self._store.add(ox.Quad(subject, relation, value))
        self.edges[relation].append((subject, value))
        self.objects[subject].setdefault(relation, []).append(value)
        self.subjects[value].setdefault(relation, []).append(subject)
        for term in subject, value:
            self._places.setdefault(term, len(self._places))

    def name(self, term: Term) -> str:
        """A literal's text, a node's label, or its IRI's end. Empty if that is a Freebase id."""
        term = self._labels.get(term, term)
        if isinstance(term, ox.Literal):
            return " ".join(term.value.split())
        end = iri_end(term.value) if isinstance(term, ox.NamedNode) else ""
        return "" if is_id(end) else end

    def select(self, query: str) -> list[tuple[Term, ...]]:
        solutions: Any = self._store.query(query, prefixes={"xsd": XSD})
        return list(map(tuple, solutions))

    def place(self, term: Term) -> tuple[int, str]:
        """A key that sorts terms by their first mention. The engine may respell a number."""
        return self._places.get(term, -1), str(term)


def read_graph(path: str) -> Graph:
    file = epath.Path(path).expanduser()
    if not (format := ox.RdfFormat.from_extension(file.suffix.removeprefix("."))):
        raise UserError(
            f"qa.graph: {path} should end in .ttl, .nt, .nq, .trig, .n3, .rdf or .jsonld"
        )
    try:
        with file.open("rb") as stream:
            return Graph(ox.parse(stream, format))
    except (OSError, SyntaxError) as error:
        raise UserError(f"qa.graph: cannot read {path} as {format.name}: {error}") from None


def iri_end(iri: str) -> str:
    """What follows the last "/", "#" or ":", of an IRI or a prefixed name."""
    return re.split("[/#:]", iri.strip("<>"))[-1]


def _is_foreign(label: ox.Literal) -> bool:
    return (label.language or "en").partition("-")[0] != "en"
