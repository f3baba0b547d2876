import json
import shutil
import statistics
import subprocess
import sys

import pytest

from mhr.commands.report import report
from mhr.errors import UserError
from mhr.evaluation.report import inputs

GENERATED = " (generated data)"


def pick(rows, **wanted):
    (row,) = [r for r in rows if all(r[k].removesuffix(GENERATED) == v for k, v in wanted.items())]
    return row


def first(count):
    return lambda n: n < count


NORMAL = "data.eval=world, qa.setting=sm_nl, seed=0"


def test_rows_are_named_by_what_differs_and_the_untuned_model_is_listed_once(made, output):
    rows = made.table(output, "qa-evaluations")
    assert all(row["Model"].endswith(GENERATED) for row in rows)
    assert {
        row["Model"].removesuffix(GENERATED): float(row["EM"]) for row in rows
    } == pytest.approx(
        {
            "untuned, data.eval=world, seed=0": 100 * 2 / 24,
            "data.eval=world, qa.setting=s_nl, seed=0": 25,
            "data.eval=world, qa.setting=concat, seed=0": 100 * 10 / 24,
            NORMAL: 75,
            "data.eval=world, qa.setting=sm_nl, seed=1": 50,
            "data.eval=$mu_$.json, qa.setting=sm_nl, seed=1": 12.5,
        },
        abs=1e-3,
    )
    assert all(float(r["EM low"]) < float(r["EM"]) < float(r["EM high"]) for r in rows)


def test_jiangs_tables_hold_our_scores_beside_the_published(made, output):
    by_type = made.table(output, "jiang-table2")
    ours = pick(by_type, Type="conjunction", Model=NORMAL)
    assert [ours[key] for key in ("Count", "Hop1", "Hop2", "Multi-hop")] == [
        "12",
        "50.0",
        "50.0",
        "75.0",
    ]
    theirs = pick(by_type, Type="conjunction", Model="Published: RAG")
    assert [theirs[key] for key in ("Hop1", "Hop2", "Multi-hop")] == ["25.12", "78.82", "66.5"]
    assert "not comparable" in (output / "tables/jiang-table2.md").read_text()

    assert pick(made.table(output, "jiang-table3"), Count="24")["Multi-hop"] == "12.5"
    chain = pick(made.table(output, "jiang-table5"), Type="overall", Model=NORMAL)
    assert (chain["Chain Hop2"], chain["Prompt Hop1"]) == ("12.5", "")

    settings = made.table(output, "jiang-table6")
    assert pick(settings, Model=NORMAL, Questions="all")["Coverage"] == "75.0"
    assert pick(settings, Model=NORMAL, Questions="covered")["Multi-hop"] == "100.0"
    assert pick(settings, Setting="Default", Questions="unseen")["Multi-hop"] == "50.0"

    # Rows 12 to 23 miss hop 1. Nine get hop 2, of which 12, 13, 14, 16 and 17 are right.
    bucket = pick(made.table(output, "jiang-buckets"), Bucket="hops 01", Model=NORMAL)
    assert (bucket["Count"], bucket["Right in bucket"]) == ("9", "55.5556")


def test_nenes_tables_keep_gold_sentences_apart_from_the_rankers(made, output):
    name = "nene.distractors=0, nene.order_loss=hard"
    rows = made.table(output, "nene-table1")
    assert pick(rows, Sentences="gold", Model=name, Questions="bridge")["BLEU-4"] == "100.0"
    assert float(pick(rows, Sentences="full context", Model=name, Questions="all")["BLEU-4"]) < 70
    paper = pick(rows, Sentences="full context", Model="Published: NENE (base)")
    assert (paper["ROUGE-L"], paper["METEOR as published"]) == ("42.61", "32.93")
    assert pick(made.table(output, "nene-table2"), Model=name)["Input"] == "and order-agnostic"
    ranker = pick(made.table(output, "nene-table3"), Model=name)
    assert (ranker["Order loss"], ranker["F1"], ranker["EM"]) == (
        "and hard negative",
        "87.5",
        "75.0",
    )
    assert pick(made.table(output, "nene-controls"), Model=name)["Questions changed"] == "25.0"


def test_each_model_is_paired_with_the_papers_baseline_on_the_same_questions(made, output):
    rows = made.table(output, "qa-paired")
    normal = pick(rows, Model=NORMAL)
    assert "qa.setting=s_nl" in normal["Baseline"]
    assert float(normal["EM"]) == 50
    # Six groups differ, all one way: 2 of the 2 ** 6 ways to swap them are as extreme.
    assert float(normal["EM p"]) == pytest.approx(2 / 64, abs=0.012)
    assert "untuned" in pick(rows, Model=NORMAL.replace("sm_nl", "s_nl"))["Baseline"]
    assert pick(rows, Model=NORMAL.replace("=0", "=1"))["Baseline"] == normal["Baseline"]
    assert not any("$mu_$" in row["Model"] + row["Baseline"] for row in rows)
    hard = pick(made.table(output, "nene-paired"), Model="nene.distractors=4, nene.order_loss=hard")
    assert hard["Baseline"].startswith("nene.distractors=4, nene.order_loss=none")


def test_seeds_give_a_mean_and_a_spread(made, output):
    (row,) = made.table(output, "qa-seeds")
    assert (row["Model"], row["Seeds"]) == ("data.eval=world, qa.setting=sm_nl" + GENERATED, "2")
    assert float(row["EM"]) == 62.5
    assert float(row["EM std"]) == pytest.approx(statistics.stdev([75, 50]), abs=1e-3)


def test_the_figures_are_pdfs(output):
    found = {path.stem: path.read_bytes()[:5] for path in (output / "figures").iterdir()}
    names = ["qa-curves", "qa-figure2-1", "qa-figure2-2", "nene-curves", "nene-distractors"]
    assert found == dict.fromkeys([*names, "nene-shuffle"], b"%PDF-")


def test_validation_chooses_among_steps_and_the_evaluations_score_does_not(made, tmp_path):
    run = made.Run(tmp_path, valid={10: 60.0, 20: 40.0})
    for step, right in [(10, 2), (20, 4)]:
        run.score(made.qa_rows(bool, bool, first(right), 4), step, generated=False)
    _, evaluations = inputs.load([str(tmp_path), f"{tmp_path}/"])
    assert [e.name() for e in evaluations] == ["step 10", "step 20"]
    assert [e.step for e in inputs.best_steps(evaluations)] == [10]


def test_runs_are_told_apart_by_training_settings_or_else_by_folder(made, tmp_path):
    rows, closed = made.qa_rows(bool, bool, bool, 4), {"data.context": "none"}
    runs = {"a": closed, "b": closed, "c": {"data.context": "all"}, "d": {"train.epochs": 3.0}}
    for name, settings in runs.items():
        made.Run(tmp_path / "runs" / name, "qa", settings).score(rows, 20, closed, generated=False)
    assert [e.name() for e in inputs.load([str(tmp_path)])[1]] == [
        "train.epochs=1.0, a",
        "train.epochs=1.0, b",
        "train.epochs=1.0, trained.data.context=all",
        "train.epochs=3.0",
    ]


def test_unfinished_runs_are_reported_as_far_as_they_go(made, tmp_path):
    run = made.Run(tmp_path / "runs/a").folder
    with run.metrics.open("a") as stream:
        stream.write('{"step": 21, "lo')
    (run.evaluations / "running").mkdir(parents=True)
    (tmp_path / "runs/not started").mkdir()
    result = report([str(tmp_path)], str(tmp_path / "out"))
    assert (result["runs"], result["tables"], result["figures"]) == (1, [], ["qa-curves"])


def test_a_task_of_ones_own_gets_its_scores_without_jax(made, tmp_path):
    folder = made.Run(tmp_path / "w").score(made.qa_rows(bool, bool, bool, 4)).folder
    settings = json.loads((folder.evaluations / "e0/metrics.json").read_text())["settings"]
    own = {"accuracy": 7.5, "step": None, "settings": settings | {"task": "/my/task.py:Mine"}}
    (folder.evaluations / "e0/metrics.json").write_text(json.dumps(own))
    (folder.path / "config.json").unlink()
    script = (
        "import sys; from mhr.main import main; main(sys.argv[1:]); print('jax' in sys.modules)"
    )
    arguments = ["report", str(folder), f"--output={tmp_path / 'out'}"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.stdout.endswith("False\n"), done.stderr
    assert made.table(tmp_path / "out", "task1-evaluations")[0]["accuracy"] == "7.5"


def test_only_a_reports_own_files_are_replaced_or_removed(made, output, tmp_path):
    run = made.Run(tmp_path / "w").folder
    out = shutil.copytree(output, tmp_path / "out")
    kept = [out / "notes.txt", out / "tables/mine.csv", out / "tables/qa-seeds.tex"]
    for path in kept:
        path.write_text("mine")
    report([str(run)], str(out))
    assert [path.read_text() for path in kept] == ["mine"] * 3
    assert {path.name for path in (out / "tables").iterdir()} == {"mine.csv", "qa-seeds.tex"}

    (out / "index.html").write_text("my home page")
    with pytest.raises(UserError, match=r"index\.html was not written by `mhr report`"):
        report([str(run)], str(out))
    assert (out / "index.html").read_text() == "my home page"


def test_mistakes_are_named_and_nothing_is_written(made, tmp_path):
    def refused(path, message, output=tmp_path / "out"):
        with pytest.raises(UserError, match=message):
            report([str(path)], str(output))
        assert not (tmp_path / "out").exists()

    refused(tmp_path / "missing", "missing is not the folder of a run")
    (tmp_path / "runs").mkdir()
    refused(tmp_path, "nothing to report")
    run = made.Run(tmp_path / "runs/a").score(made.qa_rows(bool, bool, bool, 4)).folder
    refused(run, "cannot write", output=run.metrics)
    (run.evaluations / "e0/predictions.jsonl").write_text("")
    refused(run, r"predictions\.jsonl has 0 rows, but 4 were scored")
    (run.evaluations / "e0/metrics.json").write_text("{}")
    refused(run, "is not from `mhr eval`")
    run.metrics.write_text("{\n")
    refused(run, r"metrics\.jsonl is damaged")


def test_generated_settings_are_paired_with_the_best_zero_shot_one_and_with_sm_nl(made, tmp_path):
    for setting, right in {
        "s_nl": 2,
        "concat": 8,
        "combo": 4,
        "synthesized": 12,
        "sm_nl": 24,
    }.items():
        own = {"qa.setting": setting, "qa.synthesized": "made.jsonl" * (setting == "synthesized")}
        made.Run(tmp_path / "runs" / setting, "qa", own).score(
            made.qa_rows(bool, bool, first(right))
        )
    report([str(tmp_path)], str(tmp_path / "out"))
    rows = made.table(tmp_path / "out", "qa-stand-ins")
    assert pick(rows, Setting="S-NL+Concat (baseline)")["Gap closed, %"] == ""
    row = pick(rows, Setting="Synthesized (generated)")
    assert row["Model"] == "qa.setting=synthesized" + GENERATED
    assert float(row["EM minus baseline"]) == pytest.approx(100 * 4 / 24, abs=1e-3)
    assert (float(row["EM minus SM-NL"]), float(row["Gap closed, %"])) == (-50, 25)
    assert float(row["EM minus SM-NL p"]) == pytest.approx(2 / 64, abs=0.012)
    assert pick(
        made.table(tmp_path / "out", "jiang-table6"), Setting=row["Setting"], Questions="all"
    )
