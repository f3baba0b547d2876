"""mhr beside Seq2SeqTrainer, `generate` and CTranslate2. docs/speed.md has the method.

Every measurement is a fresh process, and the sides alternate. Results are appended to
OUTPUT/results.jsonl, so a benchmark that was stopped goes on where it was.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mhr.commands.inputs import load_inputs
from mhr.config import load_config
from mhr.data.files import read_rows, write_jsonl
from mhr.models.untrained import SIZES, write_untrained
from mhr.tasks.catalog import make_task


class Row(NamedTuple):
    context: str
    target: float  # mhr's rate over the fastest peer's.
    batch_size: int  # On a CPU. An accelerator's is 8 times as large.
    batches: int
    beams: int = 0  # 0 for training.
    distractors: int = -1


ROWS = {
    "train_closed_book": Row("none", 2, 16, 12),
    "train_sentences": Row("sentences", 2, 16, 6),
    "train_paragraphs": Row("paragraphs", 2, 16, 3),
    "train_all": Row("all", 4, 2, 3),
    "nene_all": Row("all", 10, 4, 4),
    "nene_100": Row("all", 0, 4, 1, distractors=98),  # No peer can hold it: compare with the above.
    "greedy_short": Row("sentences", 2, 32, 8, beams=1),
    "beams_short": Row("sentences", 2, 32, 4, beams=4),
    "greedy_long": Row("all", 2, 4, 4, beams=1),
    "beams_long": Row("all", 2, 4, 4, beams=4),
    "sweep": Row("sentences", 3, 32, 8, beams=1),
}
SETUP = ("data", "model", "dtype", "epochs", "scale", "distractors", "accelerator")
CHECKPOINTS = 5
PAPERS_LOSSES = {"nene.ranker": "generate", "nene.documents": True, "nene.order_loss": "hard"}
TRIFLE = {
    "question": "Who?",
    "answer": "I",
    "context": [["A", ["I."]]],
    "supporting_facts": [["A", 0]],
}
PEER_ENVIRONMENT = {  # The allocator settings that mhr makes for itself.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
    ":glibc.malloc.hugetlb=1"
}


def choose_records(flags, row, size):
    """Whole batches from evenly spaced places in the dataset's order of length."""
    usual = 44 if flags.data == "world" and flags.distractors < 0 else flags.distractors
    distractors = usual if row.distractors < 0 else row.distractors
    keys = {"data.eval": flags.data, "data.context": row.context, "world.eval": 4000}
    keys |= {"world.entities": 20_000, "nene.distractors": distractors}
    records = load_inputs(load_config("qa", keys), ["eval"])[0].eval
    records.sort(key=lambda r: len(r.question) + sum(len(p.text) for p in r.paragraphs))
    batches = min(row.batches * flags.scale, len(records) // size)
    starts = [(2 * n + 1) * len(records) // (2 * batches) - size // 2 for n in range(batches)]
    return [record for start in starts for record in records[start : start + size]]


def for_qa(record):
    """A question is the longer target, so a record with context gets its question as one."""
    question, answer = record.question, record.answers[0].text
    if record.paragraphs:
        question, answer = f"Write a question whose answer is {answer}.", question
    context = [{"title": p.title, "text": p.text} for p in record.paragraphs]
    return {"question": question, "answer": answer, "context": context}


def for_nene(record):
    return {
        "question": record.question,
        "answer": record.answers[0].text,
        "context": [[p.title, p.sentences] for p in record.paragraphs],
        "supporting_facts": [[record.paragraphs[p].title, s] for p, s in record.supporting],
    }


def as_flags(config, keys):
    return [f"--config={config}", *(f"--config.{key}={value}" for key, value in keys.items())]


def write_examples(config, keys, path):
    """For the peers, the texts that mhr would make: the first input and target, then the rest."""
    splits, configs = load_inputs(load_config(config, keys), ["train"])
    task, rng = make_task(configs["train"]), random.Random(0)
    examples = [task.example(item, rng) for item in task.items(splits.train)]
    rows = [
        {"input": e.segments[0].text, "target": e.targets[0].text}
        | {"more_inputs": [segment.text for segment in e.segments[1:]]}
        | {"more_targets": [target.text for target in e.targets[1:]]}
        for e in examples
    ]
    write_jsonl(path, rows)
    return str(path)


def sides(flags, name, folder):
    """Each side's name, function and job."""
    row, config = ROWS[name], "nene" if name.startswith("nene") else "qa"
    size = row.batch_size * (8 if flags.accelerator else 1)
    records = list(map(for_qa if config == "qa" else for_nene, choose_records(flags, row, size)))
    write_jsonl(folder / "records.jsonl", records)
    write_jsonl(folder / "valid.jsonl", [TRIFLE])
    steps = len(records) // size
    keys = {"data.train": str(folder / "records.jsonl"), "data.valid": str(folder / "valid.jsonl")}
    keys |= {"data.eval": "", "data.context": "none" if row.context == "none" else "all"}
    keys |= {"model.name": flags.model, "train.batch_size": size, "train.epochs": flags.epochs}
    keys |= {"train.log_every": steps, "train.eval_every": 10**9, "checkpoint.every": 0}
    keys |= {"decode.max_new_tokens": 2, "model.dtype": flags.dtype}
    default, keys = keys, keys | PAPERS_LOSSES
    joint = keys | {"nene.encoder": "joint"}
    job = {"model": flags.model, "batch_size": size, "steps": steps, "epochs": flags.epochs}
    job["dtype"] = flags.dtype
    job["examples"] = write_examples(config, joint, folder / "examples.jsonl")
    if row.beams:
        job |= {"beams": row.beams, "max_new_tokens": 48}
        yield from sweep_sides(job, keys, folder) if name == "sweep" else decode_sides(job, folder)
        return

    job |= {"accumulate": 1, "compile": False}
    accumulating = job | {"accumulate": 4 if flags.accelerator else size}
    yield "mhr", "mhr_train", job | {"flags": as_flags(config, keys)}
    if config == "nene":  # It has no triplet and no D, so it is not held against the peer.
        yield "mhr, head", "mhr_train", job | {"flags": as_flags(config, default)}
    if name == "nene_all":
        yield "mhr, joint", "mhr_train", job | {"flags": as_flags(config, joint)}
        yield "NENE in PyTorch, accumulating", "trainer", accumulating
    elif config == "qa":
        yield "Seq2SeqTrainer", "trainer", job
        if row.context == "all" or flags.accelerator:  # A whole batch may not fit.
            yield "Seq2SeqTrainer, accumulating", "trainer", accumulating
        if flags.compile:
            yield "Seq2SeqTrainer, compiled", "trainer", job | {"compile": True}


def decode_sides(job, folder):
    yield "mhr", "mhr_decode", job
    yield "mhr int8", "mhr_decode", job | {"dtype": "int8"}
    yield "generate", "generate", job
    if importlib.util.find_spec("ctranslate2"):
        job = job | {"converted": str(folder.parent / "converted")}
        if not os.path.exists(job["converted"]):
            measure("convert", job, folder)
        for dtype in ("float32", "int8"):
            yield f"CTranslate2 {dtype}", "ctranslate", job | {"dtype": dtype, "parallel": True}


def sweep_sides(job, keys, folder):
    """The checkpoints are of the first steps of a run, and the peer gets them as exports."""
    job = job | {"run": str(folder / "run")}
    job["exports"] = [str(folder / f"export{step}") for step in range(1, CHECKPOINTS + 1)]
    short = {"train.steps": CHECKPOINTS, "train.batch_size": 2, "train.learning_rate": 1e-5}
    short |= {"checkpoint.every": 1, "checkpoint.keep": 0}
    measure("mhr_checkpoints", job | {"flags": as_flags("qa", keys | short)}, folder)
    yield "mhr", "mhr_sweep", job | {"records": keys["data.train"]}
    yield "generate, reloading", "generate_each", job


def measure(function, job, folder):
    shutil.rmtree(folder / "work", ignore_errors=True)
    (folder / "job.json").write_text(json.dumps(job | {"workdir": str(folder / "work")}))
    command = [sys.executable, Path(__file__).with_name("sides.py"), function, folder / "job.json"]
    env = os.environ | ({} if function.startswith("mhr") else PEER_ENVIRONMENT)
    began = time.perf_counter()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        return {"error": (folder / "log").read_text()[-600:]}
    result = json.loads((folder / "job.result").read_text())
    seconds = time.perf_counter() - began - result.pop("repeat_seconds", 0)
    if "count" in result:  # The whole process is what counts.
        result["rate"] = result.pop("count") / seconds
    return result | {"seconds": seconds, "gb": usage.ru_maxrss / 1e6}


def table(results):
    """Markdown lines, and each row's ratio."""
    lines = [
        "| Work | Side | Examples/s (range) | Process s | Peak host GB | Check |",
        "|---" * 6 + "|",
    ]
    ratios = {}
    for name in dict.fromkeys(result["row"] for result in results):
        own = [result for result in results if result["row"] == name and "error" not in result]
        rates = {}
        for side in dict.fromkeys(result["side"] for result in own):
            runs = [result for result in own if result["side"] == side]
            each = [run["rate"] for run in runs]
            rates[side], last = statistics.median(each), runs[-1]
            if "texts" in last:
                same = statistics.mean(map(str.__eq__, last["texts"], own[0]["texts"]))
                check = f"{same:.0%} of texts as {own[0]['side']}'s"
            else:
                check = f"loss {last['loss']:.2f}"
            rate = f"{rates[side]:.3g} ({min(each):.3g} to {max(each):.3g})"
            seconds = ", ".join(f"{run['seconds']:.0f}" for run in runs)
            peak = max(run["gb"] for run in runs)
            lines.append(f"| {name} | {side} | {rate} | {seconds} | {peak:.1f} | {check} |")
        peers = [rate for side, rate in rates.items() if not side.startswith("mhr")]
        if "mhr" in rates and peers:
            ratios[name] = rates["mhr"] / max(peers)
            lines.append(
                f"| {name} | **ratio** | **{ratios[name]:.1f}**, target {ROWS[name].target} | | | |"
            )
    return lines, ratios


def chart(ratios, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 1 + 0.4 * len(ratios)), layout="constrained").subplots()
    axes.bar_label(axes.barh(list(ratios), ratios.values()), fmt="%.1f")
    axes.scatter([ROWS[name].target for name in ratios], list(ratios), 200, "black", marker="|")
    axes.set_xlabel("mhr's rate over the fastest peer's (marks are targets)")
    axes.invert_yaxis()
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="world", help="a dataset file with supporting facts")
    parser.add_argument("--model", default="google/flan-t5-small", help="or untrained:t5-large")
    parser.add_argument(
        "--dtype", default="bfloat16", choices=["bfloat16", "float32"], help="of mhr and PyTorch"
    )
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--sides", default="", help="only those whose names match this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2, help="the last one is timed")
    parser.add_argument("--scale", type=int, default=1, help="so many times the batches")
    parser.add_argument("--distractors", type=int, default=-1, help="3 fit BART's 1,024 tokens")
    parser.add_argument("--accelerator", action="store_true", help="8 times the batch size")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    parser.add_argument("--output", type=Path, default=Path("runs/speed"))
    flags = parser.parse_args()

    log = flags.output / "results.jsonl"
    results = [row for _, row in read_rows(log)] if log.exists() else []
    setup = {key: getattr(flags, key) for key in SETUP}
    if any(result["setup"] != setup for result in results):
        parser.error(f"{log} is from another setup; give another --output")
    with tempfile.TemporaryDirectory() as scratch:
        if flags.model.startswith("untrained:"):
            flags.model = untrained(flags, Path(scratch, "model"))
        for name in flags.rows:
            (folder := Path(scratch, name)).mkdir()
            jobs = [job for job in sides(flags, name, folder) if re.search(flags.sides, job[0])]
            for repeat in range(flags.repeats):
                for side, function, job in jobs:
                    key = {"row": name, "side": side, "repeat": repeat, "setup": setup}
                    if not any(key.items() <= r.items() and "error" not in r for r in results):
                        results.append(key | measure(function, job, folder))
                        shown = {
                            k: v for k, v in results[-1].items() if k not in ("texts", "setup")
                        }
                        print(shown, file=sys.stderr, flush=True)
                        write_jsonl(log, results)
    lines, ratios = table(results)
    (flags.output / "table.md").write_text("\n".join(lines) + "\n")
    chart(ratios, flags.output / "chart.svg")
    print("\n".join(lines))


def untrained(flags, folder):
    records = choose_records(flags, Row("paragraphs", 0, 0, 10**6), 1)
    texts = (
        json.dumps(for_qa(record)).replace('"', " ") + " question context" for record in records
    )
    return write_apart(folder, flags.model.removeprefix("untrained:"), texts)


def write_apart(folder, size, texts):
    """In another process, as Linux counts this one's peak memory in that of each later child."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(write_untrained, (folder, SIZES[size], list(texts)))
    return str(folder)


if __name__ == "__main__":
    main()
