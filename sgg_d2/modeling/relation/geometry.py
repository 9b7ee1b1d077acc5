"""Boxes as inputs of about unit size, whatever the image's resolution."""

import torch
from torch import Tensor

BOX_VALUES, PAIR_VALUES = 10, 25
_SMALLEST = 2e-3  # of the image's side


def _sides(low: Tensor, high: Tensor) -> Tensor:
    return (high - low).clamp(min=_SMALLEST)


def _area(sides: Tensor) -> Tensor:
    return sides[:, :1] * sides[:, 1:]


def _signed_log(x: Tensor) -> Tensor:
    return x.sign() * (1 + x.abs()).log()


def unit_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """(N, 4) in 0..1, by (N, 2) widths and heights. One that ends before it starts is a line."""
    low = boxes[:, :2] / image_sizes
    return torch.cat([low, torch.maximum(low, boxes[:, 2:] / image_sizes)], dim=1)


def box_geometry(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """(N, BOX_VALUES) from (N, 4) boxes in 0..1, and (N, 2) their images' widths and heights."""
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = _sides(low, high)
    pixels = (sides * image_sizes).log()
    shape = [sides.log() + 1.5, pixels[:, :1] - pixels[:, 1:], 4 * _area(sides).sqrt() - 1]
    return torch.cat([4 * boxes - 2, 2 * (low + high) - 2, *shape], dim=1)


def pair_geometry(subjects: Tensor, objects: Tensor) -> Tensor:
    """(P, PAIR_VALUES) from two (P, 4) lists of boxes in 0..1."""
    # Columns are made contiguous: arithmetic on slices two wide is several times slower.
    s_low, s_high, o_low, o_high = (
        x.contiguous() for boxes in (subjects, objects) for x in (boxes[:, :2], boxes[:, 2:])
    )
    s, o = _sides(s_low, s_high), _sides(o_low, o_high)
    union = _sides(torch.minimum(s_low, o_low), torch.maximum(s_high, o_high))
    overlap = torch.minimum(s_high, o_high) - torch.maximum(s_low, o_low)  # a gap is negative
    inside, shift = overlap.clamp(min=0), s_low + s_high - o_low - o_high
    shared, s_area, o_area = _area(inside), _area(s), _area(o)
    return torch.cat(
        [
            *(_signed_log(shift / s), _signed_log(shift / o), 2 * shift),
            *((s / o).log(), 4 * union - 2),
            *(2 * inside / s - 1, 2 * inside / o - 1),
            *(3 * shared / s_area - 1, 3 * shared / o_area - 1),
            4 * shared / (s_area + o_area - shared),
            *(2 * (s_low - o_low) / union, 2 * (s_high - o_high) / union),
            *(2 * overlap / union, _signed_log(20 * overlap) / 2),
        ],
        dim=1,
    )
