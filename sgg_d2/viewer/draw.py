"""A picture's boxes beside its graph, in matching colours."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

from ..files import writing
from ..graph import SceneGraph, Triplet

# Without parse_math, a name with $ stays text.
_PLAIN: dict[str, Any] = {"parse_math": False, "ha": "center", "va": "center"}


def draw_scene_graph(
    graph: SceneGraph, path: Path, *, min_score: float = 0.5, min_attribute_score: float = 0.25
) -> None:
    """Save the objects and triplets that reach `min_score`, one triplet for each two objects."""
    sure = np.ones(len(graph.boxes), bool) if graph.scores is None else graph.scores >= min_score
    objects = np.flatnonzero(sure).tolist()
    triplets: dict[frozenset, Triplet] = {}
    for triplet in graph.triplets():
        ends = frozenset((triplet.subject_index, triplet.object_index))
        score = 1.0 if triplet.score is None else triplet.score
        if score >= min_score and len(ends) == 2 and ends.issubset(objects):
            triplets.setdefault(ends, triplet)

    colours = [colormaps["Dark2"](number % 8) for number in range(len(objects))]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.25])
    _draw_boxes(left, graph, objects, colours)
    labels = [_describe(graph, index, min_attribute_score) for index in objects]
    _draw_graph(right, graph, objects, labels, colours, list(triplets.values()))
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=100)


def _describe(graph: SceneGraph, index: int, min_score: float) -> str:
    rows = graph.attributes[:, 0] == index
    if graph.attribute_scores is not None:
        rows &= graph.attribute_scores >= min_score
    attributes = ", ".join(graph.names.attributes[i] for i in sorted(graph.attributes[rows, 1]))
    return f"{graph.names.objects[graph.labels[index]]}\n{attributes}".strip()


def _tag(axes: Axes, point: Any, text: str, colour: tuple, pad: float) -> None:
    box = {"boxstyle": f"round,pad={pad}", "facecolor": colour, "edgecolor": "none"}
    x, y = point
    axes.text(x, y, text, color="white", weight="bold", size=9, bbox=box, zorder=3, **_PLAIN)


def _draw_boxes(axes: Axes, graph: SceneGraph, objects: list[int], colours: list[tuple]) -> None:
    image = graph.read_image()
    axes.imshow(image, extent=(0, image.shape[1], image.shape[0], 0), interpolation="lanczos")
    axes.set_axis_off()
    for number, (index, colour) in enumerate(zip(objects, colours), start=1):
        x1, y1, x2, y2 = graph.boxes[index]
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, lw=2))
        _tag(axes, (x1, y1), str(number), colour, pad=0.2)


def _ring(centres: np.ndarray) -> np.ndarray:
    """(n, 2) evenly spaced points on a circle, each near its own side of the picture."""
    if not len(centres):
        return centres
    offsets = centres - centres.mean(axis=0)
    angles = np.arctan2(-offsets[:, 1], offsets[:, 0])
    even = 2 * np.pi * angles.argsort().argsort() / len(angles)
    even += np.angle(np.exp(1j * (angles - even)).sum())
    return np.column_stack([np.cos(even), np.sin(even)])


def _draw_graph(
    axes: Axes,
    graph: SceneGraph,
    objects: list[int],
    labels: list[str],
    colours: list[tuple],
    triplets: list[Triplet],
) -> None:
    axes.set(xlim=(-1.35, 1.35), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    points = _ring(graph.boxes[objects].reshape(-1, 2, 2).mean(axis=1))
    for number, (point, label, colour) in enumerate(zip(points, labels, colours), start=1):
        _tag(axes, point, f"{number} {label}", colour, pad=0.4)
    nodes = [text.get_bbox_patch() for text in axes.texts]
    assert isinstance(axes.figure, Figure)
    axes.figure.draw_without_rendering()  # gives the nodes their extent, at which arrows stop

    taken = np.array(points)
    for triplet in triplets:
        s, o = objects.index(triplet.subject_index), objects.index(triplet.object_index)
        style: dict = {"arrowstyle": "-|>", "mutation_scale": 16, "color": colours[s], "lw": 1.6}
        axes.add_patch(
            FancyArrowPatch(points[s], points[o], patchA=nodes[s], patchB=nodes[o], **style)
        )
        # Of a few places along the arrow, the one furthest from the labels so far.
        places = points[s] + np.array([[0.5], [0.35], [0.65]]) * (points[o] - points[s])
        place = places[np.linalg.norm(places[:, None] - taken, axis=2).min(axis=1).argmax()]
        taken = np.vstack([taken, place])
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
        axes.text(place[0], place[1], triplet.predicate, size=10, bbox=backing, zorder=2, **_PLAIN)
