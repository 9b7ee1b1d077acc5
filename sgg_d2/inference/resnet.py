"""Region features that need no trained model: an ImageNet ResNet's, on given boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone

from ..checkpoint.timm import PIXEL_MEAN, PIXEL_STD, load_timm_resnet
from ..checkpoint.weights import load_whole
from ..config.checks import check_model_config
from ..config.loading import config_from_values
from ..modeling.detections import complete_detections, to_original_size
from ..modeling.pooler import BoxPooler
from ..modeling.precision import in_precision
from ..utils.errors import InputError, located
from ..utils.files import digest
from ..vocabulary import Vocabulary
from .extractor import FeatureExtractor

_UNNAMED = "object"
_SETTINGS = {
    "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": 600, "MAX_SIZE_TEST": 1000},
    "MODEL": {
        "PIXEL_MEAN": PIXEL_MEAN,
        "PIXEL_STD": PIXEL_STD,
        "RESNETS": {"STRIDE_IN_1X1": False, "OUT_FEATURES": ["res5"]},
        "ROI_HEADS": {"NAME": "SceneGraphROIHeads"},
    },
}
# By the number of convolutions in res4.
_DEPTHS = {4: 18, 12: 34, 18: 50, 69: 101, 108: 152}


class ResNetExtractor(FeatureExtractor):
    """A box's vector is the mean of the last stage's map over it. Names are only passed on."""

    has_detector, _takes_any_names = False, True

    def __init__(self, name: str, overrides: Sequence[Any] = (), **options: Any) -> None:
        self.cfg = cfg = config_from_values(_SETTINGS, Path(name), overrides)
        check_model_config(cfg)
        state = load_timm_resnet(name, cfg)
        convolutions = sum(x.ndim == 4 for k, x in state.items() if k.startswith("res4.")) - 1
        if (depth := _DEPTHS.get(convolutions)) is None:
            raise InputError(f"{name} is not a plain ResNet of depth 18, 34, 50, 101 or 152")
        cfg.MODEL.WEIGHTS, cfg.MODEL.RESNETS.DEPTH = name, depth
        cfg.MODEL.RESNETS.RES2_OUT_CHANNELS = 64 if depth < 50 else 256
        self._resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
        with located(name):
            load_whole(self._resnet, state)
        self._resnet.to(cfg.MODEL.DEVICE).eval()
        self._pooler = BoxPooler(7, [self._resnet.output_shape()["res5"]], 0, legacy=False)
        self._set_up(Vocabulary(), **options)

    def _offered(self) -> list[str]:
        return ["features"]

    def _take_on(self, names: Sequence[str]) -> None:
        self.vocabulary = self.vocabulary.union(Vocabulary(list(dict.fromkeys(names))))

    def __call__(
        self, image: Any, boxes: Any = None, labels: Any = None, scores: Any = None
    ) -> Any:
        if boxes is not None and labels is None:
            labels = [_UNNAMED] * len(boxes)
        return super().__call__(image, boxes, labels, scores)

    def _identity(self) -> dict[str, Any]:
        tensors = (x.cpu().numpy().tobytes() for x in self._resnet.state_dict().values())
        own = {"precision": self.precision, "fields": list(self.fields)}
        return {
            "model": digest(tensors),
            "settings": digest([self.cfg.INPUT.dump().encode()]),
            **own,
        }

    @torch.no_grad()
    def _infer(self, inputs: dict[str, Any], with_features: bool) -> dict[str, Any]:
        device = self.cfg.MODEL.DEVICE
        mean, spread = (torch.tensor(x).view(3, 1, 1) for x in (PIXEL_MEAN, PIXEL_STD))
        with in_precision(self.precision, device):
            maps = self._resnet(((inputs["image"] - mean) / spread)[None].to(device))["res5"]
        found = complete_detections(
            inputs["given_instances"].to(device), len(self.vocabulary.objects)
        )
        found.features = self._pooler([maps.float()], [found.pred_boxes]).mean(dim=[2, 3])
        return {"instances": to_original_size(found, inputs["height"], inputs["width"], False)}
