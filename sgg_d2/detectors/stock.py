"""A detector that is a plain Detectron2 config with its weights."""

import warnings
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.data import transforms as T
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils.file_io import PathManager

from ..data.view import View
from ..engine.checkpoint_file import read_checkpoint
from ..engine.config_file import load_config
from ..engine.image_model import identity_of
from ..engine.trainer import build_configured
from ..engine.weights import load_whole
from ..errors import InputError, check_choice, located
from ..formats.label_map import read_label_map
from ..graph import SceneGraph
from ..modeling import SceneGraphRCNN
from ..modeling.registries import lookup
from ..vocabulary import Vocabulary
from .base import Detector, DetectorOptions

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
