"""Results as text, in per cent."""

import re
from collections.abc import Iterable
from typing import Any

from tabulate import tabulate

_PER_CLASS = re.compile(r"(.*?(?:/AP|R@\d+))/(.*)", re.DOTALL)
_COUNTS = {
    "images_skipped": "skipped",
    "images_without_prediction": "without a prediction",
    "images_not_in_truth": "more predicted that the ground truth lacks",
}


def summary(result: dict[str, Any]) -> dict[str, float | None]:
    """The result's figures, less those of single classes."""
    return {key: value for key, value in result["metrics"].items() if not _PER_CLASS.match(key)}


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.2f}"


def _table(cells: Iterable[tuple[str, str, str]], corner: str = "") -> str:
    """From the row, the column and the text of each cell."""
    rows: dict[str, dict[str, str]] = {}
    for row, column, text in cells:
        rows.setdefault(row, {corner: row})[column] = text
    align = ["left"] + ["right"] * (len(set().union(*rows.values())) - 1)
    return tabulate(list(rows.values()), "keys", disable_numparse=True, colalign=align)


def format_result(result: dict[str, Any], per_predicate: bool = False) -> str:
    """A result's tables, with what it was measured on."""
    counts = [f"{result['images']} images"]
    counts += [f"{result[key]} {text}" for key, text in _COUNTS.items() if result[key]]
    recalls: list[tuple[str, str, str]] = []
    averages: list[tuple[str, str, str]] = []
    totals = []
    for key, value in summary(result).items():
        text = _percent(value)
        if interval := result.get("intervals", {}).get(key):
            text += " [{}, {}]".format(*map(_percent, interval))
        if "/" in key:
            row, _, column = key.partition("/")
            (recalls if "@" in key else averages).append((row, column, text))
        elif "@" in key:
            name, _, k = key.partition("@")
            recalls.append((f"{name}@K", f"K = {k}", text))
        else:
            totals.append(f"{key} {text}")
    parts = [*totals, *(_table(cells) for cells in (recalls, averages) if cells)]
    if per_predicate and (cells := list(_predicate_cells(result["metrics"]))):
        parts.append(_table(cells, "predicate"))

    notes = list(result["warnings"])
    if result["protocol"] == "sg-benchmark-vg":
        notes.insert(0, "motifs counts every true triplet, and imp one for each pair")
    if "intervals" in result:
        about = result["bootstrap"]
        samples = f"{about['samples']} samples, seed {about['seed']}"
        notes.insert(0, f"brackets hold a 95% bootstrap interval over images ({samples})")
    parts += ["\n".join(f"note: {note}" for note in notes)] if notes else []
    return "\n\n".join([f"{result['protocol']}, {result['mode']}: {', '.join(counts)}", *parts])


def _predicate_cells(metrics: dict[str, float | None]) -> Iterable[tuple[str, str, str]]:
    for key, value in metrics.items():
        if (match := _PER_CLASS.match(key)) and not key.startswith(("objects/", "attributes/")):
            yield match[2], match[1].replace("mR@", "R@"), _percent(value)
