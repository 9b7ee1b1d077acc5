"""Generated pictures of shapes, with attributes and spatial relations. The demo's data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..formats.jsonl import write_jsonl
from ..graph import SceneGraph
from ..vocabulary import Vocabulary

SIZE = 128
_COLOURS = {
    "red": (220, 60, 50),
    "green": (60, 170, 80),
    "blue": (60, 100, 220),
    "yellow": (230, 200, 50),
}
_SIZES = {"small": (18, 27), "large": (34, 44)}
VOCABULARY = Vocabulary(
    objects=["circle", "square", "triangle"],
    predicates=["left of", "right of", "above", "below", "overlaps"],
    attributes=[*_COLOURS, *_SIZES],
)
_NEAR = 16  # shapes further apart than this many pixels are not related
_MOST_HIDDEN = 0.25  # of the smaller of two boxes


def _place(rng: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    """3 to 6 square boxes, (n, 4), none much hidden by another, and their sizes by name."""
    boxes, sizes = np.zeros((0, 4), dtype=np.int64), []
    count = rng.integers(3, 7)
    for _ in range(100):
        size = str(rng.choice(list(_SIZES)))
        side = rng.integers(*_SIZES[size], endpoint=True)
        corner = rng.integers(0, SIZE - side, size=2)
        shared = np.minimum(boxes[:, 2:], corner + side) - np.maximum(boxes[:, :2], corner)
        smaller = np.minimum(boxes[:, 2] - boxes[:, 0], side) ** 2
        if (shared.clip(min=0).prod(axis=1) <= _MOST_HIDDEN * smaller).all():
            boxes = np.vstack([boxes, [*corner, *(corner + side)]])
            sizes.append(size)
        if len(boxes) == count:
            break
    return boxes, sizes


def _mask(shape: str, box: np.ndarray) -> np.ndarray:
    """(SIZE, SIZE) bool."""
    image = Image.new("1", (SIZE, SIZE))
    draw = ImageDraw.Draw(image)
    x1, y1, x2, y2 = (box - [0, 0, 1, 1]).tolist()
    if shape == "triangle":
        draw.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], fill=1)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)([x1, y1, x2, y2], fill=1)
    return np.array(image)


def _predicate(s: int, o: int, boxes: np.ndarray, masks: list[np.ndarray]) -> str | None:
    if (masks[s] & masks[o]).sum() >= 20:
        return "overlaps"
    gap = np.maximum(boxes[s, :2], boxes[o, :2]) - np.minimum(boxes[s, 2:], boxes[o, 2:])
    if gap.max() > _NEAR:
        return None
    dx, dy = (boxes[o] - boxes[s]).reshape(2, 2).sum(axis=0)
    if abs(dx) >= abs(dy):
        return "left of" if dx > 0 else "right of"
    return "above" if dy > 0 else "below"


def generate_picture(rng: np.random.Generator, path: Path) -> SceneGraph:
    """Save a picture at `path`, and return its labels."""
    boxes, sizes = _place(rng)
    shapes = rng.choice(list(VOCABULARY.objects), len(boxes)).tolist()
    colours = rng.choice(list(_COLOURS), len(boxes)).tolist()
    masks = [_mask(shape, box) for shape, box in zip(shapes, boxes)]
    pixels = np.full((SIZE, SIZE, 3), rng.integers(200, 250), dtype=np.uint8)
    for mask, colour in zip(masks, colours):
        inside = np.logical_and.reduce([np.roll(mask, d, a) for d in (-1, 1) for a in (0, 1)])
        pixels[mask] = 30  # an outline, so that shapes of one colour stay apart
        pixels[mask & inside] = _COLOURS[colour] + rng.integers(-20, 21, size=3)
    Image.fromarray(pixels).save(path, compress_level=1)

    count = len(boxes)
    relations = [
        (s, o, VOCABULARY.predicates.index(name))
        for s in range(count)
        for o in range(count)
        if s != o and (name := _predicate(s, o, boxes, masks))
    ]
    attributes = VOCABULARY.ids("attributes", [x for both in zip(sizes, colours) for x in both])
    return SceneGraph.from_relations(
        relations,
        vocabulary=VOCABULARY,
        image_id=path.stem,
        image_path=str(path),
        width=SIZE,
        height=SIZE,
        boxes=boxes,
        labels=VOCABULARY.ids("objects", shapes),
        attributes=np.column_stack([np.arange(count).repeat(2), attributes]),
    )


def write_shapes(path: Path, count: int, seed: int) -> None:
    """Write a JSON Lines dataset, with its pictures in a folder of the same name beside it."""
    folder = path.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    def graphs() -> Iterator[SceneGraph]:
        for index in range(count):
            yield generate_picture(rng, folder / f"{index:04d}.png")

    write_jsonl(path, graphs(), vocabulary=VOCABULARY)
