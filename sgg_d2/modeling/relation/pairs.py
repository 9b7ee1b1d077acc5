"""Choosing the pairs that are scored."""

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ...limits import MAX_RELATED_BOXES, check_box_count
from ..boxes import iou_matrix


def check_related_boxes(count: int) -> None:
    check_box_count(count, MAX_RELATED_BOXES, " for a relation head")


def all_pairs(count: int, device: torch.device) -> Tensor:
    """(count * (count - 1), 2): every two different indices, in row-major order."""
    return torch.nonzero(~torch.eye(count, dtype=torch.bool, device=device))


class PairProposer(nn.Module):
    """Proposes all ordered pairs of two boxes or, with `overlap_filter`, those that overlap."""

    def __init__(self, overlap_filter: bool = False, legacy: bool = False) -> None:
        super().__init__()
        self.overlap_filter, self.legacy = overlap_filter, legacy

    def forward(self, objects: Instances) -> Tensor:
        """(P, 2) subject and object indices, in row-major order."""
        boxes = objects.pred_boxes.tensor
        check_related_boxes(len(boxes))
        if not self.overlap_filter:
            return all_pairs(len(boxes), boxes.device)
        return torch.nonzero((iou_matrix(boxes, boxes, self.legacy) > 0).fill_diagonal_(False))
