"""Backbones that cache a frozen ResNet's output, so that it runs once per image, not per epoch."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor

from ...utils.errors import InputError

FeatureMaps = dict[str, Tensor]


@dataclass
class _Store:
    """The cached maps of one ResNet. They outlive the model, so a later run can reuse them."""

    resnet_digest: bytes = b""
    maps: dict[bytes, FeatureMaps] = field(default_factory=dict)  # by the digest of the image
    num_bytes: int = 0

    def use_for(self, resnet_digest: bytes) -> None:
        """Empty the store if it holds the maps of another ResNet."""
        if resnet_digest != self.resnet_digest:
            self.resnet_digest = resnet_digest
            self.maps = {}
            self.num_bytes = 0


_STORE = _Store()


def _digest(tensors: list[Tensor], *settings: object) -> bytes:
    """Hash the shapes and values of `tensors`, and the `repr` of `settings`."""
    result = blake2b(repr([*(x.shape for x in tensors), *settings]).encode())
    for tensor in tensors:
        result.update(tensor.float().cpu().contiguous().numpy().data)
    return result.digest()


class CachedResNet(ResNet):
    """A frozen ResNet that keeps the feature maps of each image in CPU memory.

    Images are looked up by their pixels. So augmentation is safe, and only lowers the hit rate.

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

    def forward(self, x: Tensor) -> FeatureMaps:
        # The cache also helps after training, when each test image is run once for each mode.
        # A process that only predicts sees each image once, so it skips the cache.
        if not (self.training or _STORE.maps):
            return super().forward(x)
        if not self._resnet_digest:
            self._resnet_digest = _digest(
                list(self.state_dict().values()), self, self._out_features
            )
        _STORE.use_for(self._resnet_digest)
        per_image = [self._image_maps(image[None]) for image in x]
        return {
            name: torch.cat([maps[name].to(x.device) for maps in per_image])
            for name in per_image[0]
        }

    def _image_maps(self, image: Tensor) -> FeatureMaps:
        key = _digest([image], torch.is_autocast_enabled(image.device.type))
        if key in _STORE.maps:
            return _STORE.maps[key]
        maps = super().forward(image)
        num_bytes = sum(x.nbytes for x in maps.values())
        if _STORE.num_bytes + num_bytes <= self._max_bytes:
            _STORE.maps[key] = {name: x.cpu() for name, x in maps.items()}
            _STORE.num_bytes += num_bytes
        return maps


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
