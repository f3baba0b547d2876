"""QA with `qa.evidence`: from training to answers with their sentences, and the submission file."""

import json
import logging
from dataclasses import replace

import pytest

from mhr.commands.eval import eval_run
from mhr.commands.export import export
from mhr.commands.predict import predict
from mhr.commands.prepare import prepare
from mhr.commands.score import score
from mhr.commands.train import train
from mhr.config import load_config
from mhr.data.contexts import apply_context
from mhr.data.files import write_jsonl
from mhr.data.records import Answer, Hop, Paragraph, Record
from mhr.errors import UserError
from mhr.main import main
from mhr.tasks import qa
from mhr.tasks.head.selection import Selection
from tests.exports.programs import approximately, import_standalone, mhr_rows
from tests.kit import read_jsonl

CHAIN = {
    "tides.md": "Tides is a novel. Its author is Ilse Varn.",
    "people/Ilse_Varn.txt": "A list of her ships.\n\nIlse Varn built ships. She left Pell.",
    "novels.txt": "A novel is long.\n\nAn author writes a novel.",
}
QUESTION = "Where was the author of the novel Tides born?"


@pytest.fixture(scope="module")
def data(world, tmp_path_factory):
    """Eight generated records in HotpotQA's shape, each with two paragraphs that do not matter."""
    rows = [
        {
            "_id": record.id,
            "question": record.question,
            "answer": record.answers[0].text,
            "context": [
                [p.title, p.sentences] for p in (*record.paragraphs, *other.paragraphs[:2])
            ],
            "supporting_facts": [[record.paragraphs[p].title, s] for p, s in record.supporting],
        }
        for record, other in zip(
            [r for r in world if len(r.paragraphs) == 2][:8], world[::-1], strict=False
        )
    ]
    file = tmp_path_factory.mktemp("evidence") / "records.json"
    file.write_text(json.dumps(rows))
    return file


@pytest.fixture(scope="module")
def keys(tiny, data):
    keys = {f"data.{split}": str(data) for split in ("train", "valid", "eval")}
    keys |= {"model.name": tiny["t5"], "model.dropout": 0.0, "model.dtype": "float32"}
    keys |= {"train.steps": 120, "train.batch_size": 4, "train.learning_rate": 5e-3}
    return keys | {"train.eval_every": 120, "decode.max_new_tokens": 8}


@pytest.fixture(scope="module")
def memorized(keys, data):
    """A run that has learnt the records' evidence by heart, and its result."""
    run = data.parent / "run"
    return run, train(load_config("qa:evidence", keys), run)


def test_the_head_learns_the_evidence(memorized):
    run, result = memorized
    log = read_jsonl(run / "metrics.jsonl")
    assert log[-1]["loss_rank"] < 0.1 * log[0]["loss_rank"]
    assert (result["sp_em"], result["sp_f1"]) == (100, 100)
    assert (result["joint_em"], "given" in result) == (result["em"], False)


def test_the_submission_file_scores_as_the_evaluation_did(memorized, data, tmp_path):
    (run, result), file = memorized, tmp_path / "submission.json"
    command = ["predict", "--task=qa", f"--model={run}", f"--input={data}", f"--output={file}"]
    assert main([*command, "--format=hotpotqa", "--dtype=float32"]) == 0
    submitted = json.loads(file.read_text())
    assert list(submitted) == ["answer", "sp"]
    for row in json.loads(data.read_text()):
        assert sorted(submitted["sp"][row["_id"]]) == sorted(row["supporting_facts"])
    scores, names = score("qa", file, data), ("em", "f1", "sp_em", "sp_f1", "joint_em", "joint_f1")
    assert [scores[name] for name in names] == pytest.approx([result[name] for name in names])
    with pytest.raises(UserError, match="hotpotqa with --task=qa"):
        predict("qg", run, data, tmp_path / "other.json", format="hotpotqa")


def test_the_export_gives_the_same_rows_without_mhr(memorized, data, tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="an export's program needs PyTorch")
    export(memorized[0], folder := tmp_path / "export")
    records = [*json.loads(data.read_text()), {"question": "With no context?"}]
    standalone = import_standalone(folder, monkeypatch)
    rows = standalone.answer_questions(standalone.ExportedModel(folder), records)
    assert rows == approximately(mhr_rows("qa", folder, records, tmp_path))
    assert len({row["score"] for row in rows}) > 4
    assert all(row["sources"] == [title for title, _ in row["selected"]] for row in rows)
    assert rows[-1]["selected"] == []


@pytest.fixture
def articles(tmp_path):
    for name, text in CHAIN.items():
        (file := tmp_path / "articles" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    folders = {"retrieval.corpus": tmp_path / "articles", "retrieval.index": tmp_path / "index"}
    return {key: str(path) for key, path in folders.items()} | {"retrieval.passages": 1}


def test_answers_from_a_folder_name_the_file_and_line_of_each_sentence(
    memorized, articles, tmp_path
):
    (row,) = mhr_rows("qa", memorized[0], [{"question": QUESTION}], tmp_path, articles)
    assert row["sentences"]
    for sentence, source in zip(row["sentences"], row["sources"], strict=True):
        name, _, line = source.partition(", line ")
        assert sentence in CHAIN[name].split("\n")[int(line) - 1]


@pytest.mark.parametrize(("hops", "found"), [(1, []), (2, ["people/Ilse_Varn.txt, line 3"])])
def test_the_second_hop_finds_what_only_the_first_hops_evidence_names(
    articles, monkeypatch, hops, found
):
    config = load_config("qa:evidence", articles | {"retrieval.hops": hops})
    monkeypatch.setattr(qa, "select_for", lambda asked, _: [Selection({(0, 1): 1.0}, 1.0)])
    monkeypatch.setattr(qa.Answerer, "predict", lambda self, records, model: records)
    records = apply_context([Record("q", QUESTION)], "retrieved", config)
    (record,) = qa.QA(config).predict(records, None)
    assert [p.source for p in record.paragraphs] == ["tides.md, line 1", *found]


def test_passages_beside_documents_are_searched_alone_and_keep_their_lines(
    articles, tmp_path, caplog
):
    write_jsonl(tmp_path / "articles/wiki.jsonl", [{"text": "Rain."}, {"text": "Tides. A novel."}])
    with caplog.at_level(logging.WARNING):
        (record,) = apply_context(
            [Record("q", QUESTION)], "retrieved", load_config("qa:evidence", articles)
        )
    assert [(p.sentences, p.source) for p in record.paragraphs] == [
        (("Tides.", "A novel."), "wiki.jsonl, line 2")
    ]
    assert "its 3 documents" in caplog.text


def test_a_hop_learns_its_own_evidence_and_is_answered_from_it():
    paragraphs = tuple(Paragraph(title, (f"{title} one.", f"{title} two.")) for title in "CAB")
    hops = (
        Hop(("First?",), (Answer("x"),), evidence=(2,)),
        Hop((0, "?"), (Answer("y"),), evidence=(0,)),
    )
    record = Record("r", "Whole?", (Answer("y"),), paragraphs, ((0, 1), (2, 0)), hops)
    for context in ("all", "paragraphs"):
        task = qa.QA(load_config("qa:evidence", {"data.context": context}))
        examples = list(map(task.example, task.items([record])))
        assert [qa.head_training.as_text(e)[1] for e in examples] == [
            "C two.\nB one.",
            "B one.",
            "C two.",
        ]
        assert [e.segments[e.targets[0].attends[0]].text for e in examples[:2]] == [
            "question: Whole? context: B: B one. B two. C: C one. C two.",
            "question: First? context: B: B one. B two.",
        ]
    with pytest.raises(UserError, match="learns from supporting facts"):
        task.items([replace(record, supporting=())])


def test_prepare_shows_what_the_head_learns(keys, data, tmp_path):
    prepare(load_config("qa:evidence", keys), tmp_path / "out")
    answering, ranking = read_jsonl(tmp_path / "out/eval.jsonl")[:2]
    first = json.loads(data.read_text())[0]
    assert (answering["target"], ranking["kind"]) == (first["answer"], "rank")
    assert len(ranking["input"].split("\n")) == 4
    assert len(ranking["target"].split("\n")) == len(first["supporting_facts"])


def test_a_model_without_a_head_never_selects_at_random(tiny, keys, data, tmp_path):
    with pytest.raises(UserError, match="has no sentence head"):
        predict("qa", tiny["t5"], data, tmp_path / "out.jsonl", overrides={"qa.evidence": True})
    config = load_config("nene", keys | {"data.eval_limit": 2})
    assert eval_run(config)["settings"]["nene.ranker"] == "generate"
