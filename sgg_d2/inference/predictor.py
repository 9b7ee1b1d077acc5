"""From a photo to the scene graph that is worth showing."""

import io
import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Any, overload

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from ..checkpoint.load import pretrained_config
from ..config.loading import config_path
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from ..transforms.renaming import ClassMapper, read_merges
from ..transforms.selection import (
    NO_SUPPORTS,
    Supports,
    best_triplets,
    confident_attributes,
    nms_by_iou_and_containment,
)
from ..utils.errors import InputError
from ..utils.files import StrPath
from ..utils.system import run_in_threads
from .detectors import Detector, DetectorOptions, load_detector
from .extractor import FeatureExtractor
from .image_model import ImageInput, ImageLike, ImageModel, given_graph

# Keys that the predictor sets itself, and those that a user can set in their place.
_REPLACED_KEYS = {
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "PREDICT.BOX_THRESHOLD",
    "MODEL.DETECTION_FILTER.MIN_DETECTIONS": "PREDICT.BOX_THRESHOLD",
    "MODEL.ROI_ATTRIBUTE_HEAD.MIN_DESCRIBED": "PREDICT.MIN_DESCRIBED",
    "TEST.TRIPLETS_PER_IMAGE": "PREDICT.TOP_K",
}


@dataclass(frozen=True)
class _Limits:
    """Which boxes and triplets are shown."""

    top_k: int
    threshold: float
    box_threshold: float
    varied: bool

    def __post_init__(self) -> None:
        if self.top_k < 0:
            raise InputError(f"top k is {self.top_k}; use 0 to keep every triplet")
        _check_threshold("threshold", self.threshold)
        _check_threshold("box threshold", self.box_threshold)


def _check_threshold(what: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"the {what} is {value}, and must be from 0 to 1")


class SceneGraphPredictor(ImageModel):
    """Runs a detector and a relation model, and keeps the boxes and triplets that they are sure of.

    Attributes:
        classes: Maps a detector's names to the model's, and counts the boxes that have no match.
    """

    turns_given_boxes = True

    def __init__(
        self,
        cfg: CfgNode,
        *,
        detector: str | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        box_threshold: float | None = None,
        aliases: StrPath | None = None,
        predicates: Sequence[str] | None = None,
    ) -> None:
        """An option that is None has the value in the config's PREDICT node.

        Args:
            detector: Any that `sgg-d2 detect` takes by name, in place of the model's.
            top_k: Keep at most this many triplets, one for each pair of objects. 0 keeps all.
            threshold, box_threshold: The lowest scores of a triplet and of a box.
            aliases: A file with one class's names on each line.
            predicates: Your own phrases, in place of the model's predicates.
        """
        if not cfg.MODEL.RELATION_ON:
            raise InputError(f"{cfg.MODEL.WEIGHTS} has no relation head; use sgg-d2 detect")
        defaults = cfg.PREDICT
        self._limits = _Limits(
            defaults.TOP_K if top_k is None else top_k,
            defaults.THRESHOLD if threshold is None else threshold,
            defaults.BOX_THRESHOLD if box_threshold is None else box_threshold,
            defaults.VARIED,
        )
        # Its own detector may be overconfident, which says nothing of other boxes' scores.
        uses_own_threshold = detector is None and box_threshold is None
        own_threshold = defaults.DETECTOR_THRESHOLD if uses_own_threshold else 0
        self._detector_threshold = own_threshold or self._limits.box_threshold
        _check_threshold("detector's threshold", self._detector_threshold)
        self._repeat_discount = defaults.REPEAT_DISCOUNT
        _check_threshold("repeat discount", self._repeat_discount)
        cfg = cfg.clone()
        cfg.defrost()
        if defaults.OVERLAP_FILTER and self._limits.top_k > 0:
            cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER = True
        cfg.TEST.TRIPLETS_PER_IMAGE = 0
        cfg.MODEL.ROI_ATTRIBUTE_HEAD.MIN_DESCRIBED = defaults.MIN_DESCRIBED
        cfg.MODEL.DETECTION_FILTER.MIN_DETECTIONS = 0
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = float(self._limits.box_threshold)
        fields = ["relations", "attributes"] if cfg.MODEL.ATTRIBUTE_ON else ["relations"]
        self._cfg = cfg
        self._extractor = FeatureExtractor(cfg, fields=fields)
        if predicates is not None:
            # Training has merged these phrases, so the model never saw them under their own names.
            synonyms = read_merges(config_path("Default/predicates.txt"))
            self._extractor.set_predicates(predicates, synonyms)
        self._has_own_predicates = predicates is not None
        self._supports = Supports(
            tuple(defaults.SUBJECT_IS_SUPPORTED), tuple(defaults.OBJECT_IS_SUPPORTED)
        )
        self._attribute_threshold = defaults.ATTRIBUTE_THRESHOLD
        _check_threshold("attribute threshold", self._attribute_threshold)
        self._aliases = aliases
        self._detector_name = detector or ("" if model_layout(cfg).detector else defaults.DETECTOR)
        self._detector: Detector | None = None
        self.legacy_boxes = self._extractor.legacy_boxes
        self.vocabulary = self._extractor.vocabulary
        self.classes = ClassMapper(self.vocabulary, aliases)

    @classmethod
    def from_pretrained(
        cls, model: StrPath = "default", overrides: Sequence[Any] = (), **options: Any
    ) -> "SceneGraphPredictor":
        """Load a saved model.

        Args:
            model: Anything that `read_model` takes.
            overrides: KEY, VALUE, KEY, VALUE, ... of its config.
            options: The constructor's.
        """
        for key, replacement in _REPLACED_KEYS.items():
            if key in list(overrides)[::2]:
                raise InputError(f"{key} has no effect on predicting; set {replacement}")
        if {"PREDICT.DETECTOR", "PREDICT.BOX_THRESHOLD"} & set(list(overrides)[::2]):
            overrides = ["PREDICT.DETECTOR_THRESHOLD", 0.0, *overrides]
        return cls(pretrained_config(model, overrides), **options)

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...]) -> list[SceneGraph]: ...

    @overload
    def __call__(
        self, image: ImageLike, boxes: Any = None, labels: Any = None, scores: Any = None
    ) -> SceneGraph: ...

    def __call__(
        self, image: Any, boxes: Any = None, labels: Any = None, scores: Any = None
    ) -> Any:
        """Return the graph of an image, or a list of graphs for a list of images.

        Args:
            image: A file, a PIL image or (H, W, 3) uint8 RGB; or a list of those. Boxes refer to
                its pixels as stored, whatever its EXIF data says.
            boxes, labels: (N, 4) x1, y1, x2, y2 and their names, in place of the detector's.
            scores: With them, boxes are cut and merged like a detector's. Without, all stay.
        """
        is_list = isinstance(image, (list, tuple))
        given = None
        if boxes is None and labels is None and scores is None:
            self.load_detector()
        elif is_list or boxes is None or labels is None:
            raise InputError("boxes and their labels go together, and with a single image")
        else:
            given = given_graph(boxes, labels, scores)
        sources = list(image) if is_list else [image]
        tasks = (partial(self._read_and_prepare, source, given) for source in sources)
        graphs = []
        for source, (image_input, prepared) in zip(sources, run_in_threads(tasks)):
            (graph,) = self.predict([prepared])
            if isinstance(source, (str, os.PathLike)):
                graph.image_path = os.fspath(source)
            else:
                pixels = image_input.pixels.copy()
                graph.image_loader = partial(_as_png, pixels, image_input.orientation)
            graphs.append(graph)
        return graphs if is_list else graphs[0]

    def _read_and_prepare(
        self, source: ImageLike, given: SceneGraph | None
    ) -> tuple[ImageInput, dict[str, Any]]:
        image = ImageInput.read(source, given)
        return image, self.prepare(image)

    def load_detector(self) -> None:
        """Load the outside detector, if there is one. Do this before preparing images in threads.

        It is not loaded until it is needed, so that a user who has boxes need not download it.
        """
        if self._detector is None and self._detector_name:
            size = self._cfg.PREDICT.DETECTOR_SIZE or None
            options = DetectorOptions(self._detector_threshold, size=size)
            self._detector = load_detector(self._detector_name, options)
            self.add_classes(self._detector.vocabulary.objects)

    def add_classes(self, names: Sequence[str]) -> None:
        """Add those of `names` that match none of the model's classes, if it takes any class."""
        unknown = self.classes.unknown_names(names)
        if unknown and self._extractor.takes_any_classes:
            self._extractor.add_classes(unknown)
            self.vocabulary = self._extractor.vocabulary
            self.classes = ClassMapper(self.vocabulary, self._aliases)

    def fingerprint(self) -> dict[str, Any]:
        fingerprint: dict[str, Any] = self._extractor.fingerprint() | {
            "detector": self._detector and self._detector.fingerprint(),
            "thresholds": asdict(self._limits),
            "aliases": self.classes.digest(),
        }
        # These are left out where they change nothing, so that older jobs can still be resumed.
        if self._attribute_threshold:
            fingerprint["thresholds"]["attribute_threshold"] = self._attribute_threshold
        if self._repeat_discount != 1:
            fingerprint["thresholds"]["repeat_discount"] = self._repeat_discount
        if self._supports != NO_SUPPORTS:
            fingerprint["supports"] = [list(names) for names in astuple(self._supports)]
        if self._has_own_predicates:
            fingerprint["predicates"] = list(self.vocabulary.predicates)
        return fingerprint

    def _prepare_upright(self, pixels: np.ndarray, given: SceneGraph | None) -> dict[str, Any]:
        if given is not None:
            if given.vocabulary is None:
                raise InputError("given boxes need their labels")
            return {"pixels": pixels, "given": given}
        self.load_detector()
        if self._detector is not None:
            return {"pixels": pixels, "for_detector": self._detector.prepare(ImageInput(pixels))}
        return {"for_extractor": self._extractor.prepare(ImageInput(pixels))}

    def _predict_upright(self, inputs: list[dict[str, Any]]) -> list[SceneGraph]:
        to_detect = [x["for_detector"] for x in inputs if "for_detector" in x]
        detections = iter(self._detector.predict(to_detect) if self._detector else [])
        batch = []
        for x in inputs:
            if "for_extractor" in x:
                batch.append(x["for_extractor"])
                continue
            boxes = self._chosen_boxes(x["given"] if "given" in x else next(detections))
            batch.append(self._extractor.prepare(ImageInput(x["pixels"], given=boxes)))
        return list(map(self._worth_showing, self._extractor.predict(batch)))

    def _worth_showing(self, graph: SceneGraph) -> SceneGraph:
        limits = self._limits
        counts = self._extractor.model.predicate_counts
        graph = confident_attributes(graph, self._attribute_threshold)
        return best_triplets(
            graph,
            limits.top_k,
            limits.threshold,
            counts,
            varied=limits.varied,
            supports=self._supports,
            repeat_discount=self._repeat_discount,
        )

    def _chosen_boxes(self, detections: SceneGraph) -> SceneGraph:
        """Keep the boxes that are sure enough and distinct, under the model's class names."""
        self.add_classes(detections.names.objects)
        rows = np.arange(len(detections.boxes))
        scores = detections.scores
        if scores is not None:
            threshold = self._limits.box_threshold
            rows = nms_by_iou_and_containment(
                detections.boxes, detections.labels, scores, threshold
            )
            rows = rows[: self._cfg.TEST.DETECTIONS_PER_IMAGE]
            scores = scores[rows]
        names = [detections.names.objects[label] for label in detections.labels[rows]]
        return self.classes.detections(detections.boxes[rows], names, scores)


def _as_png(pixels: np.ndarray, orientation: int) -> bytes:
    """Encode pixels, as they were given, with their EXIF orientation."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", exif=exif, compress_level=1)
    return content.getvalue()
