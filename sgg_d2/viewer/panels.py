"""Lay out one image's ground truth and predictions for the templates. Lengths are CSS pixels."""

import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..analysis.misses import CAUSES, Diagnosis
from ..graph.scene_graph import Answer, SceneGraph
from ..io.runs import Run
from ..metrics.matching import NEVER, row_mask
from ..utils.errors import printable
from .canvas import Canvas, upright_image
from .index import ViewerData
from .layout import lay_out_graph, place_tags
from .text import format_score, likely_attributes, object_numbers
from .videos import read_frame


def encode_jpeg(graph: SceneGraph, max_side: int) -> bytes:
    """Return the image, or the video's frame, as a JPEG that is upright, and has no EXIF data."""
    if graph.video_path and not graph.has_image:
        image = Image.fromarray(read_frame(graph.video_path, graph.time or 0))
    else:
        image = upright_image(graph)
    image.thumbnail((max_side, max_side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return content.getvalue()


class Mark(NamedTuple):
    """A model's outcome for a true triplet. `kind` is "hit", "miss", "skipped" or "absent"."""

    kind: str
    model: str
    remark: str


def count_labels(graph: SceneGraph) -> str:
    """Return a text such as "2 objects, 1 triplet"."""
    counts = {"object": len(graph.boxes), "triplet": len(graph.predicates)}
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())


def why_no_prediction(run: Run, image_id: str, prediction: SceneGraph) -> str:
    """Return why a model has no triplet for an image, or "" if it has some."""
    if image_id not in run.predictions.positions:
        return "no answer" if run.predictions.answers else "not in the predictions file"
    return "" if len(prediction.pairs) else "no triplet was predicted"


def _verdict(diagnosis: Diagnosis, row: int, cause: str, model: str, numbers: list[int]) -> Mark:
    """Return the mark of a true triplet of the one image in `diagnosis`."""
    parts = [] if cause == "hit" else [cause]
    if cause in ("hit", "ranked too low") and diagnosis.ranks[row] != NEVER:
        parts.append(f"rank {diagnosis.ranks[row] + 1}")
    elif cause == "wrong predicate":
        names = diagnosis.batch.vocabulary.predicates
        parts.append(f"predicted “{names[diagnosis.pred_predicates[row]]}”")
    elif cause in ("subject or object not found", "wrong class"):
        parts.append(_box_faults(diagnosis, row, cause, numbers))
    kind = {"hit": "hit", "not counted": "skipped"}.get(cause, "miss")
    return Mark(kind, model, ": ".join(parts))


def _box_faults(diagnosis: Diagnosis, row: int, cause: str, numbers: list[int]) -> str:
    """Name the boxes of a true triplet that were not found, or the classes that they were given."""
    truth, classes = diagnosis.batch.gt, diagnosis.batch.vocabulary.objects
    faults = []
    for box in dict.fromkeys([truth.triplets.subjects[row], truth.triplets.objects[row]]):
        name = f"{classes[truth.labels[box]]} {numbers[box]}"
        found = diagnosis.found_classes[box]
        if found < 0:
            faults.append(name)
        elif found != truth.labels[box] and cause == "wrong class":
            faults.append(f"{name} was predicted as “{classes[found]}”")
    return ", ".join(faults) or "one predicted box stands for both"


MAX_LISTED = 300  # boxes and triplets, unless all are asked for
_FONT_SIZE = 12
_MAX_TAGS = 40
_MAX_GRAPH_TRIPLETS = 12
_MAX_LABEL_CHARACTERS = 20
_ARROW = "M{} {}C{} {} {} {} {} {}L{} {} {} {}C{} {} {} {} {} {}"


@dataclass
class TripletLine:
    """A triplet in a panel's list.

    Attributes:
        subject, object: Box indices.
        rank: A prediction's rank, from 1. The ground truth has None.
        is_hit: Whether this is a prediction that hits a ground-truth triplet.
        marks: For the ground truth, each model's outcome.
    """

    subject: int
    predicate: str
    object: int
    score: float | None = None
    rank: int | None = None
    is_hit: bool = False
    marks: list[Mark] = field(default_factory=list)


class Label(NamedTuple):
    """A text in its rectangle."""

    text: str
    centre: np.ndarray
    size: np.ndarray


class Panel:
    """One graph, shown as boxes on the image, as a list of triplets and as a node-link graph.

    Args:
        title, summary: The heading, and the small text beside it.
        graph: Gives the boxes, their classes and their attributes.
        canvas: The image's area.
        lines: The triplets to list.
        min_score: Boxes and triplets are hidden if their score, as it is shown, is lower.
        limit: The most boxes and the most triplets to list, or None for all.

    Attributes:
        nodes: A box index and a label for each object node.
        links: A line, its predicate's label and its SVG path, for each triplet in the graph.
        scores: The scores of all boxes and `lines`, rounded as they are shown.
        hidden: How many triplets are not listed, by the reason.
        notice: Why a model has no triplets.
        answer: A language model's text, and its faults.
        has_box: (N,) False for an object whose box an answer does not give.
        explanations: What each cause of a miss in this panel means.
        hides_unrelated: A box that is in no listed triplet is drawn only while it is pointed at.
    """

    hides_unrelated = False
    notice = ""
    answer: Answer | None = None

    def __init__(
        self,
        title: str,
        summary: str,
        graph: SceneGraph,
        canvas: Canvas,
        lines: list[TripletLine],
        min_score: float,
        limit: int | None,
    ) -> None:
        self.title = title
        self.summary = summary
        self.boxes = canvas.boxes(graph)
        self.has_box = graph.boxes.any(axis=1)
        self.size = canvas.size
        self.explanations: dict[str, str] = {}
        self.numbers = object_numbers(graph)
        self.names = [f"{graph.names.objects[x]} {n}" for x, n in zip(graph.labels, self.numbers)]
        self.attributes = list(map(", ".join, likely_attributes(graph, limit=None)))

        line_scores = [_as_shown(line.score) for line in lines]
        box_scores = list(
            map(_as_shown, [None] * len(self.boxes) if graph.scores is None else graph.scores)
        )
        self.scores = {*line_scores, *box_scores} - {np.inf}
        lines = [line for line, score in zip(lines, line_scores) if score >= min_score]
        self.hidden = {f"with a score below {min_score:g}": len(line_scores) - len(lines)}
        self.lines = lines[:limit]
        self.num_unlisted = len(lines) - len(self.lines)

        # The graph has room for few triplets. Correct predictions get it first.
        drawn = sorted(self.lines, key=lambda line: not line.is_hit)[:_MAX_GRAPH_TRIPLETS]
        self._lay_out_graph(drawn)

        related = _objects_of([*drawn, *self.lines])
        self.related = set(related)
        passing = [index for index, score in enumerate(box_scores) if score >= min_score]
        all_objects = list(dict.fromkeys([*related, *_objects_of(lines), *passing]))
        self.objects = all_objects[: limit and max(limit, len(related))]
        self.num_unlisted_boxes = len(all_objects) - len(self.objects)
        self.num_hidden_boxes = len(self.boxes) - len(all_objects)
        # Large boxes are drawn first, so that the pointer can reach the small ones on top of them.
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1)
        self.by_area = sorted(filter(self.has_box.item, self.objects), key=lambda i: -areas[i])

    def tags(self) -> list[tuple[int, Label]]:
        """Tag boxes with their names if that leaves most of the image free, or else by number."""
        shown = [x for x in self.objects if x in self.related or not self.hides_unrelated]
        shown = list(filter(self.has_box.item, shown))[:_MAX_TAGS]
        for texts in ([self.names[i] for i in shown], [str(self.numbers[i]) for i in shown]):
            texts, sizes = _measure(texts)
            if sizes.prod(axis=1).sum() < self.size.prod() / 6:
                centres = place_tags(self.boxes[shown], sizes, self.size)
                if centres is not None:
                    return list(zip(shown, map(Label, texts, centres, sizes)))
        return []

    def _lay_out_graph(self, lines: list[TripletLine]) -> None:
        objects = _objects_of(lines)
        pairs = [(objects.index(line.subject), objects.index(line.object)) for line in lines]
        names, sizes = _measure([self.names[i] for i in objects])
        predicates, link_sizes = _measure([line.predicate for line in lines])
        centres, link_centres, self.graph_size, arrows = lay_out_graph(sizes, link_sizes, pairs)
        paths = [_ARROW.format(*points.round(1).ravel()) for points in arrows]
        self.nodes = list(zip(objects, map(Label, names, centres, sizes)))
        self.links = list(zip(lines, map(Label, predicates, link_centres, link_sizes), paths))


def _as_shown(score: float | None) -> float:
    """Return a score as it is rounded on the page. What has no score passes any minimum."""
    return np.inf if score is None else float(format_score(score))


class ImageView(NamedTuple):
    """The ground truth's panel and then each model's, and the most predictions that one has."""

    canvas: Canvas
    panels: list[Panel]
    most_predictions: int


def view_image(
    data: ViewerData, truth: SceneGraph, k: int, min_score: float, limit: int | None
) -> ImageView:
    """Lay out an image with the top `k` triplets. The rest is as in Panel, and changes no hit."""
    images = [matcher.prepare(truth) for matcher in data.matchers]
    predictions = [x.prediction for x in images]
    canvas = Canvas(truth, *predictions, boxes_are_upright=data.truth.boxes_are_upright)
    # The dataset may itself be a model's output.
    is_predicted = data.truth.is_predicted or truth.triplet_scores is not None
    title = "Predictions" if is_predicted or truth.scores is not None else "Ground truth"
    truth = images[0].truth if images else truth  # A protocol may turn attributes into triplets.
    gt_lines = [
        TripletLine(x.subject_index, x.predicate, x.object_index, x.score if is_predicted else None)
        for x in truth.triplets()
    ]
    model_panels = []
    causes_seen = set()
    most_predictions = len(gt_lines) if is_predicted else 0
    for matcher, image in zip(data.matchers, images):
        run, diagnosis = matcher.run, matcher.diagnose([image])
        causes = diagnosis.causes(k)
        notice = why_no_prediction(run, truth.image_id, image.prediction)
        for row, (line, cause) in enumerate(zip(gt_lines, causes.tolist())):
            if len(image.prediction.boxes):
                causes_seen.add(cause)
                line.marks.append(_verdict(diagnosis, row, cause, run.name, object_numbers(truth)))
            else:
                line.marks.append(Mark("absent", run.name, notice))
        hits = f"{(causes == 'hit').sum()} of {diagnosis.is_counted.sum()} true triplets"
        summary = f"{run.mode}: {'no predictions' if notice else hits}"
        prediction = replace(image.prediction, vocabulary=diagnosis.batch.vocabulary)
        lines = _predicted_lines(diagnosis, k)
        panel = Panel(run.name, summary, prediction, canvas, lines, min_score, limit)
        panel.hides_unrelated = bool(panel.lines)
        panel.notice, panel.answer = notice, prediction.answer
        competing = int((diagnosis.matcher.pred_rows.scores >= diagnosis.matches.min_score).sum())
        panel.hidden[f"beyond the top {k}"] = competing - len(lines)
        panel.hidden["that the protocol leaves out"] = max(
            len(prediction.predicates) - competing, 0
        )
        model_panels.append(panel)
        most_predictions = max(most_predictions, competing)

    lines = sorted(gt_lines, key=lambda x: -(x.score or 0))[:k] if is_predicted else gt_lines
    first = Panel(title, count_labels(truth), truth, canvas, lines, min_score, limit)
    first.hidden[f"beyond the top {k}"] = len(gt_lines) - len(lines)
    first.explanations = {x: text for x, text in CAUSES.items() if x in causes_seen - {"hit"}}
    return ImageView(canvas, [first, *model_panels], most_predictions)


def _predicted_lines(diagnosis: Diagnosis, k: int) -> list[TripletLine]:
    """Return the predictions that count, best first."""
    rows = diagnosis.matcher.pred_rows
    names = [diagnosis.batch.vocabulary.predicates[x] for x in rows.predicates]
    hits = row_mask(diagnosis.matches.hits.pred, len(rows))
    scores = rows.scores if (rows.scores != 1).any() else [None] * len(rows)  # 1 stands for none
    return [
        TripletLine(rows.subjects[i], names[i], rows.objects[i], scores[i], rank, hits[i])
        for rank, i in enumerate(np.argsort(diagnosis.matcher.pred_ranks)[:k], start=1)
        if rows.scores[i] >= diagnosis.matches.min_score
    ]


def _objects_of(lines: Sequence[TripletLine]) -> list[int]:
    """Return the distinct subjects and objects, in the order in which they first occur."""
    return list(dict.fromkeys(index for line in lines for index in (line.subject, line.object)))


def _measure(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the texts cut to length, and (n, 2) their sizes, guessed for the browser's font."""
    limit = _MAX_LABEL_CHARACTERS  # The cut is in the middle, so that an object keeps its number.
    cut = [x if len(x) <= limit else f"{x[: limit - 7]}…{x[-6:]}" for x in map(printable, texts)]
    sizes = [(_FONT_SIZE * sum(map(_em_width, text)) + 10, _FONT_SIZE + 7) for text in cut]
    return cut, np.reshape(sizes, (-1, 2))


def _em_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "mwMW…":
        return 1.0
    if character in " iljtfr.,'":
        return 0.36
    return 0.74 if character.isupper() else 0.63
