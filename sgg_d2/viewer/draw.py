"""A picture's boxes beside its graph, in matching colours. Lengths are in points."""

import io
import logging
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path as Curve
from matplotlib.text import Text
from PIL import Image

from ..graph import SceneGraph, Triplet
from ..utils.errors import check_choice, printable
from ..utils.files import atomic_write
from ..utils.images import decode_photo
from ..utils.orientation import AS_STORED, upright_boxes, upright_pixels
from .fonts import families_for
from .layout import COLUMN_GAP, canvas_size, lay_out_graph, place_tags, unfold
from .palette import colour_of

logger = logging.getLogger(__name__)

FORMATS = ("png", "svg")
MAX_OBJECTS, MAX_TRIPLETS, MAX_ATTRIBUTES = 60, 30, 3
_PHOTO_SIDE, _MARGIN, _DPI = 400.0, 10.0, 110


@dataclass
class Shown:
    """The indices of the objects to draw, their attributes' names, and the triplets."""

    objects: list[int]
    attributes: list[str]
    triplets: list[Triplet]


def choose(graph: SceneGraph, min_score: float, min_attribute_score: float) -> Shown:
    """What reaches the scores, and of that no more than can be read."""
    sure = np.ones(len(graph.boxes), bool) if graph.scores is None else graph.scores >= min_score
    triplets = [
        x
        for x in graph.triplets()
        if sure[[x.subject_index, x.object_index]].all()
        and (x.score is None or x.score >= min_score)
    ][:MAX_TRIPLETS]
    related = [index for x in triplets for index in (x.subject_index, x.object_index)]
    objects = sorted(list(dict.fromkeys([*related, *np.flatnonzero(sure).tolist()]))[:MAX_OBJECTS])
    scores, attributes, rows = graph.attribute_scores, [], graph.attribute_rows()
    for index in objects:
        own = [row for row in rows[index] if scores is None or scores[row] >= min_attribute_score]
        ids = sorted(graph.attributes[own[:MAX_ATTRIBUTES], 1])
        attributes.append(", ".join(graph.names.attributes[i] for i in ids))
    return Shown(objects, attributes, triplets)


def draw_scene_graph(graph: SceneGraph, path: Path, **options: Any) -> None:
    """Save `render`'s picture, in the format that `path` ends in."""
    check_choice(f"{path}: the picture's format", kind := path.suffix[1:].lower(), FORMATS)
    content = render(graph, kind, **options)
    with atomic_write(path) as file:
        file.write(content)


def render(
    graph: SceneGraph,
    kind: str,
    *,
    min_score: float = 0.0,
    min_attribute_score: float = 0.25,
    upright: bool = True,
) -> bytes:
    """A PNG or an SVG. With `upright`, the photo and its boxes are turned by its EXIF data."""
    # Text stays text in an SVG, where the browser finds fonts of its own.
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        shown = choose(graph, min_score, min_attribute_score)
        figure = make_figure(graph, shown, upright, warn=kind != "svg")
        figure.savefig(content := io.BytesIO(), format=kind, dpi=_DPI)
    return content.getvalue()


def make_figure(graph: SceneGraph, shown: Shown, upright: bool = True, warn: bool = True) -> Figure:
    figure = Figure(dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    names = [
        f"{_wrapped(f'{i + 1} {graph.names.objects[graph.labels[i]]}')}\n{_wrapped(words)}".strip()
        for i, words in zip(shown.objects, shown.attributes)
    ]
    predicates = [_wrapped(x.predicate) for x in shown.triplets]
    families, missing = families_for("".join([*names, *predicates]))
    if missing and warn:
        logger.warning(
            f"No installed font has the characters {missing[:10]}; install Noto, or use SVG."
        )
    colours = list(map(colour_of, shown.objects))
    pixels, boxes, size = _photo(graph, upright)
    boxes = boxes[shown.objects]

    tags = _Labels(axes, names, colours, families, size=8, pad=2)
    position = {index: number for number, index in enumerate(shown.objects)}
    own, ends = unfold(
        len(names), [(position[x.subject_index], position[x.object_index]) for x in shown.triplets]
    )
    nodes = _Labels(
        axes, [names[i] for i in own], [colours[i] for i in own], families, size=10, pad=4
    )
    links = _Labels(axes, predicates, [None] * len(predicates), families, size=10, pad=2)
    # A very thin photo gets room beside it, and a crowded one is drawn larger.
    scale = max(_PHOTO_SIDE / size.max(), (4 * tags.sizes.prod(axis=1).sum()) ** 0.5 / size.max())
    while True:
        area = np.maximum(size * scale, size.max() * scale / 3)
        if (places := place_tags(boxes * scale, tags.sizes, area)) is not None:
            break
        scale *= 1.25
    _draw_photo(axes, pixels, size * scale, boxes * scale, colours, tags, places)

    layout = lay_out_graph(nodes.sizes, links.sizes, ends)
    corner = np.array([area[0] + COLUMN_GAP, max(area[1] - layout.size[1], 0) / 2])
    nodes.move_to(layout.objects + corner)
    links.move_to(layout.predicates + corner)
    for (subject, _), halves in zip(ends, layout.curves + corner):
        for points, head in zip(halves, ("-", "-|>")):
            curve = Curve(points, [Curve.MOVETO, *[Curve.CURVE4] * 3])
            style: dict[str, Any] = {"color": colours[subject], "lw": 1.3, "mutation_scale": 10}
            axes.add_patch(FancyArrowPatch(path=curve, arrowstyle=head, **style))

    width, height = np.maximum(area, corner + layout.size) + _MARGIN
    axes.set(xlim=(-_MARGIN, width), ylim=(height, -_MARGIN), aspect="auto")
    figure.set_size_inches((width + _MARGIN) / 72, (height + _MARGIN) / 72)
    return figure


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 24, max_lines=3, placeholder=" …")


def _photo(graph: SceneGraph, upright: bool) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The pixels if there are any, the boxes on them, and the width and height."""
    pixels, orientation = None, AS_STORED
    if graph.has_picture:
        pixels, orientation = decode_photo(graph.image_bytes(), graph.image_path or graph.image_id)
        size = np.array(pixels.shape[1::-1], float)
    else:
        size = canvas_size(graph)
    boxes = graph.boxes * np.tile(size, 2) if graph.normalized else graph.boxes
    boxes = boxes.clip(0, np.tile(size, 2))
    if pixels is not None and upright:
        pixels, boxes = upright_pixels(pixels, orientation), upright_boxes(boxes, size, orientation)
        size = np.array(pixels.shape[1::-1], float)
    return pixels, boxes, size


class _Labels:
    """Texts on a colour, or on white if that is None. `sizes` is (n, 2)."""

    def __init__(
        self,
        axes: Axes,
        texts: Sequence[str],
        colours: Sequence[str | None],
        families: list[str],
        size: int,
        pad: float,
    ) -> None:
        self._texts: list[Text] = []
        for text, colour in zip(texts, colours):
            box = {"boxstyle": f"round,pad={pad / size}", "fc": colour or "white", "ec": "none"}
            style: dict[str, Any] = {"color": "white" if colour else "#222222", "bbox": box}
            # Without parse_math, a name with $ stays text.
            style.update(parse_math=False, ha="center", va="center", family=families, size=size)
            self._texts.append(axes.text(0, 0, text, zorder=4, **style))
        extents = [x.get_window_extent().size for x in self._texts]
        self.sizes = np.reshape(extents, (-1, 2)) * 72 / _DPI + 2 * pad

    def move_to(self, centres: np.ndarray) -> None:
        for text, (x, y) in zip(self._texts, centres):
            text.set_position((x, y))


def _draw_photo(
    axes: Axes,
    pixels: np.ndarray | None,
    size: np.ndarray,
    boxes: np.ndarray,
    colours: list[str],
    tags: _Labels,
    places: np.ndarray,
) -> None:
    if pixels is None:
        axes.add_patch(Rectangle((0, 0), *size, facecolor="#f1f3f5"))
    else:
        image = Image.fromarray(pixels)
        image.thumbnail(tuple(np.ceil(size * 2 * _DPI / 72)))
        axes.imshow(image, extent=(0, size[0], size[1], 0), interpolation="lanczos")
    tags.move_to(places)
    for box, colour, centre, half in zip(boxes, colours, places, tags.sizes / 2):
        for edge, width, layer in (("white", 3, 1), (colour, 1.8, 2)):
            outline: dict[str, Any] = {"fill": False, "ec": edge, "lw": width, "zorder": layer}
            axes.add_patch(Rectangle(tuple(box[:2]), *(box[2:] - box[:2]), **outline))
        corners = box[[[0, 1], [2, 1], [0, 3], [2, 3]]]
        corner = corners[np.linalg.norm(corners - centre, axis=1).argmin()]
        if (abs(corner - centre) > half + 1).any():  # a tag that had to move points at its box
            axes.plot(*zip(centre, corner), color=colour, lw=1, zorder=3)
