"""ROIAlign for the relation stage, which pools hundreds of union boxes an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pooler import BoxPooler

# Reordering a map pays up to about this size. The finest is large, and few unions are that small.
_PIXELS_PER_PAIR = 16


class RelationPooler(BoxPooler):
    """On a CPU and without gradients, takes all channels of a pixel at once, and not one by one."""

    def prepare(self, maps: list[Tensor], pairs: int) -> list[Tensor]:
        """Puts channels last in those maps where that pays, for the unions of so many pairs."""
        return [
            x.contiguous(memory_format=torch.channels_last)
            if self._by_pixel(x) and x[:, 0].numel() <= _PIXELS_PER_PAIR * pairs
            else x
            for x in maps
        ]

    def _by_pixel(self, one_map: Tensor) -> bool:
        fixed_taps = self.level_poolers[0].sampling_ratio > 0
        plain = one_map.is_cpu and one_map.dtype == torch.float32 and not one_map.requires_grad
        return fixed_taps and plain and not torch.jit.is_tracing()

    def _align(self, level: int, one_map: Tensor, rois: Tensor) -> Tensor:
        stock = self.level_poolers[level]
        channels_last = one_map.is_contiguous(memory_format=torch.channels_last)
        if not (channels_last and self._by_pixel(one_map)):
            return stock(one_map, rois)
        _, channels, height, width = one_map.shape
        size, samples = self.output_size[0], stock.sampling_ratio
        taps = (2 * samples) ** 2
        corners = rois[:, 1:] * stock.spatial_scale - 0.5 * stock.aligned
        extent = corners[:, 2:] - corners[:, :2]
        bins = (extent if stock.aligned else extent.clamp(min=1)) / size
        x, x_weights = _taps(corners[:, 0], bins[:, 0], size, samples, width)
        y, y_weights = _taps(corners[:, 1], bins[:, 1], size, samples, height)
        y = (y + rois[:, :1, None].int() * height) * width
        pooled = F.embedding_bag(
            (y[:, :, None, :, None] + x[:, None, :, None, :]).view(-1, taps),
            one_map.permute(0, 2, 3, 1).reshape(-1, channels),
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
