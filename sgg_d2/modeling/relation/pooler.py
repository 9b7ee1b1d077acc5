"""ROIAlign for the relation stage, which pools hundreds of union boxes an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pooler import BoxPooler

# Reordering one pixel of a map costs about as much as the stock kernel spends on this many taps.
_TAPS_PER_PIXEL = 2


class RelationPooler(BoxPooler):
    """On a CPU, takes all channels of a pixel at once, where the stock kernel takes one."""

    def _align(self, level: int, one_map: Tensor, rois: Tensor) -> Tensor:
        stock = self.level_poolers[level]
        batch, channels, height, width = one_map.shape
        size, samples = self.output_size[0], stock.sampling_ratio
        taps = (2 * samples) ** 2
        worth_it = len(rois) * size * size * taps > _TAPS_PER_PIXEL * batch * height * width
        if not (worth_it and one_map.is_cpu and one_map.dtype == torch.float32):
            return stock(one_map, rois)
        if one_map.requires_grad:  # the stock kernel's backward pass is the quicker one
            return stock(one_map, rois)

        corners = rois[:, 1:] * stock.spatial_scale - 0.5 * stock.aligned
        extent = corners[:, 2:] - corners[:, :2]
        bins = (extent if stock.aligned else extent.clamp(min=1)) / size
        x, x_weights = _taps(corners[:, 0], bins[:, 0], size, samples, width)
        y, y_weights = _taps(corners[:, 1], bins[:, 1], size, samples, height)
        y = (y + rois[:, :1, None].int() * height) * width
        pooled = F.embedding_bag(
            (y[:, :, None, :, None] + x[:, None, :, None, :]).view(-1, taps),
            one_map.permute(0, 2, 3, 1).contiguous().view(-1, channels),
            per_sample_weights=(
                y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
            ).view(-1, taps),
            mode="sum",
        )
        return pooled.view(-1, size, size, channels).permute(0, 3, 1, 2)


def _taps(
    start: Tensor, bin_size: Tensor, size: int, samples: int, length: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin reads and their weights: (n, size, 2 x samples)."""
    steps = (torch.arange(size * samples) + 0.5).view(size, samples) / samples
    places = start[:, None, None] + bin_size[:, None, None] * steps
    share = ((places >= -1) & (places <= length)) / samples
    places = places.clamp(0, length - 1)
    low = places.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=length - 1)], dim=2)
    return pixels.int(), torch.cat([(1 - places + low) * share, (places - low) * share], dim=2)
