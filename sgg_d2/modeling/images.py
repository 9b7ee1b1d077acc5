"""Putting images of several sizes into one batch for a backbone."""

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from detectron2.structures import ImageList
from torch import Tensor

from ..utils.errors import InputError


def padded_size(image: Tensor, backbone: Backbone) -> tuple[int, int]:
    """Return the height and width that `batch_images` gives a (C, H, W) image on its own."""
    if side := _squeezed_size(backbone):
        return side, side
    divisor, square = _padding_constraints(backbone)
    _, height, width = image.shape
    return _round_up(max(height, square), divisor), _round_up(max(width, square), divisor)


def batch_images(images: list[Tensor], backbone: Backbone) -> ImageList:
    """Pad (C, H, W) images to one size that meets the backbone's `padding_constraints`.

    Only later versions of Detectron2 apply those themselves. Our own constraint "squeezed_size"
    asks for each image to be resized to a square of that side, and not padded.
    """
    if side := _squeezed_size(backbone):
        squares = [F.interpolate(image[None], (side, side), mode="bilinear") for image in images]
        return ImageList(torch.cat(squares), [(side, side)] * len(images))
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


def _squeezed_size(backbone: Backbone) -> int:
    """Return the side of the square that the backbone wants images resized to, or 0."""
    return (getattr(backbone, "padding_constraints", None) or {}).get("squeezed_size", 0)


def _padding_constraints(backbone: Backbone) -> tuple[int, int]:
    """Return what both sides must be a multiple of, and the side of a square to fill, or 0."""
    constraints = getattr(backbone, "padding_constraints", None) or {}
    divisor = constraints.get("size_divisibility", backbone.size_divisibility)
    return max(divisor, 1), constraints.get("square_size", 0)


def _round_up(size: int, divisor: int) -> int:
    return -(-size // divisor) * divisor
