"""A file of any detector's boxes, as the detections of a dataset's images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import numpy as np

from ..dataset import SceneGraphDataset
from ..formats.builder import PackedDataset
from ..formats.jsonl import JsonLinesDataset
from ..formats.options import ReadOptions
from ..graph import SceneGraph
from ..transforms.renaming import ClassMapper
from ..utils.errors import InputError, abbreviate, located
from ..utils.files import plain_suffix
from ..utils.images import read_header
from ..utils.orientation import stored_boxes
from ..vocabulary import Vocabulary
from .joining import ImageName, image_names, match_images
from .open import open_as_stored

logger = logging.getLogger(__name__)


def open_detections(path: Path, truth: SceneGraphDataset) -> SceneGraphDataset:
    """A file that declares no names takes the truth's, or else those that it uses."""
    options = ReadOptions(any_names=True, category_names=truth.category_names)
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
        logger.warning(f"{found.path} has no detections for the images {abbreviate(missing)}.")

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
        logger.warning(
            f"{found.path}: scores should be from 0 to 1, and are not for {abbreviate(odd)}."
        )
    if classes.unmapped and not any(len(graph.boxes) for graph in graphs):
        raise InputError(f"{found.path}: all {classes.report()}; name DATASETS.CLASS_ALIASES")
    if classes.unmapped:
        logger.warning(f"{found.path}: {classes.report()}. DATASETS.CLASS_ALIASES can map them.")
    return PackedDataset(found.path, classes.vocabulary, graphs)


def check_corners(boxes: np.ndarray) -> None:
    if len(inverted := np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(axis=1))):
        raise InputError(
            f"box {inverted[0]} ends before it starts; boxes are x1, y1, x2, y2, and not x, y, "
            "width, height"
        )


def check_scores(scores: np.ndarray | None) -> None:
    if scores is not None and len(odd := np.flatnonzero((scores < 0) | (scores > 1))):
        raise InputError(f"box {odd[0]} has the score {scores[odd[0]]:g}; scores are from 0 to 1")


class GivenBoxes:
    """A file in any format, joined to images by their files' names or their ids.

    It is read through once, so that a bad row stops a job before it starts. `digest` tells
    whether its boxes are those of an earlier run. `used` are those of its `names` that they have.
    """

    def __init__(
        self,
        path: Path,
        images: Sequence[ImageName],
        classes: Vocabulary | None,
        labelled: bool = False,
    ) -> None:
        """The file's labels are used if `labelled`; or with `classes`, which must have them."""
        self._dataset = dataset = open_as_stored(path, ReadOptions(any_names=True))
        self.names, classes = (
            dataset.vocabulary.objects,
            dataset.vocabulary if labelled else classes,
        )
        self.upright = dataset.boxes_are_upright
        matches = match_images(images, image_names(dataset))
        self._rows = {x.id: dataset.positions[matches[x.id]] for x in images if x.id in matches}
        if not self._rows:
            known = abbreviate([repr(key) for key in dataset.positions], 3)
            raise InputError(f"{path} has boxes for {known}, and none for {images[0].id!r}")
        if missing := [x.id for x in images if x.id not in matches]:
            logger.warning(f"{path} has no boxes for the images {abbreviate(missing)}.")

        digest, self.used = blake2b(digest_size=16), dict[str, None]()
        for key, row in self._rows.items():
            graph = self._dataset[row]
            with located(self._dataset.place(row)):
                check_corners(graph.boxes)
                digest.update(repr((key, graph.boxes.tolist())).encode())
                if classes is not None:
                    check_scores(graph.scores)
                    classes.ids("objects", labels := self.labels(graph))
                    self.used.update(dict.fromkeys(labels))
                    digest.update(
                        ascii(labels).encode() + np.asarray(graph.scores, float).tobytes()
                    )
        self.digest = digest.hexdigest()

    def get(self, image_id: str) -> SceneGraph:
        """An image that the file lacks has no boxes."""
        if image_id in self._rows:
            return self._dataset[self._rows[image_id]]
        return SceneGraph.empty()

    @staticmethod
    def labels(graph: SceneGraph) -> list[str]:
        return [graph.names.objects[label] for label in graph.labels]
