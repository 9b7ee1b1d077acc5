"""A file of any detector's boxes, as the detections of a dataset's images."""

import logging
from pathlib import Path

from ..errors import InputError, located, some
from ..graph import SceneGraph
from .dataset import SceneGraphDataset
from .given_boxes import as_stored
from .joining import ImageName, match_images
from .opening import open_as_stored
from .options import Options
from .packed import PackedDataset
from .renaming import ClassMapper

logger = logging.getLogger(__name__)


def open_detections(path: Path, truth: SceneGraphDataset) -> SceneGraphDataset:
    return open_as_stored(path, Options(any_names=True, category_names=truth.category_names))


def join_detections(
    found: SceneGraphDataset, truth: SceneGraphDataset, classes: ClassMapper
) -> SceneGraphDataset:
    """The boxes, labels and scores of `found`, under the truth's image ids and mapped classes."""
    sizes, wanted = {}, []
    for graph in truth.distinct():
        wanted.append(ImageName(graph.image_id, graph.image_path))
        sizes[graph.image_id] = graph.width, graph.height
    matches = match_images(wanted, (ImageName(x.image_id, x.image_path) for x in found.distinct()))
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
        graph = as_stored(graph, image.path) if found.boxes_are_upright else graph
        return classes.detections(
            graph.boxes,
            [graph.names.objects[label] for label in graph.labels],
            [1.0] * len(graph.boxes) if graph.scores is None else graph.scores,
            image_id=image.id,
            normalized=graph.normalized,
        )

    graphs = [joined(image) for image in wanted if image.id in matches]
    if classes.unmapped and not any(len(graph.boxes) for graph in graphs):
        raise InputError(f"{found.path}: all {classes.report()}; name DATASETS.CLASS_ALIASES")
    if classes.unmapped:
        logger.warning(f"{found.path}: {classes.report()}. DATASETS.CLASS_ALIASES can map them.")
    return PackedDataset(found.path, classes.vocabulary, graphs)
