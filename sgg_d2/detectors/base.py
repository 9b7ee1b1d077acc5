"""The settings and the result that all detectors share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Instances

from ..engine.image_model import ImageLike, ImageModel
from ..errors import InputError
from ..evaluation.outputs import to_scene_graph
from ..graph import SceneGraph


@dataclass
class DetectorOptions:
    """None leaves a setting as the model has it.

    Attributes:
        size: the short side that images are resized to.
        weights, names: for a Detectron2 config, its weights and the label map of its classes.
        overrides: KEY, VALUE, ... of a config.
    """

    threshold: float | None = None
    max_detections: int | None = None
    size: int | None = None
    weights: str | None = None
    names: Path | None = None
    overrides: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"the threshold is {self.threshold}, and must be from 0 to 1")
        for what, value in (("size", self.size), ("number of detections", self.max_detections)):
            if value is not None and not 0 < value <= 10_000:
                raise InputError(f"the {what} is {value}, and must be from 1 to 10,000")

    @property
    def config_overrides(self) -> list[Any]:
        threshold = None if self.threshold is None else float(self.threshold)
        keys = {
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": threshold,
            "MODEL.RETINANET.SCORE_THRESH_TEST": threshold,
            "TEST.DETECTIONS_PER_IMAGE": self.max_detections,
            "INPUT.MIN_SIZE_TEST": self.size,
        }
        own = [part for item in keys.items() if item[1] is not None for part in item]
        return [*own, *self.overrides]


class Detector(ImageModel):
    def __call__(self, image: ImageLike) -> SceneGraph:
        return self._run(image)

    def _detections(self, found: Instances, image_id: str) -> SceneGraph:
        """`found` is in the pixels of the original image."""
        height, width = found.image_size
        about = {"image_id": image_id, "width": width, "height": height}
        with torch.no_grad():
            return to_scene_graph({"instances": found}, (), vocabulary=self.vocabulary, **about)
