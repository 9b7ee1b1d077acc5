"""A file of any detector's boxes, as the detections of a dataset's images."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError, located, some
from ..files import plain_suffix
from ..graph import SceneGraph
from ..images import read_header
from ..orientation import stored_boxes
from .dataset import SceneGraphDataset
from .joining import ImageName, image_names, match_images
from .jsonl import JsonLinesDataset
from .opening import open_as_stored
from .options import Options
from .packed import PackedDataset
from .renaming import ClassMapper

logger = logging.getLogger(__name__)


def open_detections(path: Path, truth: SceneGraphDataset) -> SceneGraphDataset:
    """A file that declares no names takes the truth's, or else those that it uses."""
    options = Options(any_names=True, category_names=truth.category_names)
    borrowing = replace(options, fallback=truth.vocabulary)
    if plain_suffix(path) == ".csv":  # a submission has only the truth's label codes
        return open_as_stored(path, borrowing)
    found = open_as_stored(path, options)
    if isinstance(found, JsonLinesDataset) and not found.declares_vocabulary:
        fits = truth.vocabulary.union(found.vocabulary) == truth.vocabulary
        return open_as_stored(path, borrowing) if fits else found
    return found


def _on_stored_pixels(boxes: np.ndarray, image: SceneGraph) -> np.ndarray:
    """Of normalised boxes from a tool that turns photos by their EXIF data, as YOLO does."""
    source = image.image_loader() if image.image_loader else image.image_path
    header = read_header(source) if source else None
    return stored_boxes(boxes, 1, header[1]) if header else boxes


def join_detections(
    found: SceneGraphDataset, truth: SceneGraphDataset, classes: ClassMapper
) -> SceneGraphDataset:
    """The boxes, labels and scores of `found`, under the truth's image ids and mapped classes."""
    sizes, wanted = {}, []
    for graph in truth.distinct():
        wanted.append(ImageName(graph.image_id, graph.image_path))
        sizes[graph.image_id] = graph.width, graph.height
    matches = match_images(wanted, image_names(found))
    if not matches:
        raise InputError(f"{found.path} and {truth.path} share no image")
    if missing := [image.id for image in wanted if image.id not in matches]:
        logger.warning(f"{found.path} has no detections for the images {some(missing)}.")

    def joined(image: ImageName) -> SceneGraph:
        row = found.positions[matches[image.id]]
        graph, size = found[row], sizes[image.id]
        with located(found.place(row)):
            if (
                not graph.normalized
                and graph.width
                and size[0]
                and (graph.width, graph.height) != size
            ):
                theirs = (
                    f"{graph.width} x {graph.height}, and in {truth.path} {size[0]} x {size[1]}"
                )
                raise InputError(f"the image was {theirs}")
        boxes = graph.boxes
        if found.boxes_are_upright:
            boxes = _on_stored_pixels(boxes, truth[truth.positions[image.id]])
        return classes.detections(
            boxes,
            [graph.names.objects[label] for label in graph.labels],
            [1.0] * len(graph.boxes) if graph.scores is None else graph.scores,
            image_id=image.id,
            normalized=graph.normalized,
        )

    graphs = [joined(image) for image in wanted if image.id in matches]
    if odd := [
        x.image_id for x in graphs if x.scores is not None and (abs(x.scores - 0.5) > 0.5).any()
    ]:
        logger.warning(f"{found.path}: scores should be from 0 to 1, and are not for {some(odd)}.")
    if classes.unmapped and not any(len(graph.boxes) for graph in graphs):
        raise InputError(f"{found.path}: all {classes.report()}; name DATASETS.CLASS_ALIASES")
    if classes.unmapped:
        logger.warning(f"{found.path}: {classes.report()}. DATASETS.CLASS_ALIASES can map them.")
    return PackedDataset(found.path, classes.vocabulary, graphs)
