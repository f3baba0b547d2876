"""A seeded knowledge graph, with one short passage about each entity that has facts."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mhr.data.records import Paragraph
from mhr.data.world.relations import RELATIONS

if TYPE_CHECKING:
    import pyoxigraph

Value = str | int
"""An entity's name, or a year."""
Facts = dict[str, dict[str, tuple[Value, ...]]]
"""`facts[subject][relation]` are the objects. A subject's n-th relation is its n-th sentence."""

NAMESPACE = "urn:world:"
PREFIXES = {"ns": NAMESPACE}
"""The prefix that the world's queries use without declaring it."""

REGION_SIZE = 19
_SYLLABLES = [consonant + vowel for consonant in "bdklmnprstv" for vowel in "aeiou"]
_ENDINGS = ("dor", "vik", "mar", "len", "ron", "tel", "wick", "berg")


@dataclass(frozen=True)
class World:
    facts: Facts
    passages: dict[str, Paragraph]  # By subject.
    regions: tuple[tuple[str, ...], ...]  # Their subjects. No fact links two regions.

    def triples(self) -> Iterator[tuple[str, str, Value]]:
        for subject, relations in self.facts.items():
            for relation, values in relations.items():
                yield from ((subject, relation, value) for value in values)

    @functools.cached_property
    def region_of(self) -> dict[str, tuple[str, ...]]:
        return {subject: region for region in self.regions for subject in region}

    def quads(self) -> Iterator["pyoxigraph.Quad"]:
        import pyoxigraph as ox

        def node(name: str) -> ox.NamedNode:
            return ox.NamedNode(NAMESPACE + name)

        for s, r, o in self.triples():
            yield ox.Quad(node(s), node(r), node(o) if isinstance(o, str) else ox.Literal(o))

    @functools.cached_property
    def store(self) -> "pyoxigraph.Store":
        """The graph in a SPARQL engine."""
        import pyoxigraph as ox

        store = ox.Store()
        store.extend(self.quads())
        return store

    def run(self, sparql: str) -> list[str]:
        """The names or years that a SELECT query returns."""
        solutions = self.store.query(sparql, prefixes=PREFIXES)
        return [row[0].value.removeprefix(NAMESPACE) for row in solutions]  # type: ignore


@functools.lru_cache(maxsize=1)
def build_world(seed: int, entities: int) -> World:
    """A world of so many entities, rounded up to whole regions."""
    rng = random.Random(f"world {seed}")
    names = _names(rng, entities)
    regions = [_region(rng, names) for _ in range(math.ceil(entities / REGION_SIZE))]
    facts = {subject: known for region in regions for subject, known in region.items()}
    passages = {
        subject: Paragraph(
            subject,
            tuple(
                rng.choice(RELATIONS[relation].statements).format(subject, _listed(values))
                for relation, values in known.items()
            ),
        )
        for subject, known in facts.items()
    }
    return World(facts, passages, tuple(map(tuple, regions)))


def _names(rng: random.Random, count: int) -> Iterator[str]:
    """Distinct names, long enough that most draws are new."""
    length = max(2, math.ceil(math.log(4 * count / len(_ENDINGS), len(_SYLLABLES))))
    used = set()
    while True:
        name = "".join([*rng.choices(_SYLLABLES, k=length), rng.choice(_ENDINGS)]).title()
        if name not in used:
            used.add(name)
            yield name


def _region(rng: random.Random, names: Iterator[str]) -> Facts:
    """A country with its cities, rivers and languages, two companies, and a publisher."""
    country, large, small, publisher = itertools.islice(names, 4)
    cities, rivers, languages, people, books = (
        tuple(itertools.islice(names, count)) for count in (3, 2, 2, 5, 3)
    )
    facts: Facts = {
        country: {"contains": cities, "speaks": languages[: rng.randint(1, 2)]},
        large: {"employs": people[:3], "based_in": (rng.choice(cities),)},
        small: {"employs": people[3:], "based_in": (rng.choice(cities),)},
        publisher: {"publishes": books, "based_in": (rng.choice(cities),)},
    }
    for members, link, targets, dated, years in (
        (cities, "lies_on", rivers, "founding_year", range(1700, 1900, 2)),
        (people, "born_in", cities, "birth_year", range(1900, 1960, 2)),
        (books, "written_by", people, "release_year", range(1980, 2020, 2)),
    ):
        # Years differ by two or more, so no superlative ties and a threshold fits between any two.
        offset = rng.randint(0, 1)
        for member, year in zip(members, rng.sample(years, len(members)), strict=True):
            facts[member] = {link: (rng.choice(targets),), dated: (year + offset,)}
    # A sentence's place in its passage says nothing about its relation.
    return {s: dict(rng.sample(list(known.items()), len(known))) for s, known in facts.items()}


def _listed(values: tuple[Value, ...]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} and {last}" if others else last
