"""Geometric features of boxes and pairs, scaled to about unit size at any image resolution.

Boxes are x1, y1, x2, y2. In the code, `low` is the corner (x1, y1) and `high` is (x2, y2).
"""

import torch
from torch import Tensor

BOX_VALUES = 10  # columns of box_geometry
PAIR_VALUES = 25  # columns of pair_geometry
_MIN_SIZE = 2e-3  # as a fraction of the image's side


def unit_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Scale (N, 4) boxes from pixels to 0..1, given (N, 2) widths and heights of their images.

    A box that ends before it starts becomes a line.
    """
    low = boxes[:, :2] / image_sizes
    return torch.cat([low, torch.maximum(low, boxes[:, 2:] / image_sizes)], dim=1)


def box_geometry(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return (N, BOX_VALUES) features of the position and the shape of each box.

    Args:
        boxes: (N, 4) in 0..1, from `unit_boxes`.
        image_sizes: (N, 2) the width and height of each box's image, in pixels.
    """
    low, high = boxes[:, :2], boxes[:, 2:]
    size = _size(low, high)
    log_pixels = (size * image_sizes).log()
    columns = [
        4 * boxes - 2,  # corners
        2 * (low + high) - 2,  # centre
        size.log() + 1.5,
        log_pixels[:, :1] - log_pixels[:, 1:],  # aspect ratio
        4 * _area(size).sqrt() - 1,
    ]
    return torch.cat(columns, dim=1)


def pair_geometry(subjects: Tensor, objects: Tensor) -> Tensor:
    """Return (P, PAIR_VALUES) features of how each subject lies relative to its object.

    Args:
        subjects, objects: (P, 4) boxes in 0..1, from `unit_boxes`.
    """
    subject_low, subject_high = _corners(subjects)
    object_low, object_high = _corners(objects)
    subject_size = _size(subject_low, subject_high)
    object_size = _size(object_low, object_high)
    union_size = _size(
        torch.minimum(subject_low, object_low), torch.maximum(subject_high, object_high)
    )
    # The overlap along each axis is negative where there is a gap between the boxes.
    overlap = torch.minimum(subject_high, object_high) - torch.maximum(subject_low, object_low)
    shared_size = overlap.clamp(min=0)
    shift = subject_low + subject_high - object_low - object_high  # twice that of the centres
    shared_area, subject_area, object_area = map(_area, (shared_size, subject_size, object_size))
    columns = [
        _signed_log(shift / subject_size),
        _signed_log(shift / object_size),
        2 * shift,
        (subject_size / object_size).log(),
        4 * union_size - 2,
        2 * shared_size / subject_size - 1,
        2 * shared_size / object_size - 1,
        3 * shared_area / subject_area - 1,
        3 * shared_area / object_area - 1,
        4 * shared_area / (subject_area + object_area - shared_area),  # IoU
        2 * (subject_low - object_low) / union_size,
        2 * (subject_high - object_high) / union_size,
        2 * overlap / union_size,
        _signed_log(20 * overlap) / 2,
    ]
    return torch.cat(columns, dim=1)


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    # Arithmetic on slices of two columns is several times slower than on contiguous copies.
    return boxes[:, :2].contiguous(), boxes[:, 2:].contiguous()


def _size(low: Tensor, high: Tensor) -> Tensor:
    return (high - low).clamp(min=_MIN_SIZE)


def _area(size: Tensor) -> Tensor:
    return size[:, :1] * size[:, 1:]


def _signed_log(x: Tensor) -> Tensor:
    return x.sign() * (1 + x.abs()).log()
