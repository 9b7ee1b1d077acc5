"""Backbones that cache a frozen ResNet's output, so that it runs once per image, not per epoch."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor

from ...utils.errors import InputError
from ..types import Features
from .map_cache import MAP_CACHE, tensor_digest


class CachedResNet(ResNet):
    """A frozen ResNet that keeps the feature maps of each image in CPU memory.

    Args:
        max_bytes: the size of the cache. Images that do not fit are computed each time.
    """

    def __init__(self, *args: Any, max_bytes: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_bytes = max_bytes
        self._resnet_digest = b""  # of the weights and the structure; computed on first use

    def _load_from_state_dict(self, *args: Any) -> None:
        self._resnet_digest = b""
        super()._load_from_state_dict(*args)

    def forward(self, x: Tensor) -> Features:
        # The cache also helps after training, when each test image is run once for each mode.
        # A process that only predicts sees each image once, so it skips the cache.
        if not (self.training or MAP_CACHE.maps):
            return super().forward(x)
        if not self._resnet_digest:
            weights = list(self.state_dict().values())
            self._resnet_digest = tensor_digest(weights, self, self._out_features)
        MAP_CACHE.use_for(self._resnet_digest)
        return MAP_CACHE.run(super().forward, x, self._max_bytes)


@BACKBONE_REGISTRY.register()
def build_cached_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    """Build a `CachedResNet`. Raise InputError unless the config freezes all its stages."""
    resnet = build_resnet_backbone(cfg, input_shape)
    if any(parameter.requires_grad for parameter in resnet.parameters()):
        raise InputError(
            f"{cfg.MODEL.BACKBONE.NAME} needs FREEZE_AT 5; to train the ResNet, use "
            f"{cfg.MODEL.BACKBONE.NAME.replace('cached_', '')}"
        )
    return CachedResNet(
        resnet.stem,
        [list(stage) for stage in resnet.stages],
        out_features=cfg.MODEL.RESNETS.OUT_FEATURES,
        max_bytes=cfg.MODEL.RELATION_BACKBONE.CACHE_MB * 2**20,
    )


@BACKBONE_REGISTRY.register()
def build_cached_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build a `CachedResNet` with a trainable FPN on top."""
    return FPN(
        bottom_up=build_cached_resnet_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
