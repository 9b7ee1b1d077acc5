"""The anchor generator of the paper's code."""

import math
from collections.abc import Sequence

import torch
from detectron2.modeling import ANCHOR_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import BufferList, DefaultAnchorGenerator
from torch import Tensor


def cell_anchors(stride: int, sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """Return the (ratios x sizes, 4) anchors of the top left cell, by ratio and then by size."""
    sides = []
    for ratio in ratios:
        width = round(math.sqrt(stride * stride / ratio))
        sides += [(width * size / stride, round(width * ratio) * size / stride) for size in sizes]
    half_sides = (torch.tensor(sides, dtype=torch.float64) - 1) / 2
    centre = (stride - 1) / 2
    return torch.cat([centre - half_sides, centre + half_sides], dim=1).float()


@ANCHOR_GENERATOR_REGISTRY.register()
class LegacyAnchorGenerator(DefaultAnchorGenerator):
    """Generates anchors that are rounded at the size of a cell, then scaled and centred in it."""

    def _calculate_anchors(self, sizes: Sequence, aspect_ratios: Sequence) -> BufferList:
        return BufferList(list(map(cell_anchors, self.strides, sizes, aspect_ratios)))
