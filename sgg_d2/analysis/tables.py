"""A table of results, and its forms as text. A name in a cell stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from ..utils.errors import printable


@dataclass
class Table:
    """A float is a fraction, which is shown in per cent; None is a value that is undefined."""

    key: str
    title: str
    columns: list[str]
    rows: list[list[Any]]
    notes: list[str] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        return [list(map(_cell, row)) for row in self.rows]

    def numeric(self) -> list[bool]:
        """For each column."""
        texts = [any(isinstance(x, str) for x in column) for column in zip(*self.rows)]
        return [not text for text in texts] or [False] * len(self.columns)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{100 * value:.2f}"
    return "-" if value is None else printable(str(value))


def _grid(table: Table, style: str, escape: Callable[[str], str] = str) -> str:
    rows = [list(map(escape, row)) for row in table.cells()]
    align = ["right" if x else "left" for x in table.numeric()] if rows else None
    headers = [escape(printable(x)) for x in table.columns]
    return tabulate(rows, headers, style, disable_numparse=True, colalign=align)


def _text(table: Table) -> str:
    notes = [f"note: {printable(note)}" for note in table.notes]
    return "\n".join([printable(table.title), _grid(table, "simple"), *notes])


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))

    parts = [f"### {escape(table.title)}", _grid(table, "pipe", escape), *map(escape, table.notes)]
    return "\n\n".join(parts)


def _latex(table: Table) -> str:
    def escape(text: str) -> str:
        words = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar"}
        words.update({"<": "less", ">": "greater"})
        special = {x: f"\\text{word}{{}}" for x, word in words.items()}
        special.update({x: f"\\{x}" for x in "&%$#_{}"} | {"[": "{[}", "*": "{*}"})
        return "".join(special.get(x, x) for x in printable(text))

    caption = escape(". ".join([table.title, *(x[:1].upper() + x[1:] for x in table.notes)]))
    grid = _grid(table, "latex_raw", escape)
    return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}.}}\n{grid}\n\\end{{table}}"


def _csv(table: Table) -> str:
    def inert(value: Any) -> str:
        """A spreadsheet would run a cell that starts like a formula."""
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return "" if value is None else "'" * formula + _cell(value)

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows(map(inert, row) for row in [table.columns, *table.rows])
    return text.getvalue().rstrip("\n")


_FORMS = {"text": _text, "markdown": _markdown, "latex": _latex, "csv": _csv}
SUFFIXES = {"text": "txt", "markdown": "md", "latex": "tex", "csv": "csv", "json": "json"}


def format_tables(tables: Sequence[Table], form: str) -> str:
    """JSON has each table under its key, with fractions as they are."""
    if form != "json":
        return "\n\n".join(map(_FORMS[form], tables))
    parts = ("title", "columns", "rows", "notes")
    return json.dumps({x.key: {part: getattr(x, part) for part in parts} for x in tables}, indent=2)
