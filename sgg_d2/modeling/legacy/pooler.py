"""The paper's choice of a feature level for each box."""

import torch
from detectron2.modeling.poolers import ROIPooler, convert_boxes_to_pooler_format
from detectron2.structures import Boxes
from torch import Tensor

from ..boxes import sizes


class LegacyROIPooler(ROIPooler):
    """Differs from the stock rule by the +1 in a box's sides, and by a larger epsilon."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """(batch, channels, H, W) maps and each image's boxes to (boxes, channels, size, size)."""
        rois = convert_boxes_to_pooler_format(box_lists)
        side = sizes(rois[:, 1:], legacy=True).prod(dim=1).sqrt()
        levels = torch.floor(
            self.canonical_level + torch.log2(side / self.canonical_box_size + 1e-6)
        )
        levels = levels.clamp(self.min_level, self.max_level) - self.min_level
        output = x[0].new_zeros((len(rois), x[0].shape[1], *self.output_size))
        for level, pooler in enumerate(self.level_poolers):
            rows = torch.nonzero(levels == level)[:, 0]
            output[rows] = pooler(x[level], rois[rows]).to(output.dtype)
        return output
