"""Box geometry, on (n, 4) x1, y1, x2, y2. With `legacy`, x2 and y2 are the last pixel inside."""

import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor
from torchvision.ops import batched_nms


def move_ends(boxes: Tensor, by: int) -> Tensor:
    """(..., 4) boxes with `by` added to x2 and y2."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + by], dim=-1) if by else boxes


def exclusive(boxes: Tensor, legacy: bool) -> Tensor:
    """Boxes on which Detectron2's arithmetic gives the right widths."""
    return move_ends(boxes, int(legacy))


def image_extent(objects: Instances) -> Tensor:
    """(2,) width and height. In an export, `image_size` is a tensor, so that it can vary."""
    boxes, size = objects.pred_boxes.tensor, objects.image_size
    return size.flip(0).to(boxes) if isinstance(size, Tensor) else boxes.new_tensor(size[::-1])


def clipped(boxes: Tensor, image_size: tuple[int, int], legacy: bool) -> Tensor:
    """(..., 4) boxes within an image of this height and width."""
    height, width = image_size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2) - int(legacy))


def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    """The rows that stay, best first, and in their own order where scores tie."""
    # Classes are kept apart by shifting their boxes, which in float32 would round them.
    kept = batched_nms(boxes.double(), scores.double(), classes, iou).sort().values
    return kept[scores[kept].argsort(descending=True, stable=True)]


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
