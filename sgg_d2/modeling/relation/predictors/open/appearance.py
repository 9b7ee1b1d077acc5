"""What a photo tells about each of N boxes."""

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from torch import Tensor, nn

DROPOUT = 0.5
_SCALE = 10  # of unit vectors, which makes their values about as large as other inputs
_MEAN_MEMORY = 1000  # the running mean follows about this many of the latest boxes

_LEVELS = 5  # of each of red, green and blue
COLOR_BINS = _LEVELS**3
_MIDDLE = 0.7  # the share of a box's sides that colours are taken from; its edges are background
_SAMPLES_PER_SIDE = 12


class BoxAppearance(nn.Module):
    """Scales (N, size) pooled features to one length, and centres them on the training mean."""

    mean: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))

    def forward(self, pooled: Tensor, has_photo: Tensor) -> Tensor:
        """Return (N, size) vectors. Rows outside the (N,) mask `has_photo` must be zeros."""
        vectors = F.normalize(pooled, dim=1)
        if self.training:
            deviations = vectors.detach().sum(dim=0) - has_photo.sum() * self.mean
            self.mean += deviations / (has_photo.sum() + _MEAN_MEMORY)
        return F.dropout(_SCALE * (vectors - self.mean), DROPOUT, self.training)


def color_histograms(pixels: Tensor, boxes: Tensor, image_index: Tensor) -> Tensor:
    """Return the (N, COLOR_BINS) square roots of each box's RGB histogram.

    A pixel is shared among its nearest bins, so a small change of colour changes little.

    Args:
        pixels: (images, 3, H, W) RGB from 0 to 1.
        boxes: (N, 4) x1, y1, x2, y2 from 0 to 1.
        image_index: (N,) the image of each box.
    """
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    reach = _MIDDLE * (boxes[:, 2:] - boxes[:, :2]) / 2
    height, width = map(int, pixels.shape[2:])
    middles = torch.cat([centres - reach, centres + reach], dim=1)
    middles = middles * boxes.new_tensor([width, height, width, height])
    rois = torch.cat([image_index[:, None].to(boxes.dtype), middles], dim=1)
    samples = ROIAlign(_SAMPLES_PER_SIDE, 1.0, 1)(pixels, rois).flatten(start_dim=2)

    levels = torch.arange(_LEVELS, device=pixels.device)[:, None]
    shares = F.relu(1 - (samples[:, :, None] * (_LEVELS - 1) - levels).abs())
    red, green, blue = shares.unbind(1)  # each (N, levels, samples)
    red_green = (red[:, :, None] * green[:, None]).flatten(1, 2)
    counts = (red_green @ blue.transpose(1, 2)).flatten(start_dim=1)
    return counts.sqrt() / _SAMPLES_PER_SIDE
