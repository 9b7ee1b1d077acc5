"""The settings and the result that all detectors share."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.data import transforms as T
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from detectron2.utils.file_io import PathManager
from PIL import Image

from ..checkpoint.bundle import download_bundle, is_bundle, is_repo_id
from ..checkpoint.load import pretrained_config
from ..checkpoint.reading import read_checkpoint
from ..checkpoint.weights import load_whole
from ..config.loading import load_config
from ..data.transforms import View
from ..engine.trainer import build_configured
from ..evaluation.outputs import to_scene_graph
from ..formats.label_map import read_label_map
from ..graph import SceneGraph
from ..modeling import SceneGraphRCNN
from ..modeling.layout import model_layout
from ..modeling.registries import lookup
from ..utils.errors import InputError, check_choice, located
from ..utils.files import digest
from ..utils.hub import NO_REMOTE_CODE, from_hugging_face
from ..vocabulary import Vocabulary
from .extractor import FeatureExtractor
from .image_model import ImageLike, ImageModel, identity_of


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


THRESHOLD, MAX_DETECTIONS = 0.05, 100
_NO_CLASS = "N/A"  # what models that were trained on COCO call the gaps in its ids


class HuggingFaceDetector(Detector):
    def __init__(self, name: str, options: DetectorOptions) -> None:
        if options.overrides:
            raise InputError(f"{name} has no Detectron2 config, so --set does not apply")
        self._processor, self._model = _load(name)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._threshold = THRESHOLD if options.threshold is None else options.threshold
        self._limit = options.max_detections or MAX_DETECTIONS
        self._resizing = {} if options.size is None else {"size": self._size(options.size)}
        labels = dict(sorted(self._model.config.id2label.items()))
        self.vocabulary = Vocabulary([x for x in dict.fromkeys(labels.values()) if x != _NO_CLASS])
        ids = {name: index for index, name in enumerate(self.vocabulary.objects)}
        self._ids = torch.tensor(
            [ids.get(labels.get(i, _NO_CLASS), -1) for i in range(max(labels) + 1)]
        )

    def _size(self, short: int) -> dict[str, int]:
        """The processor's own sizes, scaled so that the smallest is `short`."""
        own = {key: value for key, value in dict(self._processor.size).items() if value}
        return {key: round(value * short / min(own.values())) for key, value in own.items()}

    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        try:
            tensors = self._processor(
                Image.fromarray(pixels), return_tensors="pt", **self._resizing
            )
        except (ValueError, RuntimeError) as error:  # such as an image too thin to resize
            raise InputError(f"the model cannot take this image: {error}") from None
        return {"tensors": tensors, "size": pixels.shape[:2]}

    @torch.no_grad()
    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        outputs = self._model(**inputs["tensors"].to(self._model.device))
        (result,) = self._processor.post_process_object_detection(
            outputs, threshold=self._threshold, target_sizes=[inputs["size"]]
        )
        found = Instances(inputs["size"], pred_boxes=Boxes(result["boxes"].cpu()))
        found.scores, found.pred_classes = result["scores"].cpu(), self._ids[result["labels"].cpu()]
        found.pred_boxes.clip(inputs["size"])
        found = found[found.pred_classes >= 0]
        best = found.scores.argsort(descending=True, stable=True)[: self._limit]
        return self._detections(found[best], image_id)

    def _identity(self) -> dict[str, Any]:
        tensors = self._model.state_dict().values()
        model = digest(x.float().cpu().numpy().tobytes() for x in tensors)
        settings = [self._threshold, self._limit, self._resizing, self._processor.to_json_string()]
        return {"model": model, "settings": digest([repr(settings).encode()])}


def _load(name: str) -> tuple[Any, Any]:
    instead = "give a folder with its files in place of the name (to predict, as --detector)"
    with from_hugging_face(name, "object detector", instead) as library:
        model, report = library.AutoModelForObjectDetection.from_pretrained(
            name, weights_only=True, output_loading_info=True, **NO_REMOTE_CODE
        )
        processor = library.AutoImageProcessor.from_pretrained(name, **NO_REMOTE_CODE)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a trained detector: its weights lack {missing[0]}")
    return processor, model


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


ZOO = Path(detectron2.__file__).parent / "model_zoo/configs"


class StockDetector(Detector):
    """Any architecture that gives boxes. Masks and keypoints are not computed."""

    def __init__(self, config: str, options: DetectorOptions) -> None:
        in_zoo = not Path(config).exists() and (ZOO / config).is_file()
        self._cfg = cfg = load_config(ZOO / config if in_zoo else config, options.config_overrides)
        name = cfg.MODEL.META_ARCHITECTURE
        if issubclass(lookup(META_ARCH_REGISTRY, name, "MODEL.META_ARCHITECTURE"), SceneGraphRCNN):
            raise InputError(f"{config} is one of ours: give its checkpoint or run folder instead")
        if name in ("SemanticSegmentor", "ProposalNetwork") or cfg.MODEL.LOAD_PROPOSALS:
            raise InputError(f"{config}: this model does not find labelled boxes by itself")
        check_choice("INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB", "BGR"))
        if cfg.TEST.PRECISION != "float32":  # the stock pooler would round the boxes
            raise InputError(f"{config}: TEST.PRECISION is for our own models")
        cfg.MODEL.MASK_ON = cfg.MODEL.KEYPOINT_ON = False
        if name == "PanopticFPN":
            cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
        self.vocabulary = _class_names(cfg, config, options.names)
        self._weights = options.weights or (_zoo_weights(config) if in_zoo else cfg.MODEL.WEIGHTS)
        if not self._weights or "ImageNetPretrained" in self._weights:
            raise InputError(f"{config} names no trained weights; give them with --weights")
        state = read_checkpoint(self._weights)["model"]
        self._model = build_configured(cfg).eval()
        with located(self._weights):
            load_whole(self._model, state)
        self._resize = T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        ordered = pixels[:, :, ::-1] if self._cfg.INPUT.FORMAT == "BGR" else pixels
        image = View(ordered, [self._resize], legacy=False).tensor().float()
        return {"image": image, "height": pixels.shape[0], "width": pixels.shape[1]}

    @torch.no_grad()
    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        return self._detections(self._model([inputs])[0]["instances"], image_id)

    def _identity(self) -> dict[str, Any]:
        return identity_of(self._cfg, PathManager.get_local_path(self._weights))


def _zoo_weights(config: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it imports pkg_resources
        from detectron2.model_zoo import get_checkpoint_url
    try:
        return get_checkpoint_url(config)
    except RuntimeError:
        return ""


def _class_names(cfg: CfgNode, config: str, file: Path | None) -> Vocabulary:
    one_stage = cfg.MODEL.META_ARCHITECTURE == "RetinaNet"
    count = (cfg.MODEL.RETINANET if one_stage else cfg.MODEL.ROI_HEADS).NUM_CLASSES
    if file is not None:
        names = read_label_map(file).objects
    else:
        known = (MetadataCatalog.get(x).get("thing_classes") for x in cfg.DATASETS.TRAIN)
        names = next(filter(None, known), ())
    if len(names) != count:
        source = f"{file} names {len(names)}" if file else "its training set does not name them"
        raise InputError(f"{config} has {count} classes, and {source}; list them with --names")
    return Vocabulary(names)


__all__ = ["Detector", "DetectorOptions", "load_detector"]


def load_detector(model: str, options: DetectorOptions) -> Detector:
    """`model` is one of ours, a Detectron2 config, or a Hugging Face name or folder."""
    path = Path(model).expanduser()
    if path.suffix.lower() in (".yaml", ".yml", ".py") and not is_bundle(path.parent):
        return StockDetector(model, options)
    if options.weights or options.names:
        raise InputError(f"{model} has its own weights and names; those flags are for a config")
    if (path / "config.json").is_file():
        return HuggingFaceDetector(model, options)
    if is_repo_id(model):
        try:
            return HuggingFaceDetector(model, options)
        except InputError as error:
            try:
                model = str(download_bundle(model))
            except InputError:
                raise error from None
    return OwnDetector(model, options)
