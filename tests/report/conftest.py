"""Run folders of generated predictions, scored by the real metrics. Nothing is trained."""

import csv
import random

import pytest

from mhr.commands.report import report
from mhr.config import flatten, load_config
from mhr.data import files
from mhr.metrics import qa, qg
from mhr.storage.files import write_json
from mhr.storage.run_folder import Manifest, RunFolder

AWKWARD = [
    '=cmd() </script><script>document.title="ran"</script><img src=x onerror=document.title="ran">',
    r"[1] 50% & \input{x} $a_b^c$ #1 ~ | *b* `c` --flag &amp; <!-- 北京 ñ",
]


def qa_rows(hop1, hop2, multi, count=24, prefix="q"):
    """Each of the three is a test of the row's number, that says whether the answer is right."""

    def asked(name, right):
        said = "gold" if right else AWKWARD[name.endswith("hop1")]
        own = {"id": name, "question": f"What is {name}?", "gold": [["gold", "alias"]]}
        return own | {"prediction": said, "answers": [said]}

    return [
        asked(f"{prefix}{n}", multi(n))
        | {"hops": [asked(f"{n}/hop1", hop1(n)), asked(f"{n}/hop2", hop2(n))]}
        | {"type": ("composition", "conjunction")[n % 2], "group": f"g{n // 2}"}
        | {"chain": ["gold"] * (n < 3), "covered": n < 18, "seen": n >= 4}
        for n in range(count)
    ]


def qg_rows(skill, count=12):
    """The first `skill` rows choose the gold sentences, and come near the reference."""
    context = [["A", ["a zero.", AWKWARD[0]]], ["B", ["b zero.", "b one."]]]
    rows = []
    for n in range(count):
        reference = f"which river runs through the town of number {n} ?"
        said = reference.replace("town", "city") if n < skill else "which river runs through it ?"
        chosen = [["A", 1], ["B", 0 if n < skill else 1]]
        row = {"id": f"n{n}", "type": "bridge" if n % 3 else "comparison", "answer": "x"}
        row |= {"reference": reference, "prediction": said, "oracle_prediction": reference}
        row |= {"selected": chosen, "supporting": [["A", 1], ["B", 0]], "context": context}
        row |= {"shuffled_prediction": said if n % 4 else "who ?", "shuffled_selected": chosen}
        rows.append(row)
    return rows


class Run:
    def __init__(self, path, config="qa", settings=None, valid=None):
        """`valid` is the validation score by step."""
        self.folder, self.config = RunFolder(path), load_config(config, settings)
        self.folder.write(Manifest(self.config, "id", {}, [20], None, []))
        rng = random.Random(str(settings))
        log = [{"step": s, "loss": 9 / s + rng.random(), "loss_gen": 8 / s} for s in range(1, 21)]
        for step, score in (valid or {20: 1.0}).items():
            log[step - 1]["valid_score"] = score
        files.write_jsonl(self.folder.metrics, log)

    def score(self, rows, step=20, settings=None, generated=True):
        is_qa, own = self.config.task == "qa", flatten(self.config) | (settings or {})
        scores = qa.summarize(rows) if is_qa else qg.summarize(rows, meteor=False)
        kept = {k: v for k, v in own.items() if not k.startswith(("train.", "data.train"))}
        folder = self.folder.evaluations / f"e{len(list(self.folder.evaluations.glob('*')))}"
        files.write_jsonl(folder / "predictions.jsonl", rows)
        facts = {"step": step, "generated": generated, "settings": kept}
        write_json(folder / "metrics.json", scores | facts)
        return self


class Made:
    """What the tests of this folder share."""

    awkward, qa_rows, qg_rows, Run = AWKWARD, staticmethod(qa_rows), staticmethod(qg_rows), Run

    @staticmethod
    def table(output, slug):
        with open(output / "tables" / f"{slug}.csv", newline="", encoding="utf-8") as stream:
            return list(csv.DictReader(stream))


@pytest.fixture(scope="session")
def made():
    return Made


@pytest.fixture(scope="session")
def output(tmp_path_factory):
    """The report of a QA sweep over settings and seeds, and of a NENE ablation."""
    root = tmp_path_factory.mktemp("report")
    hops = (lambda n: n < 12, lambda n: n % 4 < 3)
    for setting, seed, right in [
        ("concat", 0, 10),
        ("s_nl", 0, 6),
        ("sm_nl", 0, 18),
        ("sm_nl", 1, 12),
    ]:
        run = Run(
            root / "qa/runs" / f"{setting}{seed}", "qa", {"qa.setting": setting, "seed": seed}
        )
        run.score(qa_rows(*hops, lambda n, right=right: n < right))
        if not seed:
            run.score(qa_rows(*hops, lambda n: n < 2), step=None)
        if seed:
            run.score(
                qa_rows(*hops, lambda n: n < 3, prefix="m"), 20, {"data.eval": "/d/$mu_$.json"}
            )
    for loss, skill in [("hard", 9), ("none", 6)]:
        run = Run(root / loss, "nene:generate", {"nene.order_loss": loss, "data.context": "all"})
        for count in (0, 4):
            run.score(qg_rows(skill - count), 20, {"nene.distractors": count})
    report([str(root / name) for name in ("qa", "hard", "none")], str(root / "out"))
    return root / "out"
