"""Dividing images between training and validation, so that no image is on both sides."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from detectron2.data import DatasetCatalog
from PIL import Image

from ..catalog import load_dataset
from ..graph.scene_graph import SceneGraph
from ..utils.errors import InputError
from ..utils.files import digest
from ..utils.images import decode_with_orientation, upright_pixels
from ..utils.system import run_in_threads

logger = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "training")
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
_MOST_HELD_OUT = 500
_THUMBNAIL_SIZE = (16, 16)
_TOLERANCE = 4  # of 255, for each value of the thumbnails of two copies


def _has_splits(name: str) -> bool:
    """Return whether `name` is a file that is divided into splits, and names none of them."""
    if name in DatasetCatalog:
        return False
    dataset = load_dataset(name)
    return dataset.has_splits and not dataset.split


def find_split(name: str, splits: Sequence[str]) -> str | None:
    """Return `name` followed by the first of `splits` that the file is divided into, or None."""
    for split in splits if _has_splits(name) else ():
        with suppress(InputError):
            if len(load_dataset(f"{name}#{split}")):
                return f"{name}#{split}"
    return None


def with_split(name: str, splits: Sequence[str]) -> str:
    """Return `name` if it is a single set, and otherwise the first of its `splits`."""
    if not _has_splits(name):
        return name
    chosen = find_split(name, splits)
    if chosen is None:
        raise InputError(f"{name} has splits, but no {splits[0]!r}; name one as {name}#SPLIT")
    count, total = len(load_dataset(chosen)), len(load_dataset(name))
    logger.warning(f"{name} has splits, so {chosen} is used: {count:,} of its {total:,} images.")
    return chosen


def group_copies(graphs: Iterable[SceneGraph]) -> list[int]:
    """Return a number for each graph, which is equal for copies of one image.

    Images are compared as thumbnails, so a copy may be resized or saved in another format. A graph
    whose image is missing is compared by its path, or else by its id and boxes.
    """
    keys = list(run_in_threads(partial(_image_key, graph) for graph in graphs))
    first_row: dict[bytes | str, int] = {}
    exact = np.array([first_row.setdefault(key, row) for row, key in enumerate(keys)], dtype=int)
    rows = np.array([row for key, row in first_row.items() if isinstance(key, bytes)], dtype=int)
    if len(rows) < 2:
        return exact.tolist()
    thumbnails = np.stack([np.frombuffer(keys[row], np.uint8) for row in rows]).astype(np.int16)
    order = np.argsort(thumbnails.mean(axis=1))
    rows, thumbnails = rows[order], thumbnails[order]
    means = thumbnails.mean(axis=1)
    groups = exact.copy()
    for start, end in enumerate(np.searchsorted(means, means + _TOLERANCE, side="right")):
        is_copy = np.abs(thumbnails[start:end] - thumbnails[start]).max(axis=1) <= _TOLERANCE
        if is_copy[1:].any():
            groups[np.isin(groups, groups[rows[start:end][is_copy]])] = groups[rows[start]]
    # The images of a fixed camera can all look alike. Then only exact copies count.
    all_alike = max(Counter(groups[rows].tolist()).values()) > max(len(rows) / 2, 2)
    return (exact if all_alike else groups).tolist()


def _image_key(graph: SceneGraph) -> bytes | str:
    """Return the bytes of an image's thumbnail, or a text if it cannot be read."""
    with suppress(InputError):  # building the loader reports a damaged image
        pixels, orientation = decode_with_orientation(graph.image_bytes(), graph.image_id)
        small = Image.fromarray(pixels).resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR)
        return upright_pixels(np.asarray(small), orientation).tobytes()
    if graph.image_path:
        return os.path.realpath(graph.image_path)
    return f"{graph.image_id} {graph.boxes.tolist()}"


def overlapping_ids(train: Sequence[str], others: Sequence[str]) -> list[set[str]]:
    """Return, for each of the `train` sets, the ids of the images that `others` have too."""
    datasets = list(map(load_dataset, [*train, *others]))
    groups = iter(group_copies(graph for dataset in datasets for graph in dataset.distinct()))
    group_of = [dict(zip(dataset.positions, groups)) for dataset in datasets]
    taken = {group for ids in group_of[len(train) :] for group in ids.values()}
    return [{x for x, group in ids.items() if group in taken} for ids in group_of[: len(train)]]


def hold_out(graphs: Sequence[SceneGraph], share: float) -> set[str]:
    """Return the ids of about `share` of the images, and of at most about 500, to validate on.

    Copies of an image stay together. Images with relations and those without are drawn separately,
    so that both sides have relations; in a set without any, the same goes for attributes. The
    choice does not depend on the order of the images, and mostly stays the same as a set grows. It
    is empty if there are too few images.
    """
    members = defaultdict(list)
    for graph, group in zip(graphs, group_copies(graphs)):
        members[group].append(graph)
    groups = sorted(
        members.values(), key=lambda group: min(digest([ascii(x.image_id).encode()]) for x in group)
    )
    field = "predicates" if any(len(x.predicates) for x in graphs) else "attributes"
    related = [group for group in groups if any(len(getattr(x, field)) for x in group)]
    unrelated = [group for group in groups if not any(len(getattr(x, field)) for x in group)]
    total = min(int(len(groups) * share), _MOST_HELD_OUT)
    if not total or len(related) == 1:
        return set()
    count = max(round(total * len(related) / len(groups)), 1) if related else 0
    held_out = related[: min(count, len(related) - 1)] + unrelated[: total - count]
    return {graph.image_id for group in held_out for graph in group}


def labels_digest(graphs: Iterable[SceneGraph]) -> str:
    """Return a digest of the ids and labels of images, whatever their order and numbering."""

    def labels(graph: SceneGraph) -> bytes:
        names = graph.names
        objects = [names.objects[label] for label in graph.labels]
        triplets = sorted((s, o, names.predicates[p]) for s, o, p in graph.relations.tolist())
        attributes = sorted((box, names.attributes[a]) for box, a in graph.attributes.tolist())
        boxes = graph.boxes.astype(np.float32).tolist()
        return ascii((graph.image_id, boxes, objects, triplets, attributes)).encode()

    return digest(sorted(digest([labels(graph)]).encode() for graph in graphs))
