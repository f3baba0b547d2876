"""The figures: training curves, Jiang et al.'s Figure 2, and robustness."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mhr.evaluation.report.comparisons import HEADLINE, SHUFFLE
from mhr.evaluation.report.inputs import Evaluation, Training, group

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A "$" in a name is a dollar sign.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,
    "svg.hashsalt": "mhr",
}
"""Figures are made and saved under these."""


@dataclass(frozen=True)
class Plot:
    slug: str
    title: str
    figure: Figure

    def save(self, kind: str) -> bytes:
        """As "svg" or "pdf", undated, so that the same inputs give the same bytes."""
        stream, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
        self.figure.savefig(stream, format=kind, metadata={date: None})
        return stream.getvalue()


def curves(slug: str, trainings: Sequence[Training]) -> Iterator[Plot]:
    keys = {key for training in trainings for row in training.log for key in row}
    shown = sorted(key for key in keys if key.startswith(("loss", "valid_")))
    if not shown:
        return
    figure, panels = _panels(shown, "step", [training.name() for training in trainings])
    for key, axes in zip(shown, panels, strict=True):
        for number, training in enumerate(trainings):
            steps, values = ([row[k] for row in training.log if key in row] for k in ("step", key))
            axes.plot(steps, values, marker="." * (len(steps) < 30), **_line(number))
    yield Plot(f"{slug}-curves", "Loss by term, and validation scores", figure)


def buckets(slug: str, evaluations: Sequence[Evaluation]) -> Iterator[Plot]:
    """One figure for each evaluation, and in it one panel for each number of hops."""
    for number, e in enumerate(evaluations, 1):
        by_hops = group(e.scores["buckets"], len)
        figure = Figure(figsize=(3.5 + 0.7 * min(len(by_hops[-1]), 64), 3 * len(by_hops)))
        for codes, (axes,) in zip(
            by_hops, figure.subplots(len(by_hops), squeeze=False), strict=True
        ):
            own = [e.scores["buckets"][code] for code in codes]
            right, wrong = ([bucket[key] for bucket in own] for key in ("correct", "wrong"))
            axes.bar(codes, right, label="multi-hop right")
            bars = axes.bar(codes, wrong, bottom=right, label="multi-hop wrong")
            rates = [f"{b['conditional']:.0f}% right" if b["count"] else "none" for b in own]
            axes.bar_label(bars, rates, fontsize=8)
            axes.set(xlabel="which hops were right (1) and wrong (0)", ylabel="% of questions")
            axes.set_ylim(0, 1.12 * max(map(sum, zip(right, wrong, strict=True))))
        figure.axes[0].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        figure.suptitle(textwrap.fill(e.name(), 70), fontsize=9)
        yield Plot(f"{slug}-figure2-{number}", "Jiang et al., Figure 2", figure)


def distractors(slug: str, evaluations: Sequence[Evaluation]) -> Iterator[Plot]:
    key = "nene.distractors"
    swept = [e for e in evaluations if e.settings[key] >= 0 and e.settings["data.context"] == "all"]
    swept.sort(key=lambda e: e.settings[key])
    lines = group(swept, lambda e: (e.step and str(e.run), e.apart_from(key)))
    if not (lines := [line for line in lines if len(line) > 1]):
        return
    named = HEADLINE[swept[0].kind] | SHUFFLE
    scores = {title: k for title, k in named.items() if any(k in e.scores for e in swept)}
    figure, panels = _panels(list(scores), "distractors", [e.name(key) for e, *_ in lines])
    for score, axes in zip(scores.values(), panels, strict=True):
        for number, line in enumerate(lines):
            counts, style = [e.settings[key] for e in line], _line(number)
            value, low, high = zip(*(_estimate(e, score) for e in line), strict=True)
            axes.plot(counts, value, marker=".", **style)
            axes.fill_between(counts, low, high, color=style["color"], alpha=0.15, linewidth=0)
    yield Plot(f"{slug}-distractors", "Scores against distractors, with 95% intervals", figure)


def shuffle(slug: str, evaluations: Sequence[Evaluation]) -> Iterator[Plot]:
    if not (shuffled := [e for e in evaluations if "shuffle_changed_questions" in e.scores]):
        return
    names, places = [textwrap.fill(e.name(), 60) for e in shuffled], range(len(shuffled))
    height = 0.16 * (max(name.count("\n") for name in names) + 2)
    figure = Figure(figsize=(10, 1 + height * len(names)))
    for (title, score), axes in zip(
        SHUFFLE.items(), figure.subplots(1, 2, sharey=True), strict=True
    ):
        value, low, high = zip(*(_estimate(e, score) for e in shuffled), strict=True)
        axes.bar_label(axes.barh(places, value, color="lightsteelblue"), fmt="%.1f", padding=3)
        axes.hlines([place + 0.3 for place in places], low, high, color="black", linewidth=1)
        axes.set(title=title, xlabel="%", xlim=(0, 112), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(places, names)
    yield Plot(
        f"{slug}-shuffle", "What a shuffle of the context changes, with 95% intervals", figure
    )


def _estimate(evaluation: Evaluation, key: str) -> tuple[float, ...]:
    """A score and its interval. NaN is not drawn."""
    scores = evaluation.scores
    return scores.get(key, math.nan), *scores["intervals"].get(key, [math.nan] * 2)


def _line(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def _panels(titles: Sequence[str], xlabel: str, names: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A grid, and under it a legend for lines drawn in the style of `_line`."""
    across = min(len(titles), 4 if len(titles) in (4, 7, 8) else 3)
    down = math.ceil(len(titles) / across)
    labels = [textwrap.fill(name, 40 * across) for name in names]
    legend = 0.2 * sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(3.1 * across, 2.4 * down + legend))
    for place, title in enumerate(titles, 1):
        axes = figure.add_subplot(down, across, place, title=title, xlabel=xlabel)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    handles = [Line2D([], [], **_line(number)) for number in range(len(names))]
    figure.legend(handles, labels, loc="outside lower left", frameon=False)
    return figure, figure.axes
