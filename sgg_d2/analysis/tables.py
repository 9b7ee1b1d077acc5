"""Tables of results, formatted as text, Markdown, LaTeX, CSV or JSON.

Names come from the user's files, so every format escapes what it would otherwise interpret.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tabulate import tabulate

from ..formats.text.csv import as_text_cell
from ..utils.errors import printable

SUFFIXES = {"text": "txt", "markdown": "md", "latex": "tex", "csv": "csv", "json": "json"}

# CSV and JSON keep the bounds as two numbers. The formats that people read join them.
_INTERVAL = "95% confidence interval"
INTERVAL_COLUMNS = (f"{_INTERVAL} (low)", f"{_INTERVAL} (high)")

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "*": "{*}",
}


@dataclass
class ResultTable:
    """One table of an analysis.

    Attributes:
        key: Names the table in JSON and in file names.
        title, columns: The caption and the column headings.
        rows: The values. A float is a fraction, which is shown in per cent. None is undefined.
        notes: Sentences to show below the table, without a capital or a full stop.
    """

    key: str
    title: str
    columns: list[str]
    rows: list[list[Any]]
    notes: list[str] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        """Return the rows with each value as text."""
        return [list(map(_format_cell, row)) for row in self.rows]

    def numeric_columns(self) -> list[bool]:
        """Return for each column whether it holds numbers, which are aligned to the right."""
        if not self.rows:
            return [False] * len(self.columns)
        return [not any(isinstance(x, str) for x in column) for column in zip(*self.rows)]

    def with_joined_interval(self) -> "ResultTable":
        """Return the table with its INTERVAL_COLUMNS, if it has them, as one of "[low, high]"."""
        if INTERVAL_COLUMNS[0] not in self.columns:
            return self
        start = self.columns.index(INTERVAL_COLUMNS[0])
        end = start + 2
        rows = []
        for row, cells in zip(self.rows, self.cells()):
            interval = None if row[start] is None else f"[{', '.join(cells[start:end])}]"
            rows.append([*row[:start], interval, *row[end:]])
        columns = [*self.columns[:start], _INTERVAL, *self.columns[end:]]
        return replace(self, columns=columns, rows=rows)


def format_tables(tables: Sequence[ResultTable], form: str) -> str:
    """Return the tables in the format `form`, which is a key of SUFFIXES.

    JSON has each table under its key, and keeps fractions. The other formats show per cent.
    """
    if form == "json":
        parts = ("title", "columns", "rows", "notes")
        content = {table.key: {part: getattr(table, part) for part in parts} for table in tables}
        return json.dumps(content, indent=2)
    formatter = {"text": _text, "markdown": _markdown, "latex": _latex, "csv": _csv}[form]
    return "\n\n".join(map(formatter, tables))


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{100 * value:.2f}"
    return "-" if value is None else printable(str(value))


def _grid(table: ResultTable, style: str, escape: Callable[[str], str] = str) -> str:
    table = table.with_joined_interval()
    rows = [list(map(escape, row)) for row in table.cells()]
    align = ["right" if numeric else "left" for numeric in table.numeric_columns()]
    headers = [escape(printable(column)) for column in table.columns]
    return tabulate(rows, headers, style, disable_numparse=True, colalign=align if rows else None)


def _text(table: ResultTable) -> str:
    notes = [f"note: {printable(note)}" for note in table.notes]
    return "\n".join([printable(table.title), _grid(table, "simple"), *notes])


def _markdown(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))

    parts = [f"### {escape(table.title)}", _grid(table, "pipe", escape), *map(escape, table.notes)]
    return "\n\n".join(parts)


def _latex(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX_ESCAPES.get(character, character) for character in printable(text))

    sentences = [table.title, *(note[:1].upper() + note[1:] for note in table.notes)]
    caption = escape(". ".join(sentences))
    grid = _grid(table, "latex_raw", escape)
    return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}.}}\n{grid}\n\\end{{table}}"


def _csv(table: ResultTable) -> str:
    def escape(value: Any) -> str:
        return "" if value is None else _format_cell(as_text_cell(value))

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(escape, row) for row in [table.columns, *table.rows])
    return text.getvalue().rstrip("\n")
