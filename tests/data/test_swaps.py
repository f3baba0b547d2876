import re
from dataclasses import replace

import pytest

from mhr.commands.inputs import load_inputs
from mhr.commands.stand_ins import load_stand_ins
from mhr.config import load_config
from mhr.data.contexts import covered
from mhr.data.graph import read_graph
from mhr.data.records import Answer, Hop, Record
from mhr.data.sources import load_records
from mhr.data.swaps import swap
from mhr.data.templates import read_template
from mhr.data.world import build_world
from mhr.errors import UserError

WORLD = {"world.entities": 400, "world.train": 150, "world.eval": 60, "qa.setting": "sparql_swap"}

TURTLE = """
@prefix : <http://rdf.freebase.com/ns/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:m.1 rdfs:label "Noreg"@nn, "Norway"@en ; :country.anthem [ :anthem.song :m.2 ] ;
     :country.capital :Oslo .
:m.2 rdfs:label "Ja, vi elsker" .
:m.3 rdfs:label "Peru" ; :country.anthem [ :anthem.song :m.4 ] ; :country.capital :m.5 .
:m.4 rdfs:label "Somos libres" . :m.5 rdfs:label "Lima \\"the grey\\"" .
:m.6 rdfs:label "Chad" ; :country.anthem [ :anthem.song :m.7 ] ; :country.capital :m.8 .
:m.7 rdfs:label "La Tchadienne" .
"""


def asking(song):
    first = f"?c country.anthem ?k . ?k anthem.song {song} ."
    hop = Hop(("Whose?",), (Answer("A"),), f"SELECT ?x WHERE {{ {first.replace('?c', '?x')} }}")
    whole = f"SELECT ?x WHERE {{ {first} ?c country.capital ?x . }}"
    return Record(song, "Which?", hop.answers, hops=(hop, hop), sparql=whole)


def swapped(**overrides):
    config = load_config("qa", WORLD | {k.replace("_", ".", 1): v for k, v in overrides.items()})
    splits, configs = load_inputs(config, ("train", "valid", "eval"))
    return splits, load_stand_ins(configs, splits).train


def texts(answers):
    return {answer.text for answer in answers}


def by_hand(facts, query):
    """A world query's answers, from the facts and without an engine."""
    subject, first, second, rest = re.search(
        r"ns:(\w+) ns:(\w+) \?. \. \?. ns:(\w+) (.*)", query
    ).groups()
    value = {bridge: facts[bridge][second] for bridge in facts[subject][first]}
    if rest.startswith("?x"):
        return {str(v) for values in value.values() for v in values}
    if "ORDER" in rest:
        return {(min if "ASC" in rest else max)(value, key=value.get)}
    if compared := re.search(r"([<>]) (\d+)", rest):
        sign = 1 if compared[1] == ">" else -1
        return {b for b, (year,) in value.items() if sign * (year - int(compared[2])) > 0}
    return {bridge for bridge, values in value.items() if rest.split()[0][3:] in values}


@pytest.mark.parametrize("context", ["none", "paragraphs", "all"])
def test_swaps_on_the_world_are_right_new_and_apart_from_held_out_queries(context):
    splits, swaps = swapped(data_context=context, data_eval_limit=3)
    world = build_world(0, 400)
    assert len(swaps) > 150
    assert len({record.type for record in swaps}) == 4
    for record in swaps:
        assert texts(record.answers) == by_hand(world.facts, record.sparql)
        assert all(set(world.run(hop.sparql)) == texts(hop.answers) for hop in record.hops)
        assert covered(record) == (context != "none")
    queries = {record.sparql for record in swaps}
    assert len(queries) == len(swaps)
    assert not queries & {record.sparql for record in splits.train}

    config = load_config("qa", WORLD | {"data.context": context})
    evaluated = load_records("world", config, "eval")  # All of it, whatever the limit.
    held_out = {part.sparql for r in evaluated + splits.valid for part in (r, *r.hops)}
    assert not held_out & {part.sparql for r in swaps for part in (r, *r.hops)}
    titles = {p.title for record in swaps for p in record.paragraphs}
    assert not titles & {p.title for record in evaluated for p in record.paragraphs}


def test_swaps_follow_the_seed_and_change_relations():
    splits, swaps = swapped(data_train_limit=8, qa_swaps=10)
    assert swaps == swapped(data_train_limit=8, qa_swaps=10)[1]
    assert swaps != swapped(data_train_limit=8, qa_swaps=10, seed=1)[1]
    paths = [
        {tuple(re.findall(r"ns:([a-z_]+)", r.sparql)) for r in x} for x in (splits.train, swaps)
    ]
    assert paths[1] - paths[0]


def test_a_users_graph_with_labels_and_bare_names(tmp_path):
    (file := tmp_path / "g.ttl").write_text(TURTLE)
    graph, train = read_graph(str(file)), [asking("God Save the King")]

    def capitals(held_out):
        swaps, _ = swap(train, held_out, graph, 9, 0)
        return {
            (s.record.hops[1].sparql, *texts(s.record.answers))
            for s in swaps
            if s.relations == ("country.anthem", "anthem.song", "country.capital")
        }

    norway = ("SELECT ?x WHERE { Norway country.capital ?x }", "Oslo")
    peru = ("SELECT ?x WHERE { Peru country.capital ?x }", 'Lima "the grey"')
    assert capitals([]) == {norway, peru}  # Chad's capital has no name.
    odd = "SELECT ?x WHERE { {?x country.anthem [anthem.song Somos libres]} UNION {} }"
    assert capitals([asking("Somos libres")]) == {norway}
    assert capitals([replace(asking("x"), hops=(), sparql=odd)]) == {norway}


@pytest.mark.parametrize(("key", "best"), [("xsd:integer", {"b"}), ("xsd:datetime", set())])
def test_a_superlative_is_dropped_for_a_tie_or_an_unknown_function(tmp_path, key, best):
    sizes = '<u:a> <u:n> "9" . <u:b> <u:n> "10" . <u:c> <u:n> "10" .'
    (file := tmp_path / "g.ttl").write_text(
        f"<u:s> <u:has> <u:a>, <u:b> . <u:tie> <u:has> <u:b>, <u:c> . {sizes}"
    )
    hop = Hop(("Which?",), (), "SELECT ?x WHERE { <u:z> <u:has> ?x }")
    whole = f"{hop.sparql[:-1]}. ?x <u:n> ?n }} ORDER BY DESC({key}(?n)) LIMIT 1"
    swaps, _ = swap([Record("r", hops=(hop, hop), sparql=whole)], [], read_graph(str(file)), 9, 0)
    assert [(s.record.sparql, texts(s.record.answers)) for s in swaps] == [
        (whole.replace("u:z", "u:s"), {answer}) for answer in best
    ]


def test_a_corpus_gives_swaps_their_passages(tmp_path):
    world = build_world(0, 400)
    (graph := tmp_path / "g.nt").write_text("".join(f"{quad} .\n" for quad in world.quads()))
    rows = [f"{n}\t{p.text}\t{p.title}\n" for n, p in enumerate(world.passages.values())]
    (corpus := tmp_path / "c.tsv").write_text("id\ttext\ttitle\n" + "".join(rows))
    keys = {"qa_graph": str(graph), "data_train_limit": 20, "retrieval_index": str(tmp_path / "i")}
    _, swaps = swapped(data_context="pseudo_gold", retrieval_corpus=str(corpus), **keys)
    assert all(len(record.paragraphs) == 4 and covered(record) for record in swaps)
    with pytest.raises(UserError, match="no passages"):
        swapped(data_context="paragraphs", **keys)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.csv", "", "should end in"),
        ("g.ttl", "<a> b", "cannot read"),
        ("g.ttl", None, "cannot read"),
        ("g.ttl", "", "graph lacks"),
        ("g.ttl", TURTLE, "graph lacks"),
    ],
)
def test_a_graph_of_no_use_is_refused(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        swapped(data_context="none", qa_graph=str(tmp_path / name))


def test_most_of_cwqs_queries_are_templates(real_data):
    records = load_records(real_data / "cwq/dev.json", load_config("qa"), "eval")
    usable = [record for record in records if read_template(record)]
    assert len(usable) > len(records) / 2
    assert len({record.type for record in usable}) == 4
