"""ROIAlign for the relation stage, which pools hundreds of union boxes in each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pooler import BoxPooler

# Converting a map to channels-last pays off up to about this many pixels for each pair. The finest
# map is usually larger, and few union boxes are small enough to be pooled from it.
_PIXELS_PER_PAIR = 16


class RelationPooler(BoxPooler):
    """A `BoxPooler` with a fast path for inference on a CPU.

    The stock ROIAlign reads one channel at a time. From a map that `prepare` has converted to
    channels-last, this class reads all channels of a pixel at once.
    """

    def prepare(self, maps: list[Tensor], pairs: int) -> list[Tensor]:
        """Return `maps`, each in channels-last layout if that pays off for this many `pairs`."""
        return [
            x.contiguous(memory_format=torch.channels_last)
            if self._allows_fast_path(x) and x[:, 0].numel() <= _PIXELS_PER_PAIR * pairs
            else x
            for x in maps
        ]

    def _allows_fast_path(self, feature_map: Tensor) -> bool:
        return (
            self.level_poolers[0].sampling_ratio > 0  # every bin has the same number of samples
            and feature_map.is_cpu
            and feature_map.dtype == torch.float32
            and not feature_map.requires_grad
            and not torch.jit.is_tracing()
        )

    def pool_level(self, level: int, feature_map: Tensor, rois: Tensor) -> Tensor:
        roi_align = self.level_poolers[level]
        channels_last = feature_map.is_contiguous(memory_format=torch.channels_last)
        if not (channels_last and self._allows_fast_path(feature_map)):
            return roi_align(feature_map, rois)
        _, channels, height, width = feature_map.shape
        size = self.output_size[0]
        samples = roi_align.sampling_ratio
        corners = rois[:, 1:] * roi_align.spatial_scale - 0.5 * roi_align.aligned
        extent = corners[:, 2:] - corners[:, :2]
        bin_sizes = (extent if roi_align.aligned else extent.clamp(min=1)) / size
        x, x_weights = _bilinear_taps(corners[:, 0], bin_sizes[:, 0], size, samples, width)
        y, y_weights = _bilinear_taps(corners[:, 1], bin_sizes[:, 1], size, samples, height)
        # Each bin is a weighted sum of pixels, which embedding_bag computes from a table of all
        # the batch's pixels.
        row_starts = (y + rois[:, :1, None].int() * height) * width
        taps_per_bin = (2 * samples) ** 2
        pixels = row_starts[:, :, None, :, None] + x[:, None, :, None, :]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        pooled = F.embedding_bag(
            pixels.view(-1, taps_per_bin),
            feature_map.permute(0, 2, 3, 1).reshape(-1, channels),
            per_sample_weights=weights.view(-1, taps_per_bin),
            mode="sum",
        )
        return pooled.view(-1, size, size, channels).permute(0, 3, 1, 2)


def _bilinear_taps(
    start: Tensor, bin_size: Tensor, size: int, samples: int, length: int
) -> tuple[Tensor, Tensor]:
    """Return the pixels that each bin reads along one axis, and their weights.

    Args:
        start, bin_size: (n,) where each box starts and how long its bins are, in map pixels.
        size: the number of bins.
        samples: the number of sampling points in a bin. Each point reads two pixels.
        length: the number of pixels that the map has along this axis.

    Returns:
        Pixel indices and weights, each (n, size, 2 * samples).
    """
    steps = (torch.arange(size * samples) + 0.5).view(size, samples) / samples
    points = start[:, None, None] + bin_size[:, None, None] * steps
    point_weights = ((points >= -1) & (points <= length)) / samples  # 0 outside the map
    points = points.clamp(0, length - 1)
    low = points.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=length - 1)], dim=2)
    weights = [(1 - points + low) * point_weights, (points - low) * point_weights]
    return pixels.int(), torch.cat(weights, dim=2)
