"""Results as text."""

from typing import Any

from tabulate import tabulate


def format_result(result: dict[str, Any]) -> str:
    """A result's table, in per cent, with what it was measured on."""
    rows: dict[str, dict[str, Any]] = {}
    for key, value in result["metrics"].items():
        variant, _, column = key.rpartition("/")
        rows.setdefault(variant, {"": variant})[column] = None if value is None else 100 * value
    counts = [f"{result['images']} images"] + [
        f"{result[key]} {text}"
        for key, text in (
            ("images_skipped", "skipped for having no true relation"),
            ("images_without_prediction", "without a prediction"),
            ("images_not_in_truth", "more predicted that the ground truth lacks"),
        )
        if result[key]
    ]
    return "\n".join(
        [
            f"{result['protocol']}, {result['mode']}: {', '.join(counts)}",
            tabulate(list(rows.values()), headers="keys", floatfmt=".2f", missingval="-"),
            *(f"note: {warning}" for warning in result["warnings"]),
        ]
    )
