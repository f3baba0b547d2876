"""A table, and its Markdown, CSV and LaTeX. In each of them, text stays text."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ROWS_A_FLOAT = 24  # LaTeX cannot break a table across pages.
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {character: f"{{{character}}}" for character in "[*"}  # `\\` reads these as its options.
_SYMBOLS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_SYMBOLS |= {"|": "bar", '"': "quotedbl", "'": "quotesingle", "`": "asciigrave"}
_LATEX |= {character: f"\\text{name}{{}}" for character, name in _SYMBOLS.items()}


@dataclass(frozen=True)
class Number:
    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    std: float | None = None

    @property
    def detail(self) -> str:
        words = [] if self.low is None else [f"[{self.low:.2f}, {self.high:.2f}]"]
        words += [] if self.p is None else [f"p={self.p:.2g}"]
        return " ".join(words + ([] if self.std is None else [f"± {self.std:.2f}"]))

    def __str__(self) -> str:
        return f"{self.value:.2f} {self.detail}".strip()


Cell = str | int | Number | None


@dataclass(frozen=True)
class Table:
    slug: str
    title: str
    note: str
    rows: list[dict[str, Cell]]

    @property
    def columns(self) -> list[str]:
        """Those that hold anything."""
        named = dict.fromkeys(key for row in self.rows for key in row)
        return [key for key in named if any(row.get(key) is not None for row in self.rows)]

    def is_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)


def numbers(scores: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Cell]:
    """Each column's score, with its interval."""
    intervals = scores.get("intervals", {})
    return {
        title: None if scores.get(key) is None else Number(scores[key], *intervals.get(key, ()))
        for title, key in columns.items()
    }


def to_markdown(table: Table) -> str:
    columns = table.columns
    lines = [
        list(map(_markdown, columns)),
        ["---" if table.is_text(column) else "--:" for column in columns],
        *([_markdown(row.get(column)) for column in columns] for row in table.rows),
    ]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"## {_markdown(table.title)}\n\n{body}\n{_markdown(table.note)}\n"


def to_csv(table: Table) -> str:
    """An interval, a p and a spread get columns of their own."""
    columns = table.columns
    rows = [{k: v for c in columns for k, v in _csv(c, row.get(c)).items()} for row in table.rows]
    parts = ("", " low", " high", " p", " std")
    names = [c + part for c in columns for part in parts if any(c + part in row for row in rows)]
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    for line in lines:
        # A spreadsheet runs a cell that starts like a formula, even a quoted one.
        writer.writerow(
            re.sub(r"^(?=\s*[=+@-])", "'", c) if isinstance(c, str) else c for c in line
        )
    return stream.getvalue()


def to_latex(table: Table) -> str:
    """Floats that need array, booktabs and graphicx."""
    columns = table.columns
    layout = "".join(_latex_column(table, column) for column in columns)
    rows = [" & ".join(_latex(row.get(c)) for c in columns) + r" \\" for row in table.rows]
    lines = []
    for start in range(0, len(rows), _ROWS_A_FLOAT):
        caption = _latex(f"{table.title}, continued." if start else f"{table.title}. {table.note}")
        lines += [
            r"\begin{table*}[tp]\centering\small",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{layout}}}\toprule",
            " & ".join(map(_latex, columns)) + r" \\ \midrule",
            *rows[start : start + _ROWS_A_FLOAT],
            r"\bottomrule\end{tabular}}",
            rf"\caption{{{caption}}}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _line(cell: Cell) -> str:
    return "" if cell is None else re.sub(r"[\s\x00-\x1f\x7f]+", " ", str(cell))


def _markdown(cell: Cell) -> str:
    return (
        str(cell)
        if isinstance(cell, Number)
        else re.sub(r"[][\\`*_<>|&~$]", r"\\\g<0>", _line(cell))
    )


def _csv(column: str, cell: Cell) -> dict[str, Any]:
    if not isinstance(cell, Number):
        return {column: cell}
    parts = {f"{column} {part}": value for part, value in vars(cell).items() if part != "value"}
    return {k: round(v, 4) for k, v in ({column: cell.value} | parts).items() if v is not None}


def _latex(cell: Cell) -> str:
    if isinstance(cell, Number):
        detail = cell.detail.replace("±", r"\pm").replace(" p=", r"\; p=")
        return f"${cell.value:.2f}$" + rf" {{\scriptsize ${detail}$}}" * bool(detail)
    escaped = _line(cell).translate(str.maketrans(_LATEX))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # Not as ligatures.


def _latex_column(table: Table, column: str) -> str:
    if not table.is_text(column):
        return "r"
    long = any(len(_line(row.get(column))) > 40 for row in table.rows)
    return r">{\raggedright\arraybackslash}p{6cm}" if long else "l"
