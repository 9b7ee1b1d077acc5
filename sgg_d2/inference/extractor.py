"""Run a configured model on images: for region and relation features, or for boxes alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..checkpoint.detectors import detector_overrides, saved_detector_config
from ..checkpoint.load import load_model, pretrained_config, set_detector
from ..checkpoint.weights import build_scene_graph_model
from ..config.checks import check_model_config
from ..config.loading import config_from_values
from ..config.plugins import without_unused_plugins
from ..data.transforms import AugmentedImage, build_augmentations
from ..graph.renaming import plain_name
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..io.formats.label_map import read_label_map
from ..modeling.batching import PRECISIONS, in_precision
from ..modeling.label_embeddings import NameEmbedding
from ..modeling.layout import model_layout
from ..runtime.image_model import ImageInput, ImageLike, ImageModel, given_graph
from ..saved.checkpoint_file import is_timm_name
from ..saved.model import configured_weights, is_config_file, is_transformers_model, read_model
from ..structures import FIELDS, to_scene_graph
from ..utils.errors import InputError, check_choice, check_names
from ..utils.files import StrPath, digest
from .predictor import check_threshold

DEFAULT_ZERO_SHOT_DETECTOR = "default"

# What a model that cannot give a field has none of.
_SOURCE_OF_FIELD = {
    "features": "vectors for objects",
    "attributes": "attribute head",
    "relations": "relation head",
    "relation_features": "vectors for triplets",
    "class_probs": "detector",
}


def with_classes(vocabulary: Vocabulary, names: Sequence[str]) -> Vocabulary:
    """Return `vocabulary` followed by those of the object classes `names` that it lacks."""
    return vocabulary.union(Vocabulary(list(dict.fromkeys(names))))


class FeatureExtractor(ImageModel):
    """Gives an image's boxes, tags, attributes and triplets, with their vectors.

    Attributes:
        model: The SceneGraphRCNN that it runs.
        fields: What each graph has besides boxes, labels and scores.
        vocabulary: The names of those things.
        has_detector: It can run without given boxes.
        labels_boxes: It can label given boxes, as only a Faster R-CNN can.
        takes_any_classes: Given labels may be classes that it was not trained on.
    """

    def __init__(
        self, cfg: CfgNode, *, fields: Sequence[str] | None = None, precision: str | None = None
    ) -> None:
        """
        Args:
            fields: Any of "features", "attributes", "relations", "relation_features" and
                "class_probs". By default, all that the model has, but the last.
            precision: Of the arithmetic, if not TEST.PRECISION. The vectors are always float32.
        """
        self.cfg = cfg
        without_masks = cfg.clone()  # a SceneGraph has no place for masks or keypoints
        without_masks.defrost()
        without_masks.MODEL.MASK_ON = without_masks.MODEL.KEYPOINT_ON = False
        if cfg.MODEL.WEIGHTS or cfg.MODEL.RELATION_ON:
            self.model = load_model(configured_weights(cfg), without_masks)
        else:  # a pretrained detector alone, which brings its own classes
            self.model = build_scene_graph_model(cfg, Vocabulary()).eval()
        assert self.model.vocabulary is not None
        layout = model_layout(cfg)
        self.has_detector = layout.finds_boxes
        self.labels_boxes = layout.detector
        self.takes_any_classes = layout.any_classes
        self._set_up(self.model.vocabulary, fields, precision)
        if layout.detector and "attributes" not in self.fields:
            self.model.roi_heads.attribute_head = None

    def _set_up(
        self, names: Vocabulary, fields: Sequence[str] | None = None, precision: str | None = None
    ) -> None:
        self.precision = precision or self.cfg.TEST.PRECISION
        check_choice("the precision", self.precision, PRECISIONS)
        self.on_gpu = torch.device(self.cfg.MODEL.DEVICE).type != "cpu"
        self.legacy_boxes = self.cfg.MODEL.LEGACY_BOX_ARITHMETIC
        self._augmentations = build_augmentations(
            self.cfg, names, is_train=False, reads_pixels=True
        )
        self.fields = self._choose_fields([fields] if isinstance(fields, str) else fields)
        self.vocabulary = Vocabulary(
            names.objects,
            names.predicates if "relations" in self.fields else (),
            names.attributes if "attributes" in self.fields else (),
        )

    def _choose_fields(self, requested: Sequence[str] | None) -> tuple[str, ...]:
        is_on = {"relations": self.cfg.MODEL.RELATION_ON, "attributes": self.cfg.MODEL.ATTRIBUTE_ON}
        needs_trial = requested is None or not all(map(is_on.get, requested))
        available = self._available_fields if needs_trial else requested or ()
        if requested is None:
            return tuple(field for field in available if field != "class_probs")
        for field in requested:
            check_choice("a field", field, FIELDS)
            if field not in available:
                raise InputError(
                    f"{self.cfg.MODEL.WEIGHTS}: the model gives no {field}: it has no "
                    f"{_SOURCE_OF_FIELD[field]}"
                )
        implied = ["relations"] if "relation_features" in requested else []
        return tuple(field for field in FIELDS if field in (*requested, *implied))

    @cached_property
    def _available_fields(self) -> Sequence[str]:
        """Find out by a trial on two boxes, since any registered predictor may give vectors."""
        view = AugmentedImage(np.zeros((32, 32, 3), np.uint8), [], legacy=False)
        given = view.given_instances(np.array([[0.0, 0, 20, 20], [8, 8, 30, 30]]))
        given.pred_classes = torch.zeros(2, dtype=torch.int64)
        (output,) = self._run_model([{"image": view.tensor(), "given_instances": given}], True)
        relations = output.get("relations")
        available = {
            "features": output["instances"].has("features"),
            "attributes": output["instances"].has("pred_attributes"),
            "relations": relations is not None,
            "relation_features": relations is not None and relations.features is not None,
            "class_probs": model_layout(self.cfg).detector,
        }
        return [field for field in FIELDS if available[field]]

    @classmethod
    def from_pretrained(
        cls, model: StrPath, overrides: Sequence[Any] = (), **options: Any
    ) -> "FeatureExtractor":
        """Load a saved model.

        Args:
            model: Anything that `read_model` takes, or the name or folder of a timm ResNet or of
                a Hugging Face ViT.
            overrides: KEY, VALUE, KEY, VALUE, ... of its config.
            options: The constructor's.
        """
        from .pooled import ResNetExtractor, ViTExtractor  # they are subclasses of this class

        name = os.fspath(model)
        if is_transformers_model(name):
            return ViTExtractor(name, overrides, **options)
        if is_timm_name(name):
            return ResNetExtractor(name, overrides, **options)
        return cls(pretrained_config(model, overrides), **options)

    def load_detector(self) -> None:
        if self.model.detector is None or self.model.has_loaded_detector:
            return
        found = self.model.detector_classes
        # Whoever names the classes to find gets a vocabulary of only those.
        kept = () if self.cfg.MODEL.DETECTOR.CLASSES else self.vocabulary.objects
        self.vocabulary = with_classes(replace(self.vocabulary, objects=kept), found)

    def add_classes(self, names: Sequence[str]) -> None:
        """Add object classes to a model that `takes_any_classes`, before images that use them."""
        known = self.model.vocabulary
        assert self.takes_any_classes and known is not None
        self.vocabulary = with_classes(self.vocabulary, names)
        if (extended := with_classes(known, names)) != known:
            self.model.set_vocabulary(extended)

    def set_predicates(
        self, phrases: Sequence[str], synonyms: Mapping[str, str] | None = None
    ) -> None:
        """Score these phrases in place of the model's predicates, if it reads their names.

        Args:
            synonyms: For a phrase that the model lacks, a predicate of its own that means the same.
        """
        if not model_layout(self.cfg).any_predicates:
            raise InputError(
                f"{self.cfg.MODEL.WEIGHTS} knows only the predicates that it was trained on; to "
                "use your own phrases, take an OpenPairTransformer, such as the default model"
            )
        check_names("predicates", phrases)
        assert self.model.vocabulary is not None
        old_names = self.model.vocabulary
        new_names = replace(old_names, predicates=phrases)
        if not all(map(plain_name, new_names.predicates)):
            raise InputError("one of the predicates is empty")
        head = self.model.roi_heads.relation_head
        synonyms = synonyms or {}
        self._set_synonyms("predicates", synonyms)
        self.model.set_vocabulary(new_names)
        self.vocabulary = replace(self.vocabulary, predicates=phrases)
        if head.predicate_counts is not None:
            counts = dict(zip(old_names.predicates, head.predicate_counts))
            plain = {new: counts.get(old, 0) for new, old in synonyms.items()}
            plain |= {plain_name(name): count for name, count in counts.items()}
            head.predicate_counts = [plain.get(plain_name(x), 0) for x in new_names.predicates]

    def _set_synonyms(self, kind: str, synonyms: Mapping[str, str]) -> None:
        for module in self.model.modules():
            if isinstance(module, NameEmbedding) and module.kind == kind:
                module.synonyms = synonyms

    def __call__(
        self,
        image: ImageLike,
        boxes: Any = None,
        labels: Sequence[str] | None = None,
        scores: Any = None,
    ) -> SceneGraph:
        """Return the graph of one image, with the extractor's `fields`.

        Args:
            image: A file, its bytes, a PIL image, or (H, W, 3) uint8 RGB. Boxes refer to its pixels
                as stored, whatever its EXIF data says.
            boxes: (N, 4) x1, y1, x2, y2, in place of the detector's. Count and order are kept.
            labels, scores: The names and scores of those boxes, in place of the detector's.
        """
        if (boxes is None and labels is not None) or (labels is None and scores is not None):
            raise InputError("labels need their boxes, and scores their labels")
        given = None if boxes is None else given_graph(boxes, labels, scores)
        if self.takes_any_classes and given is not None and given.vocabulary is not None:
            self.add_classes(given.vocabulary.objects)
        return self.predict([self.prepare(ImageInput.read(image, given))])[0]

    def fingerprint(self) -> dict[str, Any]:
        return self._model_fingerprint() | {"precision": self.precision, "fields": [*self.fields]}

    def _model_fingerprint(self) -> dict[str, Any]:
        """Identify the model without paths or a device, so that a job can resume elsewhere."""
        cfg = without_unused_plugins(self.cfg)
        cfg.defrost()
        weights = cfg.MODEL.WEIGHTS and read_model(cfg.MODEL.WEIGHTS).digest
        node = cfg.MODEL.DETECTOR
        cfg.MODEL.WEIGHTS = cfg.MODEL.DEVICE = node.SOURCE = node.WEIGHTS = ""
        cfg.TEST.IMS_PER_BATCH = 0
        settings = digest(x.dump().encode() for x in (cfg.MODEL, cfg.INPUT, cfg.TEST))
        loaded = self.model.detector if self.model.has_loaded_detector else None
        detector = loaded and loaded.fingerprint()
        return {"model": weights, "detector": detector, "settings": settings}

    def _prepare_upright(self, pixels: np.ndarray, given: SceneGraph | None) -> dict[str, Any]:
        if given is None and not self.has_detector:
            raise InputError("this model has no detector, so it needs boxes and their labels")
        if given is not None and given.vocabulary is None and not self.labels_boxes:
            lack = "cannot label given boxes" if self.has_detector else "has no detector"
            raise InputError(f"this model {lack}, so it needs boxes and their labels")
        channels = pixels[:, :, ::-1] if self.cfg.INPUT.FORMAT == "BGR" else pixels
        view = AugmentedImage(channels, self._augmentations, self.legacy_boxes)
        prepared = {"image": view.tensor(), "height": pixels.shape[0], "width": pixels.shape[1]}
        if given is None:
            self.load_detector()
            return self.model.with_detector_input(prepared, torch.tensor(pixels).permute(2, 0, 1))
        instances = view.given_instances(given.boxes)
        if given.vocabulary is not None:
            instances.pred_classes = torch.from_numpy(self._class_ids(given.class_names()))
            if given.scores is not None:
                instances.scores = torch.tensor(given.scores, dtype=torch.float32)
        return prepared | {"given_instances": instances}

    def _class_ids(self, names: Sequence[str]) -> np.ndarray:
        """Return the model's ids of given labels."""
        return self.model.class_mapper.vocabulary.ids("objects", names)

    def _predict_upright(self, inputs: list[dict[str, Any]]) -> list[SceneGraph]:
        return self._graphs(inputs, self.fields)

    def _graphs(self, inputs: list[dict[str, Any]], fields: Sequence[str]) -> list[SceneGraph]:
        outputs = self._run_model(inputs, with_features="features" in fields)
        names = replace(self.vocabulary, objects=self.model.class_mapper.vocabulary.objects)
        graphs = (to_scene_graph(x, names, fields=fields) for x in outputs)
        return [graph.with_vocabulary(self.vocabulary) for graph in graphs]

    def _run_model(self, inputs: list[dict[str, Any]], with_features: bool) -> Sequence[dict]:
        with torch.no_grad(), in_precision(self.precision, self.model.device):
            return self.model.inference(inputs, with_features=with_features)


@dataclass
class DetectorOptions:
    """Changes to a detector's settings. None leaves a setting as the model has it.

    Attributes:
        threshold: The lowest score of a box.
        size: The short side that images are resized to.
        weights, names: For a Detectron2 config, its weights and the label map of its classes.
        overrides: KEY, VALUE, KEY, VALUE, ... of a config.
        classes: For a zero-shot detector, the classes to look for.
    """

    threshold: float | None = None
    max_detections: int | None = None
    size: int | None = None
    weights: str | None = None
    names: Path | None = None
    overrides: Sequence[Any] = ()
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_threshold("threshold", self.threshold)
        for what, value in (("size", self.size), ("number of detections", self.max_detections)):
            if value is not None and not 0 < value <= 10_000:
                raise InputError(f"the {what} is {value}, and must be from 1 to 10,000")
        if self.classes is not None:
            check_names("classes", self.classes)


# A model that has nothing but a MODEL.DETECTOR, which does its own resizing.
_DETECTOR_ALONE = {
    "MODEL": {"META_ARCHITECTURE": "SceneGraphRCNN", "ROI_HEADS": {"NAME": "GivenBoxesROIHeads"}},
    "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": 0},
}


def load_detector(source: str, options: DetectorOptions) -> FeatureExtractor:
    """Load a model that gives only boxes, labels and scores.

    Args:
        source: One of our saved models, a Detectron2 config, or a Hugging Face name or folder.
    """
    is_config = is_config_file(source)
    if (options.weights or options.names) and not is_config:
        raise InputError(f"{source} has its own weights and names; those flags are for a config")
    if options.classes and is_config:
        raise InputError(f"{source} is not a zero-shot detector, so it cannot take --classes")
    overrides = dict(zip(options.overrides[::2], options.overrides[1::2]))
    device = ["MODEL.DEVICE", overrides.pop("MODEL.DEVICE")] if "MODEL.DEVICE" in overrides else []
    cfg = config_from_values(_DETECTOR_ALONE, Path(source), device)
    names = read_label_map(options.names).objects if options.names else options.classes
    set_detector(cfg, source, names or ())
    node = cfg.MODEL.DETECTOR
    node.WEIGHTS = options.weights or ""
    node.SIZE = options.size or 0
    node.MAX_DETECTIONS = options.max_detections or 0
    node.SCORE_THRESH_TEST = -1.0 if options.threshold is None else float(options.threshold)
    node.OVERRIDES = [x for item in overrides.items() for x in item]
    if node.NAME == "Detectron2Detector" and not is_config:
        cfg = saved_detector_config(source, [*detector_overrides(node), *device])
    elif overrides and not is_config:
        raise InputError(f"{source} has no Detectron2 config, so --set takes only MODEL.DEVICE")
    check_model_config(cfg)
    detector = FeatureExtractor(cfg, fields=())
    detector.load_detector()
    return detector
