import contextlib
import json
import random

import pyoxigraph
import pytest

from mhr.data import sparql

HEAD = """#MANUAL SPARQL
PREFIX ns: <http://rdf.freebase.com/ns/>
SELECT DISTINCT ?x
WHERE {
FILTER (?x != %s)
FILTER (!isLiteral(?x) OR lang(?x) = '' OR langMatches(lang(?x), 'en'))
"""
COMPOSITION = (
    HEAD % "?c"
    + """?c ns:geo.river.source ?k .
?k ns:geo.source.name "Mount #1 }"@en .
?c ns:geo.river.country ?x . # Niger
}"""
)
SEED = HEAD % "ns:m.0river" + "ns:m.0river ns:geo.river.country ?x ."
CONJUNCTION = SEED + "?x ns:geo.country.coast ns:m.0sea .\n}"
SUPERLATIVE = SEED + "\n?x ns:geo.country.code ?num .\n}\nORDER BY DESC(xsd:integer(?num)) LIMIT 1"
COMPARATIVE = (
    SEED
    + """\n?x ns:geo.country.census ?c .\n?c ns:geo.census.year ?num .
FILTER (xsd:integer(?num) < 2000) . \n}"""
)
UNION = (
    HEAD % "ns:m.0river"
    + """{ ns:m.0river ns:geo.river.country ?x . ?x ns:geo.country.coast ns:m.0sea . }
UNION { ns:m.0brook ns:geo.river.country ?x . }?x ns:geo.country.coast ns:m.0sea . }"""
)
GRAPH = """@prefix : <http://rdf.freebase.com/ns/> .
:m.0river :geo_river_source :m.0spring ; :geo_river_country :m.0mali, :m.0benin, :m.0niger .
:m.0brook :geo_river_country :m.0chad .
:m.0spring :geo_source_name "Mount #1 }"@en .
:m.0benin :geo_country_coast :m.0sea ; :geo_country_code "229" ; :geo_country_census :m.0b .
:m.0peru :geo_country_coast :m.0sea ; :geo_country_code "999" ; :geo_country_census :m.0m .
:m.0mali :geo_country_code "223" ; :geo_country_census :m.0m .
:m.0b :geo_census_year "2013" . :m.0m :geo_census_year "1998" .""".replace("_", ".")
COUNTRIES = {"m.0mali", "m.0benin", "m.0niger"}


def run(query):
    store = pyoxigraph.Store()
    store.load(GRAPH, pyoxigraph.RdfFormat.TURTLE)
    return {row["x"].value.removeprefix(sparql.FREEBASE) for row in store.query(query)}


def parses(query):
    try:
        pyoxigraph.Store().query(query)
    except SyntaxError:
        return False
    except RuntimeError as error:  # Raised after parsing, for Virtuoso's xsd:datetime.
        assert "custom function" in str(error)
    return True


def test_an_engine_answers_each_hop_of_a_composition():
    split = sparql.split_composition(COMPOSITION, "m.0river")
    assert [run(query) for query in split] == [{"m.0river"}, COUNTRIES, COUNTRIES]
    assert "source" not in split.second
    assert "m.0river" not in split.first + split.whole
    assert "Niger" not in "".join(split)


@pytest.mark.parametrize(
    ("query", "candidates", "answer"),
    [
        (CONJUNCTION, COUNTRIES, "m.0benin"),
        (SUPERLATIVE, COUNTRIES, "m.0benin"),
        (COMPARATIVE, COUNTRIES, "m.0mali"),
        (UNION, COUNTRIES | {"m.0chad"}, "m.0benin"),
    ],
    ids=["conjunction", "superlative", "comparative", "pasted into a union"],
)
def test_an_engine_answers_each_hop_of_a_condition(query, candidates, answer):
    split = sparql.split_condition(query, sorted(candidates))
    assert [run(query) for query in split] == [candidates, {answer}, {answer}]
    assert "river" not in split.second


def test_names_replace_ids_but_not_text():
    query = SEED + '?x ns:geo.country.motto "ns:m.0mali  OR #"^^xsd:string .}'
    split = sparql.split_condition(query, ["m.0mali", "m.0benin", 'a "value"'])
    assert parses(split.second)
    assert sparql.entity_ids(split.second) == ["m.0mali", "m.0benin"]
    assert sparql.with_names(split.second, {"m.0mali": r"Mali \1"}) == (
        r'SELECT ?x WHERE { FILTER (?x IN (Mali \1, m.0benin, "a \"value\"")) '
        '?x geo.country.motto "ns:m.0mali  OR #" . }'
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("", "not a SELECT"),
        (CONJUNCTION[:-1], "'}' is missing"),
        (CONJUNCTION + ")", "closes nothing"),
        (SEED + '?x ns:a.b.c "open . }', "not closed"),
        (SEED + "?x fb:a.b.c ?y . }", "fb: is not declared"),
        (SEED + "}", "does not end with a condition"),
    ],
)
def test_malformed_queries_say_why(query, message):
    with pytest.raises(sparql.MalformedQuery, match=message):
        sparql.split_condition(query, ["m.0mali"])


def test_fuzzing_gives_valid_queries_or_clear_errors():
    rng = random.Random(0)
    junk = [*"{}().;,\"'#<>\\\n\0é:", "?x", "?c", "?k", "?num", "^^", "PREFIX", "UNION", "FILTER"]
    outcomes = {"valid": 0, "refused": 0}
    for _ in range(3000):
        pieces = rng.choice([COMPOSITION, CONJUNCTION, SUPERLATIVE, COMPARATIVE, UNION]).split(" ")
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(pieces))
            pieces[at : at + rng.randint(0, 2)] = rng.sample(junk + pieces, rng.randint(0, 2))
        query = " ".join(pieces)
        for split, given in [
            (sparql.split_composition, "m.0a"),
            (sparql.split_condition, ["m.0a"]),
        ]:
            try:
                result = split(query, given)
            except sparql.MalformedQuery:
                outcomes["refused"] += 1
                continue
            assert all(sparql.with_names(part, {"m.0a": "A"}) for part in result)
            if parses(result.whole):
                outcomes["valid"] += 1
                assert parses(result.first) and parses(result.second), query
    assert min(outcomes.values()) > 100


def test_conditions_come_off_every_webqsp_seed(real_data):
    """The official training set has seeds that the real CWQ records here lack."""
    seeds = json.loads((real_data / "cwq/WebQSP.test.json").read_bytes())["Questions"]
    good = 0
    for seed in seeds:
        before, brace, after = seed["Parses"][0]["Sparql"].rpartition("}")
        query = f"{before}?x ns:added.by.test ?c .\n?c ns:added.as.well ns:m.01 .\n{brace}{after}"
        with contextlib.suppress(sparql.MalformedQuery):
            first, second, _ = sparql.split_condition(query, ["m.02"])
            assert "added" not in first and second.count("<") == 4
            good += parses(first) and parses(second)
    assert good / len(seeds) > 0.995
