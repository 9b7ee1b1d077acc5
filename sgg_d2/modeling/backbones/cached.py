"""Backbones whose wholly frozen ResNet runs once for each training image, and not once an epoch."""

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

Maps = dict[str, Tensor]


@dataclass
class _Store:
    """The maps of one ResNet, by image. They outlive a model, for the next run in this process."""

    owner: bytes = b""
    maps: dict[bytes, Maps] = field(default_factory=dict)
    size: int = 0


_STORE = _Store()


def _digest(tensors: list[Tensor], *more: object) -> bytes:
    result = blake2b(repr([*(x.shape for x in tensors), *more]).encode())
    for tensor in tensors:
        result.update(tensor.float().cpu().contiguous().numpy().data)
    return result.digest()


class CachedResNet(ResNet):
    """Images are known by their pixels, so augmentation stays right, and only lowers the gain."""

    def __init__(self, *args: Any, limit: int, **kwargs: Any) -> None:
        """Beyond `limit` bytes of maps, further images are computed each time."""
        super().__init__(*args, **kwargs)
        self._limit, self._identity = limit, b""

    def _load_from_state_dict(self, *args: Any) -> None:
        self._identity = b""
        super()._load_from_state_dict(*args)

    def forward(self, x: Tensor) -> Maps:
        # A run tests its images in each mode. A process that only predicts sees each once.
        if not (self.training or _STORE.maps):
            return super().forward(x)
        if not self._identity:
            self._identity = _digest(list(self.state_dict().values()), self, self._out_features)
        if _STORE.owner != self._identity:
            _STORE.owner, _STORE.maps, _STORE.size = self._identity, {}, 0
        each = [self._maps_of(image[None]) for image in x]
        return {name: torch.cat([maps[name].to(x.device) for maps in each]) for name in each[0]}

    def _maps_of(self, image: Tensor) -> Maps:
        key = _digest([image], torch.is_autocast_enabled(image.device.type))
        if key in _STORE.maps:
            return _STORE.maps[key]
        maps = super().forward(image)
        if (size := _STORE.size + sum(x.nbytes for x in maps.values())) <= self._limit:
            _STORE.maps[key], _STORE.size = {name: x.cpu() for name, x in maps.items()}, size
        return maps


@BACKBONE_REGISTRY.register()
def build_cached_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    stock = build_resnet_backbone(cfg, input_shape)
    if any(parameter.requires_grad for parameter in stock.parameters()):
        raise InputError(
            f"{cfg.MODEL.BACKBONE.NAME} needs FREEZE_AT 5; to train the ResNet, use "
            f"{cfg.MODEL.BACKBONE.NAME.replace('cached_', '')}"
        )
    return CachedResNet(
        stock.stem,
        [list(stage) for stage in stock.stages],
        out_features=cfg.MODEL.RESNETS.OUT_FEATURES,
        limit=cfg.MODEL.RELATION_BACKBONE.CACHE_MB << 20,
    )


@BACKBONE_REGISTRY.register()
def build_cached_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    resnet, node = build_cached_resnet_backbone(cfg, input_shape), cfg.MODEL.FPN
    top = LastLevelMaxPool()
    return FPN(resnet, node.IN_FEATURES, node.OUT_CHANNELS, node.NORM, top, node.FUSE_TYPE)
