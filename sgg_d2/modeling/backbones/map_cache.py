"""Keeping a frozen backbone's feature maps, so that it runs once per image and not per epoch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

import torch
from torch import Tensor

from ..types import Features

logger = logging.getLogger(__name__)


def tensor_digest(tensors: list[Tensor], *settings: object) -> bytes:
    """Hash the shapes and values of `tensors`, and the `repr` of `settings`."""
    result = blake2b(repr([*(x.shape for x in tensors), *settings]).encode())
    for tensor in tensors:
        result.update(tensor.float().cpu().contiguous().numpy().data)
    return result.digest()


@dataclass
class MapCache:
    """The feature maps that one frozen backbone gave for each image, in CPU memory.

    Images are looked up by their pixels. So augmentation is safe, and only lowers the hit rate.
    """

    backbone_digest: bytes = b""
    maps: dict[bytes, Features] = field(default_factory=dict)  # by the digest of the image
    num_bytes: int = 0
    is_full: bool = False

    def use_for(self, backbone_digest: bytes) -> None:
        """Empty the cache if it holds the maps of another backbone."""
        if backbone_digest != self.backbone_digest:
            self.backbone_digest = backbone_digest
            self.maps = {}
            self.num_bytes = 0
            self.is_full = False

    def run(
        self, backbone: Callable[[Tensor], Features], images: Tensor, max_bytes: int
    ) -> Features:
        """Return `backbone(images)`, running it only on those of the (B, 3, H, W) that are new."""
        per_image = [self._maps_of(backbone, image[None], max_bytes) for image in images]
        return {
            name: torch.cat([maps[name].to(images.device) for maps in per_image])
            for name in per_image[0]
        }

    def _maps_of(
        self, backbone: Callable[[Tensor], Features], image: Tensor, max_bytes: int
    ) -> Features:
        key = tensor_digest([image], torch.is_autocast_enabled(image.device.type))
        if key in self.maps:
            return self.maps[key]
        maps = backbone(image)
        num_bytes = sum(x.nbytes for x in maps.values())
        if self.num_bytes + num_bytes <= max_bytes:
            self.maps[key] = {name: x.cpu() for name, x in maps.items()}
            self.num_bytes += num_bytes
        elif max_bytes and not self.is_full:
            self.is_full = True
            logger.warning(
                f"The backbone's cache is full after {len(self.maps):,} images, so the others are "
                "computed each time. To keep more, raise MODEL.RELATION_BACKBONE.CACHE_MB."
            )
        return maps


# It outlives the model, so that a later run in the same process can reuse it.
MAP_CACHE = MapCache()
