"""Text stays text, as judged by the programs that read each format."""

import csv
import html
import io
import json
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mhr.evaluation.report.table import Number, Table, to_csv, to_markdown

TEXT = st.lists(st.sampled_from([*"\\`*_[]()<>|&~$!#=+-@\"',;\n\t a", "&amp;", "<b>"])).map("".join)

DRIVER = """<script>
const choose = (id, value) => {
  const control = document.getElementById(id);
  control.value = [...control.options].find((option) => option.text.includes(value)).value;
  control.dispatchEvent(new Event("change"));
};
const texts = (query) => [...document.querySelectorAll(query)].map((found) => found.textContent);
const seen = {};
choose("evaluation", "world, qa.setting=sm_nl, seed=0");
choose("type", "composition");
choose("bucket", "hops 01");
choose("outcome", "wrong");
seen.ids = texts("article header").map((text) => text.split(" ")[0]);
seen.predictions = texts("article:first-child td:nth-child(4)");
choose("evaluation", "QG: nene.distractors=0, nene.order_loss=hard");
seen.count = texts("#count")[0];
seen.chosen = texts("article:first-child mark");
seen.gold = texts("article:first-child .gold");
addEventListener("load", () => {
  seen.title = document.title;
  seen.broken = [...document.images].filter((image) => !image.naturalWidth).length;
  document.body.textContent = JSON.stringify(seen);
});
</script>"""


@settings(derandomize=True, deadline=None, database=None)
@given(TEXT)
def test_markdown_and_csv_keep_any_text(text):
    table = Table("t", "Title", "Note", [{"text": text, "score": Number(-1.5, -2, -1)}])
    page = MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(table))
    cell, score = re.findall(r"<td[^>]*>(.*)</td>", page)
    assert "<" not in cell
    assert (html.unescape(cell), score) == (" ".join(text.split()), "-1.50 [-2.00, -1.00]")

    _, (cell, *numbers) = csv.reader(io.StringIO(to_csv(table), newline=""))
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert cell in (text, f"'{text}")
    assert list(map(float, numbers)) == [-1.5, -2, -1]


def test_a_prediction_is_no_formula(made, output):
    assert f"'{made.awkward[0]}" in [
        row["Prediction"] for row in made.table(output, "jiang-table4")
    ]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)
def test_the_latex_compiles_and_prints_predictions_as_they_are(made, output, tmp_path):
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", "tables.tex"]
    done = subprocess.run(command, cwd=output, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]
    assert b"Float too large" not in done.stdout
    printed = subprocess.check_output(["pdftotext", "-raw", tmp_path / "tables.pdf", "-"]).decode()
    for text in made.awkward:
        assert "".join(text.replace("北京", "[?][?]").split()) in "".join(printed.split())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_browser_filters_and_highlights_in_chromium(made, output, tmp_path):
    page = tmp_path / "alone.html"
    page.write_bytes((output / "index.html").read_bytes() + DRIVER.encode())
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])) == {
        "ids": ["q18", "q20", "q22"],
        "predictions": [made.awkward[1], "gold", made.awkward[0]],
        "count": "3 of 12 predictions.",
        "chosen": [made.awkward[0], "b one."],
        "gold": [made.awkward[0], "b zero."],
        "title": "mhr report",
        "broken": 0,
    }
