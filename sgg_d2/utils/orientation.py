"""Convert pixels and boxes between an image as stored and the same image turned upright.

An EXIF orientation, from 1 to 8, says how a viewer turns or mirrors the stored pixels to show
them upright. Boxes in files always refer to the pixels as stored.
"""

from typing import Any

import numpy as np

AS_STORED = 1  # The orientation of an image that is stored upright.


def _upright_steps(orientation: int) -> tuple[bool, bool, bool]:
    """Return the steps from stored to upright, in order: swap the axes, mirror x, mirror y."""
    return orientation >= 5, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def _inverse(orientation: int) -> int:
    # The two quarter turns undo each other, and every other orientation undoes itself.
    return {6: 8, 8: 6}.get(orientation, orientation)


def upright_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn the stored (H, W, C) pixels upright."""
    swap, mirror_x, mirror_y = _upright_steps(orientation)
    turned = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(turned[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def stored_pixels(upright: np.ndarray, orientation: int) -> np.ndarray:
    """Turn upright (H, W, C) pixels back to how they are stored."""
    return upright_pixels(upright, _inverse(orientation))


def stored_size(upright: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the size of the stored image, given the size of the upright one."""
    swap, _, _ = _upright_steps(orientation)
    return (upright[1], upright[0]) if swap else upright


def stored_boxes(boxes: np.ndarray, extent: Any, orientation: int) -> np.ndarray:
    """Map boxes on the upright image to the stored image.

    Args:
        boxes: (N, 4) x1, y1, x2, y2.
        extent: The width and height of the upright image, or 1 for normalised boxes.
        orientation: The image's EXIF orientation.
    """
    swap, *mirrored = _upright_steps(orientation)
    corners = boxes.reshape(-1, 2, 2)
    corners = np.where(mirrored, np.subtract(extent, corners[:, ::-1]), corners)
    return (corners[:, :, ::-1] if swap else corners).reshape(-1, 4)


def upright_boxes(boxes: np.ndarray, extent: Any, orientation: int) -> np.ndarray:
    """Map (N, 4) boxes on the stored image, whose size is `extent`, to the upright image."""
    return stored_boxes(boxes, extent, _inverse(orientation))
