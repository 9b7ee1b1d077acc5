"""Write one self-contained HTML file with the scores, the analyses and some example images."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from ..analysis.misses import cutoff
from ..metrics.matching import NEVER
from ..utils.errors import InputError
from ..utils.outputs import atomic_write
from .canvas import encode_jpeg
from .index import DatasetIndex
from .pages import ViewerData, data_url, render_template
from .panels import view_image

_PICTURE_SIDE = 720


def write_report(
    data: ViewerData, path: Path, num_examples: int, image_ids: Sequence[str] = ()
) -> list[str]:
    """Write the report to `path`. Return for each example why it has no photo, or else "".

    Args:
        data: The dataset and the predictions.
        path: The HTML file.
        num_examples: How many images to show. They span the first model's recalls, worst first.
        image_ids: The images to show in place of those.
    """
    truth = data.truth
    k = cutoff(data.metric_set)
    if unknown := [key for key in image_ids if key not in truth.positions]:
        raise InputError(f"{truth.path} has no image {unknown[0]!r}")
    index = DatasetIndex(truth, data.matchers)
    if index.problems:
        raise InputError(index.problems[0])
    rows = np.array([truth.positions[key] for key in image_ids], dtype=np.int64)
    if not image_ids:
        related = np.unique(index.boxes[index.triplets[:, 0], 0])
        rows = related if len(related) else np.arange(len(truth))
        if data.runs:
            rows = index.by_recall(rows, run_index=0, k=k, worst_first=True)
        evenly_spaced = np.linspace(0, len(rows) - 1, min(num_examples, len(rows))).astype(int)
        rows = rows[np.unique(evenly_spaced)]

    examples = []
    for graph in (truth[row] for row in rows.tolist()):
        view = view_image(data, graph)
        picture = None
        try:
            picture = data_url("jpeg", encode_jpeg(graph, _PICTURE_SIDE))
        except InputError as error:  # The boxes then go on a blank canvas.
            view.canvas.problem = view.canvas.problem or str(error)
        examples.append((graph.image_id, picture, view))
    static = files(__package__) / "static"
    page = render_template(
        "report.html",
        name=data.name,
        k=k if k != NEVER else None,
        sections=data.analyses(),
        statistics=index.statistics(),
        examples=examples,
        style=(static / "style.css").read_text("utf-8"),
        script=(static / "hover.js").read_text("utf-8"),
    )
    with atomic_write(path) as file:
        file.write(page)
    return [view.canvas.problem for _, _, view in examples]
