"""Choosing the pairs that are scored."""

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ...utils.arrays import MAX_RELATED_BOXES, check_box_count
from ..boxes import iou_matrix


def check_related_boxes(count: int) -> None:
    check_box_count(count, MAX_RELATED_BOXES, " for a relation head")


def all_pairs(count: int, device: torch.device) -> Tensor:
    """(count * (count - 1), 2): every two different indices, in row-major order."""
    return torch.nonzero(_off_diagonal(count, device))


def _off_diagonal(count: int, device: torch.device) -> Tensor:
    indices = torch.arange(count, device=device)
    return indices[:, None] != indices


class PairProposer(nn.Module):
    """Proposes all ordered pairs of two boxes or, with `overlap_filter`, those that overlap."""

    def __init__(self, overlap_filter: bool = False, legacy: bool = False) -> None:
        super().__init__()
        self.overlap_filter, self.legacy = overlap_filter, legacy

    def forward(self, objects: Instances) -> Tensor:
        """(P, 2) subject and object indices, in row-major order."""
        boxes = objects.pred_boxes.tensor
        check_related_boxes(len(boxes))
        wanted = _off_diagonal(boxes.shape[0], boxes.device)
        if self.overlap_filter:
            wanted = wanted & (iou_matrix(boxes, boxes, self.legacy) > 0)
        return torch.nonzero(wanted)
