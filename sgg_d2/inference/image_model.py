"""What a detector from anywhere and a feature extractor have in common."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from ..checkpoint.reading import weights_digest
from ..graph import SceneGraph
from ..utils.arrays import floats
from ..utils.errors import InputError
from ..utils.files import StrPath, digest
from ..utils.images import decode_photo, decoding, photo_pixels, read_file
from ..utils.orientation import AS_STORED, stored_boxes, stored_size, upright_boxes, upright_pixels
from ..vocabulary import Vocabulary

ImageLike = StrPath | np.ndarray | Image.Image


class ImageModel(ABC):
    """Makes a SceneGraph of an image in two steps, of which the first is safe in threads."""

    vocabulary: Vocabulary
    _last_pixel = False  # x2 and y2 are the last pixel inside a box
    _turns_given_boxes = False  # else an image with given boxes is shown to the model as stored

    @abstractmethod
    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        """From (H, W, 3) uint8 RGB."""

    @abstractmethod
    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph: ...

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """All that decides the results, as plain values."""

    def _prepare(self, pixels: Any, orientation: int, *given: Any) -> dict[str, Any]:
        pixels = np.asarray(pixels)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            found = f"{pixels.shape} of {pixels.dtype}"
            raise InputError(f"an image must be (H, W, 3) uint8 RGB, not {found}")
        if given and orientation != AS_STORED:
            extent = np.subtract(pixels.shape[1::-1], int(self._last_pixel))
            boxes = upright_boxes(floats("boxes", given[0], (None, 4)), extent, orientation)
            given = boxes, *given[1:]
        return {**self._input(upright_pixels(pixels, orientation), *given), "turned": orientation}

    def _predict(self, prepared: dict[str, Any], image_id: str) -> SceneGraph:
        graph, orientation = self._graph(prepared, image_id), prepared["turned"]
        if orientation == AS_STORED:
            return graph
        assert graph.width and graph.height
        size = graph.width, graph.height
        extent = np.subtract(size, int(self._last_pixel))
        width, height = stored_size(size, orientation)
        boxes = stored_boxes(graph.boxes, extent, orientation).round(5)
        return replace(graph, boxes=boxes, width=width, height=height)

    def _run(self, image: ImageLike, *given: Any) -> SceneGraph:
        prepared = self._prepare_any(image, *given)
        return self._predict(prepared, prepared["image_id"])

    def _prepare_any(self, image: ImageLike, *given: Any) -> dict[str, Any]:
        image_id, orientation = "", AS_STORED
        if isinstance(image, (str, os.PathLike)):
            image_id = Path(image).stem
            image, orientation = decode_photo(read_file(image), str(image))
        elif isinstance(image, Image.Image):
            with decoding(getattr(image, "filename", "") or "the PIL image"):
                pixels, orientation = photo_pixels(image)
            image = pixels
        turned = orientation if self._turns_given_boxes or not given else AS_STORED
        return {**self._prepare(image, turned, *given), "image_id": image_id}


def identity_of(cfg: CfgNode, weights: str) -> dict[str, Any]:
    """Without paths or the device, so that a job can go on elsewhere."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS = cfg.MODEL.DEVICE = ""
    if cfg.TEST.PRECISION == "float32":  # as in jobs that were begun before there was this key
        del cfg.TEST["PRECISION"]
    settings = digest(node.dump().encode() for node in (cfg.MODEL, cfg.INPUT, cfg.TEST))
    return {"model": weights_digest(weights), "settings": settings}
