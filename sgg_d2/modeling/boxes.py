"""Box arithmetic on tensors whose last axis is x1, y1, x2, y2, in pixels.

By default, as in Detectron2, a box's width is x2 - x1. With `legacy`, as in the paper's code,
x2 and y2 are the last pixel inside the box, so that its width is x2 - x1 + 1.
"""

import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor
from torchvision.ops import batched_nms


def grow_boxes(boxes: Tensor, by: int) -> Tensor:
    """Return (..., 4) boxes with `by` added to x2 and y2. It may be negative."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + by], dim=-1) if by else boxes


def to_exclusive(boxes: Tensor, legacy: bool) -> Tensor:
    """Return the boxes in Detectron2's convention: add 1 to x2 and y2 if they are `legacy`."""
    return grow_boxes(boxes, int(legacy))


def image_extent(objects: Instances) -> Tensor:
    """Return the (2,) width and height of the image, with the dtype and device of its boxes."""
    boxes = objects.pred_boxes.tensor
    size = objects.image_size  # during an ONNX export this is a tensor, so that it can vary
    return size.flip(0).to(boxes) if isinstance(size, Tensor) else boxes.new_tensor(size[::-1])


def clip_boxes(boxes: Tensor, image_size: tuple[int, int], legacy: bool) -> Tensor:
    """Return (..., 4) boxes clipped to an image whose `image_size` is (height, width)."""
    height, width = image_size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2) - int(legacy))


def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    """Return the rows that survive NMS within each class, best first. Ties keep their order."""
    # batched_nms keeps classes apart by shifting their boxes, which would round them in float32.
    kept = batched_nms(boxes.double(), scores.double(), classes, iou).sort().values
    return kept[scores[kept].argsort(descending=True, stable=True)]


def iou_matrix(a: Tensor, b: Tensor, legacy: bool) -> Tensor:
    """Return the (n, m) IoU of each of the (n, 4) boxes `a` with each of the (m, 4) boxes `b`."""
    return pairwise_iou(Boxes(to_exclusive(a, legacy)), Boxes(to_exclusive(b, legacy)))


def box_sizes(boxes: Tensor, legacy: bool) -> Tensor:
    """Return the (n, 2) widths and heights of boxes, clamped above 0 so that they can divide."""
    if legacy:
        return (boxes[:, 2:] - boxes[:, :2] + 1).clamp(min=1e-3)
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)


def union_boxes(a: Tensor, b: Tensor) -> Tensor:
    """Return, for each row i of two (n, 4) tensors, the smallest box around a[i] and b[i]."""
    return torch.cat([torch.minimum(a[:, :2], b[:, :2]), torch.maximum(a[:, 2:], b[:, 2:])], dim=1)
