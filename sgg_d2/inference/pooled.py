"""Region features of a pretrained ResNet or ViT on given boxes. They need no trained model."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from detectron2.structures import Boxes
from torch import Tensor

from ..checkpoint.weights import load_stock_model
from ..config.checks import check_model_config
from ..config.loading import config_from_values, config_path, load_config
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..modeling.backbones.cache import tensor_digest
from ..modeling.backbones.vit import build_hf_vit_backbone, load_vit
from ..modeling.batching import batch_images, in_precision
from ..modeling.boxes import complete_detections, to_original_size
from ..modeling.pooler import BoxPooler
from ..saved.checkpoint_file import PIXEL_MEAN, PIXEL_STD, load_timm_resnet
from ..structures import to_scene_graph
from ..utils.errors import InputError, located
from ..utils.files import digest
from .extractor import FeatureExtractor, with_classes

_UNNAMED = "object"


class PooledExtractor(FeatureExtractor):
    """Gives each box the mean of a backbone's map over it. Labels are only passed on."""

    has_detector = labels_boxes = False
    takes_any_classes = True
    _available_fields = ("features",)

    @abstractmethod
    def _box_vectors(self, image: Tensor, boxes: Boxes) -> Tensor:
        """Return the (N, D) vectors of boxes on a (3, H, W) uint8 RGB image."""

    def add_classes(self, names: Sequence[str]) -> None:
        self.vocabulary = with_classes(self.vocabulary, names)

    def __call__(
        self, image: Any, boxes: Any = None, labels: Any = None, scores: Any = None
    ) -> SceneGraph:
        if boxes is not None and labels is None:
            labels = [_UNNAMED] * len(boxes)
        return super().__call__(image, boxes, labels, scores)

    def _class_ids(self, names: Sequence[str]) -> np.ndarray:
        return self.vocabulary.ids("objects", names)

    def _predict_upright(self, inputs: list[dict[str, Any]]) -> list[SceneGraph]:
        return list(map(self._graph, inputs))

    @torch.no_grad()
    def _graph(self, prepared: dict[str, Any]) -> SceneGraph:
        device = self.cfg.MODEL.DEVICE
        given = prepared["given_instances"].to(device)
        instances = complete_detections(given, len(self.vocabulary.objects))
        instances.features = self._box_vectors(prepared["image"].to(device), instances.pred_boxes)
        instances = to_original_size(instances, prepared["height"], prepared["width"], legacy=False)
        return to_scene_graph({"instances": instances}, self.vocabulary, fields=self.fields)


_SETTINGS = {
    "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": 600, "MAX_SIZE_TEST": 1000},
    "MODEL": {
        "PIXEL_MEAN": PIXEL_MEAN,
        "PIXEL_STD": PIXEL_STD,
        "RESNETS": {"STRIDE_IN_1X1": False, "OUT_FEATURES": ["res5"]},
    },
}
# A ResNet's depth, by the number of convolutions in the blocks of res4.
_DEPTHS = {4: 18, 12: 34, 18: 50, 69: 101, 108: 152}


class ResNetExtractor(PooledExtractor):
    """A box's vector is the mean of the last stage's map over it."""

    def __init__(self, name: str, overrides: Sequence[Any] = (), **options: Any) -> None:
        """`name` is that of a timm ResNet, or its folder."""
        self.cfg = cfg = config_from_values(_SETTINGS, Path(name), overrides)
        check_model_config(cfg)
        state = load_timm_resnet(name, cfg)
        convolutions = sum(x.ndim == 4 for key, x in state.items() if key.startswith("res4."))
        depth = _DEPTHS.get(convolutions - 1)  # one is the shortcut
        if depth is None:
            raise InputError(f"{name} is not a plain ResNet of depth 18, 34, 50, 101 or 152")
        cfg.MODEL.WEIGHTS = name
        cfg.MODEL.RESNETS.DEPTH = depth
        cfg.MODEL.RESNETS.RES2_OUT_CHANNELS = 64 if depth < 50 else 256
        self._resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
        with located(name):
            load_stock_model(self._resnet, state)
        self._resnet.to(cfg.MODEL.DEVICE).eval()
        self._pooler = BoxPooler(7, [self._resnet.output_shape()["res5"]], 0, legacy=False)
        self._set_up(Vocabulary(), **options)

    def _model_fingerprint(self) -> dict[str, Any]:
        tensors = (x.cpu().numpy().tobytes() for x in self._resnet.state_dict().values())
        return {"model": digest(tensors), "settings": digest([self.cfg.INPUT.dump().encode()])}

    def _box_vectors(self, image: Tensor, boxes: Boxes) -> Tensor:
        mean, std = torch.tensor([PIXEL_MEAN, PIXEL_STD], device=image.device).view(2, 3, 1, 1)
        with in_precision(self.precision, image.device):
            feature_map = self._resnet((image[None] - mean) / std)["res5"]
        return self._pooler([feature_map.float()], [boxes]).mean(dim=[2, 3])


class ViTExtractor(PooledExtractor):
    """A box's vector is the mean of the last layer's patch tokens over it."""

    def __init__(self, name: str, overrides: Sequence[Any] = (), **options: Any) -> None:
        """`name` is that of a ViT on Hugging Face, or its folder."""
        self.cfg = cfg = load_config(config_path("Base-OpenPairTransformer.yaml"), overrides)
        cfg.MODEL.WEIGHTS = cfg.MODEL.RELATION_BACKBONE.VIT.NAME = name
        check_model_config(cfg)
        self._backbone = build_hf_vit_backbone(cfg, ShapeSpec(channels=3))
        self._backbone.to(cfg.MODEL.DEVICE).eval()
        self._shape = self._backbone.output_shape()["vit"]
        samples = cfg.MODEL.ROI_RELATION_HEAD.POOLER_SAMPLING_RATIO
        self._pooler = BoxPooler(1, [self._shape], samples, legacy=False)
        self._set_up(Vocabulary(), **options)

    def _model_fingerprint(self) -> dict[str, Any]:
        node = self.cfg.MODEL.RELATION_BACKBONE.VIT
        weights = list(load_vit(node.NAME, node.REVISION).encoder.parameters())
        samples = self.cfg.MODEL.ROI_RELATION_HEAD.POOLER_SAMPLING_RATIO
        settings = f"{self.cfg.INPUT.dump()} {node.SIZE} {samples}"
        return {"model": tensor_digest(weights).hex(), "settings": digest([settings.encode()])}

    def _box_vectors(self, image: Tensor, boxes: Boxes) -> Tensor:
        squeezed = batch_images([image / 255], self._backbone).tensor
        with in_precision(self.precision, image.device):
            feature_map = self._backbone(squeezed)["vit"]
        side = self._shape.height * self._shape.stride
        on_map = boxes.clone()
        on_map.scale(side / image.shape[2], side / image.shape[1])
        return self._pooler([feature_map.float()], [on_map]).flatten(start_dim=1)
