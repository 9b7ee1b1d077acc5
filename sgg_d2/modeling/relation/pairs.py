"""Proposing the pairs of boxes that a predictor scores."""

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ...utils.arrays import MAX_RELATED_BOXES, check_box_count
from ..boxes import iou_matrix


class PairProposer(nn.Module):
    """Chooses which pairs of an image's boxes are scored. By default these are all ordered pairs.

    To choose differently, subclass it, override `forward`, and return an instance from your
    predictor's `build_proposer`. The proposer is part of the model, so any parameters that it has
    are saved with the model. It is not called for an image whose pairs are given. In training it
    is passed to the `Sampler`, which decides whether to use it.

    Args:
        overlap_filter: propose only pairs whose boxes overlap.
        legacy: x2 and y2 are the last pixel inside a box (MODEL.LEGACY_BOX_ARITHMETIC).
    """

    def __init__(self, overlap_filter: bool = False, legacy: bool = False) -> None:
        super().__init__()
        self.overlap_filter = overlap_filter
        self.legacy = legacy

    def forward(self, objects: Instances) -> Tensor:
        """Return the pairs to score in one image.

        Args:
            objects: the image's N boxes, with `pred_boxes`, `pred_classes`, `scores` and
                `pred_class_probs`. N may be 0 or 1.

        Returns:
            (P, 2) int64 subject and object indices into `objects`, on the device of the boxes.
            This class sorts them by subject and then by object. A subclass may use any order,
            which then decides ties in the ranking.
        """
        boxes = objects.pred_boxes.tensor
        check_related_boxes(len(boxes))
        proposed = _off_diagonal(boxes.shape[0], boxes.device)
        if self.overlap_filter:
            proposed = proposed & (iou_matrix(boxes, boxes, self.legacy) > 0)
        return torch.nonzero(proposed)


def check_related_boxes(count: int) -> None:
    """Raise InputError if an image has too many boxes to form all their pairs."""
    check_box_count(count, MAX_RELATED_BOXES, " for a relation head")


def all_pairs(count: int, device: torch.device) -> Tensor:
    """Return all (count * (count - 1), 2) ordered pairs of different indices, sorted."""
    return torch.nonzero(_off_diagonal(count, device))


def _off_diagonal(count: int, device: torch.device) -> Tensor:
    indices = torch.arange(count, device=device)
    return indices[:, None] != indices
