"""Puts the report together, as the contents of its files."""

import base64
from collections.abc import Iterator, Sequence

import jinja2
import matplotlib

from mhr.evaluation.report import cases, comparisons, figures, papers
from mhr.evaluation.report.figures import Plot
from mhr.evaluation.report.inputs import Evaluation, Training, best_steps
from mhr.evaluation.report.table import Table, to_csv, to_latex, to_markdown

_TITLES = {"qa": "Question answering", "nene": "Question generation"}
_FORMATS = {"md": to_markdown, "tex": to_latex, "csv": to_csv}


@matplotlib.rc_context(figures.STYLE)
def render(trainings: Sequence[Training], evaluations: Sequence[Evaluation]) -> dict[str, bytes]:
    """Each file's bytes, by its path in the output folder."""
    sections = {}
    for number, task in enumerate(dict.fromkeys(x.task for x in [*evaluations, *trainings]), 1):
        parts = _parts(
            task if task in _TITLES else f"task{number}",
            [training for training in trainings if training.task == task],
            [evaluation for evaluation in evaluations if evaluation.task == task],
        )
        sections[_TITLES.get(task, task)] = [p for p in parts if isinstance(p, Plot) or p.rows]
    everything = [part for parts in sections.values() for part in parts]
    tables = [part for part in everything if isinstance(part, Table)]

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    predictions = cases.browse([e for e in best_steps(evaluations) if e.kind])
    page = templates.get_template("index.html.jinja")
    texts = {"index.html": page.render(sections=sections, predictions=predictions)}
    texts |= {f"tables/{t.slug}.{kind}": to(t) for t in tables for kind, to in _FORMATS.items()}
    if tables:
        texts["tables.tex"] = templates.get_template("tables.tex.jinja").render(tables=tables)
    plots = {f"figures/{p.slug}.pdf": p.save("pdf") for p in everything if isinstance(p, Plot)}
    return {path: text.encode() for path, text in texts.items()} | plots


def _parts(
    slug: str, trainings: Sequence[Training], evaluations: Sequence[Evaluation]
) -> Iterator[Table | Plot]:
    """One task's tables and figures, in the order of the page."""
    if evaluations:
        yield comparisons.overview(slug, evaluations)
    yield from figures.curves(slug, trainings)
    best = [e for e in best_steps(evaluations) if e.kind]
    yield from comparisons.comparisons(slug, best)
    if slug == "qa":
        yield from papers.jiang(best)
        yield from figures.buckets(slug, papers.featured(best))
    if slug == "nene":
        yield from papers.nene(best)
    yield from figures.distractors(slug, best)
    yield from figures.shuffle(slug, best)
