"""From a photo to the scene graph that is worth showing."""

import io
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, overload

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from ..checkpoint.load import pretrained_config
from ..datasets.detections import check_corners, check_scores
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from ..transforms.renaming import ClassMapper
from ..transforms.selection import best_triplets, distinct_boxes
from ..utils.arrays import floats
from ..utils.errors import InputError
from ..utils.files import StrPath
from ..utils.orientation import stored_pixels
from ..utils.system import run_in_threads
from ..vocabulary import Vocabulary
from .detectors import Detector, DetectorOptions, load_detector
from .extractor import FeatureExtractor
from .image_model import ImageLike, ImageModel

_DECIDED = {
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "PREDICT.BOX_THRESHOLD",
    "MODEL.DETECTION_FILTER.MIN_DETECTIONS": "PREDICT.BOX_THRESHOLD",
    "TEST.TRIPLETS_PER_IMAGE": "PREDICT.TOP_K",
}


@dataclass(frozen=True)
class _Limits:
    top_k: int
    threshold: float
    box_threshold: float
    varied: bool

    def __post_init__(self) -> None:
        if self.top_k < 0:
            raise InputError(f"top k is {self.top_k}; use 0 to keep every triplet")
        for what, value in (("threshold", self.threshold), ("box threshold", self.box_threshold)):
            if not 0 <= value <= 1:
                raise InputError(f"the {what} is {value}, and must be from 0 to 1")


class SceneGraphPredictor(ImageModel):
    """A detector and a relation model, and the choice of what they are sure of.

    Attributes:
        classes: maps a detector's names to the model's, and counts the boxes that have no match.
    """

    _turns_given_boxes = True

    def __init__(
        self,
        cfg: CfgNode,
        *,
        detector: str | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        box_threshold: float | None = None,
        aliases: StrPath | None = None,
    ) -> None:
        """Each option that is None is the model's, from its config's PREDICT.

        Args:
            detector: any that `sgg-d2 detect` takes by name, in place of the model's.
            top_k: at most so many triplets, and one for each two objects; 0 keeps all.
            threshold, box_threshold: the lowest scores of a triplet and of a box.
            aliases: a file with one class's names on each line.
        """
        if not cfg.MODEL.RELATION_ON:
            raise InputError(f"{cfg.MODEL.WEIGHTS} has no relation head; use sgg-d2 detect")
        own, cfg, layout = cfg.PREDICT, cfg.clone(), model_layout(cfg)
        self._limits = _Limits(
            own.TOP_K if top_k is None else top_k,
            own.THRESHOLD if threshold is None else threshold,
            own.BOX_THRESHOLD if box_threshold is None else box_threshold,
            own.VARIED,
        )
        cfg.defrost()
        cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER |= own.OVERLAP_FILTER and self._limits.top_k > 0
        cfg.TEST.TRIPLETS_PER_IMAGE = cfg.MODEL.DETECTION_FILTER.MIN_DETECTIONS = 0
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = float(self._limits.box_threshold)
        fields = ["relations", "attributes"] if cfg.MODEL.ATTRIBUTE_ON else ["relations"]
        self._extractor = FeatureExtractor(cfg, fields=fields)
        self._aliases = aliases
        self._last_pixel, self.vocabulary = self._extractor._last_pixel, self._extractor.vocabulary
        self.classes = ClassMapper(self.vocabulary, aliases)
        self._detector_name = detector or ("" if layout.detector else own.DETECTOR)
        self._detector: Detector | None = None

    @classmethod
    def from_pretrained(
        cls, model: StrPath = "default", overrides: Sequence[Any] = (), **options: Any
    ) -> "SceneGraphPredictor":
        """`model` is "default", a bundle, its Hugging Face repo id, a checkpoint or a run."""
        for key, instead in _DECIDED.items():
            if key in list(overrides)[::2]:
                raise InputError(f"{key} has no effect on predicting; set {instead}")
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
        """
        Args:
            image: a file, a PIL image or (H, W, 3) uint8 RGB; or a list of those, for a list of
                graphs. Boxes refer to its pixels as stored, whatever its EXIF data says.
            boxes, labels: (N, 4) x1, y1, x2, y2 and their names, in place of the detector's.
            scores: with them, boxes are cut and merged like a detector's. Without, all stay.
        """
        many = isinstance(image, (list, tuple))
        given = (
            [] if boxes is None and labels is None and scores is None else [boxes, labels, scores]
        )
        if given and (many or boxes is None or labels is None):
            raise InputError("boxes and their labels go together, and with a single image")
        if not given:
            self._load_detector()
        images = list(image) if many else [image]
        inputs = run_in_threads(partial(self._prepare_any, x, *given) for x in images)
        graphs = [self._with_picture(x, prepared) for x, prepared in zip(images, inputs)]
        return graphs if many else graphs[0]

    def _with_picture(self, image: ImageLike, prepared: dict[str, Any]) -> SceneGraph:
        graph = self._predict(prepared, prepared["image_id"])
        if isinstance(image, (str, os.PathLike)):
            graph.image_path = os.fspath(image)
        else:
            graph.image_loader = partial(_encoded, prepared["pixels"].copy(), prepared["turned"])
        return graph

    def _load_detector(self) -> None:
        """Not before it is needed: a user with boxes need not download one."""
        if self._detector is None and self._detector_name:
            size = self._extractor.cfg.PREDICT.DETECTOR_SIZE or None
            options = DetectorOptions(self._limits.box_threshold, size=size)
            self._detector = load_detector(self._detector_name, options)
            self._expect(self._detector.vocabulary.objects)

    def _expect(self, names: Sequence[str]) -> None:
        """A model that reads names takes on those that it lacks."""
        if self._extractor._takes_any_names and (new := self.classes.unknown_names(names)):
            self._extractor._take_on(new)
            self.vocabulary = self._extractor.vocabulary
            self.classes = ClassMapper(self.vocabulary, self._aliases)

    def _identity(self) -> dict[str, Any]:
        return {
            **self._extractor._identity(),
            "detector": self._detector and self._detector._identity(),
            "thresholds": asdict(self._limits),
            "aliases": self.classes.digest(),
        }

    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        if given:
            return {"pixels": pixels, "given": _checked(*given)}
        if self._detector is None and not self._extractor.has_detector:
            raise InputError("this model has no detector, so it needs boxes and their labels")
        return {"pixels": pixels, "own": (self._detector or self._extractor)._input(pixels)}

    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        found = inputs.get("given")
        if found is None and self._detector is not None:
            found = self._detector._graph(inputs["own"], image_id)
        own = inputs["own"] if found is None else self._on_boxes(inputs["pixels"], found)
        graph = self._extractor._graph(own, image_id)
        counts = self._extractor._model.roi_heads.relation_head.predicate_counts
        return best_triplets(
            graph, self._limits.top_k, self._limits.threshold, counts, self._limits.varied
        )

    def _on_boxes(self, pixels: np.ndarray, found: SceneGraph) -> dict[str, Any]:
        self._expect(found.names.objects)
        rows = np.arange(len(found.boxes))
        if found.scores is not None:
            least = self._limits.box_threshold
            rows = distinct_boxes(found.boxes, found.labels, found.scores, least)
            rows = rows[: self._extractor.cfg.TEST.DETECTIONS_PER_IMAGE]
        names = [found.names.objects[label] for label in found.labels[rows]]
        scores = None if found.scores is None else found.scores[rows]
        kept = self.classes.detections(found.boxes[rows], names, scores)
        names = [self.vocabulary.objects[label] for label in kept.labels]
        return self._extractor._input(pixels, kept.boxes, names, kept.scores)


def _checked(boxes: Any, labels: Sequence[str], scores: Any) -> SceneGraph:
    check_corners(corners := floats("boxes", boxes, (None, 4)))
    if isinstance(labels, str) or len(labels) != len(corners):
        raise InputError(f"{len(corners)} boxes need a list of as many labels")
    names = Vocabulary(list(dict.fromkeys(labels)))
    ids = names.ids("objects", list(labels))
    found = SceneGraph(boxes=corners, labels=ids, scores=scores, vocabulary=names)
    check_scores(found.scores)
    return found


def _encoded(upright: np.ndarray, orientation: int) -> bytes:
    """An image file with the pixels as they were given, and their EXIF orientation."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(stored_pixels(upright, orientation))
    image.save(content := io.BytesIO(), "PNG", exif=exif, compress_level=1)
    return content.getvalue()
