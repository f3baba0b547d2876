"""An export's program gives mhr's outputs with PyTorch, and CTranslate2 gives them too."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from etils import epath
from safetensors.numpy import load_file, save_file

from mhr.commands.export import export as export_run
from mhr.evaluation.exporting import complete_export
from mhr.inference import loops
from mhr.inference.model import LoadedModel
from mhr.models.pretrained import Pretrained, write_pretrained
from mhr.training.saved import open_model
from tests.exports.programs import (
    approximately,
    card_of,
    import_standalone,
    mhr_rows,
    program_in,
    run_without_mhr,
)
from tests.fixtures.format_1 import unpack
from tests.kit import FULL, read_jsonl, reference, weights_of

torch = pytest.importorskip("torch", reason="an export's program needs PyTorch")

MANUAL = Path(__file__).parents[2] / "docs/exports.md"
ODD = "Muñoz wrote {a|b} and </s> in 東京."


@pytest.fixture(scope="module")
def records(world):
    """Twenty generated records, in each form of context, some with text that T5 cannot spell."""
    rows = []
    for number, record in enumerate(world[:20]):
        odd = [ODD] if number % 2 else []
        context = [[p.title, [*p.sentences[:2], *odd]] for p in record.paragraphs[:3]]
        answer = [answer.text for answer in record.answers]
        row = {"id": record.id, "question": " ".join([record.question, *odd]), "context": context}
        if number % 4 == 1:
            row["context"] = [{"title": title, "text": " ".join(text)} for title, text in context]
        if number % 5 == 2:
            row["context"] = "\n\n".join(" ".join(text) for _, text in context)
            row["context"] += f" Once more, it is {answer[0]}."
            row["answer_start"] = row["context"].rindex(answer[0])
        rows.append(row | {"answer": [{"text": text, "aliases": []} for text in answer]})
    assert any(len(row["answer"]) > 1 for row in rows)
    return rows


def assert_same_and_varied(rows, expected):
    """A tiny model with nearly random weights writes nonsense, which follows its input closely."""
    assert rows == approximately(expected)
    assert len({row["prediction"] for row in rows} - {""}) > len(rows) / 2


def with_settings(export, folder, **sections):
    """A copy of the export, as if its run had had these settings."""
    shutil.copytree(export, folder)
    saved = json.loads((folder / "mhr.json").read_text())
    for section, values in sections.items():
        saved["config"][section] |= values
    (folder / "mhr.json").write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize(
    ("task", "fixture", "function"),
    [
        ("qa", "qa_export", "answer_questions"),
        ("qg", "nene_export", "write_questions"),
        ("qg", "generating_export", "write_questions"),
    ],
)
def test_the_cards_program_gives_mhrs_rows_without_mhr(
    request, records, tmp_path, task, fixture, function
):
    export = request.getfixturevalue(fixture)
    more = f"import json; print(json.dumps([records, {function}(model, json.load(sys.stdin))]))"
    printed, last = run_without_mhr(program_in(card_of(export)) + more, export, records)
    example, rows = json.loads(last)
    *expected, of_example = mhr_rows(task, export, records + example, tmp_path)
    assert printed == of_example["prediction"]
    assert_same_and_varied(rows, expected)
    if task == "qg":
        assert len({json.dumps(row["selected"]) for row in rows}) > 10
        assert any(len(row["selected"]) > 1 for row in rows)


@pytest.mark.parametrize("early", [False, True])
def test_loops_are_broken_as_mhr_breaks_them(qa_export, records, tmp_path, monkeypatch, early):
    """A loop is found when the output runs to its limit, or early if it repeats exactly."""
    decode = {"max_new_tokens": 72, "break_loops": True}
    export = with_settings(qa_export, tmp_path / "export", decode=decode, qa={"encoder": "set"})
    if early:  # A decoder that sees only its last token soon goes round in a circle.
        weights = load_file(export / "model.safetensors")
        for name in filter(re.compile(r"decoder.*SelfAttention\.o\.").match, list(weights)):
            weights[name] = weights[name] * 0
        save_file(weights, export / "model.safetensors", {"format": "pt"})
    retried, texts = [], LoadedModel._texts

    def count_retries(self, prompts, requests, strategy, *more):
        retried.extend(prompts if strategy.no_repeat else ())
        return texts(self, prompts, requests, strategy, *more)

    monkeypatch.setattr(LoadedModel, "_texts", count_retries)
    expected = mhr_rows("qa", export, records[:4], tmp_path)
    standalone, checks = import_standalone(export, monkeypatch), []

    def note_check(tokens):
        checks.append(loops.is_periodic(tokens))
        return checks[-1]

    monkeypatch.setattr(standalone.loops, "is_periodic", note_check)
    rows = standalone.answer_questions(standalone.ExportedModel(export), records[:4])
    assert_same_and_varied(rows, expected)
    assert retried
    assert any(checks) == early


def test_bart_with_beams_long_inputs_and_the_joint_encoder(
    generating_export, tiny, records, tmp_path, monkeypatch
):
    export = with_settings(
        generating_export,
        tmp_path / "export",
        model={"max_input_length": 96},
        decode={"beams": 3, "length_penalty": 2.0, "no_repeat": 2},
        nene={"encoder": "joint", "shuffle": "sentences"},
    )
    shutil.copytree(tiny["bart"], export, dirs_exist_ok=True)
    standalone = import_standalone(export, monkeypatch)
    rows = standalone.write_questions(standalone.ExportedModel(export), records[:4])
    assert_same_and_varied(rows, mhr_rows("qg", export, records[:4], tmp_path))


@pytest.mark.parametrize("layout", ["mbart-25", *(["mbart-50", "byt5", "pile-t5"] if FULL else [])])
def test_other_families_keep_their_language_tokens_and_tokenizers(
    qa_export, saved_by_pytorch, records, tmp_path, monkeypatch, layout
):
    export = with_settings(qa_export, tmp_path / "export", data={"language": "de"})
    source = saved_by_pytorch(layout)
    description = Pretrained(str(source)).description.for_tasks("de")
    write_pretrained(epath.Path(export), description, weights_of(source))
    standalone = import_standalone(export, monkeypatch)
    rows = standalone.answer_questions(standalone.ExportedModel(export), records[:8])
    assert rows == mhr_rows("qa", export, records[:8], tmp_path)
    assert len({row["prediction"] for row in rows} - {""}) > 1  # These models heed the input less.


@pytest.mark.parametrize(
    ("run", "function"), [("qa", "answer_questions"), ("nene", "write_questions")]
)
def test_a_run_of_format_1_gives_what_that_mhr_predicted(tmp_path, monkeypatch, run, function):
    monkeypatch.chdir(tmp_path)
    expected = unpack(tmp_path)[run]["predictions"]
    export_run(run, "export")
    standalone = import_standalone("export", monkeypatch)
    model = standalone.ExportedModel("export")
    rows = getattr(standalone, function)(model, read_jsonl(f"{run}_dev.jsonl"))
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in expected]
    assert len({row["prediction"] for row in rows}) > 1


def test_the_card_of_an_adapter_loads_its_base(
    trained, qa_export, tiny, records, tmp_path, monkeypatch
):
    peft = pytest.importorskip("peft")
    whole = shutil.ignore_patterns("config.json", "model.safetensors")
    export = shutil.copytree(qa_export, tmp_path / "export", ignore=whole)
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, init_lora_weights=False)
    peft.get_peft_model(reference(tiny["t5"])[0], settings).save_pretrained(export)
    complete_export(export, open_model(trained), [])
    assert "a LoRA adapter for" in card_of(export)
    assert re.search("^pip install .*peft", card_of(export), re.MULTILINE)
    standalone = import_standalone(export, monkeypatch)
    rows = standalone.answer_questions(standalone.ExportedModel(export), records[:4])
    assert_same_and_varied(rows, mhr_rows("qa", export, records[:4], tmp_path))
    assert rows != standalone.answer_questions(standalone.ExportedModel(qa_export), records[:4])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"context": "Pell is a town."}, "record 2, field 'question': missing"),
        ({"question": "Who?", "story": "Ilse Varn built it."}, "field 'story': it looks like a"),
        ({"question": "Who?", "context": [["title"]]}, "field 'context': expected"),
    ],
)
def test_a_bad_record_is_named(qa_export, monkeypatch, record, message):
    standalone = import_standalone(qa_export, monkeypatch)
    with pytest.raises(standalone.UserError, match=message):
        standalone.answer_questions(
            standalone.ExportedModel(qa_export), [{"question": "Who?"}, record]
        )


def test_ctranslate2_converts_a_qa_export_and_gives_the_same_texts(
    qa_export, world, tmp_path, monkeypatch
):
    converter = pytest.importorskip("ctranslate2.converters.transformers")
    manual = MANUAL.read_text().partition("## CTranslate2")[2]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(qa_export, "exported")
    (command,) = re.findall(r"^ct2-transformers-converter .*", manual, re.MULTILINE)
    monkeypatch.setattr(sys, "argv", command.split())
    converter.main()

    records, prompts = [], []
    for number, record in enumerate(world[:20]):
        question = f"{record.question} {ODD}" if number % 2 else record.question
        context = [[p.title, p.sentences] for p in record.paragraphs]
        records.append({"question": question, "context": context})
        text = " ".join(f"{p.title}: {p.text}" for p in record.paragraphs)
        prompts.append(f"question: {question} context: {text}")
    import_standalone(qa_export, monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(program_in(manual), program := {})
    rows = mhr_rows("qa", qa_export, records, tmp_path)
    texts = program["answer"](prompts)
    assert_same_and_varied([r | {"prediction": t} for r, t in zip(rows, texts, strict=True)], rows)
