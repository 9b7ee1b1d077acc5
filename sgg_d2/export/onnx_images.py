"""Resize a photo inside an ONNX graph, as Pillow and the models' own preprocessing do.

A size is an int64 tensor of height and width, so that a traced graph takes photos of any size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.onnx.operators import shape_as_tensor

from ..utils.errors import InputError

_ONNX_MODES = {"bilinear": "linear", "bicubic": "cubic"}


class _Resize(torch.autograd.Function):
    """Resizes uint8 (1, 3, H, W) with antialiasing, for which torch's exporter has no rule."""

    @staticmethod
    def forward(context: Any, image: Tensor, shape: Tensor, mode: str) -> Tensor:
        return F.interpolate(image, shape[2:].tolist(), mode=mode, antialias=True)

    @staticmethod
    def symbolic(graph: Any, image: Any, shape: Any, mode: str) -> Any:
        unused = graph.op("Constant", value_t=torch.tensor([]))
        options = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
        resized = graph.op(
            "Resize", image, unused, unused, shape, mode_s=_ONNX_MODES[mode], **options
        )
        return resized.setType(image.type().with_sizes([1, 3, None, None]))


def resized(image: Tensor, size: Tensor, mode: str = "bilinear") -> Tensor:
    """Resize an (H, W, 3) uint8 image to `size`. `mode` is "bilinear" or "bicubic"."""
    shape = torch.cat([torch.tensor([1, 3]), size.clamp(min=1)])
    return _Resize.apply(image.permute(2, 0, 1)[None], shape, mode)[0].permute(1, 2, 0)


def size_of(image: Tensor) -> Tensor:
    """Return the size of an (H, W, 3) image."""
    return shape_as_tensor(image)[:2]


def box_scale(old_size: Tensor, new_size: Tensor) -> Tensor:
    """Return the (4,) factors that take x1, y1, x2, y2 from one size of an image to another."""
    return (new_size.double() / old_size.double())[[1, 0, 1, 0]].float()


def detectron2_size(size: Tensor, short_side: int, max_side: int) -> Tensor:
    """Return the size that Detectron2's ResizeShortestEdge gives. A `short_side` of 0 keeps it."""
    if not short_side:
        return size
    sides = size.double()
    scale = torch.minimum(short_side / sides.min(), max_side / sides.max())
    return (sides * scale + 0.5).long()


def hugging_face_size(size: Tensor, rule: dict[str, int]) -> Tensor:
    """Return the size that a Hugging Face image processor gives, whose `size` is `rule`."""
    sides = size.double()
    if rule.keys() == {"height", "width"}:
        return torch.tensor([rule["height"], rule["width"]])
    if rule.keys() == {"max_height", "max_width"}:
        limits = torch.tensor([rule["max_height"], rule["max_width"]], dtype=torch.float64)
        return (sides * (limits / sides).min()).long()
    if rule.keys() != {"shortest_edge", "longest_edge"}:
        raise InputError(f"a detector that resizes images by {rule} cannot be exported")
    short, long = sides.min(), sides.max()
    exact_short = (rule["longest_edge"] * short / long).clamp(max=rule["shortest_edge"])
    new_short = exact_short.round()
    new_sides = torch.where(sides == short, new_short, exact_short * long / short)
    return torch.where(new_short == short, sides, new_sides).long()
