"""One HTML file with the scores, the analyses and some examples."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import numpy as np

from ..utils.errors import InputError
from ..utils.files import atomic_write
from .index import Index
from .pages import ViewerData, data_url, render
from .panels import jpeg, panels

_PICTURE_SIDE = 720


def write_report(
    subject: ViewerData, path: Path, count: int, image_ids: Sequence[str] = ()
) -> None:
    """Without `image_ids`, `count` examples span the first model's recalls from worst to best."""
    truth, runs, k = subject.truth, subject.runs, subject.metric_set.k
    if unknown := [key for key in image_ids if key not in truth.positions]:
        raise InputError(f"{truth.path} has no image {unknown[0]!r}")
    index = Index(truth, runs)
    if index.problems:
        raise InputError(index.problems[0])
    rows = np.array([truth.positions[key] for key in image_ids], dtype=np.int64)
    if not image_ids:
        rows = np.unique(index.triplets[:, 0]) if len(index.triplets) else np.arange(len(truth))
        rows = index.by_recall(rows, 0, k, worst=True) if runs else rows
        rows = rows[np.unique(np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int))]

    examples = []
    for graph in (truth[row] for row in rows.tolist()):
        picture = None
        with suppress(InputError):  # then its boxes are on a blank canvas
            picture = data_url("jpeg", jpeg(graph, _PICTURE_SIDE))
        examples.append((graph.image_id, picture, panels(graph, runs, k, 0)))
    static = files(__package__) / "static"
    page = render(
        "report.html",
        name=subject.name,
        k=k,
        sections=subject.analyses(),
        statistics=index.statistics(),
        examples=examples,
        style=(static / "style.css").read_text("utf-8"),
        script=(static / "hover.js").read_text("utf-8"),
    )
    with atomic_write(path) as file:
        file.write(page)
