"""A backbone that runs a wholly frozen ResNet once for each image, however many models use it.

It changes a run's time and not its result. On V-COCO it holds about 4 GB.
"""

from hashlib import blake2b

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor

_MAPS: dict[tuple, dict[str, Tensor]] = {}


class RememberingResNet(ResNet):
    def forward(self, x: Tensor) -> dict[str, Tensor]:
        assert not any(parameter.requires_grad for parameter in self.parameters())
        weights = blake2b(self.stem.conv1.weight.numpy()).digest()
        keys = [(weights, image.shape, blake2b(image.numpy()).digest()) for image in x]
        for key, image in zip(keys, x):
            if key not in _MAPS:
                _MAPS[key] = super().forward(image[None])
        return {name: torch.cat([_MAPS[key][name] for key in keys]) for name in self._out_features}


@BACKBONE_REGISTRY.register()
def build_remembering_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    stock = build_resnet_backbone(cfg, input_shape)
    stages = [list(stage) for stage in stock.stages]
    resnet = RememberingResNet(stock.stem, stages, out_features=cfg.MODEL.RESNETS.OUT_FEATURES)
    node = cfg.MODEL.FPN
    return FPN(resnet, node.IN_FEATURES, node.OUT_CHANNELS, node.NORM, LastLevelMaxPool())


NAME = build_remembering_resnet_fpn_backbone.__name__
