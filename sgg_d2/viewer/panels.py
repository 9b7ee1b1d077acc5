"""Lay out one image's ground truth and predictions for the templates. Lengths are CSS pixels."""

import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..analysis.misses import CAUSES, HIT, TOO_LOW, diagnose_image
from ..datasets.runs import Run
from ..graph import SceneGraph
from ..utils.errors import printable
from .layout import boxes_on_canvas, canvas_size, lay_out_graph, place_tags, unfold
from .palette import colour_of
from .text import MIN_ATTRIBUTE_SCORE

_PHOTO_SIDE = 480
_FONT_SIZE = 12
_MAX_BOXES = 300
_MAX_TAGS = 40
_MAX_GRAPH_TRIPLETS = 12
_MAX_LISTED_TRIPLETS = 300
_MAX_LABEL_CHARACTERS = 28


class Mark(NamedTuple):
    """A tick or a cross beside a triplet. `kind` is "hit" or "miss", and `model` may be empty."""

    kind: str
    model: str
    remark: str


@dataclass
class TripletLine:
    """A triplet in a panel's list.

    Attributes:
        subject, object: Box indices.
        rank: A prediction's rank, from 1. The ground truth has None.
        marks: For the ground truth, each model's outcome. A prediction has one mark if it hits.
    """

    subject: int
    predicate: str
    object: int
    score: float | None = None
    rank: int | None = None
    marks: list[Mark] = field(default_factory=list)

    @property
    def is_correct_prediction(self) -> bool:
        """Whether this is a prediction that hits a ground-truth triplet."""
        return self.rank is not None and bool(self.marks)


class Label(NamedTuple):
    """A text in its rectangle."""

    text: str
    centre: np.ndarray
    size: np.ndarray


class Panel:
    """One graph, shown as boxes on the photo, as a node-link graph and as a list of triplets.

    Args:
        title, summary: The heading, and the small text beside it.
        graph: Gives the boxes, their classes and their attributes.
        image_size: The image's width and height, in pixels.
        lines: The triplets to list.
        other_objects: The indices of boxes to draw even if they are in no listed triplet.

    Attributes:
        tags, nodes: A box index and a label for each tag on the photo, and each object node.
        links: A line, its predicate's label and its two SVG paths, for each triplet in the graph.
    """

    colour = staticmethod(colour_of)

    def __init__(
        self,
        title: str,
        summary: str,
        graph: SceneGraph,
        image_size: np.ndarray,
        lines: list[TripletLine],
        other_objects: Sequence[int],
    ) -> None:
        self.title = title
        self.summary = summary
        self.lines = lines[:_MAX_LISTED_TRIPLETS]
        self.num_unlisted = len(lines) - len(self.lines)
        self.boxes, self.size = scale_to_panel(graph, image_size)
        self.names = [f"{graph.names.objects[x]} {i + 1}" for i, x in enumerate(graph.labels)]
        self.attributes = [_attribute_text(graph, rows) for rows in graph.attribute_rows()]

        # The graph has room for few triplets. Correct predictions get it first.
        order = np.argsort([not line.is_correct_prediction for line in self.lines], kind="stable")
        drawn = [self.lines[index] for index in sorted(order[:_MAX_GRAPH_TRIPLETS])]
        self.num_undrawn = len(lines) - len(drawn)
        self._lay_out_graph(drawn)

        related = _objects_of([*drawn, *self.lines])
        self.related = set(related)
        self.objects = list(dict.fromkeys([*related, *other_objects]))[:_MAX_BOXES]
        # Large boxes are drawn first, so that the pointer can reach the small ones on top of them.
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1)
        self.by_area = sorted(self.objects, key=lambda index: -areas[index])
        self.tags = self._place_tags(self.objects[:_MAX_TAGS])

    def _place_tags(self, objects: list[int]) -> list[tuple[int, Label]]:
        """Tag boxes with their names if that leaves most of the photo free, or else by number."""
        for texts in ([self.names[i] for i in objects], [str(i + 1) for i in objects]):
            texts, sizes = _measure(texts)
            if sizes.prod(axis=1).sum() < self.size.prod() / 6:
                centres = place_tags(self.boxes[objects], sizes, self.size)
                if centres is not None:
                    return list(zip(objects, _labels(texts, centres, sizes)))
        return []

    def _lay_out_graph(self, lines: list[TripletLine]) -> None:
        objects = _objects_of(lines)
        pairs = [(objects.index(line.subject), objects.index(line.object)) for line in lines]
        node_objects, node_pairs = unfold(len(objects), pairs)
        objects = [objects[i] for i in node_objects]
        names, name_sizes = _measure([self.names[i] for i in objects])
        predicates, predicate_sizes = _measure([line.predicate for line in lines])
        layout = lay_out_graph(name_sizes, predicate_sizes, node_pairs)
        paths = [list(map(_svg_path, curves)) for curves in layout.curves]
        self.graph_size = layout.size.round(1)
        self.nodes = list(zip(objects, _labels(names, layout.objects, name_sizes)))
        self.links = list(
            zip(lines, _labels(predicates, layout.predicates, predicate_sizes), paths)
        )


def make_panels(truth: SceneGraph, runs: Sequence[Run], k: int, min_score: float) -> list[Panel]:
    """Return the ground truth's panel, then each run's with its top `k` that reach `min_score`."""
    predictions = [run.prediction_for(truth) for run in runs]
    size = canvas_size(truth, *predictions)
    gt_lines = [
        TripletLine(x.subject_index, x.predicate, x.object_index, x.score) for x in truth.triplets()
    ]
    model_panels = []
    for run, prediction in zip(runs, predictions):
        diagnosis = diagnose_image(truth, prediction, run.limit)
        rows = diagnosis.rows[np.flatnonzero(diagnosis.rows.scores >= min_score)[:k]]
        causes = diagnosis.causes(len(rows))
        for line, cause, rank, predicate in zip(
            gt_lines, causes, diagnosis.ranks, diagnosis.pred_predicates
        ):
            line.marks.append(_outcome(run, cause, rank, predicate))
        is_hit = diagnosis.hits.any(axis=0)
        lines = [
            TripletLine(
                subject=rows.subjects[i],
                predicate=run.names.predicates[rows.predicates[i]],
                object=rows.objects[i],
                score=rows.scores[i],
                rank=i + 1,
                marks=[Mark("hit", "", "hit")] if is_hit[i] else [],
            )
            for i in range(len(rows))
        ]
        summary = f"{run.mode}: {(causes == HIT).sum()} of {len(gt_lines)} true triplets"
        if truth.image_id not in run.predictions.positions:
            summary = f"{run.mode}: the file lacks this image"
        boxes = [] if len(diagnosis.rows) else _boxes_reaching(prediction, min_score)
        model_panels.append(Panel(run.name, summary, prediction, size, lines, boxes))

    if truth.triplet_scores is not None:  # The dataset is itself a model's output.
        gt_lines = [line for line in gt_lines if (line.score or 0) >= min_score][:k]
    title = "Ground truth" if truth.scores is None else "Predictions"
    summary = f"{len(truth.boxes)} boxes, {len(truth.predicates)} triplets"
    boxes = _boxes_reaching(truth, min_score)
    return [Panel(title, summary, truth, size, gt_lines, boxes), *model_panels]


def encode_jpeg(graph: SceneGraph, max_side: int) -> bytes:
    """Return the photo as a JPEG. It has no EXIF data, so a browser shows the pixels as stored."""
    image = Image.fromarray(graph.read_image())
    image.thumbnail((max_side, max_side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return content.getvalue()


def scale_to_panel(graph: SceneGraph, image_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and `image_size`, scaled so that the image's long side fills a panel."""
    scale = _PHOTO_SIDE / image_size.max()
    boxes = boxes_on_canvas(graph, image_size) * scale
    return boxes.round(1), (image_size * scale).clip(min=1).round(1)


def _outcome(run: Run, cause: int, rank: int, pred_predicate: int) -> Mark:
    """Say how a run did on one ground-truth triplet. The arguments are from `ImageDiagnosis`."""
    if cause == HIT:
        return Mark("hit", run.name, f"rank {rank + 1}")
    remark = CAUSES[cause]
    if cause == TOO_LOW:
        remark += f": rank {rank + 1}"
    elif pred_predicate >= 0:
        remark += f": predicted “{run.names.predicates[pred_predicate]}”"
    return Mark("miss", run.name, remark)


def _boxes_reaching(graph: SceneGraph, min_score: float) -> list[int]:
    scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
    return np.flatnonzero(scores >= min_score).tolist()


def _objects_of(lines: Sequence[TripletLine]) -> list[int]:
    """Return the distinct subjects and objects, in the order in which they first occur."""
    return list(dict.fromkeys(index for line in lines for index in (line.subject, line.object)))


def _attribute_text(graph: SceneGraph, rows: list[int]) -> str:
    if graph.attribute_scores is not None:
        rows = [row for row in rows if graph.attribute_scores[row] >= MIN_ATTRIBUTE_SCORE]
    return ", ".join(graph.names.attributes[graph.attributes[row, 1]] for row in rows)


def _measure(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the texts cut to length, and (n, 2) their sizes, guessed for the browser's font."""
    limit = _MAX_LABEL_CHARACTERS
    cut = [x if len(x) <= limit else f"{x[: limit - 1]}…" for x in map(printable, texts)]
    sizes = [(_FONT_SIZE * sum(map(_em_width, text)) + 10, _FONT_SIZE + 7) for text in cut]
    return cut, np.reshape(sizes, (-1, 2))


def _em_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "mwMW…":
        return 1.0
    if character in " iljtfr.,'":
        return 0.36
    return 0.74 if character.isupper() else 0.63


def _labels(texts: Sequence[str], centres: np.ndarray, sizes: np.ndarray) -> list[Label]:
    return list(map(Label, texts, centres.round(1), sizes.round(1)))


def _svg_path(curve: np.ndarray) -> str:
    return "M{:.1f} {:.1f}C{:.1f} {:.1f} {:.1f} {:.1f} {:.1f} {:.1f}".format(*curve.ravel())
