"""One image's truth and predictions, laid out for the templates. Lengths are CSS pixels."""

import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ..analysis.misses import CAUSES, HIT, judge
from ..datasets.runs import Run
from ..graph import SceneGraph
from ..utils.errors import printable
from .layout import Ends, canvas_size, lay_out_graph, place_tags, unfold
from .palette import colour_of

SIDE = 480
_MOST_BOXES, _MOST_TAGS, _IN_GRAPH, _MOST_LISTED = 300, 40, 12, 300
_FONT, _LONGEST = 12, 28


@dataclass
class Line:
    """A triplet in a list. `marks` has a kind, a model's name and a remark for each verdict."""

    subject: int
    predicate: str
    object: int
    score: float | None = None
    rank: int | None = None
    marks: list[tuple[str, str, str]] = field(default_factory=list)


def jpeg(graph: SceneGraph, side: int) -> bytes:
    """The pixels as stored. It has no EXIF data, by which a browser would turn it."""
    image = Image.fromarray(graph.read_image())
    image.thumbnail((side, side))
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()


def scaled(graph: SceneGraph, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes on a canvas of this `size` when its long side is SIDE, and that canvas."""
    boxes = graph.boxes * np.tile(size, 2) if graph.normalized else graph.boxes
    scale = SIDE / size.max()
    return (boxes.clip(0, np.tile(size, 2)) * scale).round(1), (size * scale).clip(min=1).round(1)


def _label(text: str) -> tuple[str, tuple[float, float]]:
    """The text, cut to length, and its size. The browser picks the font, so that is a guess."""
    text = printable(text)
    text = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"

    def width(character: str) -> float:
        if unicodedata.east_asian_width(character) in "WF" or character in "mwMW…":
            return 1.0
        return 0.36 if character in " iljtfr.,'" else 0.74 if character.isupper() else 0.63

    return text, (_FONT * sum(map(width, text)) + 10, _FONT + 7)


def _labels(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    made = list(map(_label, texts))
    return [text for text, _ in made], np.reshape([size for _, size in made], (-1, 2))


def _placed(text: str, centre: np.ndarray, size: np.ndarray, **more: Any) -> dict[str, Any]:
    return {"text": text, "centre": centre.round(1), "size": size.round(1), **more}


class Panel:
    """Some of a graph's boxes on the photo, and its `lines` as a list and a node-link graph."""

    def __init__(
        self,
        title: str,
        summary: str,
        graph: SceneGraph,
        size: np.ndarray,
        lines: list[Line],
        objects: Sequence[int],
    ) -> None:
        self.title, self.summary, self.lines = title, summary, lines[:_MOST_LISTED]
        self.unlisted = len(lines) - len(self.lines)
        self.boxes, self.size = scaled(graph, size)
        self.names = [f"{graph.names.objects[x]} {i + 1}" for i, x in enumerate(graph.labels)]
        scores = graph.attribute_scores
        self.attributes = [
            ", ".join(
                graph.names.attributes[graph.attributes[row, 1]]
                for row in rows
                if scores is None or scores[row] >= 0.25
            )
            for rows in graph.attribute_rows()
        ]
        hit_first = sorted(self.lines, key=lambda x: x.rank is None or not x.marks)
        drawn = [x for x in self.lines if any(x is y for y in hit_first[:_IN_GRAPH])]
        self.undrawn = len(lines) - len(drawn)
        ends = [end for x in [*drawn, *self.lines] for end in (x.subject, x.object)]
        self.objects = list(dict.fromkeys([*ends, *objects]))[:_MOST_BOXES]
        self.related = set(ends)
        # Large boxes first, so that the pointer can reach the small ones on top of them.
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1)
        self.by_area = sorted(self.objects, key=lambda index: -areas[index])
        self.tags = self._tags(self.objects[:_MOST_TAGS])
        self._graph(drawn)

    def _tags(self, objects: list[int]) -> list[dict[str, Any]]:
        """With names while those leave most of the photo free, and else with numbers alone."""
        for texts in ([self.names[i] for i in objects], [str(i + 1) for i in objects]):
            texts, sizes = _labels(texts)
            fits = sizes.prod(axis=1).sum() < self.size.prod() / 6
            if fits and (places := place_tags(self.boxes[objects], sizes, self.size)) is not None:
                return [_placed(*x[1:], index=x[0]) for x in zip(objects, texts, places, sizes)]
        return []

    def _graph(self, lines: list[Line]) -> None:
        objects = list(dict.fromkeys(end for x in lines for end in (x.subject, x.object)))
        ends: Ends = [(objects.index(x.subject), objects.index(x.object)) for x in lines]
        own, ends = unfold(len(objects), ends)
        objects = [objects[i] for i in own]
        names, node_sizes = _labels([self.names[i] for i in objects])
        words, link_sizes = _labels([x.predicate for x in lines])
        layout = lay_out_graph(node_sizes, link_sizes, ends)
        self.graph_size = layout.size.round(1)
        self.nodes = [
            _placed(*x[1:], index=x[0]) for x in zip(objects, names, layout.objects, node_sizes)
        ]
        self.links = [
            _placed(*x[2:], line=x[0], paths=[_path(curve) for curve in x[1]])
            for x in zip(lines, layout.curves, words, layout.predicates, link_sizes)
        ]

    colour = staticmethod(colour_of)


def _path(curve: np.ndarray) -> str:
    return "M{:.1f} {:.1f}C{:.1f} {:.1f} {:.1f} {:.1f} {:.1f} {:.1f}".format(*curve.ravel())


def panels(truth: SceneGraph, runs: Sequence[Run], k: int, min_score: float) -> list[Panel]:
    """The truth's, then each model's with its best `k` triplets that reach `min_score`."""
    predictions = [run.of(truth) for run in runs]
    size = canvas_size(truth, *predictions)
    true = [Line(x.subject_index, x.predicate, x.object_index, x.score) for x in truth.triplets()]
    result = []
    for run, prediction in zip(runs, predictions):
        found, names = judge(truth, prediction, run.limit), run.names.predicates
        rows = found.rows[np.flatnonzero(found.rows.scores >= min_score)[:k]]
        causes = found.causes(len(rows))
        for line, cause, rank, said in zip(true, causes, found.ranks, found.said):
            remark = f"rank {rank + 1}" if rank < len(found.rows) else ""
            remark = remark or (f"said “{names[said]}”" if said >= 0 else "")
            text = remark if cause == HIT else ": ".join(filter(None, [CAUSES[cause], remark]))
            line.marks.append(("hit" if cause == HIT else "miss", run.name, text))
        lines = [
            Line(s, names[p], o, score, rank + 1, [("hit", "", "hit")] * bool(hit))
            for rank, (s, p, o, score, hit) in enumerate(
                zip(
                    rows.subjects,
                    rows.predicates,
                    rows.objects,
                    rows.scores,
                    found.hits.any(axis=0),
                )
            )
        ]
        hits = f"{(causes == HIT).sum()} of {len(true)} true triplets"
        hits = hits if truth.image_id in run.predictions.positions else "the file lacks this image"
        boxes = [] if len(found.rows) else _reaching(prediction, min_score)
        result.append(Panel(run.name, f"{run.mode}: {hits}", prediction, size, lines, boxes))
    if truth.triplet_scores is not None:  # the dataset is itself a model's output
        true = [x for x in true if (x.score or 0) >= min_score][:k]
    title = "Truth" if truth.scores is None else "Predictions"
    summary = f"{len(truth.boxes)} boxes, {len(truth.predicates)} triplets"
    return [Panel(title, summary, truth, size, true, _reaching(truth, min_score)), *result]


def _reaching(graph: SceneGraph, min_score: float) -> list[int]:
    scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
    return np.flatnonzero(scores >= min_score).tolist()
