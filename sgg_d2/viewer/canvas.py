"""Show an image upright, and place its boxes on it."""

import os

import numpy as np
from PIL import Image

from ..graph.scene_graph import SceneGraph
from ..utils import images


class Canvas:
    """The area in which one image is shown upright.

    Args:
        graph: Gives the image and its size.
        others: More graphs whose boxes must fit, if that size is unknown.
        long_side: The length of the area's longer side.
        boxes_are_upright: As in SceneGraphDataset.

    Attributes:
        size: Its width and height.
        problem: Why the image cannot be shown, or "".
    """

    def __init__(
        self,
        graph: SceneGraph,
        *others: SceneGraph,
        long_side: float = 480,
        boxes_are_upright: bool = False,
    ) -> None:
        header = images.read_header(graph.image_bytes()) if graph.has_image else None
        self.problem = "" if header else _why_no_image(graph)
        corners = np.concatenate([x.boxes for x in (graph, *others)]).reshape(-1, 2)
        extent = tuple(corners.max(axis=0, initial=1))
        stored, self._orientation = header or (extent, images.AS_STORED)
        upright = images.stored_size(stored, self._orientation)
        # Labels that state the upright size were made on the upright image.
        if boxes_are_upright or graph.size == upright != stored:
            stored, self._orientation = upright, images.AS_STORED
        labelled = graph.size or stored
        self._labelled_size = np.tile(labelled, 2)
        size = np.array(images.stored_size(labelled, self._orientation))
        self.size = (size * long_side / size.max()).clip(min=1).round(1)

    def boxes(self, graph: SceneGraph) -> np.ndarray:
        """Return the graph's (N, 4) boxes on the canvas, clipped to it."""
        unit = (graph.boxes if graph.normalized else graph.boxes / self._labelled_size).clip(0, 1)
        return (images.upright_boxes(unit, 1, self._orientation) * np.tile(self.size, 2)).round(1)


def upright_image(graph: SceneGraph) -> Image.Image:
    """Return the graph's image, turned as its EXIF orientation says."""
    data = graph.image_bytes()
    pixels = images.decode_image(data, graph.image_path or f"image {graph.image_id!r}")
    # The canvas follows the header, which lacks any EXIF data that comes after a PNG's pixels.
    _, orientation = images.read_header(data) or (None, images.AS_STORED)
    return Image.fromarray(images.upright_pixels(pixels, orientation))


def _why_no_image(graph: SceneGraph) -> str:
    if graph.has_image:
        return f"The image {graph.image_path or graph.image_id} cannot be read as an image."
    if path := graph.video_path or graph.image_path:
        return "" if os.path.isfile(path) else f"The file {path} is missing."
    return "The dataset names no file for this image."
