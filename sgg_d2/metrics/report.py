"""Format the result of `evaluate` as text, in per cent."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tabulate import tabulate

from ..utils.errors import printable

Cell = tuple[str, str, str]  # A table cell's row heading, column heading and text.

# Splits the key of one class's metric, such as "mR@50/on", into the metric and the class.
_PER_CLASS = re.compile(r"(.*?(?:/AP|/precision|/recall|/F1|R@\d+))/(.*)", re.DOTALL)
_IMAGE_COUNTS = {
    "images_skipped": "skipped",
    "images_without_prediction": "without a prediction",
    "images_not_in_truth": "more that are predicted but not in the ground truth",
}
# These two recalls are named after models, so their rows say how each one counts.
_ROW_HEADINGS = {
    "motifs": "counting every true triplet (motifs)",
    "imp": "counting one per pair (imp)",
}


def summary(result: dict[str, Any]) -> dict[str, float | None]:
    """Return the result's metrics, without those of single classes or predicates."""
    return {key: value for key, value in result["metrics"].items() if not _PER_CLASS.match(key)}


def describe_protocol(protocol: str, options: Mapping[str, Any]) -> str:
    """Return the protocol's name, with any "threshold" and "labelled_subjects" in `options`."""
    if "threshold" not in options:
        return protocol
    subjects = "labelled subjects only" if options["labelled_subjects"] else "all subjects"
    return f"{protocol} (threshold {options['threshold']:g}, {subjects})"


def format_result(result: dict[str, Any], per_predicate: bool = False) -> str:
    """Return a result as text: a line that says what was scored, then tables and notes."""
    counts = [f"{result['images']} images"]
    counts += [f"{result[key]} {text}" for key, text in _IMAGE_COUNTS.items() if result[key]]
    protocol = describe_protocol(result["protocol"], result)
    parts = [f"{protocol}, {result['mode']}: {', '.join(counts)}"]

    recalls: list[Cell] = []
    precisions: list[Cell] = []
    for key, value in summary(result).items():
        text = _percent(value)
        if interval := result.get("intervals", {}).get(key):
            text += " [{}, {}]".format(*map(_percent, interval))
        if "/" in key:
            row, _, column = key.partition("/")
            cells = recalls if "@" in key else precisions
            cells.append((_ROW_HEADINGS.get(row, row), column, text))
        elif "@" in key:
            name, _, k = key.partition("@")
            recalls.append((f"{name}@K", f"K = {k}", text))
        else:
            parts.append(f"{key} {text}")
    parts += [_format_cells(cells) for cells in (recalls, precisions) if cells]
    predicate_cells = list(_predicate_cells(result["metrics"])) if per_predicate else []
    if predicate_cells:
        parts.append(_format_cells(predicate_cells, corner="predicate"))

    notes = result["warnings"]
    if "intervals" in result:
        samples = "{samples} samples, seed {seed}".format(**result["bootstrap"])
        legend = f"brackets hold a 95% confidence interval, by a bootstrap over images ({samples})"
        notes = [legend, *notes]
    if notes:
        parts.append("\n".join(f"note: {printable(note)}" for note in notes))
    return "\n\n".join(parts)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.2f}"


def _format_cells(cells: Iterable[Cell], corner: str = "") -> str:
    rows: dict[str, dict[str, str]] = {}
    for row, column, text in cells:
        rows.setdefault(row, {corner: row})[column] = text
    num_columns = len(set().union(*rows.values()))
    align = ["left"] + ["right"] * (num_columns - 1)
    return tabulate(list(rows.values()), "keys", disable_numparse=True, colalign=align)


def _predicate_cells(metrics: dict[str, float | None]) -> Iterator[Cell]:
    for key, value in metrics.items():
        match = _PER_CLASS.match(key)
        if match and not key.startswith(("objects/", "attributes/")):
            yield printable(match[2]), match[1].replace("mR@", "R@"), _percent(value)
