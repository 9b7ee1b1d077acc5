"""Box geometry, on (n, 4) x1, y1, x2, y2. With `legacy`, x2 and y2 are the last pixel inside."""

import torch
from detectron2.structures import Boxes, pairwise_iou
from torch import Tensor


def exclusive(boxes: Tensor, legacy: bool) -> Tensor:
    """Boxes on which Detectron2's arithmetic gives the right widths."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + 1], dim=1) if legacy else boxes


def iou_matrix(a: Tensor, b: Tensor, legacy: bool) -> Tensor:
    """(len(a), len(b))."""
    return pairwise_iou(Boxes(exclusive(a, legacy)), Boxes(exclusive(b, legacy)))


def sizes(boxes: Tensor, legacy: bool) -> Tensor:
    """(n, 2) width and height. Never 0, so that they can be divided by."""
    if legacy:
        return (boxes[:, 2:] - boxes[:, :2] + 1).clamp(min=1e-3)
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)


def union_boxes(a: Tensor, b: Tensor) -> Tensor:
    """The smallest box around each two matching rows."""
    return torch.cat([torch.minimum(a[:, :2], b[:, :2]), torch.maximum(a[:, 2:], b[:, 2:])], dim=1)
