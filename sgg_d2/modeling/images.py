"""Putting images of several sizes into one batch for a backbone."""

import torch.nn.functional as F
from detectron2.modeling import Backbone
from detectron2.structures import ImageList
from torch import Tensor

from ..utils.errors import InputError


def padded_size(height: int, width: int, backbone: Backbone) -> tuple[int, int]:
    """Return the size to which `backbone` needs an image to be padded."""
    divisor, square = _padding_constraints(backbone)
    return _round_up(max(height, square), divisor), _round_up(max(width, square), divisor)


def batch_images(images: list[Tensor], backbone: Backbone) -> ImageList:
    """Pad (C, H, W) images to one size that meets the backbone's `padding_constraints`.

    Only later versions of Detectron2 apply those themselves.
    """
    divisor, square = _padding_constraints(backbone)
    batch = ImageList.from_tensors(images, divisor)
    if not square:
        return batch
    side = _round_up(square, divisor)
    height, width = batch.tensor.shape[-2:]
    if height > side or width > side:
        raise InputError(
            f"the backbone takes images of at most {side} pixels a side; lower "
            "INPUT.MAX_SIZE_TRAIN and INPUT.MAX_SIZE_TEST"
        )
    return ImageList(F.pad(batch.tensor, (0, side - width, 0, side - height)), batch.image_sizes)


def _padding_constraints(backbone: Backbone) -> tuple[int, int]:
    """Return what both sides must be a multiple of, and the side of a square to fill, or 0."""
    constraints = getattr(backbone, "padding_constraints", None) or {}
    divisor = constraints.get("size_divisibility", backbone.size_divisibility)
    return max(divisor, 1), constraints.get("square_size", 0)


def _round_up(size: int, divisor: int) -> int:
    return -(-size // divisor) * divisor
