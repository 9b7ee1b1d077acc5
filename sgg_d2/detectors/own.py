"""The detector in one of our bundles or checkpoints."""

from typing import Any

import numpy as np

from ..engine.extractor import FeatureExtractor
from ..engine.pretrained import pretrained_config
from ..errors import InputError
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from .base import Detector, DetectorOptions


class OwnDetector(Detector):
    def __init__(self, model: str, options: DetectorOptions) -> None:
        cfg = pretrained_config(model, options.config_overrides)
        if not model_layout(cfg).detector:
            raise InputError(f"{model} has no detector")
        cfg.MODEL.RELATION_ON = cfg.MODEL.ATTRIBUTE_ON = False
        least = cfg.MODEL.DETECTION_FILTER
        least.MIN_DETECTIONS = min(
            least.MIN_DETECTIONS, options.max_detections or least.MIN_DETECTIONS
        )
        self._extractor = FeatureExtractor(cfg, fields=())
        self.vocabulary, self._last_pixel = self._extractor.vocabulary, self._extractor._last_pixel

    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        return self._extractor._input(pixels)

    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        return self._extractor._graph(inputs, image_id)

    def _identity(self) -> dict[str, Any]:
        return self._extractor._identity()
